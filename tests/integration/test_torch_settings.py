"""Calls get a graph under any of torch's settings, and the worker compiles under the same."""

from contextlib import ExitStack, contextmanager

import pytest
import torch
from support import assert_served, auto, rand, run_python, slow, warm_in_background
from torch import backends

from xpcompile import stats

pytestmark = pytest.mark.usefixtures("cache", "untimed")


@contextmanager
def assigned(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def called(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


def matmul_precision():
    stack = ExitStack()
    for owner in (backends.cuda.matmul, backends.mkldnn.matmul):  # The setter leaves them changed.
        stack.enter_context(assigned(owner, "fp32_precision", "none"))
    stack.enter_context(called(torch.set_float32_matmul_precision, "high", "highest"))
    return stack


SETTINGS = {
    "matmul precision": matmul_precision,
    "precision of a backend": lambda: assigned(backends.cuda.matmul, "fp32_precision", "tf32"),
    "precision of all backends": lambda: backends.flags(fp32_precision="tf32"),
    "reduction": lambda: assigned(
        backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False
    ),
    "deterministic": lambda: called(torch.set_deterministic_debug_mode, "warn", "default"),
    "cache of autocast": lambda: called(torch.set_autocast_cache_enabled, False, True),
    "no __torch_function__": torch._C.DisableTorchFunctionSubclass,
}


def product(x):
    return (x @ x).sin()


@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_graph_serves_again_after_a_change(name, backend):
    fn, x = auto(product, backend), rand(3, 3, dtype=torch.float32)
    warm_in_background(fn, x)
    assert_served(fn, x)
    with SETTINGS[name]():
        warm_in_background(fn, x)
        assert_served(fn, x)
    assert_served(fn, x)


@pytest.mark.parametrize(
    "flag",
    [(backends.mkldnn, "enabled", False), (backends.mkldnn.matmul, "fp32_precision", "bf16")],
)
def test_a_flag_that_chooses_kernels_is_in_the_cache_key(flag):
    warm_in_background(auto(product), rand(3, 3))
    with assigned(*flag):
        warm_in_background(fn := auto(product), rand(3, 3))
        assert_served(fn, rand(3, 3))
    assert stats(fn).compiles == 1


def test_the_worker_takes_over_the_settings():
    run_python("""
        import torch
        from xpcompile._core.runtime.surroundings import Settings

        usual = Settings.now()
        torch.set_float32_matmul_precision("medium")
        torch.set_deterministic_debug_mode("warn")
        torch.backends.cudnn.allow_tf32 = torch.backends.mkldnn.enabled = False
        changed = Settings.now()
        for settings, older in [(usual, ("highest", True)), (changed, ("medium", False))]:
            settings.apply()
            assert Settings.now() == settings
            assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == older
    """)

"""Kernels that Inductor has built in the worker, as the calling process loads and runs them."""

import os
import pickle

import psutil
import pytest
import torch
from support import assert_same, assert_served, auto, rand, slow, warm_in_background

import xpcompile
from xpcompile._core.cache import inductor_cache
from xpcompile._core.cache.store import Store
from xpcompile._core.runtime import kernels

pytestmark = pytest.mark.usefixtures("cache", "untimed")


def wave(x):
    return x.sin() + 1


def served(fn, *args):
    """Return `fn` as the worker has compiled it with Inductor."""
    compiled = auto(fn, "inductor")
    warm_in_background(compiled, *args)
    assert_served(compiled, *args)
    return compiled


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, bias: x.sin() + bias,
        slow(lambda x, bias: (x + bias, x.cos())),
        slow(lambda x, bias: bias.clone()),
        slow(lambda x, bias: (x * 1, bias * 1)),
    ],
)
def test_gradient_that_needs_no_operation(fn):
    x, bias, grad = rand(3), rand(3).requires_grad_(), rand(3)

    def gradient(result):
        results = result if isinstance(result, tuple) else [result]
        return torch.autograd.grad([y for y in results if y.requires_grad], bias, grad)

    assert_same(gradient(assert_served(served(fn, x, bias), x, bias)), gradient(fn(x, bias)))


def test_a_kernel_is_mapped_once_for_all_functions():
    def libraries_after_a_new_function():
        served(wave, rand(3))
        return {x.path for x in psutil.Process().memory_maps() if "kernel.so" in x.path}

    assert libraries_after_a_new_function() == libraries_after_a_new_function()


@pytest.fixture
def shortcuts_on(monkeypatch):
    monkeypatch.delenv("XPCOMPILE_SHORTCUTS", raising=False)


def stored_graphs():
    return [pickle.loads(Store().read(name)) for name in Store().names("")]


@pytest.mark.usefixtures("shortcuts_on")
@pytest.mark.parametrize("is_writable", [True, False])
def test_entry_that_cannot_be_loaded_is_built_again(is_writable, monkeypatch):
    served(wave, rand(3))
    (name,) = Store().names("")
    Store().write(name, Store().read(name).replace(b"\x7fELF", b"\x7fBAD"))
    if not is_writable:
        for method in ("write", "discard"):
            monkeypatch.setattr(Store, method, lambda *args: None)
    fn = auto(wave, "inductor")
    for _ in range(2):
        warm_in_background(fn, rand(3))
    assert_served(fn, rand(3))
    assert (xpcompile.stats(fn).compiles, xpcompile.stats(fn).fallbacks) == (1, 0)
    if is_writable:
        assert xpcompile.stats(served(wave, rand(3))).compiles == 0


@pytest.mark.usefixtures("shortcuts_on")
def test_kernels_that_never_load_are_built_once_and_warn_once(monkeypatch):
    served(wave, rand(3))
    monkeypatch.setattr(kernels, "load_kernel", lambda library: os.stat("/nowhere"))
    fn = auto(wave, "inductor")
    with pytest.warns(xpcompile.FallbackWarning, match="cannot be loaded") as seen:
        for _ in range(3):
            warm_in_background(fn, rand(3))
    assert (len(seen), xpcompile.stats(fn).compiles) == (1, 1)


@pytest.mark.parametrize("shortcuts", ["1", slow("0")])
def test_nothing_is_in_the_shared_temporary_folder(shortcuts, tmp_path, monkeypatch):
    """Without the shortcuts, as on a GPU, this process loads the kernels through Inductor."""
    (shared := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("XPCOMPILE_SHORTCUTS", shortcuts)
    monkeypatch.setenv("TMPDIR", str(shared))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(shared / "inductor"))
    served(wave, rand(3))
    assert [name for _, _, names in os.walk(shared) for name in names] == []
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(shared / "inductor")
    assert list(inductor_cache.create().glob("*/headers/*.h.*ch"))


@pytest.mark.slow
@pytest.mark.usefixtures("shortcuts_on")
def test_headers_last_for_any_cache_and_come_back_after_a_clear(tmp_path, monkeypatch):
    def headers():
        return {x: x.stat().st_mtime_ns for x in folder.glob("*/headers/*.h.*ch")}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = inductor_cache.create()
    served(wave, rand(3))
    first = headers()
    monkeypatch.setenv("XPCOMPILE_CACHE_DIR", str(tmp_path / "another"))
    served(wave, rand(4))
    assert headers() == first != {}
    Store().clear()
    inductor_cache.clear(folder)
    for size in (4, 5):  # The worker still has the first of these kernels in memory.
        served(wave, rand(size))
    assert headers().keys() == first.keys()
    assert [graph.needs_inductor for graph in stored_graphs()] == [False, False]
    inductor_cache.clear(folder)

"""The launcher, on wrappers in the style of Inductor's whose kernels are written in torch."""

import logging

import pytest
import torch

from xpcompile._core.runtime import launcher, shortcuts
from xpcompile._core.runtime.wrapper import NotStraight, Wrapper

#: ``(x.sum() < 100, 2 * x + 1)``, by way of a temporary.
SOURCE = """
class Runner:
    def call(self, args):
        {inputs}, = args
        args.clear()
        assert_size_stride(arg1_1, ({n}, ), (1, ))
        buf0 = empty_strided_cpu(({n}, ), (1, ), torch.float32)
        buf1 = empty_strided_cpu((), (), torch.bool)
        buf2 = empty_strided_cpu(({n}, ), (1, ), torch.float32)
        cpp_fused(arg1_1, buf0, buf1, buf2)
        del arg1_1
        del buf0
        return (buf1, buf2, )
"""


def kernel(x, doubled, flag, result):
    doubled = doubled[: len(x)]
    torch.mul(x, 2, out=doubled)
    torch.lt(x.sum(), 100, out=flag)
    torch.add(doubled, 1, out=result)


def reinterpret(x, shape, strides, offset):
    return x.as_strided(shape, strides, x.storage_offset() + offset)


@pytest.fixture
def allocated():
    return []


@pytest.fixture
def wrapper(allocated):
    def allocate(shape, strides, dtype):
        allocated.append(shape)
        return torch.empty_strided(shape, strides, dtype=dtype)

    def make(n, source=SOURCE):
        is_dynamic = isinstance(n, str)
        source = source.format(inputs=f"{n}, arg1_1" if is_dynamic else "arg1_1", n=n)
        scope = {"torch": torch, "empty_strided_cpu": allocate, "cpp_fused": kernel}
        scope["reinterpret_tensor"] = reinterpret
        return Wrapper(source, scope, [0] if is_dynamic else [], flagged=True)

    return make


def test_warm_call_allocates_its_results_alone(wrapper, allocated):
    launch = launcher.launcher(wrapper(2))
    first = launch(torch.ones(2))
    allocated.clear()
    second = launch(torch.full((2,), 50.0))
    assert allocated == [(2,)]
    assert [(ok, y.tolist()) for ok, y in (first, second)] == [(True, [3, 3]), (False, [101, 101])]


def test_large_temporaries_are_not_kept(wrapper, allocated):
    launch = launcher.launcher(wrapper(10**6))
    allocated.clear()
    assert launch(torch.zeros(10**6))[0] is True
    assert len(allocated) == 3


def test_any_size_that_fits_gets_the_same_temporaries(wrapper, allocated):
    launch = launcher.launcher(wrapper("s0"))
    allocated.clear()
    for n in (2, 3, 10**6):
        assert torch.equal(launch(n, torch.ones(n))[1], torch.full((n,), 3.0))
    assert allocated == [(2,), (3,), (10**6,), (10**6,)]


def test_a_part_of_a_kept_temporary_is_kept_too(wrapper):
    def counting(*args):
        views.append(args[1])
        return reinterpret(*args)

    def from_the_third(x, part, flag, result):
        kernel(x, part.as_strided((len(x),), (1,)), flag, result)

    source = SOURCE.replace(
        "buf0 = empty_strided_cpu(({n}, )", "buf4 = empty_strided_cpu(({n} + 2, )"
    )
    source = source.replace(
        "buf1 = ", "buf0 = reinterpret_tensor(buf4, ({n}, ), (1, ), 2); buf1 = "
    )
    rewritten, views = wrapper("s0", source), []
    rewritten.scope |= {"cpp_fused": from_the_third, "reinterpret_tensor": counting}
    launch = launcher.launcher(rewritten)
    for n in (2, 3, 10**6):
        assert torch.equal(launch(n, torch.ones(n))[1], torch.full((n,), 3.0))
    assert views == [(1,), (10**6,)]


def test_a_temporary_whose_shape_matters_is_a_view_of_a_kept_one(wrapper, allocated):
    source = SOURCE.replace("del buf0", "buf3 = buf0; torch.add(buf3, 2, out=buf2)")
    launch, sizes = launcher.launcher(wrapper("s0", source)), (2, 3, 2, 10**6)
    allocated.clear()
    for n in sizes:
        assert torch.equal(launch(n, torch.ones(n))[1], torch.full((n,), 4.0))
    assert allocated == [(n,) for n in (*sizes, 10**6)]


def test_call_in_the_midst_of_another_gets_other_buffers(wrapper):
    def interrupted(x, doubled, flag, result):
        kernel(x, doubled, flag, result)
        if x[0] == 1:
            assert launch(torch.full((2,), 60.0))[0] is False

    rewritten = wrapper(2)
    rewritten.scope["cpp_fused"] = interrupted
    launch = launcher.launcher(rewritten)
    assert launch(torch.ones(2))[0] is True


def test_iterations_of_a_loop_allocate_nothing(wrapper, allocated):
    loop, x = launcher.loop(wrapper(1), [True]), torch.zeros(1)
    (first,) = loop(True, x)
    (second,) = loop(True, torch.full((1,), 200.0))
    assert len(allocated) == 2 * 3 + 2  # Two sets of buffers, and one for each that was returned.
    assert (x.item(), first.item(), second.item()) == (0, 255, 401)
    assert loop(False, x)[0] is x


def test_loop_keeps_only_small_buffers_for_the_latest_sizes(wrapper, allocated):
    source = SOURCE.replace("{inputs}", "arg1_1, s0")
    rewritten = wrapper("s0", source)
    rewritten.sizes = [1]
    loop, sizes = launcher.loop(rewritten, [True]), (2, 2, 3, 10**6, 10**6, 3, 2)
    results = [loop(True, torch.full((n,), 100.0 + i), n)[0] for i, n in enumerate(sizes)]
    assert [(len(y), y[-1].item()) for y in results] == [
        (n, 201 + 2 * i) for i, n in enumerate(sizes)
    ]
    flags = [i for i, shape in enumerate(allocated) if shape == ()]
    assert [allocated[i - 1][0] for i in flags[::2]] == [2, 3, 10**6, 10**6, 2]


def test_loop_gives_away_a_buffer_with_all_its_views(wrapper):
    views = "buf3 = reinterpret_tensor(buf2, (1, ), (1, ), 0); cpp_fused(arg1_1, buf0, buf1, buf3)"
    rewritten = wrapper(1, SOURCE.replace("cpp_fused(arg1_1, buf0, buf1, buf2)", views))
    loop = launcher.loop(rewritten, [True])
    results = [loop(True, torch.full((1,), x))[0] for x in (100.0, 50.0, 101.0, 51.0)]
    assert [y.item() for y in results] == [201, 203, 203, 207]


def test_loop_in_the_midst_of_another_gets_other_buffers(wrapper):
    def interrupted(x, doubled, flag, result):
        kernel(x, doubled, flag, result)
        if x[0] == 127:
            assert loop(True, torch.full((1,), 60.0))[0] == 243

    rewritten = wrapper(1)
    rewritten.scope["cpp_fused"] = interrupted
    loop = launcher.loop(rewritten, [True])
    assert [loop(True, torch.zeros(1))[0].item() for _ in range(2)] == [255, 255]


@pytest.mark.parametrize(("start", "end"), [(100, 201), (50, 203), (25, 207), (12, 207), (6, 223)])
def test_loop_stops_after_any_number_of_iterations(wrapper, start, end):
    loop, x = launcher.loop(wrapper(1), [True]), torch.full((1,), float(start))
    (result,) = loop(True, x)
    loop(True, torch.zeros(1))
    assert (x.item(), result.item()) == (start, end)


def test_wrapper_with_control_flow_is_refused(wrapper):
    with pytest.raises(NotStraight):
        wrapper(2, SOURCE.replace("del buf0", "if buf1: del buf0"))


def test_shortcut_that_fails_is_off_for_good(monkeypatch, caplog):
    monkeypatch.setattr(shortcuts, "_unfit", set())
    monkeypatch.delenv("XPCOMPILE_SHORTCUTS", raising=False)
    assert shortcuts.attempt("launcher", lambda: "made") == "made"
    with caplog.at_level(logging.INFO, "xpcompile"):
        assert shortcuts.attempt("launcher", lambda: Wrapper("", {}, [], False)) is None
    assert "launcher shortcut does not fit" in caplog.text
    assert shortcuts.attempt("launcher", lambda: "made") is None
    assert shortcuts.attempt("guards", lambda: "made") == "made"


def test_switch_in_the_environment(monkeypatch):
    monkeypatch.setenv("XPCOMPILE_SHORTCUTS", "0")
    assert shortcuts.attempt("guards", lambda: "made") is None

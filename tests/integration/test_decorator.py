import collections
import copy
import dataclasses
import functools
import inspect
import itertools
import pickle
import typing
import warnings

import array_api_compat
import array_api_extra as xpx
import array_api_strict
import numpy as np
import pytest
import torch
import wrapt
from scipy._lib import _array_api as scipy_api
from support import (
    assert_same,
    assert_whole,
    check_compiles,
    forbid_tracing,
    plain,
    rand,
    run_python,
    set_clock,
    warm,
)

import xpcompile
from xpcompile import CompileError, FallbackWarning, while_loop, xp_compile

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    content: object


@xp_compile(torch={"backend": "eager"})
def documented(x: float, scale: int = 2, *, xp) -> float:
    """Scale."""
    return xp.sin(x) * scale


def name_of_xp(x=None, *, xp):
    return xp.__name__


def test_injects_each_library(xp):
    x = xp.asarray([1.0, 2.0])
    assert_same(documented(x), xp.sin(x) * 2)


@pytest.mark.parametrize(
    "hide", [lambda x: (1, [x]), lambda x: {"a": None, "b": x}, Box, lambda x: Pair(2.0, x)]
)
def test_looks_inside_containers(hide):
    assert xp_compile(name_of_xp)(hide(array_api_strict.ones(2))) == "array_api_strict"


def test_without_arrays_it_is_numpy():
    assert xp_compile(name_of_xp)(3.0) == "numpy"


def test_numpy_scalars_do_not_count(counter):
    fn = counter.compile(lambda x, c, xp: xp.sin(x) * c)
    warm(fn, rand(3), np.float64(2))
    assert_whole(counter, fn, rand(3), np.float64(2))


def test_looks_in_self(counter):
    class Model:
        def __init__(self, weights):
            self.weights = weights

        @counter.compile
        def total(self, n, *, xp):
            return xp.sum(self.weights) * n

    assert Model(np.ones(3)).total(2) == 6
    model = Model(rand(3))
    warm(model.total, 2)
    assert_whole(counter, model.total, 2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, xp, scale=1.0: xp.sin(x) * scale,
        lambda xp, x, scale=1.0: xp.sin(x) * scale,
        lambda x, xp, /, scale=1.0: xp.sin(x) * scale,
        lambda x, scale=1.0, xp=None: xp.sin(x) * scale,
        lambda x, scale=1.0, *, xp=None: xp.sin(x) * scale,
    ],
)
def test_xp_in_any_position(fn, counter):
    compiled, x = counter.compile(fn), rand(3)
    assert_same(warm(compiled, x, 2.0), torch.sin(x) * 2)
    assert_same(warm(compiled, x, scale=3.0), torch.sin(x) * 3)
    assert counter.runs == 2


def test_callers_xp_picks_the_library(counter):
    fn = counter.compile(lambda n, *, xp: xp.fori_loop(0, n, lambda i, s: (s + i,), (0,))[0])
    assert_same(fn(4), np.asarray(6))
    assert_same(warm(fn, 4, xp=torch), torch.tensor(6))
    assert counter.runs == 1
    assert_same(fn(4, xp=np), np.asarray(6))


def test_xp_is_accepted_by_helpers(counter):
    def fn(x, *, xp):
        assert array_api_compat.is_torch_namespace(xp)
        assert scipy_api.is_torch(xp)
        return xpx.atleast_nd(scipy_api.xp_vector_norm(x, xp=xp), ndim=2, xp=xp)

    check_compiles(fn, lambda: [rand(4)])
    default = xp_compile(lambda x, xp: scipy_api.xp_default_dtype(xp), torch={"backend": "eager"})
    assert default(rand(2)) == torch.get_default_dtype()


def test_two_libraries():
    with pytest.raises(TypeError, match=r"'left'.*torch.*'right'.*numpy"):
        xp_compile(lambda left, right, xp: left)(rand(2), np.ones(2))


def test_two_libraries_without_xp(counter):
    fn = counter.compile(lambda x, y: x * torch.asarray(y))
    x, y = rand(3), np.ones(3)
    warm(fn, x, y)
    y[0] = 5
    assert_same(fn(x, y), x * torch.asarray(y))


def test_keeps_identity():
    assert (documented.__name__, documented.__doc__) == ("documented", "Scale.")
    assert str(inspect.signature(documented)) == "(x: float, scale: int = 2) -> float"
    assert typing.get_type_hints(documented) == {"x": float, "scale": int, "return": float}
    assert pickle.loads(pickle.dumps(documented)) is documented
    assert copy.deepcopy(documented) is documented
    assert "xp" in inspect.signature(xp_compile(lambda x, xp=None: x)).parameters


def test_kinds_of_callable(counter):
    class Tools:
        scale = 3

        @counter.compile
        @classmethod
        def outside(cls, x, *, xp):
            return xp.sin(x) * cls.scale

        @classmethod
        @counter.compile
        def inside(cls, x, *, xp):
            return xp.sin(x) * cls.scale

        @counter.compile
        @staticmethod
        def static(x, xp):
            return xp.sin(x) * 3

    x = rand(3)
    partial = counter.compile(functools.partial(lambda x, c, xp: xp.sin(x) * c, x))
    for call in (lambda: Tools.outside(x), lambda: Tools().inside(x), lambda: Tools.static(x)):
        assert_same(warm(call), torch.sin(x) * 3)
    assert_same(warm(partial, 3), torch.sin(x) * 3)
    assert counter.runs == 4


def test_refuses_generators_and_coroutines():
    def generator(x):
        yield x

    async def coroutine(x):
        return x

    for fn in (generator, coroutine):
        with pytest.raises(TypeError, match="generator or async"):
            xp_compile(fn)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"strcit": True}, TypeError, "'strcit'. Did you mean 'strict'"),
        ({"when": "later"}, ValueError, "when must be one of 'auto', 'first', 'hot'"),
        ({"numpy": "jax"}, ValueError, "numpy must be one of"),
        ({"max_graphs": 0}, ValueError, "at least 1"),
        ({"strict": "yes"}, TypeError, "True or False"),
        ({"torch": "inductor"}, TypeError, "dict of keyword arguments"),
        ({"torch": {"bakend": "eager"}}, TypeError, "Did you mean 'backend'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        xp_compile(**options)


def test_bad_backend():
    with pytest.raises(ValueError, match="no backend 'nope'"):
        xp_compile(lambda x: x + 1, torch={"backend": "nope"})(rand(2))


def test_results_keep_their_types(tracer_only):
    def fn(x, *, xp):
        return Pair({"a": [x + 1, None], "b": "text"}, Box(xp.sum(x))), x.shape[0], 2.5

    check_compiles(fn, lambda: [rand(3)])


def test_twelve_functions_behind_one_decorator(counter):
    decorator = xp_compile(**counter.options)
    for k in range(12):
        fn = decorator(lambda x, k=k, *, xp: xp.sin(x) + k)
        warm(fn, rand(2))
        assert_whole(counter, fn, rand(2))


def test_nested_functions_are_inlined(counter, tracer_only):
    inner = counter.compile(lambda x, xp: xp.cos(x))

    def outer(x):
        return while_loop(lambda k, v: k < 3, lambda k, v: (k + 1, inner(v)), (0, inner(x)))

    check_compiles(outer, lambda: [rand(3)])
    assert not counter.graphs


def test_nested_function_without_arrays_gets_numpy(tracer_only):
    inner = xp_compile(lambda n, *, xp: len(xp.__name__) * (xp.__name__ == "numpy"))
    check_compiles(lambda x: x * inner(3) + inner(3, xp=torch), lambda: [rand(2)])


def test_wrapt_wrapper_is_not_skipped(counter):
    @wrapt.decorator
    def plus_100(fn, instance, args, kwargs):
        return fn(*args, **kwargs) + 100

    @plus_100
    def double(x):
        return x * 2

    class Doubler:
        @plus_100
        def double(self, x):
            return x * 2

    doubler = Doubler()
    for fn in (lambda x: double(x), lambda x: doubler.double(x), double):
        compiled = counter.compile(fn)
        assert [compiled(torch.ones(())).item() for _ in range(3)] == [102] * 3
        assert_whole(counter, compiled, rand(dtype=torch.float32))


def test_replaced_method_is_noticed(counter, tracer_only):
    class Model:
        def step(self, x):
            return x + 1

    fn, model = counter.compile(lambda m, x: m.step(x)), Model()
    warm(fn, model, torch.zeros(()))
    Model.step = lambda self, x: x + 2
    assert fn(model, torch.zeros(())) == 2

    class Child(Model):
        pass

    warm(fn, Child(), torch.zeros(()))
    Child.step = lambda self, x: x + 3
    assert fn(Child(), torch.zeros(())) == 3


def test_cache_is_not_skipped(counter):
    @functools.cache
    def noise():
        return torch.randn(3)

    noise()
    check_compiles(lambda x: x + noise(), lambda: [rand(3)])


@pytest.mark.parametrize("strict", [False, True])
def test_own_exception_arrives_unchanged(strict, counter, tracer_only):
    calls = []

    def fn(x):
        if x.ndim != 1:
            calls.append(1)
            raise ValueError("need a vector")
        return x * 2

    compiled = counter.compile(fn, strict=strict)
    with pytest.raises(ValueError, match="need a vector") as caught:
        compiled(rand(2, 2))
    assert caught.value.__context__ is None
    assert calls == [1]
    warm(compiled, rand(2))
    assert_whole(counter, compiled, rand(2))


def uncompilable(x):
    return x * float(np.median(x.numpy()))


def test_fallback_warns_once_and_names_the_line(counter, monkeypatch):
    fn, x = counter.compile(uncompilable, strict=False), rand(3)
    line = uncompilable.__code__.co_firstlineno + 1
    with pytest.warns(
        FallbackWarning, match=rf"(?s)uncompilable.*test_decorator.py:{line}"
    ) as seen:
        assert_same(fn(x), uncompilable(x))
    assert [warning.filename for warning in seen] == [__file__]
    forbid_tracing(monkeypatch)
    assert_same(fn(x), uncompilable(x))
    assert xpcompile.stats(fn).fallbacks == 2


def test_strict_raises_on_every_call(counter):
    fn = counter.compile(uncompilable)
    for _ in range(2):
        with pytest.raises(CompileError, match=r"test_decorator\.py:\d+"):
            fn(rand(3))
    assert_same(xp_compile(lambda x: np.median(x), strict=True)(np.ones(3)), np.float64(1))


def test_side_effects_happen_once(counter, tracer_only):
    log = []

    def fn(x):
        log.append("start")
        return x + 1

    compiled = counter.compile(fn, strict=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        for _ in range(5):
            compiled(rand(2))
    assert log == ["start"] * 5


def test_numpy_imports_no_compiler():
    run_python("""
        import sys, numpy as np, xpcompile

        @xpcompile.xp_compile
        def f(x, xp):
            return xp.while_loop(lambda v: v < 3, lambda v: (v + 1,), (x,))

        assert f(np.asarray(0))[0] == 3
        assert not {"torch", "jax"} & set(sys.modules)
    """)


def test_inductor_under_w_error_leaves_torch_as_it_was():
    run_python(
        """
        import warnings, array_api_compat, torch, xpcompile

        @xpcompile.xp_compile(strict=True)
        def f(x):
            xp = array_api_compat.array_namespace(x)
            return xp.sin(x)

        for x in (torch.ones(3), torch.ones(3) * 1j, torch.ones(3, requires_grad=True) * 2):
            for _ in range(3):
                torch.testing.assert_close(f(x), torch.sin(x))
        assert xpcompile.stats(f).compiles == xpcompile.stats(f).compiled_calls == 3
        assert torch._inductor.config.pattern_matcher
        assert torch._dynamo.config.trace_numpy
        assert not any(hasattr(pattern, "decide") for _, pattern, *_ in warnings.filters)
        """,
        "-W",
        "error",
    )


def test_hot_waits_until_compiling_pays(counter, monkeypatch):
    clock = itertools.count(step=0.25)
    set_clock(monkeypatch, clock.__next__)
    fn = counter.compile(lambda x: x + 1, when="hot")
    for _ in range(5):
        fn(rand(2))
    assert not counter.graphs
    for _ in range(15):
        fn(rand(2))
    assert_whole(counter, fn, rand(2))


def test_mode(counter):
    fn = counter.compile(lambda x, xp: xp.sin(x), strict=False)
    assert_same(plain(fn, torch.zeros(1)), torch.zeros(1))
    assert not counter.graphs
    with xpcompile.mode("strict"), pytest.raises(CompileError):
        xp_compile(uncompilable)(rand(2))
    with pytest.raises(ValueError, match="'of'"):
        xpcompile.mode("of")


def test_mode_from_the_environment(counter, monkeypatch):
    fn = counter.compile(lambda x: x + 1)
    monkeypatch.setenv("XPCOMPILE_MODE", "off")
    fn(rand(2))
    assert not counter.graphs
    with xpcompile.mode("on"):
        warm(fn, rand(2))
    assert counter.runs == 1
    monkeypatch.setenv("XPCOMPILE_MODE", "never")
    with pytest.raises(ValueError, match=r"XPCOMPILE_MODE.*'never'"):
        fn(np.ones(2))

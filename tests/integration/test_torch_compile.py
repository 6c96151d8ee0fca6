"""Every graph goes through ``torch.compile``, whose switches mean what torch documents."""

import warnings

import numpy as np
import pytest
import torch
from support import (
    Counter,
    assert_same,
    assert_whole,
    plain,
    rand,
    run_python,
    use_route,
    warm,
)

import xpcompile
from xpcompile import xp_compile


class Variant:
    """Compiles by Dynamo, by the tracer on tensors, or by the tracer on NumPy input."""

    def __init__(self, name):
        self.name = name

    def compile(self, fn, backend, strict=True, **options):
        numpy = "torch" if self.name == "numpy" else "plain"
        return xp_compile(fn, strict=strict, numpy=numpy, torch={"backend": backend, **options})

    def array(self, dtype="float64"):
        x = np.arange(1, 4, dtype=dtype)
        return x if self.name == "numpy" else torch.from_numpy(x)


@pytest.fixture(params=["dynamo", "trace", "numpy"])
def variant(request, monkeypatch):
    use_route(request.param, monkeypatch)
    return Variant(request.param)


def increment(x):
    return x + 1


def halve(x, *, xp):
    return xp.while_loop(lambda v: xp.max(v) > 1, lambda v: (v / 2,), (x,))[0]


def targets(module):
    modules = [x for x in module.modules() if isinstance(x, torch.fx.GraphModule)]
    return [node.target for x in modules for node in x.graph.nodes]


def assert_plain(counter, fn, x):
    """Check that calls give the right result, and neither compile nor run a graph."""
    before = len(counter.graphs), counter.runs
    for _ in range(4):
        assert_same(fn(x), plain(fn, x))
    assert (len(counter.graphs), counter.runs) == before


@pytest.mark.main_path
def test_every_graph_comes_from_torch_compile(variant, counter, monkeypatch):
    original, active, around_graphs = torch.compile, [], []

    def spy(fn, **keywords):
        compiled = original(fn, **keywords)

        def call(*args, **kwargs):
            active.append(keywords)
            try:
                return compiled(*args, **kwargs)
            finally:
                active.pop()

        return call

    def backend(module, example_inputs):
        around_graphs.append([keywords.get("fullgraph") for keywords in active])
        return counter(module, example_inputs)

    monkeypatch.setattr(torch, "compile", spy)
    fn = variant.compile(halve, backend)
    for x in (variant.array(), variant.array("float32")):
        warm(fn, x)
        assert_whole(counter, fn, x)
    assert around_graphs == [[True], [True]]


@pytest.mark.parametrize(
    "loop",
    [
        halve,
        lambda x: xpcompile.fori_loop(0, 50, lambda i, v: (v / 2,), (x,)),
        lambda x: xpcompile.scan(lambda total, entry: (total + entry, total), x[0], x),
    ],
    ids=["while_loop", "fori_loop", "scan"],
)
def test_backend_gets_torchs_while_loop(loop, variant, counter):
    fn = variant.compile(loop, counter)
    warm(fn, variant.array())
    assert_whole(counter, fn, variant.array())
    (module,) = counter.graphs
    assert targets(module).count(torch.ops.higher_order.while_loop) == 1


# Switching it off


def test_torchdynamo_disable(variant, counter, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert_plain(counter, variant.compile(increment, counter), variant.array())


def test_torchdynamo_disable_spares_what_is_compiled(variant, counter, monkeypatch):
    """``torch.compile`` reads the variable when it is called, and not on every call after."""
    fn = variant.compile(increment, counter)
    warm(fn, variant.array())
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert_whole(counter, fn, variant.array())
    assert_plain(counter, variant.compile(lambda x: x + 2, counter), variant.array())


def test_disable_option(variant, counter):
    assert_plain(counter, variant.compile(increment, counter, disable=True), variant.array())


@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
def test_force_eager(is_warm, variant, counter):
    fn, x = variant.compile(increment, counter), variant.array()
    if is_warm:
        warm(fn, x)
    with torch.compiler.set_stance("force_eager"):
        assert_plain(counter, fn, x)
    warm(fn, x)
    assert_whole(counter, fn, x)
    assert len(counter.graphs) == 1


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
def test_disabled_function_stays_out_of_graphs(is_warm, variant, counter):
    disabled = torch.compiler.disable(lambda x, xp: xp.sin(x))
    helpers = [(lambda x, xp: xp.cos(x)) if is_warm else disabled]
    fn, x = (
        variant.compile(lambda x, xp: helpers[0](x, xp) + 1, counter, strict=False),
        variant.array(),
    )
    warm(fn, x)
    assert len(counter.graphs) >= is_warm
    helpers[0] = disabled
    for _ in range(5):
        assert_same(fn(x), plain(fn, x))
    names = [str(target) for module in counter.graphs for target in targets(module)]
    assert [name for name in names if "sin" in name] == []


# The other stances


def test_eager_on_recompile(variant, counter):
    fn = variant.compile(increment, counter)
    warm(fn, variant.array())
    with torch.compiler.set_stance("eager_on_recompile"):
        assert_whole(counter, fn, variant.array())
        assert_plain(counter, fn, variant.array("float32"))
    warm(fn, variant.array("float32"))
    assert_whole(counter, fn, variant.array("float32"))


def test_fail_on_recompile(variant, counter):
    fn = variant.compile(increment, counter, strict=False)
    warm(fn, variant.array())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_whole(counter, fn, variant.array())
        with pytest.raises(RuntimeError, match="fail_on_recompile"):
            warm(fn, variant.array("float32"))
    assert len(counter.graphs) == 1
    warm(fn, variant.array("float32"))
    assert_whole(counter, fn, variant.array("float32"))


def test_eager_then_compile(variant, counter):
    fn, x = variant.compile(increment, counter), variant.array()
    with torch.compiler.set_stance("eager_then_compile"):
        assert_same(fn(x), x + 1)
        assert not counter.graphs
        warm(fn, x)
        assert_whole(counter, fn, x)


def test_force_backend(variant, counter):
    fn, x, forced = variant.compile(increment, counter), variant.array(), Counter()
    warm(fn, x)
    runs = counter.runs
    with torch.compiler.set_stance(force_backend=forced):
        warm(fn, x)
        assert_whole(forced, fn, x)
    assert counter.runs == runs
    warm(fn, x)
    assert_whole(counter, fn, x)


def test_reset(variant, counter):
    fn, x = variant.compile(increment, counter), variant.array()
    warm(fn, x)
    torch.compiler.reset()
    assert_same(warm(fn, x), x + 1)
    assert_whole(counter, fn, x)
    assert len(counter.graphs) == 2


# Options


def test_default_mode_is_not_passed_on(variant, counter):
    fn = variant.compile(increment, counter, mode="default")  # The backend takes no keywords.
    warm(fn, variant.array())
    assert_whole(counter, fn, variant.array())


@pytest.mark.parametrize("keywords", [{"mode": "max-autotune"}, {"options": {"level": 3}}])
def test_other_modes_and_options_are_passed_on(keywords, route):
    seen = []

    def backend(module, example_inputs, **given):
        seen.append(given)
        return module

    warm(xp_compile(increment, strict=True, torch={"backend": backend, **keywords}), torch.ones(3))
    assert seen == [keywords]


@pytest.mark.parametrize(
    "options",
    [{"mode": "default", "options": {"fallback_random": True}}, {"options": {"cpp_wrapper": "no"}}],
)
def test_refuses_what_torch_refuses(options):
    with pytest.raises(RuntimeError) as expected:
        torch.compile(increment, **options, disable=True)
    with pytest.raises(RuntimeError) as actual:
        xp_compile(increment, torch={**options, "disable": True})(torch.ones(3))
    assert str(actual.value) == str(expected.value)


@pytest.mark.skipif(
    not hasattr(torch.compiler, "set_default_backend"), reason="this torch has one default backend"
)
@pytest.mark.parametrize("options", [{}, {"backend": None}])
def test_default_backend(options, route, counter):
    fn = xp_compile(increment, strict=True, torch=options)
    torch.compiler.set_default_backend(counter)
    try:
        warm(fn, torch.ones(3))
        assert_whole(counter, fn, torch.ones(3))
    finally:
        torch.compiler.set_default_backend(None)


# What stays as it is


@pytest.mark.slow
def test_torch_is_left_alone():
    """In a new process, since torch's first compile patches torch, and turns validation off."""
    run_python("""
        import sys, types, numpy as np, torch, xpcompile
        from torch.distributions import Distribution, Normal

        def is_validated():
            try:
                Normal(0.0, -1.0)
            except ValueError:
                return True
            return False

        def functions():
            found = {}
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] == "torch" and type(module) is types.ModuleType:
                    for key, value in list(vars(module).items()):
                        found[name, key] = value
                        if issubclass(type(value), type):
                            found |= {(name, key, k): x for k, x in list(vars(value).items())}
            kinds = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
            kinds += (classmethod, staticmethod, property)
            return found, {k for k, x in found.items() if type(x) in kinds}

        def replaced(before):
            now, _ = functions()
            return {key for key in before[1] if now.get(key) is not before[0][key]}

        def loops(x, xp):
            return xp.while_loop(lambda v: xp.max(v) > 1, lambda v: (v / 2,), (x,))

        def branches(x, xp):
            return loops(x, xp) if xp.max(x) > 0 else x

        def use(backend):
            for fn, x in ((loops, torch.ones(3)), (branches, torch.ones(3)), (loops, np.ones(3))):
                options = {"strict": True, "numpy": "torch", "torch": {"backend": backend}}
                compiled = xpcompile.xp_compile(fn, **options)
                for _ in range(3):
                    compiled(x * 8)
                assert xpcompile.stats(compiled).compiles == 1

        assert is_validated()
        use("eager")
        assert is_validated()

        seen = []
        def backend(module, example_inputs):
            seen.append(replaced(before))
            return module

        # torch replaces some functions for good, and others for the length of each compile.
        torch.compile(lambda x: x + 2, fullgraph=True, backend="eager")(torch.ones(3))
        before = functions()
        torch.compile(lambda x: x + 3, fullgraph=True, backend=backend)(torch.ones(3))
        by_torch = seen.pop()
        Distribution.set_default_validate_args(True)

        use(backend)
        assert [names - by_torch for names in seen] == [set()] * 3, [x - by_torch for x in seen]
        assert not replaced(before), replaced(before)
        assert is_validated()
    """)


def loss(v, w):
    return (v.sin() * w).sum() ** 2


@pytest.mark.main_path
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # Forward mode uses it.
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev, torch.func.hessian])
def test_a_derivative_by_torch_func(transform):
    fn = xp_compile(lambda v, w: transform(loss)(v, w), when="first")
    for _ in range(3):
        v, w = rand(4), rand(4)
        assert_same(fn(v, w), transform(loss)(v, w))
    assert xpcompile.stats(fn).compiled_calls == 2  # The first call has met the tracer's limit.
    w.requires_grad_()
    with warnings.catch_warnings(action="ignore", category=xpcompile.FallbackWarning):
        outcomes = fn(v, w), transform(loss)(v, w)
    assert_same(*(torch.autograd.grad(y.sum(), w) for y in outcomes))
    with torch.autograd.graph.save_on_cpu():  # The trace that failed has left nothing switched.
        assert w.sin().requires_grad

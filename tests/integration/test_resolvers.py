"""The failure that xpcompile exists for: resolving the namespace inside a trace."""

import importlib

import array_api_compat
import numpy as np
import pytest
import torch
from scipy._lib._array_api import is_torch_array, xp_vector_norm
from support import (
    RESOLVER,
    Counter,
    assert_same,
    check_compiles,
    plain,
    rand,
    run_python,
    slow,
    use_route,
    warm,
)

import xpcompile
from xpcompile import array_namespace, callback, check, cond, scan, while_loop, xp_compile

#: Where SciPy keeps its copy of array-api-compat.
SCIPY_COMPAT = is_torch_array.__module__.removesuffix(".common._helpers")


def test_same_results_as_compat(xp):
    x = xp.ones(2)
    for options in ({}, {"use_compat": False}):
        expected = array_api_compat.array_namespace(x, **options)
        assert array_namespace(x, 1.0, None, x, **options) is expected


@pytest.mark.parametrize("xs", [(), (1.0, None), (np.ones(1), torch.ones(1)), ([1],), ("x",)])
def test_same_errors_as_compat(xs):
    with pytest.raises(TypeError) as expected:
        array_api_compat.array_namespace(*xs)
    with pytest.raises(TypeError) as actual:
        array_namespace(*xs)
    assert str(actual.value) == str(expected.value)


def test_compat_resolver_untouched(counter):
    @counter.compile
    def fn(x):
        xp = array_api_compat.array_namespace(x)
        return xp.sin(x)

    x = rand(3)
    assert_same(warm(fn, x), torch.sin(x))
    assert counter.runs == 1


def test_resolver_error_can_be_caught():
    def fn(x):
        try:
            array_api_compat.array_namespace(x, "text")
        except TypeError:
            return x + 1
        return x

    check_compiles(fn, lambda: [rand(2)])


@pytest.mark.parametrize("spelling", ["function", "method"])
def test_scipy_helper_in_the_condition(spelling):
    def fn(r, *, xp):
        loop = while_loop if spelling == "function" else xp.while_loop
        return loop(lambda r: xp_vector_norm(r, axis=-1) > 1e-3, lambda r: (r / 2,), (r,))

    check_compiles(fn, lambda: [rand(5)], "aot_eager")


def test_resolver_in_a_body():
    def body(k, v):
        return k + 1, array_namespace(v).cos(v)

    check_compiles(lambda x: while_loop(lambda k, v: k < 3, body, (0, x)), lambda: [rand(3)])


def test_bare_torch_loop_fails_or_warns_until_it_is_decorated():
    done = run_python("""
        import warnings, array_api_compat, torch, xpcompile

        def solve(x):
            def body(k, v):
                xp = array_api_compat.array_namespace(v)
                return k + 1, xp.sin(v)
            return torch.while_loop(lambda k, v: k < 3, body, (torch.tensor(0), x))[1]

        x = torch.ones(3)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            try:
                solve(x)
            except Exception:
                print("fails")
            else:
                print("warns" if any("lru_cache" in str(w.message) for w in seen) else "works")

        warnings.simplefilter("error")
        cured = xpcompile.xp_compile(solve, strict=True, torch={"backend": "aot_eager"})
        torch.testing.assert_close(cured(x), x.sin().sin().sin())
        assert xpcompile.stats(cured).compiles == 1
        assert xpcompile.explain(cured, x).route == "trace"
    """)
    fails = torch.__version__ < "2.12" and array_api_compat.__version__.startswith("1.14")
    assert (done.stdout, done.stderr) == ("fails\n" if fails else "warns\n", "")


@pytest.mark.parametrize(
    ("resolver", "namespace"),
    [
        ("xpcompile", "array_api_compat.torch"),
        ("array_api_compat", "array_api_compat.torch"),
        (SCIPY_COMPAT, f"{SCIPY_COMPAT}.torch"),
        ("sklearn.externals.array_api_compat", "sklearn.externals.array_api_compat.torch"),
    ],
)
def test_resolver_under_dynamo_ends_in_the_list(resolver, namespace, counter, monkeypatch):
    use_route("dynamo", monkeypatch)
    resolve = importlib.import_module(resolver).array_namespace
    traced = []

    def backend(module, example_inputs):
        traced.extend(torch._guards.TracingContext.get_traced_code())
        return counter(module, example_inputs)

    def fn(x):
        xp = resolve(x, 1.0, None, x)
        return xp.sin(x), xp.__name__

    x = rand(3)
    result = xp_compile(fn, strict=True, torch={"backend": backend})(x)
    assert_same(result, (x.sin(), namespace))
    assert counter.runs == 1
    assert importlib.import_module(RESOLVER).resolve_by_list.__code__ in traced
    assert "_cls_to_namespace" not in [code.co_name for code in traced]


def test_use_compat_that_is_falsy():
    def fn(x):
        return x + 1, array_namespace(x, use_compat=0).__name__

    x = rand(3)
    assert_same(xp_compile(fn, torch={"backend": "eager"})(x), fn(x))


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
def test_old_api_version_warns():
    fn = xp_compile(
        lambda x: array_namespace(x, api_version="2022.12").sin(x), torch={"backend": "eager"}
    )
    array_api_compat.common._helpers._cls_to_namespace.cache_clear()  # It warns once.
    with pytest.warns(UserWarning, match="2022.12"):
        fn(rand(3))


@xp_compile
def library_function(matrix, x, *, xp):
    check(xp.all(xp.isfinite(x)), "x must be finite", FloatingPointError)
    diagonal = xp.linalg.diagonal(matrix)

    def body(k, v):
        v += 1
        return k + 1, cond(k % 2 == 0, lambda: matrix @ v / diagonal, lambda: v * v[k])

    k, v = while_loop(lambda k, v: k < 3, body, (0, x))
    return k, scan(lambda total, entry: (total + entry, total), 0.0, v)[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
class TestUnderTheUsersCompile:
    def test_resolver(self, counter):
        fn = torch.compile(lambda x: array_namespace(x, 1).sin(x), fullgraph=True, backend=counter)
        x = rand(3)
        assert_same(fn(x), torch.sin(x))
        assert counter.runs == 1

    @pytest.mark.parametrize("backend", ["eager", "aot_eager", slow("inductor")])
    def test_decorated_function(self, backend):
        torch.compiler.reset()
        counter = Counter(backend)
        fn = torch.compile(lambda a, x: library_function(a, x * 2), fullgraph=True, backend=counter)
        a, x = rand(4, 4), rand(4)
        assert_same(fn(a, x), plain(library_function, a, x * 2))
        assert (len(counter.graphs), counter.runs) == (1, 1)
        with pytest.raises(FloatingPointError, match="x must be finite"):
            fn(a, x / 0)

    def test_gradient(self):
        fn = torch.compile(
            lambda a, x: library_function(a, x)[1], fullgraph=True, backend="aot_eager"
        )
        a, x = rand(4, 4).requires_grad_(), rand(4)
        expected = torch.autograd.grad(plain(library_function, a, x)[1].sum(), a)
        assert_same(torch.autograd.grad(fn(a, x).sum(), a), expected)

    def test_callbacks(self):
        seen = []

        @xp_compile
        def count(x):
            callback(lambda: seen.append("start"))
            xpcompile.fori_loop(
                0, 2, lambda i: callback(lambda i: seen.append(int(i)), i) or (), ()
            )
            return x + 1

        torch.compile(count, fullgraph=True, backend="aot_eager")(rand(2))
        assert seen == ["start", 0, 1]

    def test_changing_sizes_and_floats(self):
        @xp_compile
        def halve(x, tol, *, xp):
            return while_loop(lambda v: xp.max(xp.abs(v)) > tol, lambda v: (v / 2,), (x,))

        fn = torch.compile(halve, fullgraph=True, backend="aot_eager")
        for n in range(2, 6):
            x = rand(n)
            assert_same(fn(x, 10.0**-n), plain(halve, x, 10.0**-n))

    def test_graph_break(self, capsys):
        @xp_compile
        def noisy(x, *, xp):
            print("hello")
            return while_loop(lambda v: xp.sum(v) < 10, lambda v: (v + 1,), (x,))[0]

        x = torch.zeros(2)
        assert_same(torch.compile(lambda x: noisy(x) + 1, backend="eager")(x), x + 6)
        assert capsys.readouterr().out == "hello\n"

"""Each listed call gives the plain result, and ends up whole unless it is named here."""

import ast
import warnings

import calls
import pytest
import scipy
from support import ROOT, Counter, NotWhole, assert_same, plain_runs

import xpcompile

LISTED = calls.expressions(calls.LIST)

NUMPY_ONLY = "SciPy computes it in NumPy, and returns no tensor"

#: Why a call is not whole. It must give the right result all the same.
NOT_WHOLE_WRAPPED = {
    "scipy.signal.detrend(v)": "all of it runs in NumPy, which leaves nothing to compile",
    "scipy.integrate.simpson(m, axis=-1)": NUMPY_ONLY,
}
NOT_WHOLE_DECORATED = {
    "scipy.integrate.simpson(m, axis=-1)": NUMPY_ONLY,
    "scipy.stats.mode(torch.round(v))": "the number of distinct values depends on the data",
    "scipy.stats.fligner(v, w)": "its path depends on the data, so a call tries several graphs",
    "scipy.stats.ranksums(v, w)": NUMPY_ONLY,
    "scipy.stats.yeojohnson(v, 0.5)": NUMPY_ONLY,
    "scipy.stats.boxcox(p, 0.5)": NUMPY_ONLY,
    "scipy.stats.linregress(v, w)": NUMPY_ONLY,
    "scipy.signal.welch(v, nperseg=16)": NUMPY_ONLY,
    "scipy.signal.sawtooth(v)": NUMPY_ONLY,
    "scipy.linalg.toeplitz(v)": NUMPY_ONLY,
}
#: SciPy 1.18 computes these on tensors.
SINCE_1_18 = ("scipy.integrate.simpson", "scipy.stats.linregress", "scipy.signal.sawtooth")
ON_TENSORS = () if scipy.__version__.startswith("1.17.") else SINCE_1_18


def cases(expressions, known):
    def marks(line):
        if line not in known or line.startswith(ON_TENSORS):
            return ()
        return pytest.mark.xfail(raises=NotWhole, reason=known[line], strict=True)

    return [pytest.param(line, marks=marks(line), id=line) for line in expressions]


def callee(expression):
    """The dotted name, if the expression is one call of a library's function. Else ``None``."""
    node = ast.parse(expression, mode="eval").body
    name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    return name if name.replace(".", "").isidentifier() else None


def check_call(fn, expression, counter, compiled):
    """`compiled` is the one compiled function that `fn` calls, or ``None`` if there are several."""
    plain = calls.as_function(expression)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", xpcompile.FallbackWarning)
        warnings.simplefilter("ignore", (RuntimeWarning, DeprecationWarning))
        for seed in range(5):
            before = counter.runs
            assert_same(fn(*calls.inputs(seed)), plain(*calls.inputs(seed)), rtol=1e-7)
    runs = counter.runs - before
    if seen:
        raise NotWhole(seen[0].message)
    if runs == 0 or (compiled is not None and runs != 1):
        raise NotWhole(f"The last call ran {runs} graphs.")
    if compiled is not None and plain_runs(compiled) > 2:
        raise NotWhole(f"{plain_runs(compiled)} of 5 calls ran plain.")


@pytest.mark.parametrize("expression", cases(LISTED, NOT_WHOLE_WRAPPED))
def test_wrapped(expression):
    counter, fn = Counter("aot_eager"), calls.as_function(expression)
    scope, package, name = fn.__globals__, fn.__code__.co_names[0], callee(expression)
    scope[package] = counter.wrap(scope[package], strict=False)
    check_call(fn, expression, counter, eval(name, scope) if name else None)


# For one call of a function, the decorator would compile the same graph as `wrap`.
DECORATED = [line for line in LISTED if not callee(line) or line in NOT_WHOLE_WRAPPED]
DECORATED += calls.expressions(calls.LONGER_LIST)


@pytest.mark.parametrize("expression", cases(DECORATED, NOT_WHOLE_DECORATED))
def test_decorated(expression):
    counter = Counter("aot_eager" if expression in LISTED else "eager")
    fn = counter.compile(calls.as_function(expression), strict=False)
    check_call(fn, expression, counter, fn)


@pytest.mark.parametrize("expression", LISTED[::12])
def test_sample_on_inductor(expression):
    plain = calls.as_function(expression)
    fn = xpcompile.xp_compile(plain, strict=True)
    for seed in range(4):
        assert_same(fn(*calls.inputs(seed)), plain(*calls.inputs(seed)))
    assert xpcompile.stats(fn).compiles == 1


def test_lists_are_complete():
    coverage = (ROOT / "docs" / "coverage.md").read_text()
    assert len(LISTED) == 84
    assert [line for line in LISTED if line not in coverage] == []
    assert NOT_WHOLE_WRAPPED.keys() <= set(LISTED)
    assert NOT_WHOLE_DECORATED.keys() <= set(DECORATED)

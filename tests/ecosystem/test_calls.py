"""Each listed call gives the plain result, and ends up whole unless it is named here."""

import ast
import warnings

import calls
import pytest
import scipy
import torch
from support import ROOT, Counter, NotWhole, assert_same, plain_runs

import xpcompile

LISTED = calls.expressions(calls.LIST)

NUMPY_ONLY = "SciPy computes it in NumPy, and returns no tensor"

#: By how a call starts, why it is not whole. It must give the right result all the same.
SHRINKS = "a loop's arrays shrink by a mask"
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
    "scipy.differentiate.derivative(": SHRINKS,
    "scipy.integrate.tanhsinh(": "which integrals it refines depends on the data",
    "scipy.stats.monte_carlo_test(": "its resamples all have the observed skew, to rounding",
    "scipy.stats.power(": "it hands a tensor to NumPy",
    "scipy.integrate.qmc_quad(": "it seeds generators from the operating system",
}
#: SciPy 1.18 computes these on tensors.
SINCE_1_18 = ("scipy.integrate.simpson", "scipy.stats.linregress", "scipy.signal.sawtooth")
ON_TENSORS = () if scipy.__version__.startswith("1.17.") else SINCE_1_18
if ON_TENSORS and torch.__version__ >= "2.14":  # Before, its loop is short enough to be unrolled.
    NOT_WHOLE_DECORATED["scipy.stats.cramervonmises("] = SHRINKS


def sampled(expressions, marks, every):
    """One in `every` of the cases runs by default, and the others with ``-m slow``."""
    return [
        pytest.param(line, marks=marks(line) + [pytest.mark.slow] * bool(i % every), id=line)
        for i, line in enumerate(expressions)
    ]


def cases(expressions, known, every=1):
    def marks(line):
        reasons = [why for start, why in known.items() if line.startswith(start)]
        if not reasons or line.startswith(ON_TENSORS):
            return []
        return [pytest.mark.xfail(raises=NotWhole, reason=reasons[0], strict=True)]

    return sampled(expressions, marks, every)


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
DECORATED += calls.expressions(calls.LONGER_LIST) + calls.expressions(calls.MARKED_LIST)


@pytest.mark.parametrize("expression", cases(DECORATED, NOT_WHOLE_DECORATED, 6))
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
    assert [x for x in NOT_WHOLE_DECORATED if not any(y.startswith(x) for y in DECORATED)] == []


@pytest.mark.skipif(bool(ON_TENSORS), reason="the lists are for SciPy 1.17")
@pytest.mark.parametrize("module", [scipy.fft, scipy.integrate, scipy.special, scipy.stats])
def test_all_that_scipy_marks_for_torch_are_listed(module):
    from scipy._lib._array_api import xp_capabilities_table

    def is_marked(name):
        entry = xp_capabilities_table.get(getattr(module, name))
        if entry is None or entry["out_of_scope"]:
            return False
        is_excluded = "torch" in dict([*entry["skip_backends"], *entry["xfail_backends"]])
        return not is_excluded and (not entry["np_only"] or "torch" in entry["exceptions"])

    marked = [f"{module.__name__}.{name}(" for name in filter(is_marked, module.__all__)]
    assert marked
    assert [x for x in marked if not any(x in line for line in LISTED + DECORATED)] == []

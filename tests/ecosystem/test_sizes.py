"""A few graphs serve each listed call on sizes that it has never seen."""

import array_api_extra
import calls
import pytest
import sklearn
import torch
from support import assert_serves_new_calls
from test_calls import LISTED, NUMPY_ONLY, ON_TENSORS, sampled

import xpcompile

ROW_BY_ROW = "scikit-learn fills the diagonal in a Python loop over the rows"
NOT_FOR_ANY_SIZE = {"scipy.integrate.simpson(m, axis=-1)": NUMPY_ONLY}
if sklearn.__version__.startswith(("1.8.", "1.9.")):
    NOT_FOR_ANY_SIZE["sklearn.metrics.pairwise.rbf_kernel(m, m)"] = ROW_BY_ROW
    NOT_FOR_ANY_SIZE["sklearn.metrics.pairwise.euclidean_distances(m, m)"] = ROW_BY_ROW
if array_api_extra.__version__ == "0.11.0":  # The last that takes array-api-compat 1.14.
    NOT_FOR_ANY_SIZE["array_api_extra.pad(m, 2)"] = "it hands the widths to torch as tensors"


def marks(line):
    if line not in NOT_FOR_ANY_SIZE or line.startswith(ON_TENSORS):
        return []
    errors = AssertionError, xpcompile.CompileError
    return [pytest.mark.xfail(raises=errors, reason=NOT_FOR_ANY_SIZE[line], strict=True)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("expression", sampled(LISTED, marks, 3))
def test_any_size(counter, expression):
    fn = counter.compile(calls.as_function(expression))
    assert_serves_new_calls(fn, calls.inputs_of_new_size, counter)


@pytest.mark.parametrize("expression", LISTED[5::21])
def test_sample_on_inductor(expression):
    fn = xpcompile.xp_compile(calls.as_function(expression), strict=True)
    assert_serves_new_calls(fn, calls.inputs_of_new_size)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_library_that_torch_compile_has_traced(counter):
    """Dynamo then has left one of xpcompile's modules among the library's globals."""
    plain = calls.as_function("scipy.special.logsumexp(m, axis=-1)")
    counter.compile(plain)(*calls.inputs(0))
    torch.compile(plain, backend="eager")(*calls.inputs(0))
    assert_serves_new_calls(counter.compile(plain), calls.inputs_of_new_size, counter)

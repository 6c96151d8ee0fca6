"""The listed calls, through `wrap` where a user could write them so, and through the decorator."""

import warnings

import calls
import pytest
from support import Counter, assert_same

import xpcompile


def is_whole(expression, backend, *, wrapped):
    """Whether a call ends up whole. Raises if it is ever wrong."""
    counter, plain = Counter(backend), calls.as_function(expression)
    if wrapped:
        fn = calls.as_function(expression)
        for name in fn.__code__.co_names[:1]:
            fn.__globals__[name] = counter.wrap(fn.__globals__[name], strict=False)
    else:
        fn = counter.compile(plain, strict=False)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", xpcompile.FallbackWarning)
        warnings.simplefilter("ignore", (RuntimeWarning, DeprecationWarning))
        for seed in range(5):
            runs = counter.runs
            assert_same(fn(*calls.inputs(seed)), plain(*calls.inputs(seed)), rtol=1e-7)
    if not wrapped:
        ledger = xpcompile._api.decorator.runtime_of(fn).ledger
        return not seen and (ledger.plain_runs <= 2, counter.runs - runs) == (True, 1)
    return not seen and counter.runs > runs


@pytest.mark.parametrize("wrapped", [False, True], ids=["decorated", "wrapped"])
def test_list(wrapped):
    listed = calls.expressions(calls.LIST)
    plain = [line for line in listed if not is_whole(line, "aot_eager", wrapped=wrapped)]
    assert len(listed) == 84
    assert len(plain) <= 2, plain


def test_longer_list():
    listed = calls.expressions(calls.LONGER_LIST)
    plain = [line for line in listed if not is_whole(line, "eager", wrapped=False)]
    assert len(plain) <= 0.08 * len(listed), plain


@pytest.mark.parametrize("expression", calls.expressions(calls.LIST)[::12])
def test_sample_on_inductor(expression):
    plain = calls.as_function(expression)
    fn = xpcompile.xp_compile(plain, strict=True)
    for seed in range(4):
        assert_same(fn(*calls.inputs(seed)), plain(*calls.inputs(seed)))
    assert xpcompile.stats(fn).compiles == 1

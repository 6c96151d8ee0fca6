"""Assertions with which a library's own tests keep its functions whole and correct."""

import sys

from xpcompile._api.explain import SideCall
from xpcompile._core.function import context
from xpcompile._core.state.compare import assert_same
from xpcompile._core.util.aliases import Function

__all__ = ["assert_compiles"]


def assert_compiles(fn: Function, /, *args: object, **kwargs: object) -> None:
    """Raise ``AssertionError`` unless ``fn(*args, **kwargs)`` is whole and equals the plain call.

    Results and changes to the arguments are compared: types, dtypes and shapes exactly, and values
    to rounding. The calls run on copies of the arguments, with the function's own backend.

    Examples
    --------
    >>> import torch, xpcompile.testing
    >>> double = xpcompile.xp_compile(lambda x: 2 * x, torch={"backend": "eager"})
    >>> xpcompile.testing.assert_compiles(double, torch.ones(3))
    """
    __tracebackhide__ = True
    side = SideCall(fn, args, kwargs)
    side.warm_up()
    if not side.whole:
        raise AssertionError(str(side.report()))
    compiled_arguments, plain_arguments = side.arguments(), side.arguments()
    torch = sys.modules.get("torch")
    random_state = torch.get_rng_state() if torch else None
    actual = side.run(*compiled_arguments)
    if torch:
        torch.set_rng_state(random_state)  # Both calls draw the same numbers.
    with context.changed(mode="off"):
        expected = side.job.plain(*plain_arguments, context.Replay(silent=True))
    assert_same(actual, expected, "the result")
    named = side.job.parameters.named
    for (name, a), (_, b) in zip(named(*compiled_arguments), named(*plain_arguments), strict=True):
        assert_same(a, b, f"the argument {name}")

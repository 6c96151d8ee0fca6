"""Control flow as plain Python: the reference for every other engine."""

import warnings

from xpcompile._core.control import carries
from xpcompile._core.control.engine import Engine, Step
from xpcompile._core.function import context
from xpcompile._core.function.arguments import counts_as_array, namespace_of
from xpcompile._core.util.aliases import Args, Array, Function
from xpcompile._core.util.origin import caller_level


def fail(message: str, error: type[BaseException]) -> None:
    """Raise or warn, as a failed `check` does."""
    if not issubclass(error, Warning):
        raise error(message)
    warnings.warn(message, error, stacklevel=caller_level())


def _snapshot(value: object) -> object:
    """Return a callback's argument as compiled code would deliver it: copied, and without grad."""
    if type(value) is tuple:
        return tuple(map(_snapshot, value))
    if not counts_as_array(value):
        return value
    return carries.copy(namespace_of(value), value.detach() if hasattr(value, "detach") else value)


def fail_unless(ok: Array, message: str, error: type[BaseException]) -> None:
    """Do a `check` in a callback, for a graph that has no plain function to fall back to."""
    if not ok:
        fail(message, error)


class EagerEngine(Engine):
    """Runs control flow at once, on real arrays."""

    def knows(self, value: Array) -> bool:
        return True

    def scan(self, step: Step, carry: list[Array], xs: list[Array]) -> list[Array]:
        xp = namespace_of(xs[0])
        rows = []
        for x in zip(*map(xp.unstack, xs), strict=True):
            results = step(*carry, *x)
            carry, row = results[: len(carry)], results[len(carry) :]
            rows.append(row)
        return [*carry, *(xp.stack(column) for column in zip(*rows, strict=True))]

    def callback(self, fn: Function, args: Args) -> None:
        replay = context.CURRENT.get().replay
        if replay is None:
            fn(*map(_snapshot, args))
        elif not replay.skips():
            with context.changed(replay=None):
                fn(*map(_snapshot, args))


EAGER = EagerEngine()

"""The ways in which a recording ends early."""

from xpcompile._core.state.effects import RANDOM, WARNS
from xpcompile._core.state.facts import Fact
from xpcompile._core.util import advice
from xpcompile._core.util.errors import Failure, NeedsFirst, summary


class Abort(BaseException):
    """Ends a speculative run before it does anything that cannot be undone."""


class Warned(Failure):
    """The call has issued a warning, which a graph would not."""


def warned() -> Warned:
    return Warned(*WARNS)


class Disagrees(Failure):
    """A rehearsal has run to its end, and its result is not that of the real call."""


class Passing(Failure):
    """An obstacle that other data may well avoid."""


class Unsettled(Passing):
    """The call has changed a library's own state, as it would once to fill a cache."""


class Unprepared(Passing):
    """A rehearsal needs something to be done before the real call, which the next one will do."""


class SideEffect(NeedsFirst):
    """The call has changed the user's state. Dynamo could replay that."""


class UnsettledByUser(Unsettled, SideEffect):
    """Where Dynamo is not asked, that too may have been only to fill a cache."""


def side_effect(fact: Fact) -> Failure:
    if isinstance(fact.contents, bytes):  # The state of a generator.
        return Failure(*RANDOM)
    kind = Unsettled if fact.of_library else SideEffect
    return kind(f"it changes {fact.label.rstrip('.')}, a side effect", advice.CALLBACK)


def as_failure(error: Exception) -> Failure:
    """Nothing that goes wrong in taking notes may disturb the call."""
    if isinstance(error, Failure):
        return error
    return Failure(f"recording it failed ({summary(error)})")

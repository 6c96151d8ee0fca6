"""Why a call runs plain although nothing rules out a graph. These are keys of ``plain_calls``."""

from typing import NamedTuple


class Reason(NamedTuple):
    """Why a call runs plain, where no `Failure` is to blame."""

    #: Completes "f runs plain because ...".
    cause: str
    #: What to do if it goes on. Only the reasons that have advice lead to a warning.
    advice: str = ""


SWITCHED_OFF = Reason("compiling is switched off")
NO_COMPILER = Reason("its array library has no compiler")
NO_ARRAYS = Reason("it gets no arrays")
OTHER_TABLE = Reason("it gets a pandas object that holds more than plain numbers")
STRICT_ERRORS = Reason("numpy.errstate or JAX is set to raise on floating-point errors")
TRANSFORMED = Reason("it is part of a JAX transform")
NOT_WORTH_COMPILING = Reason("its calls have not yet taken as long as a compile")
OVER_BUDGET = Reason("its calls have not yet taken long enough to pay for warming up")
COMPILING = Reason("its graph is being compiled")

BUSY = Reason("another thread is warming it up")
VALIDATING = Reason("its graph is being compared with the plain call")
SLOWER = Reason("its graph is slower than the plain call")
BACKING_OFF = Reason("so many of its calls run plain that this one was not looked at")
RAISES = Reason("such calls have been raising")
CHANGES_INSTANCE = Reason("it changes its instance")
UNFINISHED = Reason("the call was refused, or has not finished")

TRACING = Reason(
    "it is in warm-up, being traced",
    "Its arguments or its path through the data keep changing. Let fewer of them vary.",
)
UNREPEATED = Reason(
    "its sizes, numbers or other arguments seldom repeat",
    "Each string and each length of a list needs a graph of its own: keep those fixed. So does a "
    "size or number that xpcompile.explain(fn, *args) shows as static.",
)
LONG_WARM_UP = Reason(
    "warming it up costs more than its calls have paid for",
    'Call xpcompile.wait() between its first calls, or let them wait with when="first".',
)
SHARED_GENERATOR = Reason(
    "it draws random numbers while other threads may draw too",
    "Before the threads start, call it twice, then xpcompile.wait(), then three more times.",
)
MADE_ANEW = Reason(
    "it is made anew for every few calls",
    "Define and wrap it once, outside the loop, and pass in what changes.",
)
GUARDS_FAIL = Reason(
    "the guards of its graphs fail",
    "Its path depends on the data or on Python's state, or a check fails. "
    "xpcompile.explain(fn, *args) lists the guards.",
)

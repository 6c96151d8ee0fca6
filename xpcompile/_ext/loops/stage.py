"""The interface between rewritten code and the array library that traces it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias, TypeVar

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.trace.monitor import Monitor
from xpcompile._core.util.aliases import Array, Function
from xpcompile._core.util.clones import Clones
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.ownership import owner_of
from xpcompile._ext.dynamic.symbolic import SymbolicTracer

T = TypeVar("T")
#: An array or a number, which may be a proxy.
Leaf: TypeAlias = Any
#: ``True``, ``False``, or a data-dependent proxy for one of them.
Truth: TypeAlias = Any
#: Runs a loop or branch plain, and gives its results, with ``None`` for those never needed.
RunPlain: TypeAlias = Callable[[], list[Leaf | None]]


class ArrayType(NamedTuple):
    """What two arrays must share to take the same place in a carry or a branch's result."""

    dtype: str
    shape: tuple[int, ...]
    #: What else has to be the same for two arrays to behave alike.
    details: Hashable


class Traced(NamedTuple):
    """A block, with what it is to return."""

    block: Any
    results: Sequence[Leaf]
    #: Whether it is a branch that leaves a loop.
    is_exit: bool = False


@dataclass(frozen=True)
class Choice:
    """A part of a call's result that is one of `options`, chosen by the data-dependent `tag`."""

    tag: Leaf
    options: Mapping[int, object]


class Stage:
    """Adds loops and branches to a trace. Its symbolic tracer handles their numbers."""

    def __init__(self, symbolic: SymbolicTracer, clones: Clones, monitor: Monitor) -> None:
        self.symbolic, self.clones, self.monitor, self.run = symbolic, clones, monitor, monitor.run
        symbolic.defers = True
        #: Whether a loop or branch that has been traced is running again, plain.
        self.is_plain = False

    def type_of(self, value: object) -> ArrayType | None:
        """Return the type of one of the library's arrays, or ``None`` for any other value."""
        raise NotImplementedError

    def truth(self, array: Array) -> Truth:
        """Return the truth of an array of one element, as a proxy unless it is a constant."""
        raise NotImplementedError

    def expect(self, ok: Truth) -> None:
        """Leave the call to the plain function if the data-dependent `ok` is false."""
        raise NotImplementedError

    def blank(self, like: Array, neighbours: Sequence[object]) -> Array:
        """Return a filler of the same type as `like`, which may belong to another block."""
        raise NotImplementedError

    def trace(
        self,
        fn: Callable[[list[Leaf]], tuple[T, list[Leaf]]],
        params: Sequence[Leaf],
        is_taken: bool,
    ) -> tuple[Any, T]:
        """Trace `fn` on leaves like `params`, and return a block and the value of `fn`.

        `fn` returns a value and the leaves in it. `is_taken` says whether the call at hand runs the
        block, where the leaves have values to tell by.
        """
        raise NotImplementedError

    def choose(
        self, test: Truth, sides: tuple[Traced, Traced], run_plain: RunPlain, *, is_lopsided: bool
    ) -> list[Leaf]:
        """Add a branch, and return its results.

        If it `is_lopsided`, the longer side nearly always runs.
        """
        raise NotImplementedError

    def repeat(
        self, step: Traced, go: Truth, carry: Sequence[Leaf], run_plain: RunPlain
    ) -> list[Leaf]:
        """Add ``while go: go, *carry = step(*carry)``, and return the final carry.

        The last few items of the carry may be no parameters of the body, which only assigns them.
        """
        raise NotImplementedError

    # For libraries whose arrays can change

    def is_mutable(self, value: object) -> bool:
        """Return whether `value` is an array that ``+=`` changes in place."""
        return False

    def name(self, array: Array, name: str) -> None:
        """Note what the user calls an array."""

    # Calls

    def note_start(self, fn: FunctionType) -> None:
        """Tell the monitor that `fn` is starting, since that only sees its rewritten form."""
        if not self.is_plain:
            with self.run.pause():
                scope = self.clones.globals_for(fn.__globals__)
                self.run.attempt(self.monitor.enter, fn.__code__, scope, owner_of(fn))

    def adapted(self, fn: Function, clone: Function) -> Function:
        """Return what rewritten code is to call for `fn`, which is not rewritten."""
        return clone

    def note_statement(self) -> None:
        """Count a statement that is about to run, and end the trace if time is up."""


def emit_choice(choice: Choice, emit: Function) -> Expression:
    """Return the part of a template that picks one of the options."""
    options = [part for key, x in choice.options.items() for part in (key, emit(x))]
    return ex.item(ex.display(dict, options), emit(choice.tag))


# Exceptions that leave rewritten code, and that the user's handlers do not catch


class Refusal(BaseException):
    """Ends a trace that cannot keep Python's meaning. No ``except Exception`` may catch it."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class BlockError(BaseException):
    """Takes an exception from a traced block past the user's handlers.

    Those must not see it, since only the calls that reach the block would raise it.
    """

    def __init__(self, error: Exception) -> None:
        self.error = error


class Bail(BaseException):
    """Ends a path that leads to a ``raise`` or a warning. A call that takes it runs plain."""

"""What rewritten code needs of the library that traces it."""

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
#: An array or a number, which may be a stand-in.
Leaf: TypeAlias = Any
#: ``True``, ``False``, or a held stand-in for one of them.
Truth: TypeAlias = Any
#: Runs a construct as Python would, and gives its results, with ``None`` for those never needed.
ForReal: TypeAlias = Callable[[], list[Leaf | None]]


class ArrayType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    #: What else has to be the same for two arrays to behave alike.
    details: Hashable


class Traced(NamedTuple):
    """A block, with what it is to return."""

    block: Any
    results: Sequence[Leaf]


@dataclass(frozen=True)
class Choice:
    """In the result of a call: the option whose key is the held number `tag`."""

    tag: Leaf
    options: Mapping[int, object]


class Stage:
    """A trace, to which loops and branches are added. Its follower holds their numbers."""

    def __init__(self, symbolic: SymbolicTracer, clones: Clones, monitor: Monitor) -> None:
        self.symbolic, self.clones, self._monitor, self.run = symbolic, clones, monitor, monitor.run
        symbolic.defers = True
        #: Whether a construct that has been traced is running again, as plain Python.
        self.is_for_real = False

    def type_of(self, value: object) -> ArrayType | None:
        """``None`` for anything but an array of the library."""
        raise NotImplementedError

    def truth(self, array: Array) -> Truth:
        raise NotImplementedError

    def expect(self, ok: Truth) -> None:
        """Leave the call to the plain function if the held `ok` is false."""
        raise NotImplementedError

    def blank(self, like: Array, neighbours: Sequence[object]) -> Array:
        """An array of the same type as `like`, which may be out of reach, for no one to read."""
        raise NotImplementedError

    def trace(
        self,
        fn: Callable[[list[Leaf]], tuple[T, list[Leaf]]],
        params: Sequence[Leaf],
        is_taken: bool,
    ) -> tuple[Any, T]:
        """A block for ``fn(leaves like params)``, which returns a value and the leaves in it.

        `is_taken` says whether the call at hand runs it, where the leaves have values to tell by.
        """
        raise NotImplementedError

    def choose(
        self, test: Truth, sides: tuple[Traced, Traced], for_real: ForReal, *, is_lopsided: bool
    ) -> list[Leaf]:
        """The results of one of two blocks. If `is_lopsided`, the longer one nearly always runs."""
        raise NotImplementedError

    def repeat(
        self, step: Traced, go: Truth, carry: Sequence[Leaf], for_real: ForReal
    ) -> list[Leaf]:
        """``while go: go, *carry = step(*carry)``. The step has no use for the last few."""
        raise NotImplementedError

    # For libraries whose arrays can change

    def borrow(self, array: Array) -> Array:
        """`array`, or a copy that stands for it if the block at hand may not change it."""
        return array

    def has_changed(self, array: Array) -> bool:
        return True

    def name(self, array: Array, name: str) -> None:
        """Note what the user calls an array."""

    # Calls

    def note_start(self, fn: FunctionType) -> None:
        """Tell the monitor that `fn` is starting, since that only sees its rewritten form."""
        if not self.is_for_real:
            with self.run.pause():
                self.run.attempt(self._monitor.enter, fn.__code__, fn.__globals__, owner_of(fn))

    def adapted(self, fn: Function, clone: Function) -> Function:
        """Return what rewritten code is to call for `fn`, which is not rewritten."""
        return clone

    def note_statement(self) -> None:
        """Raises a `Failure` if time is up."""


def emit_choice(choice: Choice, emit: Function) -> Expression:
    """Return the part of a template that picks one of the options."""
    options = [part for key, x in choice.options.items() for part in (key, emit(x))]
    return ex.item(ex.display(dict, options), emit(choice.tag))


# Exceptions that leave rewritten code, and that the user's handlers do not catch


class Refusal(BaseException):
    """Python's meaning cannot be kept. No ``except Exception`` of the user's may catch this."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Escape(BaseException):
    """Takes an exception from a traced block past the user's handlers. Only some calls raise it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Bail(BaseException):
    """This way leads to a ``raise`` or a warning. A call that takes it is left to plain Python."""

"""What rewritten code needs of the library that traces it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias, TypeVar

from xpcompile._core.util.aliases import Array, Function
from xpcompile._core.util.clones import Clones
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

    def __init__(self, symbolic: SymbolicTracer, clones: Clones) -> None:
        self.symbolic, self.clones = symbolic, clones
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

    def aside(self, work: Callable[[], T]) -> T:
        """Do what is no part of the call, and takes long under watch."""
        return work()

    def note_start(self, fn: FunctionType) -> None:
        """The rewritten form of `fn` is starting."""

    def vetted(self, fn: Function, clone: Function) -> Function:
        """What rewritten code is to call for `fn`, which is not rewritten. Raises a `Refusal`."""
        return clone

    def note_statement(self) -> None:
        """Raises an `Failure` if time is up."""

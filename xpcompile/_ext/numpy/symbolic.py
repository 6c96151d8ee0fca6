"""What the tracer knows about each of NumPy's arrays and scalars in a trace."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xpcompile._core.ir.blocks import Block, Value
from xpcompile._core.state.values import Placeholder
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._core.util.arrays import DataProxy
from xpcompile._core.util.containers import transform, walk
from xpcompile._ext.dynamic.integers import untraced_value
from xpcompile._ext.numpy.specs import ArraySpec

if TYPE_CHECKING:
    from xpcompile._core.util.errors import Failure
    from xpcompile._ext.numpy.selections import ArraySelection
    from xpcompile._ext.numpy.tracer import NumpyTracer

#: Numbers the allocations, so that those inside a call can be told from those before it.
ALLOCATIONS = itertools.count()


@dataclass(eq=False)
class Allocation:
    """What an array shares with all of its views."""

    #: False while it is a *constant*: an array that the signature of the call alone decides. NumPy
    #: itself computes with constants, and the graph does not have them until it needs to.
    is_traced: bool
    #: The block of the graph that has allocated a constant.
    home: Block | None = None
    is_input: bool = False
    #: Whether it is a result of a loop or branch, which in Python may be an older array.
    is_merged: bool = False
    #: Whether its order in memory has decided between a view and a copy, as in ``reshape``.
    depends_on_layout: bool = False
    #: Whether its values come from work that has been cut short, and so are only a guess.
    is_made_up: bool = False
    #: Why traced values cannot be written to it, if so.
    unwritable: Failure | None = None
    serial: int = field(default_factory=ALLOCATIONS.__next__)


class ViewCall(NamedTuple):
    """A call whose result, or the item of it at `position`, is a view of one of its arguments."""

    fn: Function
    args: Args
    kwargs: Kwargs
    position: int | None = None


@dataclass(eq=False)
class SymbolicArray:
    """The state of a proxy, which is kept apart so that the proxy shows only NumPy's attributes."""

    tracer: NumpyTracer
    #: NumPy's own array or scalar in the traced call.
    value: Any
    memory: Allocation
    #: The block of the graph in which it was made, or ``None`` for an input.
    home: Block | None
    #: Its value in the graph. That is ``None`` until the graph needs it.
    node: Value | None = None
    #: What the graph has in its place, if a mask has selected it and nothing has needed its size.
    selection: ArraySelection | None = None
    #: If it is a view of another proxy: the call that makes it.
    view: ViewCall | None = None
    #: Whether another proxy has been made as a view of this very one.
    has_views: bool = False
    #: For strings and objects: the constant table in which `node` has positions.
    labels: Array | None = None
    #: For an input: the type of the array that the prologue passes to the graph.
    layout: ArraySpec | None = None
    #: Whether NumPy's array is sure to have no base.
    owns_data: bool = False
    #: The function and the operands that an integer or a view has come from.
    made: tuple[Any, ...] = ()


class NumpyProxy(Placeholder, DataProxy):
    """The base class of all that a function gets in the place of NumPy's data."""

    #: The proxy's own state. Libraries probe for likelier names, such as ``_xp``.
    _xpc: Any

    def __init__(self, state: object) -> None:
        object.__setattr__(self, "_xpc", state)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._xpc.value)


def array_of(value: object) -> SymbolicArray | None:
    """Return the state of a proxy for an array or a scalar, or ``None`` for any other value."""
    state = value._xpc if issubclass(type(value), NumpyProxy) else None  # type: ignore[attr-defined]
    return state if type(state) is SymbolicArray else None


def is_traced(x: object) -> bool:
    """Return whether `x` is a proxy for an array or a scalar that may depend on the data."""
    return (array := array_of(x)) is not None and array.memory.is_traced


def leaves(value: Any) -> Iterator[Any]:
    """Yield the items of nested arguments, and the bounds of their slices."""
    for x in walk(value):
        yield from (x.start, x.stop, x.step) if type(x) is slice else (x,)


def map_leaves(fn: Callable[[Any], object], value: Any) -> Any:
    """Apply `fn` to each of the `leaves`. Named tuples become plain ones."""
    return transform(
        lambda x: slice(fn(x.start), fn(x.stop), fn(x.step)) if type(x) is slice else fn(x), value
    )


def real(value: object) -> Any:
    """Return `value` with what each proxy stands for in the traced call. This adds no guard."""

    def of_leaf(x: Any) -> object:
        return x._xpc.value if issubclass(type(x), NumpyProxy) else untraced_value(x)

    return map_leaves(of_leaf, value)


def dtype_of(value: object) -> np.dtype[Any]:
    """Return the dtype that ``np.asarray(value)`` would have."""
    dtype: np.dtype[Any] = np.asarray(real(value)).dtype
    return dtype


def is_mask(x: object) -> bool:
    return dtype_of(x).kind == "b"


def ndim_of(value: object) -> int:
    return np.ndim(real(value))


def is_view(array: object, of: object) -> bool:
    """Return whether one real array has been made as a view of another."""
    if type(array) is not np.ndarray or type(of) is not np.ndarray or array.base is None:
        return False
    return array.base is of or array.base is of.base or np.may_share_memory(array, of)

"""Runs an operation on a corner of its large operands, so that tracing it takes no longer for them.

A trace needs the type, shape and layout of each result, and those follow from the corner. Of the
values it needs only the truths that Python reads, such as ``np.isnan(x).any()``. For those the
corner is a guess, which the graph checks as it does any other read.

A result has its full size, but only a corner of it is ever written. The system hands out the
zeros of the rest without touching their memory.
"""

from typing import Any

import numpy as np

from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._ext.numpy import functions, nodes, primitives
from xpcompile._ext.numpy.symbolic import is_view, leaves, map_leaves

#: An operation is worth cutting short from this many elementwise operations on.
LARGE = 2**18
#: Longer axes are cropped to a little more than this.
_KEPT = 12
#: A result is filled up to here, so that a slice of it still has values in its own corner.
_FILLED = 24
#: Beside ufuncs, these give results whose sizes are those of their operands, or do not vary.
_KEEPING_SIZES = frozenset(
    (
        *functions.named(
            "argmax argmin argsort concatenate copyto dot einsum inner interp isin mean roll "
            "searchsorted sort stack std var vdot"
        ),
        *functions.named("cholesky det inv norm slogdet solve", np.linalg),
    )
)


def evaluate(fn: Function, args: Args, kwargs: Kwargs) -> Any:
    """Return what stands for the result of a call on real arrays, or else `NotImplemented`."""
    if fn is nodes.set_item and not any(isinstance(x, np.ndarray) for x in args[2:]):
        target = nodes.get_item(args[0], *args[2:])
        if type(target) is np.ndarray:
            fn, args = np.copyto, (target, args[1], "unsafe")
    given = [x for x in leaves((args, kwargs)) if type(x) is np.ndarray]
    # Each size gets a cropped size of its own, from which the result's can be told.
    sizes = sorted({n for x in given for n in x.shape if n > _KEPT})
    if not (sizes and _keeps_sizes(fn, args, kwargs)):
        return NotImplemented
    cropped = {n: _KEPT + 1 + i for i, n in enumerate(sizes)}
    corners = {id(x): _corner(x, cropped) for x in given}
    small_args, small_kwargs = map_leaves(lambda x: corners.get(id(x), x), (args, kwargs))
    small = fn(*small_args, **small_kwargs)
    if fn is np.copyto:
        return _fill(args[0], small_args[0])
    if any(x is small or is_view(small, x) for x in corners.values()):
        return NotImplemented  # A view of the whole array costs nothing either.
    if type(small) is not np.ndarray:
        return NotImplemented if any(map(np.ndim, leaves(small))) else small
    original = {new: old for old, new in cropped.items()}
    shape = [original.get(n, n) for n in small.shape]
    if fn is np.concatenate:
        axis = args[1] if len(args) > 1 else kwargs.get("axis", 0)
        parts = args[0] if args else kwargs["arrays"]
        shape[axis or 0] = sum(np.size(x, axis) for x in parts)
    result = _zeros_like(small, shape)
    _fill(result, small)
    return result


def _keeps_sizes(fn: Function, args: Args, kwargs: Kwargs) -> bool:
    """Return whether each size of the result that is not small is that of an array's axis."""
    is_ufunc = primitives.ufunc_of(fn) or functions.ufunc_method(fn)
    if not (is_ufunc or primitives.is_elementwise(fn) or fn in _KEEPING_SIZES):
        return False
    if fn is np.concatenate and args and type(args[0]) is np.ndarray:
        return False
    if fn in (np.sort, np.argsort) and (args[1] if args[1:] else kwargs.get("axis", -1)) is None:
        return False
    roles = primitives.roles_of(fn, len(args)) or ""
    has_shape = fn is not np.roll and ("shape" in kwargs or primitives.SIZE in roles)
    return not (has_shape or _has_long_list([*args, *kwargs.values()], is_outermost=True))


def _has_long_list(value: object, *, is_outermost: bool = False) -> bool:
    if not isinstance(value, (list, tuple)):
        return False
    return (len(value) > _KEPT and not is_outermost) or any(map(_has_long_list, value))


def _corner(array: Array, cropped: dict[int, int]) -> Array:
    """Return a corner of an array, which is contiguous if the array is."""
    corner = array[(*(slice(cropped.get(n)) for n in array.shape), ...)]
    if not array.flags.forc:
        return corner
    copy = corner.copy("K")
    copy.flags.writeable = array.flags.writeable
    return copy


def _zeros_like(model: Array, shape: list[int]) -> Array:
    """Return ``np.zeros_like(model, shape=shape)``, without writing each element as that does."""
    if model.flags.forc:
        is_fortran = model.flags.f_contiguous and model.strides != model.copy("C").strides
        return np.zeros(shape, model.dtype, "F" if is_fortran else "C")
    order = sorted(range(model.ndim), key=lambda axis: -abs(model.strides[axis]))
    return np.zeros([shape[axis] for axis in order], model.dtype).transpose(np.argsort(order))


def _fill(array: Array, values: Array) -> None:
    """Write `values` to a corner of an array, as often as they fit."""
    if array.size:
        shape = [min(n, _FILLED) for n in array.shape]
        positions = (np.arange(n) % size for n, size in zip(shape, values.shape, strict=True))
        array[(*map(slice, shape), ...)] = values[np.ix_(*positions)]

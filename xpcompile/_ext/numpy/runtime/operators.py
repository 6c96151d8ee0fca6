"""NumPy's substitutes for what Inductor leaves to torch: products, views and a few operators.

A graph that needs any other can only run in a process that has imported torch.
"""

import functools
import math
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from xpcompile._core.ir import primitives
from xpcompile._core.ir.numpy_kernels import run_numpy
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Array, DType, Function
from xpcompile._ext.numpy import dtypes

#: It is called with the name of one of ATen's operators.
EAGER = "torch.ops.xpcompile.eager.default"
_NUMPY_KERNEL = "torch.ops.xpcompile.numpy_kernel.default"
#: How the generated code begins the name of an operator whose layout it checks.
PREFIXES = ("aten.", "torch.ops.aten.", "torch.ops.prims.", EAGER, f"{compat.EXTERN_KERNELS}.")
_SMALL = 2**15


def _along(axis: int, ndim: int, item: object) -> tuple[Any, ...]:
    return *[slice(None)] * (axis % ndim), item, ...


def write_rows(x: Array, axis: int, positions: Array, rows: Array) -> None:
    x[_along(axis, x.ndim, positions)] = rows


def loop_on_copies(
    body: primitives.Body, go: Array, carry: list[Array], owned: list[int]
) -> object:
    copies = [x.copy("K") if i in owned else x for i, x in enumerate(carry)]
    return primitives.while_loop(body, go, copies)


def _conform(x: Any, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """Return an operator's result as an array with these strides, which count elements."""
    x = np.asarray(x)
    if x.shape != shape:
        raise ValueError(f"An operator has given the shape {x.shape}, and not {shape}.")
    wanted = [step * x.itemsize for step in strides]
    if all(n <= 1 or a == b for n, a, b in zip(shape, x.strides, wanted, strict=True)):
        return x
    span = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    copy = np.ndarray(shape, x.dtype, np.empty(span, x.dtype), strides=wanted)
    copy[...] = x
    return copy


def _product(a: Array, b: Array, *, out: Array) -> None:
    # `dot` starts in half the time, but it may copy its operands.
    if out.ndim == 2 and a.size + b.size < _SMALL and out.flags.c_contiguous:
        a.dot(b, out)
    else:
        np.matmul(a, b, out)


def _add_product(
    x: Array, a: Array, b: Array, *, alpha: Any = 1, beta: Any = 1, out: Array
) -> None:
    np.add(x * beta, np.matmul(a, b) * alpha, out)


def _slice(x: Array, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Array:
    return x[_along(axis, x.ndim, slice(start, stop, step))]


def _expand(x: Array, shape: Sequence[int]) -> Array:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return np.broadcast_to(x, [m if n < 0 else n for m, n in zip(own, shape, strict=True)])


def _squeeze(x: Array, axes: Any) -> Array:
    return x.squeeze(tuple(i for i in np.ravel(axes).tolist() if x.ndim and x.shape[i] == 1))


def _as_real(x: Array) -> Array:
    return x[..., None].view(x.real.dtype)


def _as_index(indices: Sequence[Any]) -> Any:
    return tuple(slice(None) if i is None else i for i in indices)


def _index_put(x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    index = _as_index(indices)
    if accumulate:
        np.add.at(x, index, values)
    else:
        x[index] = values
    return x


def assign(x: Array, source: Array, non_blocking: bool = False) -> Array:
    x[...] = source
    return x


def _nonzero(mask: Array, *, size: int, fill_value: int) -> Array:
    found, result = np.argwhere(mask)[:size], np.full((size, mask.ndim), fill_value)
    result[: len(found)] = found
    return result


def _full(shape: Sequence[int], value: Any, *, dtype: DType, **placement: object) -> Array:
    return np.full(shape, value, dtype)


def _scattered(view: Function, x: Array, source: Array, *args: object) -> Array:
    """Return a copy of `x` in which ``view(x, *args)`` is `source`."""
    copy = x.copy("K")
    view(copy, *args)[...] = source
    return copy


def _select(x: Array, axis: int, position: int) -> Array:
    return x[_along(axis, x.ndim, position)]


def _index(x: Array, indices: Sequence[Any]) -> Array:
    return x[_as_index(indices)]


def _padded(x: Array, widths: Sequence[int], value: Any = 0) -> Array:
    pairs = np.reshape([*widths, *[0] * (2 * x.ndim - len(widths))], (-1, 2))[::-1]
    return np.pad(x, pairs, constant_values=value)


def _special(name: str, x: Array) -> Array:
    """Apply a ufunc of SciPy's. Only a call of that very ufunc leads here."""
    return getattr(sys.modules["scipy.special"], name)(x)


#: The operators that a repair leaves to their own kernels.
_EAGER: dict[str, Function] = {
    "aten.bmm.default": np.matmul,
    "aten.erf.default": functools.partial(_special, "erf"),
    "aten.erfinv.default": functools.partial(_special, "erfinv"),
    "aten.floor_divide.default": np.floor_divide,
    "aten.fmod.Tensor": np.fmod,
    "aten.remainder.Tensor": np.remainder,
}
_VIEWS: dict[str, Function] = {
    "alias.default": lambda x: x,
    "detach.default": lambda x: x,
    "diagonal.default": np.diagonal,
    "expand.default": _expand,
    "permute.default": np.transpose,
    "select.int": _select,
    "slice.Tensor": _slice,
    "squeeze.dim": _squeeze,
    "squeeze.dims": _squeeze,
    "t.default": np.transpose,
    "transpose.int": np.swapaxes,
    "unsqueeze.default": np.expand_dims,
    "view.default": np.reshape,
    "reshape.default": np.reshape,
    "view_as_real.default": _as_real,
}
_ATEN: dict[str, Function] = _VIEWS | {
    # Inductor has no kernels for complex numbers.
    "mul.Tensor": np.multiply,
    "abs.default": np.abs,
    "empty_strided.default": lambda shape, strides, *, dtype, **placement: np.empty(shape, dtype),
    "view_as_complex.default": lambda x: x.copy().view(np.result_type(x, 1j))[..., 0],
    "cat.default": np.concatenate,
    "constant_pad_nd.default": _padded,
    "full.default": _full,
    "index.Tensor": _index,
    "select_scatter.default": functools.partial(_scattered, _select),
    "slice_scatter.default": functools.partial(_scattered, _slice),
    "where.self": np.where,
    # Others
    "pow.Tensor_Tensor": np.power,
    "clone.default": lambda x, memory_format=None: x.copy("K"),
    "copy_.default": assign,
    "copy.default": lambda x, source, non_blocking=False: assign(np.empty_like(x), source),
    "index_put_.default": _index_put,
    "index_put.default": lambda x, *rest: _index_put(x.copy("K"), *rest),
    "nonzero_static.default": _nonzero,
}
_NAMES: dict[str, Any] = {
    **{f"{root}.{name}": x for root in ("aten", "torch.ops.aten") for name, x in _ATEN.items()},
    **{f"torch.{name}": dtype for name, dtype in dtypes.STORED.items()},
    **compat.SIZE_FUNCTIONS,
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "sqrt", "trunc")},
    **{f"{compat.EXTERN_KERNELS}.{name}": _product for name in ("bmm", "mm")},
    **{f"{compat.EXTERN_KERNELS}.{name}": _add_product for name in ("addmm", "baddbmm")},
    _NUMPY_KERNEL: run_numpy,
    "torch.ops.prims.rev.default": lambda x, axes: np.flip(x, axes).copy(),
    EAGER: lambda name, operands: _EAGER[name](*operands),
    **dict.fromkeys(("torch.contiguous_format", "torch.strided")),
    "device": lambda type: None,
    # The launcher asks these.
    "torch.inference_mode": nullcontext,
    "torch.is_inference_mode_enabled": bool,
    "conform": _conform,
    "inf": math.inf,
    "nan": math.nan,
}


def has(name: str) -> bool:
    """Return whether generated code may use a dotted name, or pass it to `EAGER`."""
    return name in _NAMES or name in _EAGER


def makes_new_array(name: str) -> bool:
    """Return whether a dotted name is of an operator that neither views nor changes an operand."""
    short = name.rpartition("aten.")[2]
    is_aten = short in _ATEN and short not in _VIEWS and "_." not in short
    return is_aten or name in (EAGER, _NUMPY_KERNEL)


@functools.cache
def scope() -> dict[str, Any]:
    """Return the globals for generated code."""
    root = SimpleNamespace()
    for name, value in _NAMES.items():
        *path, last = name.split(".")
        owner = root
        for part in path:
            owner = vars(owner).setdefault(part, SimpleNamespace())
        setattr(owner, last, value)
    return vars(root)

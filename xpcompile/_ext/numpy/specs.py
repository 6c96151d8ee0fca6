"""The types of the arrays in a graph of NumPy's operations, and the guards on those of inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard
from xpcompile._core.util.aliases import DType


class ArraySpec(NamedTuple):
    """The type and memory layout of an array or a scalar, without its data.

    It also serves as the layout of an input. There a size or stride of ``None`` may have any value.
    """

    shape: tuple[Any, ...]
    #: These count elements, as torch's do.
    strides: tuple[Any, ...]
    dtype: DType
    #: ``ndarray``, or the class of a scalar. That may be one of Python's.
    kind: type = np.ndarray
    device: str = "cpu"

    @classmethod
    def of(cls, value: Any) -> "ArraySpec":
        """Return the type of a real array or number. Labels are held as their positions."""
        array = np.asarray(value)
        is_numeric = array.dtype.kind in "biufc"
        dtype = array.dtype.newbyteorder("=") if is_numeric else np.dtype(np.int64)
        strides = tuple(step // (array.itemsize or 1) for step in array.strides)
        if not array.size:  # NumPy gives it any strides.
            strides = tuple(
                math.prod(max(n, 1) for n in array.shape[i + 1 :]) for i in range(array.ndim)
            )
        kind = type(value) if is_numeric or type(value) is np.ndarray else np.int64
        return cls(array.shape, strides, dtype, kind)

    @property
    def spec(self) -> "ArraySpec":
        return self

    @property
    def order(self) -> list[int]:
        """Its axes, from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    def loosened(self, sizes: Sequence[bool], strides: Sequence[bool]) -> "ArraySpec":
        """Return the layout with ``None`` for each size and stride whose entry here is true."""
        shape, steps = (
            tuple(None if is_dynamic else x for x, is_dynamic in zip_longest(own, which))
            for own, which in ((self.shape, sizes), (self.strides, strides))
        )
        return self._replace(shape=shape, strides=steps)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" if self.kind is np.ndarray else self.kind.__name__


def layout_guards(arrays: Mapping[str, ArraySpec]) -> tuple[Guard, ...]:
    """Return the guards for some variables, each of which holds an array with this layout."""
    conditions = (x for name, spec in arrays.items() for x in _conditions(ex.Variable(name), spec))
    return (Guard("the type or layout of an array", tuple(conditions)),)


def _conditions(array: ex.Expression, spec: ArraySpec) -> Iterator[ex.Expression]:
    yield ex.equal(ex.attribute(array, "dtype"), spec.dtype)
    if None in spec.shape:
        yield ex.equal(ex.attribute(array, "ndim"), len(spec.shape))
    strides = tuple(x and x * spec.dtype.itemsize for x in spec.strides)
    for name, extents in (("shape", spec.shape), ("strides", strides)):
        actual = ex.attribute(array, name)
        if name == "strides" and (0 in spec.shape or not spec.shape):
            continue
        if None not in extents:
            yield ex.equal(actual, extents)
        else:
            yield from (
                ex.equal(ex.item(actual, i), x) for i, x in enumerate(extents) if x is not None
            )

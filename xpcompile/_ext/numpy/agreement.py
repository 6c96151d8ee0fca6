"""Checks that a call has done on tensors what it did on NumPy arrays."""

import numpy as np

from xpcompile._core.ir.blocks import Value, values_in
from xpcompile._core.ir.operators import aten
from xpcompile._core.state.compare import is_close, magnitude
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Array, DType
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._ext.dynamic.tensors import ops

#: For float64 this allows 2e-9, too little for an operation that torch has done in float32.
_DIGITS = 0.57


def require_same_views(trace: Trace) -> None:
    """Raise a `Failure` if the trace changes an array that torch copies where NumPy has a view.

    That is so for a flip. The change would reach only one of the two tensors.
    """
    block = trace.graph.block
    copies: set[Value] = set()
    for node in block.all_nodes():
        written = {value.base for value in node.writes}
        if not written.isdisjoint(copies):
            raise Failure("it changes an array of which torch has a copy, and NumPy a view")
        if node.op is aten.flip.default or (node.op is ops.call and "flip" in node.args[0]):
            copies |= {x.base for x in values_in((node.args, node.result))}


def require_agreement(
    expected: list[Array], values: list[Array], inputs: list[Array], has_values: bool
) -> None:
    """Raise a `Failure` unless `values` match NumPy's in data, dtype and sharing of memory.

    Unless `has_values`, the retrace has made up its data, and shapes are compared in its place.
    """
    scale = magnitude(inputs)
    pairs = list(zip(expected, values, strict=False))
    agree = (
        is_close(np.asarray(b), np.asarray(a), scale, _DIGITS)
        if has_values
        else np.shape(a) == np.shape(b)
        for a, b in pairs
    )
    if len(expected) != len(values) or not all(agree):
        raise Failure(
            "it gives another result on tensors than on NumPy arrays",
            ForCaller("Call it on tensors to see how. Passing floats for integers may help."),
            hint=Hint.OTHER_RESULT,  # In a loop, rounding may have given one iteration more.
        )
    for plain, value in pairs:
        if any(np.may_share_memory(plain, x) != np.may_share_memory(value, x) for x in inputs):
            raise Failure("it returns a view of an array that torch has to copy")
        if any(np.may_share_memory(plain, a) > np.may_share_memory(value, b) for a, b in pairs):
            raise Failure("its results share memory in NumPy, but not in torch")
        wanted, found = np.asarray(plain).dtype, np.asarray(value).dtype
        if isinstance(plain, (np.ndarray, np.generic)) and not _holds(found, wanted):
            raise Failure(f"it computes in {found} on tensors, and in {wanted} on NumPy arrays")


def _holds(found: DType, wanted: DType) -> bool:
    """Return whether a result in the dtype `found` can stand for one in NumPy's dtype `wanted`.

    A library may count in integers on torch, and in floats on NumPy.
    """
    return bool(np.can_cast(wanted, found) or (found == np.int64 and wanted.kind in "uf"))

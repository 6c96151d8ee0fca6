"""Validates a graph on NumPy's arrays."""

from collections.abc import Sequence
from typing import Any

from xpcompile._core.dispatch.validation import Validation
from xpcompile._core.util.aliases import Array
from xpcompile._ext.numpy.inputs import copy_with_strides
from xpcompile._ext.numpy.runtime.program import require_apart


class ArrayValidation(Validation):
    """Such a graph draws no random numbers, and has finished when it returns."""

    def _copy(self, x: Array) -> Array:
        return copy_with_strides(x)

    def _require_apart(self, inputs: Sequence[Any]) -> None:
        require_apart(self._mutated, inputs)

"""Traces xpcompile's own control flow on NumPy's arrays."""

from typing import Any

import numpy as np

from xpcompile._core.control import carries
from xpcompile._core.control.eager import EAGER
from xpcompile._core.control.engine import Step, unequal_shapes
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.util.aliases import Array, DType
from xpcompile._core.util.errors import Failure
from xpcompile._ext.numpy.symbolic import real


class NumpyEngine(TracingEngine):
    """The engine for xpcompile's own control flow. In a real call it only watches callbacks."""

    xp = np

    def knows(self, value: Array) -> bool:
        return not self.tracer.run.is_retrace or super().knows(value)

    def scan(self, step: Step, carry: list[Array], xs: list[Array]) -> list[Array]:
        return (super().scan if self.tracer.run.is_retrace else EAGER.scan)(step, carry, xs)

    def _join(self, a: Any, b: Any, pred: Array) -> tuple[tuple[int, ...], DType]:
        for x in (a, b):
            if not (carries.is_array(x) or carries.is_scalar(x)):
                cause = f"a branch of cond returns a {type(x).__name__}"
                raise Failure(cause, "Return only arrays and scalars.")
        a, b = real(a), real(b)
        if (shape := carries.broadcast(np.shape(a), np.shape(b))) is None:
            raise unequal_shapes(np.shape(a), np.shape(b))
        return shape, np.result_type(a, b)

    def _is_widened(self, x: Any, like: Any) -> bool:
        return (x.shape, x.dtype) != like if carries.is_array(x) else bool(like[0])

    def _convert(self, x: Any, like: Any) -> Array:
        return (
            x
            if carries.is_array(x) and not self._is_widened(x, like)
            else np.full(like[0], real(x), like[1])
        )

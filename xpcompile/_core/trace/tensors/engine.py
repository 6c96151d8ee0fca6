"""Traces xpcompile's control flow on tensors."""

from typing import Any

from array_api_compat import torch as wrapped
from torch import Tensor

from xpcompile._core.ir import branches
from xpcompile._core.ir.specs import Like
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.trace.tensors.tracer import TensorTracer


class TensorEngine(TracingEngine):
    """Joins the results of branches by torch's rules of promotion."""

    xp = wrapped
    tracer: TensorTracer

    _is_widened = staticmethod(branches.is_widened)  # type: ignore[assignment]
    _convert = staticmethod(branches.convert)  # type: ignore[assignment]

    def _join(self, a: Any, b: Any, pred: Tensor) -> Like:
        return branches.join(a, b, pred.device)

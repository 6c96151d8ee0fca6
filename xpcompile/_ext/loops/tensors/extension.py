"""Adds Python's loops and branches to a trace on tensors."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.dispatch.config import Config
from xpcompile._core.function.job import Job
from xpcompile._core.ir.operators import is_pointwise, is_quick_elementwise, is_view, packet_of
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.passes import predication, safety
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.trace.extension import Proceed
from xpcompile._core.trace.tensors import masks
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.ownership import is_rewritten
from xpcompile._ext.dynamic.proxies import is_data_dependent
from xpcompile._ext.dynamic.tensors import scalars
from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer
from xpcompile._ext.loops.extension import LoopsExtension
from xpcompile._ext.loops.tensors.stage import TorchStage
from xpcompile._ext.loops.tensors.torch_control import TorchControlFlow


class TensorLoops(LoopsExtension):
    """Also traces torch's own control flow, and its calls that return Python's booleans."""

    def __init__(self, job: Job, config: Config, symbolic: TorchSymbolicTracer) -> None:
        stage = functools.partial(TorchStage, symbolic=symbolic, may_cut=config.cuts_short)
        super().__init__(job, config, stage)
        self._symbolic = symbolic

    def attach(self, engine: TracingEngine) -> None:
        super().attach(engine)
        assert self._stage is not None
        self._interceptor = self._symbolic.tracer.interceptor
        self._hazards, self._truth = self._stage.hazards, self._stage.truth
        TorchControlFlow(engine, self._stage.clones)

    def intercept(self, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs) -> object:
        name, run = getattr(func, "__name__", ""), self._tracer.run
        if run.active and name in ("__getitem__", "__setitem__"):
            args = args[0], self._index(args[1]), *args[2:]
        elif run.active and name in ("allclose", "equal") and is_rewritten(run.caller().f_code):
            with self._interceptor:  # A mode is off while it handles a call.
                same = _all_alike(name, *args, **kwargs)
            if same is not None:
                return self._truth(same)
        return proceed(func, args, kwargs)

    def _index(self, index: Any) -> object:
        """Return an index with a 0-d tensor for each position that depends on the data."""
        items = index if type(index) is tuple else (index,)
        if not any(map(_is_data_dependent_position, items)):
            return index
        with self._tracer.run.pause():
            like = torch.empty((), dtype=torch.int64, device="cpu")
        return tuple(
            scalars.as_tensor(self._symbolic, x, like) if _is_data_dependent_position(x) else x
            for x in items
        )

    def on_operator(self, op: Operator, args: Args, kwargs: Kwargs) -> None:
        tensors = tensors_in((args, kwargs))
        is_large = any(x.ndim for x in tensors)
        self._hazards.on_operation(is_total=_is_total(op, tensors), is_large=is_large)


def _is_total(op: Operator, tensors: list[Tensor]) -> bool:
    """Return whether an operator accepts any data in these tensors, and is quick."""
    packet = packet_of(op)
    is_guarded = packet in safety.RULES and not all(x.is_floating_point() for x in tensors)
    is_quick = is_quick_elementwise(op) if is_pointwise(op) else masks.is_elementwise(op)
    return (packet in predication.TOTAL or is_view(op) or is_quick) and not is_guarded


def _all_alike(
    name: str, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Tensor | None:
    """Return ``allclose`` or ``equal`` as a tensor, or ``None``. Tolerances may be proxies."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype):
        return None
    if name == "equal":
        return (a == b).all() if a.shape == b.shape else None
    if equal_nan or not (a.is_floating_point() and rtol >= 0 and atol >= 0):
        return None
    distance, limit = (a - b).abs(), (b * rtol).abs() + atol
    return torch.all((a == b) | distance.isfinite() & (distance <= limit))


def _is_data_dependent_position(item: object) -> bool:
    return is_data_dependent(item) and item.__class__ in (int, np.int64)

"""What both routes end with: a function that serves a call, or says that it cannot."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from ..._errors import Obstacle
from ..._typing import Args, Kwargs
from . import _private

#: What a plan returns for a call that its guards reject. Nothing has run.
MISS: Any = object()
Plan: TypeAlias = Callable[[Args, Kwargs], Any]


def never(args: Args, kwargs: Kwargs) -> Any:
    return MISS


def require_ordinary(tensor: torch.Tensor) -> None:
    if _private.is_batched(tensor) or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise Obstacle(f"it gets a {type(tensor).__name__}, which is a subclass of Tensor")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise Obstacle(
            "it gets a sparse, nested, quantised or meta tensor",
            "Only dense tensors are compiled. Convert it with .to_dense() if that is cheap.",
        )
    if tensor.is_neg():
        raise Obstacle("it gets a lazily negated view", "Call .resolve_neg() on it.")


def require_ordinary_state() -> None:
    """Raise if torch is in a state that a compiled graph would ignore."""
    if _private.transform_in_progress() is not None:
        raise Obstacle(
            "it is called under a torch.func transform",
            "Decorate the transformed function instead, as in xp_compile(torch.func.vmap(fn)).",
        )
    if _private.forward_mode_active():
        raise Obstacle("it is called under forward-mode differentiation", "Use reverse mode.")
    modes = _private.function_modes() if _private.function_mode_count() else ()
    if (
        _private.dispatch_modes()
        or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        or not all(isinstance(mode, _private.DeviceContext) for mode in modes)
    ):
        raise Obstacle("it is called under a torch mode or tracer that must see every operation")

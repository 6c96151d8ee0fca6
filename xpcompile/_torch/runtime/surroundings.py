"""What a graph depends on in torch itself: the kind of each tensor, and the global settings."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from xpcompile._core.advice import ForCaller
from xpcompile._core.errors import Obstacle
from xpcompile._torch import compat
from xpcompile._torch.ir.blocks import Spec
from xpcompile._torch.ir.operators import is_real

#: In a `Layout`, a size or stride that may have any value.
OPEN: Any = None


def require_ordinary(tensor: torch.Tensor) -> None:
    if not is_real(tensor) or torch.func.debug_unwrap(tensor) is not tensor:
        cause = f"it gets a {type(tensor).__name__}, which is a subclass of Tensor"
        raise Obstacle(cause, ForCaller("Pass an ordinary tensor."))
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise Obstacle(
            "it gets a sparse, nested, quantised or meta tensor",
            ForCaller("Only dense tensors are compiled. Use .to_dense() if that is cheap."),
        )
    if tensor.is_neg():
        raise Obstacle("it gets a lazily negated view", ForCaller("Call .resolve_neg() on it."))


def require_ordinary_state() -> None:
    """Raise if torch is in a state that a compiled graph would ignore."""
    if compat.active_transform() is not None:
        raise Obstacle(
            "it is called under a torch.func transform",
            ForCaller('Decorate the transformed function instead, with when="first".'),
        )
    if compat.forward_mode_active():
        raise Obstacle(
            "it is called under forward-mode differentiation", ForCaller("Use reverse mode.")
        )
    # One of torch's own modes is behind `set_default_device`, and graphs do follow that.
    modes = [x for x in compat.function_modes() if not _sets_device(x)] if _has_mode() else []
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    if modes or is_traced or compat.dispatch_mode() is not None:
        cause = "it is called under a torch mode or tracer that must see every operation"
        raise Obstacle(cause, ForCaller('Call it under xpcompile.mode("off") there.'))


def _has_mode() -> bool:
    return torch.overrides.has_torch_function((None,))


def _sets_device(mode: object) -> bool:
    return type(mode).__module__.startswith("torch.") and hasattr(mode, "device")


class Layout(NamedTuple):
    """All that a graph assumes about one of its tensors."""

    kind: type
    spec: Spec
    requires_grad: bool
    is_inference: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        """Raises an `Obstacle` for a tensor that no graph takes."""
        require_ordinary(tensor)
        return cls(type(tensor), Spec.of(tensor), tensor.requires_grad, tensor.is_inference())

    def loosened(self, sizes: Sequence[bool], strides: Sequence[bool]) -> "Layout":
        """The layout with `OPEN` for the sizes and strides that are true here."""
        shape, steps = (
            tuple(OPEN if is_open else x for x, is_open in zip_longest(own, which))
            for own, which in ((self.spec.shape, sizes), (self.spec.strides, strides))
        )
        return self._replace(spec=self.spec._replace(shape=shape, strides=steps))

    def admits(self, tensor: torch.Tensor) -> bool:
        are_open = ([x is OPEN for x in part] for part in self.spec[:2])
        return tensor.ndim == len(self.spec.shape) and Layout.of(tensor).loosened(*are_open) == self

    def example(self) -> torch.Tensor:
        """A tensor with this layout, and no data to speak of."""
        shape, strides = (tuple(2 if x is OPEN else x for x in part) for part in self.spec[:2])
        with torch.inference_mode(self.is_inference):
            tensor = self.spec._replace(shape=shape, strides=strides).empty()
            if self.kind is torch.nn.Parameter:
                return torch.nn.Parameter(tensor, self.requires_grad)
            return tensor.requires_grad_(self.requires_grad)


class Settings(NamedTuple):
    """The settings of torch that change what an operation computes, or how it is compiled."""

    grad: bool
    inference: bool
    #: The dtype for each type of device on which autocast is on.
    autocast: tuple[tuple[str, torch.dtype], ...]
    default_dtype: torch.dtype
    default_device: torch.device | None
    threads: int
    deterministic: bool

    @classmethod
    def now(cls) -> "Settings":
        devices = {"cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")}
        casting = sorted(filter(torch.is_autocast_enabled, devices))
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            tuple((device, torch.get_autocast_dtype(device)) for device in casting),
            torch.get_default_dtype(),
            torch.get_default_device() if _has_mode() else None,
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
        )

    def hold(self) -> bool:
        """Whether these are the present settings. Under a mode or transform, it raises."""
        require_ordinary_state()
        return self == Settings.now()


def autocast_off() -> ExitStack:
    """For tracing or running a graph, which has the casts in it already."""
    stack = ExitStack()
    for device, _ in Settings.now().autocast:
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack

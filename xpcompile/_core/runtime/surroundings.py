"""What a graph depends on in torch itself: the layout of each tensor, and the global settings."""

import operator
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from xpcompile._core.ir.operators import is_real
from xpcompile._core.ir.specs import Spec
from xpcompile._core.runtime import accelerators
from xpcompile._core.util import compat
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.errors import Failure

#: In a `Layout`, a size or stride that may have any value.
DYNAMIC: Any = None

#: The attributes of torch that choose between kernels. ``get_float32_matmul_precision`` and
#: ``allow_tf32`` follow from them, and raise once a program has set an ``fp32_precision``.
_FLAGS = (
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.deterministic",
    "backends.cudnn.enabled",
    "backends.cudnn.rnn.fp32_precision",
    "backends.mkldnn.conv.fp32_precision",
    "backends.mkldnn.deterministic",
    "backends.mkldnn.enabled",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.mkldnn.rnn.fp32_precision",
    "utils.deterministic.fill_uninitialized_memory",
)
_read_flags = operator.attrgetter(*_FLAGS)


def require_ordinary(tensor: torch.Tensor) -> None:
    """Raise a `Failure` for a tensor that no graph takes, such as a subclass or a sparse one."""
    if is_real(tensor) and torch.func.debug_unwrap(tensor) is not tensor:
        raise Failure("it gets a tensor from a torch.func transform")
    if not is_real(tensor):
        cause = f"it gets a {type(tensor).__name__}, which is a subclass of Tensor"
        raise Failure(cause, ForCaller("Pass an ordinary tensor."))
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise Failure(
            "it gets a sparse, nested, quantised or meta tensor",
            ForCaller("Only dense tensors are compiled. Use .to_dense() if that is cheap."),
        )
    if tensor.is_neg():
        raise Failure("it gets a lazily negated view", ForCaller("Call .resolve_neg() on it."))


def require_ordinary_state() -> None:
    """Raise if torch is in a state that a compiled graph would ignore."""
    if compat.active_transform() is not None:
        raise Failure(
            "it is called under a torch.func transform",
            ForCaller('Decorate the transformed function instead, with when="first".'),
        )
    if compat.forward_mode_active():
        raise Failure(
            "it is called under forward-mode differentiation", ForCaller("Use reverse mode.")
        )
    if accelerators.is_capturing():  # A graph's flag could not be read.
        remedy = ForCaller("The plain call is captured instead.")
        raise Failure("it is called while a CUDA graph is being captured", remedy)
    # One of torch's own modes is behind `set_default_device`, and graphs do follow that.
    modes = [x for x in compat.function_modes() if not _sets_device(x)] if _has_mode() else []
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    if modes or is_traced or compat.dispatch_mode() is not None:
        cause = "it is called under a torch mode or tracer that must see every operation"
        raise Failure(cause, ForCaller('Call it under xpcompile.mode("off") there.'))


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
        """Return the layout of a tensor, or raise a `Failure` if no graph takes it."""
        require_ordinary(tensor)
        return cls(type(tensor), Spec.of(tensor), tensor.requires_grad, tensor.is_inference())

    def loosened(self, sizes: Sequence[bool], strides: Sequence[bool]) -> "Layout":
        """Return the layout with `DYNAMIC` for each size and stride whose entry here is true."""
        shape, steps = (
            tuple(DYNAMIC if is_dynamic else x for x, is_dynamic in zip_longest(own, which))
            for own, which in ((self.spec.shape, sizes), (self.spec.strides, strides))
        )
        return self._replace(spec=self.spec._replace(shape=shape, strides=steps))

    def admits(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor has this layout, with any values for what is dynamic."""
        are_dynamic = ([x is DYNAMIC for x in part] for part in self.spec[:2])
        return (
            tensor.ndim == len(self.spec.shape) and Layout.of(tensor).loosened(*are_dynamic) == self
        )

    def example(self, *, has_memory: bool = True) -> torch.Tensor:
        """Return an uninitialised tensor with this layout, with 2 for what is dynamic.

        Unless it `has_memory`, which takes room on a device, only its layout may be looked at.
        """
        shape, strides = (tuple(2 if x is DYNAMIC else x for x in part) for part in self.spec[:2])
        with torch.inference_mode(self.is_inference):
            if has_memory:
                tensor = self.spec._replace(shape=shape, strides=strides).empty()
            else:
                tensor = self.spec._replace(shape=(), strides=()).empty()
                tensor = compat.UNCHECKED_VIEW(tensor, shape, strides).detach()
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
    #: The index of the current accelerator.
    device_index: int
    threads: int
    #: As ``torch.get_deterministic_debug_mode`` has it: off, warn or raise.
    deterministic: int
    #: The values of `_FLAGS`.
    flags: tuple[object, ...]
    #: All that the guard in C++ compares. A call that fails that guard must count as one with other
    #: settings, or it would be taken for a call that has a graph already, and never get one.
    guarded: str

    @classmethod
    def now(cls) -> "Settings":
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            tuple((device, torch.get_autocast_dtype(device)) for device in autocast_devices()),
            torch.get_default_dtype(),
            torch.get_default_device() if _has_mode() else None,
            accelerators.current_index(),
            torch.get_num_threads(),
            torch.get_deterministic_debug_mode(),
            _read_flags(torch),
            compat.guarded_settings(),
        )

    def apply(self) -> None:
        """Put the process-wide ones among these settings into force, as the worker must."""
        torch.set_default_dtype(self.default_dtype)
        if self.device_index != accelerators.current_index():
            torch.accelerator.set_device_index(self.device_index)
        torch.set_num_threads(self.threads)
        torch.use_deterministic_algorithms(
            self.deterministic > 0, warn_only=self.deterministic == 1
        )
        flags = dict(zip(_FLAGS, self.flags, strict=True))
        # Inductor still calls the older getters, which raise unless they agree with the flags.
        precision = "highest"
        if flags["backends.cuda.matmul.fp32_precision"] == "tf32":
            is_medium = flags["backends.mkldnn.matmul.fp32_precision"] == "bf16"
            precision = "medium" if is_medium else "high"
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32 = flags["backends.cudnn.conv.fp32_precision"] == "tf32"
        for path, value in flags.items():
            owner, _, name = path.rpartition(".")
            setattr(operator.attrgetter(owner)(torch), name, value)

    def hold(self) -> bool:
        """Return whether these are the present settings. Under a mode or transform, raise."""
        require_ordinary_state()
        return self == Settings.now()


def as_inference_tensor(x: torch.Tensor) -> torch.Tensor:
    """Return a tensor over the same memory, as if that had been made under ``inference_mode``."""
    with torch.inference_mode():
        return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def autocast_devices() -> list[str]:
    """Return the types of device on which autocast is on."""
    devices = {"cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")}
    return sorted(filter(torch.is_autocast_enabled, devices))


def autocast_off() -> ExitStack:
    """Turn autocast off until the returned context exits. A graph has its casts in it already."""
    stack = ExitStack()
    for device in autocast_devices():
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack

"""The state of an accelerator, such as a GPU. Nothing here starts one that is not in use yet."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from xpcompile._core.ir.blocks import Block, values_in
from xpcompile._core.ir.specs import Spec
from xpcompile._core.util import compat
from xpcompile._core.util.errors import Failure

#: The modules for devices. The names of their functions in C start with the same words.
_MODULES = frozenset({"accelerator", "cuda", "mps", "mtia", "xpu"})
#: Of the functions in a module like ``torch.cuda``, these only answer what no call changes, or what
#: is guarded.
_QUERIES = ("is_", "get_device_", "device_count", "current_device", "current_accelerator")


@functools.cache
def module() -> Any:
    """Return the module, like ``torch.cuda``, of the accelerator that torch has, if any."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator and torch.get_device_module(accelerator)


def _is_started() -> bool:
    return bool(getattr(module(), "is_initialized", bool)())


def current_index() -> int:
    """Return the index of the device that a name like ``"cuda"`` stands for at present."""
    return torch.accelerator.current_device_index() if _is_started() else 0


def is_capturing() -> bool:
    """Return whether the current stream is being captured, as by ``torch.cuda.graph``."""
    return _is_started() and bool(getattr(module(), "is_current_stream_capturing", bool)())


def used_by(block: Block) -> set[torch.device]:
    """Return the devices other than the CPU on which a block has tensors."""
    values = values_in([block.params, *(node.result for node in block.all_nodes())])
    devices = {x.spec.device for x in values if isinstance(x.spec, Spec)}
    return {device for device in devices if device.type not in ("cpu", "meta")}


def require_float64(device: torch.device) -> None:
    """Raise a `Failure` for a device without float64, which numbers and some checks need."""
    try:
        with compat.without_modes():
            torch.ones((), dtype=torch.float64, device=device).sqrt()
    except (TypeError, RuntimeError) as error:
        if "64" not in str(error) and "double" not in str(error).lower():
            raise
        raise Failure(f"its {device.type} device has no float64") from None


def is_control(module_name: str, function: str) -> bool:
    """Return whether a function of torch's may wait for a device, or switch devices or streams."""
    package, _, rest = module_name.partition(".")
    words = rest.partition(".")[0], function.partition("_")[0]
    is_of_device = package == "torch" and not _MODULES.isdisjoint(words)
    return is_of_device and not function.startswith(_QUERIES)


def controlled() -> Failure:
    """Return the failure for a call that `is_control`. A graph would drop it, as no operator."""
    return Failure(
        "it uses a stream or an event, or waits for a device or switches to another",
        "Do that around the call. A graph runs on the current stream.",
    )


@contextmanager
def timed(devices: Iterable[torch.device], seconds: list[float]) -> Iterator[None]:
    """Append how long each device's current stream has taken over the work inside the block.

    Its earlier work is waited for and does not count. No other stream is waited for.
    """
    starts = {device: _event(device) for device in devices}
    for start in starts.values():
        start.synchronize()
    yield
    for start, end in [(start, _event(device)) for device, start in starts.items()]:
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1000)


def _event(device: torch.device) -> torch.Event:
    event = torch.Event(device, enable_timing=True)
    event.record(torch.accelerator.current_stream(device))
    return event

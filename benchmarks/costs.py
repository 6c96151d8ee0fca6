"""What xpcompile costs where it does not compile, and how much memory a call takes."""

import ctypes
import re
import warnings
from pathlib import Path

import numpy as np
import torch
from race import contestants
from timing import take_turns, warm_up

import xpcompile


def add(x, y, *, xp):
    return x + y


def uncompilable(x):
    return x + len(x.tolist())


def total(*arrays):
    return sum(arrays[1:], arrays[0] * 2)


def _on_arrays_and_on_tensors(count):
    fast = xpcompile.xp_compile(total, numpy="torch", when="first")
    arrays = [np.ones(256) for _ in range(count)]
    tensors = [torch.ones(256, dtype=torch.float64) for _ in range(count)]
    return lambda: fast(*arrays), lambda: fast(*tensors)


def numpy_input():
    """Rows of the microseconds that a warm call takes on tensors, and on NumPy arrays."""
    for count in (1, 4):
        calls = _on_arrays_and_on_tensors(count)
        for call in calls * 3:
            call()
        arrays, tensors = take_turns(dict(enumerate(calls))).values()
        yield str(count), f"{tensors * 1e6:.1f} µs", f"{arrays * 1e6:.1f} µs"


def overheads():
    """Rows of the microseconds that the decorator adds to a call."""
    array, tensor = np.ones(8), torch.ones(8)
    on_numpy, fallen_back = xpcompile.xp_compile(add), xpcompile.xp_compile(uncompilable)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xpcompile.FallbackWarning)
        fallen_back(tensor)
    cases = {
        "NumPy call": (lambda: on_numpy(array, array), lambda: add(array, array, xp=np)),
        "call that has fallen back": (lambda: fallen_back(tensor), lambda: uncompilable(tensor)),
    }
    for name, calls in cases.items():
        decorated, plain = take_turns(dict(enumerate(calls))).values()
        yield name, f"{(decorated - plain) * 1e6:.1f} µs"


def _peak_bytes(call, device):
    if device != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        call()
        return torch.accelerator.max_memory_allocated() - before

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    call()
    return resident("VmHWM") - before


def peak_memory(workload, device):
    """Megabytes that a warm call adds at its peak, compiled and plain. On the CPU, needs Linux."""
    for call in contestants(workload, device, ("xpcompile", "plain torch")).values():
        warm_up(call)
        yield f"{_peak_bytes(call, device) / 1e6:.0f}"

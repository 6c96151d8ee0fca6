"""Times the contestants on one workload, taking turns, and checks that they agree."""

import functools
import warnings

import jax
import numpy as np
import torch
from timing import take_turns, warm_up

import xpcompile

CONTESTANTS = ("xpcompile", "plain torch", "torch.compile", "jax.jit")


def _waiting(fn, tensors):
    if tensors[0].is_cpu:
        return lambda: fn(*tensors)

    def call():
        result = fn(*tensors)
        torch.accelerator.synchronize()
        return result

    return call


def contestants(workload, device, names=CONTESTANTS):
    """For each name, a function that makes one call and waits for its result."""
    tensors = [torch.asarray(x, device=device) for x in workload.arguments]
    on_torch = functools.partial(_waiting, tensors=tensors)
    calls = {
        "xpcompile": on_torch(xpcompile.xp_compile(workload.fn)),
        "plain torch": on_torch(workload.plain or workload.fn),
        "torch.compile": on_torch(torch.compile(workload.for_torch or workload.fn)),
    }
    try:
        arrays = jax.device_put(workload.arguments, jax.devices(device)[0])
    except RuntimeError:
        print(f"JAX has no {device} device, so it sits this out.")
    else:
        jitted = jax.jit(workload.for_jax or workload.fn)
        calls["jax.jit"] = lambda: jitted(*arrays).block_until_ready()
    return {name: calls[name] for name in names if name in calls}


def race(workload, device="cpu", names=CONTESTANTS):
    torch.compiler.reset()
    calls = contestants(workload, device, names)
    expected = workload.fn(*workload.arguments)
    tolerance = 1e-5 if expected.dtype == np.float32 else 1e-7
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", xpcompile.FallbackWarning)
        for name, call in calls.items():
            warm_up(call)
            result = call()
            result = result.cpu() if isinstance(result, torch.Tensor) else result
            slack = tolerance * np.max(np.abs(expected))
            np.testing.assert_allclose(result, expected, atol=slack, err_msg=f"{name} is wrong")
        return take_turns(calls)


def race_sizes(workload, device="cpu"):
    """The seconds of a graph for the workload's size, and of one that was made on other sizes."""
    first, *others = (torch.asarray(x, device=device) for x in workload.arguments)
    fixed, dynamic = (xpcompile.xp_compile(workload.fn, strict=True) for _ in range(2))
    for cut in range(5, 0, -1):
        fixed(first, *others)
        dynamic(first[:-cut], *others)
    compiles = xpcompile.stats(dynamic).compiles
    torch.testing.assert_close(dynamic(first, *others), fixed(first, *others))
    times = take_turns({fn: _waiting(fn, [first, *others]) for fn in (fixed, dynamic)}, rounds=15)
    assert xpcompile.stats(dynamic).compiles == compiles, "The size has got a graph of its own."
    return tuple(times.values())

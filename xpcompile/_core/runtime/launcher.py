"""A quicker way to call the kernels that Inductor generates for the CPU.

Inductor's Python wrapper checks every input's layout and allocates every temporary on each call,
which takes longer than the kernels of a small graph. The guards have checked the layouts already,
and temporaries can be used again. So the wrapper is rewritten as a factory: it allocates once, and
returns a function with little left in it but kernel calls.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from xpcompile._core.ir.expressions import Scope
from xpcompile._core.ir.prologue import Program
from xpcompile._core.runtime.wrapper import MAX_SCRATCH, Wrapper
from xpcompile._core.util.aliases import DType

#: The first inputs of a loop's body are its carry. This says whose last values are used.
Carried: TypeAlias = Sequence[bool]


def launch(wrapper: Wrapper, carried: Carried | None) -> Program:
    """Return a function that runs the wrapper's graph once, or with `carried`, in a loop."""
    return launcher(wrapper) if carried is None else loop(wrapper, carried)


class _Scratch:
    """Allocates buffers, and says whether they are small enough to keep between calls."""

    def __init__(self, wrapper: Wrapper) -> None:
        self._allocate, self._bytes = wrapper.allocate, 0

    def __call__(self, shape: list[int], strides: list[int], dtype: DType) -> object:
        self._bytes += math.prod(shape) * dtype.itemsize
        return self._allocate(shape, strides, dtype)

    def is_small(self) -> bool:
        return self._bytes <= MAX_SCRATCH


def launcher(wrapper: Wrapper) -> Program:
    """Return the graph as a function of its inputs. Each call takes its buffers from a pool."""
    without_scratch: Program = wrapper.factory(wrapper.lines(keep_temporaries=False))(None)
    lines = wrapper.lines(keep_temporaries=True)
    if not lines.setup:
        return without_scratch
    factory = wrapper.factory(lines)

    def make() -> Any:
        scratch = _Scratch(wrapper)
        with wrapper.torch.inference_mode(False):
            run = factory(scratch)
        return run if scratch.is_small() else without_scratch

    source = _POOLED.format(inputs=", ".join(wrapper.params))
    return Scope({"idle": [make()], "make": make}).define([source])


#: It names its inputs, since to pass on ``*inputs`` takes longer.
_POOLED = """
def launch({inputs}):
    try:
        run = idle.pop()
    except IndexError:
        run = make()
    results = run({inputs})
    idle.append(run)
    return results
"""
#: `this` and `other` run the body on one set of buffers each. In the end, `other` has run last.
_LOOP = """
def while_loop(go, {inputs}):
    if not go:
        return [{carry}]
    key = is_inference(), {sizes}
    this, other, is_kept = buffers = idle.pop(key, None) or make({sizes})
    {iterations}
    if is_kept:
        other.renew()
        idle.clear()
        idle[key] = buffers
    return [{results}]
"""
_ITERATIONS = """
    while go:
        go, {carry} = this({inputs})
        this, other = other, this
"""
#: Here `this` and `other` only gather the operands, which takes as long as a short iteration.
_ITERATIONS_OF_ONE_KERNEL = """
    first, odd_flag, odd = this({inputs})
    [{carry}] = odd
    there, even_flag, even = other({inputs})
    [{carry}] = even
    back, _, _ = this({inputs})
    kernel(*first)
    while odd_flag[0]:
        kernel(*there)
        if not even_flag[0]:
            break
        kernel(*back)
    else:
        [{carry}] = odd
        other = this
"""


def loop(wrapper: Wrapper, carried: Carried) -> Program:
    """Return a function that loops over the wrapper's graph.

    Two sets of buffers take turns, so that an iteration allocates nothing. If they are small, they
    stay for the next call with the same sizes, except for those that the caller gets.
    """
    sizes, carry = [wrapper.params[i] for i in wrapper.sizes], wrapper.params[: len(carried)]
    returns_input = wrapper.behind(wrapper.results[1:]) & (set(wrapper.params) - set(sizes))
    lines = wrapper.lines(keep_temporaries=True, keep_results=not returns_input, sizes=sizes)
    iterations, kernel = _ITERATIONS, None
    if not returns_input and (call := lines.lone_kernel()):
        name, operands = call
        iterations, kernel = _ITERATIONS_OF_ONE_KERNEL, wrapper.scope[name]
        gathered = [f"({operands},)", "flag", f"[{', '.join(lines.returned[1:])}]"]
        lines = lines._replace(body=[], returned=gathered)
    given_away = wrapper.behind(itertools.compress(wrapper.results[1:], carried)) - set(sizes)
    factory = wrapper.factory(lines, given_away)

    def make(*sizes: int) -> tuple[Program, Program, bool]:
        scratch = _Scratch(wrapper)
        return factory(scratch, *sizes), factory(scratch, *sizes), scratch.is_small()

    results = (x if is_used else "None" for x, is_used in zip(carry, carried, strict=True))
    parts = {"inputs": wrapper.params, "carry": carry, "sizes": sizes, "results": results}
    source = _LOOP.replace("{iterations}", iterations.strip()).format(
        **{name: "".join(f"{x}, " for x in part) for name, part in parts.items()}
    )
    scope = {
        "make": make,
        "kernel": kernel,
        "is_inference": wrapper.torch.is_inference_mode_enabled,
    }
    return Scope({**scope, "idle": {}}).define([source])

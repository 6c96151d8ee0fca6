"""A quicker way to call the kernels that Inductor generates for the CPU.

Inductor's Python wrapper checks every input's layout and allocates every temporary on each call,
which takes longer than the kernels of a small graph. The guards have checked the layouts already,
and temporaries can be used again. So the wrapper is rewritten as a factory: it allocates once, and
returns a function with little left in it but kernel calls.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from xpcompile._torch.ir.expressions import Scope
from xpcompile._torch.runtime.program import Program
from xpcompile._torch.runtime.wrapper import MAX_SCRATCH, Wrapper


def launch(wrapper: Wrapper, carried: int | None) -> Program:
    """The wrapper's graph, or a loop that has it as its body and carries so many of its inputs."""
    return launcher(wrapper) if carried is None else loop(wrapper, carried)


def launcher(wrapper: Wrapper) -> Program:
    """The graph as a function of its inputs. Threads that call it at once get separate buffers."""
    factory = wrapper.factory(wrapper.lines(keep_temporaries=True))

    def make() -> Any:
        used = []

        def allocate(shape: list[int], strides: list[int], dtype: torch.dtype) -> object:
            used.append(math.prod(shape) * dtype.itemsize)
            if sum(used) > MAX_SCRATCH:
                raise MemoryError
            with torch.inference_mode(False):
                return wrapper.allocate(shape, strides, dtype)

        try:
            return factory(allocate)
        except MemoryError:
            return without_scratch

    without_scratch = wrapper.factory(wrapper.lines(keep_temporaries=False))(None)
    idle: list[Program] = [make()]

    def launch(*inputs: object) -> Sequence[torch.Tensor]:
        try:
            run = idle.pop()
        except IndexError:
            run = make()
        results = run(*inputs)
        idle.append(run)
        return results

    return launch


_LOOP = """
def while_loop(go, {inputs}):
    if go:
        this, other = {buffers}, {buffers}
        while go:
            go, {carry} = this({inputs})
            this, other = other, this
    return [{carry}]
"""
#: Here `this` and `other` only gather the operands, which takes as long as a short step.
_LOOP_OF_ONE_KERNEL = """
def while_loop(go, {inputs}):
    if not go:
        return [{carry}]
    this, other = {buffers}, {buffers}
    first, odd_flag, odd = this({inputs})
    [{carry}] = odd
    there, even_flag, even = other({inputs})
    [{carry}] = even
    back, _, _ = this({inputs})
    kernel(*first)
    while odd_flag[0]:
        kernel(*there)
        if not even_flag[0]:
            return even
        kernel(*back)
    return odd
"""


def loop(wrapper: Wrapper, count: int) -> Program:
    """A loop over a body whose first `count` inputs are the carry.

    Two sets of buffers take turns, so that a step allocates nothing.
    """
    sizes = [wrapper.params[i] for i in wrapper.sizes]
    returns_input = wrapper.behind_results() & (set(wrapper.params) - set(sizes))
    lines = wrapper.lines(keep_temporaries=True, keep_results=not returns_input, sizes=sizes)
    template, scope = _LOOP, {"allocate": wrapper.allocate}
    if not returns_input and (call := lines.lone_kernel()):
        name, operands = call
        template, scope["kernel"] = _LOOP_OF_ONE_KERNEL, wrapper.scope[name]
        gathered = [f"({operands},)", "flag", f"[{', '.join(lines.returned[1:])}]"]
        lines = lines._replace(body=[], returned=gathered)
    source = template.format(
        inputs=", ".join(wrapper.params),
        carry="".join(f"{name}, " for name in wrapper.params[:count]),
        buffers=f"factory(allocate, {', '.join(sizes)})",
    )
    return Scope(scope | {"factory": wrapper.factory(lines, sizes)}).define([source])

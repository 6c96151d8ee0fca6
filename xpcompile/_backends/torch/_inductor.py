"""The default backend. Inductor compiles the straight stretches of a graph, and Python joins them.

Inductor's own loops allocate on every step, and its gradients through them can be wrong. Joined in
Python, a loop reuses its buffers, and autograd sees exactly the steps that ran.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from . import _flow, _host, _launcher, _private
from ._emit import captures, symbols_of, to_module
from ._ir import Block, Spec, Step, Value, values_in
from ._lowering import Lowered
from ._memory import work_on_copies


def example_inputs(block: Block, tracked: Collection[Value], fake_mode: Any) -> list[Any]:
    with fake_mode:
        return [
            param.spec.empty().requires_grad_(param in tracked)
            if isinstance(param.spec, Spec)
            else param.spec
            for param in block.params
        ]


def _runs_in_python(step: Step) -> bool:
    return bool(step.blocks) or step.op is _host.host_call


class Inductor:
    def __init__(self, graph: Lowered, tracked: Collection[Value], options: Mapping[str, Any]):
        """`tracked` holds every value that may require grad."""
        self.graph = graph
        self.tracked = set(tracked)
        self.options = options
        self.symbols = symbols_of(graph.block)

    def compile(self) -> Callable[..., Sequence[Any]]:
        block = self.graph.block
        if any(map(_runs_in_python, block.steps)):
            return to_module(self._split(block), self.symbols).forward
        return self._function(block, flagged=self.graph.flagged)

    def _split(self, block: Block) -> Block:
        """The block with each straight stretch replaced by a call of its compiled code."""
        stretches = [list(steps) for _, steps in itertools.groupby(block.steps, _runs_in_python)]
        steps: list[Step] = []
        for i, stretch in enumerate(stretches):
            if _runs_in_python(stretch[0]):
                steps += map(self._control, stretch)
                continue
            later = Block(
                [], [step for steps in stretches[i + 1 :] for step in steps], block.results
            )
            # A value that the stretch changes in place comes out anew, under its old name.
            made = {value for step in stretch for value in values_in(step.result)}
            made |= {value.base for step in stretch for value in step.writes}
            piece = Block([], stretch, [x for x in captures([later], ()) if x in made])
            if piece.results or any(step.effect for step in stretch):
                inputs = captures([piece], self.symbols)
                piece.params = list(inputs)
                for position, copy in work_on_copies(piece).items():
                    self.tracked |= {piece.params[position]} if copy in self.tracked else set()
                steps.append(Step(self._function(piece), tuple(inputs), {}, piece.results))
        return Block(block.params, steps, block.results)

    def _control(self, step: Step) -> Step:
        if step.op is _flow.while_loop and not any(map(_runs_in_python, step.args[0].steps)):
            body, go, carry = step.args
            captured = captures([body], self.symbols)
            piece = Block([*body.params, *captured], body.steps, body.results)
            compiled, wrapper = self._compile(piece, flagged=True)
            if wrapper is not None:
                return Step(
                    _launcher.loop(wrapper, len(carry)), (go, *carry, *captured), {}, step.result
                )
            call = Step(_named(compiled), tuple(piece.params), {}, body.results)
            args: tuple[Any, ...] = (Block(body.params, [call], body.results), go, carry)
        else:
            args = tuple(self._split(arg) if isinstance(arg, Block) else arg for arg in step.args)
        return Step(step.op, args, step.kwargs, step.result)

    def _function(self, piece: Block, *, flagged: bool = False) -> Callable[..., Sequence[Any]]:
        compiled, wrapper = self._compile(piece, flagged=flagged)
        return _named(compiled) if wrapper is None else _launcher.launcher(wrapper)

    def _compile(self, piece: Block, *, flagged: bool) -> tuple[Any, _launcher.Wrapper | None]:
        """The compiled piece, and its wrapper if that can be called without AOTAutograd's."""
        generated = []

        def note(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
            generated.append(graph)
            return original(graph, *args, **kwargs)

        inputs = example_inputs(piece, self.tracked, self.graph.fake_mode)
        with (
            _private.intercept(_private.CompiledFxGraph, "post_compile", note),
            _private.backend_context(self.graph.fake_mode),
        ):
            compiled = _private.compile_fx(to_module(piece, self.symbols), inputs)
        specs = [x.spec for x in (*piece.params, *piece.results) if isinstance(x.spec, Spec)]
        if (
            len(generated) != 1
            or self.options.get("cpp_wrapper")
            or any(spec.device.type != "cpu" for spec in specs)
            or any(param in self.tracked for param in piece.params)
        ):
            return compiled, None
        sizes = [i for i, param in enumerate(piece.params) if not isinstance(param.spec, Spec)]
        try:
            scope = generated[0].current_callable.__globals__
            wrapper = _launcher.Wrapper(generated[0].source_code, scope, sizes, flagged)
        except (AttributeError, StopIteration, ValueError):
            return compiled, None
        matches = (len(wrapper.params), len(wrapper.results)) == (len(inputs), len(piece.results))
        return compiled, wrapper if matches else None


def _named(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def stretch(*inputs: torch.Tensor) -> Any:
        return compiled(*inputs)

    return stretch

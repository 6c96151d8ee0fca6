"""The tracer's rules for ``torch.while_loop`` and ``torch.cond``.

Those start Dynamo, which cannot run under the tracer. So a retrace calls these in their place, and
gets the same blocks as for xpcompile's own control flow. The real call has run torch's, which has
raised for any argument or body that it does not accept.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xpcompile._core.control import loops
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.util import containers
from xpcompile._core.util.aliases import Args, Function
from xpcompile._core.util.clones import Clones
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamic.proxies import is_data_dependent


@dataclass
class _Returned:
    """What a body has last returned. Unlike a list, this may change while the body is traced."""

    structure: containers.Structure


class TorchControlFlow:
    """Traces torch's own control flow with xpcompile's engine."""

    def __init__(self, engine: TracingEngine, clones: Clones) -> None:
        self._engine, self._clones, self._run = engine, clones, engine.tracer.run
        #: How many of torch's bodies and branches are running. Plain, those run under Dynamo.
        self._depth = 0
        clones.keep(torch.while_loop, self.while_loop)
        clones.keep(torch.cond, self.cond)
        for question in (torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling):
            clones.keep(question, lambda: self._depth > 0)

    def while_loop(self, cond_fn: Function, body_fn: Function, carried_inputs: Args) -> object:
        """Trace ``torch.while_loop``. Its result has the structure of what the body returns."""
        leaves, structure = containers.flatten(tuple(carried_inputs))
        are_integers, returned = [isinstance(x, int) for x in leaves], _Returned(structure)

        def as_given(carry: Sequence[Tensor]) -> list[object]:
            return [
                x.item() if is_int else x for x, is_int in zip(carry, are_integers, strict=True)
            ]

        def call(fn: Function, carry: Sequence[Tensor]) -> Any:
            return self._call(fn, *containers.unflatten(structure, as_given(carry)))

        def body(*carry: Tensor) -> list[object]:
            new, returned.structure = containers.flatten(call(body_fn, carry))
            if any(_is_tracked(y) > _is_tracked(x) for x, y in zip(leaves, new, strict=True)):
                # Torch leaves out a part of that gradient, and a graph would not.
                self._run.stop(Failure("a carry of torch.while_loop comes to require grad"))
            return new

        def test(*carry: Tensor) -> Tensor:
            return self._as_tensor(call(cond_fn, carry))

        self._require_contiguous(leaves)
        last = loops.while_loop(self._engine, self._engine.xp, test, body, leaves)
        return containers.unflatten(returned.structure, as_given(last))

    def cond(self, pred: Any, true_fn: Function, false_fn: Function, operands: Args = ()) -> object:
        """Trace ``torch.cond``."""
        if_true, if_false = (
            functools.partial(self._call, fn, *operands) for fn in (true_fn, false_fn)
        )
        if isinstance(pred, Tensor) or is_data_dependent(pred):
            pred = self._as_tensor(pred)
            if not self._engine.knows(pred):
                result = self._engine.choose(pred, if_true, if_false)
                if len(set(map(_is_tracked, containers.flatten(result)[0]))) > 1:
                    # Torch has all of them require grad.
                    self._run.stop(Failure("only some results of torch.cond require grad"))
                return result
        return if_true() if pred else if_false()

    def _call(self, fn: Function, *args: object) -> object:
        """Call a body, a condition or a branch."""
        self._depth += 1
        try:
            result = self._clones.clone(fn)(*args)
        finally:
            self._depth -= 1
        self._require_contiguous(containers.flatten(result)[0])
        return result

    def _require_contiguous(self, leaves: Sequence[object]) -> None:
        """Torch keeps the strides of these, whereas the results of a block are contiguous."""
        with self._run.pause():
            is_contiguous = all(x.is_contiguous() for x in leaves if isinstance(x, Tensor))
        if not is_contiguous:
            self._run.stop(
                Failure("torch's control flow passes on a tensor that is not contiguous")
            )

    def _as_tensor(self, test: Any) -> Tensor:
        """Return a tensor of one element, or a boolean or its proxy, as a 0-d boolean tensor."""
        if isinstance(test, Tensor):
            return test.reshape(()).bool()
        return torch.full((), test + 0, dtype=torch.int64) != 0


def _is_tracked(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad

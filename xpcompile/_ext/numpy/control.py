"""Loops and branches on proxies, which the tracer of tensors sees as loops on their tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.control import carries
from xpcompile._core.control.engine import Branch, Engine, Step
from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Value
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.util import containers
from xpcompile._core.util.aliases import Args, Array, Function
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer
from xpcompile._ext.loops.stage import ArrayType, Leaf, Refusal, RunPlain, Traced, Truth
from xpcompile._ext.loops.tensors.stage import TorchStage
from xpcompile._ext.numpy.lowering import dtypes, operands
from xpcompile._ext.numpy.symbolic import array_of, real
from xpcompile._ext.numpy.tracer import NumpyTracer


def _data_of(tracer: NumpyTracer, x: object) -> Tensor:
    """Return a new tensor with the present data of an array, which the graph does not know."""
    with tracer.paused():
        return torch.from_numpy(dtypes.stored(np.array(real(x), order="C")))


def _unwrapped(x: object) -> object:
    return real(x) if array_of(x) else x


class NumpyEngine(Engine):
    """The engine for xpcompile's own control flow."""

    xp = np

    def __init__(self, tracer: NumpyTracer, inner: TracingEngine) -> None:
        super().__init__()
        self._tracer, self._inner = tracer, inner

    def inlined(self, fn: Function) -> Function:
        return self._inner.inlined(fn)

    def knows(self, value: Array) -> bool:
        return self._inner.knows(value)

    def _tensor(self, x: object) -> Tensor:
        return operands.tensor(x) if self._tracer.is_active else _data_of(self._tracer, x)

    def _proxies(self, tensors: Sequence[Tensor], likes: Sequence[object]) -> list[Array]:
        return [self._tracer.over(x, real(like)) for x, like in zip(tensors, likes, strict=True)]

    def _on_tensors(self, step: Step, likes: Sequence[object], results: list[Any]) -> Step:
        """Return `step` for tensors that stand for `likes`. It keeps its last `results`."""

        def on_tensors(*tensors: Tensor) -> list[Tensor]:
            made = step(*self._proxies(tensors, likes))
            results[:] = map(np.asarray, real(made))
            return list(map(self._tensor, made))

        return on_tensors

    def repeat(self, step: Step, go: Array, carry: list[Array]) -> list[Array] | None:
        tensors, body = list(map(self._tensor, carry)), self._on_tensors(step, carry, _Samples())
        last = self._inner.repeat(body, self._tensor(go), tensors)
        return None if last is None else self._proxies(last, carry)

    def scan(self, step: Step, carry: list[Array], xs: list[Array]) -> list[Array]:
        results: list[Any] = _Samples()
        likes = [*carry, *(real(x)[0, ...] for x in xs)]
        tensors = (list(map(self._tensor, each)) for each in (carry, xs))
        last = self._inner.scan(self._on_tensors(step, likes, results), *tensors)
        return self._proxies(last, results)

    def choose(self, pred: Array, if_true: Branch, if_false: Branch) -> Any:
        seen: list[list[Any]] = _Samples()

        def on_tensors(branch: Branch) -> Branch:
            def run() -> object:
                result = branch()
                seen.append(real(containers.flatten(result)[0]))
                return containers.map_leaves(
                    lambda x: self._tensor(x) if carries.is_array(x) else x, result
                )

            return run

        result = self._inner.choose(self._tensor(pred), on_tensors(if_true), on_tensors(if_false))
        tensors, structure = containers.flatten(result)
        likes = seen[not real(pred)]
        return containers.unflatten(structure, list(map(self._merged, tensors, likes)))

    def _merged(self, result: object, like: object) -> object:
        if not isinstance(result, Tensor):
            return result
        if not carries.is_array(like):
            with self._tracer.paused():
                like = result.numpy()
        return self._tracer.over(result, like)

    def expect(self, ok: Array) -> None:
        self._inner.expect(self._tensor(ok))

    def check(self, ok: Array, message: str, error: type[BaseException]) -> None:
        self._inner.check(self._tensor(ok), message, error)

    def callback(self, fn: Function, args: Args) -> None:
        self._inner.callback(fn, args)


class _Samples(list[Any]):
    """What a body has returned. Unlike a list, this may change while the body is traced."""


class NumpyStage(TorchStage):
    """The stage for Python's own loops and branches. If the real call `is_long`, few may unroll."""

    def __init__(
        self,
        tracer: NumpyTracer,
        is_long: bool,
        engine: TracingEngine,
        symbolic: TorchSymbolicTracer,
        *,
        may_cut: bool,
    ) -> None:
        super().__init__(engine, symbolic, may_cut=may_cut)
        self._numpy, self._is_long, tracer.truth = tracer, is_long, self.truth
        #: Whether a loop or branch has passed on an array that cannot be written to.
        self._has_read_only = False

    def finish(self) -> None:
        """A merged array is writeable and in C order, so no change may depend on that."""
        tracer = self._numpy
        if any(
            (x.is_merged and self._has_read_only)
            or (x.depends_on_layout and tracer.has_changed_layout)
            for x in tracer.written
        ):
            cause = "a change in place depends on the layout of an array from a loop or branch"
            raise Failure(cause, "Change a copy.")
        super().finish()

    def _hidden_views(self) -> Mapping[Value, Value]:
        return self._numpy.mirrors.owners

    def type_of(self, value: object) -> ArrayType | None:
        """NumPy's scalars count as arrays. So do real arrays, which a plain run has for proxies."""
        is_real = isinstance(value, np.generic) or (
            type(value) is np.ndarray and not self.run.active
        )
        if not (is_real or array_of(value)):
            return None
        data = real(value)
        is_numeric = dtypes.is_numeric(data.dtype)
        return ArrayType(data.dtype.name, data.shape, type(data).__name__) if is_numeric else None

    def is_mutable(self, value: object) -> bool:
        return array_of(value) is not None and isinstance(value, np.ndarray)

    def adapted(self, fn: Function, clone: Function) -> Function:
        """In a plain run, no function is given substitutes. So it gets real arrays."""
        if not self.is_plain:
            return clone

        def on_real(*args: object, **kwargs: object) -> object:
            return clone(
                *map(_unwrapped, args), **{name: _unwrapped(x) for name, x in kwargs.items()}
            )

        return on_real

    def truth(self, array: Any) -> Truth:
        if not operands.is_traced(array):
            return bool(array)
        return super().truth(operands.tensor(array))

    def blank(self, like: Any, neighbours: Sequence[object]) -> Any:
        kind = self.type_of(like)
        alike = (array_of(x) for x in neighbours if self.type_of(x) == kind)
        tensors = (x.tensor for x in alike if x is not None and x.tensor is not None)
        return self._numpy.over(self._blank(_data_of(self._numpy, like), tensors), real(like))

    def name(self, array: Any, name: str) -> None:
        if (found := array_of(array)) is not None and found.tensor is not None:
            super().name(found.tensor, name)

    def _value(self, leaf: Leaf) -> Any:
        if (array := array_of(leaf)) is not None:
            tensor, flags = self._numpy.tensor_of(array), array.value.flags
            self._numpy.has_changed_layout |= not flags.c_contiguous
            self._has_read_only |= type(array.value) is np.ndarray and not flags.writeable
            return super()._value(tensor)
        return super()._value(operands.tensor(leaf) if isinstance(leaf, np.generic) else leaf)

    def _leaf(self, sample: Leaf, value: Any) -> Leaf:
        if not isinstance(sample, (np.ndarray, np.generic)):
            return super()._leaf(sample, value)
        proxy = self._numpy.over(super()._leaf(_data_of(self._numpy, sample), value), real(sample))
        proxy._xp.memory.is_merged = True
        return proxy

    def repeat(
        self, step: Traced, go: Truth, carry: Sequence[Leaf], run_plain: RunPlain
    ) -> list[Leaf]:
        inner = (x.args[0] for x in step.block.all_nodes() if x.op is primitives.while_loop)
        if self._is_long and any(body not in self._numpy.vectorized for body in inner):
            cause = "it has nested loops over single elements, which a graph would not speed up"
            remedy = "Write the inner loop with whole arrays or slices."
            raise Refusal(Failure(cause, remedy, hint=Hint.FINAL))
        return super().repeat(step, go, carry, run_plain)

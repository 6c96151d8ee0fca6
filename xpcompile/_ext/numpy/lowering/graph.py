"""Turns a graph of NumPy's operations into one whose nodes are functions of tensors.

Dynamo does not look into those. It runs them on fake tensors, so that their rules see the symbolic
sizes of the compile, and whatever a rule decides by a size becomes one of Dynamo's guards.
"""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.backend.builder import FxBuilder
from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.ir.blocks import Graph, Node, Value, substituted, values_in
from xpcompile._core.ir.dataflow import is_float
from xpcompile._core.ir.specs import Spec
from xpcompile._core.passes.tracing import map_nodes
from xpcompile._core.runtime.surroundings import Layout
from xpcompile._core.util import compat, interrupts
from xpcompile._core.util.errors import Failure, summary
from xpcompile._ext.numpy import dtypes, functions
from xpcompile._ext.numpy.lowering import (  # noqa: F401  # Each adds its rules.
    creation,
    indexing,
    kernels,
    linalg,
    reductions,
    shapes,
    ufuncs,
)
from xpcompile._ext.numpy.lowering.operands import (
    EXPECTED,
    Expected,
    Kernel,
    Operand,
    in_builder,
    to_torch,
)
from xpcompile._ext.numpy.lowering.rules import RULES
from xpcompile._ext.numpy.nodes import Operation
from xpcompile._ext.numpy.operands import need
from xpcompile._ext.numpy.primitives import ufunc_of
from xpcompile._ext.numpy.printer import ArrayPrinter
from xpcompile._ext.numpy.specs import ArraySpec

logger = logging.getLogger("xpcompile")
_CPU = torch.device("cpu")


def lowered(graph: Graph) -> Graph:
    """Return a graph on tensors for one on NumPy's arrays."""
    written = {x.base for node in graph.block.all_nodes() for x in node.writes}
    # The printer takes views again inside blocks, from the nodes that it has printed for them.
    return Graph(map_nodes(graph, lambda node: [_lowered(node, written)]).block)


def layout_of(spec: ArraySpec) -> Layout:
    """Return the layout of the tensor that stands for an input."""
    return Layout(Tensor, Spec(spec.shape, spec.strides, to_torch(spec.dtype), _CPU), False, False)


def _lowered(node: Node, written: set[Value]) -> Node:
    if node.op is primitives.host_call:
        likes = [(shape, to_torch(dtype), _CPU) for shape, dtype, _ in node.args[2]]
        return replace(node, args=(*node.args[:2], likes))
    if not isinstance(node.op, Operation):
        return node
    call = _LoweredCall(node, written)

    def run(*given: Any) -> object:
        return call.run(given)

    run.__name__ = run.__qualname__ = node.op.name.rpartition(".")[2] + "_lowered"
    return replace(node, op=run, args=tuple(call.values), kwargs={})


class _LoweredCall:
    """One node of NumPy's, as a function of the tensors and sizes for its `values`."""

    def __init__(self, node: Node, written: set[Value]) -> None:
        self._node, self._op = node, node.op
        self.values = list(dict.fromkeys(values_in((node.args, node.kwargs))))
        self._results = list(values_in(node.result))
        first = next(iter(self._results), None)
        is_view = first is not None and first.base is not first
        is_written = first is not None and first.base in written
        self._expected = Expected(first and first.spec.dtype, is_view, is_written)
        specs = [x.spec for x in (*self.values, *self._results) if x.spec]
        #: Whether NumPy's kernel can stand in.
        self._may_keep_kernel = bool(self._results) and not is_view
        #: Whether it has to, since Inductor has no kernels for complex numbers.
        self._keeps_kernel = self._may_keep_kernel and any(x.dtype.kind == "c" for x in specs)

    def run(self, given: Sequence[Any]) -> object:
        operands = {x: self._operand(x, y) for x, y in zip(self.values, given, strict=True)}
        builder = compat.dispatch_mode()
        is_built = isinstance(builder, FxBuilder)
        token = EXPECTED.set(self._expected)
        try:
            with builder.tentatively() if is_built else nullcontext(list) as added:
                results = self._by_rule(operands, given)
                made = values_in([node.result for node in added()])
                if is_built and self._op.ignored:
                    builder.tolerated.update((x, self._op.ignored) for x in made if is_float(x))
        except _KeepKernel as wanted:
            results = self._by_kernel(operands, wanted.shape)
        except Exception as error:
            interrupts.reraise(error)
            name = functions.full_name(self._op.function)
            if not self._may_keep_kernel:
                raise Failure(f"it calls {name} in a way that torch cannot follow") from error
            logger.debug("%s is not lowered (%s)", name, summary(error))
            results = self._by_kernel(operands, None)
        finally:
            EXPECTED.reset(token)
        return results if type(self._node.result) is list else next(iter(results), None)

    def _operand(self, value: Value, given: Any) -> Any:
        if not isinstance(given, Tensor):
            return given
        if value.spec is None:  # It holds a number.
            return Operand(given, np.dtype(str(given.dtype).removeprefix("torch.")), np.ndarray)
        is_overwritten = any(x.base is value.base for x in self._node.writes)
        return Operand(given, value.spec.dtype, value.spec.kind, is_overwritten)

    def _by_rule(self, operands: dict[Value, Any], given: Sequence[Any]) -> list[Tensor]:
        """Return the results by the node's rule. Raises `_KeepKernel` if that has only a shape."""
        fn, node = self._op.function, self._node
        args, kwargs = substituted((node.args, node.kwargs), operands)
        if method := functions.ufunc_method(fn):
            made = RULES[getattr(np.ufunc, method[1])](method[0], *args, **kwargs)
        elif ufunc_of(fn):
            made = (ufuncs.kept if self._op.keeps_kernel else ufuncs.compute)(fn, *args, **kwargs)
        else:
            made = RULES[fn](*args, **kwargs)
        if made is None:
            return []
        need(all(tuple(map(compat.size_hint, made.shape)) == x.spec.shape for x in self._results))
        if type(made) is Kernel or self._keeps_kernel:
            raise _KeepKernel(made.shape)
        (result,) = self._results
        if self._expected.is_view:
            return [made]
        made = made.to(to_torch(result.spec.dtype))
        tensors = (x for x in given if isinstance(x, Tensor))
        is_shared = any(x.untyped_storage() is made.untyped_storage() for x in tensors)
        return [_laid_out(made, result.spec, must_copy=is_shared)]

    def _by_kernel(self, operands: dict[Value, Any], shape: Sequence[Any] | None) -> list[Tensor]:
        """Return the results of NumPy's own kernel.

        Without a `shape`, a size of a result is taken to be that of an operand, if they are equal
        in this call. The kernel checks that.
        """
        tensors = [
            x.tensor if type(x) is Operand else torch.full((), x, dtype=torch.int64)
            for x in operands.values()
        ]
        names = {value: _text(f"a{i}", x) for i, (value, x) in enumerate(operands.items())}
        source = ArrayPrinter().call(self._node, names)
        sizes = (
            n for x in operands.values() for n in (x.tensor.shape if type(x) is Operand else [x])
        )
        known = {compat.size_hint(n): n for n in sizes if isinstance(n, torch.SymInt)}
        results = []
        for i, result in enumerate(self._results):
            spec = result.spec
            made = torch_ops.numpy_kernel(
                f"{source}[{i}]" if type(self._node.result) is list else source,
                self._op.ignored,
                to_torch(spec.dtype),
                [known.get(n, n) for n in spec.shape] if shape is None else list(shape),
                tensors or [torch.zeros(())],
            )
            if self._op.ignored:
                in_builder(primitives.tolerate, made, self._op.ignored)
            results.append(_laid_out(made, spec, must_copy=False))
        return results


class _KeepKernel(Exception):
    """Raised to drop what a rule has traced, if only the shape of its result is wanted."""

    def __init__(self, shape: Sequence[Any]) -> None:
        self.shape = shape


def _text(name: str, operand: Any) -> str:
    """Return the expression for an operand, given the name of the array that a kernel gets."""
    if type(operand) is not Operand:
        return f"int({name})"
    if operand.kind.__module__ == "builtins":
        return f"{name}.item()"
    array = (
        f"{name}.view({operand.dtype.str!r})" if dtypes.is_stored_signed(operand.dtype) else name
    )
    return array if operand.kind is np.ndarray else f"{array}[()]"


def _laid_out(x: Tensor, spec: ArraySpec, *, must_copy: bool) -> Tensor:
    """Return `x`, or a copy of it, with its axes in memory in the order of NumPy's result."""
    order = spec.order
    is_permuted = order != sorted(order)
    inner = x.permute(order) if is_permuted else x
    if not must_copy and inner.is_contiguous():
        return x
    inner = inner.clone(memory_format=torch.contiguous_format)
    return inner.permute(np.argsort(order).tolist()) if is_permuted else inner

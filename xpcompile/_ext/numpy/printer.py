"""Writes a graph of NumPy's operations as Python, which NumPy itself can run."""

import sys
from typing import Any

import numpy as np

from xpcompile._core.ir.blocks import Block, Node, Value, values_in
from xpcompile._core.ir.printer import Printer
from xpcompile._core.util.aliases import Function
from xpcompile._ext.numpy.nodes import Operation


class ArrayPrinter(Printer):
    """Writes each operand in full, so that two graphs are equal if their texts are."""

    def call(self, node: Node, names: dict[Value, str]) -> str:
        """Return the expression for one node, given the text for each of its values."""
        return self._call(node, names, "")

    def _names(self) -> dict[str, object]:
        return {"numpy": np}

    def _callee(self, op: Function) -> str:
        if not isinstance(op, Operation):
            return super()._callee(op)
        package = op.name.partition(".")[0]
        self.scope.values[package] = sys.modules.get(package)
        return op.name

    def _operand(self, x: object, names: dict[Value, str], indent: str) -> str:
        if not isinstance(x, (np.generic, np.ndarray)):
            return super()._operand(x, names, indent)
        number, kind = self._operand(x.item(), names, indent), self._literal(x.dtype.type)
        return (
            f"{kind}({number})" if isinstance(x, np.generic) else f"numpy.array({number}, {kind})"
        )

    def _literal(self, x: Any) -> str:
        if isinstance(x, np.dtype):
            return f"numpy.dtype({x.str!r})"
        if isinstance(x, type):
            return x.__name__ if x.__module__ == "builtins" else f"numpy.{x.__name__}"
        return repr(x)


def structure_text(block: Block) -> str:
    """Return all that lowering reads of a graph, apart from its sizes."""
    types = [
        (
            (node.op.ignored, node.op.keeps_kernel) if isinstance(node.op, Operation) else (),
            [_type_of(x) for x in values_in((node.result, [y.params for y in node.blocks]))],
        )
        for node in block.all_nodes()
    ]
    return f"{ArrayPrinter(types=False).write(block).text()}\n{types}"


def _type_of(value: Value) -> object:
    spec = value.spec
    is_view = value.base is not value
    return spec and (spec.dtype.char, spec.kind.__name__, is_view or spec.order, len(spec.shape))

"""Writes a block as Python. People read that text, and it is also what gets run or compiled.

::

    def graph(a0):
        # a0: float64[3]
        t1 = aten.sum.default(a0)  # float64[]
        t2 = aten.div.Tensor(a0, t1)  # float64[3]
        return (t2,)
"""

import itertools
import math
from collections.abc import Mapping, Sequence

from xpcompile._core.ir.blocks import Block, Node, Value, values_in
from xpcompile._core.ir.expressions import Scope
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.containers import transform


class Symbol(str):
    """A string whose ``repr`` has no quotes, so that it prints as a name."""

    __repr__ = str.__str__


class Printer:
    """Writes a block as the source of a Python function.

    `types` adds comments with dtypes and shapes. `replacements` maps a function that a node calls
    to the one to call in its place.
    """

    def __init__(
        self, *, types: bool = True, replacements: Mapping[Function, Function] | None = None
    ) -> None:
        self.scope = Scope(self._names())
        self.lines: list[str] = []
        self._types = types
        self._replacements = replacements or {}
        self._serials = itertools.count()
        #: The node first printed for each view. Its numbers may differ from those in `Value.view`.
        self._views: dict[Value, Node] = {}

    def _names(self) -> dict[str, object]:
        """Return the globals that the text may use."""
        import torch

        return {"torch": torch, "aten": torch.ops.aten, **compat.symbolic_size_functions()}

    def write(self, block: Block, preamble: Sequence[str] = ()) -> "Printer":
        """Write the function ``graph``, whose parameters are ``a0``, ``a1`` and so on."""
        symbols = {str(x.spec): i for i, x in enumerate(block.params) if x in block.sizes}
        aliases = [f"{symbol} = a{i}" for symbol, i in symbols.items() if symbol.isidentifier()]
        self._function("graph", block, {}, "", [*aliases, *preamble])
        return self

    def text(self) -> str:
        return "\n".join(self.lines)

    def function(self) -> Function:
        """Execute the source, and return the function that it defines."""
        return self.scope.define(self.lines)

    def _function(
        self, name: str, block: Block, outer: dict[Value, str], indent: str, preamble: list[str]
    ) -> None:
        # As in `free_values`, a view from outside is made again.
        names = {value: text for value, text in outer.items() if value.view is None}
        names |= {param: f"a{next(self._serials)}" for param in block.params}
        self.lines.append(f"{indent}def {name}({', '.join(names[x] for x in block.params)}):")
        indent += "    "
        typed = [f"{names[x]}: {x.spec}" for x in block.params if isinstance(x.spec, tuple)]
        if typed and self._types:
            self.lines.append(f"{indent}# {', '.join(typed)}")
        self.lines += [indent + line for line in preamble]
        for node in block.nodes:
            self._node(node, names, indent)
        self.lines.append(f"{indent}return {self._operand(tuple(block.results), names, indent)}")

    def _call(self, node: Node, names: dict[Value, str], indent: str) -> str:
        args = [self._operand(arg, names, indent) for arg in node.args]
        args += [f"{key}={self._operand(x, names, indent)}" for key, x in node.kwargs.items()]
        return f"{self._callee(node.op)}({', '.join(args)})"

    def _node(self, node: Node, names: dict[Value, str], indent: str) -> None:
        line = self._call(node, names, indent)
        results = list(values_in(node.result))
        for result in results:
            if result in names:  # It is assigned again, so its views have to be made again.
                for view in [value for value in names if value.base is result]:
                    del names[view]
            names[result] = f"t{next(self._serials)}"
            if result.view is not None:
                self._views.setdefault(result, node)
        if results:
            targets = transform(lambda x: Symbol(names.get(x, "_")), node.result)
            line = f"{self._operand(targets, names, indent)} = {line}"
        if results and self._types and all(isinstance(x.spec, tuple) for x in results):
            line += f"  # {', '.join(str(x.spec) for x in results)}"
        self.lines.append(indent + line)

    def _callee(self, op: Function) -> str:
        if not hasattr(op, "overloadpacket"):  # It is no operator of torch's.
            return self.scope.emit(self._replacements.get(op, op))
        return str(op) if str(op).startswith("aten.") else f"torch.ops.{op}"

    def _operand(self, x: object, names: dict[Value, str], indent: str) -> str:
        if isinstance(x, Value):
            if x not in names and x.view is not None:
                self._node(self._views.get(x, x.view), names, indent)
            return names[x]
        if isinstance(x, Block):
            name = f"block{next(self._serials)}"
            self._function(name, x, names, indent, [])
            return name
        if isinstance(x, dict):
            pairs = [f"{key!r}: {self._operand(item, names, indent)}" for key, item in x.items()]
            return "{" + ", ".join(pairs) + "}"
        if isinstance(x, (tuple, list)):
            text = ", ".join(self._operand(item, names, indent) for item in x)
            return f"[{text}]" if isinstance(x, list) else f"({text}{',' if len(x) == 1 else ''})"
        if isinstance(x, complex):
            return "complex" + self._operand((x.real, x.imag), names, indent)
        if isinstance(x, float):
            return repr(float(x)) if math.isfinite(x) else f"float('{x}')"
        return repr(x) if isinstance(x, (str, bool)) or x is None else self._literal(x)

    def _literal(self, x: object) -> str:
        """Return the text for an operand that is neither a value, a container nor a float."""
        import torch

        if isinstance(x, torch.device):
            return f"torch.device('{x}')"
        is_printable = isinstance(x, (torch.SymInt, torch.dtype, torch.layout, torch.memory_format))
        return repr(x) if is_printable else self.scope.emit(x)


def to_function(block: Block) -> Function:
    """Return the block as a Python function, which runs it operation by operation."""
    return Printer(types=False).write(block).function()


def to_text(block: Block, *, types: bool = True) -> str:
    """Return the block as Python source."""
    return Printer(types=types).write(block).text()

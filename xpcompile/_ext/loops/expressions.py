"""Rewrites the expressions that test a value or call a function, as calls of `Operations`."""

import ast
from collections.abc import Callable
from typing import Any

from xpcompile._ext.loops import syntax
from xpcompile._ext.loops.nodes import Junction

#: The variable through which rewritten code reaches its `Operations`.
FLOW = "__flow__"
#: The tracer and the monitor go by the frame that makes a call, so the user's line has to make it.
_INVOKE = "lambda f, a, k: f(*a, **k)"


def fill(template: str, place: ast.AST, *parts: ast.AST) -> Any:
    """Parse the statement `template` at `place`, with `parts` for ``_0``, ``_1`` and so on."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            is_hole = node.id[:1] == "_" and node.id[1:].isdigit() and parts
            return parts[int(node.id[1:])] if is_hole else node

    (statement,) = ast.parse(template).body
    for node in ast.walk(statement):
        ast.copy_location(node, place)
        if hasattr(node, "lineno"):  # Python would put a call on the last of several lines.
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset  # type: ignore[attr-defined]
    return Filler().visit(statement)


def _call(template: str, place: ast.AST, *parts: ast.AST) -> Any:
    return fill(template.replace("flow.", f"{FLOW}."), place, *parts).value


class Expressions(ast.NodeTransformer):
    """Rewrites the expressions of one function.

    `first` is the function's first parameter, for ``super()``. `hoist` makes a snippet of an
    expression.
    """

    def __init__(self, first: str | None, hoist: Callable[[ast.expr], ast.expr]) -> None:
        self._first, self._hoist = first, hoist
        self.junctions: list[Junction] = []
        self._is_in_loop_test = False

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, syntax.SCOPES) else super().visit(node)

    def truth(self, node: ast.expr) -> Any:
        """Rewrite an expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node, self.truth)
        return _call("flow.truth(_0)", node, self.visit(node))

    def loop_test(self, node: ast.expr) -> Any:
        """Rewrite a test that may end a loop."""
        self._is_in_loop_test = True
        test = self.truth(node)
        self._is_in_loop_test = False
        return test

    def iterable(self, node: ast.expr) -> Any:
        """Rewrite the iterable of a ``for``."""
        if isinstance(node, ast.Call):
            return self.visit_Call(node, "iterate")
        return self.visit(node)

    def _later(self, node: ast.expr) -> Any:
        """Wrap an expression in a function. In a lambda, ``:=`` would assign a local of that."""
        assigns = any(isinstance(x, ast.NamedExpr) for x in ast.walk(node))
        return self._hoist(node) if assigns else _call("lambda: _0", node, node)

    def _junction(self, test: ast.expr, if_true: list[ast.expr], if_false: list[ast.expr]) -> int:
        self.junctions.append(syntax.junction(test, if_true, if_false))
        return len(self.junctions) - 1

    def _short_circuit(self, node: ast.BoolOp, visit: Callable[[ast.expr], Any]) -> Any:
        first, *rest = node.values
        goes_on = isinstance(node.op, ast.And)
        junction = self._junction(first, *((rest, []) if goes_on else ([], rest)))
        second = rest[0] if len(rest) == 1 else ast.copy_location(ast.BoolOp(node.op, rest), node)
        template = f"flow.short_circuit({junction}, {goes_on}, _0, _1)"
        return _call(template, node, visit(first), self._later(visit(second)))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(node, self.visit)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        junction = self._junction(node.test, [node.body], [node.orelse])
        branches = [self._later(self.visit(x)) for x in (node.body, node.orelse)]
        return _call(f"flow.choose({junction}, _0, _1, _2)", node, self.truth(node.test), *branches)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return _call("flow.negate(_0)", node, self.truth(node.operand))
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        if isinstance(node.op, ast.Pow) and not isinstance(node.right, ast.Constant):
            return _call(f"flow.power({_INVOKE}, _0, _1)", node, node.left, node.right)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if isinstance(node.op, ast.Pow) and not isinstance(node.value, ast.Constant):
            # To read the target a second time could have an effect, unless it is a variable.
            base = (
                ast.Name(node.target.id, ast.Load()) if isinstance(node.target, ast.Name) else None
            )
            known = ast.copy_location(base or ast.Constant(None), node)
            node.value = _call("flow.exponent(_0, _1)", node, known, node.value)
        return node

    def visit_Match(self, node: ast.Match) -> Any:
        self.generic_visit(node)
        node.subject = _call("flow.subject(_0)", node, node.subject)
        return node

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        return self._chain(node, node.left, node.ops, node.comparators)

    def _chain(
        self, place: ast.expr, left: ast.expr, ops: list[ast.cmpop], rest: list[ast.expr]
    ) -> Any:
        if len(ops) > 1:
            a, b = (_call(name, place) for name in ("__left__", "__middle__"))
            first = self._chain(place, a, ops[:1], [b])
            second = self._chain(place, b, ops[1:], rest[1:])
            template = (
                "(lambda __left__, __middle__: flow.short_circuit(None, True, _0, lambda: _1))"
            )
            return _call(f"{template}(_2, _3)", place, first, second, left, rest[0])
        if isinstance(ops[0], (ast.Is, ast.IsNot)):
            template = "flow.same(_0, _1)" if isinstance(ops[0], ast.Is) else "flow.differ(_0, _1)"
            return _call(template, place, left, rest[0])
        if self._is_in_loop_test:
            left, *rest = (_call("flow.bound(_0)", x, x) for x in (left, *rest))
        return ast.copy_location(ast.Compare(left, ops, rest), place)

    def visit_Call(self, node: ast.Call, operation: str = "call") -> Any:
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args:
            return _call(f"super(__class__, {self._first})", node)
        self.generic_visit(node)
        call = _call(f"flow.{operation}({_INVOKE}, flow.callee(_0))", node, node.func)
        call.args += node.args
        call.keywords = node.keywords
        return call

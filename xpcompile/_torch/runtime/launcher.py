"""A quicker way to call the kernels that Inductor generates for the CPU.

Inductor's Python wrapper checks every input's layout and allocates every temporary on each call,
which takes longer than the kernels of a small graph. The guards have checked the layouts already,
and temporaries can be used again. So the wrapper is rewritten as a factory: it allocates once, and
returns a function with little left in it but kernel calls.
"""

import ast
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from xpcompile._core.aliases import Function
from xpcompile._torch.ir.expressions import Scope
from xpcompile._torch.runtime.program import Program

Allocate: TypeAlias = Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]

#: A graph keeps its temporaries between calls only if they take no more bytes than this.
_MAX_SCRATCH = 256 * 1024
_MAX_SIZES = 8
_ALLOCATE, _REINTERPRET = "empty_strided_cpu", "reinterpret_tensor"


def _names(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def _items(node: ast.expr | None) -> list[ast.expr]:
    if not isinstance(node, ast.Tuple):
        raise ValueError("Inductor's wrapper takes and returns a tuple.")
    return node.elts


def _callee(node: ast.AST) -> str | None:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else None


class NotStraight(Exception):
    """The wrapper has control flow of its own, so it has to stay as it is."""


class Wrapper:
    """The ``call`` function of a module that Inductor has generated."""

    def __init__(self, source: str, scope: dict[str, Any], sizes: Sequence[int], flagged: bool):
        """`sizes` are the positions of the inputs that are integers."""
        call = next(
            node
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.FunctionDef) and node.name == "call"
        )
        *body, last = [node for node in call.body if ast.unparse(node) != "args.clear()"]
        self.params = []
        if body and isinstance(body[0], ast.Assign) and ast.unparse(body[0].value) == "args":
            self.params = [ast.unparse(name) for name in _items(body[0].targets[0])]
            del body[0]
        simple = (ast.Assign, ast.Expr, ast.Delete)
        if not isinstance(last, ast.Return) or not all(isinstance(n, simple) for n in body):
            raise NotStraight
        self.body = [node for node in body if not self._checks_input(node)]
        self.results = _items(last.value)
        self.sizes = list(sizes)
        self.flagged = flagged
        self.scope = scope
        self.allocate: Allocate = scope[_ALLOCATE]
        self.locals = {*self.params}.union(
            *(_names(node.targets[0]) for node in body if isinstance(node, ast.Assign))
        )

    def _checks_input(self, node: ast.stmt) -> bool:
        return (
            isinstance(node, ast.Expr)
            and isinstance(node.value, ast.Call)
            and (_callee(node.value) or "").startswith("assert_size_stride")
            and _names(node.value.args[0]) <= set(self.params)
        )

    def _sharing_memory(self, expressions: Sequence[ast.expr]) -> set[str]:
        """The variables that the values of `expressions` may be views of."""
        found = set().union(*map(_names, expressions))
        for node in reversed(self.body):
            if isinstance(node, ast.Assign) and _names(node.targets[0]) & found:
                found |= _names(node.value)
        return found

    def returns_input(self) -> bool:
        tensors = [name for i, name in enumerate(self.params) if i not in self.sizes]
        return not self._sharing_memory(self.results[self.flagged :]).isdisjoint(tensors)

    def factory(self, *, keep_temporaries: bool, keep_results: bool = False) -> Function:
        """``factory(allocate, *sizes)`` gives a function of the inputs.

        If the graph is flagged, that function's first result is a Python bool.
        """
        sizes = [self.params[i] for i in self.sizes]
        results = self.results[self.flagged :]
        fresh = set() if keep_results else self._sharing_memory(results)
        fixed = set(sizes) if keep_temporaries else set()
        setup, body = [], []
        for node in self.body:
            if isinstance(node, ast.Delete):
                body += [f"del {name}" for name in _names(node) - fixed]
            elif keep_temporaries and self._is_fixed(node, fixed, fresh):
                setup.append(ast.unparse(node))
                fixed |= _names(node)
            else:
                body.append(ast.unparse(node))
        returned = [ast.unparse(result) for result in results]
        if self.flagged:
            flag = ast.unparse(self.results[0])
            if _names(self.results[0]) & self.locals <= fixed:
                setup.append(f"flag = memoryview({flag}.numpy().reshape(1))")
                returned.insert(0, "flag[0]")
            else:
                returned.insert(0, f"{flag}.item()")
        lines = [
            f"def factory(allocate, {', '.join(sizes)}):",
            *(f"    {line.replace(_ALLOCATE, 'allocate')}" for line in setup),
            f"    def launch({', '.join(self.params)}):",
            *(f"        {line}" for line in body),
            f"        return ({''.join(result + ', ' for result in returned)})",
            "    return launch",
        ]
        return Scope(self.scope).define(lines)

    def _is_fixed(self, node: ast.stmt, fixed: set[str], fresh: set[str]) -> bool:
        """Whether a statement can run once for all the calls with the same sizes."""
        if not isinstance(node, ast.Assign) or not _names(node.value) & self.locals <= fixed:
            return False
        if _callee(node.value) == _ALLOCATE:
            return not _names(node.targets[0]) & fresh
        return _callee(node.value) in (None, _REINTERPRET)


class _TooLarge(Exception):
    pass


def _small_buffers(allocate: Allocate) -> Allocate:
    left = _MAX_SCRATCH

    def limited(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        nonlocal left
        left -= math.prod(shape) * dtype.itemsize
        if left < 0:
            raise _TooLarge
        with torch.inference_mode(False):
            return allocate(shape, strides, dtype)

    return limited


def launcher(wrapper: Wrapper) -> Program:
    """The graph as a function of its inputs. Threads that call it at once get separate buffers."""
    positions = wrapper.sizes
    factory = wrapper.factory(keep_temporaries=True)
    without_scratch: Program = wrapper.factory(keep_temporaries=False)(None, *positions)

    def make(*sizes: object) -> Program:
        try:
            launch: Program = factory(_small_buffers(wrapper.allocate), *sizes)
        except _TooLarge:
            return without_scratch
        return launch

    idle: list[Program] = [] if positions else [make()]
    idle_by_size: dict[tuple[object, ...], Program] = {}

    def launch_static(*inputs: object) -> Sequence[torch.Tensor]:
        try:
            launch = idle.pop()
        except IndexError:
            launch = make()
        results = launch(*inputs)
        idle.append(launch)
        return results

    def launch_dynamic(*inputs: object) -> Sequence[torch.Tensor]:
        sizes = (*map(inputs.__getitem__, positions),)
        launch = idle_by_size.pop(sizes, None) or make(*sizes)
        results = launch(*inputs)
        if len(idle_by_size) >= _MAX_SIZES:
            idle_by_size.clear()
        idle_by_size[sizes] = launch
        return results

    return launch_dynamic if positions else launch_static


def loop(wrapper: Wrapper, count: int) -> Program:
    """A loop over a body whose first `count` inputs are the carry.

    Two sets of buffers take turns, so that a step allocates nothing.
    """
    factory = wrapper.factory(keep_temporaries=True, keep_results=not wrapper.returns_input())
    carry = "".join(f"{name}, " for name in wrapper.params[:count])
    inputs = ", ".join(wrapper.params)
    sizes = ", ".join(wrapper.params[i] for i in wrapper.sizes)
    source = f"""
def while_loop(go, {inputs}):
    if go:
        this, other = factory(allocate, {sizes}), factory(allocate, {sizes})
        while go:
            go, {carry} = this({inputs})
            this, other = other, this
    return {carry}
"""
    return Scope({"factory": factory, "allocate": wrapper.allocate}).define([source])

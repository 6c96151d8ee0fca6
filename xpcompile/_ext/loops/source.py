"""Finds the syntax tree of a function, and makes sure that it is the code that runs."""

import __future__

import ast
import dis
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import TypeAlias

from xpcompile._core.util.opcodes import instructions
from xpcompile._core.util.ownership import with_nested
from xpcompile._core.util.warning_filters import warning_filter
from xpcompile._ext.loops import syntax

Definition: TypeAlias = ast.FunctionDef | ast.Lambda


def definition_of(fn: FunctionType) -> Definition | None:
    """Return the syntax tree of `fn`, or ``None`` if its source is missing or has been edited."""
    code = fn.__code__
    text = "".join(linecache.getlines(code.co_filename, fn.__globals__))
    try:
        tree, compiled = _parsed(text, code.co_filename)
    except (SyntaxError, ValueError):
        return None
    # Of lambdas that hold one another, the innermost comes last.
    found = [x for x in ast.walk(tree) if isinstance(x, Definition) and _is_at(x, code)]
    if not found:
        return None
    skipped = {line for node in ast.walk(found[-1]) for line in _lines_of_assert(node)}
    wanted = fingerprint(code, skipped)
    is_current = any(fingerprint(x, skipped) == wanted for x in namesakes(code, compiled))
    return found[-1] if is_current else None


def compile_quietly(tree: ast.Module, filename: str) -> CodeType:
    """Compile without warnings, which Python has issued when it first compiled this source."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | __future__.annotations.compiler_flag
    with warning_filter(lambda text: True):
        code: CodeType = compile(tree, filename, "exec", flags, dont_inherit=True)
    return code


def namesakes(code: CodeType, within: CodeType) -> Iterator[CodeType]:
    """Return the functions in `within` that have the name and the first line of `code`."""
    key = code.co_name, code.co_firstlineno
    return (x for x in with_nested(within) if (x.co_name, x.co_firstlineno) == key)


def fingerprint(code: CodeType, skipped: set[int]) -> set[object]:
    """Return what a function does at each place in its source, except on the `skipped` lines."""
    count = code.co_argcount + code.co_kwonlyargcount
    marks: set[object] = {code.co_varnames[:count]}
    for inner in with_nested(code):
        for x in instructions(inner):
            if x.positions and x.positions.lineno not in skipped and (mark := _mark(x)):
                marks.add((x.positions, mark))
    return marks


def _mark(instruction: dis.Instruction) -> str:
    name, value = instruction.opname, instruction.argval
    if name.startswith(("LOAD_", "STORE_")) and not isinstance(value, (CodeType, tuple)):
        if type(value) is frozenset:  # Its order may differ between a .pyc file and a new compile.
            value = sorted(map(repr, value))
        return "" if value is None else repr(value)
    if name.endswith("_OP"):
        return f"{name} {instruction.argrepr or value}"
    return name if name.startswith(("UNARY_", "BINARY_")) else ""


@functools.lru_cache(8)
def _parsed(text: str, filename: str) -> tuple[ast.Module, CodeType]:
    with warning_filter(lambda text: True):
        tree = ast.parse(text)
    return tree, compile_quietly(tree, filename)


def _is_at(node: Definition, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if ("<lambda>", node.lineno) != (code.co_name, code.co_firstlineno):
        return False
    start, end = syntax.span(node.body, node.body)  # Several may share a line.
    places = [
        x.positions for x in instructions(code) if x.opname.startswith("LOAD") and x.positions
    ]
    return all(x.col_offset is not None and start <= (x.lineno, x.col_offset) < end for x in places)


def _lines_of_assert(node: ast.AST) -> range:
    """Return the lines of an ``assert``, whose bytecode may differ since pytest rewrites it."""
    if isinstance(node, ast.Assert):
        return range(node.lineno, (node.end_lineno or 0) + 1)
    return range(0)

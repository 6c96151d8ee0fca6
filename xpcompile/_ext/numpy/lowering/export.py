"""Turns what Inductor has generated into Python that runs on NumPy's arrays, without torch.

Inductor's kernels only take addresses. What is left of torch in the code around them is allocation,
views and a few of ATen's operators, for which `runtime.operators` has substitutes.
"""

import ast
import builtins
import functools
import pickle
from collections.abc import Iterator
from importlib import resources
from typing import Any

import numpy as np

from xpcompile._core.backend import rows
from xpcompile._core.cache.stored_tensors import TensorGraph
from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block
from xpcompile._core.ir.printer import Printer
from xpcompile._core.runtime import host
from xpcompile._core.runtime.kernels import Piece
from xpcompile._core.runtime.wrapper import names_in
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.compat import ALLOCATE, CHECK_ALIGNMENT, CHECK_LAYOUT, REINTERPRET
from xpcompile._ext.numpy.runtime import operators
from xpcompile._ext.numpy.runtime.stored import ArrayFunction, ArrayPiece

#: The functions of nodes that work on arrays as they are, or have a substitute.
_ON_ARRAYS: dict[object, Function] = {
    **{fn: fn for fn in (primitives.while_loop, primitives.cond, primitives.scan, host.perform)},
    rows.write_rows: operators.write_rows,
    rows.loop_on_copies: operators.loop_on_copies,
}
_METHODS = ("clear", "item", "shape")


class NeedsTorch(Exception):
    """Raised with the name of something in the generated code that has no substitute."""


def exported(graph: TensorGraph) -> dict[str, Any]:
    """Return the fields of `ArrayKernels` for a portable graph. Raises `NeedsTorch`."""
    lowered = graph.lowered
    return {
        "helper": _helper(),
        "body": _source(graph.pieces),
        "views": lowered.views and _source(lowered.views),
        "constants": tuple(x.numpy() for x in lowered.constants),
    }


@functools.cache
def _helper() -> bytes:
    """Build the extension module that allocates arrays, and return its file."""
    source = resources.files("xpcompile._ext.numpy.runtime").joinpath("helper.cpp").read_text()
    return compat.build_extension(f"// NumPy {np.__version__}\n{source}", np.get_include())


def _source(block: Block) -> ArrayFunction:
    """Return a block of pieces and control flow as Python."""
    printer = Printer(types=False)
    known = set(printer.scope.values)
    text = printer.write(block).text()
    names: dict[str, object] = {}
    for name, value in printer.scope.values.items():
        if isinstance(value, Piece):
            names[name] = _piece(value)
        elif name not in known:
            if value not in _ON_ARRAYS:
                raise NeedsTorch(name)
            names[name] = _ON_ARRAYS[value]
    _require_known(ast.parse(text), set(names))
    return ArrayFunction("" if block.is_one_call() and len(names) == 1 else text, names)


def _piece(piece: Piece) -> ArrayPiece:
    module = piece.module
    if module.light is None or piece.backward is not None or not piece.suits_launcher:
        raise NeedsTorch("Inductor's own wrapper")
    call: Any = ast.parse(module.light[0]).body[0]
    call.body = list(_conforming(call.body))
    constants = {name: x.numpy() for name, x in pickle.loads(module.constants).items()}
    used = _require_known(call, {*module.libraries, *constants, ALLOCATE, REINTERPRET})
    may_warn = any(x.startswith(operators.PREFIXES) for x in used)
    parts = piece.sizes, piece.flagged, piece.carried
    return ArrayPiece(ast.unparse(call), module.libraries, constants, *parts, may_warn)


def _conforming(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield a wrapper's statements, with each check of an operator's result as a conversion.

    A substitute may lay its result out otherwise than ATen does, and the kernels count on that.
    """
    #: The results of operators that have not been converted yet, by each of their names.
    pending: dict[str, ast.stmt] = {}
    for statement in statements:
        value: Any = getattr(statement, "value", None)
        callee = ast.unparse(value.func) if isinstance(value, ast.Call) else ""
        if not isinstance(statement, (ast.Assign, ast.Expr, ast.Delete, ast.Return)):
            raise NeedsTorch("control flow in Inductor's wrapper")
        if callee.startswith((CHECK_LAYOUT, CHECK_ALIGNMENT)):
            name = ast.unparse(value.args[0])
            if callee == CHECK_LAYOUT and (maker := pending.get(name)):
                pending = {key: x for key, x in pending.items() if x is not maker}
                layout = ", ".join(map(ast.unparse, value.args[:3]))
                yield ast.parse(f"{name} = conform({layout})").body[0]
            continue
        if isinstance(statement, ast.Assign) and callee.endswith(".size") and not value.args:
            statement.value = ast.Attribute(value.func.value, "shape", ast.Load())
        if callee.endswith(".copy_"):
            value.args.insert(0, value.func.value)
            value.func = ast.parse("aten.copy_.default", mode="eval").body
        target = ast.unparse(statement.targets[0]) if isinstance(statement, ast.Assign) else ""
        if isinstance(value, ast.Name) and value.id in pending:
            pending[target] = pending[value.id]
        elif operators.makes_new_array(callee):
            pass  # It takes operands in any layout.
        elif value is not None and not pending.keys().isdisjoint(names_in(value)):
            raise NeedsTorch("the layout of an operator's result")
        if target and callee.startswith(operators.PREFIXES):
            pending[target] = statement
        yield statement


def _require_known(tree: ast.AST, given: set[str]) -> set[str]:
    """Return the dotted names that some code reads. Raises `NeedsTorch` if one is missing."""
    nodes = list(ast.walk(tree))
    own = {x.id for x in nodes if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load)}
    own |= {x.arg for x in nodes if isinstance(x, ast.arg)}
    own |= {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    inner = {id(x.value) for x in nodes if isinstance(x, ast.Attribute)}
    used = {
        ast.unparse(x)
        for x in nodes
        if isinstance(x, (ast.Name, ast.Attribute)) and id(x) not in inner
    }
    calls: Any = (x for x in nodes if isinstance(x, ast.Call))
    used |= {x.args[0].value for x in calls if ast.unparse(x.func) == operators.EAGER}
    for name in used:
        root, _, rest = name.partition(".")
        is_local = root in own | given | vars(builtins).keys() and rest in ("", *_METHODS)
        if not (is_local or operators.has(name)):
            raise NeedsTorch(name.removeprefix("torch.ops."))
    return used

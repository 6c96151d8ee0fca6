"""Refuses a trace in which Dynamo's symbolic numbers may not behave as Python's do.

SymPy takes ``t % 1`` for 0 and ``2.5 // 0.1`` for 25, and Dynamo may have branched on that.
xpcompile's own tracer does Python's arithmetic instead.
"""

from collections.abc import Iterable
from types import CodeType

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols

from xpcompile._core.backend.reader import FLOAT_OPERATIONS, name_of
from xpcompile._core.util import bytecode, compat
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.ownership import is_installed
from xpcompile._ext.dynamic.arithmetic import MAX_INTEGER

_SYMBOLIC = (torch.SymFloat, torch.SymInt, torch.SymBool)
#: Besides `FLOAT_OPERATIONS`, these give Python's result for a symbolic float.
_EXACT = ("eq", "ne", "lt", "le", "gt", "ge", "int", "trunc", "floor", "ceil")


def require_exact(graphs: Iterable[fx.Graph], codes: Iterable[CodeType]) -> None:
    """Raise a `Failure` unless all arithmetic on symbolic numbers gives what Python's would."""
    has_symbols = False
    nodes = [node for graph in graphs for node in graph.nodes]
    _require_small_integers(nodes)
    for node in nodes:
        result = compat.example_of(node)
        has_symbols |= isinstance(result, _SYMBOLIC)
        if node.op not in ("call_function", "call_method") or not isinstance(result, _SYMBOLIC):
            continue
        name = name_of(node).removeprefix("sym_")
        kinds = {type(compat.example_of(x) if isinstance(x, fx.Node) else x) for x in node.args}
        if name in ("max", "min"):  # Python returns one of the two, in its own type.
            is_exact = kinds <= {float, torch.SymFloat} or torch.SymFloat is not type(result)
        elif name == "round":  # torch takes `round(n, -1)` for `n`.
            is_exact = len(node.args) == 1
        else:
            is_exact = name in (*FLOAT_OPERATIONS, *_EXACT) or kinds.isdisjoint(
                (float, torch.SymFloat)
            )
        if not is_exact or (_may_raise(name, node) and not _reaches_tensor(node)):
            raise Failure(f"it takes {name} of a number that changes")
    if has_symbols and any(bytecode.formats(x) for x in codes if not is_installed(x)):
        raise Failure("it may turn a number that changes into text")  # Dynamo keeps it a number.


def _require_small_integers(nodes: list[fx.Node]) -> None:
    """Raise a `Failure` for a symbolic integer that may wrap around in a kernel.

    Python's integers never do. The comparison with the limit adds a guard for later calls.
    """
    values = {node: compat.example_of(node) for node in nodes}
    sizes = free_symbols([x for x in values.values() if isinstance(x, torch.Tensor)])
    for node, x in values.items():
        if isinstance(x, torch.SymInt) and not has_free_unbacked_symbols(x):
            may_be_large = name_of(node) in ("mul", "pow", "lshift") or free_symbols(x) - sizes
            if may_be_large and not -MAX_INTEGER < x < MAX_INTEGER:
                raise Failure("it computes with a very large integer that changes")


def _may_raise(name: str, node: fx.Node) -> bool:
    is_division = name in ("truediv", "floordiv", "mod") and isinstance(node.args[1], fx.Node)
    return is_division or name in ("pow", "sqrt")


def _reaches_tensor(node: fx.Node) -> bool:
    """Return whether a number is used by an operation on tensors, or is a result.

    Dynamo drops any other arithmetic, and with it the error that Python would raise.
    """
    return any(
        not isinstance(compat.example_of(user), _SYMBOLIC) or _reaches_tensor(user)
        for user in node.users
    )

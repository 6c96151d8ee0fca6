"""What a function holds without being given it: globals, enclosing variables and defaults.

A rehearsal runs a *twin* of a function that holds arrays: the same code, with tensors in their
place. Nothing is patched, so other threads see none of this.
"""

import functools
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from xpcompile._core.function.arguments import ATOMS, counts_as_array, items_of
from xpcompile._core.state.facts import is_instance
from xpcompile._core.util import bytecode
from xpcompile._core.util.origin import Overlay
from xpcompile._core.util.ownership import is_own_file, is_trusted
from xpcompile._ext.numpy.tables import is_table

CALLABLES = FunctionType, MethodType, functools.partial


def reaches_arrays(root: object) -> bool:
    todo, seen = [root], {}
    while todo:
        value = todo.pop()
        if type(value) in ATOMS or id(value) in seen:
            continue
        if counts_as_array(value) or is_table(value):
            return True
        seen[id(value)] = value
        todo += _held_by(value)
    return False


def _held_by(value: Any) -> Iterator[object]:
    if type(value) is MethodType:
        yield from (value.__func__, value.__self__)
    elif type(value) is functools.partial:
        yield from (value.func, value.args, value.keywords)
    elif type(value) is FunctionType and _is_users(value):
        yield from (value.__defaults__, value.__kwdefaults__, _globals_of(value))
        yield from (cell.cell_contents for cell in value.__closure__ or () if not _is_empty(cell))
    else:
        yield from items_of(value) or (vars(value).values() if is_instance(value) else ())


def _is_users(fn: FunctionType) -> bool:
    return not is_trusted(fn) and not is_own_file(fn.__code__.co_filename)


def _is_empty(cell: CellType) -> bool:
    return cell == CellType()  # With an empty one, no contents are compared.


def _globals_of(fn: FunctionType) -> dict[str, object]:
    names = bytecode.names(fn.__code__).globals
    return {name: fn.__globals__[name] for name in names if name in fn.__globals__}


def twin_of(fn: Any, convert: Callable[[object], Any], keep: Callable[[object], None]) -> object:
    """One of the `CALLABLES`, with `convert` applied to what it holds.

    A function may hold itself, so its twin goes to `keep` before that is done.
    """
    if type(fn) is MethodType:
        return MethodType(convert(fn.__func__), convert(fn.__self__))
    if type(fn) is functools.partial:
        partial = functools.partial(convert(fn.func), *convert(fn.args), **convert(fn.keywords))
        vars(partial).update(vars(fn))
        return partial
    old, scope = fn.__closure__ or (), Overlay(fn.__globals__)
    cells = tuple(cell if _is_empty(cell) else CellType() for cell in old)
    clone = FunctionType(fn.__code__, scope, None, None, cells)
    functools.update_wrapper(clone, fn)
    clone.__dict__ = vars(fn)
    keep(clone)
    clone.__defaults__, clone.__kwdefaults__ = convert(fn.__defaults__), convert(fn.__kwdefaults__)
    scope.update({name: convert(value) for name, value in _globals_of(fn).items()})
    for cell, original in zip(cells, old, strict=True):
        if cell is not original:
            cell.cell_contents = convert(original.cell_contents)
    return clone

"""Guards that a name which was absent during the trace is still absent.

Both the tracer and the Dynamo extension use these guards.
"""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import CodeType, ModuleType

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard
from xpcompile._core.util import bytecode
from xpcompile._core.util.ownership import is_installed


def is_asked_by(code: CodeType) -> bool:
    """Return whether `code` can go on after a lookup that fails, as with ``hasattr``."""
    names = bytecode.names(code)
    return names.catches or not {"getattr", "hasattr"}.isdisjoint(names.globals)


def of_attributes(
    owners: Iterable[ModuleType | type], named: Collection[str], asked: Collection[str] = ()
) -> Iterator[Guard]:
    """Yield guards that modules and classes gain no attribute that the code may look up.

    One that is not installed must keep its size, and gain none of the `named` attributes. An
    installed one must only gain none of those that the user's code has `asked` for.
    """
    for owner in owners:
        scope = vars(owner)
        if not is_installed(owner):
            size = ex.equal(ex.call(len, scope), len(scope))
            yield Guard(owner.__name__, (size, *_lacks(scope, set(named))))
        elif asked:
            yield Guard(owner.__name__, _lacks(scope, set(asked)))


def of_object(source: ex.Expression, value: object, named: Collection[str]) -> Iterator[Guard]:
    """Yield a guard that a function or another object gains none of the `named` attributes.

    The guard fetches it by `source`, since a function may be made anew for each call.
    """
    if absent := frozenset(named).difference(vars(value)):
        label = getattr(value, "__name__", type(value).__name__)
        yield Guard(label, (ex.call(absent.isdisjoint, ex.attribute(source, "__dict__")),))


def of_globals(scopes: Mapping[CodeType, dict[str, object]]) -> Iterator[Guard]:
    """Yield guards that no new global hides a built-in, and that imports find the same modules.

    `scopes` maps the code of the user's functions to their globals.
    """
    wanted: dict[int, tuple[dict[str, object], set[str]]] = {}
    modules: dict[str, None] = {}
    for code, scope in scopes.items():
        wanted.setdefault(id(scope), (scope, set()))[1].update(bytecode.names(code).globals)
        modules |= dict.fromkeys(imported_by(code, scope))
    for scope, names in wanted.values():
        yield Guard(f"the globals of {scope.get('__name__')}", _lacks(scope, names))
    for name in modules:
        found = ex.same(ex.call(sys.modules.get, name), sys.modules.get(name))
        yield Guard(f"the module {name}", (found,))


def imported_by(code: CodeType, scope: Mapping[str, object]) -> Iterator[str]:
    """Yield the names of the modules that the import statements in `code` may refer to."""
    for name in bytecode.names(code).imports:
        relative = f"{scope.get('__package__') or ''}.{name}".strip(".")
        yield from dict.fromkeys(filter(None, (name, name.partition(".")[0], relative)))


def _lacks(scope: Mapping[str, object], names: set[str]) -> tuple[ex.Expression, ...]:
    absent = frozenset(name for name in names if name.isidentifier() and name not in scope)
    return (ex.call(scope.keys().isdisjoint, absent),) if absent else ()

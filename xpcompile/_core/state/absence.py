"""Guards that a name which is not there now has not turned up. Both routes use them."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard
from xpcompile._core.util import bytecode
from xpcompile._core.util.ownership import is_installed


def is_asked_by(code: CodeType) -> bool:
    """Whether `code` has a way to go on after a lookup that fails."""
    names = bytecode.names(code)
    return names.catches or not {"getattr", "hasattr"}.isdisjoint(names.globals)


def of_attributes(
    owners: Iterable[ModuleType | type], spelled: Collection[str], asked: Collection[str] = ()
) -> Iterator[Guard]:
    """The user's classes and modules gain none of the `spelled` names, and do not grow.

    Installed ones gain none of those that the user's code has `asked` for.
    """
    for owner in owners:
        scope = vars(owner)
        if not is_installed(owner):
            size = ex.equal(ex.call(len, scope), len(scope))
            yield Guard(owner.__name__, (size, *_lacks(scope, set(spelled))))
        elif asked:
            yield Guard(owner.__name__, _lacks(scope, set(asked)))


def of_function(
    source: ex.Expression, fn: FunctionType, spelled: Collection[str]
) -> Iterator[Guard]:
    """A function gains none of the `spelled` attributes. It may be made anew for each call."""
    if absent := frozenset(spelled).difference(vars(fn)):
        yield Guard(fn.__name__, (ex.call(absent.isdisjoint, ex.attribute(source, "__dict__")),))


def of_globals(scopes: Mapping[CodeType, dict[str, object]]) -> Iterator[Guard]:
    """For the user's functions: no global hides a built-in, and imports find the same modules."""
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
    """The modules that the import statements in `code` may mean."""
    for name in bytecode.names(code).imports:
        relative = f"{scope.get('__package__') or ''}.{name}".strip(".")
        yield from dict.fromkeys(filter(None, (name, name.partition(".")[0], relative)))


def _lacks(scope: Mapping[str, object], names: set[str]) -> tuple[ex.Expression, ...]:
    absent = frozenset(name for name in names if name.isidentifier() and name not in scope)
    return (ex.call(scope.keys().isdisjoint, absent),) if absent else ()

"""Makes dynamic numbers of the floats in the user's globals.

Only a clone sees the proxy for such a global, since nothing is written to the module. Any other
code would get the float, and so would put a constant into the graph. Some of it runs where no hook
sees it, as in a host call. So a global is dynamic only if nothing but clones can read it.
"""

import functools
import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.numbers import SPECIALIZED
from xpcompile._core.state import effects
from xpcompile._core.state.facts import Fact
from xpcompile._core.state.values import same_type
from xpcompile._core.state.walk import PythonState
from xpcompile._core.util import bytecode
from xpcompile._core.util.errors import Failure, Suspects
from xpcompile._core.util.origin import Global, Location, true_globals
from xpcompile._core.util.ownership import is_installed, is_own_file, is_trusted

#: With these, code can read or assign a global that it does not name.
_ANY_GLOBAL = frozenset("__globals__ eval exec f_globals globals".split())


class DynamicGlobals:
    """The proxies for the globals that are dynamic in one trace."""

    def __init__(self) -> None:
        self.proxies: dict[Global, Any] = {}
        #: The functions that read one of those, or name a function that does.
        self._readers: set[FunctionType] = set()

    def attach(self, state: PythonState) -> Iterator[tuple[Any, Expression]]:
        """Guard only the type of each global, and yield its proxy with the guards' variable.

        Raises a `Failure` that blames the globals which other code than a clone may use.
        """
        if not self.proxies:
            return
        reach = _Reach(state)
        _refuse(variable for variable in self.proxies if reach.is_exposed(variable))
        self._readers, state.on_enter = reach.readers_of(self.proxies), self._require_proxies
        for variable, proxy in self.proxies.items():
            # One that no code names so far may yet be read by a function that the walk has missed.
            for fact in state.facts_of_global(variable):
                if fact.value is not proxy._xpc.value:
                    raise Failure(f"another thread has assigned {variable.name}")
                fact.conditions = (same_type(fact),)
                yield proxy, fact.variable

    def within(self, scope: dict[str, Any]) -> dict[str, object]:
        """Return the proxies that a clone finds in the place of some of these globals."""
        return {x.name: y for x, y in self.proxies.items() if x.scope is true_globals(scope)}

    def is_reader(self, value: object) -> bool:
        """Return whether `value` is a callable that needs a clone, wherever it is passed."""
        return bool(self._readers) and _function_in(value) in self._readers

    def _require_proxies(self, code: CodeType, seen: dict[str, object]) -> None:
        """Raise a `Failure` if a function is starting that would read a float for a proxy."""
        names, place = bytecode.names(code), Location(code.co_filename, code.co_firstlineno)
        for name, proxy in self.within(seen).items():
            if name in names.globals and (seen.get(name) is not proxy or name in names.assigned):
                _refuse([Global.of(true_globals(seen), name)], place)


class _Reach:
    """Which of the functions that a call can reach lead to which others, and to which globals."""

    def __init__(self, state: PythonState) -> None:
        self._state, self._attributes = state, list(state.attributes_reached())
        facts = [fact for fact in state.facts if type(fact.value) is FunctionType]
        self._functions = {fact.value for fact in facts}
        holders = {fact.name: fact for fact in state.facts}
        held = [fact.value for fact in facts if not _is_cloned(fact, holders)]
        held += map(_function_in, _special_methods(state.facts))
        called = _only_called(state)
        held += [
            _function_in(vars(owner).get(name))
            for owner, name in self._attributes
            if isinstance(owner, type) or name not in called
        ]
        #: The functions that may run as they are. So may all that they call.
        self._uncloned = _closure(filter(None, held), self._named_by)

    def _named_by(self, fn: FunctionType) -> list[FunctionType]:
        values = gc.get_referents(*(fn.__closure__ or ()))  # A cell may be empty.
        values.append(vars(fn).get("__wrapped__"))
        if not is_installed(fn):
            names = bytecode.names(fn.__code__)
            values += map(fn.__globals__.get, names.globals)
            values += [vars(x).get(y) for x, y in self._attributes if y in names.attributes]
        return list(filter(None, map(_function_in, values)))

    def is_exposed(self, variable: Global) -> bool:
        """Return whether code may assign a global, or read it in another way than a clone does."""
        users = map(bytecode.names, self._state.user_codes())
        return (
            variable.name in self._state.assigned
            or any(not _ANY_GLOBAL.isdisjoint((*x.globals, *x.attributes)) for x in users)
            or any(vars(x) is variable.scope and y == variable.name for x, y in self._attributes)
            or any(_reads(fn, variable) for fn in self._uncloned)
        )

    def readers_of(self, variables: Iterable[Global]) -> set[FunctionType]:
        """Return the functions that read one of these globals, or lead to one that does."""
        callers = defaultdict(list)
        for fn in self._functions:
            for callee in self._named_by(fn):
                callers[callee].append(fn)
        readers = (fn for x in variables for fn in self._functions if _reads(fn, x))
        return _closure(readers, callers.__getitem__)


def _refuse(variables: Iterable[Global], *stack: Location) -> None:
    """Raise a `Failure` that makes these globals static, if there are any."""
    if positions := frozenset((variable, None) for variable in variables):
        raise Failure(SPECIALIZED, "", stack, suspects=Suspects(positions))


def _function_in(value: object) -> FunctionType | None:
    """Return the function behind partials and bound methods, as `Clones` finds it."""
    while type(value) is functools.partial or type(value) is MethodType:
        value = value.func if type(value) is functools.partial else value.__func__  # type: ignore[union-attr]
    return value if type(value) is FunctionType else None


def _reads(fn: FunctionType, variable: Global) -> bool:
    is_at_home = true_globals(fn.__globals__) is variable.scope
    return is_at_home and variable.name in bytecode.names(fn.__code__).globals


def _is_cloned(fact: Fact, facts: Mapping[str, Fact]) -> bool:
    """Return whether a clone that gets a function from this place gets a clone of that."""
    if (holder := facts.get(fact.name.rpartition("_")[0])) is None:
        return True  # It is the function itself, an argument or a global.
    if type(holder.value) is not FunctionType:
        return _function_in(holder.value) is _function_in(fact.value) and _is_cloned(holder, facts)
    code = holder.value.__code__
    if is_own_file(code.co_filename):  # A decorated function is inlined.
        return True
    return not is_trusted(holder.value) and bool(bytecode.callees_through(code, fact.label))


def _special_methods(facts: Iterable[Fact]) -> Iterator[object]:
    """Yield the methods, such as ``__call__``, that Python may call although no code names them."""
    classes = {x.value for x in facts if issubclass(type(x.value), type)}
    for kind in classes | {type(x.value) for x in facts}:
        for base in (x for x in kind.__mro__ if not is_installed(x)):
            names = (
                x for x in vars(base) if x[:2] == "__" and (x != "__init__" or kind in classes)
            )
            yield from map(vars(base).get, names)


def _only_called(state: PythonState) -> set[str]:
    """Return the attributes that the user's code names only as in ``module.name(x)``."""
    called, others = set[str](), set[str]()
    for code, scope in () if state.user_computes_names else state.user_codes().items():
        calls = Counter(
            path[-1]
            for path, is_called in bytecode.uses_of_globals(code)
            if is_called and path[1:] and type(effects.resolved(path[:-1], scope)) is ModuleType
        )
        called.update(calls)
        others.update(bytecode.attribute_counts(code) - calls)
    return called - others


def _closure(
    start: Iterable[FunctionType], edges: Callable[[FunctionType], list[FunctionType]]
) -> set[FunctionType]:
    todo, found = list(start), set[FunctionType]()
    for fn in todo:
        if fn not in found:
            found.add(fn)
            todo += edges(fn)
    return found

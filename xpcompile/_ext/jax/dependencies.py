"""The Python state that a trace has read besides its arguments. ``jax.jit`` never looks again."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType

from xpcompile._core.function.arguments import ATOMS
from xpcompile._core.util import bytecode
from xpcompile._core.util.origin import name_of
from xpcompile._ext.jax.values import Arguments
from xpcompile._ext.loops.effects import Global, Snapshot, read_cell
from xpcompile._ext.loops.either import UNSET


class Dependencies:
    """What a function, and the functions and classes among its arguments, can reach."""

    def __init__(self, fn: object, given: Arguments | None) -> None:
        roots = {"self" if isinstance(fn, MethodType) else name_of(fn): fn}
        roots["an argument"] = tuple(_outside(given)) if given else ()
        self.snapshot = Snapshot(roots)
        #: Each is a getter, its argument, and the values that it must still return.
        self._reads: list[tuple[Callable[..., tuple[object, ...]], object, tuple[object, ...]]] = []
        self._variables = self.snapshot.take_globals()

    def note_library(self, code: CodeType, scope: Mapping[str, object]) -> None:
        """Take in the globals that a function of a library names, which a patch may rebind."""
        self._variables += [(Global(scope, x), scope[x]) for x in code.co_names if x in scope]

    def note_setting(self, getter: Callable[..., object], argument: object) -> None:
        self._reads.append((lambda x: (getter(x),), argument, (getter(argument),)))

    def close(self) -> None:
        """After the trace: have `hold` fetch the variables of each module in one step."""
        by_scope: dict[int, dict[str, tuple[Global, object]]] = defaultdict(dict)
        for variable, value in self._variables:
            by_scope[id(variable.scope)][variable.name] = variable, value
        self._lookups = []
        for found in by_scope.values():
            scope = next(iter(found.values()))[0].scope
            names = [name for name, (_, value) in found.items() if value is not UNSET]
            absent = found.keys() - names
            values = tuple(found[name][1] for name in names)
            # One name would not give a tuple.
            getter = operator.itemgetter(*names, *names[:1]) if names else lambda _: ()
            self._lookups.append((getter, scope, values, absent))

    def hold(self) -> bool:
        try:
            for getter, scope, values, absent in self._lookups:
                if not _are_same(getter(scope), values) or (absent and absent & scope.keys()):
                    return False
        except KeyError:
            return False
        for read, argument, values in self._reads:
            if not _are_same(read(argument), values):
                return False
        return self.snapshot.changed() is None

    def forget_changes(self, codes: Collection[CodeType]) -> None:
        """Stop guarding what a run's callbacks have changed, unless one of `codes` reads it."""

        def is_unread(name: str, is_rebound: bool) -> bool:
            reads = bytecode.loads if is_rebound else bytecode.looks_into
            return not any(reads(code, name) for code in codes)

        self.snapshot.forget_changes(lambda name, x: is_unread(name, type(x) is CellType))
        kept = [
            (x, old) for x, old in self._variables if x.get() is old or not is_unread(x.name, True)
        ]
        if len(kept) < len(self._variables):
            self._variables = kept
            self.close()


def _are_same(now: Iterable[object], before: Iterable[object]) -> bool:
    return all(map(operator.is_, now, before)) or all(
        a is b or (type(a) in ATOMS and type(a) is type(b) and repr(a) == repr(b))
        for a, b in zip(now, before, strict=False)
    )


def _outside(given: Arguments) -> Iterator[object]:
    """What the arguments lead to that their key does not cover, without keeping any of them."""
    for value in given.objects:
        fn = value.__func__ if type(value) is MethodType else value
        if type(fn) is not FunctionType:
            yield value if isinstance(value, type) else type(value)
            continue
        cells = fn.__closure__ or ()
        yield FunctionType(fn.__code__, fn.__globals__, closure=tuple(CellType() for _ in cells))
        yield from (x for x in map(read_cell, cells) if type(x) in (list, dict, set))

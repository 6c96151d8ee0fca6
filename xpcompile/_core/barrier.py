"""A write barrier, for runs of a function that the user has not asked for.

A trace may run a function a second time, or a branch that the call does not take. To undo what such
a run has changed would lose what other threads have written in the meantime. So the run ends just
before it would change an object that is older than itself.
"""

import dis
import inspect
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from types import (
    CodeType,
    FrameType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NoReturn

import numpy as np

from xpcompile._core import advice, interrupts, kinds
from xpcompile._core.errors import Obstacle
from xpcompile._core.hooks import refresh_locals
from xpcompile._core.origin import stack_of
from xpcompile._core.ownership import is_installed, is_own_file, is_rewritten, is_trusted
from xpcompile._core.stores import METHOD, Kind, Store, stores

CONTAINERS = (list, dict, set, deque, bytearray, np.ndarray)
#: The methods of those, and of context variables, that change them.
_MUTATORS = frozenset(
    "__delitem__ __setitem__ add append appendleft byteswap clear difference_update discard extend "
    "extendleft fill insert intersection_update move_to_end partition pop popitem popleft put "
    "remove reset resize reverse rotate set setdefault setfield setflags sort "
    "symmetric_difference_update update".split()
)
#: The functions in C that change an argument, which a profile hook is not shown.
_WRITERS = frozenset(
    "delattr delitem heapify heappop heappush heappushpop heapreplace iadd iconcat insort "
    "insort_left insort_right setattr setitem".split()
)
_STORE_OPCODES = [dis.opmap[f"{a}_{b}"] for a in ("STORE", "DELETE") for b in ("ATTR", "SUBSCR")]


class WriteBarrier:
    """Has `refuse` end the run before a change.

    Parameters
    ----------
    protected
        By id, the objects that must not change, each with what the user calls it.
    assigned
        The names of the enclosing variables that must not be assigned.
    is_array
        Tells the arrays whose changes are traced, and so are left to the tracer.
    """

    def __init__(
        self,
        protected: Mapping[int, tuple[object, str]],
        assigned: Container[str],
        is_array: Callable[[object], bool],
        refuse: Callable[[Obstacle], NoReturn],
    ) -> None:
        self._protected, self._assigned = protected, assigned
        self._is_array, self._refuse = is_array, refuse
        self._has_defaults = any(isinstance(x, defaultdict) for x, _ in protected.values())
        #: By the id of each code that has run: the code, and whether to watch it. ``None`` is for a
        #: library's, which is watched if it gets a protected object.
        self._watches: dict[int, tuple[CodeType, bool | None]] = {}
        #: While this is true, what runs is no part of the function.
        self.is_lifted: Callable[[], bool] = lambda: False

    @contextmanager
    def raised(self) -> Iterator[None]:
        """Watch this thread. A debugger or a coverage tool is set aside meanwhile."""
        before = sys.gettrace()
        is_ours = is_own_file(getattr(getattr(before, "__code__", None), "co_filename", ""))

        def on_call(frame: FrameType, event: Any, arg: object) -> Any:
            following = before(frame, event, arg) if before and is_ours else None
            tracer = self._tracer(frame, following) if self._is_watched(frame) else following
            if self._watches[id(frame.f_code)][1] is not False:
                refresh_locals(frame)
            return tracer

        sys._getframe().f_trace_opcodes = True  # Python 3.12 has to be told beforehand.
        try:
            sys.settrace(on_call)
            yield
        finally:
            sys.settrace(before)

    def on_builtin(self, function: Any, frame: FrameType) -> None:
        """Take in a call of a function that is written in C, from a profile hook."""
        name, owner = function.__name__, getattr(function, "__self__", None)
        if name in _MUTATORS and not isinstance(owner, ModuleType):
            self._require_new(owner, frame)
        elif name in _WRITERS and kinds.is_pure(function) and not is_trusted(frame):
            self._stop(f"it calls {name}, maybe a side effect", frame)

    def _is_watched(self, frame: FrameType) -> bool:
        code = frame.f_code
        if id(code) not in self._watches:
            if is_own_file(code.co_filename):
                watches: bool | None = False
            elif not is_trusted(frame):
                watches = any(map(self._may_change, stores(code).values()))
            else:
                watches = None if any(x in code.co_code[::2] for x in _STORE_OPCODES) else False
            self._watches[id(code)] = code, watches
        if (watches := self._watches[id(code)][1]) is False or self.is_lifted():
            return False
        is_exposed = watches or any(id(x) in self._protected for x in frame.f_locals.values())
        return is_exposed and not interrupts.is_signal_handler(frame)

    def _may_change(self, store: Store) -> bool:
        if store.kind is Kind.CELL:
            return store.target is not None and store.target[0] in self._assigned
        return store.kind is not Kind.LOOKUP or self._has_defaults

    def _tracer(self, frame: FrameType, following: Any) -> Any:
        found = stores(frame.f_code)

        def on_step(frame: FrameType, event: str, arg: object) -> Any:
            if following is not None:
                following(frame, event, arg)
            if (
                event == "opcode"
                and (store := found.get(frame.f_lasti))
                and self._may_change(store)
            ):
                self._check(store, frame)
                refresh_locals(frame)
            return on_step

        frame.f_trace, frame.f_trace_opcodes = on_step, True
        return on_step

    def _check(self, store: Store, frame: FrameType) -> None:
        is_users, path = not is_trusted(frame), store.target
        if path is not None and METHOD in path:  # An array's methods give arrays.
            owners = self._objects_at(path[: path.index(METHOD)], frame)
            if owners and all(map(self._is_array, owners)):
                return
        if path is None or METHOD in path:
            if is_users and store.kind in (Kind.ATTRIBUTE, Kind.ITEM):
                self._stop("it changes the result of a call, maybe a side effect", frame)
        elif store.kind in (Kind.GLOBAL, Kind.CELL):
            if is_users:
                self._stop(f"it changes {path[0]}, a side effect", frame)
        else:
            for target in self._objects_at(path, frame):
                if store.kind is Kind.LOOKUP and not isinstance(target, defaultdict):
                    continue
                self._require_new(target, frame)
                is_assigned = store.kind in (Kind.ATTRIBUTE, Kind.ITEM)
                if is_users and is_assigned and not self._is_understood(target, frame):
                    self._stop(f"it changes a {type(target).__name__}, maybe a side effect", frame)

    def _objects_at(self, path: tuple[str | None, ...], frame: FrameType) -> list[Any]:
        """All that a path may lead to. Where a step would run code, that ends at its owner."""
        name, *steps = path
        variables = frame.f_locals
        found = [variables[name] if name in variables else frame.f_globals.get(str(name))]
        for step in steps:
            found = [x for owner in found for x in self._step(owner, step)]
        return found

    def _step(self, owner: Any, attribute: str | None) -> list[object]:
        kind = type(owner)
        if attribute is None and issubclass(kind, (tuple, list, deque, dict)):
            return list(dict.values(owner) if issubclass(kind, dict) else owner)
        if attribute is None or self._is_array(owner):
            return [owner]
        if attribute == "__dict__":
            return [owner, getattr(owner, "__dict__", None)]
        member = inspect.getattr_static(owner, attribute, None)
        if type(member) is MemberDescriptorType:
            return [getattr(owner, attribute, None)]
        return [owner if hasattr(type(member), "__get__") else member]

    def _require_new(self, target: Any, frame: FrameType) -> None:
        if self._is_array(target):
            return
        known = self._protected.get(id(target))
        if known is None and type(target) is np.ndarray:
            arrays = (x for x in self._protected.values() if isinstance(x[0], np.ndarray))
            known = next((x for x in arrays if np.may_share_memory(target, x[0])), None)
        if known is not None and not isinstance(target, (tuple, frozenset)):
            self._stop(f"it changes {known[1].rstrip('.')}, a side effect", frame)

    def _is_understood(self, target: object, frame: FrameType) -> bool:
        """A library may hand out an object that is older than the call, and is not protected."""
        kind = type(target)
        if issubclass(kind, (type, ModuleType)):
            return False
        is_plain = issubclass(kind, (*CONTAINERS, SimpleNamespace)) or self._is_array(target)
        return is_plain or not is_installed(kind) or not is_rewritten(frame.f_code)

    def _stop(self, cause: str, frame: FrameType) -> NoReturn:
        self._refuse(Obstacle(cause, advice.CALLBACK, stack_of(frame)))

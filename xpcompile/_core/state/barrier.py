"""A write barrier, for runs of a function that the user has not asked for.

A retrace runs a function a second time, and may run a branch that the call does not take. To undo
its changes would lose what other threads have written in the meantime. So the run ends just before
it would change an object that is older than itself.
"""

import dis
import inspect
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from xpcompile._core.state import kinds
from xpcompile._core.state.stores import METHOD, StoreKind, StoreSite, stores
from xpcompile._core.util import advice, bytecode, interrupts
from xpcompile._core.util.arrays import has_type
from xpcompile._core.util.cleanup import Cleanup
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.hooks import for_opcodes, refresh_locals
from xpcompile._core.util.origin import stack_of
from xpcompile._core.util.ownership import is_installed, is_own_file, is_rewritten, is_trusted

_CONTAINERS = (list, dict, set, deque, bytearray, np.ndarray)
#: The functions in C that change an argument. A profile hook does not see which object that is.
_WRITERS = frozenset(
    "delattr delitem heapify heappop heappush heappushpop heapreplace iadd iconcat insort "
    "insort_left insort_right setattr setitem".split()
)
#: The prefixes of the parameters by which a caller lets a library change an argument.
_PERMISSIONS = ("copy", "inplace", "out", "overwrite")
#: Called by name, these change an object with no event for any hook.
_SLOTS = frozenset({"__delattr__", "__delitem__", "__setattr__", "__setitem__"})
_STORE_OPCODES = [dis.opmap[f"{a}_{b}"] for a in ("STORE", "DELETE") for b in ("ATTR", "SUBSCR")]


class WriteBarrier:
    """Watches a run, and ends it just before it would change a protected object.

    Parameters
    ----------
    protected
        The objects that must not change, by id, each with the user's name for it.
    assigned
        The names of the enclosing variables that must not be assigned.
    is_array
        Says which objects are traced arrays, whose changes are left to the tracer.
    refuse
        Ends the run with a failure.
    """

    def __init__(
        self,
        protected: Mapping[int, tuple[object, str]],
        assigned: Container[str],
        is_array: Callable[[object], bool],
        refuse: Callable[[Failure], NoReturn],
    ) -> None:
        self._protected, self._assigned = protected, assigned
        self._is_array, self._refuse = is_array, refuse
        self._known, self._has_defaults = 0, False
        #: Maps the id of each code that has run to that code, and whether to watch it. ``None``
        #: marks a library's code, which is watched only if it gets a protected object.
        self._watches: dict[int, tuple[CodeType, bool | None]] = {}
        #: While this returns true, what runs is no part of the function, and is not watched.
        self.is_paused: Callable[[], bool] = lambda: False

    @contextmanager
    def raised(self) -> Iterator[None]:
        """Watch this thread inside the block, setting aside any debugger or coverage tool."""
        before = sys.gettrace()
        is_ours = is_own_file(getattr(getattr(before, "__code__", None), "co_filename", ""))

        def on_call(frame: FrameType, event: Any, arg: object) -> Any:
            chained = before(frame, event, arg) if before and is_ours else None
            local = chained
            if self._is_watched(frame):
                self._on_entry(frame)
                local = self._trace_function(frame, chained)
            if self._watches[id(frame.f_code)][1] is not False:
                refresh_locals(frame)
            return local

        hook, release = for_opcodes(on_call)
        with Cleanup(sys.settrace, before), Cleanup(release):
            sys.settrace(hook)
            yield

    def on_builtin(self, function: Any, frame: FrameType) -> None:
        """Check a call of a function that is written in C, as reported by a profile hook."""
        name = function.__name__
        if kinds.is_mutator(function):
            self._require_new(function.__self__, frame)
        elif _may_write_array(function, frame) and not is_trusted(frame):
            self._require_no_arrays(frame)
        elif name in _WRITERS and kinds.is_pure(function) and not is_trusted(frame):
            self._stop(f"it calls {name}, maybe a side effect", frame)

    def _is_watched(self, frame: FrameType) -> bool:
        code = frame.f_code
        if id(code) not in self._watches:
            if is_own_file(code.co_filename):
                watches: bool | None = False
            elif not is_trusted(frame):
                is_unseen = _passes_out(code) or not _SLOTS.isdisjoint(code.co_names)
                watches = is_unseen or any(map(self._may_change, stores(code).values()))
            else:
                has_stores = any(x in code.co_code[::2] for x in _STORE_OPCODES)
                watches = None if has_stores or _is_writer(code) or _permissions(code) else False
            self._watches[id(code)] = code, watches
        if (watches := self._watches[id(code)][1]) is False or self.is_paused():
            return False
        is_exposed = watches or any(id(x) in self._protected for x in frame.f_locals.values())
        return is_exposed and not interrupts.is_signal_handler(frame)

    def _on_entry(self, frame: FrameType) -> None:
        """Check a starting function for a change that it would make in C, where no hook sees it."""
        code, variables = frame.f_code, frame.f_locals
        arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
        if not is_trusted(frame):
            if _passes_out(code):
                self._require_no_arrays(frame)
            if _SLOTS.isdisjoint(code.co_names):
                return
            if code.co_varnames[:1] != ("self",):
                self._stop("it calls a method such as __setattr__, maybe a side effect", frame)
            changed = arguments[:1]
        elif any(_permits(name, variables.get(name)) for name in _permissions(code)):
            changed = [x for x in variables.values() if hasattr(type(x), "shape")]
            if "overwrite" in " ".join(_permissions(code)) and any(map(self._is_array, changed)):
                self._stop(f"it lets {code.co_name} overwrite an array", frame)
        else:
            changed = arguments[:1] if _is_writer(code) else []
        for target in changed:
            self._require_new(target, frame)

    def _arrays(self) -> list[tuple[Any, str]]:
        """Return the protected NumPy arrays, of which more are found as functions are entered."""
        return [x for x in self._protected.values() if has_type(x[0], np.ndarray)]

    def _require_no_arrays(self, frame: FrameType) -> None:
        for _, label in self._arrays()[:1]:
            self._stop(f"it has NumPy write to an array, which may be {label}", frame)

    def _may_change(self, store: StoreSite) -> bool:
        if store.kind is StoreKind.CELL:
            return store.target is not None and store.target[0] in self._assigned
        if store.kind is StoreKind.LOOKUP and self._known != len(self._protected):
            self._known, objects = len(self._protected), self._protected.values()
            self._has_defaults = any(isinstance(x, defaultdict) for x, _ in objects)
        return store.kind is not StoreKind.LOOKUP or self._has_defaults

    def _trace_function(self, frame: FrameType, chained: Any) -> Any:
        found = stores(frame.f_code)

        def on_event(frame: FrameType, event: str, arg: object) -> Any:
            if chained is not None:
                chained(frame, event, arg)
            if (
                event == "opcode"
                and (store := found.get(frame.f_lasti))
                and self._may_change(store)
            ):
                self._check(store, frame)
                refresh_locals(frame)
            return on_event

        frame.f_trace, frame.f_trace_opcodes = on_event, True
        return on_event

    def _check(self, store: StoreSite, frame: FrameType) -> None:
        """End the run if the store that is about to happen may change a protected object."""
        is_users, path = not is_trusted(frame), store.target
        if path is not None and METHOD in path:  # An array's methods give arrays.
            owners = self._objects_at(path[: path.index(METHOD)], frame)
            if owners and all(map(self._is_array, owners)):
                return
        if path is None or METHOD in path:
            if is_users and store.kind in (StoreKind.ATTRIBUTE, StoreKind.ITEM):
                self._stop("it changes the result of a call, maybe a side effect", frame)
        elif store.kind in (StoreKind.GLOBAL, StoreKind.CELL):
            if is_users:
                self._stop(f"it changes {path[0]}, a side effect", frame)
        else:
            for target in self._objects_at(path, frame):
                if store.kind is StoreKind.LOOKUP and not isinstance(target, defaultdict):
                    continue
                # A library's subclass of ndarray sets attributes of its own on each new view.
                is_new_view = isinstance(target, np.ndarray) and id(target) not in self._protected
                if is_users or store.kind is not StoreKind.ATTRIBUTE or not is_new_view:
                    self._require_new(target, frame)
                is_assigned = store.kind in (StoreKind.ATTRIBUTE, StoreKind.ITEM)
                if is_users and is_assigned and not self._is_understood(target, frame):
                    self._stop(f"it changes {path[0]}, maybe a side effect", frame)

    def _objects_at(self, path: tuple[str | None, ...], frame: FrameType) -> list[Any]:
        """Return all that a path may lead to. Where a lookup would run code, its owner is taken."""
        name, *steps = path
        variables = frame.f_locals
        found = [variables[name] if name in variables else frame.f_globals.get(str(name))]
        for step in steps:
            found = [x for owner in found for x in self._members(owner, step)]
        return found

    def _members(self, owner: Any, attribute: str | None) -> list[object]:
        kind = type(owner)
        if attribute is None and issubclass(kind, (tuple, list, deque, dict)):
            return list(dict.values(owner) if issubclass(kind, dict) else owner)
        if attribute is None or self._is_array(owner):
            return [owner]
        if attribute == "__dict__":
            return [owner, getattr(owner, "__dict__", None)]
        # Some dicts, such as SciPy's results, give their items as attributes.
        item = dict.get(owner, attribute) if issubclass(kind, dict) else None
        member = inspect.getattr_static(owner, attribute, item)
        if type(member) is MemberDescriptorType:
            return [getattr(owner, attribute, None)]
        return [owner if hasattr(type(member), "__get__") else member]

    def _require_new(self, target: Any, frame: FrameType) -> None:
        """End the run if `target` is protected, or may share memory with a protected array."""
        if self._is_array(target):
            return
        known = self._protected.get(id(target))
        if known is None and issubclass(type(target), (np.ndarray, np.void)):
            known = next((x for x in self._arrays() if np.may_share_memory(target, x[0])), None)
        if known is not None and not isinstance(target, (tuple, frozenset)):
            self._stop(f"it changes {known[1].rstrip('.')}, a side effect", frame)

    def _is_understood(self, target: object, frame: FrameType) -> bool:
        """Return whether an object that is not protected can be taken for a new one.

        That is not certain, since a library may hand out an object that is older than the call.
        """
        kind = type(target)
        if issubclass(kind, (type, ModuleType)):
            return False
        is_plain = issubclass(kind, (*_CONTAINERS, SimpleNamespace)) or self._is_array(target)
        return is_plain or not is_installed(kind) or not is_rewritten(frame.f_code)

    def _stop(self, cause: str, frame: FrameType) -> NoReturn:
        self._refuse(Failure(cause, advice.CALLBACK, stack_of(frame)))


def _passes_out(code: CodeType) -> bool:
    """Return whether a call in `code` has the keyword ``out``, or gives a ufunc its output."""
    has_keyword = any(type(names) is tuple and "out" in names for names in code.co_consts)
    calls = bytecode.named_calls(code)
    return has_keyword or any(n > kinds.position_of_out(vars(np).get(name)) for name, n in calls)


def _may_write_array(method: Any, frame: FrameType) -> bool:
    """Return whether `frame` is calling ``ufunc.at``, or a method of NumPy's with an output."""
    if method.__name__ == "at":
        return isinstance(getattr(method, "__self__", None), np.ufunc)
    position = kinds.position_of_out(method)
    if position == sys.maxsize or is_rewritten(frame.f_code):  # That checks the arguments itself.
        return False
    count = bytecode.positional_count(frame.f_code, frame.f_lasti)
    return count is None or count > position


def _is_writer(code: CodeType) -> bool:
    is_method = code.co_varnames[:1] == ("self",)
    return code.co_name in (kinds.MUTATORS if is_method else kinds.NUMPY_WRITERS)


def _permissions(code: CodeType) -> list[str]:
    """Return the parameters, such as ``overwrite_a``, that may let `code` change an argument."""
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    is_conversion = "array" in code.co_name or "astype" in code.co_name
    return [] if is_conversion else [x for x in parameters if x.startswith(_PERMISSIONS)]


def _permits(name: str, value: object) -> bool:
    if name.startswith("copy"):
        return value is False
    return value is True or has_type(value, np.ndarray)

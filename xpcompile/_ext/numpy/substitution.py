"""Catches the calls that no proxy would hear of, such as ``np.asarray(x)`` and ``np.zeros(n)``.

No name is rebound for that. Each function that starts in the trace is given globals with
substitutes, as a clone has them. And NumPy's module gives this thread, and no other, substitutes
for the few functions that make arrays. That serves for ``xp.zeros``, where ``xp`` is a variable.
"""

import functools
import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from xpcompile._core.state.kinds import CACHED, is_getter
from xpcompile._core.util import bytecode
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.cleanup import Cleanup
from xpcompile._core.util.clones import Clones
from xpcompile._core.util.frames import Redirections
from xpcompile._core.util.hooks import unwatched
from xpcompile._core.util.origin import Overlay
from xpcompile._core.util.ownership import (
    has_rewritten_code,
    is_own_file,
    is_rewritten,
    is_trusted,
    package_of,
)
from xpcompile._ext.dynamic import integers
from xpcompile._ext.dynamic.substitution import apparent_type
from xpcompile._ext.numpy import functions
from xpcompile._ext.numpy.symbolic import array_of, is_traced
from xpcompile._ext.numpy.tracer import NumpyTracer

_NO_LIBRARIES = frozenset({"array_api_compat", "torch", "xpcompile", *sys.stdlib_module_names})
_ON_MODULES = frozenset(name for name, x in vars(np).items() if functions.is_pure(x))
#: On a vector, these would read each element. Each has NumPy's function that does the same.
_OVER_ELEMENTS = {id(fn): getattr(np, fn.__name__) for fn in (all, any, max, min, sum)}
_THREAD = threading.local()


class Substitutes:
    """The substitutes of one trace."""

    def __init__(self, tracer: NumpyTracer, clones: Clones) -> None:
        self._tracer, self._clones, self._frames = tracer, clones, Redirections()
        #: Each function that has been called, and its substitute, by the id of the former.
        self._known: dict[int, tuple[object, Function]] = {}
        clones.intercept = self.substitute
        clones.keep(type, apparent_type)
        clones.keep(map, lambda fn, *items, **options: map(self._for_call(fn), *items, **options))

    def _for_call(self, fn: object) -> Any:
        return self._clones.callee(fn, [()], may_intercept=True)

    @unwatched
    def substitute(self, fn: Any, clone: Function) -> Function:
        """Return what to call for `fn`, which would otherwise be `clone`."""
        if id(fn) not in self._known:
            self._known[id(fn)] = fn, self._new_substitute(fn, clone)
        return self._known[id(fn)][1]

    def _new_substitute(self, fn: Any, clone: Function) -> Function:
        tracer = self._tracer
        if functions.is_pure(fn):
            is_for_shapes = tracer.numbers and tracer.numbers.size_origins
            call = self._new_array if is_for_shapes and fn in integers.CONSTRUCTORS else tracer.call
            return _Substitute(call, fn)
        if id(fn) in _OVER_ELEMENTS:
            return _Substitute(
                functools.partial(self._over_elements, _OVER_ELEMENTS[id(fn)]), clone
            )
        if type(fn) is CACHED:
            return _Substitute(self._without_proxies, clone)
        if _is_of_library(fn) and not has_rewritten_code(clone):
            attempt = tracer.host_calls.attempt
            return _Substitute(lambda fn, *args, **kwargs: attempt(fn, clone, args, kwargs), fn)
        return clone

    def _new_array(self, fn: Function, /, *args: object, **kwargs: object) -> object:
        """Give a library a small array of ``int`` in a form that keeps sizes dynamic in it."""
        tracer = self._tracer
        result = tracer.call(fn, *args, **kwargs)
        is_constant = (array := array_of(result)) is not None and not array.memory.is_traced
        if (
            is_constant
            and kwargs.get("dtype") is int
            and tracer.numbers
            and tracer.is_called_by_library()
        ):
            made = integers.made(tracer.numbers, result._xpc.value)
            return result if made is result._xpc.value else made
        return result

    def _over_elements(self, reduce: Function, fn: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Trace a built-in function such as `max` as one reduction, if it gets a vector."""
        is_vector = len(args) == 1 and not kwargs and is_traced(args[0]) and args[0].ndim == 1
        if not (is_vector and self._tracer.is_active and args[0].size):
            return fn(*args, **kwargs)
        if reduce in (np.all, np.any):
            return bool(reduce(args[0]))
        # A sum of integers may wrap around, and with NaN the order of a search matters.
        is_same = args[0].dtype.kind == "f" if reduce is np.sum else not np.isnan(args[0]).any()
        return reduce(args[0]) if is_same else fn(*args)

    def _without_proxies(self, fn: Function, /, *args: object, **kwargs: object) -> object:
        """Call a cached function, which would keep any proxy that it made."""
        if self._tracer.has_ended:
            return fn(*args, **kwargs)
        self._tracer.native += 1
        try:
            return fn(*args, **kwargs)
        finally:
            self._tracer.native -= 1

    # Frames

    def on_call(self, frame: FrameType) -> None:
        """Give a starting function the substitutes, unless it is to work on real arrays."""
        package, caller = package_of(frame.f_globals), frame.f_back
        if is_rewritten(frame.f_code) or (package in sys.stdlib_module_names and is_trusted(frame)):
            return
        if package == "numpy" and caller is not None:
            is_from_trace = isinstance(caller.f_globals, Overlay) or is_rewritten(caller.f_code)
            if not (is_from_trace or frame.f_code is self._tracer.host_calls.starting):
                return
        self._frames.redirect(frame, self._clones.globals_for(frame.f_globals))

    def on_return(self, frame: FrameType) -> None:
        self._frames.restore(frame)

    # Modules

    @unwatched
    def for_attribute(self, fn: Function, frame: FrameType) -> Function:
        """Return what `frame` is to get for a module's function."""
        tracer, package = self._tracer, package_of(frame.f_globals)
        is_wanted = tracer.is_active and not tracer.native
        if not is_wanted or package in ("numpy", "torch"):
            return fn
        # Any other may be compared with the original, unless it is only called.
        is_safe = fn in functions.UNDISPATCHED or bytecode.method_loaded(
            frame.f_code, frame.f_lasti
        )
        return self.substitute(fn, fn) if is_safe else fn

    @contextmanager
    def installed(self, *namespaces: ModuleType) -> Iterator[None]:
        """Have NumPy and some more namespaces give this thread substitutes inside the block."""
        outer, modules = getattr(_THREAD, "substitutes", None), [np, *namespaces]
        with Cleanup(self._uninstall, outer):
            _THREAD.substitutes = self
            _set_classes(self, modules)
            yield

    def _uninstall(self, outer: "Substitutes | None") -> None:
        _set_classes(self, [])
        _THREAD.substitutes = outer
        self._frames.restore_all()


class _Substitute:
    """Calls ``call(fn, ...)``, and has the attributes of `fn`."""

    def __init__(self, call: Function, fn: Function) -> None:
        self._call, self.__wrapped__ = call, fn

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._call(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)


def _is_of_library(fn: Any) -> bool:
    """Return whether `fn` is a function of a library's, which could be a host call."""
    while type(fn) is functools.partial:
        fn = fn.func
    fn = fn.__func__ if type(fn) is MethodType else fn
    if isinstance(fn, type) or not callable(fn) or type(fn) is _Substitute:
        return False
    if type(fn) is FunctionType:
        home = fn.__globals__.get("__name__")
    else:
        home = getattr(fn, "__module__", None) or type(fn).__module__
    package, module = str(home).partition(".")[0], sys.modules.get(str(home))
    # NumPy's own are left to the monitor, which knows of their effects. Its polynomials have none.
    if package == "numpy":
        return str(home).startswith("numpy.polynomial") and not is_getter(fn)
    return package not in _NO_LIBRARIES and module is not None and is_trusted(module)


#: The modules that each running trace needs, and the class that each has otherwise.
_wanted: dict[Substitutes, list[ModuleType]] = {}
_classes: dict[ModuleType, type] = {}
_lock = threading.RLock()


def _set_classes(owner: Substitutes, modules: list[ModuleType]) -> None:
    """Note which modules a trace needs from now on, and give all modules the classes they need."""
    with _lock:
        _wanted[owner] = modules
        if not modules:
            del _wanted[owner]
        needed = {x for each in _wanted.values() for x in each}
        for module in needed:
            module.__class__ = _substituting(_classes.setdefault(module, type(module)))
        for module in _classes.keys() - needed:
            module.__class__ = _classes[module]


@functools.cache
def _substituting(base: Any) -> type:
    """Return a subclass of a module's class that asks the trace of the present thread."""

    def get(module: ModuleType, name: str) -> object:
        value = base.__getattribute__(module, name)
        substitutes = getattr(_THREAD, "substitutes", None) if name in _ON_MODULES else None
        if substitutes is None or is_own_file((frame := sys._getframe(1)).f_code.co_filename):
            return value
        return substitutes.for_attribute(value, frame)

    members: dict[str, object] = {"__getattribute__": get, "__slots__": ()}
    if base is ModuleType:  # cloudpickle knows a module by its exact class.
        members["__reduce__"] = lambda module: (importlib.import_module, (module.__name__,))
    return type(base.__name__, (base,), members)

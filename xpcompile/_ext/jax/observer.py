"""Watches the Python side of a JAX trace, whose effects would happen once and not on each call."""

import itertools
import sys
import traceback
from types import FrameType

import jax

from xpcompile._core.state import effects, kinds
from xpcompile._core.trace.monitor import Kind, Observer
from xpcompile._core.trace.run import Run
from xpcompile._core.util import advice, bytecode
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.ownership import is_trusted, package_of, users_function
from xpcompile._ext.jax.arguments import is_array

_USES_TORCH = "it uses torch beside JAX", effects.PASS_IN
#: What these packages do, or have Python and NumPy do, is no part of the call.
_TRACING = ("jax", "jaxlib", "xpcompile")
_STANDARD = frozenset({"numpy", *sys.stdlib_module_names})

_TO_TEXT = (jax.core.Tracer.__repr__.__code__,)


class JaxObserver(Observer):
    """Tells the monitor which frames are JAX's, and refuses calls that JAX cannot trace safely."""

    suspects_random = False  # That is mostly `jax.random`, which has no state.

    def __init__(self, run: Run) -> None:
        self._run = run
        cached = (x.value.__wrapped__ for x in run.state.facts if type(x.value) is kinds.CACHED)
        #: The code of the user's functions with a cache, which runs only on a miss.
        self._cached = {fn.__code__ for fn in map(users_function, cached) if fn}

    def is_array(self, value: object) -> bool:
        return is_array(value)

    def kind_of(self, frame: FrameType) -> Kind:
        if frame.f_globals.get("__name__") == "jax._src.errors" or frame.f_code in _TO_TEXT:
            return "array"
        return "own" if package_of(frame.f_globals) in _TRACING else "python"

    def on_call(self, frame: FrameType, kind: Kind) -> None:
        if frame.f_code in _TO_TEXT:
            if not is_trusted(frame.f_back or frame):
                self._run.stop(Failure("it turns an array into text", advice.CALLBACK), frame)
        elif frame.f_code in self._cached:  # It would store a tracer. The plain call fills it.
            raise Failure("it fills a cache, a side effect", hint=Hint.CHANGES_STATE)
        elif kind == "array":  # JAX is about to raise.
            self._require_uncaught(frame)
        elif kind == "python" and package_of(frame.f_globals) == "torch":
            if not is_trusted(frame.f_back or frame):
                raise Failure(*_USES_TORCH)
        elif kind == "library" and _gets_generator(frame):
            raise Failure(*effects.RANDOM)

    def _require_uncaught(self, frame: FrameType) -> None:
        """Refuse a function that might catch an error which only tracers raise."""
        stack = (x for x, _ in traceback.walk_stack(frame))
        for caller in itertools.takewhile(lambda x: x is not self._run.entry, stack):
            if not is_trusted(caller) and bytecode.names(caller.f_code).catches:
                cause = "it may catch the error by which JAX refuses to look at the data"
                self._run.stop(Failure(cause, advice.KEEP_ARRAY, hint=Hint.CONTROL_FLOW), frame)

    def on_builtin(self, function: Function, frame: FrameType, kind: Kind) -> None:
        if kinds.module_of(function).partition(".")[0] == "torch" and not is_trusted(frame):
            raise Failure(*_USES_TORCH)

    def excuses(self, frame: FrameType) -> bool:
        packages = (package_of(x.f_globals) for x, _ in traceback.walk_stack(frame))
        return next((x for x in packages if x not in _STANDARD), None) in _TRACING


def _gets_generator(frame: FrameType) -> bool:
    """Return whether a library's function is given a generator, whose draws no hook would see."""
    has_parameter = not {"random_state", "rng"}.isdisjoint(frame.f_code.co_varnames)
    return has_parameter and any(map(kinds.is_generator, frame.f_locals.values()))

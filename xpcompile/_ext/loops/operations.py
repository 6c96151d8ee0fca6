"""The operations that rewritten expressions call, for their tests and their calls."""

import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from xpcompile._core.state.kinds import NUMPY_WRITERS, position_of_out
from xpcompile._core.util import advice
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.arrays import has_type
from xpcompile._core.util.containers import walk
from xpcompile._core.util.hooks import unwatched
from xpcompile._core.util.origin import name_of
from xpcompile._core.util.ownership import has_rewritten_code, users_function
from xpcompile._ext.dynamic.proxies import NumberProxy, is_data_dependent
from xpcompile._ext.loops import branches
from xpcompile._ext.loops.branches import fork
from xpcompile._ext.loops.either import Either
from xpcompile._ext.loops.frames import CallFrame, LoopTracer
from xpcompile._ext.loops.loops import Counting, Unshared
from xpcompile._ext.loops.snapshot import Snapshot
from xpcompile._ext.loops.stage import Bail, Truth
from xpcompile._ext.loops.substitutes import substitute
from xpcompile._ext.loops.translation import Translated
from xpcompile._ext.loops.values import first_either, found_in, is_frozen, replaced

#: Makes a call from the user's own line.
Invoke = Callable[[Function, Args, Kwargs], Any]


class Operations:
    """What one rewritten function has as ``__flow__``.

    `run` takes the `CallFrame` of a call, and returns its result.
    """

    def __init__(
        self, tracing: LoopTracer, run: Function, fn: FunctionType, program: Translated
    ) -> None:
        self._run, self._fn, self._program = run, fn, program
        self._tracing, self._stage = tracing, tracing.stage

    def run(self, collector: Function, snippets: Sequence[Function]) -> object:
        self._stage.note_start(self._fn)
        return self._run(CallFrame(self._fn, self._program, collector, snippets))

    # Tests

    def truth(self, value: object) -> Truth:
        return branches.truth(self._tracing, value)

    negate = staticmethod(branches.negate)

    def choose(self, junction: int, test: Truth, if_true: Function, if_false: Function) -> object:
        """Trace a conditional expression."""
        self._note(junction, test)
        return fork(self._tracing, test, if_true, if_false, is_users=True)

    def short_circuit(
        self, junction: int | None, is_and: bool, first: object, rest: Function
    ) -> object:
        """Trace ``first and rest()``, or ``first or rest()``."""
        test = self.truth(first)
        self._note(junction, test)
        # If a boolean `first` is the result, the operator alone tells its value.
        same = (not is_and) if is_data_dependent(first) and first.__class__ is bool else first
        sides = (rest, lambda: same) if is_and else (lambda: same, rest)
        is_lopsided = is_and and self._tracing.frame.snippet.is_while_test
        return fork(self._tracing, test, *sides, is_lopsided=is_lopsided)

    def _note(self, junction: int | None, test: Truth) -> None:
        self._tracing.note_outcome(
            None if junction is None else self._program.junctions[junction], test
        )

    def same(self, a: Any, b: Any) -> Truth:
        """Trace ``a is b``, or refuse it where proxies or merges have changed identities."""
        if type(a) is Either:
            return a._xpc.split(a, lambda x: self.same(x, b))
        if type(b) is Either:
            return self.same(b, a)
        if a.__class__ is b.__class__ is bool:
            return a == b
        are_arrays = self._stage.type_of(a) and self._stage.type_of(b)
        are_numbers = any(isinstance(x, NumberProxy) for x in (a, b)) and a.__class__ is b.__class__
        are_copies = self._tracing.has_merged and (are_arrays or (is_frozen(a) and is_frozen(b)))
        if a is not b and (are_numbers or are_copies):
            self._tracing.refuse("it asks whether two values are the same object")
        return a is b

    def differ(self, a: object, b: object) -> Truth:
        """Trace ``a is not b``."""
        return branches.negate(self.same(a, b))

    def bound(self, value: object) -> object:
        """Return an operand of a loop's test, in a form whose comparison adds no guard."""
        return self._stage.symbolic.loosened(value) if self._tracing.loosens else value

    def subject(self, value: object) -> object:
        """Return the subject of a ``match``, unless the data decides its identity or type."""
        if found_in(
            value, lambda x: type(x) is Either or (is_data_dependent(x) and x.__class__ is bool)
        ):
            self._tracing.refuse("it matches a value whose kind the data decides", "Use if.")
        return value

    def power(self, invoke: Invoke, base: object, exponent: Any) -> object:
        return invoke(operator.pow, (base, self.exponent(base, exponent)), {})

    def exponent(self, base: object, exponent: Any) -> object:
        """Return `exponent`, and expect it not to be negative if an integer array would refuse.

        A `base` of ``None`` is unknown, and may be such an array.
        """
        is_counter = is_data_dependent(exponent) and exponent.__class__ is int
        array = self._stage.type_of(base)
        may_refuse = base is None or (array is not None and "int" in array.dtype)
        if is_counter and may_refuse and is_data_dependent(is_allowed := exponent >= 0):
            self._stage.expect(is_allowed)
        return exponent

    # Calls

    @unwatched
    def callee(self, fn: object) -> object:
        """Return a function that is about to be called, unless it warns or has an effect.

        This runs before the arguments, which may format values that are not known.
        """
        tracing = self._tracing
        if fn is warnings.warn:
            raise Bail
        is_effect = fn is print or (fn is next and tracing.is_speculative)
        if is_effect or (type(fn) is not Either and not users_function(fn) and _is_setter(fn)):
            tracing.refuse(f"it calls {name_of(fn)}, a side effect", advice.CALLBACK)
        return fn

    def call(self, invoke: Invoke, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call the rewritten form of `fn`, or else its substitute or clone for each option."""
        tracing, stage = self._tracing, self._stage
        if type(method := vars(type(fn)).get("__call__")) is FunctionType:
            fn = MethodType(method, fn) if has_rewritten_code(stage.clones.clone(method)) else fn
        callee: Any = stage.clones.callee(fn, [()], may_intercept=True)
        if has_rewritten_code(callee):
            return invoke(callee, args, kwargs)
        self._require_no_output(fn, args, kwargs)
        if tracing.has_merged and (either := first_either((fn, args, kwargs))) is not None:

            def with_option(option: object) -> object:
                call = replaced((fn, args, kwargs), lambda x: x is either, lambda _: option)
                before = Snapshot(stage.run.state, {"": call})
                result = self.call(invoke, self.callee(call[0]), *call[1], **call[2])
                if before.changed():  # It may be a copy.
                    tracing.refuse(
                        f"{name_of(fn)} changes a container whose items the data decides"
                    )
                return result

            return either._xpc.split(either, with_option)
        if (result := substitute(tracing, fn, *args, **kwargs)) is not NotImplemented:
            return result
        if tracing.reaches_either(fn, *args, *kwargs.values()):
            tracing.refuse(f"{name_of(fn)} may see a variable whose kind the data decides")
        return invoke(stage.adapted(fn, callee), args, kwargs)

    @unwatched
    def _require_no_output(self, fn: object, args: Args, kwargs: Kwargs) -> None:
        """Refuse an older array as NumPy's output. That writes in C, past the write barrier."""
        outputs = [*walk(kwargs.get("out")), *args[position_of_out(fn) :]]
        if getattr(fn, "__name__", None) in NUMPY_WRITERS:
            outputs += args[:1]
        for output in (x for x in outputs if has_type(x, np.ndarray)):
            for older, name in self._tracing.snapshots[0].reached.values():
                if has_type(older, np.ndarray) and np.may_share_memory(older, output):
                    self._tracing.refuse(f"it changes {name}, a side effect", advice.CALLBACK)

    def iterate(self, invoke: Invoke, fn: Any, /, *args: Any, **kwargs: Any) -> object:
        """Make the call that gives the iterable of a ``for``. A range becomes a `Counting`."""
        symbolic = self._stage.symbolic
        if (fn is range and 0 < len(args) <= 3) or (fn is itertools.count and len(args) <= 2):
            numbers: list[Any] = list(map(symbolic.read, args))
            if not kwargs and all(isinstance(x, (int, np.integer)) for x in numbers):
                numbers = [symbolic.apply(int, x) for x in numbers]
                if fn is itertools.count:
                    numbers[1:1] = [None] if numbers else [0, None]
                start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
                if step := operator.index(step):
                    return Counting(start, stop, step)
        items = self.call(invoke, fn, *args, **kwargs)
        is_wrapper = fn is enumerate or fn is zip or fn is reversed
        is_unshared = is_wrapper and not any(isinstance(x, Iterator) for x in args)
        return Unshared(items) if is_unshared else items


#: The prefixes of the functions by which libraries change their settings.
_SETTERS = ("set_", "seterr", "setswitch", "seed", "manual_seed", "use_")


def _is_setter(fn: object) -> bool:
    """Return whether `fn` assigns an item or an attribute, or by its name changes a setting."""
    is_method = not isinstance(getattr(fn, "__self__", None), ModuleType | None)
    if any(fn is x for x in (operator.setitem, operator.delitem, setattr, delattr)):
        return True
    return name_of(fn).startswith("Config.update" if is_method else _SETTERS)  # That is JAX's.

"""What the expressions of rewritten code call."""

import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from xpcompile._core.state.kinds import NUMPY_WRITERS
from xpcompile._core.util import advice
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.containers import walk
from xpcompile._core.util.origin import name_of
from xpcompile._core.util.ownership import is_rewritten, users_function
from xpcompile._ext.dynamic.proxies import NumberProxy, is_data_dependent
from xpcompile._ext.loops import branches
from xpcompile._ext.loops.branches import fork
from xpcompile._ext.loops.either import UNSET, Either, options_of, read_cell
from xpcompile._ext.loops.frames import CallFrame, LoopTracer
from xpcompile._ext.loops.loops import Counting, Unshared
from xpcompile._ext.loops.snapshot import Snapshot
from xpcompile._ext.loops.stage import Bail, Truth
from xpcompile._ext.loops.substitutes import substitute
from xpcompile._ext.loops.translation import Translated
from xpcompile._ext.loops.values import first_either, found_in, replaced

#: Makes a call from the user's own line.
Invoke = Callable[[Function, Args, Kwargs], Any]


class Operations:
    """For the code of one function. `run` takes the `CallFrame` of a call, and gives its result."""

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
        self._note(junction, test)
        return fork(self._tracing, test, if_true, if_false, is_users=True)

    def short_circuit(
        self, junction: int | None, is_and: bool, first: object, rest: Function
    ) -> object:
        test = self.truth(first)
        self._note(junction, test)
        # Where a boolean is the result, it is known which.
        same = (not is_and) if is_data_dependent(first) and first.__class__ is bool else first
        ways = (rest, lambda: same) if is_and else (lambda: same, rest)
        is_lopsided = is_and and self._tracing.frame.snippet.is_while_test
        return fork(self._tracing, test, *ways, is_lopsided=is_lopsided)

    def _note(self, junction: int | None, test: Truth) -> None:
        self._tracing.note_outcome(
            None if junction is None else self._program.junctions[junction], test
        )

    def same(self, a: Any, b: Any) -> Truth:
        if type(a) is Either:
            return a._xp.split(a, lambda x: self.same(x, b))
        if type(b) is Either:
            return self.same(b, a)
        if a.__class__ is b.__class__ is bool:
            return a == b
        are_arrays = self._stage.type_of(a) and self._stage.type_of(b)
        are_numbers = any(isinstance(x, NumberProxy) for x in (a, b)) and a.__class__ is b.__class__
        if a is not b and (are_numbers or (are_arrays and self._tracing.has_merged)):
            self._tracing.refuse("it asks whether two values are the same object")
        return a is b

    def differ(self, a: object, b: object) -> Truth:
        return branches.negate(self.same(a, b))

    def bound(self, value: object) -> object:
        """For an operand of a comparison in a test that may end a loop."""
        return self._stage.symbolic.loosened(value) if self._tracing.loosens else value

    def subject(self, value: object) -> object:
        """For that of a ``match``, which compares by identity and by type."""
        if found_in(
            value, lambda x: type(x) is Either or (is_data_dependent(x) and x.__class__ is bool)
        ):
            self._tracing.refuse("it matches a value whose kind the data decides", "Use if.")
        return value

    def power(self, invoke: Invoke, base: object, exponent: Any) -> object:
        return invoke(operator.pow, (base, self.exponent(base, exponent)), {})

    def exponent(self, base: object, exponent: Any) -> object:
        """Integer arrays refuse a negative exponent. A `base` of ``None`` may be one of those."""
        is_counter = is_data_dependent(exponent) and exponent.__class__ is int
        array = self._stage.type_of(base)
        may_refuse = base is None or (array is not None and "int" in array.dtype)
        if is_counter and may_refuse and is_data_dependent(is_allowed := exponent >= 0):
            self._stage.expect(is_allowed)
        return exponent

    # Calls

    def callee(self, fn: object) -> object:
        """Comes before the arguments, which may be text that is made of what is not known."""
        tracing = self._tracing
        if fn is warnings.warn:
            raise Bail
        is_effect = fn is print or (fn is next and tracing.is_speculative)
        if is_effect or (type(fn) is not Either and not users_function(fn) and is_setter(fn)):
            tracing.refuse(f"it calls {name_of(fn)}, a side effect", advice.CALLBACK)
        return fn

    def call(self, invoke: Invoke, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        tracing, stage = self._tracing, self._stage
        if type(method := vars(type(fn)).get("__call__")) is FunctionType:
            fn = MethodType(method, fn) if _is_rewritten(stage.clones.clone(method)) else fn
        callee: Any = stage.clones.callee(fn, [()], may_intercept=True)
        if _is_rewritten(callee):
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

            return either._xp.split(either, with_option)
        if (result := substitute(tracing, fn, *args, **kwargs)) is not NotImplemented:
            return result
        if tracing.has_merged and any(map(_closes_over_either, (fn, *args, *kwargs.values()))):
            tracing.refuse(f"{name_of(fn)} may see a variable whose kind the data decides")
        return invoke(stage.adapted(fn, callee), args, kwargs)

    def _require_no_output(self, fn: object, args: Args, kwargs: Kwargs) -> None:
        """NumPy writes to its output arguments in C, where no write barrier sees that."""
        outputs = list(walk(kwargs.get("out")))
        if isinstance(fn, np.ufunc):
            outputs += args[fn.nin :]
        elif getattr(fn, "__name__", None) in NUMPY_WRITERS:
            outputs += args[:1]
        for output in (x for x in outputs if isinstance(x, np.ndarray)):
            for older, name in self._tracing.snapshots[0].reached.values():
                if isinstance(older, np.ndarray) and np.may_share_memory(older, output):
                    self._tracing.refuse(f"it changes {name}, a side effect", advice.CALLBACK)

    def iterate(self, invoke: Invoke, fn: Any, /, *args: Any, **kwargs: Any) -> object:
        """`call`, for the iterable of a ``for``."""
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


def _is_rewritten(fn: object) -> bool:
    fn = fn.__func__ if type(fn) is MethodType else fn
    return type(fn) is FunctionType and is_rewritten(fn.__code__)


def _closes_over_either(fn: object) -> bool:
    """One that only may have no value does no harm: any use of that fails."""
    cells = fn.__closure__ or () if type(fn) is FunctionType else ()
    return any(sum(x is not UNSET for x in options_of(read_cell(cell))) > 1 for cell in cells)


#: How the names of the functions start by which libraries change their settings.
_SETTERS = ("set_", "seterr", "setswitch", "seed", "manual_seed", "use_")


def is_setter(fn: object) -> bool:
    is_method = not isinstance(getattr(fn, "__self__", None), ModuleType | None)
    if any(fn is x for x in (operator.setitem, operator.delitem, setattr, delattr)):
        return True
    return name_of(fn).startswith("Config.update" if is_method else _SETTERS)  # That is JAX's.

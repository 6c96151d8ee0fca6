"""The symbolic tracer, which writes what a call does with its proxies into the prologue."""

import operator
import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

import numpy as np

from xpcompile._core.function.numbers import DYNAMIC_TYPES, is_number, is_vector
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.numbers import DATA, NumberPrologue, Position, Specialization
from xpcompile._core.ir.template import hole
from xpcompile._core.state.objects import Tree
from xpcompile._core.state.walk import PythonState
from xpcompile._core.util import interrupts
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.origin import Global, stack_of
from xpcompile._core.util.ownership import is_own_file
from xpcompile._ext.dynamic import arithmetic, integers
from xpcompile._ext.dynamic.integers import ArrayProxy, packed
from xpcompile._ext.dynamic.proxies import (
    BINARY,
    NumberProxy,
    SymbolicNumber,
    is_data_dependent,
    is_plain_number,
    symbol_of,
    value_of,
)
from xpcompile._ext.dynamic.variables import DynamicGlobals

_SIGNS = {getattr(operator, f"__{name}__"): sign for name, sign in BINARY.items()}
#: The type of their result depends on the values: ``2 ** -1``, ``(-1.0) ** 0.5``, ``max(1, 0.5)``.
_OF_ANY_TYPE = (operator.pow, pow, max, min)
_BOOLEANS = (bool, np.bool_)
#: These ask only for the type of a scalar.
_ABOUT_TYPES = (np.ndim, np.shape, np.size, np.iscomplexobj, np.isrealobj, np.result_type)


class SymbolicTracer:
    """Traces the dynamic numbers of one call. A subclass handles those that meet an array."""

    #: In a call whose NumPy arrays are traced, this takes over all calls of NumPy's functions.
    call_numpy: Function | None = None

    def __init__(self) -> None:
        self.prologue = NumberPrologue()
        #: The frame that makes the call.
        self.entry: FrameType | None = None
        #: The dynamic numbers among the arguments and the globals.
        self.arguments: list[SymbolicNumber] = []
        self.globals = DynamicGlobals()
        #: Why the trace has failed. It is not raised, since the function might catch it.
        self.failure: Failure | None = None
        self.has_ended = False
        #: The numbers that are about to be hashed in a way that tells nothing of their values.
        self.unhashed: list[SymbolicNumber] = []
        #: Whether comparing a data-dependent number gives a proxy, for the graph to branch on.
        #: Otherwise the outcome is guarded.
        self.defers = False

    @property
    def active(self) -> bool:
        """Whether it is tracing. If not, proxies compute like their values."""
        return not self.has_ended and self.failure is None

    def end(self) -> None:
        """Let go of the call's arrays. A proxy that outlives the trace acts as a constant."""
        vars(self).clear()
        self.has_ended = True

    def proxy(self, number: SymbolicNumber) -> Any:
        return NumberProxy(number)

    def with_proxies(
        self,
        tree: Tree,
        call: tuple[Args, Kwargs],
        positions: Iterable[Position],
        others: Mapping[int, object] = {},
    ) -> tuple[Args, Kwargs]:
        """Return the call with proxies for the numbers at `positions`.

        `tree` is that of the `unpacked` arguments. `others` replaces more of its leaves, by index.
        """
        args, kwargs = call
        places = [place for place, axis in positions if axis is None]
        numbers = sorted(i for i in places if isinstance(i, int))
        variables = (x for x in places if isinstance(x, Global))
        for i, x in enumerate(sorted(variables, key=lambda x: (x.name, x.scope_id))):
            self.globals.proxies[x] = self._argument(x.get(), x, f"g{i}")
        values = tree.with_leaves(
            {**others, **{i: self._argument(tree.leaves[i], i, f"p{i}") for i in numbers}}
        )
        pairs = zip((*args, *kwargs.values()), values, strict=True)
        values = [packed(x, y) if is_vector(x) and x is not y else y for x, y in pairs]
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))

    def _argument(self, value: object, place: int | Global, name: str) -> Any:
        self.prologue.samples[name] = value
        self.arguments.append(SymbolicNumber(self, value, name, frozenset([(place, None)])))
        return self.proxy(self.arguments[-1])

    def find_parameters(self, state: PythonState) -> None:
        """Give the prologue its parameters, now that the guards have variables for the proxies.

        Raises a `Failure` if a global cannot be dynamic.
        """
        facts = (fact for fact in state.facts if self.owns(fact.value))
        self.prologue.parameters |= {fact.value._xpc.name: fact.variable for fact in facts}
        self.prologue.parameters |= {
            x._xpc.name: source for x, source in self.globals.attach(state)
        }

    def define(
        self, expression: Expression, value: object, origins: frozenset[Position], *made: object
    ) -> Any:
        """Add `expression` to the prologue, and return a proxy for the number that it computes."""
        number = SymbolicNumber(self, value, "", origins)
        try:
            number.name, number.made = self.prologue.define(expression, value), made
        except Failure as failure:
            self.failure = failure
        return self.proxy(number)

    def from_data(self, value: object, holder: object) -> Any:
        """Return a proxy for a data-dependent number, which the graph has in `holder`."""
        number = SymbolicNumber(self, value, "", frozenset([DATA]))
        number.holder = holder
        return self.proxy(number)

    def loosened(self, value: Any) -> Any:
        """Return a dynamic integer as a data-dependent one, so that comparing it adds no guard."""
        is_integer = self.active and self.owns(value) and value.__class__ is int
        if not is_integer or is_data_dependent(value):
            return value
        holder = self.in_graph("pos", arithmetic.COUNT, (value,))
        return value if holder is None else self.from_data(value_of(value), holder)

    def require(self, form: str, *operands: object) -> None:
        """Add a guard, such as ``"{} > 1"``, on some numbers, proxies or expressions."""
        try:
            self.prologue.add(ex.operation(form, *map(expression_of, operands)))
        except Failure as failure:
            self.failure = failure

    def emit(self, item: object, place: Function) -> Expression | None:
        """Return the part of a template for a proxy. `place` gives the position of a holder."""
        if isinstance(item, ArrayProxy):
            return ex.method(np.array(item), "copy")
        number = symbol_of(item)
        if number is None or not self.owns(item):
            return None if number is None else ex.Constant(number.value)
        if number.holder is None:
            return ex.Variable(number.name)
        return ex.call(type(number.value), ex.method(hole(place(number.holder)), "item"))

    def apply(self, fn: Function, *operands: Any) -> Any:
        """Trace ``fn(*operands)``, for a function that depends on nothing but its operands."""
        if not self.active or not any(map(self.owns, operands)):
            return fn(*map(value_of, operands))
        if not all(map(is_plain_number, operands)):
            return fn(*self.specialized(operands))
        try:
            result = fn(*map(value_of, operands))
        except Exception as error:
            interrupts.reraise(error)
            if not (self.defers and any(map(is_data_dependent, operands))):
                self.specialized(operands)  # The function may catch the error, and go on.
                raise
            # In a branch that is not taken, a data-dependent number may have any value.
            result = fn(
                *(x.__class__(1) if is_data_dependent(x) else value_of(x) for x in operands)
            )
        same = _unchanged_operand(fn, operands, result)
        return self.note(fn, operands, result) if same is None else same

    def note(self, fn: Function, operands: Args, result: Any) -> Any:
        """Trace an operation that has run, and return what the function gets for its `result`."""
        if any(map(is_data_dependent, operands)):
            return self._note_data_dependent(fn, operands, result)
        parts = list(map(expression_of, operands))
        made = (
            ex.operation(f"{{}} {_SIGNS[fn]} {{}}", *parts) if fn in _SIGNS else ex.call(fn, *parts)
        )
        origins = frozenset().union(*(x.origins for x in map(symbol_of, operands) if x))
        is_conversion = fn is np.int64 or (isinstance(result, np.bool_) and fn in _SIGNS)
        self.prologue.uses_numpy |= isinstance(result, np.generic) and not is_conversion
        if type(result) in _BOOLEANS:
            self.require("{}" if result else "not ({})", made)
            return result
        if type(result) is tuple and DYNAMIC_TYPES.issuperset(map(type, result)):
            return tuple(self.define(ex.item(made, i), x, origins) for i, x in enumerate(result))
        if type(result) not in (*DYNAMIC_TYPES, complex, np.complex128):
            self.specialized(operands)
            return result
        proxy = self.define(made, result, origins, fn, *operands)
        if fn in _OF_ANY_TYPE:
            self.require("type({}) is {}", proxy, type(result))
        return proxy

    def _note_data_dependent(self, fn: Function, operands: Args, result: Any) -> Any:
        if not arithmetic.is_exact(fn, list(map(value_of, operands)), result):
            self.specialized(operands)
            return result
        if (known := _known_from_bound(fn, operands)) is not None:
            return known
        is_integer_sum = fn in (operator.add, operator.sub) and type(result) is int
        is_count = is_integer_sum and any(type(x) is int and abs(x) == 1 for x in operands)
        kind = arithmetic.COUNT if is_count else type(result).__name__
        if (holder := self.in_graph(fn.__name__, kind, operands)) is None:
            return result
        proxy = self.from_data(result, holder)
        proxy._xpc.made = fn, *operands
        is_decided = type(result) in _BOOLEANS and (fn is bool or not self.defers)
        return self.specialize(proxy._xpc) if is_decided else proxy

    def owns(self, value: object) -> bool:
        """Return whether `value` is a proxy of this trace. A library may have kept an older one."""
        return isinstance(value, NumberProxy) and value._xpc.symbolic is self

    def specialize(self, number: SymbolicNumber) -> Any:
        """Return the value of a number, and make the graph valid for that value alone."""
        if self.active and number.holder is not None:
            self.decide(number)
        elif self.active:
            variable, value = ex.Variable(number.name), number.value
            is_zero = isinstance(value, (float, np.floating)) and not value
            if value != value or is_zero or isinstance(value, complex):  # `==` misjudges these.
                condition = ex.equal(
                    ex.call(repr, ex.call(complex, variable)), repr(complex(value))
                )
            else:
                condition = ex.equal(variable, value)
            frames = stack_of(sys._getframe(), self.entry)
            stack = tuple(place for place in frames if not is_own_file(place.filename))
            made = self.prologue.specializations
            if len(made) < 2 or made[-1].condition != condition:
                made.append(Specialization(number.name, condition, number.origins, stack))
        return number.value

    def hash(self, number: SymbolicNumber) -> int:
        """Return the hash of a number, which specializes it unless it is next in `unhashed`."""
        if self.active and self.unhashed[:1] == [number]:
            return hash(self.unhashed.pop(0).value)
        return hash(self.specialize(number))

    def specialized(self, value: object) -> Any:
        """Return `value` with each proxy in it specialized, and replaced by its value."""

        def real(proxy: object) -> object:
            number = symbol_of(proxy)
            return np.asarray(proxy) if number is None else number.symbolic.specialize(number)

        return integers.map_proxies(real, value)

    def specialize_all(self) -> None:
        """Specialize every argument, for code that may learn anything about any of the numbers."""
        for number in self.arguments:
            self.specialize(number)

    # Arrays

    def in_graph(self, name: str, kind: str, operands: Args) -> object:
        """Add `arithmetic.compute` to the graph. Return its holder, or ``None`` on a failure."""
        raise NotImplementedError

    def decide(self, number: SymbolicNumber) -> None:
        """Guard the value of a data-dependent number that Python is about to get, or fail."""
        raise NotImplementedError

    def with_numpy(self, fn: Function, args: Args, kwargs: Kwargs) -> object:
        """Call a NumPy function on proxies, and specialize them if it cannot be traced."""
        if self.call_numpy is not None:
            return self.call_numpy(fn, *args, **kwargs)
        if fn in _ABOUT_TYPES:
            return fn(*integers.untraced(args), **kwargs)
        if isinstance(fn, np.ufunc) and not kwargs and all(map(is_number, args)):
            return self.apply(fn, *args)
        result = integers.compute(self, fn, args, kwargs) if self.active else NotImplemented
        if result is NotImplemented:
            return fn(*self.specialized(args), **self.specialized(kwargs))
        return result

    def length(self, value: Any) -> object:
        """Return ``len(value)``, which may be a proxy."""
        return len(value)

    def read(self, value: object) -> object:
        """Return a proxy for the number in `value` if that is a 0-d array, else `value` itself."""
        return value


def _known_from_bound(fn: Function, operands: Args) -> bool | None:
    """Return the outcome of comparing a counter with a constant, if all iterations agree on it."""
    counter, other = symbol_of(operands[0]), operands[-1]
    if counter is None or counter.least is None or type(other) is not int:
        return None
    is_above = counter.least > other and fn in (operator.eq, operator.ne, operator.gt, operator.le)
    is_not_below = counter.least >= other and fn in (operator.ge, operator.lt)
    return bool(fn(counter.least, other)) if is_above or is_not_below else None


def _unchanged_operand(fn: Function, operands: Args, result: object) -> object:
    """Return the operand that comes out unchanged, as in ``n * 1``, to keep the prologue short."""
    first, last = operands[0], operands[-1]
    if fn in (int, float) and first.__class__ is fn:
        return first
    if type(result) is not int or fn not in (operator.add, operator.mul):
        return None
    neutral = int(fn is operator.mul)
    pairs = (first, last), (last, first)
    return next((a for a, b in pairs if a.__class__ is type(b) is int and b == neutral), None)


def expression_of(value: object) -> Expression:
    """Return what the prologue calls a proxy, or else the value as an expression."""
    number = symbol_of(value)
    return ex.of(value) if number is None else ex.Variable(number.name)

"""Substitutes for `bool`, `max`, `all` and their like, for arguments that depend on the data.

The originals branch on their arguments. Each substitute returns ``NotImplemented`` to leave a call
to the original.
"""

import collections
import functools
import math
import operator
from collections.abc import Sequence
from types import GeneratorType
from typing import Any

from xpcompile._core.function.numbers import is_number
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.hooks import unwatched
from xpcompile._ext.dynamic.proxies import is_data_dependent
from xpcompile._ext.loops.branches import fork, negate, truth
from xpcompile._ext.loops.frames import LoopTracer
from xpcompile._ext.loops.stage import Truth


def _has_data(tracing: LoopTracer, values: Sequence[object]) -> bool:
    return any(is_data_dependent(x) or tracing.stage.type_of(x) for x in values)


def _is_vector(tracing: LoopTracer, value: object) -> bool:
    array = tracing.stage.type_of(value)
    return array is not None and len(array.shape) == 1 and array.shape[0] > 0


def _bool(tracing: LoopTracer, *args: object) -> object:
    return truth(tracing, *args) if len(args) == 1 else NotImplemented


def _extreme(beats: Function, method: str, tracing: LoopTracer, *args: Any) -> object:
    """Trace ``max`` or ``min``."""
    if len(args) == 1 and _is_vector(tracing, args[0]):
        # With a NaN, Python's result depends on the order.
        if is_data_dependent(has_no_nan := truth(tracing, (args[0] == args[0]).all())):
            tracing.stage.expect(has_no_nan)
        if not (is_data_dependent(has_no_nan) or has_no_nan):
            return NotImplemented
        return args[0][getattr(args[0], method)()]  # The first of equals, which gets the gradient.
    items = args[0] if len(args) == 1 else args
    if type(items) not in (tuple, list) or not _has_data(tracing, items):
        return NotImplemented

    def better(old: object, new: object) -> object:
        return fork(tracing, truth(tracing, beats(new, old)), lambda: new, lambda: old)

    return functools.reduce(better, items)


def _quantified(is_all: bool, tracing: LoopTracer, *args: Any) -> Truth:
    """Trace ``all`` or ``any``."""
    items: Any = args[0] if len(args) == 1 else None
    if _is_vector(tracing, items):
        return truth(tracing, items.all() if is_all else items.any())
    if type(items) not in (tuple, list, GeneratorType):
        return NotImplemented
    iterator = iter(items)
    for item in iterator:
        if is_data_dependent(test := truth(tracing, item)):
            # Python might stop here, so the other items must come without any effect.
            before, snapshot = tracing.frame.variables(), tracing.snapshot()
            with tracing.without_effects(snapshot):
                rest = [truth(tracing, x) for x in iterator]
            is_same = all(x is tracing.frame[name] for name, x in before.items())
            if not is_same or (iterator is items and id(items) in snapshot.reached):
                tracing.refuse("the data decides how far a generator is advanced")
            return functools.reduce(operator.and_ if is_all else operator.or_, rest, test)
        if test is not is_all:
            return test
    return is_all


def _isclose(tracing: LoopTracer, *args: Any, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Truth:
    symbolic = tracing.stage.symbolic
    numbers = list(map(symbolic.read, args))
    is_understood = len(args) == 2 and all(map(is_number, (*numbers, rel_tol, abs_tol)))
    if not (
        is_understood and any(map(is_data_dependent, numbers)) and rel_tol >= 0 and abs_tol >= 0
    ):
        return NotImplemented
    a, b = (symbolic.apply(float, x) for x in numbers)
    distance = abs(a - b)
    is_near = (distance <= abs(rel_tol * a)) | (distance <= abs(rel_tol * b))
    is_infinite = symbolic.apply(math.isinf, a) | symbolic.apply(math.isinf, b)
    return (a == b) | negate(is_infinite) & (is_near | (distance <= abs_tol))


def _namedtuple(tracing: LoopTracer, *args: Any) -> object:
    """Give each trace the same class where each call makes a new one, so that two traces agree."""
    if len(args) != 2 or type(args[1]) not in (str, tuple, list):
        return NotImplemented
    fields = args[1] if type(args[1]) is str else tuple(args[1])
    return _cached_namedtuple(args[0], fields, module=tracing.frame.fn.__module__)


_cached_namedtuple = unwatched(functools.lru_cache(collections.namedtuple))
_SUBSTITUTES: dict[int, Function] = {
    id(bool): _bool,
    id(max): functools.partial(_extreme, operator.gt, "argmax"),
    id(min): functools.partial(_extreme, operator.lt, "argmin"),
    id(all): functools.partial(_quantified, True),
    id(any): functools.partial(_quantified, False),
    id(math.isclose): _isclose,
    id(collections.namedtuple): _namedtuple,
}


def substitute(tracing: LoopTracer, fn: object, /, *args: object, **kwargs: object) -> object:
    """Call the substitute for `fn`, or return ``NotImplemented`` if none applies."""
    if id(fn) not in _SUBSTITUTES or tracing.stage.is_plain or (kwargs and fn is not math.isclose):
        return NotImplemented
    return _SUBSTITUTES[id(fn)](tracing, *args, **kwargs)

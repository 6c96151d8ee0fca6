"""Lets Python code call `len`, `float`, `type`, `math.log` and their like on proxies.

Those are written in C, and would either specialize a number or tell its proxy from it. So a retrace
runs clones of functions, libraries' too, whose globals have substitutes for them. Code that has no
clone specializes the numbers that it passes to them.
"""

import functools
import math
import operator
import sys
from collections.abc import Sized
from types import FrameType, FunctionType
from typing import Any

import numpy as np

from xpcompile._core.function.numbers import is_number
from xpcompile._core.state.kinds import CACHED
from xpcompile._core.state.values import Placeholder
from xpcompile._core.util import bytecode
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.clones import Clones
from xpcompile._core.util.ownership import is_installed, is_rewritten, is_trusted, package_of
from xpcompile._ext.dynamic import integers
from xpcompile._ext.dynamic.symbolic import SymbolicTracer

_OF_SEQUENCES = ("dist", "fsum", "prod", "sumprod")
_MATH = [x for name, x in vars(math).items() if callable(x) and name not in _OF_SEQUENCES]
_CONVERSIONS = (int, float, operator.index, np.int64, np.float64)
#: These packages need no clones, since they use a number only through its methods.
_LEFT_ALONE = frozenset({"numpy", "torch", "jax", *sys.stdlib_module_names})


class Substitution(Clones):
    """Makes the clones of one trace, and has the substitutes that those call."""

    def __init__(self, symbolic: SymbolicTracer) -> None:
        super().__init__()
        self._symbolic, self._globals = symbolic, symbolic.globals
        tables = (
            (_MATH, self._of_numbers),
            (_CONVERSIONS, self._of_numbers),
            ((max, min), self._extreme),
            (integers.CONSTRUCTORS, self._new_array),
            (integers.TAKE_SEQUENCES, self._of_sequence),
            ((np.broadcast_shapes,), self._broadcast_shapes),
        )
        for functions, substitute in tables:
            for fn in functions:
                self.keep(fn, functools.partial(substitute, fn))
        self.keep(len, symbolic.length)
        self.keep(type, apparent_type)
        self.keep(set, _set)
        self.keep(map, lambda fn, *items, **options: map(self.clone(fn), *items, **options))

    def wants_clone(self, fn: FunctionType) -> bool:
        return package_of(fn.__globals__) not in _LEFT_ALONE or not is_trusted(fn)

    def loaded(self, value: object, frame: FrameType) -> object:
        if value is type and not (is_trusted(frame) or is_rewritten(frame.f_code)):
            self._symbolic.specialize_all()  # The real `type` tells proxies apart.
        return self._passed_on(value)

    def replaced_in(self, scope: dict[str, Any]) -> dict[str, object]:
        return self._globals.within(scope)

    def replaces_globals(self) -> bool:
        return bool(self._globals.proxies)

    def around(self, fn: Function) -> Function:
        """Return `fn`, made to get clones for those of its arguments that read a dynamic global."""
        passed_on = self._passed_on

        def with_clones(*args: object, **kwargs: object) -> object:
            return fn(*map(passed_on, args), **{k: passed_on(x) for k, x in kwargs.items()})

        return with_clones if self._globals.proxies else fn

    def _passed_on(self, value: object) -> object:
        return self.clone(value) if self._globals.is_reader(value) else value

    def clone(self, fn: Any) -> Any:
        if type(fn) is CACHED and is_installed(sys.modules.get(fn.__module__, {})):
            return self.keep(fn, functools.partial(self._cached, fn))
        return super().clone(fn)

    # The substitutes

    def _of_numbers(self, fn: Function, /, *args: object, **kwargs: object) -> object:
        symbolic = self._symbolic
        args = tuple(map(symbolic.read, args))
        if kwargs or not args or not all(map(is_number, args)):
            return fn(*args, **kwargs)
        return symbolic.apply(fn, *args)

    def _cached(self, fn: Function, /, *args: object, **kwargs: object) -> object:
        """Trace a library's cached function as pure, since its arguments decide the result."""
        return fn(*args, **kwargs) if kwargs else self._symbolic.apply(fn, *args)

    def _extreme(self, fn: Function, /, *args: object, **kwargs: object) -> object:
        """Trace `max` or `min` of floats without a guard. For sizes, a guard is simpler."""
        if kwargs or len(args) < 2 or not all(is_number(x) and isinstance(x, float) for x in args):
            return fn(*args, **kwargs)
        return self._symbolic.apply(fn, *args)

    def _new_array(self, fn: Function, /, *args: object, **kwargs: object) -> object:
        array = fn(*self._symbolic.specialized(args), **kwargs)
        is_library = is_trusted(sys._getframe(1))
        return integers.made(self._symbolic, array) if is_library else array

    def _of_sequence(self, fn: Function, /, *args: object, **kwargs: object) -> object:
        if not integers.has_proxies(args[:1]):
            return fn(*args, **kwargs)
        return self._symbolic.with_numpy(fn, args, kwargs)

    def _broadcast_shapes(self, fn: Function, /, *shapes: object) -> object:
        return (integers.broadcast_shapes if integers.has_proxies(shapes) else fn)(*shapes)


def apparent_type(*args: Any, **kwargs: Any) -> Any:
    """Substitute for `type`, which gives the class that a proxy stands for."""
    is_proxy = len(args) == 1 and isinstance(args[0], Placeholder)
    return args[0].__class__ if is_proxy else type(*args, **kwargs)


def _set(*args: Any) -> Sized:
    """Substitute for `set` in ``len(set(lengths))``, since hashing would specialize each length.

    For proxies the result has only a length, and any other use of it raises.
    """
    frame = sys._getframe(1)
    is_counted = bytecode.is_passed_on(frame.f_code, frame.f_lasti)
    if not (is_counted and args and type(args[0]) is not dict and integers.has_proxies(args)):
        return set(*args)
    distinct: list[object] = []
    for item in args[0]:
        if item not in distinct:
            distinct.append(item)
    return _Count(len(distinct))


class _Count:
    """What `_set` returns for proxies: an object that has only a length."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

"""Lets Python code call `len`, `float`, `type`, `math.log` and their like on stand-ins.

Those are written in C, and could only pin a number or tell its stand-in apart. So a rehearsal runs
*twins* of the functions: the same code, with globals that give a substitute where one of those is
about to be called. A function that is called through such a global gets a twin too. Nothing is
patched, so other threads see none of this. Code that is reached otherwise, as a method is, runs as
it is, and pins what it cannot follow.
"""

import functools
import math
import operator
import sys
from collections.abc import Sequence, Sized
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from xpcompile._core import bytecode
from xpcompile._core.aliases import Function
from xpcompile._core.origin import Overlay, is_installed_module, is_own_file, is_trusted
from xpcompile._numbers import integers
from xpcompile._numbers.follower import Follower
from xpcompile._numbers.stand_ins import StandIn, is_number

_OF_SEQUENCES = ("dist", "fsum", "prod", "sumprod")
_MATH = [x for name, x in vars(math).items() if callable(x) and name not in _OF_SEQUENCES]
_CONVERSIONS = (int, float, operator.index, np.int64, np.float64)
_CACHED = type(functools.cache(int))
#: What these do with a number, they do through its methods.
_LEFT_ALONE = frozenset({"numpy", "torch", "jax", *sys.stdlib_module_names})


class Substitution:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        #: By id: what has been met with its twin or substitute, and the other way round.
        self._twins: dict[int, tuple[object, Any]] = {}
        self._originals: dict[int, object] = {}
        self._scopes: dict[int, _Globals] = {}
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
                self._keep(fn, functools.partial(substitute, fn))
        self._keep(len, follower.length)
        self._keep(type, _type)
        self._keep(set, _set)
        self._keep(map, lambda fn, *items, **options: map(self.twin(fn), *items, **options))

    def original(self, value: object) -> object:
        return self._originals.get(id(value), value)

    def twin(self, fn: Any) -> Any:
        """What to call in the place of `fn`."""
        if id(fn) in self._twins:
            return self._twins[id(fn)][1]
        if type(fn) is MethodType:
            return self._keep(fn, MethodType(self.twin(fn.__func__), fn.__self__))
        if type(fn) is functools.partial:
            return self._keep(fn, functools.partial(self.twin(fn.func), *fn.args, **fn.keywords))
        if type(fn) is _CACHED and is_installed_module(getattr(fn, "__module__", None)):
            return self._keep(fn, functools.partial(self._cached, fn))
        if type(fn) is not FunctionType or type(fn.__globals__) is _Globals:
            return fn
        scope, is_own = fn.__globals__, is_own_file(fn.__code__.co_filename)
        package = str(scope.get("__name__")).partition(".")[0]
        if (package in _LEFT_ALONE and is_trusted(scope)) or (is_own and vars(fn)):
            return fn
        if not is_own and id(scope) not in self._scopes:
            self._scopes[id(scope)] = _Globals(scope, self)
        old = fn.__closure__ or ()
        cells = tuple(CellType() if _holds_function(cell) else cell for cell in old)
        twin = FunctionType(fn.__code__, self._scopes.get(id(scope), scope), None, None, cells)
        functools.update_wrapper(twin, fn)
        twin.__dict__, twin.__defaults__ = vars(fn), fn.__defaults__
        twin.__kwdefaults__ = fn.__kwdefaults__
        self._keep(fn, twin)  # It may be in its own closure.
        for cell, original in zip(cells, old, strict=True):
            if cell is not original:
                cell.cell_contents = self.twin(original.cell_contents)
        return twin

    def _keep(self, original: object, twin: Function) -> Function:
        self._twins[id(original)], self._originals[id(twin)] = (original, twin), original
        return twin

    def callee(self, value: object, attributes: Sequence[str]) -> object:
        """What a global should be, if it is called after these attributes have been looked up."""
        if not attributes:
            return self.twin(value)
        if type(value) is not ModuleType or not hasattr(value, attributes[0]):
            return value
        member = getattr(value, attributes[0])
        inner = self.callee(member, attributes[1:])
        return value if inner is member else SimpleNamespace(**{attributes[0]: inner})

    def note_type(self) -> None:
        """The user's code has got hold of the real `type`."""
        self._follower.pin_all()

    # The substitutes

    def _of_numbers(self, fn: Function, /, *args: object, **kwargs: object) -> object:
        follower = self._follower
        args = tuple(map(follower.read, args))
        if kwargs or not args or not all(map(is_number, args)):
            return fn(*args, **kwargs)
        return follower.apply(fn, *args)

    def _cached(self, fn: Function, /, *args: object, **kwargs: object) -> object:
        """A library that caches a function says that its arguments alone decide the result."""
        return fn(*args, **kwargs) if kwargs else self._follower.apply(fn, *args)

    def _extreme(self, fn: Function, /, *args: object, **kwargs: object) -> object:
        """Between floats it needs no guard. A size that is chosen by one stays simpler."""
        if kwargs or len(args) < 2 or not all(isinstance(x, float) for x in args):
            return fn(*args, **kwargs)
        return self._follower.apply(fn, *args)

    def _new_array(self, fn: Function, /, *args: object, **kwargs: object) -> object:
        array = fn(*self._follower.pinned(args), **kwargs)
        is_library = is_trusted(sys._getframe(1).f_globals)
        return integers.made(self._follower, array) if is_library else array

    def _of_sequence(self, fn: Function, /, *args: object, **kwargs: object) -> object:
        if not integers.has_stand_ins(args[:1]):
            return fn(*args, **kwargs)
        return self._follower.with_numpy(fn, args, kwargs)

    def _broadcast_shapes(self, fn: Function, /, *shapes: object) -> object:
        return (integers.broadcast_shapes if integers.has_stand_ins(shapes) else fn)(*shapes)


def _type(*args: Any, **kwargs: Any) -> Any:
    is_stand_in = len(args) == 1 and isinstance(args[0], (StandIn, integers.Integers))
    return args[0].__class__ if is_stand_in else type(*args, **kwargs)


def _set(*args: Any) -> Sized:
    """For ``len(set(lengths))``. Any other use of what it then gives raises."""
    frame = sys._getframe(1)
    is_counted = bytecode.is_passed_on(frame.f_code, frame.f_lasti)
    if not (is_counted and args and type(args[0]) is not dict and integers.has_stand_ins(args)):
        return set(*args)
    distinct: list[object] = []
    for item in args[0]:
        if item not in distinct:
            distinct.append(item)
    return _Count(len(distinct))


class _Count:
    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count


def _holds_function(cell: CellType) -> bool:
    try:
        value = cell.cell_contents
    except ValueError:
        return False
    return type(value) in (FunctionType, MethodType, functools.partial, type(len))


class _Globals(Overlay):
    def __init__(self, original: dict[str, Any], substitution: Substitution) -> None:
        super().__init__(original)
        self._substitution = substitution

    def __getitem__(self, name: str) -> Any:
        frame = sys._getframe(1)
        if frame.f_globals is not self:
            return super().__getitem__(name)
        value = self.get(name) if name in self else frame.f_builtins[name]
        attributes = bytecode.callee_at(frame.f_code, frame.f_lasti)
        if attributes is not None:
            return self._substitution.callee(value, attributes)
        if value is type and not is_trusted(self.original):
            self._substitution.note_type()
        return value

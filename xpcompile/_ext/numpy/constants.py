"""Lets NumPy itself compute with the arrays that do not depend on the data.

Those still get proxies, since traced values may be written to them later: ``y = np.zeros(n)``, and
then ``y[i] = x.sum()``. Only then does a constant join the graph, with all of its views.
"""

from __future__ import annotations

import enum
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from xpcompile._core.function.arguments import ATOMS
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.hooks import call_watched
from xpcompile._ext.dynamic.integers import ArrayProxy
from xpcompile._ext.dynamic.proxies import symbol_of
from xpcompile._ext.numpy import dtypes, functions
from xpcompile._ext.numpy.recorder import INITIALISED
from xpcompile._ext.numpy.symbolic import (
    Allocation,
    SymbolicArray,
    ViewCall,
    array_of,
    leaves,
    map_leaves,
    real,
)

if TYPE_CHECKING:
    from xpcompile._ext.numpy.tracer import NumpyTracer

#: A new array with more elements is computed by the graph, rather than read from memory.
_LARGE = 2**14
_SIZED = frozenset(functions.named("arange empty eye full linspace ndarray ones repeat zeros"))
_NUMBERS = (int, float, np.number)
#: NumPy finds no memory and no code behind these.
_INERT = (*ATOMS, np.generic, np.dtype, type, range, enum.Enum, type(...))


class Constants:
    """Runs the calls whose operands are all constants."""

    def __init__(self, tracer: NumpyTracer) -> None:
        self._tracer = tracer

    @staticmethod
    def is_large(fn: Function, args: Args, kwargs: Kwargs) -> bool:
        """Return whether a call may make a large array, going by its numbers."""
        if fn not in _SIZED:
            return False
        numbers = (x for x in leaves(real((args, kwargs))) if isinstance(x, _NUMBERS))
        return not math.prod(max(abs(x), 1) for x in map(complex, numbers)) < _LARGE

    def call(self, fn: Function, args: Args, kwargs: Kwargs) -> object:
        """Call `fn` on real arrays, and return its result with proxies in it."""
        given = list(leaves((args, kwargs)))
        real_args, real_kwargs = map_leaves(self._concrete, (args, kwargs))
        is_inert = all(
            isinstance(x, _INERT) or type(x) is np.ndarray for x in leaves((real_args, real_kwargs))
        )
        run = INITIALISED.get(fn, fn)
        result = self._run(run, real_args, real_kwargs, given, is_inert)
        if fn is np.ndarray and is_inert and result.base is None:
            result.fill(0)

        def wrapped(y: object, index: int | None) -> object:
            if type(y) is np.ndarray and is_inert:
                positional, keywords = map_leaves(lambda x: x, (args, kwargs))  # Lists may change.
                return self._wrapped(y, given, ViewCall(fn, positional, keywords, index))
            for x in given:
                if (array := array_of(x)) and array.value is y:
                    return x
            if not isinstance(y, _INERT):  # It may hold on to their memory.
                for array in filter(None, map(array_of, given)):
                    self.export(array)
            return y

        if isinstance(result, (tuple, list)) and np.ndarray in map(type, result):
            items = [wrapped(y, i) for i, y in enumerate(result)]
            return getattr(type(result), "_make", type(result))(items)
        return result if isinstance(result, (tuple, list)) else wrapped(result, None)

    def _run(
        self, fn: Function, args: Args, kwargs: Kwargs, given: list[object], is_inert: bool
    ) -> Any:
        """Call `fn` so that it cannot change an array from outside the present loop or branch.

        NumPy has many ways to ask for that, such as ``overwrite_input`` or a positional ``out``.
        """
        tracer = self._tracer
        own = {id(x.value) for x in map(array_of, given) if x and x.memory.home is tracer.block}
        locked: list[Array] = []

        def lock(x: Any) -> object:
            if type(x) is not np.ndarray or id(x) in own or not tracer.run.speculations:
                return x
            locked.append(_read_only(x))
            return locked[-1]

        def run(args: Args, kwargs: Kwargs) -> Any:
            return fn(*args, **kwargs) if is_inert else call_watched(fn, args, kwargs)

        try:
            result = run(*map_leaves(lock, (args, kwargs)))
        except ValueError:
            if not locked:
                raise
            name = functions.full_name(fn)
            tracer.escape(Failure(f"in a loop or branch, {name} raises or writes to a constant"))
        arrays = (y for y in leaves(result) if type(y) is np.ndarray)
        has_view = any(y is x or np.may_share_memory(x, y) for y in arrays for x in locked)
        return run(args, kwargs) if has_view else result  # A view must not stay read-only.

    def _concrete(self, leaf: Any) -> object:
        if number := symbol_of(leaf):
            return number.symbolic.specialize(number)
        return np.asarray(leaf) if isinstance(leaf, ArrayProxy) else real(leaf)

    def _wrapped(self, y: Array, given: list[object], view: ViewCall) -> object:
        """Return the proxy for an array, which may be one of those `given` or a view of one."""
        for x in given:
            value = real(x)
            if value is y:
                return x
            if type(value) is np.ndarray and np.may_share_memory(value, y):
                if (parent := array_of(x)) is None:
                    return y  # It belongs to an array that is guarded by its contents.
                parent.has_views = True
                return self._tracer.new(y, parent.memory, view=view)
        return self.adopt(y)

    def adopt(self, array: Array) -> object:
        """Return a proxy for a new array that nothing else refers to."""
        memory = Allocation(is_traced=False, home=self._tracer.block)
        if not (array.flags.forc and array.flags.writeable and dtypes.is_native(array.dtype)):
            memory.unwritable = Failure(f"it writes traced values to an array of {array.dtype}")
        return self._tracer.new(array, memory, owns_data=array.base is None)

    def export(self, array: SymbolicArray) -> Any:
        """Return the value of a constant, for code whose use of its memory cannot be followed."""
        cause = "it writes traced values to an array that code in C has seen"
        array.memory.unwritable = array.memory.unwritable or Failure(cause)
        # A change to an array around this block would be made once, and not per iteration.
        return array.value if array.memory.home is self._tracer.block else _read_only(array.value)

    def promote(self, array: SymbolicArray) -> None:
        """Add a constant to the graph. It goes where it was made, outside any loop since then."""
        tracer, graph = self._tracer, self._tracer.graph
        home = array.memory.home or graph.root
        graph.lost_constants[home] += not array.memory.is_traced and home is not tracer.block
        array.memory.is_traced = True
        with tracer.run.resumed(), graph.inside(array.home or graph.root):
            if array.view is not None:
                fn, args, kwargs, position = array.view
                made = tracer.call(fn, *args, **kwargs)
                view = array_of(made if position is None else made[position])
                if view is None or view.memory is not array.memory:
                    raise Failure(
                        f"it writes traced values to a view from {functions.full_name(fn)}"
                    )
                array.node, array.labels = view.node, view.labels
            elif dtypes.is_numeric(array.value.dtype):
                array.node = graph.constant(array.value)
            else:
                array.node = graph.constant(np.arange(array.value.size).reshape(array.value.shape))
                array.labels = array.value.flatten()


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view

"""Makes the result of a NumPy call from the numbers that its graph returns."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.template import Template
from xpcompile._core.runtime.array_results import MAX_COPIED
from xpcompile._core.state.facts import is_instance
from xpcompile._core.state.templates import Emitter
from xpcompile._core.state.walk import ARGS, KWARGS, PythonState
from xpcompile._core.util.aliases import Args, Array, DType, Kwargs
from xpcompile._core.util.errors import Failure

_NUMBERS = (np.ndarray, np.number, np.bool_, Tensor, bool, int, float, complex)
#: A graph gives tensors, or arrays with memory of their own.
_Number: TypeAlias = Any


def numbers_of(result: object, given: Sequence[object] = ()) -> list[Array]:
    """Return the arrays and numbers in a result of any type.

    Raises a `Failure` if the result holds a list, dict or instance that is among those `given`.
    """
    numbers: list[Array] = []

    def collect(number: Array) -> ex.Expression:
        numbers.append(number)
        return ex.Constant(None)

    _emitted(result, collect, given)
    return numbers


def to_numpy(numbers: Iterable[Array]) -> list[Array]:
    return [x.numpy(force=True) if isinstance(x, Tensor) else x for x in numbers]


def _arguments(call: tuple[Args, Kwargs]) -> list[tuple[ex.Expression, object]]:
    positional = [(ex.item(ARGS, i), x) for i, x in enumerate(call[0])]
    return [*positional, *((ex.item(KWARGS, name), x) for name, x in call[1].items())]


def template_of(
    result: object,
    call: tuple[Args, Kwargs],
    inputs: list[Array],
    numbers: list[Array],
    retraced: Template,
    *,
    has_many_paths: bool,
) -> Template:
    """Return the epilogue that builds a result like the real call's `result`.

    The retrace has returned `numbers`, and `retraced` is its own epilogue for those. If the graph
    `has_many_paths`, only some of them may end in a view of a temporary array.
    """
    expected, values = numbers_of(result), to_numpy(numbers)
    sources = {id(x): source for source, x in _arguments(call)}
    (listed,) = retraced.expression.operands
    indices, other = iter(range(len(numbers))), "C" if has_many_paths else "K"

    def finish(wanted: Array) -> ex.Expression:
        i = next(indices)
        number, source = numbers[i], listed.operands[i]
        if not isinstance(wanted, np.ndarray):
            source = ex.method(source, "item") if isinstance(number, Tensor) else source
            return ex.call(type(wanted), source)
        if id(wanted) in sources:
            return sources[id(wanted)]
        if not isinstance(number, Tensor):
            source = ex.call(np.array, source)
        flags = wanted.flags
        is_viewed = _shares(wanted, [*inputs, *(x for x in expected if x is not wanted)])
        order = "C" if flags.c_contiguous else "F" if flags.f_contiguous else other
        if (flags.owndata or has_many_paths) and flags.writeable and not is_viewed:
            is_shared = _shares(values[i], [*inputs, *values[:i], *values[i + 1 :]])
            made = ex.call(_array, source, wanted.dtype, order, is_shared)
        else:
            is_apart = flags.forc and not is_viewed
            made = ex.call(_view, source, wanted.dtype, order if is_apart else "K", flags.writeable)
        if sum(x is wanted for x in expected) == 1:
            return made
        sources[id(wanted)] = ex.Expression(f"a{i}")  # It is in the result twice.
        return ex.operation(f"(a{i} := {{}})", made)

    return Template(_emitted(result, finish))


def _emitted(
    result: object, number: Callable[[Array], ex.Expression], given: Sequence[object] = ()
) -> ex.Expression:
    """Return an expression that rebuilds `result`, with ``number(x)`` for each array or number."""

    def special(item: object) -> ex.Expression | None:
        if type(item) is torch.Size:  # On NumPy it is a tuple.
            return ex.display(tuple, map(number, item))
        if isinstance(item, _NUMBERS):
            if getattr(item, "__dict__", None) and not isinstance(item, Tensor):
                raise Failure(f"it returns a {type(item).__name__}, which cannot be rebuilt")
            return number(item)
        if (type(item) in (list, dict) or is_instance(item)) and any(item is x for x in given):
            raise Failure(f"it returns the {type(item).__name__} that it has been given")
        return None

    return Emitter(PythonState(), special, prefix="r").emit(result)


def _shares(array: Array, others: list[Array]) -> bool:
    return any(map(functools.partial(np.may_share_memory, array), others))


# What templates call


def _array(number: _Number, dtype: DType, order: Any, is_shared: bool) -> Array:
    """Return a result as an array. A small one is copied merely so that it owns its memory."""
    array = _as_array(number)
    is_borrowed = array.base is not None and array.size <= MAX_COPIED
    return array.astype(dtype, order, copy=is_shared or is_borrowed)


def _view(number: _Number, dtype: DType, order: Any, is_writeable: bool) -> Array:
    array = np.asarray(_as_array(number), dtype, order).view()
    if not is_writeable:
        array.flags.writeable = False
    return array


def _as_array(number: _Number) -> Array:
    return number if type(number) is np.ndarray else number.numpy(force=True)

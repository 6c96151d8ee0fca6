"""The public control flow. Each function finds a namespace and an engine, and delegates to it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from xpcompile._api.libraries import engine_for
from xpcompile._core.control import carries, loops
from xpcompile._core.control.eager import fail
from xpcompile._core.control.engine import Engine
from xpcompile._core.function import context
from xpcompile._core.function.arguments import arrays_in, counts_as_array, namespace_of
from xpcompile._core.function.resolver import library_of
from xpcompile._core.util import containers
from xpcompile._core.util.aliases import Array, Function, Namespace

T = TypeVar("T")


def active_engine() -> Engine | None:
    """Return the engine that is tracing this thread, if any."""
    engine: Engine | None = context.CURRENT.get().engine
    return engine if engine is not None and engine.thread == threading.get_ident() else None


def _captured(functions: Sequence[object], depth: int = 2) -> Iterator[object]:
    """Yield the globals and closure values that `functions` use, down to `depth` more functions."""
    for fn in functions:
        if type(fn) is FunctionType:
            values = [fn.__globals__.get(name) for name in fn.__code__.co_names]
            for cell in fn.__closure__ or ():
                try:
                    values.append(cell.cell_contents)
                except ValueError:  # The variable has not been assigned yet.
                    continue
            yield from values
            if depth:
                yield from _captured(values, depth - 1)


def _find_namespace(values: object, functions: Sequence[object], default: Namespace) -> Namespace:
    """Return the namespace of `values`.

    If they are all scalars, take `default`, or the namespace of the enclosing decorated call, or
    that of the arrays that `functions` capture.
    """
    for array in arrays_in(values):
        return namespace_of(array)
    default = default or context.CURRENT.get().xp
    if default is not None:
        return default
    captured = [v for v in _captured(functions) if not isinstance(v, (ModuleType, FunctionType))]
    found = [namespace_of(array) for array in arrays_in(captured)]
    return next((xp for xp in found if library_of(xp) != "numpy"), namespace_of(np.empty(0)))


def _route(
    values: object, functions: Sequence[object] = (), default: Namespace = None
) -> tuple[Engine, Namespace]:
    """Return the engine and the namespace for control flow on `values`."""
    if context.under_dynamo():
        from xpcompile._ext.dynamo.engine import DYNAMO

        return DYNAMO, DYNAMO.xp
    xp = _find_namespace(values, functions, default)
    engine = active_engine()
    if engine is None or library_of(engine.xp) != library_of(xp):
        engine = engine_for(xp)
    return engine, xp


class ControlFlow:
    """The loops of an injected ``xp``, whose Python scalars become arrays of that library."""

    def __init__(self, xp: Namespace) -> None:
        self.xp = xp

    def while_loop(self, cond_fn: Function, body_fn: Function, init: object) -> Any:
        engine, xp = _route(init, (cond_fn, body_fn), self.xp)
        return loops.while_loop(engine, xp, cond_fn, body_fn, init)

    def fori_loop(self, lo: int | Array, hi: int | Array, body_fn: Function, init: object) -> Any:
        engine, xp = _route((init, lo, hi), (body_fn,), self.xp)
        return loops.fori_loop(engine, xp, lo, hi, body_fn, init)


_UNBOUND = ControlFlow(None)


def while_loop(cond_fn: Function, body_fn: Function, init: tuple[object, ...]) -> tuple[Any, ...]:
    """Run ``while cond_fn(*carry): carry = body_fn(*carry)``, as one node of a graph.

    Parameters
    ----------
    cond_fn
        Takes the carry unpacked, and returns one boolean.
    body_fn
        Takes the carry unpacked, and returns the next as a tuple. It may update its arguments in
        place, and widen their dtypes and shapes.
    init
        A tuple of arrays, Python scalars (which become 0-d arrays) and containers of them.

    Examples
    --------
    >>> import numpy as np, xpcompile
    >>> xpcompile.while_loop(lambda k, v: v > 1, lambda k, v: (k + 1, v / 2), (0, np.asarray(8.0)))
    (array(3), array(1.))
    """
    return tuple(_UNBOUND.while_loop(cond_fn, body_fn, init))


def fori_loop(
    lo: int | Array, hi: int | Array, body_fn: Function, init: tuple[object, ...]
) -> tuple[Any, ...]:
    """Run ``for i in range(lo, hi): carry = body_fn(i, *carry)``, without unrolling.

    The counter is a 0-d integer array on NumPy, torch and JAX, and an int on other libraries. The
    carry follows the rules of `while_loop`.

    Examples
    --------
    >>> import numpy as np, xpcompile
    >>> x = np.asarray([1.0, 2.0, 3.0])
    >>> xpcompile.fori_loop(0, 3, lambda i, total: (total + x[i],), (0.0,))
    (array(6.),)
    """
    return tuple(_UNBOUND.fori_loop(lo, hi, body_fn, init))


def scan(
    fn: Callable[[Any, Any], tuple[object, object]], init: object, xs: object
) -> tuple[Any, Any]:
    """Run ``for x in xs: carry, y = fn(carry, x)``, and return the last carry and the stacked ys.

    `init`, `xs` and each y may be nested containers. `xs` is sliced along its first axis.

    Examples
    --------
    >>> import numpy as np, xpcompile
    >>> xpcompile.scan(lambda total, x: (total + x, total + x), 0, np.asarray([1, 2, 3]))
    (array(6), array([1, 3, 6]))
    """
    engine, xp = _route((init, xs))
    return loops.scan(engine, xp, fn, init, xs)


def cond(
    pred: Array,
    true_fn: Callable[..., T],
    false_fn: Callable[..., T],
    operands: Sequence[object] = (),
) -> T:
    """Return ``true_fn(*operands) if pred else false_fn(*operands)``. Only the chosen branch runs.

    Unless `pred` is a Python ``bool``, the arrays in the result are copies. To compile, both
    branches must return the same structure.

    Examples
    --------
    >>> import numpy as np, xpcompile
    >>> x = np.asarray([-1.0, -2.0])
    >>> xpcompile.cond(np.sum(x) < 0, lambda v: -v, lambda v: v, (x,))
    array([1., 2.])
    """
    operands = loops.require_tuple(operands, "operands")
    is_fixed, (engine, pred) = type(pred) is bool, _decide(pred, "pred")
    if engine is None:
        chosen = true_fn(*operands) if pred else false_fn(*operands)
        return chosen if is_fixed else _copied(chosen)
    result: T = engine.choose(pred, lambda: true_fn(*operands), lambda: false_fn(*operands))
    return result


def _copied(result: T) -> T:
    """Copy the arrays in a branch's result, as a graph must: it cannot alias one of two arrays."""
    leaves, structure = containers.flatten(result)
    are_arrays = [counts_as_array(x) and not isinstance(x, np.generic) for x in leaves]
    pairs = zip(leaves, are_arrays, strict=True)
    copies = [carries.copy(namespace_of(x), x) if is_array else x for x, is_array in pairs]
    return containers.unflatten(structure, copies) if any(are_arrays) else result


def _decide(value: object, name: str) -> tuple[Engine | None, Array]:
    """Return a predicate's engine, or ``None`` if Python can branch, and its checked value."""
    if type(value) is bool or (not context.under_dynamo() and isinstance(value, np.bool_)):
        return None, value
    engine, xp = _route(value)
    value = carries.predicate(xp, value, name)
    return (None if engine.knows(value) else engine), value


def check(ok: Array, message: str, error: type[BaseException] = ValueError) -> None:
    """Raise ``error(message)`` unless `ok`, or warn if `error` is a ``Warning`` class.

    Unlike ``if not ok: raise``, this needs no look at the data from Python, so it compiles.

    Examples
    --------
    >>> import numpy as np, xpcompile
    >>> xpcompile.check(np.all(np.asarray([1.0, -1.0]) > 0), "x must be positive")
    Traceback (most recent call last):
    ValueError: x must be positive
    """
    if not (isinstance(error, type) and issubclass(error, BaseException)):
        raise TypeError(f"error must be an exception or warning class, not {error!r}.")
    engine, ok = _decide(ok, "ok")
    if engine is not None:
        engine.check(ok, message, error)
    elif not ok:
        replay = None if context.under_dynamo() else context.CURRENT.get().replay
        if replay is None or replay.checks:
            fail(message, error)


def callback(fn: Function, *args: object) -> None:
    """Call ``fn(*args)`` with real values from compiled code: in order, and never dropped.

    `fn` receives copies of the arrays. Its result is ignored, and its exceptions reach the caller.

    Examples
    --------
    >>> import numpy as np, xpcompile
    >>> xpcompile.callback(print, np.arange(3))
    [0 1 2]
    """
    if not callable(fn):
        raise TypeError(f"The fn of callback must be callable, not a {type(fn).__name__}.")
    engine = None if context.under_dynamo() else active_engine()
    (engine or _route(containers.flatten(args)[0], (fn,))[0]).callback(fn, args)


def is_tracing() -> bool:
    """Return whether the calling code is being traced, in this thread.

    Examples
    --------
    >>> import xpcompile
    >>> xpcompile.is_tracing()
    False
    """
    return context.under_dynamo() or active_engine() is not None

"""The decorator, and the functions that inspect or reset what it returns."""

import functools
import gc
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, Literal, ParamSpec, TypedDict, TypeVar, Unpack, overload

from xpcompile._api.function import FUNCTIONS, CompiledFunction
from xpcompile._core.function.context import under_dynamo
from xpcompile._core.function.job import Shared
from xpcompile._core.function.options import Options
from xpcompile._core.function.stats import RunningStats, Stats
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.ownership import note_decorated

P = ParamSpec("P")
R = TypeVar("R")


class _Keywords(TypedDict, total=False):
    """The options of `xp_compile`, for type checkers."""

    strict: bool
    when: Literal["auto", "first", "hot"]
    numpy: Literal["plain", "torch"]
    max_graphs: int
    torch: Mapping[str, object] | None
    jax: Mapping[str, object] | None


@overload
def xp_compile(fn: Callable[P, R], /, **options: Unpack[_Keywords]) -> Callable[P, R]: ...
@overload
def xp_compile(
    fn: None = ..., /, **options: Unpack[_Keywords]
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def xp_compile(
    fn: Function | None = None,
    /,
    *,
    strict: bool = False,
    when: str | None = None,
    numpy: str = "plain",
    max_graphs: int = 32,
    torch: Mapping[str, object] | None = None,
    jax: Mapping[str, object] | None = None,
    **unknown: object,
) -> object:
    """Compile a function as one graph, for whichever array library it is called with.

    The namespace is resolved from the arguments and passed to a parameter named ``xp``, if there
    is one. torch and JAX input is compiled; any other library runs plain.

    Parameters
    ----------
    strict
        Raise `CompileError` instead of running plain with a `FallbackWarning`.
    when
        ``"auto"`` runs plain until a graph has come from the disk cache or a worker process, and
        has proved right and quick. ``"first"`` compiles at once, while the call waits. ``"hot"``
        does so once the plain calls have cost as much as a compile. The default is ``"auto"``,
        but ``"first"`` in strict mode, with an explicit backend, and on JAX.
    numpy
        ``"torch"`` compiles NumPy input too, with torch as the compiler.
    max_graphs
        How many graphs to keep. Past it, new signatures run plain.
    torch, jax
        Keyword arguments of ``torch.compile`` and ``jax.jit``.

    Examples
    --------
    >>> import numpy as np, xpcompile
    >>> @xpcompile.xp_compile
    ... def norm(x, *, xp):
    ...     return xp.sqrt(xp.sum(x * x))
    >>> float(norm(np.asarray([3.0, 4.0])))
    5.0
    """
    given = {"strict": strict, "when": when, "numpy": numpy, "max_graphs": max_graphs}
    options = Options.parse({**given, "torch": torch, "jax": jax, **unknown})
    return functools.partial(decorate, options=options) if fn is None else decorate(fn, options)


def is_resumable(fn: object) -> bool:
    """Return whether `fn` is a generator function or an async function."""
    tests = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return any(test(fn) for test in tests)


def decorate(fn: object, options: Options) -> Any:
    """Return the compiled form of a function, class method or static method."""
    if isinstance(fn, (classmethod, staticmethod)):
        return type(fn)(decorate(fn.__func__, options))
    if not callable(fn):
        raise TypeError(f"xp_compile takes a function, not {fn!r}. Options go by keyword.")
    if is_resumable(fn):
        raise TypeError(
            f"xp_compile cannot compile {fn!r}: a generator or async function does not run as one "
            "call. Decorate the function that does the array work."
        )
    note_decorated(fn)
    return front(CompiledFunction(undecorated(fn), options))


def front(function: CompiledFunction) -> Function:
    """Return an ordinary function that calls `function`. Dynamo would skip any other wrapper."""

    def compiled(*args: object, **kwargs: object) -> object:
        if under_dynamo():
            return function.inline(args, kwargs)
        return function.call(args, kwargs)

    # Under the user's own torch.compile, functions that share code share one recompile limit.
    compiled.__code__ = compiled.__code__.replace()
    fn, parameters = function.fn, function.parameters
    functools.update_wrapper(compiled, fn, updated=("__dict__",) if inspect.isfunction(fn) else ())
    vars(compiled).pop(Shared.ATTRIBUTE, None)
    if parameters.hidden:
        vars(compiled)["__signature__"] = parameters.signature
    return compiled


def unbind(fn: Any, args: Args, kwargs: Kwargs) -> tuple[Function, Args, Kwargs]:
    """Return the same call, made on the function behind proxies, partials and bound methods."""
    while True:
        fn = getattr(fn, "_self_call", fn)
        if isinstance(fn, functools.partial):
            fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords | kwargs
        elif inspect.ismethod(fn):
            fn, args = fn.__func__, (fn.__self__, *args)
        else:
            return fn, args, kwargs


def compiled_function_of(fn: object) -> CompiledFunction | None:
    """Return the `CompiledFunction` behind a result of `front`, or ``None`` for anything else."""
    if type(fn) is not FunctionType or fn.__code__.co_name != "compiled":
        return None
    contents = gc.get_referents(*(fn.__closure__ or ()))  # The cell may be empty.
    return contents[0] if contents and type(contents[0]) is CompiledFunction else None


def undecorated(fn: Function) -> Function:
    function = compiled_function_of(fn)
    return function.fn if function else fn


def _require_compiled(fn: Function) -> CompiledFunction:
    inner = unbind(fn, (), {})[0]
    # Other decorators may have been applied on top.
    function = compiled_function_of(inspect.unwrap(inner, stop=compiled_function_of))
    if function is None:
        raise TypeError(f"{fn!r} is not a function from xp_compile or wrap.")
    return function


def stats(fn: Function, /) -> Stats:
    """Return what a function from `xp_compile` or `wrap` has done so far.

    Returns
    -------
    A named tuple of ``calls``, ``compiles`` (graphs handed to the backend), ``fallbacks``,
    ``compile_time`` in seconds, and ``recompiles`` (the cause of each graph after the first).
    It also has the attributes ``compiled_calls``, ``plain_calls`` (the other calls, counted by
    reason) and ``time_saved`` (an estimate in seconds, net of warm-up).

    Examples
    --------
    >>> import numpy as np, xpcompile
    >>> double = xpcompile.xp_compile(lambda x: 2 * x)
    >>> _ = double(np.ones(3))
    >>> xpcompile.stats(double).calls
    1
    """
    return _require_compiled(fn).stats.snapshot()


def clear(fn: Function | None = None) -> None:
    """Drop the graphs and remembered failures of `fn`, or of every function."""
    for function in list(FUNCTIONS) if fn is None else [_require_compiled(fn)]:
        function.clear()
    RunningStats.outages.clear()

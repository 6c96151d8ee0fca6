"""Lists the calls that have an effect outside Python's objects, or read what no guard covers.

A graph would drop such a call, and a retrace would repeat it.
"""

import io
import sys
from collections.abc import Callable, Collection, Iterable
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType
from typing import Any, TypeAlias

from xpcompile._core.state import kinds
from xpcompile._core.util import advice, bytecode
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.origin import Location
from xpcompile._core.util.ownership import with_nested

#: The cause and the advice of a `Failure`.
Effect: TypeAlias = tuple[str, str]

PASS_IN = "Do that outside the function, and pass in the result."
OUTPUT = "it prints, logs or uses a file", advice.CALLBACK
SYSTEM = "it calls the operating system", PASS_IN
CLOCK = "it reads the clock", PASS_IN
RANDOM = "it draws random numbers", PASS_IN
WARNS = "it issues a warning", "Issue it with xpcompile.check(ok, message, Warning)."
THREADS = "it hands work to another thread or process, or waits for one", PASS_IN

#: The effects of functions written in C, by module or by single function.
_IN_C = {
    **dict.fromkeys(("time", "datetime.now", "datetime.today", "datetime.utcnow"), CLOCK),
    **dict.fromkeys(("io", "builtins.print", "builtins.input", "builtins.breakpoint"), OUTPUT),
    **dict.fromkeys(("numpy.fromfile", "numpy.tofile", "numpy.dump"), OUTPUT),
    **dict.fromkeys(("random", "posix.urandom", "nt.urandom"), RANDOM),
    **dict.fromkeys(("posix", "nt", "socket", "sqlite3", "uuid", "select", "signal"), SYSTEM),
}
_HARMLESS = ("fspath", "cpu_count", "sched_getaffinity", "_path_normpath", "_path_splitroot_ex")
_CONCURRENT = ("asyncio", "concurrent", "multiprocessing", "queue", "subprocess")
#: A library asks these before it knows whether it needs a pool.
_ABOUT_PROCESSES = ("get_all_start_methods", "get_context", "get_start_method")
_THREADING = ("Thread.start", "Condition.wait", "Condition.__enter__")
#: These are written in C and call what they are given. A profile hook misses a call from C to C.
_CALLING = frozenset(
    "accumulate cache defaultdict filter frompyfunc iter lru_cache map max methodcaller min "
    "partial reduce sort sorted starmap".split()
)
#: NumPy's generators are written in Cython, so no profile hook sees these either.
_SEEDING = frozenset({"seed", "set_bit_generator", "set_state"})
#: With these strings or methods, NumPy and pandas read the clock to make a date.
_PRESENT = frozenset({"now", "today", "utcnow"})
_DATES = ("date", "period", "timestamp", "to_date")


def of_module(function: Callable[..., object]) -> Effect | None:
    """Return the effect that is listed for a function written in C, or for its module."""
    module, name = kinds.module_of(function).lstrip("_"), getattr(function, "__name__", "")
    return _IN_C.get(f"{module.partition('.')[0]}.{name}") or _IN_C.get(module)


def of_builtin(function: Callable[..., object], *, by_library: bool = False) -> Effect | None:
    """Return the effect of calling a function written in C, or ``None`` if it does no harm."""
    effect, name = of_module(function), getattr(function, "__name__", "")
    # A library times itself, and builds messages in memory. If either gets into the result, two
    # traces differ.
    in_memory = isinstance(getattr(function, "__self__", None), (io.StringIO, io.BytesIO))
    return None if name in _HARMLESS or (by_library and (effect is CLOCK or in_memory)) else effect


def of_standard_call(frame: FrameType) -> Effect | None:
    """Return the effect of the standard library's function that is starting in `frame`, if any."""
    module, code = str(frame.f_globals.get("__name__")), frame.f_code
    if module == "logging" and code.co_name == "_log":
        return OUTPUT
    if module.partition(".")[0] in _CONCURRENT:
        return None if code.co_name in _ABOUT_PROCESSES else THREADS
    return THREADS if module == "threading" and code.co_qualname in _THREADING else None


def is_impure(function: object) -> bool:
    """Return whether `function` is written in C, and may have an effect or read hidden state."""
    if kinds.is_mutator(function):
        return True
    if type(function) is not BuiltinFunctionType:
        return False
    return of_builtin(function) is not None or not kinds.is_pure(function)


def not_guarded(function: Callable[..., object]) -> Failure:
    """Return the failure for a call of a function in C whose result no guard covers."""
    name = f"{kinds.module_of(function)}.{function.__name__}"
    return Failure(f"it calls {name}, which cannot be guarded", PASS_IN)


def require_none_unseen(code: CodeType, scope: dict[str, object], strings: Iterable[str]) -> None:
    """Raise if the user's `code` may have an effect that no profile hook sees.

    `strings` are the strings that the code can reach, beside its own constants.
    """
    names, place = bytecode.names(code), [Location(code.co_filename, code.co_firstlineno)]
    named = {*names.globals, *names.attributes}
    require_no_seeding(code)
    constants = (x for inner in with_nested(code) for x in inner.co_consts if type(x) is str)
    if _may_parse_dates(named) and not _PRESENT.isdisjoint(
        (*strings, *constants, *bytecode.called(code))
    ):
        raise Failure(*CLOCK, place)
    for path in bytecode.passed_on(code) if named & _CALLING else ():
        function = resolved(path, scope)
        is_method = function is None and len(path) > 1 and path[0] != "xp"
        if is_impure(function) or (is_method and path[-1] in kinds.MUTATORS):
            cause = f"it passes on {'.'.join(path)}, whose calls cannot be guarded"
            raise Failure(*((function and of_builtin(function)) or (cause, PASS_IN)), place)


def require_no_seeding(code: CodeType) -> None:
    """Raise if `code` seeds a random generator.

    Seeding may leave the generator's state as it was, so to compare states would not show it.
    """
    if not _SEEDING.isdisjoint(code.co_names) and _SEEDING & bytecode.called(code):
        place = Location(code.co_filename, code.co_firstlineno)
        raise Failure("it seeds a random generator", PASS_IN, [place])


def _may_parse_dates(named: Collection[str]) -> bool:
    return any(name.lower().startswith(_DATES) for name in named)


def resolved(path: tuple[str, ...], scope: dict[str, object]) -> Any:
    """Return the object that a dotted name such as ``sys.stdout.write`` refers to, or ``None``.

    Only the attributes of modules and files are looked up, since others may run code.
    """
    value = scope.get(path[0], vars(sys.modules["builtins"]).get(path[0]))
    for name in path[1:]:
        if isinstance(value, ModuleType):
            value = vars(value).get(name)
        else:
            value = getattr(value, name, None) if isinstance(value, io.IOBase) else None
    return value

"""The one rule for whose code something is, and so for how far it is guarded and trusted.

==========  =====================================  ====================  =======================
owner       is                                     guards cover          may use what none cover
==========  =====================================  ====================  =======================
USER        a script or notebook; a package with   all that it can       no
            no version that imports xpcompile;     reach
            in any package, what it decorates
HELPER      any other module with no version       all that it reaches   no
CHECKOUT    a package with a version, not          as it runs            yes
            installed
INSTALLED   an installed package                   what the code that    yes
                                                   runs names
PLATFORM    Python, NumPy, torch, JAX, xpcompile   what others name      yes
==========  =====================================  ====================  =======================

All but the user's code is a *library*: nobody can be asked to rewrite it, so a part of it may
become a host call. A package that adopts the decorator stays a library. Only its decorated
functions are the user's, with the helpers that they reach in their own module or in one that
imports xpcompile.
"""

import enum
import functools
import gc
import inspect
import os
import site
import sys
import sysconfig
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

#: What `owner_of` takes: code in some form, or the globals of a module.
Owned: TypeAlias = FunctionType | FrameType | CodeType | type | ModuleType | Mapping[str, object]

#: The ``co_qualname`` of the code that has been made of a function to trace its control flow.
REWRITTEN = "<rewritten>"

_OWN = str(Path(__file__).parents[2]) + os.sep
_SITE_PACKAGES = f"{os.sep}site-packages{os.sep}"
_PLATFORM = frozenset({"jax", "jaxlib", "numpy", "torch", "xpcompile", *sys.builtin_module_names})

#: The functions that a package has decorated, until `find_helpers` has seen them.
_decorated: "weakref.WeakSet[FunctionType]" = weakref.WeakSet()
#: By its id, the code of those and of their helpers; and the files that it lies in.
_adopted: "weakref.WeakValueDictionary[int, CodeType]" = weakref.WeakValueDictionary()
_adopted_files: set[str] = set()


class Owner(enum.IntEnum):
    """Whose code something is, from the most guarded to the most trusted. See the table above."""

    USER = enum.auto()
    HELPER = enum.auto()
    CHECKOUT = enum.auto()
    INSTALLED = enum.auto()
    PLATFORM = enum.auto()


def owner_of(thing: Owned) -> Owner:
    """Return whose `thing` is. A function or frame tells more than its globals do."""
    code, scope = _code_and_globals(thing)
    if code is not None and (id(code) in _adopted or is_rewritten(code)):
        return Owner.USER
    package = package_of(scope)
    if package in _PLATFORM:
        return Owner.PLATFORM
    if package in ("__main__", "__mp_main__"):
        return Owner.USER
    if _lies_in_installation(scope):
        return Owner.PLATFORM if package in sys.stdlib_module_names else Owner.INSTALLED
    if "__file__" not in scope:
        return Owner.USER
    if hasattr(sys.modules.get(package), "__version__"):
        return Owner.CHECKOUT
    is_users = _package_imports_xpcompile(package, len(sys.modules)) or _imports_xpcompile(scope)
    return Owner.USER if is_users else Owner.HELPER


def is_library(thing: Owned) -> bool:
    """Return whether `thing` is not the user's own code."""
    return owner_of(thing) >= Owner.HELPER


def is_trusted(thing: Owned) -> bool:
    """Return whether `thing` may use what no guard covers."""
    return owner_of(thing) >= Owner.CHECKOUT


def is_installed(thing: Owned) -> bool:
    """Return whether `thing` belongs to an installed package or to the platform."""
    return owner_of(thing) >= Owner.INSTALLED


def users_function(fn: object) -> FunctionType | None:
    """Return the function that a callable comes down to, unless that is trusted."""
    while isinstance(fn, (functools.partial, MethodType)):
        fn = fn.func if isinstance(fn, functools.partial) else fn.__func__
    return fn if type(fn) is FunctionType and not is_trusted(fn) else None


def is_rewritten(code: CodeType) -> bool:
    """Return whether `code` has been made of a function to trace its control flow."""
    return code.co_qualname == REWRITTEN


def has_rewritten_code(fn: object) -> bool:
    """Return whether `fn` is the rewritten form of a function or a method."""
    fn = fn.__func__ if type(fn) is MethodType else fn
    return type(fn) is FunctionType and is_rewritten(fn.__code__)


def package_of(scope: Mapping[str, object]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def _code_and_globals(thing: Any) -> tuple[CodeType | None, Mapping[str, object]]:
    kind = type(thing)
    if kind is FrameType:
        return thing.f_code, thing.f_globals
    if kind is FunctionType:
        return thing.__code__, thing.__globals__
    if kind is CodeType:
        return thing, _globals_of_file(thing.co_filename)
    if issubclass(kind, type):
        return None, getattr(sys.modules.get(thing.__module__ or "builtins"), "__dict__", {})
    return None, vars(thing) if issubclass(kind, ModuleType) else thing


# Files, for where a message points


def is_own_file(filename: str) -> bool:
    """Return whether a file is part of xpcompile."""
    return filename.startswith(_OWN)


def is_users_file(filename: str) -> bool:
    """Return whether a file is not installed, or has functions that count as the user's."""
    return filename in _adopted_files or not _is_installed_file(filename)


def library_in(filename: str) -> str | None:
    """Return the package of the library that a file belongs to, or ``None`` for the user's own."""
    scope = _globals_of_file(filename)
    return package_of(scope) if is_library(scope) and filename not in _adopted_files else None


def _globals_of_file(filename: str) -> Mapping[str, object]:
    if filename.startswith("<frozen"):
        return {"__name__": "builtins"}
    unknown = {"__file__": filename} if _is_installed_file(filename) else {}
    return _globals_by_file(len(sys.modules)).get(filename, unknown)


@functools.lru_cache(1)
def _globals_by_file(modules_loaded: int) -> dict[object, Mapping[str, object]]:
    """Map files to their modules' globals. `modules_loaded` outdates the cache after an import."""
    modules = reversed(list(sys.modules.values()))
    return {vars(x).get("__file__"): vars(x) for x in modules if isinstance(x, ModuleType)}


@functools.cache
def _installation_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    return (_OWN, "<frozen", *(os.path.join(folder, "") for folder in folders))


def _is_installed_file(filename: str) -> bool:
    return filename.startswith(_installation_folders()) or _SITE_PACKAGES in filename


def _lies_in_installation(scope: Mapping[str, object]) -> bool:
    if isinstance(filename := scope.get("__file__"), str):
        return _is_installed_file(filename)
    parent = sys.modules.get(str(scope.get("__name__")).rpartition(".")[0])
    return parent is not None and _lies_in_installation(vars(parent))


# Who uses xpcompile


def _imports_xpcompile(scope: Mapping[str, object]) -> bool:
    # Dynamo leaves the modules that it has traced, ours too, in the globals of their caller.
    values = [value for name, value in list(scope.items()) if not str(name).startswith("__")]
    names = [value.__name__ for value in values if type(value) is ModuleType]
    names += [str(value.__module__) for value in values if type(value) in (FunctionType, type)]
    return any(name.partition(".")[0] == "xpcompile" for name in names)


@functools.lru_cache(64)
def _package_imports_xpcompile(package: str, modules_loaded: int) -> bool:
    prefix = f"{package}."
    names = [package, *(name for name in list(sys.modules) if name.startswith(prefix))]
    modules = (x for x in map(sys.modules.get, names) if type(x) is ModuleType)
    return any(_module_imports_xpcompile(module, len(vars(module))) for module in modules)


@functools.lru_cache(2048)
def _module_imports_xpcompile(module: ModuleType, names: int) -> bool:
    return _imports_xpcompile(vars(module))


def note_decorated(fn: object) -> None:
    """Make a trusted function the user's, if it is its own package that decorates it."""
    fn = inspect.unwrap(fn) if type(fn) is FunctionType else fn
    if type(fn) is not FunctionType or owner_of(fn) not in (Owner.CHECKOUT, Owner.INSTALLED):
        return
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_own_file(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is not None and package_of(frame.f_globals) == package_of(fn.__globals__):
        _decorated.add(fn)
        _adopt(fn.__code__)


def find_helpers() -> None:
    """Adopt the helpers of the decorated functions, which may be defined only after those."""
    todo = list(_decorated)
    _decorated.difference_update(todo)
    for fn in todo:
        for helper in _functions_named_by(fn):
            home = helper.__globals__
            is_near = home is fn.__globals__ or (
                package_of(home) == package_of(fn.__globals__) and _imports_xpcompile(home)
            )
            if is_near and id(helper.__code__) not in _adopted:
                _adopt(helper.__code__)
                todo.append(helper)


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and the code of everything that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def _adopt(code: CodeType) -> None:
    """Count a library's code as the user's."""
    _adopted.update({id(x): x for x in with_nested(code)})
    _adopted_files.add(code.co_filename)


def _functions_named_by(fn: FunctionType) -> list[FunctionType]:
    """Return the functions that `fn` names: in its closure, globals, global modules and classes."""
    names = {name for code in with_nested(fn.__code__) for name in code.co_names}
    holders = (x for x in list(fn.__globals__.values()) if isinstance(x, (type, ModuleType)))
    named = [scope.get(name) for scope in (fn.__globals__, *map(vars, holders)) for name in names]
    named += gc.get_referents(*(fn.__closure__ or ()))
    inner = (x.__func__ if type(x) in (staticmethod, classmethod) else x for x in named)  # type: ignore[union-attr]
    return [x for x in inner if type(x) is FunctionType]

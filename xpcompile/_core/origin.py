"""Whose code something is, and where it stands.

Three questions are kept apart. `is_installed` goes by where a file lies, and only decides how much
of a module's state is guarded. `is_library` does not, so an editable checkout of a library is
treated as its installed copy is. `is_trusted` tells such a checkout from the user's own helpers.
"""

import functools
import inspect
import linecache
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
#: The ``co_qualname`` of the code that has been made of a function to trace its control flow.
REWRITTEN = "<rewritten>"
_SITE_PACKAGES = f"{os.sep}site-packages{os.sep}"


@functools.cache
def _installation_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    return (_OWN, "<frozen", *(os.path.join(folder, "") for folder in folders))


def is_own_file(filename: str) -> bool:
    return filename.startswith(_OWN)


def is_rewritten(code: CodeType) -> bool:
    return code.co_qualname == REWRITTEN


def is_installed_file(filename: str) -> bool:
    """Whether a file belongs to Python or an installed package, rather than to the user."""
    return filename.startswith(_installation_folders()) or _SITE_PACKAGES in filename


def is_installed(scope: Mapping[str, object]) -> bool:
    """Whether the globals of a module are those of Python or of an installed package."""
    filename = scope.get("__file__")
    if isinstance(filename, str):
        return is_installed_file(filename)
    name = scope.get("__name__")
    return name in sys.builtin_module_names or (
        isinstance(name, str) and "." in name and is_installed_module(name.rpartition(".")[0])
    )


def is_installed_module(name: str | None) -> bool:
    module = sys.modules.get(name or "builtins")
    return module is not None and name != "__main__" and is_installed(vars(module))


def is_library(scope: Mapping[str, object]) -> bool:
    """Whether a module is code that its user cannot be asked to rewrite for xpcompile.

    That is any module but a script, a notebook, or one from a package that imports xpcompile.
    """
    package = str(scope.get("__name__")).partition(".")[0]
    if package in ("numpy", "torch", "xpcompile") or package in sys.builtin_module_names:
        return True
    if package in ("__main__", "__mp_main__") or not ("__file__" in scope or is_installed(scope)):
        return False
    if package in sys.stdlib_module_names and is_installed(scope):
        return True
    if _package_imports_xpcompile(package, len(sys.modules)):
        return False
    return (is_installed(scope) and package in sys.modules) or not _imports_xpcompile(scope)


def is_trusted(scope: Mapping[str, object]) -> bool:
    """Whether a module's code may do what no guard can follow, such as call `id` or a C extension.

    That is a library that is installed, or whose package has a version.
    """
    package = sys.modules.get(str(scope.get("__name__")).partition(".")[0])
    return is_library(scope) and (is_installed(scope) or hasattr(package, "__version__"))


def is_library_module(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and is_library(vars(module))


def library_in(filename: str) -> str | None:
    """The package of the library that a file belongs to, or ``None`` for the user's own."""
    if (name := _modules_by_file(len(sys.modules)).get(filename)) is not None:
        return name.partition(".")[0] if is_library_module(name) else None
    return "builtins" if filename.startswith("<frozen") else None


@functools.lru_cache(1)
def _modules_by_file(modules_loaded: int) -> dict[object, str]:
    """`modules_loaded` is there to outdate the answer once something has been imported."""
    modules = reversed(list(sys.modules.items()))
    return {vars(x).get("__file__"): name for name, x in modules if isinstance(x, ModuleType)}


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


class Overlay(dict[str, Any]):
    """A copy of a module's globals, which a function runs with in their place."""

    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__(original)
        self.original = true_globals(original)


def true_globals(scope: dict[str, Any]) -> dict[str, Any]:
    return scope.original if isinstance(scope, Overlay) else scope


class Location(NamedTuple):
    filename: str
    line: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.filename, self.line).strip()

    @property
    def quoted(self) -> str:
        return f"{self}: {self.source}" if self.source else str(self)


def stack_of(frame: FrameType | None, stop: FrameType | None = None) -> list[Location]:
    """The frames from `stop` (excluded) in to `frame`, outermost first."""
    stack = []
    while frame is not None and frame is not stop:
        stack.append(Location(frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return stack[::-1]


def places_in(error: BaseException) -> list[Location]:
    """Those of its traceback, outermost first."""
    frames = traceback.walk_tb(error.__traceback__)
    return [Location(frame.f_code.co_filename, line) for frame, line in frames]


def innermost_of_user(stack: Iterable[Location]) -> Location | None:
    """The last of the user's own lines in a stack, preferring one whose source can be shown."""
    theirs = [place for place in stack if not is_installed_file(place.filename)]
    last = theirs[-1] if theirs else None
    return next((place for place in reversed(theirs) if place.source), last)


def code_of(fn: Callable[..., object]) -> CodeType | None:
    while isinstance(fn, functools.partial):
        fn = fn.func
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return code if isinstance(code, CodeType) else None


def users_function(fn: object) -> FunctionType | None:
    """The function that a callable comes down to, unless it is a library's."""
    while isinstance(fn, (functools.partial, MethodType)):
        fn = fn.func if isinstance(fn, functools.partial) else fn.__func__
    return fn if type(fn) is FunctionType and not is_trusted(fn.__globals__) else None


def definition_of(fn: Callable[..., object]) -> Location | None:
    code = code_of(fn)
    return Location(code.co_filename, code.co_firstlineno) if code else None


def name_of(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__qualname__", None) or getattr(fn, "__name__", type(fn).__qualname__)
    return str(name).rpartition("<locals>.")[2]


def caller_level() -> int:
    """The ``stacklevel`` that makes a warning of the calling function point outside xpcompile."""
    level = 1
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_own_file(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    return level

"""The namespace that is injected as ``xp``: the library's own, plus control flow."""

import functools
import importlib
from types import ModuleType

from xpcompile._api import control
from xpcompile._core.function.resolver import library_of
from xpcompile._core.util.aliases import Namespace

_NEED_COMPAT = ("cupy", "dask.array", "numpy", "torch")


class _Extended(ModuleType):
    """A copy of an array namespace, with control flow added. It is pickled by its name."""

    def __reduce__(self) -> tuple[object, ...]:
        return _extend_by_name, (self.__name__,)


def extend(xp: Namespace) -> Namespace:
    """Return the extended namespace of the library that `xp` belongs to."""
    if not isinstance(xp, ModuleType):
        raise TypeError(f"xp must be an array namespace, such as numpy or torch, not {xp!r}.")
    return _extend_library(xp)


@functools.cache
def _extend_library(xp: ModuleType) -> Namespace:
    if isinstance(xp, _Extended):
        return xp
    library = library_of(xp)
    return _extend_by_name(library) if library in _NEED_COMPAT else _extend(xp)


def _extend_by_name(library: str) -> Namespace:
    name = f"array_api_compat.{library}" if library in _NEED_COMPAT else library
    return _extend(importlib.import_module(name))


@functools.cache
def _extend(base: ModuleType) -> Namespace:
    # Every copy of array-api-compat accepts the library's bare name, but only its own prefix.
    xp = _Extended(library_of(base))
    flow = control.ControlFlow(base)
    vars(xp).update(
        vars(base),
        __name__=xp.__name__,
        while_loop=flow.while_loop,
        fori_loop=flow.fori_loop,
        cond=control.cond,
        scan=control.scan,
    )
    return xp

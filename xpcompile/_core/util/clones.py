"""Lets a retrace call a substitute in the place of a function, with nothing patched.

It runs *clones* of the functions: the same code, with globals that give a substitute where a name
is about to be called. A function that is called through such a global is cloned too. Other threads
see none of this. Code that is reached otherwise, such as a method of an argument, runs as it is.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from xpcompile._core.util import bytecode
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.hooks import unwatched
from xpcompile._core.util.origin import Overlay
from xpcompile._core.util.ownership import is_own_file, is_rewritten, is_trusted

#: The attributes that are looked up between a variable and a call: ``("log",)`` in ``math.log(x)``.
Chain = tuple[str, ...]


def clone_function(
    fn: Any,
    *,
    code: CodeType | None = None,
    scope: dict[str, Any] | None = None,
    cells: tuple[CellType, ...] | None = None,
) -> FunctionType:
    """Return a new function like `fn`, with other code, globals or closure cells if given."""
    scope = fn.__globals__ if scope is None else scope
    closure = fn.__closure__ if cells is None else cells
    clone = FunctionType(code or fn.__code__, scope, fn.__name__, fn.__defaults__, closure)
    clone.__kwdefaults__, clone.__qualname__ = fn.__kwdefaults__, fn.__qualname__
    clone.__module__, clone.__doc__ = fn.__module__, fn.__doc__
    vars(clone).update(vars(fn))
    return clone


def make_function(
    code: CodeType,
    scope: dict[str, object],
    cells: Sequence[object],
    defaults: Args | None = None,
    keyword_defaults: Kwargs | None = None,
) -> FunctionType:
    """Return a function whose closure has new cells with these contents."""
    fn = FunctionType(code, scope, None, defaults, tuple(map(CellType, cells)))
    fn.__kwdefaults__ = keyword_defaults
    return fn


class Clones:
    """Makes and caches clones of the user's functions."""

    def __init__(self) -> None:
        #: Given a function that is about to be called, and its clone: what to call.
        self.intercept: Callable[[Any, Function], Function] | None = None
        #: Given a function: what to run in its place, or ``None`` for a clone.
        self.rewrite: Callable[[FunctionType], Function | None] | None = None
        #: Pairs of an original and its clone or substitute, by the id of the former and the latter.
        self._clones: dict[int, tuple[object, Any]] = {}
        self._originals: dict[int, tuple[object, object]] = {}
        self._scopes: dict[int, _Globals] = {}

    def wants_clone(self, fn: FunctionType) -> bool:
        """Return whether to clone a function that is not xpcompile's own."""
        return not is_trusted(fn)

    def loaded(self, value: object, frame: FrameType) -> object:
        """Return what a clone gets for a global that it reads for another use than to call it."""
        return value

    def replaced_in(self, scope: dict[str, Any]) -> dict[str, object]:
        """Return the values that clones find in the place of some of these globals."""
        return {}

    def replaces_globals(self) -> bool:
        """Return whether a rewritten function needs a clone's globals too, for more than calls."""
        return False

    def original(self, value: object) -> object:
        """Return what `value` is a clone or substitute of, or else `value` itself."""
        return self._originals.get(id(value), (value,))[0]

    def keep(self, original: object, clone: Function) -> Function:
        """Remember that `clone` takes the place of `original`, and return it."""
        self._clones[id(original)] = self._originals[id(clone)] = original, clone
        return clone

    def globals_for(self, scope: dict[str, Any]) -> dict[str, Any]:
        """Return the globals that a function is to run with in the place of `scope`."""
        if type(scope) is _Globals:
            return scope
        if id(scope) not in self._scopes:
            self._scopes[id(scope)] = _Globals(scope, self)
        return self._scopes[id(scope)]

    def clone(self, fn: Any) -> Any:
        """Return what to call in the place of `fn`, which may be `fn` itself."""
        if id(fn) in self._clones:
            return self._clones[id(fn)][1]
        if type(fn) is MethodType:
            return self.keep(fn, MethodType(self.clone(fn.__func__), fn.__self__))
        if type(fn) is functools.partial:
            return self.keep(fn, functools.partial(self.clone(fn.func), *fn.args, **fn.keywords))
        if type(fn) is not FunctionType or is_rewritten(fn.__code__):
            return fn
        if self.rewrite and (rewritten := self.rewrite(fn)):
            if self.replaces_globals():
                rewritten = clone_function(rewritten, scope=self.globals_for(fn.__globals__))
            return self.keep(fn, rewritten)
        if type(fn.__globals__) is _Globals:
            return fn
        scope, is_own = fn.__globals__, is_own_file(fn.__code__.co_filename)
        if vars(fn) if is_own else not self.wants_clone(fn):
            return fn
        old = fn.__closure__ or ()
        chains = [self._chains(fn, name) for name in fn.__code__.co_freevars]
        # A cell that may need a substitute is replaced with a new one, which is filled below. A
        # cell is equal to ``CellType()`` if it is empty.
        cells = tuple(
            CellType() if cell != CellType() and (found or _holds_function(cell)) else cell
            for cell, found in zip(old, chains, strict=True)
        )
        clone = clone_function(fn, scope=None if is_own else self.globals_for(scope), cells=cells)
        self.keep(fn, clone)  # It may be in its own closure.
        for cell, original, found in zip(cells, old, chains, strict=True):
            if cell is not original:
                value = original.cell_contents
                cell.cell_contents = self.callee(value, found or [()], may_intercept=bool(found))
        return clone

    def _chains(self, fn: FunctionType, name: str) -> Collection[Chain]:
        """Return the chains by which `fn` calls an enclosing variable, if those are intercepted.

        There are none if the variable is used for anything but calls.
        """
        is_wanted = self.intercept is not None and not is_trusted(fn)
        return bytecode.callees_through(fn.__code__, name) if is_wanted else ()

    def callee(self, value: object, chains: Collection[Chain], *, may_intercept: bool) -> object:
        """Return the substitute for a variable that is called at the end of each of `chains`.

        For ``math.log(x)``, that is an object whose ``log`` is the substitute for ``math.log``.
        """
        substitute: object
        if not any(chains):
            clone = self.clone(value)
            substitute = self.intercept(value, clone) if self.intercept and may_intercept else clone
        elif all(chain and _has_member(value, chain[0], may_intercept) for chain in chains):
            members = {chain[0]: getattr(value, chain[0]) for chain in chains}
            inner = {
                name: self.callee(
                    x, [c[1:] for c in chains if c[0] == name], may_intercept=may_intercept
                )
                for name, x in members.items()
            }
            is_same = all(inner[name] is x for name, x in members.items())
            substitute = value if is_same else SimpleNamespace(**inner)
        else:
            return value
        if may_intercept:
            self._originals[id(substitute)] = value, substitute
        return substitute


def _has_member(owner: object, name: str, of_any_object: bool) -> bool:
    """Return whether an attribute can be looked up ahead of time, since that runs no property."""
    if issubclass(type(owner), ModuleType):
        return hasattr(owner, name)
    member = inspect.getattr_static(owner, name, None) if of_any_object else None
    return type(member) is FunctionType or not (member is None or hasattr(type(member), "__get__"))


def _holds_function(cell: CellType) -> bool:
    return type(cell.cell_contents) in (FunctionType, MethodType, functools.partial, type(len))


class _Globals(Overlay):
    """The globals of a clone, which give a substitute for a name that is loaded to be called."""

    def __init__(self, original: dict[str, Any], clones: Clones) -> None:
        super().__init__(original)
        self.update(clones.replaced_in(original))
        self._clones = clones
        self._scope = original  # Its id is a key of the clones, so it has to stay alive.

    def __getitem__(self, name: str) -> Any:
        frame = sys._getframe(1)
        if frame.f_globals is not self:
            return super().__getitem__(name)
        return self._load(name, frame)

    @unwatched
    def _load(self, name: str, frame: FrameType) -> Any:
        value = self.get(name) if name in self else frame.f_builtins[name]
        is_plain = not is_rewritten(frame.f_code)  # Otherwise it finds its substitutes itself.
        if is_plain and (chain := bytecode.callee_at(frame.f_code, frame.f_lasti)) is not None:
            may_intercept = self._clones.intercept is not None
            return self._clones.callee(value, [chain], may_intercept=may_intercept)
        return self._clones.loaded(value, frame)

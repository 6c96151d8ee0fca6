"""A recorded call as guards, a graph's inputs and a result template, and the code to serve it."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeAlias

import torch

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import MISS, Guard, Names, first_failure, guarded_function
from xpcompile._core.ir.template import Template, hole
from xpcompile._core.runtime import host, shortcuts
from xpcompile._core.runtime.program import Program
from xpcompile._core.runtime.surroundings import Layout, Settings
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Args, Kwargs

#: Takes a call's ``args`` and ``kwargs``. Returns its result or `MISS`, or raises `GuardFailure`.
Serve: TypeAlias = Callable[[Args, Kwargs], Any]


class Prologue(NamedTuple):
    """All that a recording depends on, other than the data in its tensors."""

    #: For Python's state. They also fetch the variables that the rest of a plan uses.
    python: tuple[Guard, ...]
    #: The variables that hold tensors.
    tensors: tuple[tuple[str, Layout], ...]
    settings: Settings
    #: For a NumPy call. These put tensors in the place of the arrays that variables hold.
    loads: tuple[Guard, ...] = ()
    #: The variables for the locks that the function takes.
    locks: tuple[ex.Expression, ...] = ()
    libraries: tuple[Names, ...] = ()

    def listed(self, *, in_cpp: bool = False) -> list[Guard]:
        """For `in_cpp`, which is a shortcut, the settings must hold just now."""
        names = [ex.Variable(name) for name, _ in self.tensors]
        settings = [ex.call(self.settings.hold)]
        layouts = [ex.call(kind.admits, ex.Variable(x)) for x, kind in self.tensors]
        libraries = [x.guard for x in self.libraries]
        if in_cpp:
            libraries = _by_versions(self.libraries)
            examples = [layout.example() for _, layout in self.tensors]
            shapes = [list(x.spec.shape) for _, x in self.tensors]
            strides = [list(x.spec.strides) for _, x in self.tensors]
            check_settings, check_tensors = compat.checks_in_cpp(examples, shapes, strides)
            layouts = [ex.call(check_tensors, *names)]
            if self.settings.default_device is None:
                has_mode = ex.call(torch.overrides.has_torch_function_unary, None)
                settings = [ex.call(check_settings), ex.same(has_mode, False)]
        # `x is y` may have decided something.
        distinct = [ex.distinct(names)] if len(names) > 1 else []
        return [
            *self.python,
            *libraries,
            Guard("which arrays are the same", tuple(distinct)),
            Guard("a setting of torch", tuple(settings)),
            *self.loads,
            Guard("the type or layout of an array", tuple(layouts)),
        ]

    def first_change(self, args: Args, kwargs: Kwargs) -> str | None:
        """The label of the first guard that fails for a call."""
        failed = first_failure(self.listed(), args=args, kwargs=kwargs)
        return None if failed is None else failed.label


def _by_versions(libraries: Sequence[Names]) -> list[Guard]:
    """The same guards, of which those on dicts are skipped while none of those has changed."""
    on_dicts, scope = [x for x in libraries if x.scope is not None], ex.Scope()
    if not on_dicts:
        return [x.guard for x in libraries]
    check = scope.define(guarded_function((x.guard for x in on_dicts), ["return None"], scope))
    dicts, version = list({id(x): x for _, x in on_dicts}.values()), compat.dict_version
    checked: list[int] = []

    def hold() -> bool:
        nonlocal checked
        if (versions := [*map(version, dicts)]) != checked and check((), {}) is MISS:
            return False
        checked = versions
        return True

    return [Guard("a library", (ex.call(hold),)), *(x.guard for x in libraries if x.scope is None)]


class Plan(NamedTuple):
    guards: Prologue
    program: Program
    inputs: tuple[ex.Expression, ...]
    #: For each tensor of `result`, its position among the program's results, or the input that it
    #: is. ``None`` if those results are in the right order already.
    outputs: tuple[int | ex.Expression, ...] | None
    result: Template
    host_calls: Sequence[host.HostCall] = ()
    #: For a graph for any size or number: the guards that run its script, and the text of that.
    numbers: tuple[Guard, ...] = ()
    prologue: str = ""

    def __str__(self) -> str:
        serve = "\n".join(self._lines(self.guards.listed(), ex.Scope()))
        return f"{self.prologue}\n\n{serve}".lstrip()

    def function(self) -> Serve:
        scope = ex.Scope()
        guards = shortcuts.attempt("guards", lambda: self.guards.listed(in_cpp=True))
        serve = scope.define(self._lines(guards or self.guards.listed(), scope))
        if not self.guards.locks:
            return serve
        body = [f"return {ex.display(list, self.guards.locks).render(scope)}"]
        find_locks = scope.define(guarded_function(self.guards.python, body, scope))
        return functools.partial(_holding_locks, find_locks, serve)

    def _lines(self, guards: list[Guard], scope: ex.Scope) -> list[str]:
        scope.values["graph"] = self.program
        run = host.linked(self.host_calls, ex.Expression("graph"), *self.inputs)
        body = [f"t = {run.render(scope)}"]
        if self.outputs is not None:
            picked = ex.display(tuple, (hole(x) if isinstance(x, int) else x for x in self.outputs))
            body.append(f"t = {picked.render(scope)}")
        body.append(f"return {self.result.expression.render(scope)}")
        return guarded_function([*guards, *self.numbers], body, scope)


def _holding_locks(find_locks: Serve, serve: Serve, args: Args, kwargs: Kwargs) -> object:
    """Serve a call with all its locks held. To wait for one here could deadlock, so that misses."""
    if (locks := find_locks(args, kwargs)) is MISS:
        return MISS
    with ExitStack() as stack:
        for lock in locks:
            if not lock.acquire(blocking=False):
                return MISS
            stack.callback(lock.release)
        return serve(args, kwargs)

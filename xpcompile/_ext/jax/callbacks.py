"""Drops the guards on objects that callbacks change, or no graph would serve a second call.

On torch, the real call shows what its callbacks change. Here the graph's own runs show it: the
guards have passed just before a run, so those that fail just after it are about such changes.
"""

from collections.abc import Collection, Container, Iterable
from types import CodeType

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.guards import MISS, Guard, first_failure
from xpcompile._core.ir.prologue import Prologue, link
from xpcompile._core.ir.template import Template
from xpcompile._core.state.walk import Change
from xpcompile._core.util.aliases import Args, Kwargs


class CallbackGuards:
    """Serves a graph that has callbacks.

    `codes` are the functions that have been traced, and `containers` the variables of the prologue
    whose values can change inside.
    """

    def __init__(
        self,
        prologue: Prologue,
        run: Expression,
        epilogue: Template,
        codes: Collection[CodeType],
        containers: Container[str],
    ) -> None:
        self._run, self._epilogue, self._codes, self._containers = run, epilogue, codes, containers
        self._link(prologue)

    def _link(self, prologue: Prologue) -> None:
        self._prologue, self._serve = prologue, link(prologue, self._run, self._epilogue)
        self._check = link(
            Prologue(prologue.python), ex.Constant(None), Template(ex.Constant(None))
        )

    def serve(self, args: Args, kwargs: Kwargs) -> object:
        result = None
        try:
            result = self._serve(args, kwargs)
            return result
        finally:
            if result is not MISS and self._check(args, kwargs) is MISS:
                self._forget_changes(args, kwargs)

    def _forget_changes(self, args: Args, kwargs: Kwargs) -> None:
        prologue: Prologue | None = self._prologue
        while prologue and (failed := first_failure(prologue.python, args=args, kwargs=kwargs)):
            prologue = self._without(prologue, failed)
        if prologue is not None:
            self._link(prologue)

    def _without(self, prologue: Prologue, failed: Guard) -> Prologue | None:
        """Return the prologue without a guard and those inside it, unless the graph needs them."""
        change = Change(failed.label, is_rebound=failed.variable not in self._containers)

        def is_inside(*names: str) -> bool:
            return any(name.startswith(f"{failed.variable}_") for name in names)

        def kept(guards: Iterable[Guard]) -> tuple[Guard, ...]:
            return tuple(
                guard._replace(conditions=()) if guard is failed else guard
                for guard in guards
                if not is_inside(
                    guard.variable, *(x for c in guard.conditions for x in c.variables())
                )
            )

        sources = (x.source for x in prologue.numbers if x.source)
        needed = [
            x for y in (self._run, self._epilogue.expression, *sources) for x in y.variables()
        ]
        if (
            not (failed.source and failed.conditions)
            or is_inside(*needed)
            or change.is_read_by(self._codes)
        ):
            return None
        return prologue._replace(python=kept(prologue.python), arrays=kept(prologue.arrays))

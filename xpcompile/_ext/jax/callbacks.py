"""Drops the guards on objects that callbacks change, or no graph would serve a second call.

On torch, the real call shows what its callbacks change. Here the graph's own runs show it: the
guards have passed just before a run, so those that fail just after it are about such changes.
"""

from collections.abc import Callable, Set

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.guards import MISS, Guard, first_failure, holds
from xpcompile._core.ir.prologue import Prologue, link
from xpcompile._core.ir.template import Template
from xpcompile._core.state.walk import Change
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure
from xpcompile._ext.jax.trace import JaxTrace


class CallbackGuards:
    """Serves a graph that has callbacks. `refuse` hears if the function reads what they change."""

    def __init__(
        self,
        trace: JaxTrace,
        prologue: Prologue,
        run: Expression,
        refuse: Callable[[Failure], None],
    ) -> None:
        self._run, self._epilogue, self._refuse = run, trace.epilogue, refuse
        self._codes, self._containers = trace.codes, trace.containers
        sources = (guard.source for guard in prologue.numbers if guard.source)
        #: The variables without which the graph cannot run.
        self._needed = {
            x for y in (run, trace.epilogue.expression, *sources) for x in y.variables()
        }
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
        """Link the graph again without the guards that fail, unless it may depend on those."""
        variables: dict[str, object] = {"args": args, "kwargs": kwargs}
        kept: list[Guard] = []
        # The variables whose items have no guards any longer, and the variables of those items.
        emptied, dropped = set[str](), set[str]()
        for guard in self._prologue.python:
            if guard.variable.rpartition("_")[0] in emptied:
                emptied.add(guard.variable)
                dropped.add(guard.variable)
            elif _mentions(guard, dropped):  # It says that two objects are distinct, or the same.
                if guard.source is not None:
                    return self._refuse(Change(guard.label, is_rebound=False).as_failure())
            elif holds(guard, variables):
                kept.append(guard)
            else:
                kind = self._containers.get(guard.variable)
                change = Change(guard.label, is_rebound=kind is None)
                if guard.source is None or change.is_read_by(self._codes):
                    return self._refuse(change.as_failure())
                # A dict may have gained a key. Its other items have guards of their own.
                emptied.update([] if kind and issubclass(kind, dict) else [guard.variable])
                kept.append(guard._replace(conditions=()))
        if (
            dropped.isdisjoint(self._needed)
            and first_failure(kept, args=args, kwargs=kwargs) is None
        ):
            arrays = tuple(x for x in self._prologue.arrays if not _mentions(x, dropped))
            self._link(self._prologue._replace(python=tuple(kept), arrays=arrays))
        return None


def _mentions(guard: Guard, variables: Set[str]) -> bool:
    return not variables.isdisjoint(x for test in guard.conditions for x in test.variables())

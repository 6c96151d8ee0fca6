"""What a dispatcher needs to know about the kind of arrays in a call."""

from collections.abc import Hashable
from typing import NamedTuple

from xpcompile._core.aliases import Args, Kwargs
from xpcompile._core.arguments import signature_of
from xpcompile._core.budget import Meter
from xpcompile._core.errors import NeedsFirst, Obstacle
from xpcompile._core.job import Job
from xpcompile._torch.frontends.record.obstacles import SideEffect, UnsettledByUser
from xpcompile._torch.frontends.record.recording import Recording, record
from xpcompile._torch.ir.operators import is_operator


class Watched(NamedTuple):
    """A call that has run once, under watch."""

    result: object
    outcome: Recording | Obstacle
    #: The arguments that the recording is of.
    arguments: tuple[Args, Kwargs]


class Calls:
    """Calls on tensors. `numpy_input` has another kind."""

    #: Whether Dynamo may be shown the function.
    are_readable = True

    def __init__(self, job: Job) -> None:
        self.job = job

    def signature(self, args: Args, kwargs: Kwargs) -> Hashable:
        """A key for the call, or a `Reason` for running it plain."""
        return *map(signature_of, args), *kwargs, *map(signature_of, kwargs.values())

    def record(self, args: Args, kwargs: Kwargs, meter: Meter) -> Watched:
        return Watched(*record(self.job, args, kwargs, meter=meter), (args, kwargs))


class RecordedCalls(Calls):
    """Calls on tensors as ``when="auto"`` treats them. `explain` tries them this way too."""

    are_readable = False

    def record(self, args: Args, kwargs: Kwargs, meter: Meter) -> Watched:
        watched = super().record(args, kwargs, meter)
        outcome = watched.outcome
        if isinstance(outcome, SideEffect):
            unsettled = UnsettledByUser(outcome.cause, outcome.advice, outcome.stack)
            return watched._replace(outcome=unsettled)
        if isinstance(outcome, Recording):
            for step in outcome.graph.block.all_steps():
                if is_operator(step.op) and step.op.namespace not in ("aten", "prims", "xpcompile"):
                    cause = f"it uses the operator {step.op}, which the worker does not know"
                    return watched._replace(outcome=NeedsFirst(cause))
        return watched

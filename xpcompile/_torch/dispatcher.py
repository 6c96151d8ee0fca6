"""Serves the calls of one function on tensors: from a graph if one fits, else by its `Stage`."""

import enum
import functools
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import torch

from xpcompile._core.aliases import Args, Function, Kwargs
from xpcompile._core.arguments import arrays_in, signature_of
from xpcompile._core.context import Replay
from xpcompile._core.errors import Obstacle, summary
from xpcompile._core.job import Compiler, Job
from xpcompile._torch import compat
from xpcompile._torch.executors.compilation import Unreadable
from xpcompile._torch.executors.options import TorchOptions
from xpcompile._torch.executors.session import session
from xpcompile._torch.frontends.dynamo.route import DynamoRoute
from xpcompile._torch.frontends.record.recording import Recording, record
from xpcompile._torch.frontends.record.route import History, RecordingRoute
from xpcompile._torch.ir.guards import MISS
from xpcompile._torch.ir.primitives import Unmet
from xpcompile._torch.runtime.plan import Serve
from xpcompile._torch.runtime.surroundings import require_ordinary, require_ordinary_state

MAX_SIGNATURES = 256
#: A function that Dynamo has read is shown to it until this many signatures have failed.
_MAX_UNREADABLE = 3
_is_special_call = compat.is_special_call


class Stage(enum.Enum):
    """What happens to a call that no graph serves. A signature only moves down this list."""

    #: Dynamo reads the function.
    READING = enum.auto()
    #: Dynamo has failed, but maybe only on the function's own exception. Recording will tell.
    UNREADABLE = enum.auto()
    #: The call is recorded, until two recordings agree.
    RECORDING = enum.auto()
    #: The call runs plain, because of an obstacle.
    PLAIN = enum.auto()


@dataclass
class Site:
    """What is known about the calls with one signature."""

    stage: Stage
    history: History = field(default_factory=History)
    obstacle: Obstacle | None = None
    #: Whether a graph that Dynamo had just made for such a call has refused it.
    has_missed: bool = False

    def give_up(self, obstacle: Obstacle) -> None:
        self.obstacle, self.stage = obstacle, Stage.PLAIN


class Calls:
    """How the dispatcher treats a call. `numpy_input` has another way."""

    #: Whether Dynamo may be shown the function.
    are_readable = True

    def __init__(self, job: Job) -> None:
        self.job = job

    def signature(self, args: Args, kwargs: Kwargs) -> Hashable:
        return *map(signature_of, args), *kwargs, *map(signature_of, kwargs.values())

    def plain(self, args: Args, kwargs: Kwargs, replay: Replay | None = None) -> object:
        return self.job.plain(args, kwargs, replay)

    def record(self, args: Args, kwargs: Kwargs) -> tuple[object, Recording | Obstacle]:
        return record(self.job, args, kwargs)


@dataclass
class _Failure:
    """A graph has run, and its run does not count."""

    plan: Serve
    error: Exception

    def __post_init__(self) -> None:
        # A traceback would tie the call's arrays into a cycle with the frame that holds the error.
        self.error.__cause__ = self.error.__context__ = self.error.__traceback__ = None

    @property
    def replay(self) -> Replay | None:
        return self.error.replay if isinstance(self.error, Unmet) else None


class Dispatcher(Compiler):
    def __init__(self, job: Job, calls: Calls | None = None) -> None:
        super().__init__(job)
        compat.require_essentials()
        self._calls = calls or Calls(job)
        reset = functools.partial(_start_over, weakref.ref(self))
        self._options = replace(TorchOptions.parse(job.options.torch), on_reset=reset)
        #: The backend that ``set_stance`` forces, and whether a call has run without a graph yet.
        self._forced: str | Function | None = None
        self._has_run_plain = False
        self._begin(self._options)

    def _begin(self, options: TorchOptions) -> None:
        self._dynamo = DynamoRoute(self.job, options)
        self._recording = RecordingRoute(self.job, options)
        #: Dynamo's graphs may serve any signature. Those from recordings belong to a `Site`.
        self._read: list[Serve] = []
        self._unreadable = 0
        self._sites: dict[Hashable, Site] = {}
        self._latest: Serve | None = None

    def start_over(self) -> None:
        """Forget all graphs, which torch has dropped or wants from another backend."""
        self.job.ledger.graphs = 0
        forced = self._forced
        self._begin(self._options if forced is None else replace(self._options, backend=forced))

    def run(self, args: Args, kwargs: Kwargs) -> object:
        plan = self._latest
        if plan is None or _is_special_call():
            return self._search(args, kwargs, None, None)
        try:
            result = plan(args, kwargs)
        except Exception as error:
            failure = _Failure(plan, error)
        else:
            return self._search(args, kwargs, plan, None) if result is MISS else result
        return self._search(args, kwargs, plan, failure)

    def fall_back(self, obstacle: Obstacle, args: Args, kwargs: Kwargs) -> object:
        result = self._calls.plain(args, kwargs)
        self.job.ledger.fall_back(obstacle)
        return result

    def _search(
        self, args: Args, kwargs: Kwargs, tried: Serve | None, failure: _Failure | None
    ) -> object:
        """Try the plans other than `tried`, which may have ended in `failure`."""
        stance, forced = compat.stance()
        if failure is None and (stance == "force_eager" or self._options.disabled):
            return self._calls.plain(args, kwargs)
        if failure is None and forced != self._forced:
            self._forced = forced
            self.start_over()
        try:
            site = self._site(args, kwargs)
            plans = (*self._read, *site.history.plans)
            if plans or site.obstacle is None:
                require_ordinary_state()
        except Obstacle as error:
            obstacle = error.detached()
        else:
            known = len(self._read)
            for plan in plans:
                if plan is not tried and (failure is None or self._may_go_on(failure)):
                    result = self._attempt(plan, site, args, kwargs)
                    if isinstance(result, _Failure):
                        failure = result
                    elif result is not MISS:
                        return result
            if failure is not None:
                return self._take_over(site, failure, args, kwargs)
            if site.obstacle is not None:
                self._latest = None
                return self.fall_back(site.obstacle, args, kwargs)
            if not self._may_compile(stance):
                return self._calls.plain(args, kwargs)
            return self._learn(site, known, args, kwargs)
        return self.fall_back(obstacle, args, kwargs)

    def _site(self, args: Args, kwargs: Kwargs) -> Site:
        key = self._calls.signature(args, kwargs), torch.is_grad_enabled()
        site = self._sites.get(key)
        if site is None:
            for old in list(self._sites)[: 1 - MAX_SIGNATURES]:
                self._sites.pop(old, None)
            site = self._sites.setdefault(key, Site(Stage.READING))
        return site

    def _asks_dynamo(self) -> bool:
        """The one rule for the route: Dynamo reads whatever it can, and the rest is recorded."""
        return self._calls.are_readable and self._unreadable < _MAX_UNREADABLE

    def _may_compile(self, stance: str) -> bool:
        is_first, self._has_run_plain = not self._has_run_plain, True
        return stance != "eager_on_recompile" and not (is_first and stance.endswith("then_compile"))

    def _attempt(self, plan: Serve, site: Site, args: Args, kwargs: Kwargs) -> object:
        """The call's result, `MISS` or a `_Failure`."""
        try:
            result = plan(args, kwargs)
        except Exception as error:
            return _Failure(plan, error)
        if result is not MISS:
            self._latest = plan if self._forced is None else None
            site.history.has_served = True
        return result

    def _may_go_on(self, failure: _Failure) -> bool:
        """Only a recording has other paths to offer, and only while no callback has run."""
        return failure.plan not in self._read and failure.replay is None

    def _take_over(self, site: Site, failure: _Failure, args: Args, kwargs: Kwargs) -> object:
        """Run plain after a graph whose run does not count."""
        if (
            self._may_go_on(failure)
            and site.obstacle is None
            and self._may_compile(compat.stance()[0])
        ):
            return self._record(site, args, kwargs, after_failure=True)
        result = self._calls.plain(args, kwargs, failure.replay)
        if not isinstance(failure.error, Unmet) and failure.plan in self._read:
            self._read = [plan for plan in self._read if plan is not failure.plan]
            self._give_up(site, Obstacle(f"its compiled graph failed ({summary(failure.error)})"))
        return result

    def _give_up(self, site: Site, obstacle: Obstacle) -> None:
        """For a call that has just run plain."""
        site.give_up(obstacle)
        self._latest = None
        self.job.ledger.fall_back(obstacle)

    def _learn(self, site: Site, known: int, args: Args, kwargs: Kwargs) -> object:
        """Serve a call that no plan fits. `known` is how many of Dynamo's graphs were tried."""
        try:
            for tensor in arrays_in((args, kwargs)):
                if isinstance(tensor, torch.Tensor):
                    require_ordinary(tensor)
            plan, result = self._ask_dynamo(site, known, args, kwargs)
        except Obstacle as error:
            obstacle = error.detached()
        else:
            if plan is None:
                return self._record(site, args, kwargs, after_failure=False)
            result = self._attempt(plan, site, args, kwargs) if result is MISS else result
            if isinstance(result, _Failure):
                return self._take_over(site, result, args, kwargs)
            if result is not MISS:
                return result
            # Another thread has made that graph for some other call, or its guards never hold.
            if site.has_missed and site.stage is Stage.READING:
                site.stage = Stage.UNREADABLE
            site.has_missed = True
            return self._search(args, kwargs, plan, None)
        return self.fall_back(obstacle, args, kwargs)

    def _ask_dynamo(
        self, site: Site, known: int, args: Args, kwargs: Kwargs
    ) -> tuple[Serve | None, object]:
        """A new graph of Dynamo's or ``None``, and the call's result if compiling has run it."""
        if site.stage is Stage.READING and not self._asks_dynamo():
            site.stage = Stage.RECORDING
        if site.stage is not Stage.READING:
            return None, MISS
        with session():
            # Another thread may have got here first.
            if len(self._read) > known:
                return self._read[-1], MISS
            if site.obstacle is not None:
                raise site.obstacle.detached()
            if site.stage is not Stage.READING:
                return None, MISS
            try:
                self.job.ledger.require_room()
                plan, result = self._dynamo.compile(args, kwargs)
            except Unreadable as obstacle:
                site.stage, self._recording.why_recorded = Stage.UNREADABLE, obstacle.detached()
                return None, MISS
            except Obstacle as obstacle:
                site.give_up(obstacle.detached())
                raise
            self._read = [*self._read, plan]
            return plan, result

    def _record(self, site: Site, args: Args, kwargs: Kwargs, *, after_failure: bool) -> object:
        if not self._recording.wants(site.history):
            return self._calls.plain(args, kwargs)
        result, outcome = self._calls.record(args, kwargs)
        if site.stage is Stage.UNREADABLE:
            site.stage = Stage.RECORDING
            self._unreadable += 1 if self._read else _MAX_UNREADABLE
        obstacle = self._recording.learn(site.history, outcome, args, kwargs, after_failure)
        if obstacle is not None:
            self._give_up(site, obstacle)
        return result


def _start_over(reference: "weakref.ref[Dispatcher]") -> None:
    if (dispatcher := reference()) is not None:
        dispatcher.start_over()

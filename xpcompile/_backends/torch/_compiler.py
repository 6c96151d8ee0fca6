"""Serves the torch calls of one function: from a plan if one fits, else by making one."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..._arguments import arrays_in, signature_of
from ..._errors import Obstacle, summary
from ..._origin import is_library_scope
from ..._typing import Args, Kwargs
from ..base import Compiler, Job
from . import _private
from ._dynamo_route import DynamoRoute, Unreadable
from ._host import Unmet
from ._plan import MISS, Plan, never, require_ordinary, require_ordinary_state
from ._recording.route import History, RecordingRoute
from ._session import session

MAX_SIGNATURES = 256
#: After this many signatures that Dynamo could not read, it is not asked again.
_MAX_DYNAMO_FAILURES = 3


@dataclass
class Site:
    """What is known about the calls with one signature."""

    history: History = field(default_factory=History)
    obstacle: Obstacle | None = None
    tried_dynamo: bool = False
    has_missed: bool = False


def _is_installed(job: Job) -> bool:
    """Whether the function is library code that was not written with compiling in mind."""
    fn = getattr(job.parameters.fn, "__func__", job.parameters.fn)
    while hasattr(fn, "__wrapped__") and hasattr(fn.__wrapped__, "__globals__"):
        fn = fn.__wrapped__
    scope = getattr(fn, "__globals__", None)
    if scope is None or not is_library_scope(scope) or scope["__name__"].startswith("torch."):
        return False
    imports = [x.__name__ for x in scope.values() if type(x) is ModuleType]
    imports += [x.__module__ or "" for x in scope.values() if type(x) is FunctionType]
    return "xpcompile" not in {name.partition(".")[0] for name in imports}


class TorchCompiler(Compiler):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._dynamo = DynamoRoute(job)
        self._recording = RecordingRoute(job)
        self._dynamo_failures = _MAX_DYNAMO_FAILURES if _is_installed(job) else 0
        self._dynamo_plans: list[Plan] = []
        self._sites: OrderedDict[Hashable, Site] = OrderedDict()
        self._latest: Plan = never

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        plan = self._latest
        try:
            result = MISS if _private.forward_mode_active() else plan(args, kwargs)
        except Exception as error:
            failure = _without_frames(error)
        else:
            return self._search(args, kwargs, plan, None) if result is MISS else result
        return self._search(args, kwargs, plan, failure)

    def _search(self, args: Args, kwargs: Kwargs, tried: Plan, failure: Exception | None) -> Any:
        """Try the plans other than `tried`, which may have ended in `failure`."""
        try:
            site = self._site(args, kwargs)
            if site.obstacle is None or site.history.plans or self._dynamo_plans:
                require_ordinary_state()
        except Obstacle as error:
            obstacle = error.detached()
        else:
            known, first = len(self._dynamo_plans), tried
            for plan in (*self._dynamo_plans, *site.history.plans):
                if failure is not None and not self._may_try_another(tried, failure):
                    break
                if plan is not first:
                    result, new_failure = attempt(plan, args, kwargs)
                    if new_failure is not None:
                        tried, failure = plan, new_failure
                    elif result is not MISS:
                        self._latest, site.history.has_served = plan, True
                        return result
            if failure is not None:
                return self._take_over(site, tried, failure, args, kwargs)
            return self._learn(site, known, args, kwargs)
        return self.fall_back(obstacle, args, kwargs)

    def _may_try_another(self, plan: Plan, failure: Exception) -> bool:
        """Only a recording has other paths to offer, and only while no callback has run."""
        return plan not in self._dynamo_plans and getattr(failure, "replay", None) is None

    def _site(self, args: Args, kwargs: Kwargs) -> Site:
        key = (
            *map(signature_of, args),
            *kwargs,
            *map(signature_of, kwargs.values()),
            torch.is_grad_enabled(),
        )
        site = self._sites.get(key)
        if site is None:
            if len(self._sites) >= MAX_SIGNATURES:
                self._sites.popitem(last=False)
            site = self._sites.setdefault(key, Site())
        return site

    def _take_over(
        self, site: Site, plan: Plan, failure: Exception, args: Args, kwargs: Kwargs
    ) -> Any:
        """Run plain after a graph whose run does not count."""
        if self._may_try_another(plan, failure) and site.obstacle is None:
            return self._record(site, args, kwargs, after_failure=True)
        result = self.job.plain(args, kwargs, getattr(failure, "replay", None))
        if not isinstance(failure, Unmet) and plan in self._dynamo_plans:
            self._dynamo_plans = [other for other in self._dynamo_plans if other is not plan]
            self._latest = never
            site.obstacle = Obstacle(f"its compiled graph failed ({summary(failure)})")
            self.job.ledger.fall_back(site.obstacle)
        return result

    def _learn(self, site: Site, known: int, args: Args, kwargs: Kwargs) -> Any:
        """Serve a call that no plan fits. `known` is how many of Dynamo's plans were tried."""
        if site.obstacle is not None:
            self._latest = never
            return self.fall_back(site.obstacle, args, kwargs)
        if self.job.options.torch.get("disable") or _private.dynamo_config.disable:
            return self.job.plain(args, kwargs)
        try:
            for tensor in arrays_in((args, kwargs)):
                if isinstance(tensor, torch.Tensor):
                    require_ordinary(tensor)
            plan = self._ask_dynamo(site, known, args, kwargs)
        except Obstacle as error:
            obstacle = error.detached()
        else:
            if plan is None:
                return self._record(site, args, kwargs, after_failure=False)
            result, failure = attempt(plan, args, kwargs)
            if failure is not None:
                return self._take_over(site, plan, failure, args, kwargs)
            if result is MISS:
                # Another thread has made that plan for some other call, or its guards never hold.
                site.tried_dynamo, site.has_missed = site.has_missed, True
                return self._search(args, kwargs, plan, None)
            self._latest = plan
            return result
        return self.fall_back(obstacle, args, kwargs)

    def _ask_dynamo(self, site: Site, known: int, args: Args, kwargs: Kwargs) -> Plan | None:
        if site.tried_dynamo or self._dynamo_failures >= _MAX_DYNAMO_FAILURES:
            return None
        with session():
            if len(self._dynamo_plans) > known:
                return self._dynamo_plans[-1]
            if site.obstacle is not None:
                raise site.obstacle.detached()
            if site.tried_dynamo:
                return None
            try:
                self.job.ledger.require_room()
                plan = self._dynamo.compile(args, kwargs)
            except Unreadable as error:
                site.tried_dynamo = True
                self._recording.detour = error.obstacle.detached()
                return None
            except Obstacle as error:
                site.obstacle = error.detached()
                raise
            self._dynamo_plans = [*self._dynamo_plans, plan]
            return plan

    def _record(self, site: Site, args: Args, kwargs: Kwargs, *, after_failure: bool) -> Any:
        first = not site.history.recordings
        result, obstacle = self._recording.run(site.history, args, kwargs, after_failure)
        if first and site.tried_dynamo:
            # Only now is it clear that Dynamo did not just meet the function's own exception.
            self._dynamo_failures += 1 if self._dynamo_plans else _MAX_DYNAMO_FAILURES
        if obstacle is not None:
            site.obstacle = obstacle
            self._latest = never
            self.job.ledger.fall_back(obstacle)
        return result


def attempt(plan: Plan, args: Args, kwargs: Kwargs) -> tuple[Any, Exception | None]:
    try:
        return plan(args, kwargs), None
    except Exception as error:
        return MISS, _without_frames(error)


def _without_frames(error: Exception) -> Exception:
    """A traceback would tie the call's arrays into a cycle with the frame that holds the error."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)

"""Runs one real call under all the watchers, and keeps what is needed to serve another."""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from .... import _context
from ...._errors import Obstacle
from ...._origin import Location
from ...._typing import Args, Kwargs
from ...base import Job
from .. import _private
from .._host import HostCall
from .._ir import Block, Spec, Value
from .._plan import require_ordinary
from .._session import warning_filter
from .engine import RecordingEngine
from .escapes import Escapes
from .guards import Guards
from .interceptor import Interceptor
from .monitor import Monitor
from .recorder import Recorder, as_obstacle
from .state import State
from .template import Template

Tensor = torch.Tensor


@dataclass
class Recording:
    """A finished recording. It holds none of the caller's arrays or instances."""

    block: Block
    #: For each parameter, a guarded variable or a constant tensor; its type; and if it is tracked.
    feeds: list[str | Tensor]
    specs: list[Spec]
    tracked: list[bool]
    strangers: list[Tensor]
    guards: Guards
    result: Template
    host_calls: list[HostCall]
    templates: list[Template]
    path: list[str]
    reads: list[list[Location]]
    torch_warned: bool
    #: What its callbacks changed, and whether by assigning it.
    volatile: dict[str, bool]


def _own_codes(fn: Any) -> set[CodeType]:
    codes = set()
    while fn is not None:
        codes.add(getattr(fn, "__code__", None) or getattr(type(fn).__call__, "__code__", None))
        fn = getattr(fn, "__wrapped__", None) or getattr(fn, "func", None)
    return codes  # type: ignore[return-value]


def _reachable_state(job: Job, args: Args, kwargs: Kwargs) -> State:
    state = State()
    for i, (label, value) in enumerate(job.parameters.named(args, kwargs)):
        state.add(f"args[{i}]" if i < len(args) else f"kwargs[{label!r}]", value, label)
    state.add_function(job.parameters.fn)
    return state


def record(
    job: Job, args: Args, kwargs: Kwargs, adapter: Any = None, original: Recording | None = None
) -> tuple[Any, Recording | Obstacle]:
    """The result of the call, which runs exactly once, and its recording or what prevented one.

    A rehearsal of a NumPy call has a function mode as `adapter`, and that call as `original`.
    """
    try:
        state = _reachable_state(job, args, kwargs)
    except Exception as error:
        obstacle = as_obstacle(error).detached()
    else:
        return _Session(job, state, args, kwargs).run(
            adapter, original.volatile if original else {}
        )
    return job.plain(args, kwargs), obstacle


class _Session:
    def __init__(self, job: Job, state: State, args: Args, kwargs: Kwargs) -> None:
        self.job, self.state, self.args, self.kwargs = job, state, args, kwargs
        self.before = self._tensors()

    def _tensors(self) -> dict[str, tuple[Any, ...]]:
        return {
            fact.name: (
                fact.value.requires_grad,
                fact.value.layout == torch.strided and Spec.of(fact.value),
            )
            for fact in self.state.facts
            if isinstance(fact.value, Tensor)
        }

    def run(self, adapter: Any, volatile: dict[str, bool]) -> tuple[Any, Recording | Obstacle]:
        needs_grad = torch.is_grad_enabled() and any(grad for grad, _ in self.before.values())
        recorder = Recorder(self.state, sys._getframe(), needs_grad=needs_grad)
        escapes = Escapes(recorder, _own_codes(self.job.parameters.fn))
        interceptor, monitor = Interceptor(recorder, escapes), Monitor(recorder, escapes)
        engine = RecordingEngine(recorder, monitor, Tensor.numpy if adapter else Tensor.detach)
        settings = _private.GlobalStateGuard()
        self.job.ledger.plain_runs += 1
        try:
            with ExitStack() as stack:
                stack.enter_context(_without_autocast_cache())
                stack.enter_context(_context.changed(engine=engine, xp=self.job.xp))
                stack.enter_context(warning_filter(monitor.on_warning))
                stack.enter_context(recorder.watching(interceptor))
                stack.enter_context(adapter or ExitStack())
                stack.enter_context(monitor.watching())
                result = self.job.fn(*self.args, **self.kwargs)
            if recorder.obstacle is not None:
                return result, recorder.obstacle
            try:
                engine.require_pure()
                after = self._tensors()
                if not settings.check() or any(
                    self.before.get(n, x) != x for n, x in after.items()
                ):
                    raise Obstacle("it changes a setting of torch, or the type of an argument")
                for fact in [fact for fact in self.state.facts if fact.label in volatile]:
                    self.state.forget(fact, volatile[fact.label])
                return result, self._finish(result, interceptor, monitor, dict(engine.volatile))
            except Exception as error:
                return result, as_obstacle(error).detached()
        finally:
            # These refer to each other, and would hold the call's arrays until a collection.
            for part in (recorder, escapes, interceptor, monitor, self.state):
                vars(part).clear()
            vars(engine).update(recorder=None, monitor=None)

    def _finish(
        self, result: Any, interceptor: Interceptor, monitor: Monitor, volatile: dict[str, bool]
    ) -> Recording:
        recorder = interceptor.recorder
        state, outputs = self.state, recorder.root.results
        numbers = {id(number): copy for number, copy, _ in interceptor.returned}
        whole = [copy for _, copy, is_result in interceptor.returned if is_result]

        def output(value: Value) -> str:
            outputs.extend([value] * (value not in outputs))
            return f"t[{outputs.index(value)}]"

        def special(item: Any) -> str | None:
            if isinstance(item, Tensor):
                if (
                    item.requires_grad
                    and not recorder.needs_grad
                    and item.is_leaf == (state.fact_of(item) is None)
                ):
                    raise Obstacle("it creates a tensor that requires grad")
                if vars(item) and state.fact_of(item) is None:
                    raise Obstacle("it sets an attribute on a tensor")
                return output(recorder.value_of(item))
            copy = numbers.get(id(item))
            if copy is not None and (
                isinstance(item, (float, complex)) or (item is result and whole == [copy])
            ):
                return f"{type(item).__name__}({output(copy)}.item())"
            return None

        template = Template(result, state, special)
        for number, copy, _ in interceptor.returned:
            if copy not in outputs:
                recorder.pin(copy, number)
        monitor.add_settings(state)
        tensors = {fact.name: fact.value for fact in state.facts if isinstance(fact.value, Tensor)}
        for tensor in (*tensors.values(), *recorder.strangers):
            require_ordinary(tensor)
        if not all(feed in tensors for feed in recorder.feeds if isinstance(feed, str)):
            raise Obstacle("it reads an array that a callback replaces")
        if any(x.requires_grad for x in recorder.strangers) and torch.is_grad_enabled():
            raise Obstacle("it uses a tensor that requires grad and that cannot be guarded")
        fed = [tensors[feed] if isinstance(feed, str) else feed for feed in recorder.feeds]
        return Recording(
            recorder.root,
            recorder.feeds,
            [Spec.of(tensor) for tensor in fed],
            [recorder.needs_grad and tensor.requires_grad for tensor in fed],
            recorder.strangers,
            Guards(state, len(self.args), list(self.kwargs)),
            template,
            recorder.host_calls,
            [template, *recorder.templates],
            recorder.path,
            recorder.reads,
            monitor.torch_warned,
            volatile,
        )


@contextmanager
def _without_autocast_cache() -> Any:
    """A cast from the cache would look like a constant."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)

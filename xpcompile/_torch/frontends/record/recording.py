"""Runs one real call under all the watchers, and keeps what is needed to serve another."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import CodeType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xpcompile._core import context
from xpcompile._core.aliases import Args, Kwargs
from xpcompile._core.errors import Obstacle
from xpcompile._core.job import Job
from xpcompile._core.origin import Location
from xpcompile._torch.executors.session import warning_filter
from xpcompile._torch.frontends.record.engine import RecordingEngine
from xpcompile._torch.frontends.record.escapes import Escapes
from xpcompile._torch.frontends.record.interceptor import Interceptor
from xpcompile._torch.frontends.record.monitor import Monitor
from xpcompile._torch.frontends.record.obstacles import as_obstacle
from xpcompile._torch.frontends.record.recorder import Recorder
from xpcompile._torch.ir.blocks import Spec, Value
from xpcompile._torch.ir.expressions import (
    Constant,
    Expression,
    Local,
    Variable,
    call,
    equal,
    item,
    method,
)
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.guards import Guard
from xpcompile._torch.ir.template import Template, hole
from xpcompile._torch.runtime.host import HostCall
from xpcompile._torch.runtime.plan import Guards, Serve
from xpcompile._torch.runtime.surroundings import Layout, Settings, require_ordinary
from xpcompile._torch.state import templates
from xpcompile._torch.state.walk import State


@dataclass
class Recording:
    """A finished recording. It holds none of the caller's arrays or instances."""

    graph: Graph
    guards: Guards
    #: For each parameter of the graph, a variable of the guards or a constant tensor, and its type.
    inputs: list[Variable | Constant]
    layouts: list[Layout]
    #: Those of the constants that are older than the call, but that the guards cannot reach.
    unguarded: list[Tensor]
    result: Template
    host_calls: list[HostCall]
    #: What the user calls the things that are guarded.
    labels: list[str]
    #: The values that Python has read from the data, and where it read them.
    path: list[str]
    reads: list[list[Location]]
    torch_warned: bool
    #: What its callbacks changed, and whether by assigning it.
    volatile: dict[str, bool]
    #: Makes what serves the user's call of what serves the recorded one.
    adapt: Callable[[Serve], Serve] = lambda serve: serve


def _own_codes(fn: object) -> set[CodeType]:
    codes = []
    while fn is not None:
        codes.append(getattr(fn, "__code__", None) or getattr(type(fn).__call__, "__code__", None))
        fn = getattr(fn, "__wrapped__", None) or getattr(fn, "func", None)
    return set(filter(None, codes))


def _reachable_state(job: Job, args: Args, kwargs: Kwargs) -> State:
    state = State()
    for i, (label, value) in enumerate(job.parameters.named(args, kwargs)):
        source = item(Local("args"), i) if i < len(args) else item(Local("kwargs"), label)
        state.add(source, value, label)
    state.add_function(job.parameters.fn)
    return state


def record(
    job: Job,
    args: Args,
    kwargs: Kwargs,
    adapter: TorchFunctionMode | None = None,
    original: Recording | None = None,
) -> tuple[object, Recording | Obstacle]:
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
        self.settings, self.types = Settings.now(), self._types()

    def _tensors(self) -> dict[str, Tensor]:
        return {
            fact.name: fact.value for fact in self.state.facts if isinstance(fact.value, Tensor)
        }

    def _types(self) -> dict[str, tuple[bool, Spec | None]]:
        return {
            name: (x.requires_grad, Spec.of(x) if x.layout == torch.strided else None)
            for name, x in self._tensors().items()
        }

    def run(
        self, adapter: TorchFunctionMode | None, volatile: Mapping[str, bool]
    ) -> tuple[object, Recording | Obstacle]:
        needs_grad = self.settings.grad and any(grad for grad, _ in self.types.values())
        recorder = Recorder(self.state, sys._getframe(), needs_grad=needs_grad)
        escapes = Escapes(recorder, _own_codes(self.job.parameters.fn))
        interceptor, monitor = Interceptor(recorder, escapes), Monitor(recorder, escapes)
        engine = RecordingEngine(recorder, monitor, Tensor.numpy if adapter else Tensor.detach)
        self.job.ledger.plain_runs += 1
        try:
            with (
                _without_autocast_cache(),
                context.changed(engine=engine, xp=self.job.xp),
                warning_filter(monitor.on_warning),
                recorder.watching(interceptor),
                adapter or ExitStack(),
                monitor.watching(),
            ):
                result = self.job.fn(*self.args, **self.kwargs)
            if recorder.obstacle is not None:
                return result, recorder.obstacle
            try:
                engine.require_pure()
                if self.settings != Settings.now() or any(
                    self.types.get(name, now) != now for name, now in self._types().items()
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

    def _template(self, result: object, interceptor: Interceptor) -> Template:
        """The template of the call's result. Its tensors become the results of the graph."""
        recorder = interceptor.recorder
        state, outputs = self.state, recorder.root.results
        numbers = {id(number): copy for number, copy, _ in interceptor.returned}
        whole = [copy for _, copy, is_result in interceptor.returned if is_result]

        def output(value: Value) -> Expression:
            if value not in outputs:
                outputs.append(value)
            return hole(outputs.index(value))

        def special(x: object) -> Expression | None:
            if isinstance(x, Tensor):
                is_new = state.fact_of(x) is None
                if x.requires_grad and not recorder.needs_grad and x.is_leaf == is_new:
                    raise Obstacle("it creates a tensor that requires grad")
                if vars(x) and is_new:
                    raise Obstacle("it sets an attribute on a tensor")
                return output(recorder.value_of(x))
            copy = numbers.get(id(x))
            if copy is not None and (
                isinstance(x, (float, complex)) or (x is result and whole == [copy])
            ):
                return call(type(x), method(output(copy), "item"))
            return None

        template = Template(templates.spell(result, state, special))
        for number, copy, _ in interceptor.returned:
            if copy not in outputs:
                recorder.pin(copy, number)
        return template

    def _guards(self) -> Guards:
        shape = equal(call(len, Local("args")), len(self.args))
        keywords = equal(call(list, Local("kwargs")), list(self.kwargs))
        python = Guard("the number of arguments", (shape, keywords)), *self.state.guards()
        # A tensor that has come up before is guarded as being that one.
        firsts = [x for x in self.state.facts if isinstance(x.value, Tensor) and not x.conditions]
        return Guards(python, tuple((x.name, Layout.of(x.value)) for x in firsts), self.settings)

    def _finish(
        self, result: object, interceptor: Interceptor, monitor: Monitor, volatile: dict[str, bool]
    ) -> Recording:
        recorder = interceptor.recorder
        template = self._template(result, interceptor)
        monitor.add_settings(self.state)
        guards, tensors = self._guards(), self._tensors()
        for tensor in recorder.unguarded:
            require_ordinary(tensor)
            if tensor.requires_grad and self.settings.grad:
                raise Obstacle("it uses a tensor that requires grad and that cannot be guarded")
        if not all(feed in tensors for feed in recorder.feeds if isinstance(feed, str)):
            raise Obstacle("it reads an array that a callback replaces")
        fed = [tensors[feed] if isinstance(feed, str) else feed for feed in recorder.feeds]
        pairs = zip(recorder.root.params, fed, strict=True)
        tracked = [param for param, x in pairs if x.requires_grad and self.settings.grad]
        return Recording(
            Graph(recorder.root, frozenset(tracked)),
            guards,
            [
                Variable(feed) if isinstance(feed, str) else Constant(feed)
                for feed in recorder.feeds
            ],
            [Layout.of(tensor) for tensor in fed],
            recorder.unguarded,
            template,
            recorder.host_calls,
            self.state.labels(),
            recorder.path,
            recorder.reads,
            monitor.torch_warned,
            volatile,
        )


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """A cast from the cache would look like a constant."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)

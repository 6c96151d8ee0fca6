"""The object behind a decorated function, which sends each call to its library's dispatcher."""

import time
import uuid
import weakref
from collections import deque
from typing import Any

import numpy as np

from xpcompile._api import transfer
from xpcompile._api.control import active_engine
from xpcompile._api.libraries import frontend_for
from xpcompile._api.namespace import extend
from xpcompile._core.dispatch.dispatcher import Dispatcher
from xpcompile._core.function import context, reasons
from xpcompile._core.function.arguments import Parameters, are_flat, has_containers
from xpcompile._core.function.job import Job
from xpcompile._core.function.options import ENVIRONMENT, MODE_KEY, Options, current_mode
from xpcompile._core.function.stats import RunningStats
from xpcompile._core.util.aliases import Args, Function, Kwargs, Namespace

FUNCTIONS: "weakref.WeakSet[CompiledFunction]" = weakref.WeakSet()
#: The stats of the last functions that were called and then garbage collected, for `report`.
RETIRED: deque[RunningStats] = deque(maxlen=256)
_MAX_CACHED_CALLS = 64
_current, _now = context.CURRENT.get, time.perf_counter


class CompiledFunction:
    """A decorated function's options and stats, and its `Dispatcher` for each array library."""

    def __init__(
        self, fn: Function, options: Options, has_own_xp: bool = False, token: str | None = None
    ) -> None:
        self.fn = fn
        self.options = options
        self.has_own_xp = has_own_xp
        self.parameters = Parameters(fn, has_own_xp=has_own_xp)
        self.stats = RunningStats(fn, options)
        self._token = token
        self._dispatchers: dict[Namespace, Dispatcher] = {}
        #: A trie from argument types and keywords to the dispatcher, which is under ``None``.
        #: If there are containers, it is under `are_flat`, which has to hold.
        self._by_types: dict[object, Any] = {}
        self._cached_calls = 0
        FUNCTIONS.add(self)
        weakref.finalize(self, _retire, self.stats).atexit = False

    def __reduce__(self) -> tuple[object, ...]:
        self._token = self._token or uuid.uuid4().hex
        return _restore, (self._token, self.fn, self.options, self.has_own_xp)

    def clear(self) -> None:
        """Drop all graphs and remembered failures."""
        self._dispatchers, self._by_types, self._cached_calls = {}, {}, 0
        self.stats.forget()

    def dispatchers(self) -> list[Dispatcher]:
        """Return the dispatcher of each array library that the function has been called with."""
        return list(self._dispatchers.values())

    def call(self, args: Args, kwargs: Kwargs) -> object:
        """Serve a call through the dispatcher for its array library."""
        # This is most of what a NumPy call pays. Walking a trie is quicker than hashing a tuple.
        node = self._by_types
        try:
            for value in args:
                node = node[type(value)]
            if kwargs:
                for name in kwargs:
                    node = node[name][type(kwargs[name])]
            dispatcher = node.get(None)
            if dispatcher is None and are_flat((*args, *kwargs.values()) if kwargs else args):
                dispatcher = node[are_flat]
        except KeyError:
            dispatcher = None
        if dispatcher is None:
            dispatcher, args, kwargs = self.resolve(args, kwargs)
        if _current() is not context.DEFAULT or MODE_KEY in ENVIRONMENT:
            return self._call_in_context(dispatcher, args, kwargs)
        if dispatcher.is_direct:
            self.stats.direct += 1
            return dispatcher.fn(*args, **kwargs)
        self.stats.dispatched += 1
        if (until := dispatcher.backoff.quiet_until) and _now() < until:
            return dispatcher.run_quietly(args, kwargs)
        return dispatcher.run(args, kwargs)

    def _call_in_context(self, dispatcher: Dispatcher, args: Args, kwargs: Kwargs) -> object:
        """Serve a call under a mode, or inside another call. A trace or replay inlines it."""
        if active_engine() is not None or _current().replay is not None:
            return dispatcher.job.plain(args, kwargs)
        self.stats.dispatched += 1
        if current_mode() == "off":
            return dispatcher.job.plain_because(reasons.SWITCHED_OFF, args, kwargs)
        return dispatcher.run(args, kwargs)

    def inline(self, args: Args, kwargs: Kwargs) -> object:
        """Make the call in a way that Dynamo can trace, inside a function that it is compiling."""
        from xpcompile._api import inlined

        given, args, kwargs = self.parameters.split(args, kwargs)
        xp = inlined.namespace(self.fn, given, (args, kwargs))
        return self.parameters.bind(xp)(*args, **kwargs)

    def resolve(self, args: Args, kwargs: Kwargs) -> tuple[Dispatcher, Args, Kwargs]:
        """Return the dispatcher that a call belongs to, and its arguments without ``xp``."""
        given, rest, keywords = self.parameters.split(args, kwargs)
        xp = extend(self._namespace(rest, keywords) if given is None else given)
        dispatcher = self._dispatchers.get(xp)
        if dispatcher is None:
            fn = self.parameters.bind(xp)
            job = Job(self.parameters, xp, fn, self.options, self.stats)
            dispatcher = self._dispatchers.setdefault(xp, Dispatcher(job, frontend_for))
        if rest is args and keywords is kwargs and self._cached_calls < _MAX_CACHED_CALLS:
            self._cache_by_types(dispatcher, args, kwargs)
        return dispatcher, rest, keywords

    def _cache_by_types(self, dispatcher: Dispatcher, args: Args, kwargs: Kwargs) -> None:
        values = *args, *kwargs.values()
        if not (are_flat(values) and self.parameters.types_decide(values)):
            return
        self._cached_calls += 1
        node = self._by_types
        for key in (*map(type, args), *(x for k, v in kwargs.items() for x in (k, type(v)))):
            node = node.setdefault(key, {})
        node[are_flat if has_containers(values) else None] = dispatcher

    def _namespace(self, args: Args, kwargs: Kwargs) -> Namespace:
        """Return the namespace of the arguments, or NumPy if they have no arrays."""
        xp = self.parameters.only_namespace(args, kwargs)
        if xp is not None:
            return xp
        found = self.parameters.namespaces(args, kwargs)
        if len(found) > 1:
            if self.parameters.takes_xp:
                (one, (first, _)), (other, (second, _)), *_ = found.items()
                raise TypeError(
                    f"{self.stats.name} got arrays of two libraries: {first!r} is from {one} and "
                    f"{second!r} is from {other}. Convert one of them, for example with xp.asarray."
                )
            found.pop("numpy", None)
        return next((xp for _, xp in found.values()), np)


def _retire(stats: RunningStats) -> None:
    """Keep the counts of a function that has been garbage collected, for `report`."""
    if stats.dispatched or stats.direct:
        stats.forget()
        stats.options = Options()  # A backend may hold on to much.
        RETIRED.append(stats)


def _restore(
    token: str, fn: Function, options: Options, has_own_xp: bool = False
) -> CompiledFunction:
    return transfer.arrive(token, fn, lambda: CompiledFunction(fn, options, has_own_xp, token))

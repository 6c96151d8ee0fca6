"""What stands behind a decorated function: it sends each call to its library's compiler."""

import time
import uuid
import weakref
from typing import Any

import numpy as np

from xpcompile._api import transfer
from xpcompile._api.control import active_engine
from xpcompile._api.libraries import compiler_for
from xpcompile._api.namespace import extend
from xpcompile._core import context
from xpcompile._core.aliases import Args, Function, Kwargs, Namespace
from xpcompile._core.arguments import Parameters
from xpcompile._core.job import Job
from xpcompile._core.ledger import Ledger
from xpcompile._core.options import ENVIRONMENT, MODE_KEY, Options, current_mode
from xpcompile._core.resolver import library_of

RUNTIMES: "weakref.WeakSet[Runtime]" = weakref.WeakSet()
_MAX_SHORTCUTS = 64
_current = context.CURRENT.get


class _Target:
    """One function on one library, with the quickest way to run it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.fn = job.fn
        #: Plain NumPy needs no context: it is what control flow assumes anyway.
        self.direct = library_of(job.xp) == "numpy" and job.options.numpy == "plain"
        self.run: Function = self._warm_up if job.options.when == "hot" else self._start
        self._spent = 0.0
        self._cost = _expected_cost(job) if job.options.when == "hot" else 0.0

    def _start(self, args: Args, kwargs: Kwargs) -> object:
        # Threads that race here must all end up with the same compiler.
        compiler = vars(self).setdefault("_compiler", compiler_for(self.job))
        self.run = compiler.run if compiler else self.job.plain
        return self.run(args, kwargs)

    def _warm_up(self, args: Args, kwargs: Kwargs) -> object:
        # Compiling once the plain calls have cost as much as a compile is never more than twice
        # as slow as the better of never compiling and compiling at once.
        if self._spent >= self._cost:
            return self._start(args, kwargs)
        started = time.perf_counter()
        try:
            return self.job.plain(args, kwargs)
        finally:
            self._spent += time.perf_counter() - started


def _expected_cost(job: Job) -> float:
    """Seconds for a compile with a warm disk cache. Most of the first goes to loading Inductor."""
    if job.xp.__name__ == "jax.numpy":
        return 0.1
    return 1.5 if any(runtime.ledger.compiles for runtime in list(RUNTIMES)) else 4.0


class Runtime:
    def __init__(self, fn: Function, options: Options, token: str | None = None) -> None:
        self.fn = fn
        self.options = options
        self.parameters = Parameters(fn)
        self.ledger = Ledger(fn, options)
        self._token = token
        self._targets: dict[Namespace, _Target] = {}
        #: The target by the type of each argument in turn, where those are enough to tell.
        self._by_types: dict[type | str | None, Any] = {}
        self._shortcuts = 0
        RUNTIMES.add(self)

    def __reduce__(self) -> tuple[object, ...]:
        self._token = self._token or uuid.uuid4().hex
        return _restore, (self._token, self.fn, self.options)

    def clear(self) -> None:
        self._targets, self._by_types, self._shortcuts = {}, {}, 0
        self.ledger.forget()

    def call(self, args: Args, kwargs: Kwargs) -> object:
        # This is most of what a NumPy call pays. Walking a tree is quicker than hashing a tuple.
        node = self._by_types
        try:
            for value in args:
                node = node[type(value)]
            if kwargs:
                for name in kwargs:
                    node = node[name][type(kwargs[name])]
            target = node[None]
        except KeyError:
            target = None
        if target is None:
            target, args, kwargs = self.resolve(args, kwargs)
        if _current() is not context.DEFAULT or MODE_KEY in ENVIRONMENT:
            return self._call_in_context(target, args, kwargs)
        self.ledger.calls += 1
        if target.direct:
            return target.fn(*args, **kwargs)
        return target.run(args, kwargs)

    def _call_in_context(self, target: _Target, args: Args, kwargs: Kwargs) -> object:
        if active_engine() is not None or _current().replay is not None:
            return target.job.plain(args, kwargs)
        self.ledger.calls += 1
        if current_mode() == "off":
            return target.job.plain(args, kwargs)
        return target.run(args, kwargs)

    def inline(self, args: Args, kwargs: Kwargs) -> object:
        """The call as Dynamo sees it, inside another function that is being compiled."""
        from xpcompile._api import inlined

        given, args, kwargs = self.parameters.split(args, kwargs)
        xp = inlined.namespace(self.fn, given, (args, kwargs))
        return self.parameters.bind(xp)(*args, **kwargs)

    def resolve(self, args: Args, kwargs: Kwargs) -> tuple[_Target, Args, Kwargs]:
        """The target that a call belongs to, and its arguments without ``xp``."""
        given, rest, keywords = self.parameters.split(args, kwargs)
        xp = extend(self._namespace(rest, keywords) if given is None else given)
        target = self._targets.get(xp)
        if target is None:
            fn = self.parameters.bind(xp)
            job = Job(self.parameters, xp, fn, self.options, self.ledger, extend)
            target = self._targets.setdefault(xp, _Target(job))
        if rest is args and keywords is kwargs and self._shortcuts < _MAX_SHORTCUTS:
            self._add_shortcut(target, args, kwargs)
        return target, rest, keywords

    def _add_shortcut(self, target: _Target, args: Args, kwargs: Kwargs) -> None:
        if not self.parameters.types_decide((*args, *kwargs.values())):
            return
        self._shortcuts += 1
        node = self._by_types
        for key in (*map(type, args), *(x for k, v in kwargs.items() for x in (k, type(v)))):
            node = node.setdefault(key, {})
        node[None] = target

    def _namespace(self, args: Args, kwargs: Kwargs) -> Namespace:
        xp = self.parameters.only_namespace(args, kwargs)
        if xp is not None:
            return xp
        found = self.parameters.namespaces(args, kwargs)
        if len(found) > 1:
            if self.parameters.takes_xp:
                (one, (first, _)), (other, (second, _)), *_ = found.items()
                raise TypeError(
                    f"{self.ledger.name} got arrays of two libraries: {first!r} is from {one} and "
                    f"{second!r} is from {other}. Convert one of them, for example with xp.asarray."
                )
            found.pop("numpy", None)
        return next((xp for _, xp in found.values()), np)


def _restore(token: str, fn: Function, options: Options) -> Runtime:
    return transfer.arrive(token, fn, lambda: Runtime(fn, options, token))

"""What stands behind a decorated function: it sends each call to its library's compiler."""

import time
import weakref
from collections.abc import Hashable
from types import ModuleType
from typing import Any

import numpy as np

from . import _context, _transfer
from ._arguments import Parameters, counts_as_array, items_of
from ._backends import compiler_for
from ._backends.base import Job
from ._config import ENVIRONMENT, MODE_KEY, Options, current_mode
from ._control import active_engine
from ._events import Ledger
from ._namespace import library_of
from ._typing import Args, Function, Kwargs, Namespace
from ._xp import extend

RUNTIMES: "weakref.WeakSet[Runtime]" = weakref.WeakSet()
_MAX_SHORTCUTS = 64
_current = _context.CURRENT.get


class _Target:
    """One function on one library, with the quickest way to run it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.fn = job.fn
        #: Plain NumPy needs no context: it is what control flow assumes anyway.
        self.direct = library_of(job.xp) == "numpy" and job.options.numpy == "plain"
        self.run: Function = self._warm_up if job.options.when == "hot" else self._start
        self._spent = 0.0

    def _start(self, args: Args, kwargs: Kwargs) -> Any:
        # Threads that race here must all end up with the same compiler.
        compiler = vars(self).setdefault("_compiler", compiler_for(self.job))
        self.run = compiler.run if compiler else self.job.plain
        return self.run(args, kwargs)

    def _warm_up(self, args: Args, kwargs: Kwargs) -> Any:
        # Compiling once the plain calls have cost as much as a compile is never more than twice
        # as slow as the better of never compiling and compiling at once.
        if self._spent >= _expected_cost(self.job):
            return self._start(args, kwargs)
        started = time.perf_counter()
        try:
            return self.job.plain(args, kwargs)
        finally:
            self._spent += time.perf_counter() - started


def _expected_cost(job: Job) -> float:
    """Seconds for a first compile, near the low end of what is measured."""
    return 0.1 if job.xp.__name__ == "jax.numpy" else 2.0


class Runtime:
    def __init__(self, fn: Function, options: Options, token: str | None = None) -> None:
        self.fn = fn
        self.options = options
        self.parameters = Parameters(fn)
        self.ledger = Ledger(fn, options)
        self._token = token
        self._targets: dict[Namespace, _Target] = {}
        #: The target by the types of the arguments, where those are enough to tell.
        self._shortcuts: dict[Hashable, _Target] = {}
        RUNTIMES.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        self._token = self._token or _transfer.new_token()
        return _restore, (self._token, self.fn, self.options)

    def clear(self) -> None:
        self._targets, self._shortcuts = {}, {}
        self.ledger.forget()

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        if kwargs:
            types = (*map(type, args), *kwargs, *map(type, kwargs.values()))
        else:
            types = (*map(type, args),)
        target = self._shortcuts.get(types)
        if target is None:
            target, args, kwargs = self._resolve(types, args, kwargs)
        if _current() is not _context.DEFAULT or MODE_KEY in ENVIRONMENT:
            return self._call_in_context(target, args, kwargs)
        self.ledger.calls += 1
        if target.direct:
            return target.fn(*args, **kwargs)
        return target.run(args, kwargs)

    def _call_in_context(self, target: _Target, args: Args, kwargs: Kwargs) -> Any:
        if active_engine() is not None or _current().replay is not None:
            return target.job.plain(args, kwargs)
        self.ledger.calls += 1
        if current_mode() == "off":
            return target.job.plain(args, kwargs)
        return target.run(args, kwargs)

    def inline(self, args: Args, kwargs: Kwargs) -> Any:
        """The call as Dynamo sees it, inside another function that is being compiled."""
        from ._xp_torch import xp

        _, args, kwargs = self.parameters.split(args, kwargs)
        return self.parameters.bind(xp)(*args, **kwargs)

    def job(self, args: Args, kwargs: Kwargs) -> tuple[Job, Args, Kwargs]:
        """The job that a call belongs to, and its arguments without ``xp``."""
        target, args, kwargs = self._resolve(None, args, kwargs)
        return target.job, args, kwargs

    def _resolve(self, types: Hashable, args: Args, kwargs: Kwargs) -> tuple[_Target, Args, Kwargs]:
        given, rest, keywords = self.parameters.split(args, kwargs)
        xp = extend(self._namespace(rest, keywords) if given is None else given)
        target = self._targets.get(xp)
        if target is None:
            parameters = self.parameters
            job = Job(
                parameters,
                xp,
                parameters.bind(xp),
                self.options,
                self.ledger,
                lambda other: parameters.bind(extend(other)),
            )
            target = self._targets.setdefault(xp, _Target(job))
        values = (*args, *kwargs.values())
        if (
            rest is args
            and keywords is kwargs
            and len(self._shortcuts) < _MAX_SHORTCUTS
            and any(map(counts_as_array, values))
            and all(items_of(v) is None and not isinstance(v, ModuleType) for v in values)
        ):
            self._shortcuts[types] = target
        return target, rest, keywords

    def _namespace(self, args: Args, kwargs: Kwargs) -> Namespace:
        found = self.parameters.namespaces(args, kwargs)
        if len(found) > 1:
            if self.parameters.takes_xp:
                (one, (first, _)), (other, (second, _)), *_ = found.items()
                raise TypeError(
                    f"{self.ledger.name} got arrays of two libraries: {first!r} is from {one} and "
                    f"{second!r} is from {other}. Convert one of them, for example with xp.asarray."
                )
            found.pop("numpy", None)
        for _, xp in found.values():
            return xp
        engine = active_engine()
        return np if engine is None else engine.xp


def _restore(token: str, fn: Function, options: Options) -> Runtime:
    return _transfer.arrive(token, fn, lambda: Runtime(fn, options, token))

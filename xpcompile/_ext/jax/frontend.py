"""The frontend for JAX's arrays. XLA compiles quickly, so every call waits for its graph."""

import functools
import threading
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from xpcompile._core.dispatch.config import Config
from xpcompile._core.dispatch.frontend import Attempt, Executable, Frontend, Why
from xpcompile._core.function import reasons
from xpcompile._core.function.arguments import signature_of
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.context import Replay
from xpcompile._core.function.job import Job
from xpcompile._core.function.numbers import numbers_among, unpacked
from xpcompile._core.function.stats import SAVING_PER_OPERATION, Summary
from xpcompile._core.state.objects import Tree
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure
from xpcompile._ext.jax import options
from xpcompile._ext.jax.arguments import holds_tracers, is_tracer, may_hold_arrays, named_objects
from xpcompile._ext.jax.engine import is_staging
from xpcompile._ext.jax.executable import SETTINGS, Jitted, linked
from xpcompile._ext.jax.inlined import inline
from xpcompile._ext.jax.trace import JaxTrace

#: A callback may set a flag once. After this many graphs, it is taken to keep changing it.
_MAX_CONFLICTS = 3


class JaxFrontend(Frontend):
    """Tells the dispatcher how to key and trace calls on JAX's arrays."""

    has_dynamic_sizes = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        options.validate(job)
        self._named, self._lock = named_objects(job.parameters.fn), threading.RLock()
        #: One for each graph whose callbacks have changed something that the function reads.
        self.conflicts: list[Failure] = []

    # The state of JAX

    def is_bypassed(self) -> bool:
        return self.why_plain() is not None

    def why_plain(self) -> Why | None:
        config: Any = jax.config
        if config.jax_disable_jit:
            return reasons.SWITCHED_OFF
        return reasons.STRICT_ERRORS if config.jax_debug_nans or config.jax_debug_infs else None

    def always_waits(self) -> bool:
        return True

    def mode(self) -> Hashable:
        return SETTINGS(jax.config)

    # Calls

    def tree(self, args: Args, kwargs: Kwargs, config: Config) -> Tree:
        return self.tree_of(unpacked([*args, *kwargs.values()]))

    def tree_of(self, values: list[object]) -> Tree:
        """Take some arguments apart, except for objects that the function can reach by name."""
        return Tree(
            values, lambda x: x is values or (id(x) not in self._named and may_hold_arrays(x))
        )

    def signature(self, args: Args, kwargs: Kwargs, config: Config) -> Hashable:
        tree = self.tree(args, kwargs, config)
        if any(map(is_tracer, tree.leaves)) or is_staging():
            return reasons.TRANSFORMED
        return *kwargs, tree.structure, *map(signature_of, tree.leaves)

    def why_unfit(self, args: Args, kwargs: Kwargs) -> Why | None:
        if len(self.conflicts) >= _MAX_CONFLICTS:
            return self.conflicts[-1]
        return reasons.TRANSFORMED if holds_tracers(self.job, args, kwargs) else None

    def with_own_constants(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Return a call with copies of its NumPy arrays, of which JAX can have cached nothing."""
        tree = self.tree_of([args, kwargs])
        arrays = (x for x in tree.leaves if type(x) is np.ndarray and id(x) not in self._named)
        copies = {id(x): x.copy("K") for x in arrays if x.flags.forc}
        new = {i: copies[id(x)] for i, x in enumerate(tree.leaves) if id(x) in copies}
        args, kwargs = tree.with_leaves(new)
        return args, kwargs

    def plain(self, why: Why, args: Args, kwargs: Kwargs, replay: Replay | None) -> object:
        if why is reasons.TRANSFORMED:
            return inline(self.job, args, kwargs)
        return super().plain(why, args, kwargs, replay)

    # Tracing and compiling

    def attempt(
        self, args: Args, kwargs: Kwargs, config: Config, meter: Meter, *, waits: bool
    ) -> Attempt:
        return JaxAttempt(self, args, kwargs, config)

    def lock(self) -> AbstractContextManager[object]:
        return self._lock


class JaxAttempt(Attempt):
    """Traces and compiles one call, without running it plain first."""

    def __init__(self, frontend: JaxFrontend, args: Args, kwargs: Kwargs, config: Config) -> None:
        args, kwargs = self._call = frontend.with_own_constants(args, kwargs)
        self._job, self._refuse = frontend.job, frontend.conflicts.append
        self._tree, self._floats = frontend.tree(args, kwargs, config), frontend.global_floats
        values = unpacked([*args, *kwargs.values()])
        # The leaves of an argument come after those of the arguments before it.
        self._static = {
            (position, None)
            for i in options.arguments_in(self._job, args, kwargs, "static")
            for position in range(*(len(frontend.tree_of(values[:n]).leaves) for n in (i, i + 1)))
        }

    def trace(self, config: Config) -> Executable:
        job, stats = self._job, self._job.stats
        stats.require_room()
        trace = self._checked_trace(config)
        self._floats.add(trace.prologue.floats())
        with stats.compiling(
            job.describe(*self._call), "an object that it gets or reads has changed"
        ):
            jitted = Jitted(job, *self._call, trace, has_loop=bool(config.loops))
        for specialization in trace.number_prologue.specializations[:1]:
            stats.specialized = specialization.failure()
        size, callbacks = len(trace.jaxpr.eqns), ["callback"] if trace.callbacks else []
        stats.graph = Summary("jax.jit", size, trace.labels, callbacks, str(trace.jaxpr))
        return Executable(
            linked(trace, jitted, self._refuse), size * SAVING_PER_OPERATION, has_all_paths=True
        )

    def _checked_trace(self, config: Config) -> JaxTrace:
        """Trace with real numbers, and then again with proxies if any numbers are dynamic."""
        trace = functools.partial(JaxTrace, self._job, *self._call, self._tree, config)
        exact, dynamic = trace(frozenset()), config.dynamic
        if config.loops and config.all_numbers:  # A tolerance or a limit is likely to change.
            dynamic |= numbers_among(self._tree.leaves) - config.static
        if not (dynamic := dynamic - self._static):
            return exact
        symbolic = trace(dynamic)
        symbolic.require_like(exact)
        return symbolic

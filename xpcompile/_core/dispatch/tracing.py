"""What the frontends for tensors and for NumPy's arrays share: both trace a real call.

They connect the dispatcher to the tracer and the caches. Nothing here imports torch unless the
caller waits, or has set one of its stances.
"""

import sys
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace

from xpcompile._core.backend.options import TorchOptions, call_torch_compile, default_backend
from xpcompile._core.backend.session import require_compiler, session
from xpcompile._core.cache.graphs import GraphCache
from xpcompile._core.cache.local import LocalGraphs
from xpcompile._core.dispatch.candidates import Candidate
from xpcompile._core.dispatch.config import Config
from xpcompile._core.dispatch.frontend import Attempt, Executable, Frontend, Why, weakly
from xpcompile._core.dispatch.timings import ValidationResult
from xpcompile._core.dispatch.validation import Validation
from xpcompile._core.function import reasons
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.job import Job
from xpcompile._core.function.stats import SAVING_PER_OPERATION
from xpcompile._core.state.objects import Tree
from xpcompile._core.state.paths import BranchLog
from xpcompile._core.state.walk import Change, noting_changes
from xpcompile._core.trace.driver import Tracing, trace_call
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.monitor import require_no_profiler
from xpcompile._core.trace.retrace import RealCall
from xpcompile._core.trace.trace import Confirmed, Trace
from xpcompile._core.util import compat, interrupts
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.clones import clone_function
from xpcompile._core.util.errors import Failure, Hint, as_failure

#: A graph with more nodes is slow to compile.
_MANY_OPERATIONS = 300
#: The seconds that rewriting a library's loop usually takes. With less, it would start in vain.
_LIBRARY_RETRACE = 0.25


class TracingFrontend(Frontend):
    """Gets the graphs of traces from `GraphCache`, or from `LocalGraphs` if calls wait."""

    #: The name of the library's `Compiler`, and its kind of validation.
    compiler: str
    validation: type[Validation]

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._options = TorchOptions.parse(job.options.torch)
        self.dynamic = self._options.dynamic
        self._has_other_default = default_backend() != "inductor"
        #: The backend that ``set_stance`` forces, and whether a call has asked to compile yet.
        self._forced: str | Function | None = None
        self._has_been_asked = False
        self._start_over()

    def _start_over(self) -> None:
        options = self._options._replace(on_reset=weakly(self.reset))
        if self._forced is not None:
            options = options._replace(backend=self._forced)
        self._present_options = options
        self._cache = GraphCache(self.job, options, self.compiler)
        self._local = LocalGraphs(self.job, options, self.compiler)
        self._results: dict[Hashable, ValidationResult] = {}

    def reset(self) -> None:
        """Forget all graphs, because torch has dropped them or changed its backend."""
        self._start_over()
        self.on_reset()

    # The state of torch

    def why_plain(self) -> Why | None:
        stance, forced = compat.stance()
        if stance == "force_eager" or self._options.disabled:
            return reasons.SWITCHED_OFF
        if forced != self._forced:
            self._forced = forced
            self.reset()
        return None

    def always_waits(self) -> bool:
        if self.job.options.when is not None:
            return False
        stance, forced = compat.stance()
        return self._has_other_default or forced is not None or stance == "fail_on_recompile"

    def may_compile(self, *, is_new: bool) -> bool:
        stance, is_first, self._has_been_asked = compat.stance()[0], not self._has_been_asked, True
        if stance == "fail_on_recompile" and is_new:
            fresh = clone_function(_increment, code=_increment.__code__.replace())
            with session():  # This raises torch's own error, before the call has run.
                call_torch_compile(fresh)(0)
        return stance != "eager_on_recompile" and not (is_first and stance.endswith("then_compile"))

    # Calls

    def values(self, args: Args, kwargs: Kwargs, config: Config) -> list[object]:
        """Return the arguments as a trace would see them."""
        raise NotImplementedError

    def tree(self, args: Args, kwargs: Kwargs, config: Config) -> Tree:
        return Tree(self.values(args, kwargs, config))

    def why_unfit(self, args: Args, kwargs: Kwargs) -> Why | None:
        try:
            require_no_profiler()
        except Failure as failure:
            return failure.copy()
        return None

    # Tracing and compiling

    def needs_real_call(self, config: Config) -> bool:
        return not config.dynamo

    def lock(self) -> AbstractContextManager[object]:
        return session()

    def compile(self, confirmed: Confirmed) -> Executable:
        require_compiler()
        trace, graph = confirmed.trace, self._local.find(confirmed)
        serve = graph.fitting.link(trace, graph.program)
        gain = trace.graph.operations() * SAVING_PER_OPERATION
        return Executable(serve, gain, specialized=graph.fitting.specialized(trace))

    def request(self, confirmed: Confirmed, config: Config) -> Candidate:
        return Candidate(confirmed, config, self._cache, self._results, self.validation)

    def finish_waiting(self) -> None:
        self._cache.import_what_is_needed()


def _increment(x: int) -> object:
    """Do some arithmetic, only so that ``torch.compile`` has something to refuse."""
    return sys.modules["torch"].ones(()) + x


class TracingAttempt(Attempt):
    """The real call runs once, and is retraced for each config that needs it."""

    #: Creates the parts that watch a run.
    tracing: type[Tracing]

    def __init__(
        self, frontend: TracingFrontend, args: Args, kwargs: Kwargs, *, waits: bool
    ) -> None:
        self._frontend, self._job, self._waits = frontend, frontend.job, waits
        self._args, self._kwargs = args, kwargs
        #: Why the real call has left no trace, if it was traced.
        self._failure: Failure | None = None

    def run(self, config: Config, meter: Meter) -> None:
        """Run the real call, and keep what a retrace is going to be compared with."""
        raise NotImplementedError

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """Keep an error in taking the arguments apart as the failure, since the call has to run."""
        try:
            yield
        except Exception as error:
            interrupts.reraise(error)
            self._failure = as_failure(error)

    def _run_plain(self, meter: Meter) -> None:
        with meter.calling():
            self.result = self._job.plain(self._args, self._kwargs)
        self._real = RealCall(self.result, None, (), BranchLog(meter), meter)

    def _is_traced(self, config: Config) -> bool:
        """Return whether to trace the real call. Tracing its loops could use up the budget."""
        return self._waits or not config.loops

    def _run_real(
        self, config: Config, meter: Meter, path: BranchLog, unopened: Collection[int] = ()
    ) -> None:
        job, call, trace = self._job, (self._args, self._kwargs), None
        with ExitStack() as stack:
            changes: Sequence[Change] = ()
            if self._frontend.prospects.may_call_back:
                changes = stack.enter_context(noting_changes(job, *call))
            if self._is_traced(config):
                self.result, outcome = trace_call(
                    self.tracing, job, *call, meter, unopened=unopened
                )
                trace = outcome if isinstance(outcome, Trace) else None
                self._failure = outcome if isinstance(outcome, Failure) else None
            else:
                with meter.calling():
                    self.result = job.plain(*call)
        volatile = [*changes, *(trace.notes.volatile if trace else ())]
        self._real = RealCall(self.result, trace, volatile, path, meter)

    def trace(self, config: Config) -> Trace | Executable:
        real, failure = self._real.trace, self._failure
        if failure is not None and not (config.loops and failure.hint is Hint.CONTROL_FLOW):
            raise failure.copy()
        if real is None and not config.loops:
            raise Failure("it has yet to be traced as it is written", hint=Hint.OTHER_CALL)

        if config.rewritten:
            self._real.meter.require(_LIBRARY_RETRACE)
        extensions = self._extensions(self._adjusted(config))
        try:
            trace = self._retrace(extensions, config)
            if config.may_rewrite(functions := trace.notes.to_rewrite):
                raise Failure("a library's loop depends on the data").blaming(functions=functions)
            if trace.notes.float_read is not None:
                # In a loop, it is probably the test for stopping.
                may_end_loop = config.loops is None and self._frontend.prospects.may_loop
                hint = Hint.CONTROL_FLOW if may_end_loop else Hint.READS_DATA
                raise trace.notes.float_read.copy(hint=hint)
        except Failure as error:
            failure = error.copy()
            for extension in extensions:
                failure = extension.diagnose(failure)
            raise failure from None
        if (
            config.loops is None
            and config.is_rewritable
            and self._gains_by_rewriting(trace, config)
        ):
            raise Failure("it has Python's own loops or branches", hint=Hint.CONTROL_FLOW)
        if real is not None and trace.notes.may_return_input and not trace.has_loop:
            # Such a path would run plain, whereas a graph for each path can return the argument.
            with suppress(Failure):
                return self.trace(replace(config, loops=False))
        return trace

    def _gains_by_rewriting(self, trace: Trace, config: Config) -> bool:
        """Return whether the trace covers only one path, or may have a costly unrolled loop."""
        has_numbers = any(axis is None for _, axis in config.dynamic)
        may_specialize = has_numbers or bool(
            trace.dynamic and trace.dynamic.prologue.specializations
        )
        is_costly = may_specialize or trace.graph.operations() > _MANY_OPERATIONS
        return trace.notes.user_branches or (is_costly and self._frontend.prospects.may_loop)

    def _adjusted(self, config: Config) -> Config:
        """Leave out what the options forbid, and what only a validation would make safe."""
        all_numbers = config.all_numbers and self._frontend.dynamic is not False
        cuts_short = config.cuts_short and not self._waits
        return replace(config, all_numbers=all_numbers, cuts_short=cuts_short)

    def _extensions(self, config: Config) -> list[Extension]:
        """Return the extensions that `config` calls for, in the order in which they stack."""
        raise NotImplementedError

    def _retrace(self, extensions: list[Extension], config: Config) -> Trace:
        """Return the trace of the call with `extensions`."""
        raise NotImplementedError

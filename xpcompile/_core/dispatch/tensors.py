"""The frontend for torch's tensors."""

import functools
from collections.abc import Hashable
from contextlib import nullcontext
from typing import Protocol

import torch

from xpcompile._core.backend.options import TorchOptions
from xpcompile._core.backend.session import require_compiler, session
from xpcompile._core.dispatch.config import Config
from xpcompile._core.dispatch.frontend import Attempt, Executable, Why
from xpcompile._core.dispatch.tensor_validation import TensorValidation
from xpcompile._core.dispatch.tracing import TracingAttempt, TracingFrontend
from xpcompile._core.function.arguments import arrays_in, signature_of
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.job import Job
from xpcompile._core.function.numbers import unpacked
from xpcompile._core.runtime import accelerators
from xpcompile._core.runtime.surroundings import require_ordinary, require_ordinary_state
from xpcompile._core.state.paths import BranchLog
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.tensors.checkpoint import Checkpoint
from xpcompile._core.trace.tensors.driver import TensorTracing
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure


class SourceReader(Protocol):
    """Has Dynamo read a function's source."""

    def compile(self, args: Args, kwargs: Kwargs) -> Executable:
        """Compile a call without running it. Raises a `Failure`."""


class Extensions(Protocol):
    """What the core may ask of the extensions, which it does not import."""

    def for_trace(self, job: Job, config: Config) -> list[Extension]:
        """Return the extensions that `config` calls for. Without any, there is no retrace."""

    def source_reader(self, job: Job, options: TorchOptions) -> SourceReader: ...

    def substitute_resolvers(self) -> None:
        """Have Dynamo trace the list-based resolver in the place of ``array_namespace``."""


class TensorFrontend(TracingFrontend):
    """Traces calls on tensors. If that fails for a caller that waits, Dynamo reads the source."""

    has_last_resort = True
    compiler, validation = "xpcompile._core.cache.compiling:compile_tensors", TensorValidation

    def __init__(self, job: Job, extensions: Extensions) -> None:
        compat.require_essentials()
        is_bypassed = _is_special_or_captured if accelerators.module() else compat.is_special_call
        self.extensions, self.is_bypassed = extensions, is_bypassed  # type: ignore[method-assign]
        super().__init__(job)
        if self.prospects.uses_torch_control_flow:  # Even a plain call of those starts Dynamo.
            extensions.substitute_resolvers()

    def _start_over(self) -> None:
        super()._start_over()
        reader = functools.partial(self.extensions.source_reader, self.job, self._present_options)
        self.source_reader = functools.cache(reader)

    def why_plain(self) -> Why | None:
        if why := super().why_plain():
            return why
        try:
            require_ordinary_state()
        except Failure as failure:
            return failure.copy()
        return None

    def values(self, args: Args, kwargs: Kwargs, config: Config) -> list[object]:
        return unpacked([*args, *kwargs.values()])

    def signature(self, args: Args, kwargs: Kwargs, config: Config) -> Hashable:
        return *kwargs, *map(signature_of, self.values(args, kwargs, config))

    def mode(self) -> Hashable:
        return torch.is_grad_enabled()

    def why_unfit(self, args: Args, kwargs: Kwargs) -> Why | None:
        if why := super().why_unfit(args, kwargs):
            return why
        try:
            for tensor in arrays_in((args, kwargs)):
                if isinstance(tensor, torch.Tensor):
                    require_ordinary(tensor)
        except Failure as failure:
            return failure.copy()
        return None

    def attempt(
        self, args: Args, kwargs: Kwargs, config: Config, meter: Meter, *, waits: bool
    ) -> Attempt:
        attempt = TensorAttempt(self, args, kwargs, waits=waits)
        if not config.dynamo:
            attempt.run(config, meter)
        return attempt


def _is_special_or_captured() -> bool:
    return compat.is_special_call() or accelerators.is_capturing()


class TensorAttempt(TracingAttempt):
    """A call on tensors. Without any extension, the trace of the real call is all that it needs."""

    tracing = TensorTracing
    _frontend: TensorFrontend

    def run(self, config: Config, meter: Meter) -> None:
        with self._preparing():
            self._checkpoint = Checkpoint(self._args, self._kwargs, config.copied)
        if self._failure is not None:
            return self._run_plain(meter)
        path = BranchLog(meter)
        is_compared = self._is_traced(config) and (config.dynamic or config.reads)
        with path.logging() if is_compared else nullcontext():
            self._run_real(config, meter, path)

    def trace(self, config: Config) -> Trace | Executable:
        if not config.dynamo:
            return super().trace(config)
        with session():
            require_compiler()
            return self._frontend.source_reader().compile(self._args, self._kwargs)

    def _extensions(self, config: Config) -> list[Extension]:
        return self._frontend.extensions.for_trace(self._job, config)

    def _retrace(self, extensions: list[Extension], config: Config) -> Trace:
        if not extensions:
            assert self._real.trace is not None
            return self._real.trace
        return self._checkpoint.retrace(self._job, extensions, self._real)

"""Implements the core's `Extensions` protocol, and imports each extension on first use."""

from xpcompile._core.backend.options import TorchOptions
from xpcompile._core.dispatch.config import Config
from xpcompile._core.dispatch.tensors import SourceReader
from xpcompile._core.function.job import Job
from xpcompile._core.trace.extension import Extension


def for_trace(job: Job, config: Config) -> list[Extension]:
    """Return the extensions that `config` calls for, in the order in which they stack."""
    if not (config.dynamic or config.reads or config.loops):
        return []
    from xpcompile._ext.dynamic.tensors.extension import DynamicTensors

    dynamic = DynamicTensors(config)
    if not config.loops:
        return [dynamic]
    from xpcompile._ext.loops.tensors.extension import TensorLoops

    return [dynamic, TensorLoops(job, config, dynamic.symbolic)]


def source_reader(job: Job, options: TorchOptions) -> SourceReader:
    from xpcompile._ext.dynamo.reader import DynamoReader

    return DynamoReader(job, options)


def substitute_resolvers() -> None:
    from xpcompile._ext.dynamo import substitutes

    substitutes.substitute_resolvers()

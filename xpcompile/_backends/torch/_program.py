"""Hands a lowered graph to the backend, and wraps what comes back so that a run can be undone."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..._errors import Obstacle, summary
from . import _host, _private
from ._autograd import SETTINGS as AUTOGRAD_SETTINGS
from ._autograd import Differentiable, Sources, generator_states, trace_sources
from ._emit import symbols_of, to_module
from ._host import Unmet
from ._inductor import Inductor, example_inputs
from ._ir import Block, Value, all_steps, values_in
from ._lowering import Lowered
from ._memory import Program, set_views_aside, with_views, work_on_copies, writing_back
from ._numerics import INDUCTOR_SETTINGS
from ._session import fake_tensors_allowed

Tensor = torch.Tensor


def needs_repairs(options: Mapping[str, Any]) -> bool:
    """Whether the backend may be Inductor. A callable could be anything."""
    return options.get("backend") not in ("eager", "aot_eager")


def validate(options: Mapping[str, Any]) -> None:
    """Raise for ``torch={...}`` what ``torch.compile`` would."""
    backend = options.get("backend", "inductor")
    if backend == "inductor":
        _inductor_settings(options)
    elif isinstance(backend, str):
        if backend not in torch.compiler.list_backends(exclude_tags=()):
            raise ValueError(
                f"torch has no backend {backend!r}. See torch.compiler.list_backends()."
            )
    elif not callable(backend):
        raise TypeError(f"backend must be a name or a callable, not {backend!r}.")


def _inductor_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    chosen = dict(_private.mode_options(options["mode"])) if options.get("mode") else {}
    chosen |= {name.replace("-", "_"): x for name, x in (options.get("options") or {}).items()}
    _private.require_inductor_options(list(chosen))
    return chosen


def build(
    graph: Lowered, options: Mapping[str, Any], account: AbstractContextManager[None]
) -> Program:
    """`account` is entered for as long as the backend works."""
    block = graph.block
    random = {
        value.spec.device
        for step in all_steps(block)
        if step.effect and torch.Tag.nondeterministic_seeded in getattr(step.op, "tags", ())
        for value in values_in((step.result, step.writes))
    }
    views = set_views_aside(block, flagged=graph.flagged)
    copies = work_on_copies(block)
    block.results += copies.values()
    sources: Sources = {param: frozenset([param]) for param in graph.tracked}
    trace_sources(block, sources)
    if any(copy in sources for copy in copies.values()):
        raise Obstacle(
            "it changes an argument in place, and gradients flow through that",
            "Work on a clone of the argument.",
        )

    handles = _host.handles_in_use()
    with account:
        program = _compile(graph, sources, options)
    if _private.autocast_enabled():  # The graph has the casts in it already.
        program = _without_autocast(program)
    if graph.flagged:
        program = _checking_flag(program)
    results = block.results[graph.flagged :]
    if any(result in sources for result in results):
        reach = [{block.params.index(x) for x in sources.get(y, ())} for y in results]
        module = to_module(Block(block.params, block.steps, results), symbols_of(block))
        program = Differentiable(program, module.forward, reach, list(copies), list(random))
    if random:
        program = _rewinding(program, list(random))
    if copies:
        program = writing_back(program, list(copies))
    if views is not None:
        program = with_views(program, views)
    if graph.conjugated:
        program = _unconjugating(program, graph.conjugated)
    if graph.constants:
        program = _with_constants(program, graph.constants)
    weakref.finalize(program, _host.release, _host.handles_in_use() - handles)
    return program


def _compile(graph: Lowered, tracked: Collection[Value], options: Mapping[str, Any]) -> Program:
    backend = options.get("backend", "inductor")
    chosen = _inductor_settings(options) if backend == "inductor" else {}
    # Kernels are built for a number of threads, which torch 2.11 leaves out of its cache keys.
    settings = {**INDUCTOR_SETTINGS, "cpp.threads": torch.get_num_threads(), **chosen}
    with (
        _private.settings(inductor=settings, functorch=AUTOGRAD_SETTINGS),
        _private.DisableAutocast(),
        fake_tensors_allowed(),
    ):
        try:
            if backend == "inductor":
                return _with_inductor(Inductor(graph, tracked, chosen))
            return _with_backend(graph, backend, options)
        except Exception as error:
            raise _failure(error) from error


def _with_inductor(inductor: Inductor) -> Program:
    try:
        return inductor.compile()
    except Exception as error:
        if _lacks_compiler(error):
            raise
    with _private.fresh_cache():  # The cache may be damaged, or not writable.
        return inductor.compile()


def _with_backend(graph: Lowered, backend: Any, options: Mapping[str, Any]) -> Program:
    module = to_module(graph.block, symbols_of(graph.block))
    inputs = example_inputs(graph.block, graph.tracked, graph.fake_mode)
    for node, example in zip(module.graph.nodes, inputs, strict=False):
        node.meta["example_value"] = node.meta["val"] = example
    keywords = {name: options[name] for name in ("mode", "options") if options.get(name)}
    with _private.backend_context(graph.fake_mode):
        compiled = _private.lookup_backend(backend)(module, inputs, **keywords)
    if not callable(compiled):
        raise TypeError(f"The backend returned {compiled!r}, which is not callable.")
    return lambda *inputs: compiled(*inputs)


def _lacks_compiler(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, _private.InvalidCxxCompiler) or "InvalidCxxCompiler" in str(error):
            return True
        error = error.__cause__ or error.__context__
    return False


def _failure(error: Exception) -> Obstacle:
    if _lacks_compiler(error):
        return Obstacle(
            "Inductor found no C++ compiler",
            "Install g++ or clang++, or point the environment variable CXX at one.",
        )
    return Obstacle(
        f"the backend failed ({summary(error)})",
        "Try another backend with torch={'backend': ...}, or another version of torch.",
    )


def _with_constants(program: Program, constants: Sequence[Tensor]) -> Program:
    return lambda *inputs: program(*inputs, *constants)


def _unconjugating(program: Program, positions: Collection[int]) -> Program:
    return lambda *inputs: program(
        *(x.conj() if i in positions else x for i, x in enumerate(inputs))
    )


def _without_autocast(program: Program) -> Program:
    def run(*inputs: Any) -> Sequence[Tensor]:
        with _private.DisableAutocast():
            return program(*inputs)

    return run


def _checking_flag(program: Program) -> Program:
    def run(*inputs: Any) -> Sequence[Tensor]:
        results = program(*inputs)
        if not results[0]:
            raise Unmet
        return results[1:]

    return run


def _rewinding(program: Program, devices: Sequence[torch.device]) -> Program:
    """The plain call that takes over from a failed run has to draw the same numbers."""

    def run(*inputs: Any) -> Sequence[Tensor]:
        rewind = generator_states(devices)
        try:
            return program(*inputs)
        except Exception:
            rewind()
            raise

    return run

"""Every private name of torch that xpcompile uses.

Names are looked up on first use. One that has moved therefore fails the attempt that needs it,
which sends the call down the other route or runs it plain, and never fails an import.
"""

import importlib
import inspect
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_NAMES = {
    "CheckFunctionManager": "torch._dynamo.guards:CheckFunctionManager",
    "CompileContext": "torch._guards:CompileContext",
    "CompiledFxGraph": "torch._inductor.output_code:CompiledFxGraph",
    "DeviceContext": "torch.utils._device:DeviceContext",
    "DisableAutocast": "torch._C:_DisableAutocast",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "GlobalStateGuard": "torch._C._dynamo.guards:GlobalStateGuard",
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "InvalidCxxCompiler": "torch._inductor.exc:InvalidCxxCompiler",
    "LocalSource": "torch._dynamo.source:LocalSource",
    "PythonReferenceAnalysis": "torch.utils._sympy.reference:PythonReferenceAnalysis",
    "TensorGuards": "torch._C._dynamo.guards:TensorGuards",
    "TracingContext": "torch._guards:TracingContext",
    "Translator": "torch._dynamo.symbolic_convert:InstructionTranslatorBase",
    "VariableBuilder": "torch._dynamo.variables.builder:VariableBuilder",
    "assert_async": "torch:_assert_async",
    "autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "compile_context": "torch._guards:compile_context",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "comptime": "torch._dynamo.comptime:comptime",
    "current_backward": "torch._C:_current_graph_task_id",
    "dispatch_mode": "torch.utils._python_dispatch:_get_current_dispatch_mode",
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "dynamo_config": "torch._dynamo:config",
    "dynamo_timed": "torch._dynamo.utils:dynamo_timed",
    "dynamo_utils": "torch._dynamo:utils",
    "fresh_cache": "torch._inductor.utils:fresh_cache",
    "fullgraph_capture": "torch._dynamo.convert_frame:fullgraph_capture",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "function_mode_count": "torch._C:_len_torch_function_stack",
    "function_mode_state": "torch._dynamo.variables.torch_function:"
    "torch_function_mode_stack_state_mgr",
    "get_compile_id": "torch._dynamo.convert_frame:get_compile_id",
    "guard_helpers": "torch._dynamo.guards:_get_closure_vars",
    "higher_order_ops": "torch._dynamo.variables:higher_order_ops",
    "install_guard": "torch._dynamo.guards:install_guard",
    "is_alias": "torch._C:_is_alias_of",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "lookup_backend": "torch._dynamo.backends.registry:lookup_backend",
    "metrics_context": "torch._dynamo.utils:get_metrics_context",
    "mode_options": "torch._inductor:list_mode_options",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "set_enable_dynamic": "torch._dynamo.eval_frame:set_enable_dynamic",
    "sympy_interp": "torch.utils._sympy.interp:sympy_interp",
    "tracing": "torch._guards:tracing",
    "transform_in_progress": "torch._C._functorch:peek_interpreter_stack",
    "variables": "torch._dynamo:variables",
    "without_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "wrap_fx_proxy": "torch._dynamo.variables.builder:wrap_fx_proxy",
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(name)
    return _get(name)


#: Used around the function's own code, where a failure could not be taken back.
_ESSENTIAL = (
    "DeviceContext DisableAutocast GlobalStateGuard current_backward dispatch_mode dispatch_modes "
    "dynamo_config function_mode_count function_modes transform_in_progress without_modes"
)


def require_essentials() -> None:
    for name in _ESSENTIAL.split():
        _get(name)
    forward_mode_active()


def _get(name: str) -> Any:
    if name not in globals():
        module, _, attribute = _NAMES[name].partition(":")
        globals()[name] = getattr(importlib.import_module(module), attribute)
    return globals()[name]


#: ATen's private operators.
_aten = torch.ops.aten
READ_SCALAR = _aten._local_scalar_dense.default
CHECK_LINALG = _aten._linalg_check_errors.default
ASSERTIONS = (_aten._assert_async.default, _aten._assert_async.msg)
CAST = _aten._to_copy.default


class DispatchMode(TorchDispatchMode):
    """Sees every ATen operator that runs in this thread while it is entered."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is never active here, and shielding from it costs on every operator.


def starts_compiling(module: str, function: str) -> bool:
    """Whether a function of torch's is about to compile, which it cannot do under a mode."""
    if module == "torch._dynamo.eval_frame":
        return function == "compile_wrapper"
    return module.startswith("torch._higher_order_ops")


def is_transform(module: str) -> bool:
    return module in ("torch._functorch.eager_transforms", "torch._functorch.vmap")


def global_hooks() -> list[Any]:
    """The dicts of the hooks that apply to every ``nn.Module``."""
    names = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    return [getattr(torch.nn.modules.module, f"_global_{name}") for name in names]


def forward_mode_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def inside_custom_function() -> bool:
    """Whether the ``forward`` of an ``autograd.Function`` is running. Only that turns both off."""
    either = torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled()
    return not either and not torch.is_inference_mode_enabled()


def version(tensor: torch.Tensor) -> int:
    """How often `tensor` has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_batched(tensor: torch.Tensor) -> bool:
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


def schema(op: Any) -> Any:
    return op._schema


def returns_one(op: Any) -> bool:
    return len(op._schema.returns) == 1


def is_operator(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload)


def is_higher_order(op: Any) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


def is_composite(op: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return (
        op.namespace == "aten"
        and torch._C._dispatch_has_kernel(op.name())
        and bool(op.has_kernel_for_dispatch_key(key))
    )


def expression(symbol: Any) -> Any:
    """The SymPy expression of a symbolic number."""
    return symbol.node.expr


@contextmanager
def with_autograd() -> Iterator[None]:
    """Turn autograd back on inside a custom operator, which the dispatcher calls without it."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(keys, key))
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield


def forget_parent_threads() -> None:
    """In a forked child, drop the lock and the pool that belong to threads it does not have."""
    if "compile_lock" in globals():
        _get("compile_lock")._at_fork_reinit()
    builder = sys.modules.get("torch._inductor.async_compile")
    if builder is not None:
        builder.AsyncCompile.pool.cache_clear()


@contextmanager
def settings(**groups: Mapping[str, Any]) -> Iterator[None]:
    """Patch ``torch._<group>.config``, leaving out the keys that this version lacks."""
    with ExitStack() as stack:
        for group, values in groups.items():
            config = importlib.import_module(f"torch._{group}.config")
            stack.enter_context(
                config.patch({k: v for k, v in values.items() if k in config._config})
            )
        yield


def require_inductor_options(names: Sequence[str]) -> None:
    known = importlib.import_module("torch._inductor.config")._config
    for name in names:
        if name not in known:
            raise TypeError(f"Inductor has no option {name!r}. See torch._inductor.list_options().")


def loggers() -> list[logging.Logger]:
    """The loggers that talk about torch's insides during a trace or compile."""
    names = "_subclasses.fake_tensor fx.experimental.recording _inductor.codecache"
    names += " utils.cpp_extension"
    return [logging.getLogger(f"torch.{name}") for name in names.split()]


@contextmanager
def intercept(owner: Any, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """While inside, and in this thread only, call ``hook(original, ...)`` for a function."""
    original, thread = getattr(owner, name), threading.get_ident()

    def method(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return hook(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def dynamo_frame() -> Iterator[None]:
    """What Dynamo expects to be set up around a trace that ``torch.compile`` did not start."""
    context = _get("CompileContext")(_get("get_compile_id")({}))
    metrics, timer = _get("metrics_context")(), _get("dynamo_timed")("xpcompile")
    with metrics, timer, _get("compile_context")(context):
        yield


@contextmanager
def backend_context(fake_mode: Any) -> Iterator[None]:
    """Tells a backend, and its disk cache, about the sizes that are symbolic."""
    # No float is left in the graph, and AOTAutograd's pass for them would ask Dynamo to start over.
    passes = importlib.import_module("torch._functorch._aot_autograd.graph_compile")
    with (
        intercept(passes, "_apply_tensorify_python_scalars", lambda original, module: None),
        _get("tracing")(_get("TracingContext")(fake_mode)),
    ):
        yield


def translator(context: Any) -> Any:
    """Dynamo's interpreter, from inside a `comptime` function."""
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def speculate(tx: Any, fn: Any, args: Sequence[Any]) -> tuple[Any, Any, Any]:
    """Have Dynamo trace a function into a graph of its own, which may mutate and alias at will.

    Returns Dynamo's variable for its result, the graph, and the values that it has captured.
    """
    operators = _get("higher_order_ops")
    names = inspect.signature(operators.speculate_subgraph).parameters
    with (
        intercept(_get("VariableBuilder"), "wrap_symfloat", _at_the_root),
        intercept(operators, "validate_subgraph_output_types", lambda original, output: None),
    ):
        (result, _), graph, captured = operators.speculate_subgraph(
            tx,
            fn,
            list(args),
            {},
            "xpcompile's control flow",
            source_target=torch.ops.higher_order.while_loop,
            set_subgraph_inputs="manual",
            **{name: True for name in names if name.startswith("supports_")},
        )
    return result, graph, captured


def _at_the_root(wrap: Any, builder: Any, value: float) -> Any:
    """torch 2.13 puts a float that a body meets first in that body, even if used outside too."""
    output = builder.tx.output
    tracers, output.tracers = output.tracers, output.tracers[:1]
    try:
        return wrap(builder, value)
    finally:
        output.tracers = tracers


def has_side_effects(output: Any) -> bool:
    """Whether the traced function changed a Python object that existed before it ran."""
    return any(
        type(variable.mutation_type).__name__.endswith("Existing")
        for variable in output.side_effects._get_modified_vars()
    )

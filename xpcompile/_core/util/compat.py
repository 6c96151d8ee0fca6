"""All of torch's internals that xpcompile uses, each with its reason.

That is private names, but also attributes, settings and strings that torch does not document. The
names in `IMPORTS` are looked up on first use. So this module loads neither torch nor Dynamo, and a
name that has moved fails only the attempt that needs it.
"""

from __future__ import annotations

import functools
import gc
import importlib
import math
import operator
import os
import pkgutil
import shlex
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import current_thread, main_thread
from types import CellType, CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

from xpcompile._core.util.aliases import Function

if TYPE_CHECKING:
    import torch
    from torch import fx

IMPORTS = {
    # Torch's guide to extending it has this class, but no public module does.
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    # Public functions turn into these operators, so they are what a dispatch mode sees.
    "CAST": "torch:ops.aten._to_copy.default",
    "CHECK_LINALG": "torch:ops.aten._linalg_check_errors",
    "ASSERT": "torch:ops.aten._assert_async",
    # Unlike ``as_strided``, this makes a tensor of any size over a single element.
    "UNCHECKED_VIEW": "torch:ops.aten._reshape_alias.default",
    # The functions that ``set_default_device`` applies to.
    "device_constructors": "torch.utils._device:_device_constructors",
    # A graph would bypass modes and transforms, and nothing public says whether one is active.
    "dispatch_mode": "torch.utils._python_dispatch:_get_current_dispatch_mode",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "active_transform": "torch._C._functorch:peek_interpreter_stack",
    # Torch 2.11 stays inside the transforms of a graph if its backend raises.
    "transform_depth": "torch._C._functorch:get_dynamic_layer_stack_depth",
    "leave_transform": "torch._C._functorch:pop_dynamic_layer_stack",
    # A mode whose exit was interrupted cannot be exited again.
    "pop_dispatch_mode": "torch.utils._python_dispatch:_pop_mode",
    # To look at real data in the middle of a trace.
    "without_modes": "torch.utils._python_dispatch:_disable_current_modes",
    # A backend has to use Dynamo's fake tensors, whose symbolic sizes need the Python kernels.
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    # One backend hands a graph to another, with the meaning that `backend` and `mode` have.
    "lookup_backend": "torch._dynamo:lookup_backend",
    "mode_options": "torch._inductor:list_mode_options",
    # Some defaults change answers, and `torch.compile` takes options for Inductor alone.
    "dynamo_config": "torch._dynamo:config",
    "functorch_config": "torch._functorch.config",
    "inductor_config": "torch._inductor:config",
    # Inductor caches a graph only if the passes that were added to it are of this class.
    "InductorPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    # The worker needs the modules that Inductor writes, of the backward pass too.
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
    # Its precompiled headers lie in the shared temporary folder, whatever its cache folder is.
    "codecache": "torch._inductor.codecache",
    # For a second try when torch's disk cache is damaged.
    "fresh_cache": "torch._inductor.utils:fresh_cache",
    # Runs a compiled function if its guards hold, without compiling it again if they do not.
    "run_only": "torch._dynamo:run",
    # `dynamic=True` would make every size symbolic, and tie together those that happen to be equal.
    "maybe_mark_dynamic": "torch._dynamo:maybe_mark_dynamic",
    # Runs Python in the middle of Dynamo's trace. See `DynamoFrame`.
    "comptime": "torch._dynamo.comptime:comptime",
    # Dynamo reads a function's globals from the module that it first found under their name.
    "cached_module": "torch._dynamo.symbolic_convert:_import_module",
    # What the expressions in Dynamo's guards may call.
    "guard_helpers": "torch._dynamo.guards:_get_closure_vars",
    # Shortcut: guards in C++, where Python takes a microsecond for each tensor.
    "GlobalStateGuard": "torch._C._dynamo.guards:GlobalStateGuard",
    "TensorGuards": "torch._C._dynamo.guards:TensorGuards",
    "dict_version": "torch._C._dynamo.guards:dict_version",
    # Shortcut: Inductor's kernels look up this address in the environment when they are loaded.
    "data_getter": "torch._C._dynamo.guards:_torchinductor_pyobject_tensor_data_ptr",
    # torch 2.16 prints an error if the bytecode of a graph dies late in the exit.
    "cache_entries": "torch._C._dynamo.eval_frame:_debug_get_cache_entry_list",
}


def __getattr__(name: str) -> Any:
    if name not in IMPORTS:
        raise AttributeError(name)
    globals()[name] = pkgutil.resolve_name(IMPORTS[name])
    return globals()[name]


_this = sys.modules[__name__]


def require_essentials() -> None:
    """Raise now if a name has moved that is used around the user's code, when it is too late."""
    for name in ("dispatch_mode", "function_modes", "active_transform", "without_modes"):
        getattr(_this, name)
    is_special_call()


# Operators

#: An ATen overload, such as ``aten.add.Tensor``. Its class has no public name.
Operator = Any
#: The operators that return views, although their schemas do not say so.
SILENT_VIEWS = (
    "aten._unsafe_view.default",
    "aten.unsafe_split.Tensor",
    "aten.unsafe_split_with_sizes.default",
)


def schema(op: Operator) -> torch.FunctionSchema:
    """Return an operator's schema. Nothing else says which arguments it changes."""
    declared: torch.FunctionSchema = op._schema
    return declared


class WithoutDynamo:
    """A base class for a dispatch mode, to be listed before ``TorchDispatchMode``."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Shielding the mode from Dynamo would import it, and slow every operator.


# The state of torch


def version(tensor: torch.Tensor) -> int:
    """Return how often `tensor` has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def global_hooks() -> list[dict[int, Function]]:
    """Return the hooks that apply to every ``nn.Module``. Torch has no public way to list them."""
    scope = vars(sys.modules["torch.nn.modules.module"])
    return [x for name, x in scope.items() if name.startswith("_global_") and isinstance(x, dict)]


_FORWARD_MODE = "torch.autograd.forward_ad"


def forward_mode_active() -> bool:
    """Return whether forward-mode autograd is on. The public way asks each tensor in turn."""
    return bool(sys.modules[_FORWARD_MODE]._current_level >= 0)


def validates_distributions() -> bool:
    """Return whether ``torch.distributions`` checks its arguments.

    ``torch.compile`` turns this off for good, and it has a setter only.
    """
    return bool(sys.modules["torch.distributions"].Distribution._validate_args)


def has_loaded_dynamo() -> bool:
    """Return whether Dynamo is imported. Until then, only the environment can configure it."""
    return "torch._dynamo" in sys.modules


#: What the modules that Inductor generates import.
_INDUCTOR = "torch._inductor.select_algorithm"


def has_loaded_inductor() -> bool:
    return _INDUCTOR in sys.modules


def load_inductor() -> None:
    importlib.import_module(_INDUCTOR)


def is_compiler_module(name: str) -> bool:
    """Return whether importing a module would import Dynamo, Inductor or something as heavy."""
    return name.startswith(("torch._dynamo", "torch._inductor", "sympy", "triton"))


def stance() -> tuple[str, str | Function | None]:
    """Return the stance and backend from ``torch.compiler.set_stance``, which has no getter."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    current = getattr(frames, "_stance", None)
    return ("default", None) if current is None else (current.stance, current.backend)


def is_special_call() -> bool:
    """Return whether forward mode or a stance may rule out a graph.

    Every warm call asks, so `forward_mode_active` and `stance` are written out here.
    """
    current = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return bool(sys.modules[_FORWARD_MODE]._current_level >= 0) or (
        current is not None and (current.stance == "force_eager" or current.backend is not None)
    )


def has_special_stance() -> bool:
    """Return whether a stance may rule out a graph. This is all that a call on NumPy asks."""
    current = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return current is not None and (current.stance == "force_eager" or current.backend is not None)


def belongs_to_transforms(value: object) -> bool:
    """Return whether `value` is a function in C++ that ``torch.func.grad`` and its like call."""
    return getattr(value, "__module__", None) == "torch._C._functorch"


def is_compiler_wrapper(module: str, code: CodeType) -> bool:
    """Return whether a frame runs a wrapper from ``torch.compile`` or ``compiler.disable``."""
    return module.startswith("torch._dynamo") and "fn" in code.co_freevars


def keep_headers_in(folder: str) -> None:
    """Have Inductor keep its precompiled headers in `folder`, for which it has no setting."""
    codecache = _this.codecache
    # It remembers which headers it has built, and would not notice that they have been removed.
    if folder != codecache._HEADER_DIR or not os.path.isdir(folder):
        codecache._precompile_header.cache_clear()
    codecache._HEADER_DIR, codecache._HEADER_LOCK_DIR = folder, os.path.join(folder, "locks")


# Settings. Those of Inductor are public, as the `options` of `torch.compile`.

DYNAMO_SETTINGS = {
    # Dynamo's imitation of NumPy has other dtypes and no warnings.
    "trace_numpy": False,
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": False,
    "do_not_emit_runtime_asserts": True,
    "record_runtime_overhead": False,
    "skip_nnmodule_hook_guards": False,
    "specialize_float": False,
    "suppress_errors": False,
}
#: For AOTAutograd, which builds the backward pass and checks the second of these when it runs.
AUTOGRAD_SETTINGS = {
    # The backward pass must be compiled under the same settings as the forward one.
    "force_non_lazy_backward_lowering": True,
    # It may run more than once.
    "donated_buffer": False,
}
NO_AUTOGRAD_CACHE = {"enable_autograd_cache": False}
#: Inductor writes no module for a pass without operations, unless told that it will be stored.
MODULE_FOR_EMPTY_PASS = {"bundled_autograd_cache": True}


@contextmanager
def configured(config: Any, values: Mapping[str, object]) -> Iterator[None]:
    """Change one of the three configs for a while, leaving out the keys that this version lacks."""
    with config.patch({key: value for key, value in values.items() if hasattr(config, key)}):
        yield


@contextmanager
def without_fake_gpu() -> Iterator[None]:
    """Keep fake tensors from setting up a stand-in for a missing GPU, except on the main thread.

    In torch 2.11 it dies with its thread, and the next compile in any other crashes.
    """
    import torch

    with ExitStack() as stack:
        if torch.__version__ < "2.14" and current_thread() is not main_thread():
            name = "_ensureCUDADeviceGuardSet"
            stack.callback(setattr, torch._C, name, getattr(torch._C, name))
            setattr(torch._C, name, lambda: None)
        yield


@contextmanager
def hiding_floats(fake_mode: Any) -> Iterator[None]:
    """Keep AOTAutograd from knowing of symbolic floats that are no longer in the graph.

    torch 2.11 to 2.16 would have Dynamo start over with each of them as a constant.
    """
    shapes = fake_mode.shape_env
    hints = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
    with ExitStack() as stack:
        for symbol in [symbol for symbol in hints if not symbol.is_integer]:
            stack.callback(hints.__setitem__, symbol, hints.pop(symbol))
        yield


def fixed_numbers(fake_mode: Any) -> tuple[bool, bool]:
    """Return whether the trace has needed the value of a symbolic size, and that of a float."""
    shapes = fake_mode.shape_env
    fixed = [symbol for symbol, value in shapes.replacements.items() if value.is_number]
    is_size = [".size()" in shapes.var_to_sources[symbol][0].name for symbol in fixed]
    equations = [x.expr for x in shapes.guards if x.expr.is_Equality and x.expr.rhs.is_number]
    symbols = {*fixed}.union(*(x.free_symbols for x in equations))
    return any(is_size), not all(x.is_integer for x in symbols)


#: What the text of a symbolic size, or of a guard on sizes, may call. These are for integers.
SIZE_FUNCTIONS: dict[str, Function] = {
    **dict.fromkeys(("Max", "torch.sym_max"), max),
    **dict.fromkeys(("Min", "torch.sym_min"), min),
    **dict.fromkeys(("ToFloat", "torch.sym_float"), float),
    "Abs": operator.abs,
    "CeilToInt": math.ceil,
    "FloorToInt": math.floor,
    "TruncToInt": math.trunc,
    "PowByNatural": operator.pow,
    "torch._sym_sqrt": math.sqrt,
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
}


def symbolic_size_functions() -> dict[str, Function]:
    """Return `SIZE_FUNCTIONS` for symbolic sizes, on which some of those would add guards."""
    import torch

    return SIZE_FUNCTIONS | {
        "Max": lambda *sizes: functools.reduce(torch.sym_max, sizes),
        "Min": lambda *sizes: functools.reduce(torch.sym_min, sizes),
        "ToFloat": torch.sym_float,
    }


def size_conditions(fake_mode: Any) -> tuple[list[str], dict[str, str]]:
    """Return what the current compile assumes of its inputs' layouts, and each symbol's source.

    Both are Python, over the arguments by name: ``L['a0'].size()[1]``.
    """
    shapes = fake_mode.shape_env
    tracked = list(shapes.tracked_fakes)
    conditions = shapes.produce_guards(
        [x.fake for x in tracked],
        [x.source for x in tracked],
        input_contexts=[x.symbolic_context for x in tracked],
        ignore_static=False,
    )
    sources = {
        str(symbol): found[0].name for symbol, found in shapes.var_to_sources.items() if found
    }
    # Torch has a symbol ready for the value of each 0-d float, which no traced graph reads.
    return [x for x in conditions if not x.startswith("not math.isnan(")], sources


# Errors of the compiler


def inner_error(error: BaseException) -> BaseException:
    """Return the exception that Dynamo or Inductor has wrapped in `error`, or else that itself."""
    inner = getattr(error, "inner_exception", None)
    return error if inner is None else inner_error(inner)


def user_stack(error: BaseException) -> Sequence[traceback.FrameSummary]:
    """Return where in the traced code Dynamo has failed."""
    return getattr(error, "real_stack", None) or ()


def lacks_cpp_compiler(error: BaseException | None) -> bool:
    """Return whether `error` comes from Inductor finding no C++ compiler."""
    while error is not None:
        if "InvalidCxxCompiler" in f"{type(error).__name__} {error}":
            return True
        error = error.__cause__ or error.__context__
    return False


# The nodes of Dynamo's and AOTAutograd's graphs

#: The namespace of torch's control flow, and its operators that only differentiate otherwise.
HIGHER_ORDER = "higher_order"
CUSTOM_GRADIENT, CHECKPOINT = "autograd_function_apply", "tag_activation_checkpoint"
#: How the names start of the changes to torch's state that Dynamo does not undo after a failure.
SWITCHES = ("enter_dual_level", "exit_dual_level", "saved_tensors_hooks", "set_")


def example_of(node: fx.Node) -> Any:
    """Return the fake tensor or symbolic number that a node has given, if any."""
    return node.meta.get("example_value", node.meta.get("val"))


def set_example(node: fx.Node, example: object) -> None:
    node.meta["example_value"] = node.meta["val"] = example


def visible_outputs(output: fx.Node, count: int) -> Iterable[int]:
    """Return the positions of the outputs that are not just saved for the backward pass."""
    positions: Iterable[int] = output.meta.get("user_visible_output_idxs", range(count))
    return positions


def is_gradient(placeholder: fx.Node) -> bool:
    """Return whether an input of a backward pass is a gradient, and not a saved value."""
    return placeholder.name.startswith("tangents")


def differentiated_output(placeholder: fx.Node) -> int:
    """Return the position of the forward output whose gradient an input of a backward pass is."""
    return int(placeholder.meta["desc"].output.idx)


# For the shortcuts

#: What the Python that Inductor generates calls its entry point, helpers and kernels.
ENTRY, ALLOCATE, REINTERPRET = "call", "empty_strided_cpu", "reinterpret_tensor"
CHECK_LAYOUT, EXTERN_KERNELS = "assert_size_stride", "extern_kernels"
KERNEL_PREFIX, KERNEL_FUNCTION = "cpp_fused", "kernel"
CHECK_ALIGNMENT = "assert_alignment"
#: Patterns for its launch of a Triton kernel, and for its calls that only prepare those on CUDA.
TRITON_LAUNCH = r"triton_\w+\.run"
AROUND_TRITON = (
    r"args\.clear|assert_\w+|copy_if_misaligned|empty_strided_cuda|get_raw_stream"
    r"|reinterpret_tensor|torch\.cuda\.(_DeviceGuard|set_device)"
)
#: From torch 2.14 on, this stands for `CHECK_LAYOUT` after an operator. It also takes a dtype.
CHECK_METADATA = "assert_tensor_metadata"
#: The environment variable in which a kernel finds the function that gives an operand's address.
DATA_GETTER = "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"
#: The libraries of torch's that a kernel may be linked with: for threads, errors and vector maths.
LIBRARIES = ("libgomp", "libomp", "libc10", "libtorch_cpu")


def announce_data_getter() -> None:
    """Put the address that Inductor's kernels need when they are loaded into the environment."""
    os.environ[DATA_GETTER] = str(_this.data_getter)


def build_extension(source: str, include: str) -> bytes:
    """Return the file of an extension module, built with Inductor's compiler, flags and cache."""
    import torch

    flags = [f"-I{shlex.quote(include)}"]
    # It saves the search for vector instructions, which takes seconds.
    options = {"needs_vec_isa": False} if torch.__version__ >= "2.13" else {}
    library = _this.codecache.CppCodeCache.load(source, extra_flags=flags, **options)
    return Path(library._name).read_bytes()


_FLAG_SETTERS = (
    "_set_cu",
    "_set_deterministic",
    "_set_float32",
    "_set_fp32",
    "_set_mkldnn",
    "_set_onednn",
    "_set_sdp",
)


def sets_flag(builtin: Function) -> bool:
    """Return whether a function in C chooses among kernels, as for ``torch.backends``."""
    return builtin.__name__.startswith(_FLAG_SETTERS)


def guarded_settings() -> str:
    """Return the present values of all that the first function of `checks_in_cpp` compares."""
    try:
        return str(_this.GlobalStateGuard().__getstate__())
    except (AttributeError, ImportError):  # Then that shortcut is off too.
        return ""


def checks_in_cpp(
    examples: Sequence[torch.Tensor], shapes: list[Any], strides: list[Any]
) -> tuple[Function, Function]:
    """Return two tests: that torch's settings are unchanged, and that tensors are like `examples`.

    In `shapes` and `strides`, ``None`` stands for any value.
    """
    settings = _this.GlobalStateGuard().check
    tensors = _this.TensorGuards(*examples, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)
    if not (settings() is True and tensors.check(*examples) is True):
        raise ValueError("The guards fail on what they were made of.")
    return settings, tensors.check


def generated_module(compiled: Function) -> tuple[str, dict[str, Any]]:
    """Return the source and globals of the module that Inductor has written for `compiled`.

    It lies under AOTAutograd's wrappers. Raises `LookupError` if there is none.
    """
    found: dict[int, Any] = {}
    todo, seen = [compiled], set()
    while todo:
        value: Any = todo.pop()
        if type(value).__name__ == "CompiledFxGraph":
            found[id(value)] = value
        elif id(value) not in seen and _may_hold_graph(value):
            seen.add(id(value))
            todo += gc.get_referents(value)
    if len(found) != 1:
        raise LookupError("Inductor's output is not to be found.")
    (output,) = found.values()
    return output.source_code, output.current_callable.__globals__


def _may_hold_graph(value: object) -> bool:
    if isinstance(value, dict):
        return "__spec__" not in value  # A module's globals lead to everything.
    wrappers = FunctionType, MethodType, CellType, tuple, functools.partial
    return isinstance(value, wrappers) or type(value).__name__ == "SerializableCompiledFunction"


def compiled_codes(entry: FunctionType) -> list[CodeType]:
    """Return the bytecode that Dynamo has put in the place of `entry`'s."""
    return [compiled.code for compiled in _this.cache_entries(entry.__code__)]


# Inside Dynamo


def as_float_source(source: str) -> str | None:
    """Return the expression for a float, if `source` is that of the tensor Dynamo passes it in."""
    return source.removeprefix("___as_tensor") if source.startswith("___as_tensor(") else None


class DynamoFrame:
    """The frame that Dynamo is tracing, as a function given to `comptime` sees it."""

    def __init__(self, context: Any) -> None:
        # The context can read constants, but neither assign nor show sources and guards.
        self._tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._output = self._tx.output
        self.graph: fx.Graph = context.graph()
        self.graph_break: Callable[[str], None] = context.graph_break
        #: What xpcompile remembers for the length of the trace.
        self.notes: dict[str, Any] = vars(self._output).setdefault("xpcompile", {})
        #: What the expressions of sources refer to.
        self.scope = {"L": self._output.local_scope, "G": self._output.global_scope}

    def __getitem__(self, name: str) -> DynamoValue:
        return DynamoValue(self._tx.symbolic_locals[name], self._output)

    def __setitem__(self, name: str, value: DynamoValue | bool) -> None:
        """Assign to a local variable. For a bool, it must hold one already."""
        variables = self._tx.symbolic_locals
        variables[name] = (
            value.variable if isinstance(value, DynamoValue) else variables[name].create(value)
        )

    def add_node(self, fn: Function, *args: object) -> None:
        """Add a call of `fn` to Dynamo's graph."""
        self._output.create_proxy("call_function", fn, args, {})

    def interrupt(self, error: Exception) -> None:
        """End this trace before the next instruction of its innermost frame, from any thread."""

        def step() -> None:
            raise error

        if (innermost := self._output.current_tx) is not None:  # The trace may have just ended.
            innermost.step = step

    def graphs(self) -> list[fx.Graph]:
        """Return the trace's graph and those of its loops and branches, with no node dropped."""
        modules = self._output.nn_modules.values()
        from torch import fx

        return [self.graph, *(x.graph for x in modules if isinstance(x, fx.GraphModule))]

    def submodule(self, node: fx.Node) -> fx.GraphModule:
        """Return the loop body or branch that a ``get_attr`` node refers to."""
        module: fx.GraphModule = self._output.nn_modules[node.target]
        return module

    def evaluate(self, source: str) -> object:
        """Return the real value of an expression in Dynamo's guards."""
        return eval(source, _this.guard_helpers(), self.scope)

    def guarded_values(self) -> dict[str, object]:
        """Return, by source, all that the guards look at and the objects on the way there."""
        values: dict[str, object] = {}
        for source in (x for guard in self._output.guards for x in _sources_of(guard) if x):
            if source not in values:
                try:
                    values[source] = self.evaluate(source)
                except _NOT_A_VALUE:
                    values[source] = None  # It is absent, or no Python value.
        return values

    def codes(self) -> list[CodeType]:
        """Return the code of the functions that have been traced."""
        return list(self._output.tracing_context.traced_code)

    def returns_generator(self) -> bool:
        """Return whether the frame's variable ``result`` holds a generator."""
        return "Generator" in type(self._tx.symbolic_locals["result"]).__name__

    def draws_in_python(self) -> bool:
        """Return whether the traced code has called Python's ``random``."""
        return bool(self._output.random_calls)

    def has_side_effects(self) -> bool:
        """Return whether an object older than the call has changed, other than torch's modes."""
        return any(
            type(variable.mutation_type).__name__.endswith("Existing")
            and "ModeStack" not in type(variable).__name__
            for variable in self._output.side_effects._get_modified_vars()
        )


#: Torch asserts when it is asked for a function mode, since a trace has set those aside.
_NOT_A_VALUE = (
    AssertionError,
    AttributeError,
    LookupError,
    NameError,
    SyntaxError,
    TypeError,
    ValueError,
)


def _sources_of(guard: Any) -> Iterator[str]:
    source = guard.originating_source
    while source is not None:
        yield source.name
        source = getattr(source, "base", None)


class DynamoValue(NamedTuple):
    """A value in Dynamo's trace. Methods with an optional result give ``None`` for other kinds."""

    variable: Any
    output: Any

    def kind(self) -> type:
        kind: type = self.variable.realize().python_type()
        return kind

    def source(self) -> str | None:
        """Return the expression for a value that is older than the call. Asking adds no guard."""
        return None if self.variable.source is None else str(self.variable.source.name)

    def guard_identity(self, *, of_owner: bool) -> None:
        """Guard on the id of a value with a source, or of the object that it is read from."""
        source = self.variable.source.base if of_owner else self.variable.source
        self.output.guards.add(source.make_guard(lambda builder, guard: builder.ID_MATCH(guard)))

    def proxy(self) -> fx.Proxy | None:
        """Return the FX proxy of a tensor or of a symbolic number."""
        proxy = getattr(self.variable.realize(), "proxy", None)
        from torch import fx

        return self.variable.as_proxy() if isinstance(proxy, fx.Proxy) else None

    def constant(self) -> tuple[object] | None:
        """Return a constant's value in a tuple of one, since it may be ``None`` itself."""
        return (self.variable.as_python_constant(),) if self.variable.is_python_constant() else None

    def items(self) -> dict[object, DynamoValue]:
        """Return the contents of a tuple, list or dict, by index or key."""
        items = self.variable.realize().items
        if isinstance(items, dict):
            return {
                key.vt.as_python_constant(): DynamoValue(item, self.output)
                for key, item in items.items()
            }
        return {i: DynamoValue(item, self.output) for i, item in enumerate(items)}

    def method(self) -> tuple[DynamoValue, str | FunctionType] | None:
        """Return the instance of a bound method, and its function or, if that is in C, its name."""
        variable = self.variable.realize()
        member = getattr(variable, "fn", None) or getattr(variable, "name", None)
        is_bound = hasattr(variable, "obj") and isinstance(member, (str, FunctionType))
        return (DynamoValue(variable.obj, self.output), member) if is_bound and member else None

    def local_function(self) -> tuple[Any, ...] | None:
        """Return the code, globals, cells, defaults and keyword defaults of a local function."""
        fn = self.variable.realize()
        if not hasattr(fn, "kwdefaults"):
            return None
        cells = map(self.output.side_effects.load_cell, fn.closure.items if fn.closure else ())
        defaults = (x and DynamoValue(x, self.output) for x in (fn.defaults, fn.kwdefaults))
        return fn.get_code(), fn.f_globals, [DynamoValue(x, self.output) for x in cells], *defaults


def size_hint(size: Any) -> int:
    """Return what a size is in the call that is being compiled. `int` would add a guard."""
    return size if isinstance(size, int) else int(size.node.hint or 0)

"""What the monitor has to know about torch's own Python functions."""

from types import CodeType, FrameType

import torch
from torch import Tensor

from xpcompile._core.ir import expressions as ex
from xpcompile._core.runtime import accelerators
from xpcompile._core.state.effects import RANDOM
from xpcompile._core.trace.monitor import Kind, Monitor, Observer
from xpcompile._core.trace.tensors.host_calls import HostCallFinder
from xpcompile._core.trace.tensors.tracer import TensorTracer
from xpcompile._core.util import advice, compat
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.ownership import package_of

_GUARDED_ALREADY = (torch.is_grad_enabled, torch.get_default_dtype, torch.get_default_device)
_CONTROL_FLOW = torch.while_loop.__code__, torch.cond.__code__


class TorchObserver(Observer):
    """Refuses the parts of torch that work outside its operators, and finds host calls."""

    def __init__(self, tracer: TensorTracer, finder: HostCallFinder) -> None:
        self._tracer, self._finder = tracer, finder
        self._calls_modules = False

    @property
    def is_on_host(self) -> bool:
        return self._finder.open is not None

    def is_array(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def kind_of(self, frame: FrameType) -> Kind:
        return "array" if package_of(frame.f_globals) == "torch" else "python"

    def on_call(self, frame: FrameType, kind: Kind) -> None:
        tracer = self._tracer
        if tracer.needs_grad and not torch.is_grad_enabled() and _is_custom_forward(frame.f_code):
            raise Failure("it uses a custom torch.autograd.Function", "Compile the code around it.")
        for extension in tracer.extensions if kind != "array" else ():
            extension.on_call(frame)
        if kind == "library":
            self._finder.on_call(frame)

    def on_platform_call(self, monitor: Monitor, frame: FrameType) -> bool:
        module, code = str(frame.f_globals["__name__"]), frame.f_code
        if code is torch.nn.Module.__call__.__code__:
            self._calls_modules = True
        elif code is torch.distributions.Distribution.__init__.__code__:
            monitor.settings[(compat.validates_distributions,)] = "the validation of distributions"
        elif code in _CONTROL_FLOW:
            # These start Dynamo. The extension for loops has rules to run in their place.
            raise Failure("it uses torch's own control flow", advice.WHILE, hint=Hint.CONTROL_FLOW)
        elif _wraps_a_callee(module, frame):
            raise Failure(
                "it calls torch.compile, or a function under torch.compiler.disable",
                "Compile the code around that call.",
            )
        elif accelerators.is_control(module, code.co_name):
            if frame.f_back and package_of(frame.f_back.f_globals) != "torch":
                raise accelerators.controlled()
        elif code.co_qualname == "checkpoint":
            raise Failure("it uses a checkpoint")
        elif module.startswith("torch.") and module.endswith(".random"):
            raise Failure(*RANDOM)
        else:
            return compat.is_compiler_wrapper(module, code)
        return True

    def on_builtin(self, function: Function, frame: FrameType, kind: Kind) -> None:
        if kind == "array" and compat.sets_flag(function):
            raise Failure("it changes a setting of torch", "Change it around the call.")
        owner = getattr(function, "__self__", None)
        if kind != "array" and isinstance(owner, torch.Generator):
            raise Failure(*RANDOM)
        if isinstance(owner, (torch.Stream, torch.Event)):
            raise accelerators.controlled()

    def on_return(self, frame: FrameType, result: object) -> None:
        for extension in self._tracer.extensions:
            extension.on_return(frame)
        self._finder.on_return(frame, result)

    def guards_getter(self, function: object) -> bool:
        return function in _GUARDED_ALREADY

    def leave(self) -> bool:
        return self._tracer.leave()

    def add_hooks(self) -> None:
        """Guard the hooks that apply to every ``nn.Module``, if the call has used one."""
        for hooks in compat.global_hooks() if self._calls_modules else ():
            self._tracer.run.state.add(ex.Constant(hooks), hooks, "torch's global hooks")


def _is_custom_forward(code: CodeType) -> bool:
    """Return whether ``Function.apply`` runs `code`. In torch 2.16 that has no frame of its own."""
    classes = torch.autograd.Function.__subclasses__()
    for cls in classes:
        classes += cls.__subclasses__()
        if code in (getattr(x, "__code__", None) for x in (cls.forward, cls.setup_context)):
            return True
    return False


def _wraps_a_callee(module: str, frame: FrameType) -> bool:
    """Return whether a frame is a wrapper of Dynamo's around a function that is not torch's."""
    if not compat.is_compiler_wrapper(module, frame.f_code):
        return False
    inner = str(getattr(frame.f_locals["fn"], "__globals__", {}).get("__name__"))
    return inner.partition(".")[0] != "torch" or "compile" in frame.f_code.co_name

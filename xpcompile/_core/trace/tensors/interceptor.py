"""Sees the calls of torch's Python API, for what never reaches the level of ATen operators."""

import functools
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xpcompile._core.ir import torch_ops
from xpcompile._core.ir.operator_builder import require_synchronous
from xpcompile._core.ir.operators import CONSTRUCTORS, aten, is_position, pick_positions
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.trace.extension import Proceed
from xpcompile._core.trace.tensors.host_calls import HostCallFinder
from xpcompile._core.trace.tensors.tracer import TensorTracer
from xpcompile._core.util import advice, bytecode, compat
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.containers import walk
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.hooks import call_watched, unwatched

_READS = ("__bool__", "is_nonzero", "__int__", "__index__", "__float__", "__complex__", "item")
_EXPORTS = ("__array__", "numpy", "tolist", "__dlpack__", "data_ptr", "untyped_storage", "storage")
_CONSTRUCTORS = (*CONSTRUCTORS, "new_tensor")
_SIZES = ("shape", "size", "numel", "nelement", "__len__", "nbytes", "stride", "is_contiguous")
_TEXT = ("__repr__", "__str__", "__format__")
_AUTOGRAD = ("backward", "grad", "register_hook", "retain_grad", "requires_grad_")
_INSIDES = ("__reduce_ex__", "__deepcopy__", "apply_", "map_", "map2_", "storage_offset", "__set__")
#: What Python may learn about a tensor: the guards check it, or it is the same for all.
_GUARDED = frozenset(
    (
        *_SIZES,
        *"__contains__ __dir__ __hash__ allclose device dim dim_order dtype element_size equal "
        "get_device is_complex is_conj is_cpu is_cuda is_floating_point is_inference is_meta "
        "is_mkldnn is_mps is_neg is_nested is_quantized is_same_size is_signed is_sparse "
        "is_sparse_csr is_xla is_xpu itemsize layout names ndim ndimension requires_grad "
        "result_type type __dlpack_device__".split(),
    )
)
_HISTORY = ("is_leaf", "grad_fn", "retains_grad")
_USES_AUTOGRAD = "it uses autograd itself", "Differentiate the compiled function from outside."


class Interceptor(TorchFunctionMode):
    """A function mode that traces reads, constructors and indexing, and refuses the unguarded."""

    def __init__(self, tracer: TensorTracer, host_call_finder: HostCallFinder) -> None:
        super().__init__()
        self.tracer = tracer
        self.host_call_finder = host_call_finder

        self._proceed: Proceed = self._intercept
        for extension in reversed(tracer.extensions):
            self._proceed = functools.partial(extension.intercept, self._proceed)

    @unwatched
    def __torch_function__(
        self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self._proceed(func, args, kwargs or {})

    def _intercept(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        tracer = self.tracer
        if tracer.run.overdue is not None and tracer.run.active:
            tracer.run.stop(tracer.run.overdue)
        name = getattr(func, "__name__", "")
        if is_attribute := name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _EXPORTS and (tracer.run.active or self.host_call_finder.open):
            tracer.run.attempt(self.host_call_finder.export, args[0], name)
        if not tracer.run.active:
            if tracer.run.failure is not None and compat.dispatch_mode() is tracer:
                tracer.leave()
            return func(*args, **kwargs)
        if compat.active_transform() is not None:
            tracer.run.stop(Failure("it uses a torch.func transform", hint=Hint.NEEDS_WAITING))
        elif name in _READS:
            return self._read(func, name, args[0])
        elif name in _TEXT:
            tracer.run.stop(Failure("it turns an array into text", advice.CALLBACK))
        elif name in _INSIDES:
            tracer.run.stop(Failure("it reaches into the insides of a tensor"))
        elif name in _AUTOGRAD:
            wanted = (*args[1:], *kwargs.values(), True)[0]
            if name != "requires_grad_" or args[0].requires_grad != wanted:
                tracer.run.stop(Failure(*_USES_AUTOGRAD))
        elif name == "data":
            return self._data(args[0])
        elif name in _SIZES and args[0] in tracer.masks.selections:
            frame = tracer.run.caller()
            if not bytecode.compares_with_empty_tuple(frame.f_code, frame.f_lasti):
                tracer.run.attempt(tracer.value_of, args[0])
        elif name in _CONSTRUCTORS:
            return self._construct(func, name, args, kwargs)
        elif name in ("__getitem__", "__setitem__"):
            return self._index(func, *args)
        elif name == "tensor_split":
            for sections in tensors_in((args[1:], kwargs)):
                tracer.run.attempt(self.host_call_finder.export, sections, "tolist")
        if type(func) is FunctionType:  # It may call the user's code.
            result = call_watched(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if name not in _GUARDED and _tells_python(name, is_attribute, args, result):
            tracer.run.stop(Failure(f"it reads a tensor's {name}, which is not guarded"))
        return result

    def _data(self, tensor: Tensor) -> Tensor:
        """Trace ``tensor.data`` as a detached alias, which must not be written to."""
        tracer = self.tracer
        with tracer.run.pause():
            data = tensor.data
            if value := tracer.run.attempt(tracer.compute, aten.detach.default, tensor):
                tracer.values[data] = value
                tracer.aliased.add_data(value)
        return data

    def _read(self, func: Function, name: str, tensor: Tensor) -> object:
        with self.tracer.run.pause():
            value = func(tensor)
            self.tracer.reads.convert(tensor, value, is_index=name == "__index__")
        return value

    def _construct(self, func: Function, name: str, args: Args, kwargs: Kwargs) -> object:
        """Trace a call such as ``torch.asarray(data)``, which copies without an operator."""
        tracer = self.tracer
        data = (*args, *kwargs.values())[name == "new_tensor"]
        if isinstance(data, Tensor):
            return func(*args, **kwargs)
        with tracer.run.pause():
            result = func(*args, **kwargs)
        if result.requires_grad:
            tracer.run.stop(Failure(*_USES_AUTOGRAD))
        tracer.run.attempt(require_synchronous, aten.empty.memory_format, (), kwargs)
        if isinstance(data, (list, tuple)) and tensors_in(data):
            return _stack(data, result).reshape(result.shape)
        tracer.run.attempt(tracer.literal, result)
        return result

    def _index(self, func: Function, x: Tensor, index: object, *value: object) -> object:
        items = index if isinstance(index, tuple) else (index,)
        for item in items:
            if isinstance(item, (list, tuple)):  # The tracer would not see torch read these.
                for tensor in tensors_in(item):
                    self.tracer.run.attempt(self.host_call_finder.export, tensor, "tolist")
        if any(map(is_position, walk(items))):
            x, index = pick_positions(x, index, self.pick)
        return func(x, index, *value)

    def pick(self, x: Tensor, axis: int, position: Tensor, length: int = 1) -> Tensor:
        """Trace the slice of `x` at a `position` along `axis`, without specializing on that."""
        tracer = self.tracer
        with tracer.run.pause():
            i, size = int(position), x.shape[axis]
            if tracer.run.speculations and size >= length:
                i = min(i % size, size - length)
            elif not -size <= i <= size - length:
                tracer.run.stop(Failure("it catches an IndexError", advice.CHECK))
            picked = x.select(axis, i).unsqueeze(axis) if length == 1 else x.narrow(axis, i, length)
            tracer.run.attempt(self._note_pick, x, axis, position, picked)
        return picked

    def _note_pick(self, x: Tensor, axis: int, position: Tensor, picked: Tensor) -> None:
        tracer = self.tracer
        # The view may be made again later, when the position has been changed in place.
        fixed = tracer.compute(aten.clone.default, position)
        node = tracer.append(torch_ops.pick, (tracer.detached(x), axis, fixed, picked.shape[axis]))
        tracer.bind(node, picked)
        tracer.mark_view(node)
        tracer.vary(node.result)


def _tells_python(name: str, is_attribute: bool, args: Args, result: object) -> bool:
    """Return whether torch has answered a question about a tensor other than with an operator."""
    if not args or not isinstance(args[0], Tensor) or name in _EXPORTS:
        return False
    if name in _HISTORY:
        return args[0].requires_grad
    if is_attribute:
        return name.startswith("_") or not isinstance(result, Tensor)
    is_empty = isinstance(result, (tuple, list)) and not result
    return not (result is None or result is NotImplemented or is_empty or tensors_in(result))


def _stack(data: object, like: Tensor) -> Tensor:
    """Build the flattened ``torch.tensor(data)`` with operators, for data with tensors in it."""
    if isinstance(data, (list, tuple)):
        return torch.cat([_stack(item, like) for item in data])
    return torch.as_tensor(data, dtype=like.dtype, device=like.device).detach().reshape(-1)

"""An accelerator that torch takes for real, whose memory and kernels are the CPU's.

It refuses to mix devices where CUDA does, and counts each time that the host would have to wait for
it. So it shows where a graph keeps its values. It shows nothing of a GPU's arithmetic or timing.
"""

import functools
import time

import torch
from torch._dynamo import device_interface
from torch._inductor import config as inductor_config
from torch._inductor.codegen import common, cpp, wrapper
from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

from xpcompile._core.util.hooks import unwatched  # A trace does not look into real kernels.

NAME = "simulated"
aten = torch.ops.aten
_AS_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
#: These take indices from the CPU as well.
_INDEXING = aten.index, aten.index_put_, aten._index_put_impl_
#: The size of their results depends on the data, so CUDA waits for it.
_WAITING = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape


class Module(backend_registration._DummyBackendModule):
    """This is ``torch.simulated``. Tests read the counts, and set the rest."""

    waits = waits_for_all_streams = largest_allocation = 0
    is_capturing, has_float64 = False, True
    #: The seconds that kernels have taken without the host, which only events see.
    busy_seconds = seconds_per_kernel = 0.0

    def is_current_stream_capturing(self):
        return self.is_capturing

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


module = Module()


class Event(torch.Event):
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, "cpu")

    def record(self, stream=None):
        self.time = time.perf_counter() + module.busy_seconds

    def synchronize(self):
        _wait()

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


def _wait():
    if module.is_capturing:
        raise RuntimeError("operation not permitted when stream is capturing")
    module.waits += 1


def _synchronize(device):
    _wait()
    module.waits_for_all_streams += 1


def _is_here(x):
    return isinstance(x, torch.Tensor) and x.device.type == NAME


def _on_host(x):
    """Return a tensor on the CPU over the same memory."""
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not _is_here(x):
        return getattr(x, "host", x) if isinstance(x, torch.UntypedStorage) else x
    storage = x.untyped_storage()
    host = torch.empty(0, dtype=x.dtype, device="cpu")
    host.set_(storage.host, x.storage_offset(), x.shape, x.stride())
    return host.conj() if x.is_conj() else torch._neg_view(host) if x.is_neg() else host


def _pointing(x, host, storages):
    """Make `x` a tensor over the memory of `host`, and return it."""
    memory = host.untyped_storage()
    storage = next((s for s in storages if s.host is memory and _is_intact(s)), None)
    if storage is None:
        storage = _storage_over(memory)
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_AS_CPU, x, storage, *layout)
    torch._C._set_conj(x, host.is_conj())
    torch._C._set_neg(x, host.is_neg())
    return x


def _storage_over(memory):
    place = memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(*place)
    storage.host = memory
    module.largest_allocation = max(module.largest_allocation, memory.nbytes())
    return storage


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """Torch's own would ask for an allocator, which this device lacks."""
    return _storage_over(clone(storage.host)) if hasattr(storage, "host") else clone(storage)


def _is_intact(storage):
    return storage.data_ptr() == storage.host.data_ptr()


@unwatched
def _run(op, /, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        leaves, structure = pytree.tree_flatten((args, kwargs))
        _account(op, args, kwargs, [x for x in leaves if isinstance(x, torch.Tensor)])
        hosts = list(map(_on_host, leaves))
        given = {id(host): x for host, x in zip(hosts, leaves, strict=True) if host is not x}
        storages = [x.untyped_storage() for x in leaves if _is_here(x)]
        host_args, host_kwargs = pytree.tree_unflatten(hosts, structure)
        # A number that torch has wrapped in a tensor arrives as a number again.
        has_number = op._overloadname.startswith("Tensor") and not isinstance(
            args[-1], torch.Tensor
        )
        result = (op.overloadpacket if has_number else op)(*host_args, **host_kwargs)

        def back(host):
            if host.dtype == torch.float64 and not module.has_float64:
                raise TypeError("This device does not support float64.")
            x = given.get(id(host))
            x = torch._C._acc.create_empty_tensor((), host.dtype) if x is None else x
            return _pointing(x, host, storages)

        return pytree.tree_map_only(torch.Tensor, back, result)


def _account(op, args, kwargs, tensors):
    module.busy_seconds += module.seconds_per_kernel
    if op.overloadpacket in _INDEXING:
        if any(x.is_cpu or x.dtype == torch.bool for x in args[1] if x is not None):
            _wait()
    elif any(x.is_cpu and x.ndim for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    elif any(tag in op.tags for tag in _WAITING):
        _wait()


@unwatched
def _copy_from(source, target, non_blocking=False):
    with torch._C.DisableTorchFunction():
        if source.device != target.device and not non_blocking:
            _wait()
        _on_host(target).copy_(_on_host(source))
    return target


@unwatched
def _to_copy(x, *, non_blocking=False, memory_format=torch.preserve_format, **options):
    """Torch's own would ask for pinned memory, which this device lacks."""
    with torch._C.DisableTorchFunction():
        return torch.empty_like(x, memory_format=memory_format, **options).copy_(x, non_blocking)


def _call_kernel(self, name, call_args, **options):
    self.writeline(self.wrap_kernel_call(name, call_args))


def install():
    """Register the device. That cannot be undone, so it is for a process of its own."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    for name in torch._C._dispatch_get_all_op_names():
        space, _, short = name.partition("::")
        if space == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
            packet, _, overload = short.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            run = (
                functools.partial(op.redispatch, _AS_CPU)
                if op.is_view
                else functools.partial(_run, op)
            )
            _kernels.impl(short, run, "PrivateUse1")
    _kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    _kernels.impl("_to_copy", _to_copy, "PrivateUse1")
    torch.UntypedStorage.clone = _clone_storage
    torch.Event, torch._C._accelerator_synchronizeDevice = Event, _synchronize
    # Inductor writes C++ for it, as for the CPU.
    common.register_backend_for_device(NAME, cpp.CppScheduling, wrapper.PythonWrapperCodegen)
    wrapper.PythonWrapperCodegen._generate_kernel_call_helper = _call_kernel
    inductor_config.cuda_backend = "cpp"
    inductor_config.loop_ordering_after_fusion = False  # These two take any other device for a GPU.
    inductor_config.loop_reindexing_after_fusion = False
    common.register_device_op_overrides(NAME, CpuDeviceOpOverrides())
    device_interface.register_interface_for_device(NAME, device_interface.CpuInterface)


_kernels = torch.library.Library("aten", "IMPL")

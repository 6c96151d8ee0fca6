"""Tensors over memory that something else owns, which a graph would treat as its own.

``torch.asarray(a)`` shares the memory of the NumPy array `a`, but a trace keeps a copy of the
data. That is sound for as long as both only read it. ``x.data`` shares the memory of `x` behind
autograd's back.
"""

from torch import Tensor

from xpcompile._core.ir.blocks import Value
from xpcompile._core.util.arrays import same_data
from xpcompile._core.util.errors import Failure

_COPY = "Copy it, as with xp.asarray(a, copy=True)."


class AliasedBuffers:
    """The values of one trace that alias other memory, and the checks on their use."""

    def __init__(self) -> None:
        #: For each value over NumPy's memory: the tensor, and a copy of its first data.
        self._of_numpy: dict[Value, tuple[Tensor, Tensor]] = {}
        #: The values whose ``.data`` has been taken.
        self._untracked: set[Value] = set()

    def __bool__(self) -> bool:
        return bool(self._of_numpy or self._untracked)

    def add_array(self, value: Value, tensor: Tensor) -> None:
        self._of_numpy[value] = tensor, tensor.clone()

    def add_data(self, value: Value) -> None:
        self._untracked.add(value.base)

    def require_readable(self, value: Value) -> None:
        if value.base in self._of_numpy and not same_data(*self._of_numpy[value.base]):
            raise Failure("it changes a NumPy array that shares memory with a tensor", _COPY)

    def require_writable(self, value: Value) -> None:
        if value.base in self._untracked:
            raise Failure("it changes a tensor through .data", "Use torch.no_grad() instead.")
        if value.base in self._of_numpy:
            raise Failure("it changes a tensor that shares memory with a NumPy array", _COPY)

    def require_own(self, value: Value) -> None:
        """Raise a `Failure` if a result of the call shares memory with a NumPy array."""
        if value.base in self._of_numpy:
            raise Failure("it returns a tensor that shares memory with a NumPy array", _COPY)

"""Tries each operator on tiny real tensors, since a trace on fake ones lets through too much.

torch works out the type of a fake result in Python, apart from the kernel. It takes dtypes that the
kernel refuses, and numbers that overflow. Inductor would then compute something where the plain
call raises, or in another dtype.
"""

import torch
from torch import Tensor

from xpcompile._core.ir.operators import by_name, is_seeded, is_view
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.util import compat, interrupts
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.containers import transform
from xpcompile._core.util.errors import Failure, summary

#: Words in an error by which a kernel refuses a dtype or a number, whatever the shapes are.
_REFUSALS = ("not implemented for", "overflow", "not support", "type")


def require_real(op: Operator, args: Args, kwargs: Kwargs, fake: object) -> None:
    """Raise a `Failure` unless the kernel takes such arguments, and gives `fake`'s dtypes."""
    given = by_name(op, args, kwargs)
    has_size = tensors_in(args) or "size" in given
    if op.namespace != "aten" or is_view(op) or is_seeded(op) or not has_size:
        return
    with compat.without_modes(), torch.no_grad():
        small = {name: _shrunk(name, value) for name, value in given.items()}
        if any(x is NotImplemented for x in small.values()):
            return
        try:
            real = op(
                *(small[name] for name in list(given)[: len(args)]), **{k: small[k] for k in kwargs}
            )
        except (RuntimeError, TypeError, ValueError, IndexError, OverflowError) as error:
            interrupts.reraise(error)
            if any(words in str(error) for words in _REFUSALS):
                raise Failure(f"{op} refuses its arguments ({summary(error)})") from None
            return
    pairs = zip(tensors_in(real), tensors_in(fake), strict=False)
    if any(a.dtype != b.dtype and a.numel() for a, b in pairs):  # An empty one is a placeholder.
        raise Failure(f"torch's tracer gets the dtype of {op} wrong")


def _shrunk(name: str, value: object) -> object:
    """Return an argument shrunk for tiny tensors, or `NotImplemented` if it may mean large ones."""
    if name == "size":
        return [2] * len(value) if isinstance(value, (list, tuple)) else NotImplemented
    if name == "correction":  # It would warn.
        return 0
    if name in _LENGTHS and value is not None:
        return NotImplemented
    return transform(_tiny, value)


#: The parameters that can make a result large, however small the operands are.
_LENGTHS = ("n", "output_size", "pad", "padding", "repeats", "stride", "minlength", "bins")


def _tiny(x: object) -> object:
    if isinstance(x, Tensor):
        shape = [0 if isinstance(n, int) and not n else 2 for n in x.shape]
        return torch.full(shape, int(x.is_floating_point()), dtype=x.dtype, device=x.device)
    return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(x), x)

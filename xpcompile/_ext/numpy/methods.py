"""The methods and attributes of arrays, each as a function that takes the array first.

Most are NumPy's function of the same name. The others are defined here by what they do to a real
array, so that they can have rules and be host calls just as those can.
"""

from typing import Any

import numpy as np

from xpcompile._core.util.aliases import Array, Function

_LIKE_FUNCTIONS = (
    "all any argmax argmin argpartition argsort choose cumprod cumsum diagonal dot max mean min "
    "nonzero prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace var"
).split()


def astype(x: Array, /, *args: Any, **kwargs: Any) -> Array:
    return x.astype(*args, **kwargs)


def copy(x: Array, /, order: Any = "C") -> Array:
    return x.copy(order)


def flatten(x: Array, /, order: Any = "C") -> Array:
    return x.flatten(order)


def view(x: Array, /, *args: Any, **kwargs: Any) -> Array:
    return x.view(*args, **kwargs)


def conjugate(x: Array, /) -> Array:
    return x.conjugate()


def clip(x: Array, /, min: Any = None, max: Any = None, *args: Any, **kwargs: Any) -> Array:
    return x.clip(min, max, *args, **kwargs)


def reshape(x: Array, /, *shape: Any, **kwargs: Any) -> Array:
    return x.reshape(*shape, **kwargs)


def transpose(x: Array, /, *axes: Any) -> Array:
    return x.transpose(*axes)


def compress(x: Array, /, *args: Any, **kwargs: Any) -> Array:
    return x.compress(*args, **kwargs)


def to_device(x: Array, /, *args: Any, **kwargs: Any) -> Array:
    return x.to_device(*args, **kwargs)


def array_wrap(x: Array, y: Array, /) -> Array:
    return x.__array_wrap__(y)


def fill(x: Array, /, value: Any) -> None:
    x.fill(value)


def sort(x: Array, /, *args: Any, **kwargs: Any) -> None:
    x.sort(*args, **kwargs)


def partition(x: Array, /, *args: Any, **kwargs: Any) -> None:
    x.partition(*args, **kwargs)


def set_flat(x: Array, /, index: Any, value: Any) -> None:
    x.flat[index] = value


#: Those that change the array.
WRITERS = (fill, sort, partition, set_flat)
_OWN = (astype, copy, flatten, view, conjugate, clip, reshape, transpose, compress, to_device)
METHODS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _LIKE_FUNCTIONS},
    **{fn.__name__: fn for fn in (*_OWN, fill, sort, partition)},
    "conj": conjugate,
    "__array_wrap__": array_wrap,
}
ATTRIBUTES: dict[str, Function] = {
    "T": np.transpose,
    "mT": np.matrix_transpose,
    "real": np.real,
    "imag": np.imag,
}

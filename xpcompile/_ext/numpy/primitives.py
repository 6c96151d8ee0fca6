"""The functions of NumPy's that become nodes as they are, and what their parameters are for.

`lowering` has a rule for each of them. Where that does not cover a call, the graph runs NumPy's own
kernel.
"""

import operator
import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from xpcompile._core.util.aliases import Function
from xpcompile._ext.numpy import functions, methods, nodes
from xpcompile._ext.numpy.functions import named
from xpcompile._ext.numpy.runtime import sparse

#: The roles of a parameter. It takes arrays or numbers to compute with, or takes sizes, which may
#: be dynamic. Or it is static, as an axis or a dtype is. In an index, the type of an item decides.
DATA, SIZE, STATIC, INDEX = "ds-i"

OPERATORS = {
    getattr(operator, f"__{name}__"): getattr(np, ufunc)
    for name, ufunc in (
        pair.split(":")
        for pair in (
            "add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder "
            "pow:power matmul:matmul lshift:left_shift rshift:right_shift and:bitwise_and "
            "or:bitwise_or xor:bitwise_xor eq:equal ne:not_equal lt:less le:less_equal gt:greater "
            "ge:greater_equal neg:negative pos:positive abs:absolute invert:invert"
        ).split()
    )
}
SCALAR_TYPES = {np.dtype(code).type for code in "?bhilqBHILQefdFD"}
CONVERSIONS = (
    *named("array asanyarray asarray ascontiguousarray asfortranarray astype copy from_dlpack"),
    *(methods.astype, methods.copy, methods.to_device),
)
_LIKES = named("empty_like ones_like zeros_like")
_TRANSFORMS = named("fft ifft rfft irfft fft2 ifft2 rfft2 fftn ifftn rfftn", np.fft)

#: The roles of the parameters that may be given by position. A ``*`` repeats the last one. None of
#: them is ``out``.
_BY_ROLES: dict[str, list[Function]] = {
    "d": [*SCALAR_TYPES, *named("imag real"), methods.conjugate, nodes.all_positions],
    "d-": [
        *named("argmax argmin around expand_dims ravel round squeeze transpose"),
        *(*named("concatenate stack"), methods.flatten, methods.view, nodes.positions),
        *named("cholesky det inv slogdet", np.linalg),
    ],
    "d--": named("argsort mean pad sort std swapaxes var"),
    "d---": [np.diagonal, np.linalg.norm],
    "d-*": [*CONVERSIONS, methods.transpose],
    "d---s": _LIKES,
    "d-ddd": [np.nan_to_num],
    "dd": [*named("dot inner vdot"), np.linalg.solve],
    "dd-": named("argpartition partition searchsorted"),
    "dd--": [np.isin, nodes.window],
    "dd---s": [np.full_like],
    "ddd": [*named("clip interp where"), methods.clip],
    "ddd-": [sparse.product],
    "dds-": [np.linspace],
    "ds-": [*named("broadcast_to repeat reshape roll"), sliding_window_view],
    "ds--": _TRANSFORMS,
    "ds*": [methods.reshape],
    "di*": [nodes.get_item],
    "s-": [np.ndarray],
    "s--": named("empty ones zeros"),
    "sd--": [np.full],
    "sss--": named("arange eye"),
    "-d*": [np.einsum],
    # These change their first argument.
    "dd-d": [np.copyto, np.fill_diagonal],
    "ddi*": [nodes.set_item, nodes.add_at],
}
ROLES = {fn: roles for roles, each in _BY_ROLES.items() for fn in each}
_OF_UFUNC_METHODS = {"reduce": "d--", "accumulate": "d--"}
_DATA_KEYWORDS = frozenset(
    "a a_max a_min array arrays b element fill_value fp initial kth max min nan neginf object "
    "posinf prototype start stop test_elements v val where x xp".split()
)
_SIZE_KEYWORDS = frozenset("M N k n num repeats s shape shift window_shape".split())

#: These only move the elements of their first argument, which may therefore be strings or objects.
MOVING = frozenset(
    (
        *CONVERSIONS,
        *named("broadcast_to diagonal expand_dims ravel repeat reshape roll squeeze swapaxes"),
        *(np.transpose, methods.flatten, methods.reshape, methods.transpose, methods.view),
        *(nodes.get_item, nodes.window, sliding_window_view),
    )
)
_ELEMENTWISE = frozenset(
    (
        *(*CONVERSIONS, *_LIKES, methods.clip, methods.conjugate, methods.view),
        *named("around clip full_like imag nan_to_num real round where"),
    )
)
#: These are quick, and NumPy warns in them of nothing but an overflow.
_TOTAL = MOVING.union(
    _ELEMENTWISE,
    SCALAR_TYPES,
    named("argmax argmin concatenate dot empty full inner mean ones stack vdot zeros"),
    named(
        "absolute add bitwise_and bitwise_or bitwise_xor ceil conjugate copysign equal fabs floor "
        "fmax fmin greater greater_equal invert isfinite isinf isnan less less_equal logical_and "
        "logical_not logical_or logical_xor matmul maximum minimum multiply negative not_equal "
        "positive rint sign square subtract trunc vecdot"
    ),
    [np.linalg.norm],
)


def ufunc_of(fn: Function) -> np.ufunc | None:
    """Return the ufunc that a function or an operator is, if any."""
    return fn if type(fn) is np.ufunc else OPERATORS.get(fn)


def roles_of(fn: Function, count: int) -> str | None:
    """Return the roles of `count` positional arguments, or ``None`` if `fn` is no primitive."""
    method, ufunc = functions.ufunc_method(fn), ufunc_of(fn)
    roles = (
        DATA * ufunc.nin if ufunc else _OF_UFUNC_METHODS.get(method[1]) if method else ROLES.get(fn)
    )
    if roles is not None and roles.endswith("*"):
        roles = roles[:-1].ljust(count, roles[-2])
    return roles[:count] if roles is not None and count <= len(roles) else None


def role_of_keyword(name: str) -> str:
    return DATA if name in _DATA_KEYWORDS else SIZE if name in _SIZE_KEYWORDS else STATIC


def is_elementwise(fn: Function) -> bool:
    ufunc = ufunc_of(fn)
    return not ufunc.signature if ufunc else fn in _ELEMENTWISE


def is_total(fn: Function) -> bool:
    """Return whether `fn` may run in a branch that is not chosen, unless it computes integers."""
    method = functions.ufunc_method(fn)
    ufunc = method[0] if method and method[1] == "reduce" else ufunc_of(fn)
    return (ufunc or fn) in _TOTAL


def is_numpys(ufunc: np.ufunc) -> bool:
    return vars(np).get(ufunc.__name__) is ufunc


def dotted_name(fn: Function) -> str | None:
    """Return the name of a primitive for `Operation`. A third party's ufunc has none."""
    if method := functions.ufunc_method(fn):
        owner = dotted_name(method[0])
        return owner and f"{owner}.{method[1]}"
    if type(fn) is not np.ufunc:
        return f"{'operator' if fn in OPERATORS else fn.__module__}.{fn.__name__}"
    modules = "numpy", "scipy.special._ufuncs", "scipy.special"
    homes = (x for x in modules if vars(sys.modules.get(x, np)).get(fn.__name__) is fn)
    return next((f"{home}.{fn.__name__}" for home in homes), None)

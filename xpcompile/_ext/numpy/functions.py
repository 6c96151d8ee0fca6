"""Sorts NumPy's functions by how they are traced where no rule lowers them."""

import inspect
import operator
from types import BuiltinMethodType, FunctionType
from typing import Any

import numpy as np

from xpcompile._core.state.kinds import NUMPY_WRITERS
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.origin import name_of
from xpcompile._ext.numpy import methods
from xpcompile._ext.numpy.symbolic import leaves

_DISPATCHER = type(np.sum)


def named(names: str, module: Any = np) -> list[Function]:
    """Return those of a module's functions that this version of NumPy has."""
    return [getattr(module, name) for name in names.split() if hasattr(module, name)]


#: These are written in Python, in terms of others, and are traced through. The rest of NumPy's
#: Python is left to host calls, since it would branch on the data or reach C at once.
COMPOSITE = frozenset(
    named(
        "angle append argwhere array_split atleast_1d atleast_2d atleast_3d average column_stack "
        "corrcoef cov cross cumulative_prod cumulative_sum diag diff dsplit dstack fix "
        "flatnonzero flip fliplr flipud gradient hsplit hstack isclose iscomplex isneginf "
        "isposinf isreal ix_ kron logspace matrix_transpose mean median meshgrid moveaxis "
        "nan_to_num nancumprod nancumsum nanmax nanmean nanmin nanprod nanstd nansum nanvar outer "
        "pad polyval ptp put_along_axis rollaxis rot90 select sinc split stack std "
        "take_along_axis tensordot tile trapezoid tril tril_indices_from triu triu_indices_from "
        "unstack unwrap vander var vsplit vstack"
    )
    + named(
        "cross diagonal matmul matrix_norm matrix_power matrix_transpose multi_dot norm outer "
        "tensordot trace vecdot vector_norm",
        np.linalg,
    )
    + named("fftshift ifftshift", np.fft)
)
#: These ask only for the types of their arguments.
ABOUT_TYPES = frozenset(
    named("can_cast common_type iscomplexobj isrealobj isscalar iterable ndim result_type")
)
#: These take a pandas object for its array, and leave none of the work to pandas.
CONVERTING = frozenset(
    named(
        "array asanyarray asarray ascontiguousarray asfortranarray may_share_memory shares_memory"
    )
)
#: These make or convert arrays, and never ask an argument's ``__array_function__``.
UNDISPATCHED = frozenset(
    named(
        "arange array asanyarray asarray asarray_chkfinite ascontiguousarray asfortranarray empty "
        "eye from_dlpack full identity linspace ones require tri zeros"
    )
)
#: Beside the functions that dispatch, these depend on their arguments alone too.
_PURE = UNDISPATCHED.union(
    ABOUT_TYPES,
    named(
        "bartlett blackman broadcast broadcast_shapes diag_indices hamming hanning indices kaiser "
        "ndarray tril_indices triu_indices"
    ),
    named("fftfreq rfftfreq", np.fft),
)
#: Of the functions that dispatch, these have an effect, call the user's code, or read settings.
_IMPURE = frozenset(
    named(
        "apply_along_axis apply_over_axes array2string array_repr array_str piecewise save "
        "savetxt savez savez_compressed"
    )
)
#: The operators that have a reflected form and one that works in place.
BINARY = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor".split()
IN_PLACE = {getattr(operator, f"__i{x}__"): getattr(operator, f"__{x}__") for x in BINARY}
_BY_LAYOUT = frozenset([*named("ascontiguousarray asfortranarray ravel reshape"), methods.reshape])
_WRITERS = frozenset([*named(" ".join(NUMPY_WRITERS)), *methods.WRITERS, operator.setitem])


def ufunc_method(fn: object) -> tuple[np.ufunc, str] | None:
    """Return the ufunc and the name of the method, if `fn` is such as ``np.add.reduce``."""
    is_method = type(fn) is BuiltinMethodType and isinstance(fn.__self__, np.ufunc)
    return (fn.__self__, fn.__name__) if is_method else None  # type: ignore[attr-defined]


def is_scalar_type(fn: object) -> bool:
    return type(fn) is type and issubclass(fn, (np.number, np.bool_))


def is_pure(fn: Any) -> bool:
    """Return whether `fn` is NumPy's or a ufunc, and has no effect but on its arguments."""
    if type(fn) is _DISPATCHER:
        return fn not in _IMPURE
    if type(fn) is np.ufunc:
        return any("O" not in loop for loop in fn.types)  # Else it may call Python.
    if method := ufunc_method(fn):
        return is_pure(method[0]) and method[1] != "resolve_dtypes"
    is_listed = type(fn) in (FunctionType, BuiltinMethodType, type) and fn in _PURE
    return is_listed or is_scalar_type(fn)


def python_form(fn: Any) -> Function | None:
    """Return the Python function that does the work of `fn`, if that is to be traced through."""
    is_python = type(fn) is FunctionType and fn in _PURE
    return inspect.unwrap(fn) if is_python or fn in COMPOSITE else None


def is_writer(fn: Function) -> bool:
    """Return whether `fn` changes its first argument, and returns nothing."""
    method = ufunc_method(fn)
    return method[1] == "at" if method else fn in _WRITERS


def outputs(fn: Function, args: Args, kwargs: Kwargs) -> list[object]:
    """Return the arguments that a call is going to change."""
    if is_writer(fn) or fn in IN_PLACE:
        return [*args, *kwargs.values()][:1]
    given = args[fn.nin :] if type(fn) is np.ufunc else ()
    return [x for x in leaves((given, kwargs.get("out"))) if x is not None and x is not Ellipsis]


def may_copy_by_layout(fn: Function, args: Args, kwargs: Kwargs) -> bool:
    """Return whether the order of an array in memory decides if a call gives a view or a copy."""
    has_order = any(type(x) is str and x in ("C", "F") for x in (*args, *kwargs.values()))
    return has_order or fn in _BY_LAYOUT


def full_name(fn: Any) -> str:
    """Return what the user has written to call `fn`, such as ``np.linalg.eig``."""
    if method := ufunc_method(fn):
        return f"{full_name(method[0])}.{method[1]}"
    module = str(getattr(fn, "__module__", None))
    if module == methods.__name__:
        return f"the method {fn.__name__} of an array"
    if module == "_operator":
        return f"the operator {fn.__name__}"
    if type(fn) is BuiltinMethodType and not module.startswith("numpy"):
        return fn.__name__
    return f"np{module[5:]}.{fn.__name__}" if module.startswith("numpy") else name_of(fn)

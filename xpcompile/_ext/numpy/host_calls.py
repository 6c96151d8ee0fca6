"""Runs library functions that fail on tensors as host calls on NumPy arrays.

In a retrace, the user's code calls each library function through a wrapper, which sees whether the
trace fails in there. In the next retrace, such a function gets arrays, and becomes a host call.
"""

import functools
import itertools
import sys
from collections.abc import Collection, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from array_api_compat import torch as torch_xp
from torch import Tensor

from xpcompile._core.ir import expressions as ex
from xpcompile._core.state.kinds import is_getter
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util import containers
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._core.util.arrays import fingerprint
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.hooks import unwatched
from xpcompile._core.util.origin import name_of
from xpcompile._core.util.ownership import is_trusted
from xpcompile._core.util.warning_filters import warning_filter
from xpcompile._ext.dynamic.integers import untraced_value
from xpcompile._ext.numpy import dtypes
from xpcompile._ext.numpy.conversion import Converted
from xpcompile._ext.numpy.semantics import NumpySemantics

_NO_LIBRARIES = frozenset({"array_api_compat", "torch", "xpcompile", *sys.stdlib_module_names})
#: What such a call may return beside arrays. The graph holds only while they stay the same.
_LABELS = (type(None), bool, int, str)


class NumpyHostCalls:
    """Wraps the library functions that one retrace calls.

    Those in `on_numpy` become host calls, and those in which the trace fails are added to
    `failures`. Both name a function by its `_identity`.
    """

    def __init__(
        self,
        on_numpy: Collection[object],
        failures: list[object],
        converted: Converted,
        semantics: NumpySemantics,
    ) -> None:
        self._failures = failures
        self._on_numpy, self._converted, self._semantics = on_numpy, converted, semantics
        self._errors = np.geterr()

    def around(self, tracer: Tracer, fn: Any, clone: Function) -> Function:
        """Return what the user's code is to call for `fn`: its `clone`, wrapped if a library's."""
        if not _is_of_library(fn):
            return clone

        def watched(*args: object, **kwargs: object) -> object:
            if not any(isinstance(x, Tensor) for x in self._leaves(fn, args, kwargs)):
                return clone(*args, **kwargs)
            was_tracing, has_failed = tracer.run.failure is None, True
            try:
                if _identity(fn) in self._on_numpy:
                    result = self._call(tracer, fn, args, kwargs)
                else:
                    result = clone(*args, **kwargs)
                has_failed = tracer.run.failure is not None
                return result
            finally:
                self._failures += [_identity(fn)] if was_tracing and has_failed else []

        vars(watched)["__wrapped__"] = fn
        return watched

    @staticmethod
    @unwatched
    def _leaves(fn: Function, args: Args, kwargs: Kwargs) -> list[object]:
        return containers.flatten(_without_partials(fn, args, kwargs))[0]

    @unwatched
    def _call(self, tracer: Tracer, fn: Function, args: Args, kwargs: Kwargs) -> object:
        """Call `fn` on NumPy arrays, add that to the trace as a host call, and return tensors."""
        is_tracing = tracer.run.active
        leaves, structure = containers.flatten(_without_partials(fn, args, kwargs))
        owner = getattr(leaves[0], "__self__", None) if type(leaves[0]) is MethodType else None
        if tracer.run.is_speculative and id(owner) in tracer.run.state.protected:
            tracer.run.stop(Failure(f"it calls {name_of(fn)} in a loop, maybe a side effect"))
        errors = dict(np.geterr().items() - self._errors.items())
        with tracer.run.pause(), self._semantics.suspended():
            forms = tuple(map(self._form, leaves))
            real = [x.clone() if isinstance(x, Tensor) else self._real(x) for x in leaves]
            result, parts = _call_on_numpy(structure, forms, errors, real)
            for kind, part in itertools.pairwise(parts):
                if isinstance(part, Tensor) and kind is not np.ndarray:
                    self._semantics.as_scalar(part)
            if is_tracing:
                for leaf in leaves:
                    _require_lasting(tracer, leaf)
                call = _parts_of_call, (structure, forms, errors, leaves), dict[str, object]()
                tracer.host_call(name_of(fn), call, parts, for_user=True)
        return result

    def _form(self, leaf: object) -> type:
        return self._semantics.stands_for(leaf) if isinstance(leaf, Tensor) else object

    def _real(self, leaf: Any) -> object:
        """Return the caller's own object for a retrace's copy or proxy, as a warm call has it."""
        if type(leaf) is MethodType:
            return MethodType(leaf.__func__, self._real(leaf.__self__))
        if type(leaf) is torch.Size:
            return tuple(map(untraced_value, leaf))
        return self._converted.originals.get(id(leaf), untraced_value(leaf))


def _identity(fn: Any) -> object:
    """Return a key for a function that stays the same from one call to the next."""
    fn = _without_partials(fn, (), {})[0]
    fn = getattr(fn, "__func__", fn)
    return getattr(fn, "__module__", None), name_of(fn)


def _without_partials(fn: Any, args: Args, kwargs: Kwargs) -> tuple[Function, Args, Kwargs]:
    while type(fn) is functools.partial:
        fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords | kwargs
    return fn, args, kwargs


def _is_of_library(fn: Any) -> bool:
    """Return whether `fn` is a library's. NumPy's count only if `xp` has no namesake for them."""
    fn = _without_partials(fn, (), {})[0]
    fn = fn.__func__ if type(fn) is MethodType else fn
    if isinstance(fn, type) or not callable(fn):
        return False
    if type(fn) is FunctionType:
        home = fn.__globals__.get("__name__")
    else:
        home = getattr(fn, "__module__", None) or type(fn).__module__
    package, module = str(home).partition(".")[0], sys.modules.get(str(home))
    if package == "numpy":
        name, namespaces = getattr(fn, "__name__", ""), (torch_xp, torch_xp.linalg, torch_xp.fft)
        return not is_getter(fn) and not any(name in vars(xp) for xp in namespaces)
    return package not in _NO_LIBRARIES and module is not None and is_trusted(module)


def _require_lasting(tracer: Tracer, leaf: Any) -> None:
    """Raise a `Failure` for an object that the function has made, which may hide tensors."""
    leaf = leaf.__self__ if type(leaf) is MethodType else leaf
    if isinstance(leaf, (Tensor, torch.Size, np.ndarray)) or untraced_value(leaf) is not leaf:
        return
    if not isinstance(tracer.emit(leaf, [], for_user=True), (ex.Constant, ex.Variable)):
        raise Failure(f"it passes on a {type(leaf).__name__} that it has made")


# What a graph calls


def _parts_of_call(
    structure: containers.Structure, forms: Sequence[type], errors: Kwargs, leaves: list[object]
) -> list[object]:
    return _call_on_numpy(structure, forms, errors, leaves)[1]


def _call_on_numpy(
    structure: containers.Structure, forms: Sequence[type], errors: Kwargs, leaves: list[object]
) -> tuple[object, list[object]]:
    """Make the call on NumPy, and return its result with tensors in it, and that result's parts.

    If this raises in a warm call, the plain call takes over.
    """
    leaves = list(map(_for_numpy, leaves, forms))
    fn, args, kwargs = containers.unflatten(structure, leaves)
    arrays = [x for x in leaves if type(x) is np.ndarray]
    before = list(map(fingerprint, arrays))
    warnings: list[str] = []

    def hide(text: str) -> bool:
        warnings.append(text)
        return True

    with np.errstate(**errors), warning_filter(hide):
        result = fn(*args, **kwargs)
    if warnings:
        raise Failure("it issues a warning")
    if list(map(fingerprint, arrays)) != before:  # That would not reach the graph.
        raise Failure("it has NumPy change an array in place")
    parts: list[object] = []
    return _for_torch(result, parts, arrays), parts


def _for_numpy(leaf: Any, form: type) -> object:
    """Return a leaf as NumPy is to get it. An array is copied; the tensors are copies already."""
    if type(leaf) is np.ndarray:
        return leaf.copy("K")
    if isinstance(leaf, Tensor):
        leaf = leaf.numpy(force=True)
    elif type(leaf) is torch.Size or type(leaf) is torch.dtype:
        return tuple(leaf) if isinstance(leaf, tuple) else dtypes.of(leaf)
    if form is list or form is np.generic:
        return leaf.tolist() if form is list else leaf[()]
    return leaf


def _for_torch(value: Any, parts: list[object], arrays: list[Array]) -> object:
    """Return `value` with tensors for its arrays.

    All that the caller can learn from it is added to `parts`: each type, and then its data.
    """
    kind = type(value)
    parts.append(kind)
    if kind is np.ndarray:
        if not value.flags.writeable or any(np.may_share_memory(value, x) for x in arrays):
            raise Failure("it gets a view of another array from NumPy")
        arrays.append(value)
    if kind is np.ndarray or isinstance(value, np.generic):
        parts.append(torch.from_numpy(np.array(value, order="C")))
        return parts[-1]
    if kind in _LABELS:
        parts.append(value)
        return value
    if isinstance(value, tuple) and hasattr(value, "__dict__"):  # Some have further attributes.
        clone = tuple.__new__(kind, [_for_torch(x, parts, arrays) for x in value])
        vars(clone).update(_for_torch(dict(vars(value)), parts, arrays))
        return clone
    if (children := containers.children(value)) is None:
        raise Failure(f"it gets a {kind.__name__} from NumPy")
    keys, items = children
    parts.append(keys if isinstance(keys, range) else repr(keys))
    flat = kind, keys, (None,) * len(items)
    return containers.unflatten(flat, [_for_torch(x, parts, arrays) for x in items])

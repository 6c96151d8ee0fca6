"""The proxy for one of SciPy's sparse matrices or arrays.

It can be multiplied with arrays, transposed, conjugated and asked for its diagonal. Any other use
runs plain, or in a host call. SciPy is never imported here: a program with such a matrix has done
that.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from xpcompile._core.function.arguments import arrays_in
from xpcompile._core.ir import expressions as ex
from xpcompile._core.state.facts import Fact
from xpcompile._core.state.values import Conditions, Values
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Array
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.hooks import unwatched
from xpcompile._ext.numpy import tables
from xpcompile._ext.numpy.runtime.sparse import extent_of, handle_of, product
from xpcompile._ext.numpy.tables import ArrayLike, TableState

if TYPE_CHECKING:
    from xpcompile._ext.numpy.tracer import NumpyTracer

#: The attributes that the guards cover.
_GUARDED = ("dtype", "format", "ndim")
#: The methods between a product and SciPy's kernel. A graph skips them, so they must not change.
_BYPASSED = ("__matmul__", "_matmul_dispatch", "_matmul_vector")


def is_sparse(value: Any) -> bool:
    """Return whether `value` is a sparse matrix of one of SciPy's own classes."""
    is_scipys = type(value).__module__.startswith("scipy.sparse.")
    return is_scipys and sys.modules["scipy.sparse"].issparse(value) and value.ndim == 2


def overlaps(matrix: object, array: Array) -> bool:
    """Return whether a change to `array` may change `matrix`."""
    return any(np.may_share_memory(x, array) for x in arrays_in(matrix, through_objects=True))


def _outline(matrix: Any) -> tuple[object, ...]:
    """Return what a trace may learn of a matrix. A solver may look for attributes on it."""
    public = [name for name in vars(matrix) if name[0] != "_"]
    return matrix.dtype, matrix.ndim, public, [getattr(type(matrix), x, None) for x in _BYPASSED]


class _Sparse(ArrayLike):
    """A proxy for a sparse matrix. That for ``A.T.conj()`` has both methods in its `path`."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        """NumPy takes a matrix for one object, so ``np.conj`` calls its method."""
        _require(self, ufunc is np.conjugate and len(args) == 1 and not kwargs)
        return self.conjugate()

    def _guard(self, fact: Fact, state: Values) -> Conditions:
        same = ex.equal(ex.call(_outline, fact.variable), _outline(self._xpc.value))
        return *ArrayLike._guard(self, fact, state), same

    @staticmethod
    def _part(whole: ex.Expression, key: Any) -> ex.Expression:
        return ex.method(whole, key)

    def _refuse(self) -> NoReturn:
        cause = "it uses a sparse matrix for more than products with arrays"
        self._xpc.tracer.escape(Failure(cause, ForCaller("Do that beforehand.")))

    def __getattribute__(self, name: str) -> Any:
        if name in _GUARDED:
            return getattr(self._xpc.value, name)
        return ArrayLike.__getattribute__(self, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        _Sparse._refuse(self)

    def length(self) -> object:
        return len(self._xpc.value)

    @property
    def shape(self) -> tuple[object, ...]:
        source = self._xpc
        if source.tracer.has_ended:
            return source.value.shape  # type: ignore[no-any-return]
        sizes: tuple[object, ...] = _extent(self).shape[:2]
        return sizes[::-1] if source.path.count("transpose") % 2 else sizes

    def __getitem__(self, key: object) -> NoReturn:
        _Sparse._refuse(self)

    def __matmul__(self, x: object) -> Any:
        return _product(self, x, is_reflected=False)

    def __rmatmul__(self, x: object) -> Any:
        return _product(self, x, is_reflected=True)

    def __mul__(self, x: object) -> Any:
        _require(self, _is_matrix(self))
        return _product(self, x, is_reflected=False)

    def __rmul__(self, x: object) -> Any:
        _require(self, _is_matrix(self))
        return _product(self, x, is_reflected=True)

    def dot(self, other: object) -> Any:
        return _product(self, other, is_reflected=False)

    def transpose(self, *args: object, **kwargs: object) -> Any:
        _require(self, not (args or kwargs))
        return _derived(self, "transpose")

    def conjugate(self, *args: object, **kwargs: object) -> Any:
        _require(self, not (args or kwargs))
        return _derived(self, "conjugate")

    T, conj = property(transpose), conjugate

    def diagonal(self, *args: object, **kwargs: object) -> Any:
        _require(self, not (args or kwargs))
        diagonal = tables.loaded(self, _diagonal)
        # In this format it is a view, which may be read but must not be written to or returned.
        return diagonal if self.format == "dia" else diagonal.copy()


def is_sparse_proxy(value: object) -> bool:
    return type(value) is _Sparse


def _require(matrix: _Sparse, is_supported: bool) -> None:
    if not is_supported:
        _Sparse._refuse(matrix)


def _is_matrix(matrix: _Sparse) -> bool:
    """Return whether ``*`` is the matrix product. For a sparse array it is elementwise."""
    return bool(sys.modules["scipy.sparse"].isspmatrix(matrix._xpc.value))


def _extent(matrix: _Sparse) -> Any:
    return tables.loaded(tables.root_of(matrix), extent_of)


def _diagonal(matrix: Any) -> Array:
    return matrix.diagonal()


def _product(matrix: _Sparse, x: object, *, is_reflected: bool) -> Any:
    _require(matrix, x.__class__ is np.ndarray and np.ndim(x) > 0)
    handle = tables.loaded(matrix, handle_of)
    return matrix._xpc.tracer.call(product, handle, _extent(matrix), x, is_reflected)


@unwatched
def _derived(matrix: _Sparse, method: str) -> Any:
    """Return the proxy for what a method gives. A warm call's prologue calls that once."""
    source = matrix._xpc
    with source.tracer.paused():
        value = getattr(source.value, method)()
    return _Sparse(TableState(source.tracer, value, tables.root_of(matrix), (*source.path, method)))


def proxy_for(tracer: NumpyTracer, matrix: object) -> ArrayLike:
    return _Sparse(TableState(tracer, matrix))

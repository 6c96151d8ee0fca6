"""The proxy for a matrix's bound product, as in ``LinearOperator(shape, matvec=A.dot)``."""

from types import BuiltinMethodType, MethodType, MethodWrapperType
from typing import Any, NamedTuple

import numpy as np

from xpcompile._core.ir import expressions as ex
from xpcompile._core.state.facts import Fact
from xpcompile._core.state.values import Conditions, Values
from xpcompile._ext.numpy import dtypes, sparse
from xpcompile._ext.numpy.symbolic import NumpyProxy

_PRODUCTS = ("dot", "__matmul__", "__rmatmul__")


def is_product(value: Any) -> bool:
    """Return whether `value` is a method by which an array or a sparse matrix multiplies."""
    if type(value) not in (BuiltinMethodType, MethodType, MethodWrapperType):
        return False
    owner, name = value.__self__, getattr(value, "__name__", None)
    is_dense = type(owner) is np.ndarray and dtypes.is_numeric(owner.dtype)
    is_matrix = name in _PRODUCTS and (is_dense or sparse.is_sparse(owner))
    return is_matrix and value == getattr(owner, str(name))


def _name_of(value: Any) -> str | None:
    return value.__name__ if is_product(value) else None


class _BoundState(NamedTuple):
    value: Any
    #: The proxy for its ``__self__``.
    owner: Any


class BoundProduct(NumpyProxy):
    """Calls the method of the same name on the proxy for the matrix."""

    _xpc: Any

    def _guard(self, fact: Fact, state: Values) -> Conditions:
        state.add_child(fact, ex.attribute(fact.variable, "__self__"), self._xpc.owner, fact.label)
        return (ex.equal(ex.call(_name_of, fact.variable), self._xpc.value.__name__),)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return getattr(self._xpc.owner, self._xpc.value.__name__)(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return self._xpc.owner if name == "__self__" else getattr(self._xpc.value, name)


def proxy_for(method: object, owner: object) -> BoundProduct:
    return BoundProduct(_BoundState(method, owner))

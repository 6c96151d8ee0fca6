"""Keeps a function's graphs across the tasks that bring it to a worker process."""

import hashlib
import sys
import uuid
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_ARRIVALS = 64
_arrivals: OrderedDict[Hashable, Any] = OrderedDict()


def new_token() -> str:
    """What tells another process that two pickles come from the same object."""
    return uuid.uuid4().hex


def arrive(token: str, fn: object, make: Callable[[], T]) -> T:
    """What `make` returned when the same function last came out of a pickle, else a new one."""
    key = token, _identity(fn)
    if key[1] is None:
        return make()
    kept: T = _arrivals.pop(key, None) or make()
    _arrivals[key] = kept
    if len(_arrivals) > _MAX_ARRIVALS:
        _arrivals.popitem(last=False)
    return kept


def _identity(fn: object) -> Hashable:
    """A digest of `fn`. One that was pickled by value may have captured other data this time."""
    pickler = sys.modules.get("cloudpickle") or sys.modules.get("joblib.externals.cloudpickle")
    try:
        return hashlib.sha256((pickler or sys.modules["pickle"]).dumps(fn)).digest()
    except Exception:  # An object's own pickling hooks may raise anything.
        return None

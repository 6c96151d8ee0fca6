"""Keeps a function's graphs across the tasks that bring it to a worker process."""

import hashlib
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from xpcompile._core.util import interrupts

T = TypeVar("T")

_MAX_ARRIVALS = 64
_arrivals: OrderedDict[Hashable, Any] = OrderedDict()


def arrive(token: str, fn: object, make: Callable[[], T]) -> T:
    """Return the object that was made when this function was last unpickled, or else call `make`.

    `token` tells that two pickles come from the same object. The digest of `fn` counts too, since a
    function that was pickled by value may have captured other data this time.
    """
    pickler = sys.modules.get("cloudpickle") or sys.modules.get("joblib.externals.cloudpickle")
    try:
        key = token, hashlib.sha256((pickler or pickle).dumps(fn)).digest()
    except Exception as error:  # An object's own pickling hooks may raise anything.
        interrupts.reraise(error)
        return make()
    kept: T = _arrivals.pop(key, None) or make()
    _arrivals[key] = kept
    if len(_arrivals) > _MAX_ARRIVALS:
        _arrivals.popitem(last=False)
    return kept

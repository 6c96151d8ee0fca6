"""Takes the proxies that a library has kept, as in a cache, out of it when their trace ends.

The write barrier protects the user's objects. This looks through what libraries' code has named.
"""

import gc
from collections import deque
from collections.abc import Iterable
from typing import Any

from xpcompile._core.state.facts import is_instance
from xpcompile._core.state.kinds import CACHED
from xpcompile._core.state.libraries import NamesRead
from xpcompile._core.util.arrays import has_type
from xpcompile._ext.numpy.symbolic import NumpyProxy

_DEPTH = 4
_HOLDERS = (NumpyProxy, tuple, list, deque, dict, CACHED)


def remove_proxies(named: NamesRead, others: Iterable[object]) -> None:
    """Put its value in the place of each proxy in the globals that are `named`, and in `others`."""
    names = set[str]().union(*(names for _, names in named.values()))
    roots = [*others, *(scope[x] for scope, own in named.values() for x in own & scope.keys())]
    roots += [vars(x)[name] for x in roots if type(x) is type for name in names & vars(x).keys()]
    for root in {id(x): x for x in roots}.values():
        _cleaned(vars(root) if type(root) is not CACHED and is_instance(root) else root, _DEPTH)


def _cleaned(value: Any, depth: int) -> object:
    """Return `value` without proxies. It is changed in place, unless it is a tuple or a proxy."""
    if has_type(value, NumpyProxy):
        return value._xpc.value
    if not depth or not has_type(value, _HOLDERS):
        return value
    if type(value) is CACHED:
        held = [x for x in gc.get_referents(value) if x is not vars(value)]
        if any(_cleaned(x, depth - 1) is not x for x in held):
            value.cache_clear()
        return value
    pairs = list(dict.items(value) if isinstance(value, dict) else enumerate(value))
    new = ((key, x, _cleaned(x, depth - 1)) for key, x in pairs if has_type(x, _HOLDERS))
    changes = {key: clean for key, x, clean in new if clean is not x}
    if changes and isinstance(value, tuple):
        return tuple.__new__(type(value), [changes.get(i, x) for i, x in pairs])
    for key, clean in changes.items():
        value[key] = clean
    return value

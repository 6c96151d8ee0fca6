"""Lets pickles from earlier releases load, by aliasing the module names that they refer to."""

import sys

from xpcompile._api import decorator, explain, function, namespace, wrap
from xpcompile._core.function import context, options, stats
from xpcompile._core.util import errors

#: cloudpickle stores a compiled function by value, so `CompiledFunction.call`,
#: `CompiledFunction.inline` and `under_dynamo` have to keep their names too.
_MOVED = {
    # Format 1.
    "_compile": decorator,
    "_config": options,
    "_context": context,
    "_errors": errors,
    "_events": stats,
    "_explain": explain,
    "_runtime": function,
    "_wrap": wrap,
    "_xp": namespace,
    # Format 2.
    "_api.runtime": function,
    "_core.context": context,
    "_core.errors": errors,
    "_core.ledger": stats,
    "_core.options": options,
}

sys.modules.update({f"xpcompile.{name}": module for name, module in _MOVED.items()})

"""Keeps what 0.1.0 has pickled loadable, by answering to the names that its modules had."""

import sys

from xpcompile._api import decorator, explain, namespace, runtime, wrap
from xpcompile._core import context, errors, ledger, options

#: cloudpickle stores a compiled function by value, so `Runtime.call`, `Runtime.inline` and
#: `under_dynamo` have to keep their names too.
_MOVED = {
    "_compile": decorator,
    "_config": options,
    "_context": context,
    "_errors": errors,
    "_events": ledger,
    "_explain": explain,
    "_runtime": runtime,
    "_wrap": wrap,
    "_xp": namespace,
}

sys.modules.update({f"xpcompile.{name}": module for name, module in _MOVED.items()})

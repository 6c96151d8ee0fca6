"""Detects whether a library's method changes its instance, as an estimator's ``fit`` does.

That gets no warning: whoever wraps an estimator has to call ``fit`` through the proxy, and knows
that it cannot compile.
"""

import operator
import re

from xpcompile._core.function.reasons import Reason
from xpcompile._core.util.errors import Failure


class Instance:
    """A snapshot of an instance's attributes, taken before a call."""

    def __init__(self, instance: object) -> None:
        self._attributes = getattr(instance, "__dict__", {})
        self._before = dict(self._attributes)

    def has_changed(self, why: Reason | Failure) -> bool:
        """Return whether an attribute has been reassigned, or `why` names a change deeper down."""
        now, before = self._attributes, self._before
        is_same = len(now) == len(before) and all(map(operator.is_, now.values(), before.values()))
        return not is_same or re.match(r"it changes self\b", why.cause) is not None

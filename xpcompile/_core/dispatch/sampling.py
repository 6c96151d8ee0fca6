"""Times a few of the calls that a graph serves, to see whether its validation still holds."""

import time
from collections.abc import Hashable

from xpcompile._core.dispatch.frontend import Executable
from xpcompile._core.dispatch.timings import ValidationResult
from xpcompile._core.ir.guards import MISS
from xpcompile._core.util.aliases import Args, Kwargs

#: One call in so many is timed. As a prime, it is unlikely to keep in step with a program's loop.
_INTERVAL = 31


class Sampler:
    """Knows the classes of sizes that one executable may serve, and times its calls on them."""

    def __init__(self, *, is_static: bool, has_masks: bool) -> None:
        self._is_static, self._has_masks = is_static, has_masks
        self._results: dict[Hashable, ValidationResult] = {}
        #: The result for the sizes of the latest call. A static graph has only one.
        self._latest: ValidationResult | None = None

    def add(self, result: ValidationResult) -> None:
        self._results[result.size_class] = self._latest = result

    def admits(self, size_class: Hashable) -> bool:
        """Return whether the graph may serve a class of sizes. A dynamic one asks on each call."""
        result = self._results.get(size_class)
        if result is None or result.gain is None:
            return False
        self._latest = result
        return True

    def serve(self, executable: Executable, args: Args, kwargs: Kwargs) -> object:
        """Serve and time a call, and set how many calls go untimed after it."""
        assert self._latest is not None
        if self._is_static and self._latest.gain is None:
            return MISS
        started = time.perf_counter()
        value = executable.serve(args, kwargs)
        seconds, result = time.perf_counter() - started, self._latest
        if value is not MISS:
            is_slow = result.note_call(seconds)
            if self._has_masks and not is_slow:
                result.note_masked_calls(seconds * _INTERVAL)
            executable.untimed = 0 if is_slow or result.gain is None else _INTERVAL - 1
        return value

"""A trace whose graph is on its way from the worker, or has yet to pass its validation."""

import functools
import math
import zlib
from collections.abc import Hashable, Iterable
from typing import NoReturn

from xpcompile._core.cache import refusals
from xpcompile._core.cache.graphs import GraphCache
from xpcompile._core.dispatch.config import Config
from xpcompile._core.dispatch.frontend import Executable
from xpcompile._core.dispatch.sampling import Sampler
from xpcompile._core.dispatch.timings import ValidationResult
from xpcompile._core.dispatch.validation import Validation
from xpcompile._core.function import reasons
from xpcompile._core.ir.blocks import Value
from xpcompile._core.ir.expressions import Variable
from xpcompile._core.ir.numbers import Position
from xpcompile._core.ir.prologue import Serve
from xpcompile._core.trace.fitting import size_class
from xpcompile._core.trace.trace import Confirmed
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure


class Candidate:
    """A confirmed trace and the future of its graph, which has to be validated before it serves.

    It stays a candidate after that: a validation is for one class of sizes, and may start over.
    `results` holds the outcome of each validation of the function, by graph and class of sizes.
    """

    def __init__(
        self,
        confirmed: Confirmed,
        config: Config,
        cache: GraphCache,
        results: dict[Hashable, ValidationResult],
        validation: type[Validation],
    ) -> None:
        self._validation = validation
        self.trace, self.config, self.future = confirmed.trace, config, cache.future(confirmed)
        self._confirmed, self._cache, self._results = confirmed, cache, results
        #: Runs the guards without the graph, and raises `_GuardsHold` if they hold. `link` sets it.
        self._probe: Serve | None = None
        self._size_class: Hashable = None
        #: Whether the kernels are loaded. They are not needed to learn that the graph was slower.
        self.is_loaded = False
        is_static, has_masks = self.trace.dynamic is None, self.trace.notes.has_masks
        self._sampler = Sampler(is_static=is_static, has_masks=has_masks)
        self._executable: Executable | None = None

    @property
    def is_linked(self) -> bool:
        return self._probe is not None

    def has_present_settings(self) -> bool:
        """Return whether the library's settings are those of the trace, as linking requires."""
        return bool(self.trace.settings == self.trace.settings.now())

    def link(self, function: str) -> frozenset[Position]:
        """Link the guards, unless it turns out that another graph is needed. Raises a `Failure`.

        Returns the dynamic sizes and numbers that the compile has specialized on. `function` is the
        name of the function, since another one with the same graph may be slower when plain.
        """
        self.future = self._cache.future(self._confirmed)
        if self.future.is_pending:  # The awaited graph does not fit, and another is requested.
            return frozenset()
        self.graph, self._function = self.future.graph(), function
        # The class counts intermediate tensors too. The inputs alone may be mostly weights, or say
        # nothing of a size that an integer gives.
        block = self.trace.graph.block
        self._size_class = _class_of(block.params), _class_of(block.allocated())
        self._probe = self.graph.fitting.link(self.trace, _stop, self._note_class)
        return self.graph.fitting.specialized(self.trace)

    def load(self) -> None:
        """Load the kernels, or go back to waiting if they are built again. Raises a `Failure`."""
        future = self._cache.load(self._confirmed)
        if future is self.future:
            self.is_loaded = True
        else:
            self.future, self._probe = future, None

    def _note_class(self, size_class: int) -> bool:
        self._size_class = size_class
        return True

    def result_for(self, args: Args, kwargs: Kwargs) -> ValidationResult | None:
        """Return the validation's result so far, if the graph fits the call and awaits one."""
        if self._probe is None:
            return None
        try:
            self._probe(args, kwargs)
        except _GuardsHold:
            key = self.future.name, self._size_class
            if not self._sampler.admits(self._size_class):
                return self._results.get(key) or self._results.setdefault(key, self._recall(*key))
        return None

    def _recall(self, name: str, size_class: Hashable) -> ValidationResult:
        """Return a new result, which has the refusal of an earlier process if one is on disk."""
        result = ValidationResult(name, size_class)
        if (plain := refusals.read(self._stored_name(result))) is not None:
            result.refusal, result.assumed = reasons.SLOWER, plain
        return result

    def remember(self, result: ValidationResult) -> None:
        """Tell later processes if the graph has proved slower, or no longer is."""
        if result.refusal is reasons.SLOWER:
            refusals.write(self._stored_name(result), result.assumed)
        elif result.gain is not None:
            refusals.discard(self._stored_name(result))

    def _stored_name(self, result: ValidationResult) -> str:
        return f"{result.name}-{zlib.crc32(repr((self._function, result.size_class)).encode()):08x}"

    def validation(self) -> Validation:
        link = functools.partial(self.graph.fitting.link, self.trace)
        return self._validation(link, self.graph, self._data() if self.trace.has_loop else ())

    def _data(self) -> list[int]:
        """Return the positions of the graph's inputs that the caller has passed or captured."""
        inputs, dynamic = self.trace.notes.inputs, self.trace.dynamic
        given = {
            i
            for i, x in enumerate(inputs)
            if isinstance(x, Variable) and not (dynamic and x.form in dynamic.made)
        }
        return [
            i for i, x in enumerate(self.graph.fitting.inputs) if isinstance(x, int) and x in given
        ]

    def admit(self, result: ValidationResult) -> Executable:
        """Return the executable, which serves the sizes of `result` from now on."""
        assert result.gain is not None
        graph, sampler = self.graph, self._sampler
        sampler.add(result)
        if self._executable is None:
            serve = graph.fitting.link(self.trace, graph.program, sampler.admits)
            self._executable = Executable(
                serve, result.gain, result.assumed, self.future.name, sample=sampler.serve
            )
        elif self.trace.dynamic is None:
            self._executable.gain, self._executable.cost = result.gain, result.assumed
        self._executable.untimed = 0
        return self._executable

    def refuse(self, failure: Failure) -> None:
        """Rule the graph out for every trace, even for the sizes on which it has passed."""
        self._cache.refuse(self.future.name, failure)
        for result in list(self._results.values()):
            if result.name == self.future.name:
                result.refusal = failure


class _GuardsHold(Exception):
    """Raised in the place of running the graph, to show that all guards have held."""


def _stop(*inputs: object) -> NoReturn:
    raise _GuardsHold


def _class_of(values: Iterable[Value]) -> int:
    return size_class(sum(math.prod(x.spec.shape) for x in values if x.spec))

"""What Python has done with the followed numbers of a call, as data, and as code to do it again.

::

    def numbers(x_shape, s):
        n1 = x_shape[0]
        if n1 < 8: return None
        n2 = log(s)
        n3 = n1 * n2
        return (n3,)

That is Python's own arithmetic, so it cannot round otherwise. If it raises, the plain call does.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from xpcompile._core.dispatch.variation import SPECIALIZED, Position
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.origin import Location

_MAX_LINES = 4000
_NAME = re.compile(r"(?<![\w.])[a-z_]\w*", re.IGNORECASE)
#: The text of a definition that is only known once the graph has been compiled.
UNKNOWN = "..."


class Line(NamedTuple):
    """``name = text``, or without a name, a guard that `text` is true."""

    name: str
    text: str


class Specialization(NamedTuple):
    """A guard that a number has one very value, which some line of the source has asked for."""

    name: str
    text: str
    #: The sizes and numbers among the arguments that it may depend on.
    origins: frozenset[Position]
    stack: Sequence[Location]

    def failure(self) -> Failure:
        return Failure(SPECIALIZED, "", self.stack)


@dataclass(eq=False)
class NumberPrologue:
    parameters: list[str] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    specializations: list[Specialization] = field(default_factory=list)
    #: The value that each number has had in the recorded call.
    samples: dict[str, Any] = field(default_factory=dict)
    #: The functions that the lines call.
    scope: dict[str, Any] = field(default_factory=lambda: {"inf": math.inf, "nan": math.nan})
    #: NumPy's scalars warn where Python's raise.
    uses_numpy: bool = False

    def add(self, text: str, name: str = "") -> None:
        if len(self.lines) + len(self.specializations) > _MAX_LINES:
            raise Failure("it computes too much with a number that changes")
        self.lines.append(Line(name, text))

    def define(self, text: str, sample: object) -> str:
        name = f"n{len(self.samples)}"
        self.samples[name] = sample
        self.add(text, name)
        return name

    def emit(self, value: Any) -> str:
        """A constant number as text, or the name that the lines have for any other object."""
        if isinstance(value, np.generic):
            return f"{self.emit(type(value))}({value.item()!r})"
        if isinstance(value, (int, float)):
            return f"({value!r})" if repr(value).startswith("-") else repr(value)
        name = re.sub(r"\W", "", getattr(value, "__name__", "constant"))
        while self.scope.setdefault(name, value) is not value:
            name += "_"
        return name

    def varies(self, text: str) -> bool:
        """Whether a text uses any of the parameters, or of what has been defined."""
        return any(x in self.samples or x in self.parameters for x in _NAME.findall(text))

    def key(self) -> object:
        """Equal for two calls that have done the same, whatever their numbers were."""
        return self.lines, [specialize.text for specialize in self.specializations]

    def conflict(self, other: "NumberPrologue") -> Specialization | None:
        """A pin that has had another value in `other`."""
        theirs = {
            (specialize.name, *specialize.stack): specialize.text
            for specialize in other.specializations
        }
        return next(
            (x for x in self.specializations if theirs.get((x.name, *x.stack), x.text) != x.text),
            None,
        )

    def program(self, known: Mapping[str, str] = {}, guards: Sequence[str] = ()) -> "Listing":
        """`known` has the text for each `UNKNOWN`, and `guards` are more that must hold."""
        program = Listing(self)
        for name, text in self.lines:
            program.add(name, known.get(name, text))
        for text in (*(specialize.text for specialize in self.specializations), *guards):
            program.add("", text)
        return program


class Listing:
    """A script that is complete, without what it repeats and what never changes."""

    def __init__(self, prologue: NumberPrologue) -> None:
        self._prologue = prologue
        self._lines: list[Line] = []
        #: What stands for each name that has been left out, and the name for each text.
        self._replaced: dict[str, str] = {}
        self._seen: dict[str, str] = {}

    def add(self, name: str, text: str) -> None:
        prologue, text = self._prologue, self.simplified(text)
        if name and not self.varies(text):
            self._replaced[name] = prologue.emit(prologue.samples[name])
        elif name and (text in self._seen or text.isidentifier()):
            self._replaced[name] = self._seen.get(text) or text
        elif text not in self._seen and self.varies(text):
            self._seen[text] = name
            self._lines.append(Line(name, text))

    def simplified(self, text: str) -> str:
        return _NAME.sub(lambda found: self._replaced.get(found[0], found[0]), text)

    def varies(self, text: str) -> bool:
        return self._prologue.varies(self.simplified(text))

    def source(self, results: Sequence[str]) -> Iterator[str]:
        yield f"def numbers({', '.join(self._prologue.parameters)}):"
        for name, text in self._lines:
            yield f"    {name} = {text}" if name else f"    if not ({text}): return None"
        yield f"    return ({''.join(self.simplified(text) + ', ' for text in results)})"

    def function(self, results: Sequence[str], more: Mapping[str, object] = {}) -> Function:
        """It returns `results`, or ``None`` if a guard fails. `more` are further globals."""
        scope = {**more, **self._prologue.scope}
        exec(compile("\n".join(self.source(results)), "<xpcompile>", "exec"), scope)
        numbers: Function = scope["numbers"]
        return np.errstate(all="raise")(numbers) if self._prologue.uses_numpy else numbers

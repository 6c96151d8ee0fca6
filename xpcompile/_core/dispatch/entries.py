"""The entries of one function, which hold what is known about each kind of call.

Every signature has an entry. Once calls turn up that differ only in sizes or numbers, they also
share a dynamic entry, whose graphs take what has differed as inputs. A *signature* is a cheap key
for the arguments, such as their dtypes and shapes. It only picks the entry: guards decide whether a
graph may run.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from xpcompile._core.dispatch.config import Config
from xpcompile._core.dispatch.frontend import Executable, Frontend, Why
from xpcompile._core.dispatch.history import History
from xpcompile._core.function.arguments import has_elements, signature_of
from xpcompile._core.function.numbers import numbers_among
from xpcompile._core.ir.numbers import Position
from xpcompile._core.state.objects import Tree
from xpcompile._core.util import advice
from xpcompile._core.util.errors import Failure

if TYPE_CHECKING:
    from xpcompile._core.dispatch.candidates import Candidate

_MAX_SIGNATURES, _MAX_SHARED = 256, 32


class State(enum.Enum):
    """What happens to a call of an entry, if no executable serves it.

    An entry does not store this. `Pipeline.next_step` works it out for each call.
    """

    #: Nothing is known. The call is traced, if the signature seems worth that.
    COLD = enum.auto()
    #: There is a trace. The call is traced too, and if the two agree, their graph is compiled.
    TRACED = enum.auto()
    #: The graph is with the worker, or is not yet loaded. The call runs plain.
    COMPILING = enum.auto()
    #: The graph is loaded. It runs beside the plain call, and has to be right and quicker.
    VALIDATING = enum.auto()
    #: The entry has executables, but not for this call's data or state. The call is traced.
    READY = enum.auto()
    #: Nothing is left to try. The call runs plain, and says why.
    PLAIN = enum.auto()


@dataclass(eq=False)
class Entry:
    """What is known about one signature, or about calls that differ only at `positions`."""

    positions: frozenset[Position] = frozenset()
    variation: Variation | None = None
    #: How its next call is traced. If this is ``None``, the function's latest config applies.
    config: Config | None = None
    history: History = field(default_factory=History)
    #: The graphs that wait for the worker or for a validation, and those that serve calls.
    candidates: list[Candidate] = field(default_factory=list)
    executables: list[Executable] = field(default_factory=list)
    #: Whether the data of the last validation took another path than the graph's. If so, the next
    #: call is traced.
    took_other_path: bool = False
    #: Why it is plain for good, and which array API switches of scikit-learn and SciPy were off
    #: then. Once those change, the entry is replaced.
    why_plain: Why | None = None
    switches: str = ""
    #: The failures for which `config` has given up dynamic sizes, loops, and the tracer.
    why_static: Failure | None = None
    why_not_rewritten: Failure | None = None
    why_not_traced: Failure | None = None
    #: For a dynamic entry: how many of its traces in a row have failed, and how many more calls
    #: skip it and use the entry of their own signature.
    setbacks: int = 0
    calls_to_skip: int = 0

    def give_up(self, why: Why) -> None:
        """Have the calls that no executable serves run plain from now on."""
        self.why_plain, self.switches = why, advice.switches_to_set()

    def set_back(self) -> None:
        """Count a failure, which may be for some sizes only, and retry ever more rarely."""
        self.setbacks += 1
        self.calls_to_skip = 2**self.setbacks if self.setbacks > 2 else 0


class Variation:
    """Tracks which sizes and numbers have differed among calls that are otherwise alike."""

    def __init__(self, first: dict[Position, Hashable], *, all_vary: bool) -> None:
        self._first = first
        self._varying = set(first) if all_vary else set()
        #: The positions at which each value needs a graph of its own.
        self.specialized: set[Position] = set()

    def dynamic(self, values: dict[Position, Hashable]) -> frozenset[Position]:
        """Take note of a call's values, and return the positions that should be dynamic."""
        self._varying.update(key for key, value in values.items() if value != self._first.get(key))
        # A size of 0 or 1 changes how an operator behaves.
        special = {key for key, value in values.items() if key[1] is not None and value in (0, 1)}
        return frozenset(self._varying - self.specialized - special)


class Entries:
    """All the entries of one function on one array library."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._exact: dict[Hashable, Entry] = {}
        self._dynamic: dict[Hashable, Entry] = {}
        self._variations: dict[Hashable, Variation] = {}
        #: The entries whose executables may serve other signatures too.
        self.shared: list[Entry] = []
        #: It grows with each new executable, so that a thread sees what another has compiled.
        self.version = 0

    def all(self) -> list[Entry]:
        return [*self._exact.copy().values(), *self._dynamic.copy().values()]

    def known(self, signature: Hashable) -> Entry | None:
        """Return a signature's entry, unless it has none or its `switches` are out of date."""
        entry = self._exact.get(signature)
        is_outdated = entry and entry.switches and entry.switches != advice.switches_to_set()
        return None if is_outdated else entry

    def exact(self, signature: Hashable) -> Entry:
        """Return the entry of a signature, and create it if need be."""
        if (entry := self.known(signature)) is None:
            self._exact.pop(signature, None)
            entry = _add(self._exact, signature, Entry())
        return entry

    def dynamic(
        self, tree: Tree, mode: Hashable, static: frozenset[Position] = frozenset()
    ) -> Entry | None:
        """Return the dynamic entry for some arguments, if any of their sizes or numbers vary.

        `mode` is what else tells calls apart. The positions in `static` do not count.
        """
        if self._frontend.dynamic is False:
            return None
        outline, values = _split(tree)
        if not self._frontend.has_dynamic_sizes:
            static |= {position for position in values if position[1] is not None}
        if (variation := self._variations.get((outline, mode))) is None:
            if len(self._variations) >= _MAX_SIGNATURES:
                self._variations.clear()
            variation = Variation(values, all_vary=bool(self._frontend.dynamic))
            self._variations[outline, mode] = variation
        floats = self._frontend.global_floats.changing()  # These have differed already.
        values = values | {(variable, None): signature_of(x) for variable, x in floats.items()}
        if not (positions := variation.dynamic(values) - static):
            return None
        fixed = (x for at, x in values.items() if at not in positions)
        key = outline, mode, positions, *fixed, *map(type, floats.values())
        entry = self._dynamic.get(key) or _add(self._dynamic, key, Entry(positions))
        entry.variation = variation
        return entry

    def share(self, entry: Entry) -> None:
        """Have every call try the executables of `entry`, whatever its signature."""
        if entry not in self.shared:
            self.shared = [entry, *self.shared[: _MAX_SHARED - 1]]

    def install(self, entry: Entry, executable: Executable, limit: int) -> None:
        """Put an executable first in `entry`, which keeps no more than `limit`."""
        if executable not in entry.executables:
            entry.executables = [executable, *entry.executables[: limit - 1]]
        self.version += 1

    def drop(self, is_wrong: Callable[[Executable], bool]) -> list[Entry]:
        """Remove some executables, and return the entries that have had them."""
        entries = [entry for entry in self.all() if any(map(is_wrong, entry.executables))]
        for entry in entries:
            entry.executables = [x for x in entry.executables if not is_wrong(x)]
        return entries


def _add(entries: dict[Hashable, Entry], key: Hashable, entry: Entry) -> Entry:
    if len(entries) >= _MAX_SIGNATURES:  # The oldest go, and first those without a graph.
        oldest = sorted(entries.copy().items(), key=lambda x: _has_graph(x[1]))
        for old, _ in oldest[: _MAX_SIGNATURES // 4]:
            entries.pop(old, None)
    return entries.setdefault(key, entry)


def _has_graph(entry: Entry) -> bool:
    return bool(entry.executables or entry.history.confirmed)


def _split(tree: Tree) -> tuple[Hashable, dict[Position, Hashable]]:
    """Split arguments into a signature without sizes and numbers, and the values of those."""
    numbers = numbers_among(tree.leaves)
    outline: list[object] = [tree.structure]
    values: dict[Position, Hashable] = {}
    for i, leaf in enumerate(tree.leaves):
        if (i, None) in numbers:
            outline.append(type(leaf))
            values[i, None] = signature_of(leaf)
        elif has_elements(leaf):
            outline.append((type(leaf), leaf.dtype, len(leaf.shape)))
            values.update(((i, axis), size) for axis, size in enumerate(leaf.shape))
        else:
            outline.append(signature_of(leaf))
    return tuple(outline), values

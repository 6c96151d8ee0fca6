"""What sets a rehearsal of rewritten code apart from any other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from xpcompile._core.state.paths import Path
from xpcompile._core.util.origin import Location

if TYPE_CHECKING:
    from xpcompile._ext.loops.frames import Outcomes, Unrolling


@dataclass
class Terms:
    """What a rehearsal is told, and what it reports."""

    unrolling: "Unrolling"
    #: What the real call has changed, which only its callbacks may have: as in `Notes`.
    volatile: Sequence[tuple[str, bool]] = ()
    #: Whether torch's generators are going to be rewound.
    may_draw: bool = False
    #: Whether the graph is going to have a trial, so that a long loop need not run to its end.
    has_trial: bool = False
    #: False once one has been cut short. The result then has the right types, and no more.
    has_result: bool = True
    outcomes: "Outcomes" = field(default_factory=dict)

    def other_branch(self, path: Path) -> Location | None:
        """A test that the data has had no say in, where the real call has gone the other way."""
        for (filename, junction), seen in self.outcomes.items():
            if seen in ({True}, {False}):
                taken, other = junction[1:] if True in seen else junction[:0:-1]
                is_missed = path.is_whole and path.has_been(filename, junction.test)
                is_missed = is_missed and taken is not None and not path.has_been(filename, taken)
                if path.has_been(filename, other) if other else is_missed:
                    return Location(filename, junction.test[0][0])
        return None

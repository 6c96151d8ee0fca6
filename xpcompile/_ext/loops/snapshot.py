"""Notices changes to the objects that a call has made itself.

A traced block runs once, however often the real one does, so it must change nothing. What is older
than the call is left to the write barrier.
"""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from types import CellType

import numpy as np

from xpcompile._core.function.arguments import ATOMS
from xpcompile._core.ir import expressions as ex
from xpcompile._core.state.facts import Fact
from xpcompile._core.state.walk import PythonState
from xpcompile._core.util.hooks import unwatched
from xpcompile._ext.loops.either import UNSET

#: A quick look for changes passes over NumPy arrays with more elements.
_LARGE = 4096


class Snapshot:
    """The objects that some variables lead to. `outer` is the state from before the call.

    The cells in `own` are the variables themselves, which a block may assign.
    """

    @unwatched
    def __init__(
        self, outer: PythonState, variables: Mapping[str, object], own: Iterable[CellType] = ()
    ) -> None:
        cells: dict[int, tuple[object, str]] = {id(cell): (cell, "") for cell in own}
        unopened = ChainMap(outer.protected, cells)
        self._state = PythonState(
            is_array=outer.is_array, unopened=unopened, is_speculative=True, makes_guards=False
        )
        for name, value in variables.items():
            if not (type(value) in ATOMS or value is UNSET):
                self._state.add(ex.Variable(name), value, name)
        #: All the objects that exist by now, by their ids, each with what the user calls it.
        self.reached = ChainMap(self._state.protected, outer.protected)

    @unwatched
    def changed(self, *, is_quick: bool = False) -> Fact | None:
        """Return the first thing that has changed since, if any has."""
        for fact in self._state.facts:
            is_skipped = is_quick and type(fact.value) is np.ndarray and fact.value.size > _LARGE
            if not is_skipped and (fact.is_rebound() or fact.is_modified()):
                return fact
        return None

"""The compiled graph of a NumPy call, as data that can be loaded without torch."""

import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from xpcompile._core.cache.stored import StoredGraph
from xpcompile._core.ir.expressions import Scope
from xpcompile._core.ir.prologue import Program
from xpcompile._core.runtime import adapters, launcher
from xpcompile._core.runtime.wrapper import Wrapper
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Array
from xpcompile._core.util.compat import ALLOCATE, REINTERPRET
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._ext.numpy import dtypes
from xpcompile._ext.numpy.runtime import helper, operators, program


class ArrayPiece(NamedTuple):
    """A part of a graph that has no control flow, or a loop around one. See `kernels.Piece`."""

    #: The function that Inductor has written, and the files of its kernels by their names.
    source: str
    libraries: dict[str, bytes]
    constants: dict[str, Array]
    sizes: Sequence[int]
    flagged: bool
    carried: launcher.Carried | None
    #: Whether NumPy computes in it. The graph has its own checks for what that would warn of.
    may_warn: bool

    def load(self, scope: dict[str, Any]) -> Program:
        kernels = {name: helper.kernel(x) for name, x in self.libraries.items()}
        wrapper = Wrapper(self.source, scope | kernels | self.constants, self.sizes, self.flagged)
        run = launcher.launch(wrapper, self.carried)
        return np.errstate(all="ignore")(run) if self.may_warn else run


class ArrayFunction(NamedTuple):
    """A Python function, and the pieces and functions that it names. One piece needs no text."""

    text: str
    names: dict[str, Any]

    def load(self, scope: dict[str, Any]) -> Program:
        names = {k: x.load(scope) if type(x) is ArrayPiece else x for k, x in self.names.items()}
        return Scope(scope | names).define([self.text]) if self.text else names.popitem()[1]


@dataclass(eq=False, kw_only=True)
class ArrayKernels(StoredGraph):
    """A graph whose kernels run on the arrays themselves. Its fields are as in `Graph`."""

    helper: bytes
    body: ArrayFunction
    views: ArrayFunction | None
    constants: tuple[Array, ...]
    #: Whether some input has unsigned integers.
    unsigned: bool

    def _load(self) -> Program:
        module = helper.load(self.helper)
        scope = operators.scope() | {ALLOCATE: module.allocate, REINTERPRET: module.reinterpret}
        run = self.body.load(scope)
        run = adapters.checking_flag(run) if self.flagged else run
        if self.mutated:
            run = adapters.writing_back(run, self.mutated, program.require_apart, operators.assign)
        run = adapters.with_constants(run, self.constants, self.views and self.views.load(scope))
        return program.on_signed(run) if self.unsigned else run


@dataclass(eq=False, kw_only=True)
class TensorKernels(StoredGraph):
    """A graph that runs on tensors over the arrays, as those of other backends than Inductor do."""

    #: A pickled `TensorGraph`. To unpickle it imports torch.
    pickled: bytes
    with_inductor: bool
    #: What keeps it from being `ArrayKernels`, unless that is the user's choice.
    lacking: str

    @property
    def needs_inductor(self) -> bool:
        return self.with_inductor

    def _load(self) -> Program:
        if self.lacking and "torch" not in sys.modules:
            raise Failure(
                f"its graph needs torch for {self.lacking}, and torch is not imported",
                ForCaller("Import torch before the call."),
                hint=Hint.FINAL,
            )
        from xpcompile._core.ir import torch_ops  # noqa: F401  # The graph names its operators.

        return on_arrays(pickle.loads(self.pickled).program)


def on_arrays(on_tensors: Program) -> Program:
    """Return a program on tensors as one that takes and returns NumPy's arrays."""
    import torch

    def as_tensor(x: Any) -> object:
        if type(x) is not np.ndarray:
            return x
        if not x.flags.writeable:  # Torch would warn. No graph writes to such an input.
            interface = x.__array_interface__ | {"data": (x.ctypes.data, False)}
            x = np.asarray(SimpleNamespace(__array_interface__=interface, owner=x))
        return torch.from_numpy(dtypes.stored(x))

    return lambda *inputs: [y.numpy(force=True) for y in on_tensors(*map(as_tensor, inputs))]

"""Keeps Dynamo from asking for the value of a number that the graph can take as an input.

In torch 2.11 to 2.16, each of these ends the trace or costs a graph for every value.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from . import _private
from ._replay import CONSTRUCTORS, INDEXING, SYMBOLIC, name_of
from ._tracer import pick_positions

_FOR_FINITE = ((math.isnan, False), (math.isinf, False), (math.isfinite, True))


@contextmanager
def without_values() -> Iterator[None]:
    with (
        _private.intercept(_private.dynamo_utils, "run_node", _with_stand_ins),
        _private.intercept(
            _private.variables.TorchInGraphFunctionVariable, "call_function", _classify
        ),
    ):
        yield


def _with_stand_ins(run_node: Any, tracer: Any, node: fx.Node, args: Any, *rest: Any) -> Any:
    """The type of ``x[i]`` or ``asarray(c)`` is the same whatever `i` and `c` are."""
    name = name_of(node)
    if name in CONSTRUCTORS and args and isinstance(args[0], SYMBOLIC):
        args = (1.0 if isinstance(args[0], torch.SymFloat) else 1, *args[1:])
    elif name in INDEXING and isinstance(args[0], torch.Tensor):
        _, index = pick_positions(args[0], args[1], lambda x, axis, position: x)
        args = (args[0], index, *args[2:])
    return run_node(tracer, node, args, *rest)


def _classify(call: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """``math.isnan(c)`` and the like, under a guard that `c` is finite."""
    for test, answer in _FOR_FINITE:
        if function.value is test and len(args) == 1:
            number = getattr(args[0].realize(), "sym_num", None)
            if isinstance(number, SYMBOLIC) and abs(1.0 * number) < sys.float_info.max / 2:
                return _private.variables.ConstantVariable.create(answer)
    return call(function, tx, args, kwargs)

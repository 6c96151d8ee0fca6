"""Control flow while Dynamo traces, for xpcompile or for the user's own ``torch.compile``.

Dynamo traces the engine's methods. A function given to `comptime` runs plain during that trace,
and can read and assign the variables of the frame that is being traced.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from array_api_compat import torch as xp

from xpcompile._core.backend import control
from xpcompile._core.backend.compilation import DryRun
from xpcompile._core.control.eager import fail_unless
from xpcompile._core.control.engine import Branch, Engine, Step
from xpcompile._core.function import context
from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.util import compat, containers
from xpcompile._core.util.aliases import Args, Array, Function
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamo import inlined
from xpcompile._ext.dynamo.callbacks import Callback
from xpcompile._ext.dynamo.numbers import under_mode

comptime = compat.comptime


@dataclass
class Reading(DryRun):
    """The dry run in which xpcompile has Dynamo read a function."""

    #: These are called during the trace: before the function starts, and when it has returned.
    start: Callable[[compat.DynamoFrame], None] = lambda frame: None
    finish: Callable[[compat.DynamoFrame], None] = lambda frame: None


def own_reading() -> Reading | None:
    """Return the reading in progress, or ``None`` inside the user's own ``torch.compile``."""
    link = context.CURRENT.get().link
    return link if isinstance(link, Reading) else None


class DynamoEngine(Engine):
    """The engine for control flow in code that Dynamo reads."""

    xp = xp

    def repeat(self, step: Step, go: Array, carry: list[Array]) -> Any:
        return _construct("while_loop", control.repeat, under_mode(step), go, carry)

    def scan(self, step: Step, carry: list[Array], xs: list[Array]) -> Any:
        return _construct("scan", control.scan, under_mode(step), carry, xs)

    def choose(self, pred: Array, if_true: Branch, if_false: Branch) -> object:
        return _construct("cond", control.cond, pred, under_mode(if_true), under_mode(if_false))

    def expect(self, ok: Array) -> None:
        if _is_own():
            torch_ops.expect(ok)

    def check(self, ok: Array, message: str, error: type[BaseException]) -> None:
        if _is_own():
            torch_ops.expect(ok)
        else:  # There is no plain function to hand over to.
            self.callback(fail_unless, (ok, message, error))

    def callback(self, fn: Function, args: Args) -> None:
        _construct("callback", _callback, fn, args)


DYNAMO = DynamoEngine()


def _is_own() -> bool:
    """Return whether xpcompile has started this trace, and not the user's ``torch.compile``."""
    answer = False
    comptime(_answer_is_own)
    return answer


def _answer_is_own(context: object) -> None:
    compat.DynamoFrame(context)["answer"] = own_reading() is not None


def _construct(name: str, build: Function, *args: object) -> object:
    """Return ``build(*args)``. In the user's graph, the outermost construct becomes one node."""
    is_inlined = False
    comptime(_enter)
    if not is_inlined:
        return build(*args)
    # The first tensor holds a place for the flag.
    tensors, structure, _ = control.capture(lambda: (torch.ones(()), build(*args)))
    comptime(inlined.lower_last_capture)
    return containers.unflatten(structure, tensors)[1]


def _enter(context: object) -> None:
    """Set the frame's `is_inlined` if this is an outermost construct in the user's graph."""
    frame = compat.DynamoFrame(context)
    if own_reading() is None and not frame.notes.get("is_inside"):
        frame.notes["is_inside"] = frame["is_inlined"] = True


def _callback(fn: Function, args: Args) -> None:
    comptime(_add_callback)


def _add_callback(context: object) -> None:
    if own_reading() is not None:
        raise Failure("it has a callback, which only the tracer can compile")
    frame = compat.DynamoFrame(context)
    callback = Callback(frame)
    callbacks = frame.notes.setdefault("callbacks", [])
    frame.add_node(primitives.host_call, len(callbacks), callback.inputs, [])
    callbacks.append(callback)

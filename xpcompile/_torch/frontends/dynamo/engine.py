"""Control flow while Dynamo traces, for xpcompile or for the user's own ``torch.compile``.

Dynamo traces the engine's methods. What they give to `comptime` runs for real, in the middle of that.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from array_api_compat import torch as xp

from xpcompile._control.eager import fail_unless
from xpcompile._core import containers, context
from xpcompile._core.aliases import Args, Array, Function
from xpcompile._core.engine import Branch, Engine, Step
from xpcompile._core.errors import Obstacle
from xpcompile._torch import compat
from xpcompile._torch.executors import control
from xpcompile._torch.executors.compilation import DryRun
from xpcompile._torch.frontends.dynamo import inlined
from xpcompile._torch.frontends.dynamo.callbacks import Callback
from xpcompile._torch.frontends.dynamo.numbers import converts_a_symbol, under_mode
from xpcompile._torch.ir import primitives

comptime = compat.comptime


@dataclass
class Reading(DryRun):
    """The dry run in which xpcompile has Dynamo read a function."""

    #: Whether the trace is under `NumbersAsTensors`, and whether it has turned out that it should be.
    has_mode: bool = False
    needs_mode: bool = False
    #: Called when the function has returned in the trace.
    finish: Callable[[compat.Frame], None] = field(default=lambda frame: None)


def own_reading() -> Reading | None:
    """``None`` inside the user's own ``torch.compile``."""
    link = context.CURRENT.get().link
    return link if isinstance(link, Reading) else None


def callbacks_of(frame: compat.Frame) -> list[Callback]:
    callbacks: list[Callback] = frame.notes.setdefault("callbacks", [])
    return callbacks


class DynamoEngine(Engine):
    xp = xp

    def repeat(self, step: Step, go: Array, carry: list[Array]) -> list[Array] | None:
        body = _body(step)
        result: list[Array] | None = _construct("while_loop", control.repeat, body, go, carry)
        return result

    def scan(self, step: Step, carry: list[Array], xs: list[Array]) -> list[Array]:
        result: list[Array] = _construct("scan", control.scan, _body(step), carry, xs)
        return result

    def choose(self, pred: Array, if_true: Branch, if_false: Branch) -> object:
        return _construct("cond", control.cond, pred, _body(if_true), _body(if_false))

    def expect(self, ok: Array) -> None:
        if _is_own():
            primitives.expect(ok)

    def check(self, ok: Array, message: str, error: type[BaseException]) -> None:
        if _is_own():
            primitives.expect(ok)
        else:  # There is no plain function to hand over to.
            self.callback(fail_unless, (ok, message, error))

    def callback(self, fn: Function, args: Args) -> None:
        _construct("callback", _callback, fn, args)


DYNAMO = DynamoEngine()


def _is_own() -> bool:
    answer = False
    comptime(_answer_is_own)
    return answer


def _answer_is_own(context: object) -> None:
    compat.Frame(context)["answer"] = own_reading() is not None


def _body(fn: Function) -> Function:
    """`fn` as the body of a loop or branch, which does not inherit modes."""
    answer = False
    comptime(_answer_wants_mode)
    return under_mode(fn) if answer else _watched(fn)


def _answer_wants_mode(context: object) -> None:
    reading = own_reading()  # The user's own trace cannot be started again if it needs the mode.
    compat.Frame(context)["answer"] = reading is None or reading.has_mode


def _watched(fn: Function) -> Function:
    def run(*args: object) -> object:
        result = fn(*args)
        comptime(note_need_of_mode)
        return result

    return run


def note_need_of_mode(context: object) -> None:
    reading = own_reading()
    if (
        reading is not None
        and not reading.has_mode
        and converts_a_symbol(compat.Frame(context).graph)
    ):
        reading.needs_mode = True
        raise Obstacle("it makes an array of a number that changes")


def _construct(name: str, build: Function, *args: object) -> Any:
    """``build(*args)``. In the user's graph, the outermost construct is made self-contained."""
    is_inlined = False
    comptime(_enter)
    if not is_inlined:
        return build(*args)
    # The first tensor holds a place for the flag.
    tensors, structure, _ = control.capture(lambda: (torch.ones(()), build(*args)))
    comptime(_leave)
    return containers.unflatten(structure, tensors)[1]


def _enter(context: object) -> None:
    frame = compat.Frame(context)
    if own_reading() is None and not frame.notes.get("is_inside"):
        frame.notes["is_inside"] = frame["is_inlined"] = True


def _leave(context: object) -> None:
    frame = compat.Frame(context)
    calls = [callback.call for callback in callbacks_of(frame)]
    del frame.notes["is_inside"], frame.notes["callbacks"]
    try:
        inlined.lower_last_capture(frame, str(*frame["name"].constant() or ()), calls)
    except Obstacle as obstacle:
        frame.graph_break(f"xpcompile cannot compile this, because {obstacle.cause}")


def _callback(fn: Function, args: Args) -> None:
    comptime(_add_callback)


def _add_callback(context: object) -> None:
    frame = compat.Frame(context)
    callback, callbacks = Callback(frame, is_own=own_reading() is not None), callbacks_of(frame)
    frame.add_node(primitives.host_call, len(callbacks), callback.inputs, [])
    callbacks.append(callback)

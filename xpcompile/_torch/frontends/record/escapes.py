"""Library code that hands a tensor's data to NumPy or C, where it cannot be followed.

The smallest library function around such an escape that takes tensors and gives tensors becomes
one opaque node of the graph, which calls it again.
"""

import inspect
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType

import numpy as np
import torch

from xpcompile._core import advice, bytecode
from xpcompile._core.aliases import Args, Function, Kwargs
from xpcompile._core.containers import walk
from xpcompile._core.errors import Obstacle
from xpcompile._core.origin import Location, is_library, stack_of
from xpcompile._torch.frontends.record.recorder import Recorder, holds
from xpcompile._torch.ir.blocks import Block, tensors_in
from xpcompile._torch.ir.operators import same_data
from xpcompile._torch.state.templates import make_function

Tensor = torch.Tensor


@dataclass
class _Entry:
    """How things stood when a library function started."""

    variables: Kwargs
    #: Each container or ``__dict__`` among them, with a copy of it.
    attributes: list[tuple[Collection[object], Collection[object]]]
    steps: int
    reads: int
    depth: int


class Escapes:
    def __init__(self, recorder: Recorder, own_codes: set[CodeType]) -> None:
        """`own_codes` are those of the function being compiled, which must not become a node."""
        self.recorder = recorder
        self.own_codes = own_codes
        self._entries: dict[FrameType, _Entry] = {}
        #: While data is at large: the frame that has to return before recording can go on.
        self.open: FrameType | None = None
        self._stack: list[Location] = []
        self._exported: list[tuple[Tensor, Tensor]] = []
        self._numpy_errors = np.geterr()

    def on_call(self, frame: FrameType) -> None:
        if self.open is not None or frame.f_code.co_flags & (
            inspect.CO_GENERATOR | inspect.CO_COROUTINE
        ):
            return
        recorder = self.recorder
        variables = dict(frame.f_locals)
        attributes: list[tuple[Collection[object], Collection[object]]] = []
        for name, value in variables.items():
            if type(value) in (dict, list) and not recorder.state.fact_of(value):
                variables[name] = value.copy()
                if name != _keywords_name(frame.f_code):
                    attributes.append((value, variables[name]))
            elif type(getattr(value, "__dict__", None)) is dict and not isinstance(
                value, (ModuleType, Tensor, FunctionType)
            ):
                attributes.append((vars(value), vars(value).copy()))
        steps = len(recorder.open[-1].steps)
        self._entries[frame] = _Entry(
            variables,
            attributes,
            steps,
            len(recorder.path),
            len(recorder.open),
        )

    def export(self, tensor: Tensor, how: str) -> None:
        """The data of `tensor` is about to leave torch."""
        recorder = self.recorder
        if self.open is None and how == "tolist" and recorder.is_constant(tensor):
            return
        if self.open is None:
            frame = recorder.caller()
            self._stack = stack_of(frame, recorder.entry)
            self._wait_for(frame)
            recorder.paused += 1
        if tensor in recorder.values or recorder.state.fact_of(tensor):
            self._exported.append((tensor, tensor.detach().clone()))

    def _wait_for(self, frame: FrameType | None) -> None:
        while frame is not None and frame is not self.recorder.entry:
            if not is_library(frame.f_globals) or frame.f_code in self.own_codes:
                break
            if frame in self._entries:
                self.open = frame
                return
            frame = frame.f_back
        raise self._obstacle()

    def _obstacle(self) -> Obstacle:
        inside = {part for place in self._stack for part in place.filename.split(os.sep)}
        remedy = switch_advice(inside) or f"Use the functions of xp instead. {advice.KEEP_ARRAY}"
        return Obstacle("it converts a tensor to NumPy or to Python data", remedy, self._stack)

    def on_return(self, frame: FrameType, result: object) -> None:
        entry = self._entries.pop(frame, None)
        if frame is self.open and entry is not None and not self._close(frame, entry, result):
            self._wait_for(frame.f_back)

    def _close(self, frame: FrameType, entry: _Entry, result: object) -> bool:
        """Make a node of a function that is returning, if no data gets out of it but in tensors."""
        recorder = self.recorder
        block = recorder.open[-1]
        if not (
            bytecode.is_returning(frame.f_code, frame.f_lasti)
            and len(recorder.open) == entry.depth
            and all(
                isinstance(x, Tensor) or x is None or type(x) in (bool, str) for x in walk(result)
            )
            and all(_is_unchanged(now, before) for now, before in entry.attributes)
        ):
            return False
        made = {id(x) for step in block.steps[entry.steps :] for x in walk(step.result)}
        inner = Block([], block.steps[entry.steps :])
        if (
            any(
                id(x.base) not in made and recorder.homes[x.base] is block
                for s in inner.all_steps()
                for x in s.writes
            )
            or not all(same_data(now, before) for now, before in self._exported)
            or any(
                _shares_memory(y, x)
                for y in tensors_in(result)
                for x in tensors_in(entry.variables)
            )
            or any(y.requires_grad for y in tensors_in(result))
        ):
            return False
        try:
            call = self._call(frame, entry.variables)
            recorder.spell(call, [])
        except Obstacle:
            return False
        # What the function read no longer matters. The rest of its steps will be found dead.
        del recorder.path[entry.reads :], recorder.reads[entry.reads :]
        block.steps[entry.steps :] = [step for step in inner.steps if step.op is not holds]
        name = f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}"
        recorder.host_call(name, *call, result)
        self.open = None
        self._exported.clear()
        recorder.paused -= 1
        return True

    def _call(self, frame: FrameType, variables: Kwargs) -> tuple[Function, Args, Kwargs]:
        """A function with its arguments, which does what `frame` did."""
        code = frame.f_code
        if not variables.keys() >= set(code.co_freevars) or bytecode.names(code).assigned:
            raise Obstacle("it assigns to variables outside itself")
        names = code.co_varnames
        count, keywords = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
        args = [variables[name] for name in names[:count]]
        args += variables[names[keywords]] if code.co_flags & inspect.CO_VARARGS else []
        kwargs = {name: variables[name] for name in names[count:keywords]}
        kwargs |= variables.get(_keywords_name(code), {})
        cells = tuple(variables[name] for name in code.co_freevars)
        errors = None if np.geterr() == self._numpy_errors else np.geterr()
        return (
            _call_again,
            (code, sys.modules[frame.f_globals["__name__"]], cells, errors, tuple(args), kwargs),
            {},
        )


def _call_again(
    code: CodeType,
    module: ModuleType,
    cells: Args,
    errors: Kwargs | None,
    args: Args,
    kwargs: Kwargs,
) -> object:
    fn = make_function(code, vars(module), cells)
    if not errors:
        return fn(*args, **kwargs)
    with np.errstate(**errors):
        return fn(*args, **kwargs)


def _keywords_name(code: CodeType) -> str:
    if not code.co_flags & inspect.CO_VARKEYWORDS:
        return ""
    position = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
    return code.co_varnames[position]


def _is_unchanged(now: Collection[object], before: Collection[object]) -> bool:
    now, before = ([*x, *x.values()] if isinstance(x, dict) else x for x in (now, before))
    return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    storage = b.untyped_storage()
    return bool(a.numel()) and 0 <= a.data_ptr() - storage.data_ptr() < storage.nbytes()


def switch_advice(packages: set[str]) -> str:
    """What to say if one of `packages` went to NumPy because its array API support is off."""
    steps = []
    sklearn = sys.modules.get("sklearn") if "sklearn" in packages else None
    override = sys.modules.get("scipy._lib._array_api_override")
    scipy_is_on = getattr(override, "SCIPY_ARRAY_API", os.environ.get("SCIPY_ARRAY_API"))
    if packages & {"scipy", "sklearn"} and not scipy_is_on:
        steps.append("Set the environment variable SCIPY_ARRAY_API=1 before importing SciPy.")
    if sklearn is not None and not sklearn.get_config().get("array_api_dispatch"):
        steps.append("Call sklearn.set_config(array_api_dispatch=True).")
    return " ".join(steps)

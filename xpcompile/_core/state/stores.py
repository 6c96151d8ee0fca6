"""Finds the instructions by which a function may change an object, and which object that is."""

import dis
import enum
import functools
from types import CodeType
from typing import NamedTuple, TypeAlias

from xpcompile._core.util.bytecode import stack_use
from xpcompile._core.util.opcodes import instructions

#: The path to an object: a variable, then attributes, ``None`` for any item, or `METHOD`.
AccessPath: TypeAlias = tuple[str | None, ...]
#: Stands in a path for the result of any method.
METHOD = "()"

_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_NEVER_FALLS_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "RAISE", "RERAISE", "RETURN")


class StoreKind(enum.Enum):
    """What an instruction may change."""

    GLOBAL = enum.auto()
    #: An enclosing variable.
    CELL = enum.auto()
    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    #: ``+=`` and its like.
    OPERATOR = enum.auto()
    #: ``x[key]``, which changes a ``defaultdict``.
    LOOKUP = enum.auto()


class StoreSite(NamedTuple):
    """An instruction that may change something, with the path to that."""

    kind: StoreKind
    #: It is ``None`` if the object is the result of a call or an operator.
    target: AccessPath | None


#: Maps an instruction to its kind, and to how deep in the stack the changed object lies.
_STORES = {
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), (StoreKind.ATTRIBUTE, 1)),
    **dict.fromkeys(("STORE_SUBSCR", "DELETE_SUBSCR"), (StoreKind.ITEM, 2)),
    "STORE_SLICE": (StoreKind.ITEM, 3),
    "BINARY_SUBSCR": (StoreKind.LOOKUP, 2),
}


@functools.lru_cache(4096)
def stores(code: CodeType) -> dict[int, StoreSite]:
    """Return the stores in `code`, by each ``f_lasti`` that a frame may have just before one.

    This interprets the bytecode abstractly, on a stack of access paths.
    """
    found: dict[int, StoreSite] = {}
    stack: list[AccessPath | None] = []
    after_jumps: dict[int, list[AccessPath | None]] = {}
    falls_through = True
    for instruction in instructions(code):
        offset, name = instruction.offset, instruction.opname
        for target in [x for x in after_jumps if x <= offset]:
            other = after_jumps.pop(target)
            stack, falls_through = _common(stack, other) if falls_through else other, True
        if (store := _store(instruction, stack, code)) is not None:
            found[offset] = store
            while offset and dis.opname[code.co_code[offset - 2]] == "EXTENDED_ARG":
                found[offset := offset - 2] = store
        before, stack = stack, _after(instruction, stack)
        if "JUMP" in name and "BACKWARD" not in name:
            other = before if name.endswith("_OR_POP") else stack
            after_jumps[instruction.argval] = _common(
                after_jumps.get(instruction.argval, other), other
            )
        falls_through = not name.startswith(_NEVER_FALLS_THROUGH)
    return found


def _store(
    instruction: dis.Instruction, stack: list[AccessPath | None], code: CodeType
) -> StoreSite | None:
    name, variable = instruction.opname, instruction.argval
    if name in _STORES:
        kind, depth = _STORES[name]
        return StoreSite(kind, _peek(stack, depth))
    if name == "BINARY_OP" and instruction.argrepr.endswith("="):
        return StoreSite(StoreKind.OPERATOR, _peek(stack, 2))
    if name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
        return StoreSite(StoreKind.GLOBAL, (variable,))
    if name in ("STORE_DEREF", "DELETE_DEREF") and variable in code.co_freevars:
        return StoreSite(StoreKind.CELL, (variable,))
    return None


def _after(instruction: dis.Instruction, stack: list[AccessPath | None]) -> list[AccessPath | None]:
    """Return the top of the stack after an instruction. Unknowns are ``None``, or left out."""
    name, depth = instruction.opname, instruction.arg or 0
    if name == "COPY":
        return [*stack, _peek(stack, depth)]
    if name == "SWAP":
        swapped = [None] * (depth - len(stack)) + stack
        swapped[-1], swapped[-depth] = swapped[-depth], swapped[-1]
        return swapped
    pops, pushes = stack_use(instruction)
    path: AccessPath | None = None
    if name in _VARIABLES:
        path = (instruction.argval,)
    elif name in ("LOAD_ATTR", "LOAD_METHOD") and (owner := _peek(stack, 1)):
        path = (*owner, instruction.argval)
    elif name in ("CALL", "CALL_KW") and len(callee := _peek(stack, pops) or ()) > 1:
        path = (*callee[:-1], METHOD)
    elif name in ("BINARY_SUBSCR", "BINARY_SLICE") and (owner := _peek(stack, pops)):
        path = (*owner, None)
    return stack[: max(len(stack) - pops, 0)] + [path] * pushes


def _peek(stack: list[AccessPath | None], depth: int) -> AccessPath | None:
    return stack[-depth] if len(stack) >= depth else None


def _common(a: list[AccessPath | None], b: list[AccessPath | None]) -> list[AccessPath | None]:
    """Merge two stacks where control flow joins, keeping the paths on which they agree."""
    return [x if x == y else None for x, y in zip(a[::-1], b[::-1], strict=False)][::-1]

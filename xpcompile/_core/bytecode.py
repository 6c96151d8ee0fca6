"""Questions about what a function's code can do, answered from its bytecode."""

import dis
import enum
import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_CACHED = 4096


@functools.lru_cache(_CACHED)
def instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    ignored = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "RESUME")
    return tuple(i for i in dis.get_instructions(code) if i.opname not in ignored)


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


class Names(NamedTuple):
    """The names in a function and in the functions defined inside it."""

    globals: tuple[str, ...]
    #: Attribute names, and strings that could be passed to ``getattr``.
    attributes: frozenset[str]
    imports: tuple[str, ...]
    #: The globals and enclosing variables that it assigns.
    assigned: frozenset[str]


@functools.lru_cache(_CACHED)
def names(code: CodeType) -> Names:
    found = [i for inner in with_nested(code) for i in instructions(inner)]

    def arguments(*opnames: str) -> list[str]:
        return [i.argval for i in found if i.opname in opnames and isinstance(i.argval, str)]

    global_names = arguments("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
    return Names(
        tuple(dict.fromkeys(global_names)),
        frozenset(arguments("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "IMPORT_FROM", "LOAD_CONST")),
        tuple(dict.fromkeys(arguments("IMPORT_NAME"))),
        frozenset(arguments("STORE_GLOBAL"))
        | frozenset(arguments("STORE_DEREF")).intersection(code.co_freevars),
    )


def _loads(instruction: dis.Instruction, name: str) -> bool:
    opname, value = instruction.opname, instruction.argval
    if "LOAD" not in opname or opname in ("LOAD_CONST", "LOAD_CLOSURE"):
        return False
    return name in value if isinstance(value, tuple) else bool(value == name)


def loads(code: CodeType, name: str) -> bool:
    """Whether `code` fetches a variable or attribute called `name`."""
    return any(_loads(instruction, name) for instruction in instructions(code))


def passes_to(code: CodeType, name: str, functions: tuple[str, ...]) -> bool:
    """Whether `code` calls one of the global `functions` on something called `name`."""
    found = instructions(code)
    for i, instruction in enumerate(found):
        if _loads(instruction, name):
            while found[i].opname == "LOAD_ATTR":
                i -= 1
            if found[i - 1].opname == "LOAD_GLOBAL" and found[i - 1].argval in functions:
                return True
    return False


_READERS = ("all", "any", "bool", "len", "list", "max", "min", "sorted", "sum", "tuple")
_LOOKS = ("BINARY_SUBSCR", "CONTAINS_OP", "GET_ITER", "POP_JUMP", "TO_BOOL", "UNARY_NOT")


def looks_into(code: CodeType, name: str) -> bool:
    """Whether `code` visibly depends on the contents of a container called `name`."""
    found = instructions(code)
    for i, instruction in enumerate(found[:-2]):
        following, after = found[i + 1], found[i + 2]
        if _loads(instruction, name) and (
            (following.opname.startswith(_LOOKS) and "NONE" not in following.opname)
            or after.opname == "BINARY_SUBSCR"
            or after.argrepr == "[]"
        ):
            return True
    return passes_to(code, name, _READERS)


def _after(code: CodeType, offset: int) -> int:
    """The index of the instruction after the one that a frame at `offset` is running."""
    found = instructions(code)
    if dis.opname[code.co_code[offset]] == "PRECALL":
        return next(i for i, x in enumerate(found) if x.offset > offset) + 1
    return next((i for i, x in enumerate(found) if x.offset > offset), len(found))


def is_returning(code: CodeType, offset: int) -> bool:
    """Whether a frame that ends at `offset` returns, rather than raises."""
    return instructions(code)[_after(code, offset) - 1].opname.startswith("RETURN")


def compares_with_empty_tuple(code: CodeType, offset: int) -> bool:
    """Whether the value being computed at `offset` goes straight into ``== ()`` or ``!= ()``."""
    following = instructions(code)[_after(code, offset) :][:2]
    opnames = [instruction.opname for instruction in following]
    return opnames == ["LOAD_CONST", "COMPARE_OP"] and following[0].argval == ()


@functools.lru_cache(_CACHED)
def lines_in_loops(code: CodeType) -> frozenset[int | None]:
    found = instructions(code)
    loops = [(i.argval, i.offset) for i in found if "BACKWARD" in i.opname]
    return frozenset(
        i.positions.lineno
        for i in found
        if i.positions and any(start <= i.offset <= end for start, end in loops)
    )


_CONTAINERS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP")
_PUSH_NOTHING = ("DELETE_", "JUMP", "KW_NAMES", "POP_", "RAISE", "RERAISE", "RETURN", "STORE_")


def _stack_use(instruction: dis.Instruction) -> tuple[int, int]:
    """How many values an instruction pops and pushes. Errs towards popping more."""
    name = instruction.opname
    if name == "CALL":
        return (instruction.arg or 0) + 2, 1
    effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
    if name.startswith(_PUSH_NOTHING):
        return max(-effect, int("_OR_POP" in name)), 0
    only_loads = name.startswith("LOAD_") and "ATTR" not in name and "METHOD" not in name
    if only_loads or name == "PUSH_NULL":
        return 0, effect
    pushes = max(effect + 1, 1)
    return pushes - effect, pushes


class Use(enum.IntEnum):
    """What a function does with a value, from the least to the most."""

    #: It returns or drops it, and nothing else.
    RETURNED = 1
    #: The same, but maybe inside a tuple, list or dict, or by way of a variable.
    PACKED = 2
    #: Anything else.
    COMPUTED_WITH = 3


@functools.lru_cache(_CACHED)
def use_of_value(code: CodeType, offset: int) -> Use:
    """What a function does with the value that it is computing at `offset`."""
    found = instructions(code)
    if not found[_after(code, offset) - 1].opname.startswith(("CALL", "BINARY_", "LOAD_ATTR")):
        return Use.COMPUTED_WITH  # The instruction that asked for it acts on it, as a jump does.
    index_of = {instruction.offset: i for i, instruction in enumerate(found)}
    result = Use.RETURNED
    todo, seen = [(_after(code, offset), 0)], set()  # An instruction, and the value's depth there.
    while todo:
        i, depth = place = todo.pop()
        if place in seen or i >= len(found):
            continue
        seen.add(place)
        instruction = found[i]
        name, argument = instruction.opname, instruction.arg or 0
        pops, pushes = _stack_use(instruction)
        if name == "SWAP":
            todo.append((i + 1, {0: argument - 1, argument - 1: 0}.get(depth, depth)))
        elif name == "COPY" and depth == argument - 1:
            return Use.COMPUTED_WITH
        elif name.startswith(("RETURN", "RAISE", "RERAISE")) or (name == "POP_TOP" and not depth):
            continue
        elif pops <= depth:
            if instruction.opcode in dis.hasjrel:
                target = min((o for o in index_of if o >= instruction.argval), default=-1)
                todo.append((index_of.get(target, len(found)), depth - pops + pushes))
            if name not in ("JUMP_FORWARD", "JUMP_BACKWARD"):
                todo.append((i + 1, depth - pops + pushes))
        elif name in _CONTAINERS:
            result = Use.PACKED
            todo.append((i + 1, 0))
        elif name == "STORE_FAST":
            result = Use.PACKED
            in_loop = instruction.positions and instruction.positions.lineno in lines_in_loops(code)
            for j in range(0 if in_loop else i, len(found)):
                if _loads(found[j], instruction.argval):
                    loaded = found[j].argval  # One instruction may load two variables.
                    on_top = loaded[::-1] if isinstance(loaded, tuple) else (loaded,)
                    todo += [(j + 1, d) for d, x in enumerate(on_top) if x == instruction.argval]
        else:
            return Use.COMPUTED_WITH
    return result

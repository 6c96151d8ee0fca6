"""Questions about what a function's code can do, answered from its bytecode."""

import dis
import enum
import functools
import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from xpcompile._core.util.opcodes import decoded_from, instructions, line_of
from xpcompile._core.util.ownership import with_nested

_CACHED = 4096
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class Names(NamedTuple):
    """The names in a function and in the functions defined inside it."""

    globals: tuple[str, ...]
    #: Attribute names, and strings that could be passed to ``getattr``.
    attributes: frozenset[str]
    imports: tuple[str, ...]
    #: The globals and enclosing variables that it assigns.
    assigned: frozenset[str]
    #: Whether it has an ``except`` clause, by which it could tell that something is absent.
    catches: bool


@functools.lru_cache(_CACHED)
def names(code: CodeType) -> Names:
    """Return the names that `code` uses, nested functions included."""
    found = [i for inner in with_nested(code) for i in instructions(inner)]

    def arguments(*opnames: str) -> list[str]:
        values = [i.argval for i in found if i.opname in opnames]
        flat = (x for value in values for x in (value if type(value) is tuple else [value]))
        return list(dict.fromkeys(x for x in flat if isinstance(x, str)))

    assigned = arguments("STORE_GLOBAL", "DELETE_GLOBAL")
    read = arguments("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    attributes = arguments("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
    # A `with` block has a handler too, which starts with WITH_EXCEPT_START.
    handlers = [b for a, b in itertools.pairwise(found) if a.opname == "PUSH_EXC_INFO"]
    return Names(
        tuple(dict.fromkeys([*read, *assigned])),
        frozenset([*attributes, *arguments("STORE_ATTR", "DELETE_ATTR", "LOAD_CONST")]),
        tuple(arguments("IMPORT_NAME")),
        frozenset(assigned) | frozenset(arguments("STORE_DEREF")).intersection(code.co_freevars),
        any(handler.opname != "WITH_EXCEPT_START" for handler in handlers),
    )


def attribute_counts(code: CodeType) -> Counter[str]:
    """Return how often `code` looks up each attribute, nested functions included."""
    found = (x for inner in with_nested(code) for x in instructions(inner))
    return Counter(x.argval for x in found if x.opname in (*_ATTRIBUTES, "IMPORT_FROM"))


@functools.lru_cache(_CACHED)
def catches_everything(code: CodeType) -> bool:
    """Return whether `code` has a ``finally``, a bare ``except``, or one for `BaseException`."""
    found = instructions(code)
    positions = {x.offset: i for i, x in enumerate(found)}
    clauses = [i + 1 for i, x in enumerate(found) if x.opname == "PUSH_EXC_INFO"]
    for i in clauses:
        if found[i].opname in ("RERAISE", "WITH_EXCEPT_START"):
            continue
        while found[i].opname.startswith(("LOAD_", "BUILD_TUPLE", "EXTENDED_ARG")):
            if found[i].argval == "BaseException":
                return True
            i += 1
        if found[i].opname != "CHECK_EXC_MATCH":
            return True
        clauses.append(positions[next(x for x in found[i:] if "JUMP" in x.opname).argval])
    return False


def _loads(instruction: dis.Instruction, name: str) -> bool:
    opname = instruction.opname
    is_load = "LOAD" in opname and opname not in ("LOAD_CONST", "LOAD_CLOSURE")
    return is_load and instruction.argval == name


def loads(code: CodeType, name: str) -> bool:
    """Return whether `code` loads a variable or attribute called `name`."""
    return any(_loads(instruction, name) for instruction in instructions(code))


def _passes_to(code: CodeType, name: str, functions: tuple[str, ...]) -> bool:
    """Return whether `code` calls one of the global `functions` on something called `name`."""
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
    """Return whether `code` visibly depends on the contents of a container called `name`."""
    found = instructions(code)
    for i, instruction in enumerate(found[:-2]):
        following, after = found[i + 1], found[i + 2]
        if _loads(instruction, name) and (
            (following.opname.startswith(_LOOKS) and "NONE" not in following.opname)
            or after.opname == "BINARY_SUBSCR"
        ):
            return True
    return _passes_to(code, name, _READERS)


def formats(code: CodeType) -> bool:
    """Return whether `code` has an f-string of one value or with a format, other than to raise."""
    found = instructions(code)
    ends = ("JUMP", "POP_", "RAISE", "RETURN", "STORE_")
    for i, instruction in enumerate(found):
        if instruction.opname.startswith("FORMAT_"):
            last = next(j for j in range(i, len(found)) if found[j].opname.startswith(ends))
            has_format = instruction.opname.endswith("SPEC") or (instruction.arg or 0) & 4
            is_joined = any(x.opname == "BUILD_STRING" for x in found[i:last])
            if (has_format or not is_joined) and not found[last].opname.startswith("RAISE"):
                return True
    return False


def makes_set(code: CodeType) -> bool:
    """Return whether `code` has a set display or comprehension, or names ``set``."""
    found = instructions(code)
    return any(x.opname == "BUILD_SET" for x in found) or loads(code, "set")


def _after(code: CodeType, offset: int) -> int:
    """Return the index of the instruction after the one that a frame at `offset` is running."""
    found = instructions(code)
    if dis.opname[code.co_code[offset]] == "PRECALL":
        return next(i for i, x in enumerate(found) if x.offset > offset) + 1
    return next((i for i, x in enumerate(found) if x.offset > offset), len(found))


def _at(code: CodeType, offset: int, ahead: int = 0) -> tuple[str, int]:
    """Return the name and argument of the instruction at `offset`, or of one that far `ahead`."""
    return next(itertools.islice(decoded_from(code, offset), ahead, None), ("", 0))


def _attribute(code: CodeType, opname: str, arg: int) -> tuple[str, bool]:
    """Return the name that one of `_ATTRIBUTES` looks up, and whether it does so to call it."""
    index, flag = divmod(arg, 2 if sys.version_info >= (3, 12) else 1)
    return code.co_names[index], bool(flag) or opname == "LOAD_METHOD"


def is_returning(code: CodeType, offset: int) -> bool:
    """Return whether a frame that ends at `offset` returns, rather than raises."""
    return _at(code, offset)[0].startswith("RETURN")


def method_loaded(code: CodeType, offset: int, ahead: int = 0) -> str | None:
    """Return the attribute that is looked up to be called, at `offset` or that far `ahead`."""
    opname, arg = _at(code, offset, ahead)
    name, is_called = _attribute(code, opname, arg) if opname in _ATTRIBUTES else (None, False)
    return name if is_called else None


def compares_with_empty_tuple(code: CodeType, offset: int) -> bool:
    """Return whether the value computed at `offset` goes straight into ``== ()`` or ``!= ()``."""
    following = instructions(code)[_after(code, offset) :][:2]
    opnames = [instruction.opname for instruction in following]
    return opnames == ["LOAD_CONST", "COMPARE_OP"] and following[0].argval == ()


def adds_to_set(code: CodeType, offset: int) -> bool:
    """Return whether the value computed at `offset` is the next item of a set comprehension."""
    return _at(code, offset, 1)[0] == "SET_ADD"


def is_passed_on(code: CodeType, offset: int) -> bool:
    """Return whether the value computed at `offset` is the one argument of the next call."""
    return _at(code, offset, 1) == ("CALL", 1)


def unary_callee(code: CodeType, offset: int) -> tuple[str, str] | None:
    """Return the global and its attribute, if the call at `offset` is like ``math.isnan(x)``."""
    found = [x for x in instructions(code) if x.opname != "PUSH_NULL"]
    end = next(i for i, x in enumerate(found) if x.offset >= offset)
    opnames = [x.opname.replace("METHOD", "ATTR") for x in found[max(end - 3, 0) : end + 1]]
    if opnames != ["LOAD_GLOBAL", "LOAD_ATTR", "LOAD_FAST", "CALL"] or found[end].arg != 1:
        return None
    has_entrance = any(x.is_jump_target for x in found[end - 2 : end + 1])
    return None if has_entrance else (found[end - 3].argval, found[end - 2].argval)


def searches_variable(code: CodeType) -> bool:
    """Return whether `code` has an ``in`` with a variable on its right."""
    return any(
        a.opname in ("LOAD_FAST", "LOAD_DEREF") and b.opname == "CONTAINS_OP"
        for a, b in itertools.pairwise(instructions(code))
    )


@functools.lru_cache(_CACHED)
def lines_in_loops(code: CodeType) -> frozenset[int | None]:
    found = instructions(code)
    loops = [(i.argval, i.offset) for i in found if "BACKWARD" in i.opname]
    return frozenset(
        i.positions.lineno
        for i in found
        if i.positions and any(start <= i.offset <= end for start, end in loops)
    )


def _loops(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    """Yield the first instruction of each loop, with each jump back to it."""
    found = instructions(code)
    for jump in found:
        if "BACKWARD" in jump.opname and "INTERRUPT" not in jump.opname:
            yield next(x for x in found if x.offset >= jump.argval), jump


def lines_in_conditional_loops(code: CodeType) -> frozenset[int | None]:
    """Return the lines of each ``while``, and of each loop over a ``range`` that may end early."""
    found, lines = instructions(code), set[int | None]()
    for first, jump in _loops(code):
        end = first.argval if first.opname == "FOR_ITER" else jump.offset + 1
        inside = [x for x in found if jump.argval <= x.offset < end]
        header = (x.argval for x in found if line_of(x) == line_of(first))
        is_counted = any(name in ("range", "count") for name in header)
        has_exit = any(
            x.opname.startswith("RETURN")
            or ("JUMP" in x.opname and not jump.argval <= x.argval < end)
            for x in inside
        )
        if first.opname != "FOR_ITER" or (is_counted and has_exit):
            lines.update(map(line_of, inside))
    return frozenset(lines)


@functools.lru_cache(_CACHED)
def has_while_or_range(code: CodeType) -> bool:
    """Return whether `code` has a ``while``, or a ``for`` loop that may be over a ``range``."""
    is_counted = not {"range", "count"}.isdisjoint(code.co_names)
    has_loop = any(is_counted or first.opname != "FOR_ITER" for first, _ in _loops(code))
    return has_loop and not code.co_name.startswith("<")


def callee_at(code: CodeType, offset: int) -> tuple[str, ...] | None:
    """Return the attributes between the variable that is loaded at `offset` and its call.

    For ``math.log(x)`` those are ``("log",)``. Return ``None`` if it is not loaded for a call.
    """
    following, attributes = decoded_from(code, offset), list[str]()
    opname, arg = next(following)
    # Each version of Python pushes a NULL, or a method's instance, in a way of its own.
    is_called = opname == "LOAD_GLOBAL" and arg & 1
    if opname == "LOAD_DEREF" and sys.version_info < (3, 13):
        is_called = dis.opname[code.co_code[offset - 2]] == "PUSH_NULL"
    for opname, arg in following:
        if opname not in _ATTRIBUTES:
            break
        name, is_method = _attribute(code, opname, arg)
        attributes.append(name)
        if is_method:
            return tuple(attributes)
    is_called = is_called or (opname == "PUSH_NULL" and sys.version_info >= (3, 13))
    return tuple(attributes) if is_called else None


def callees_through(code: CodeType, name: str) -> set[tuple[str, ...]]:
    """Return `callee_at` for each use of an enclosing variable, or nothing if one is no call."""
    found = [
        callee_at(inner, x.offset) if x.opname == "LOAD_DEREF" else None
        for inner in with_nested(code)
        for x in instructions(inner)
        if x.opname.endswith("DEREF") and x.argval == name
    ]
    return set() if None in found else {x for x in found if x is not None}


def uses_of_globals(code: CodeType) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Yield each global with the attributes that are read from it, and if the last is called."""
    for inner in with_nested(code):
        found = instructions(inner)
        for i, x in enumerate(found):
            if x.opname == "LOAD_GLOBAL":
                reads = itertools.takewhile(lambda y: y.opname in _ATTRIBUTES, found[i + 1 :])
                yield (x.argval, *(y.argval for y in reads)), callee_at(inner, x.offset) is not None


@functools.lru_cache(_CACHED)
def passed_on(code: CodeType) -> list[tuple[str, ...]]:
    """Return the globals, with their attributes, that `code` uses other than to call them."""
    return [path for path, is_called in uses_of_globals(code) if not is_called]


@functools.lru_cache(_CACHED)
def called(code: CodeType) -> frozenset[str]:
    """Return the names of the methods and of the global functions that `code` calls."""
    methods = (
        x.argval
        for inner in with_nested(code)
        for x in instructions(inner)
        if x.opname in _ATTRIBUTES and _attribute(inner, x.opname, x.arg or 0)[1]
    )
    return frozenset(
        [*methods, *(path[-1] for path, is_called in uses_of_globals(code) if is_called)]
    )


def positional_count(code: CodeType, offset: int) -> int | None:
    """Return how many positional arguments the call at `offset` has, or ``None`` if it unpacks."""
    return _positional_count(code, instructions(code), _after(code, offset) - 1)


def _positional_count(code: CodeType, found: Sequence[dis.Instruction], index: int) -> int | None:
    before, call = found[index - 1], found[index]
    if call.opname not in ("CALL", "CALL_KW"):
        return None
    has_keywords = call.opname == "CALL_KW" or before.opname == "KW_NAMES"
    return (call.arg or 0) - (len(code.co_consts[before.arg or 0]) if has_keywords else 0)


@functools.lru_cache(_CACHED)
def named_calls(code: CodeType) -> list[tuple[str, int]]:
    """Return the last name of each callee, such as ``add``, with its `positional_count`."""
    found, calls = instructions(code), []
    for index, call in enumerate(found):
        if (count := _positional_count(code, found, index)) is not None:
            values = (call.arg or 0) + (call.opname == "CALL_KW")
            while index > 1 and (values > 0 or found[index - 1].opname == "PUSH_NULL"):
                index -= 1
                pops, pushes = stack_use(found[index])
                # Of the two sides of a conditional expression, only one leaves a value.
                values += pops - pushes + (found[index].opname == "JUMP_FORWARD")
            calls.append((str(found[index - 1].argval), count))
    return calls


_CONTAINERS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP")
_PUSH_NOTHING = ("DELETE_", "JUMP", "KW_NAMES", "POP_", "RAISE", "RERAISE", "RETURN", "STORE_")


def stack_use(instruction: dis.Instruction) -> tuple[int, int]:
    """Return how many values an instruction pops and pushes. It errs towards popping more."""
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
    """Return what a function does with the value that it is computing at `offset`."""
    if not _at(code, offset)[0].startswith(("CALL", "BINARY_", "LOAD_ATTR")):
        return Use.COMPUTED_WITH  # The instruction that asked for it acts on it, as a jump does.
    found = instructions(code)
    index_of = {instruction.offset: i for i, instruction in reversed(list(enumerate(found)))}
    result = Use.RETURNED
    # Track the value's place on the stack along every path, until an instruction consumes it.
    todo, seen = [(_after(code, offset), 0)], set()  # An instruction, and the value's depth there.
    while todo:
        i, depth = place = todo.pop()
        if place in seen or i >= len(found):
            continue
        seen.add(place)
        instruction = found[i]
        name, argument = instruction.opname, instruction.arg or 0
        pops, pushes = stack_use(instruction)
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
            later = range(0 if in_loop else i, len(found))
            todo += [(j + 1, 0) for j in later if _loads(found[j], instruction.argval)]
        else:
            return Use.COMPUTED_WITH
    return result

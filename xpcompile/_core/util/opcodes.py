"""Reads the bytecode of Python 3.11 to 3.14 as one set of instructions, and refuses any other."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType

from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.errors import Failure

_IGNORED = frozenset("EXTENDED_ARG NOP NOT_TAKEN PRECALL RESUME".split())
#: Instructions that mean the same as one or two others.
_EXPANSIONS = {
    "LOAD_FAST_BORROW": ("LOAD_FAST",),
    "LOAD_FAST_CHECK": ("LOAD_FAST",),
    "LOAD_SMALL_INT": ("LOAD_CONST",),
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
#: An instruction belongs here once `bytecode` finds each name that it reads or assigns.
_KNOWN = frozenset(
    """
    ASYNC_GEN_WRAP BEFORE_ASYNC_WITH BEFORE_WITH BINARY_OP BINARY_SLICE BINARY_SUBSCR
    BUILD_CONST_KEY_MAP BUILD_INTERPOLATION BUILD_LIST BUILD_MAP BUILD_SET BUILD_SLICE BUILD_STRING
    BUILD_TEMPLATE BUILD_TUPLE CALL CALL_FUNCTION_EX CALL_INTRINSIC_1 CALL_INTRINSIC_2 CALL_KW
    CHECK_EG_MATCH CHECK_EXC_MATCH CLEANUP_THROW COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY
    COPY_FREE_VARS DELETE_ATTR DELETE_DEREF DELETE_FAST DELETE_GLOBAL DELETE_NAME DELETE_SUBSCR
    DICT_MERGE DICT_UPDATE END_ASYNC_FOR END_FOR END_SEND FORMAT_SIMPLE FORMAT_VALUE
    FORMAT_WITH_SPEC FOR_ITER GET_AITER GET_ANEXT GET_AWAITABLE GET_ITER GET_LEN GET_YIELD_FROM_ITER
    IMPORT_FROM IMPORT_NAME IMPORT_STAR IS_OP JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD
    JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP KW_NAMES LIST_APPEND LIST_EXTEND LIST_TO_TUPLE
    LOAD_ASSERTION_ERROR LOAD_ATTR LOAD_BUILD_CLASS LOAD_CLASSDEREF LOAD_CLOSURE
    LOAD_COMMON_CONSTANT LOAD_CONST LOAD_DEREF LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FROM_DICT_OR_DEREF
    LOAD_FROM_DICT_OR_GLOBALS LOAD_GLOBAL LOAD_LOCALS LOAD_METHOD LOAD_NAME LOAD_SPECIAL
    LOAD_SUPER_ATTR MAKE_CELL MAKE_FUNCTION MAP_ADD MATCH_CLASS MATCH_KEYS MATCH_MAPPING
    MATCH_SEQUENCE POP_EXCEPT POP_ITER POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_NONE
    POP_JUMP_BACKWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_IF_FALSE
    POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE POP_TOP PREP_RERAISE_STAR PRINT_EXPR
    PUSH_EXC_INFO PUSH_NULL RAISE_VARARGS RERAISE RETURN_CONST RETURN_GENERATOR RETURN_VALUE SEND
    SETUP_ANNOTATIONS SET_ADD SET_FUNCTION_ATTRIBUTE SET_UPDATE STORE_ATTR STORE_DEREF STORE_FAST
    STORE_GLOBAL STORE_NAME STORE_SLICE STORE_SUBSCR SWAP TO_BOOL UNARY_INVERT UNARY_NEGATIVE
    UNARY_NOT UNARY_POSITIVE UNPACK_EX UNPACK_SEQUENCE WITH_EXCEPT_START YIELD_VALUE
    """.split()
)


@functools.lru_cache(4096)
def instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    """Return the normalized instructions of `code`. Raise a `Failure` for an unknown one.

    A fused instruction becomes two, which share its offset.
    """
    found = tuple(x for each in dis.get_instructions(code) for x in _expanded(each))
    for instruction in found:
        if instruction.opname not in _KNOWN:
            raise Failure(
                f"{code.co_name} has the bytecode {instruction.opname}, which is not known",
                ForCaller("Upgrade xpcompile if this version of Python is newer than it."),
            )
    return _with_handler_exits(found) if sys.version_info[:2] == (3, 12) else found


def _with_handler_exits(found: tuple[dis.Instruction, ...]) -> tuple[dis.Instruction, ...]:
    """Mark each jump from an exception handler to the next statement, as Python 3.13 does.

    Handlers lie at the end of the code. So in Python 3.12 that jump looks like the end of a loop.
    """
    marked, start, clause = list(found), 0, 0
    for i, x in enumerate(found):
        if x.opname == "PUSH_EXC_INFO":
            start, clause = start or x.offset, line_of(found[i + 1]) or 0
        elif x.opname == "JUMP_BACKWARD" and x.argval < start:
            target = next(y for y in found if y.offset >= x.argval)
            if (line_of(target) or 0) >= clause:
                marked[i] = x._replace(opname="JUMP_BACKWARD_NO_INTERRUPT")
    return tuple(marked)


def line_of(instruction: dis.Instruction) -> int | None:
    return instruction.positions and instruction.positions.lineno


def decoded_from(code: CodeType, offset: int) -> Iterator[tuple[str, int]]:
    """Yield the name and argument of the instruction at `offset`, and of those after it.

    For a few instructions, that is far quicker than `instructions`.
    """
    raw, arg = code.co_code, 0
    while dis.opname[raw[offset]] == "CACHE":
        offset -= 2
    for i in range(offset, len(raw), 2):
        opname, arg = dis.opname[raw[i]], arg << 8 | raw[i + 1]
        if opname != "EXTENDED_ARG":
            if opname != "CACHE" and opname not in _IGNORED:
                yield opname, arg
            arg = 0


def _expanded(instruction: dis.Instruction) -> Iterator[dis.Instruction]:
    name, value = instruction.opname, instruction.argval
    if name in _EXPANSIONS:
        names = _EXPANSIONS[name]
        for part, operand in zip(names, value if len(names) > 1 else [value], strict=True):
            yield instruction._replace(opname=part, opcode=dis.opmap[part], argval=operand)
    elif name == "BINARY_OP" and instruction.argrepr == "[]":
        yield instruction._replace(opname="BINARY_SUBSCR")
    elif name not in _IGNORED:
        yield instruction

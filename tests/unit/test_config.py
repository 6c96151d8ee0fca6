"""The table of `next_config`: what is tried after each kind of failure."""

import itertools
from dataclasses import replace

import pytest

from xpcompile._core.dispatch.config import Config, next_config
from xpcompile._core.ir.numbers import DATA
from xpcompile._core.util.errors import Failure, Hint, Suspects

SIZE, NUMBER = frozenset({(0, 0)}), frozenset({(1, None)})
BOTH = SIZE | NUMBER
LOOP = frozenset({"a loop"})
SOLVER = frozenset({"the code of a solver"})
NOW, NEXT_CALL, PLAIN = True, False, None


def failure(hint=Hint.NONE, **suspects):
    return Failure("a cause", hint=hint, suspects=Suspects(**suspects))


#: The config, its failure, when the next try comes, and what has changed by then.
TABLE = {
    "nothing is left": ({}, failure(), PLAIN, {}),
    "a caller that waits has Dynamo": ({"dynamo": None}, failure(), NOW, {"dynamo": True}),
    "nothing comes after Dynamo": ({"dynamo": True}, failure(Hint.CONTROL_FLOW), PLAIN, {}),
    "Dynamo does not mend a backend": ({"dynamo": None}, failure(Hint.BACKEND), PLAIN, {}),
    "an outage": ({"varying": SIZE, "dynamo": None}, failure(Hint.OUTAGE), PLAIN, {}),
    "max_graphs": ({"varying": SIZE, "dynamo": None}, failure(Hint.NO_ROOM), PLAIN, {}),
    "the budget": ({}, failure(Hint.OUT_OF_TIME), NEXT_CALL, {}),
    "special data": ({}, failure(Hint.OTHER_CALL), NEXT_CALL, {}),
    "a changed argument": (
        {},
        failure(Hint.OTHER_CALL, arguments=frozenset({2})),
        NEXT_CALL,
        {"copied": frozenset({2})},
    ),
    "a cache is filled": ({}, failure(Hint.CHANGES_STATE), NEXT_CALL, {"doubts": 1}),
    "state changes again": ({"doubts": 1, "varying": SIZE}, failure(Hint.CHANGES_STATE), PLAIN, {}),
    "a loop on the data": ({}, failure(Hint.CONTROL_FLOW), NOW, {"loops": True}),
    "nothing to rewrite": ({"is_rewritable": False}, failure(Hint.CONTROL_FLOW), PLAIN, {}),
    "a library's loop": (
        {"is_rewritable": False},
        failure(functions=SOLVER),
        NOW,
        {"loops": True, "rewritten": SOLVER},
    ),
    "then only the user's": (
        {"loops": True, "rewritten": SOLVER, "all_numbers": False},
        failure(functions=SOLVER),
        NOW,
        {"rewritten": frozenset(), "rewrites_libraries": False, "all_numbers": True},
    ),
    "a library has failed before": (
        {"rewrites_libraries": False},
        failure(functions=SOLVER),
        PLAIN,
        {},
    ),
    "rewriting has failed before": ({"loops": False}, failure(Hint.CONTROL_FLOW), PLAIN, {}),
    "a number from the data": ({}, failure(Hint.READS_DATA), NOW, {"reads": True}),
    "that is of no use": ({"reads": True}, failure(), NOW, {"reads": False}),
    "its value is needed": (
        {"reads": True},
        failure(positions=frozenset({DATA})),
        NOW,
        {"reads": False, "static": frozenset({DATA})},
    ),
    "one number is needed": ({"varying": BOTH}, failure(positions=NUMBER), NOW, {"static": NUMBER}),
    "any may be to blame": ({"varying": BOTH}, failure(), NOW, {"static": BOTH}),
    "traces differ by sizes": ({"varying": SIZE}, failure(Hint.UNSTABLE), NOW, {"static": SIZE}),
    "traces differ anyway": ({"loops": True}, failure(Hint.UNSTABLE), PLAIN, {}),
    "a loop is unrolled": ({"loops": True}, failure(loops=LOOP), NOW, {"unrolled": LOOP}),
    "then its numbers are static": (
        {"loops": True, "unrolled": LOOP},
        failure(loops=LOOP),
        NOW,
        {"unrolled": frozenset(), "all_numbers": False},
    ),
    "then it is left as written": (
        {"loops": True, "all_numbers": False},
        failure(),
        NOW,
        {"loops": False, "all_numbers": True, "rewrites_libraries": False},
    ),
    "it was cut short": ({"loops": True}, failure(cut_short=True), NOW, {"cuts_short": False}),
    "made-up data warns": (
        {},
        failure(Hint.OTHER_CALL, cut_short=True),
        NOW,
        {"cuts_short": False},
    ),
    "a feature comes first": ({}, failure(Hint.CONTROL_FLOW, cut_short=True), NOW, {"loops": True}),
    "so does the budget": ({}, failure(Hint.OUT_OF_TIME, cut_short=True), NEXT_CALL, {}),
    "one step more": ({"loops": True}, failure(Hint.OTHER_RESULT), NEXT_CALL, {"doubts": 1}),
    "captured arrays": ({}, failure(captured=True), NOW, {"captured": False}),
    "no way can succeed": ({"loops": True, "varying": SIZE}, failure(Hint.FINAL), PLAIN, {}),
    "another conversion": (
        {},
        failure(conversion="lists"),
        NEXT_CALL,
        {"conversions": frozenset({"lists"})},
    ),
}


@pytest.mark.parametrize("row", TABLE)
def test_table(row):
    fields, failed, when, changes = TABLE[row]
    config = Config(**fields)
    expected = PLAIN if when is PLAIN else (replace(config, **changes), when)
    assert next_config(config, failed) == expected


def test_the_retries_on_one_call_end():
    suspects = {"positions": NUMBER, "loops": LOOP, "captured": True, "functions": SOLVER}
    for hints in itertools.product(Hint, repeat=2):
        config, seen = Config(varying=BOTH, dynamo=None), set()
        for hint in itertools.cycle(hints):
            assert config not in seen, hints
            seen.add(config)
            retry = next_config(config, failure(hint, **suspects))
            if retry is None or not retry.is_at_once:
                break
            config = retry.config

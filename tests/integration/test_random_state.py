"""Random programs that read and change Python's state, which also changes between their calls."""

import collections
import itertools
import sys
import types
import warnings

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Counter, assert_same, slow_on_dynamo

from xpcompile import FallbackWarning, stats

SETUP = """
class Config:
    k = 2.0
class Term:
    def __init__(self, k):
        self.k = k
config, other = Config(), Term(3.0)
table = collections.OrderedDict(a=1.0, b=2.0)
chain, view = collections.ChainMap({}, table), types.MappingProxyType(table)
items, window, terms = [1.0, [2.0]], collections.deque([1.0], 3), {other: 1.0}
module, weight, gain = types.ModuleType("m"), torch.ones(3, dtype=torch.float64), 2.0
"""
READS = (
    *("gain", "config.k", "Config.k", "getattr(config, 'z', 1.5)", "getattr(module, 'z', 1.5)"),
    *("table['a']", "table.get('z', 0.5)", "next(iter(table.values()))", "chain['a']", "view['b']"),
    *("len(table)", "items[-1][0]", "len(items)", "sum(window)", "sum(t.k for t in terms)"),
    *("terms.get(other, 7.0)", "weight", "getattr(weight, 'z', 1.5)", "('z' in table) + 1"),
)
CHANGES = (
    *("gain += 1", "config.k = gain + 5", "Config.k += 1", "config.z = 4.0", "module.z = 4.0"),
    *("table['a'] += 1", "table['z'] = 4.0", "table.move_to_end('a')", "chain['a'] = 9.0"),
    *(
        "table['b'] = -table['b']",
        "items[-1][0] += 1",
        "items.insert(0, 1.0)",
        "window.append(2.0)",
    ),
    *(
        "other.k += 1",
        "other = Term(other.k)",
        "weight += 1",
        "weight = weight * 2",
        "weight.z = 3",
    ),
)
steps = st.lists(st.sampled_from(CHANGES), min_size=3, max_size=3)


SERIALS = itertools.count()


def world(reads, effect):
    module = types.ModuleType(f"world_{next(SERIALS)}")
    scope = vars(sys.modules.setdefault(module.__name__, module))  # Dynamo imports it.
    scope |= {"collections": collections, "types": types, "torch": torch}
    body = "".join(f"    x = x * ({read}) + 1\n" for read in reads)
    exec(
        f"{SETUP}\ndef fn(x):\n    global gain, other, weight\n{body}    {effect}\n    return x",
        scope,
    )
    return scope


@slow_on_dynamo
@settings(max_examples=20)
@given(st.data(), st.sampled_from(["pass"] * len(CHANGES) * 2 + list(CHANGES)))
def test_random_programs(route, data, effect):
    reads = data.draw(st.lists(st.sampled_from(READS), min_size=4, max_size=8))
    ours, theirs, counter = world(reads, effect), world(reads, effect), Counter()
    fast = counter.compile(ours["fn"], strict=False)
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        for change in ["pass", *data.draw(steps)]:
            for scope in (ours, theirs):
                exec(change, scope)
            for _ in range(3):
                x = torch.rand(3, dtype=torch.float64)
                assert_same(fast(x), theirs["fn"](x))
                assert_same([eval(read, ours) for read in READS], [eval(x, theirs) for x in READS])
    has_said_why = route == "dynamo" and stats(fast).fallbacks  # It refuses some of the reads.
    assert counter.runs >= 4 or effect != "pass" or has_said_why

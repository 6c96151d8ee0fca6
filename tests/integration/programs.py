"""Makes random functions of nested loops and jumps.

Their arithmetic is on small whole numbers, so that rounding never decides a branch.
"""

import linecache
import random

_HEAD = """\
def helper(v, limit, xp):
    for j in range(limit):
        if xp.sum(v) % 4 == 0:
            return v, j
        v = (v * 2 + 1) % 7
    return v, -1


def program(x, n, *, xp):
    y, total, count, weight, last = x * 1, xp.sum(x), 0, 1.0, None
"""


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.loops = 0

    def pick(self, *options):
        return self.random.choice(options)

    def test(self, counters, depth=0):
        a, b = self.random.randrange(2, 5), self.random.randrange(2)
        if depth < 2 and self.random.random() < 0.3:
            first, second = (self.test(counters, depth + 1) for _ in range(2))
            return self.pick(f"not ({first})", f"({first} and {second})", f"({first} or {second})")
        return self.pick(
            f"total % {a} == {b}",
            f"xp.sum(y) % {a} > {b}",
            f"y[{b}] > y[{a}]",
            f"xp.any(y == {a})",
            f"{b} < total < {a + 5}",
            f"{self.pick('count', *counters)} % {a} == {b}",
            f"{self.pick('count', *counters)} > {b}",
            "last is None",
            f"(last is not None and last > {a})",
        )

    def simple(self, counters):
        a, k = self.random.randrange(1, 5), self.pick("count", *counters)
        return self.pick(
            f"y = (y * {a} + x + {k}) % 11",
            f"y += {a}",
            f"total = (total + xp.max(y) + y[{k} % 5]) % 13",
            f"total += {k}",
            "count += 1",
            f"count = (count * {a} + {k}) % 17",
            "weight = weight / 2 + count",
            "last = total * 1",
            f"y = y + 1 if {self.test(counters)} else xp.flip(y, axis=0)",
            f"count = {a} if {self.test(counters)} else count + 2",
            "y, count = helper(y, 3, xp)",
        )

    def jump(self, counters, in_loop):
        ends = [f"return y, total, {self.pick('count', '-7', *counters)}, weight, last"]
        return self.pick(*ends, *["break", "continue"] * 2 * in_loop)

    def block(self, depth, counters, in_loop):
        count = self.random.randint(1, 3) + (depth == 0)
        return [line for _ in range(count) for line in self.statement(depth, counters, in_loop)]

    def statement(self, depth, counters, in_loop):
        def inner(*parts):
            return [f"    {line}" for line in self.block(depth + 1, *parts)]

        kinds = ["simple"] * 3 + ["jump", "jump", "raise"][: 3 * bool(depth)]
        kinds += ["if"] * (depth < 3) + ["loop"] * (depth < 2 and self.loops < 3) * (4 - 2 * depth)
        match self.pick(*kinds):
            case "simple":
                return [self.simple(counters)]
            case "jump":
                first = [f"    {self.simple(counters)}"] * self.random.randrange(2)
                return [f"if {self.test(counters)}:", *first, f"    {self.jump(counters, in_loop)}"]
            case "raise":
                return self.pick(
                    ["if total == 12 and y[0] > 8:", "    raise KeyError(f'at {count}')"],
                    ["assert xp.sum(y) != 23, 'unlucky'"],
                )
            case "if":
                lines = [f"if {self.test(counters)}:", *inner(counters, in_loop)]
                if self.random.random() < 0.3:
                    lines += [f"elif {self.test(counters)}:", *inner(counters, in_loop)]
                return lines + ["else:", *inner(counters, in_loop)] * self.random.randrange(2)
        self.loops += 1
        k = f"k{self.loops}"
        head = self.pick(
            [f"for {k} in range(n):"],
            [f"for {k} in range({self.pick('3', '12', '1, n, 2', 'n, 0, -1', 'count % 4')}):"],
            [f"{k} = 0", f"while {k} < n and {self.test(counters)}:", f"    {k} += 1"],
            [f"{k} = 0", "while True:", f"    {k} += 1", f"    if {k} > n:", "        break"],
        )
        lines = [*head, *inner([*counters, k], True)]
        return lines + ["else:", *inner(counters, in_loop)] * (self.random.random() < 0.3)


def generate(seed):
    """A function ``program(x, n, *, xp)`` of five whole numbers and a count, and its source."""
    body = [*Writer(seed).block(0, [], False), "return y, total, count, weight, last"]
    source = _HEAD + "".join(f"    {line}\n" for line in body)
    return in_notebook(source, f"program {seed}")["program"], source


def in_notebook(source, name):
    """The globals after a cell has run. As in IPython, only `linecache` has its source."""
    filename, scope = f"<{name}>", {"__name__": "__main__"}
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    exec(compile(source, filename, "exec"), scope)
    return scope

"""Reads the Python that Inductor writes around its kernels, and rewrites it for the launcher."""

import ast
import functools
import re
from collections.abc import Container, Iterable, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from xpcompile._core.ir.expressions import Scope
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.compat import ALLOCATE, KERNEL_PREFIX, REINTERPRET

#: A graph keeps its temporaries between calls only if they take no more bytes than this.
MAX_SCRATCH = 256 * 1024
#: How many views of each kept buffer are cached.
_REMEMBERED = 1024


class NotStraight(Exception):
    """Raised for a wrapper that has control flow of its own, and so cannot be rewritten."""


def names_in(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def callee_of(node: ast.AST) -> str:
    """Return the name that a call is made through: ``"."`` if it is dotted, ``""`` for no call."""
    return getattr(node.func, "id", ".") if isinstance(node, ast.Call) else ""


def find_call(source: str) -> ast.FunctionDef:
    """Return the ``call`` function in the source of a module that Inductor has generated."""
    functions = (x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.FunctionDef))
    (call,) = (function for function in functions if function.name == compat.ENTRY)
    for node in ast.walk(call):  # This check is written in Inductor's own Python.
        if isinstance(node, ast.Call) and ast.unparse(node.func) == compat.CHECK_METADATA:
            node.func, node.args = ast.Name(compat.CHECK_LAYOUT, ast.Load()), node.args[:3]
    return call


class Lines(NamedTuple):
    """A rewritten wrapper: the lines that run once, those for each call, and the results."""

    setup: list[str]
    body: list[str]
    returned: list[str]
    #: The sizes that `setup` is for.
    sizes: Sequence[str]

    def lone_kernel(self) -> tuple[str, str] | None:
        """Return a kernel's name and operands, if it does all the work and sets the flag."""
        work = [line for line in self.body if not line.startswith("del ")]
        if len(work) != 1 or self.returned[0] != "flag[0]":
            return None
        call = re.fullmatch(rf"({KERNEL_PREFIX}\w*)\(([\w, ]+)\)", work[0])
        return call and (call[1], call[2])


class Wrapper:
    """The ``call`` function of a module that Inductor has generated.

    `sizes` are the positions of the inputs that are integers. If the graph is `flagged`, its first
    result comes out as a Python bool.
    """

    def __init__(self, source: str, scope: dict[str, Any], sizes: Sequence[int], flagged: bool):
        call = find_call(source)
        statements: list[Any] = call.body
        *body, last = statements
        if not all(isinstance(x, (ast.Assign, ast.Expr, ast.Delete)) for x in body):
            raise NotStraight
        self._texts = {x: ast.unparse(x) for x in body}
        has_inputs = body and self._texts[body[0]].endswith(" = args")
        self.params = [name.id for name in body.pop(0).targets[0].elts] if has_inputs else []
        self.body = [statement for statement in body if not self._is_about_inputs(statement)]
        self.results: list[ast.expr] = last.value.elts
        self.sizes, self.flagged, self.scope = list(sizes), flagged, scope
        self.allocate: Function = scope[ALLOCATE]
        #: What the wrapper calls ``torch``. On NumPy's arrays, that is a substitute.
        self.torch = scope["torch"]
        assigned = (names_in(x.targets[0]) for x in body if isinstance(x, ast.Assign))
        self.locals = {*self.params}.union(*assigned)

    def _is_about_inputs(self, node: ast.stmt) -> bool:
        """Return whether a statement only checks an input's layout, or clears ``args``."""
        checked = re.match(rf"{compat.CHECK_LAYOUT}\w*\((\w+),", self._texts[node])
        return checked[1] in self.params if checked else self._texts[node] == "args.clear()"

    def behind(self, results: Iterable[ast.expr]) -> set[str]:
        """Return the variables that these results may be views of."""
        found: set[str] = set().union(*map(names_in, results))
        for node in reversed(self.body):
            if isinstance(node, ast.Assign) and names_in(node.targets[0]) & found:
                found |= names_in(node.value)
        return found

    def _address_only(self) -> set[str]:
        """Return the buffers and views of which only the address is used, as by a kernel."""
        seen: set[str] = set().union(*map(names_in, self.results))
        for node in reversed(self.body):
            value: Any = getattr(node, "value", node)
            if callee_of(value).startswith(KERNEL_PREFIX):
                seen.update(*(names_in(x) for x in value.args if not isinstance(x, ast.Name)))
            elif isinstance(node, ast.Assign) and isinstance(value, ast.Name):
                seen |= names_in(value) if names_in(node.targets[0]) & seen else set()
            elif not isinstance(node, ast.Delete) and callee_of(value) != REINTERPRET:
                seen |= names_in(value)
        return self._made_by(ALLOCATE, REINTERPRET) - seen

    def _made_by(self, *callees: str) -> set[str]:
        made = (x for x in self.body if isinstance(x, ast.Assign))
        return {ast.unparse(x.targets[0]) for x in made if callee_of(x.value) in callees}

    def lines(
        self,
        *,
        keep_temporaries: bool,
        keep_results: bool = False,
        sizes: Sequence[str] = (),
    ) -> Lines:
        """Split the statements into those that run once for `sizes`, and those for each call.

        The buffers of temporaries, and of results, can be kept between calls.
        """
        fresh = set() if keep_results else self.behind(self.results[self.flagged :])
        fixed = set(sizes) if keep_temporaries else set()
        setup, body, rooms = [], [], set[str]()
        address_only, kept = set[str](), set[str]()
        if keep_temporaries and not sizes:
            address_only = self._address_only()
            kept = (address_only | self._made_by(ALLOCATE)) - fresh
        for node in self.body:
            if isinstance(node, ast.Delete):
                body += [f"del {name}" for name in names_in(node) - fixed]
            elif keep_temporaries and self._is_fixed(node, fixed, fresh):
                setup.append(self._texts[node])
                fixed |= names_in(node)
            elif isinstance(node, ast.Assign) and (name := ast.unparse(node.targets[0])) in kept:
                if callee_of(node.value) == REINTERPRET:
                    once, each = _without_viewing(name, node.value, rooms)
                else:
                    dtype = eval(ast.unparse(node.value.args[2]), self.scope)  # type: ignore[attr-defined]
                    count = MAX_SCRATCH // (2 * len(kept) * dtype.itemsize)
                    once, each = _in_kept_buffer(name, node.value, count, name in address_only)
                    rooms.add(name)
                setup += once
                body.append(each)
            else:
                body.append(self._texts[node])
        returned = [ast.unparse(result) for result in self.results]
        if self.flagged and names_in(self.results[0]) & self.locals <= fixed:
            setup.append(f"flag = memoryview(asarray({returned[0]}).reshape(1))")
            returned[0] = "flag[0]"
        elif self.flagged:
            returned[0] += ".item()"
        return Lines(setup, body, returned, sizes)

    def factory(self, lines: Lines, given_away: Set[str] = frozenset()) -> Function:
        """Return ``factory(allocate, *lines.sizes)``, which runs the setup for those sizes.

        The factory returns a function of the inputs. That function's ``renew()`` replaces the
        buffers that are `given_away` to the caller, and the views of them.
        """
        setup, body, returned, sizes = lines
        renewed = _depending_on(given_away, setup)
        source = [
            f"def factory(allocate, {', '.join(sizes)}):",
            *(f"    {line.replace(ALLOCATE, 'allocate')}" for line in setup),
            f"    def launch({', '.join(self.params)}):",
            *(f"        {line}" for line in body),
            f"        return ({''.join(result + ', ' for result in returned)})",
            "    def renew():",
            *(f"        nonlocal {name}; {line}" for name, line in renewed.items()),
            "        return",
            "    launch.renew = renew",
            "    return launch",
        ]
        helpers = {"remembering": _remembering, "asarray": np.asarray}
        return Scope({**self.scope, **helpers}).define(source)

    def _is_fixed(self, node: ast.stmt, fixed: set[str], fresh: set[str]) -> bool:
        """Return whether a statement can run once for all the calls with the same sizes."""
        if not isinstance(node, ast.Assign) or not names_in(node.value) & self.locals <= fixed:
            return False
        if callee_of(node.value) == ALLOCATE:
            return not names_in(node.targets[0]) & fresh
        return callee_of(node.value) in ("", REINTERPRET)


def _depending_on(names: Set[str], assignments: Sequence[str]) -> dict[str, str]:
    """Return the lines that allocate the buffers `names`, or depend on those, by their targets."""
    found: dict[str, str] = {}
    for line in assignments:
        target, *used = re.findall(r"\w+", line)
        if (target in names and ALLOCATE in used) or not found.keys().isdisjoint(used):
            found[target] = line
    return found


def _without_viewing(name: str, call: Any, kept: Container[str]) -> tuple[list[str], str]:
    """Return the setup and the line for each call, for a view of which only the address is used."""
    base, offset = ast.unparse(call.args[0]), ast.unparse(call.args[3])
    if base.isidentifier() and offset == "0":
        return [], f"{name} = {base}"
    if base not in kept:
        return [], f"{name} = {ast.unparse(call)}"
    once = f"at_{name} = remembering({REINTERPRET}, kept_{base}, (1,), (1,))"
    return [once], f"{name} = at_{name}({offset}) if {base} is kept_{base} else {ast.unparse(call)}"


def _remembering(view: Function, *given: object) -> Function:
    """Return a cached ``partial(view, *given)``. A lookup is much quicker than a new view."""
    return functools.lru_cache(_REMEMBERED)(functools.partial(view, *given))


def _in_kept_buffer(
    name: str, call: Any, count: int, is_address_only: bool
) -> tuple[list[str], str]:
    """Place a temporary whose size varies in a kept buffer of `count` elements, whenever it fits.

    Returns the setup lines, and the line for each call. If it `is_address_only`, nothing looks at
    its shape, so it needs no view.
    """
    shape, strides = (map(ast.unparse, x.elts) for x in call.args[:2])
    steps = [f"({n} - 1) * ({x})" for n, x in zip(shape, strides, strict=True) if n != "1"]
    dtype = ast.unparse(call.args[2])
    fits = f"{' + '.join(steps) or 0} < {count}"
    once, small = [f"kept_{name} = {ALLOCATE}(({count},), (1,), {dtype})"], f"kept_{name}"
    if not is_address_only:
        once.append(f"view_{name} = remembering({REINTERPRET}, kept_{name})")
        small = f"view_{name}({', '.join(map(ast.unparse, call.args[:2]))}, 0)"
    return once, f"{name} = {small} if {fits} else {ast.unparse(call)}"

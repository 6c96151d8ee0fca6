"""Cuts a function into a tree of `nodes`, and the code of its snippets.

The snippets keep their file and lines, and the function's variables become their shared cells::

    def halve(x):                    def halve(x):
        while x > 1:                     def snippet_0(): return x > 1
            x = x / 2                    def snippet_1(): nonlocal x; x = x / 2
        return x                         def snippet_2(): return x
                                         return __flow__.run(lambda: (x,), (snippet_0, ...))
"""

import ast
import copy
import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import CodeType, FunctionType
from typing import Any

from xpcompile._core.util import advice, interrupts
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure, summary
from xpcompile._core.util.origin import Location
from xpcompile._core.util.ownership import REWRITTEN, with_nested
from xpcompile._ext.loops import nodes, source, syntax
from xpcompile._ext.loops.expressions import FLOW, Expressions, fill
from xpcompile._ext.loops.nodes import Junction, Names, Snippet, Suite

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
#: These would see the variables of a snippet, and not those of the function.
_REFLECTING = ("dir", "eval", "exec", "locals", "vars")
_PARAMETER = "__argument__"


@dataclass(frozen=True)
class Translated:
    """A rewritten function: the code that defines its snippets, and the tree that runs them."""

    code: CodeType
    body: Suite
    #: Each ``return`` whose value is computed after the body, with the jump to it.
    returns: Sequence[tuple[nodes.Jump, nodes.Return]]
    #: The tests inside expressions.
    junctions: Sequence[Junction]
    #: The variables that inner functions and ``try`` statements read, at any time.
    always_live: Names


_PROGRAMS: dict[tuple[str, CodeType], Translated | Failure] = {}
_REMEMBERED = 512


def program_of(fn: FunctionType) -> Translated:
    """Return the translation of `fn`, which is cached, or raise a `Failure`."""
    key = fn.__code__.co_filename, fn.__code__
    if len(_PROGRAMS) >= _REMEMBERED and key not in _PROGRAMS:
        _PROGRAMS.clear()
    program = _PROGRAMS.get(key) or _PROGRAMS.setdefault(key, _translated(fn))
    if isinstance(program, Failure):
        raise program.copy()
    return program


def _translated(fn: FunctionType) -> Translated | Failure:
    code = fn.__code__
    try:
        if code.co_flags & _SUSPENDS:
            why = "is a generator"
        elif (definition := source.definition_of(fn)) is None:
            why = "has no source to read, or not the one that it was loaded from"
        else:
            return _Translator(code, definition).program()
    except Failure as failure:
        return failure.copy()
    except Exception as error:  # Syntax that is newer than this module, say.
        interrupts.reraise(error)
        why = f"cannot be rewritten ({summary(error)})"
    place = Location(code.co_filename, code.co_firstlineno)
    return Failure(f"{code.co_name} {why}", advice.WHILE, [place])


class _Translator:
    """Translates one function."""

    def __init__(self, code: CodeType, definition: source.Definition) -> None:
        self._code, self._definition = code, copy.deepcopy(definition)
        body = self._definition.body
        self._body = body if isinstance(body, list) else [fill("return _0", body, body)]
        own = dict.fromkeys((*code.co_varnames, *code.co_cellvars))
        self._locals = [name for name in own if name.isidentifier()]
        self._variables = frozenset([*self._locals, *code.co_freevars])
        declared = (x for x in syntax.walk(self._body) if isinstance(x, ast.Global))
        self._globals = sorted({name for x in declared for name in x.names})
        self._functions: list[ast.stmt] = []
        first = code.co_varnames[0] if code.co_argcount else None
        self._expressions = Expressions(first, self._hoist)
        #: The loops around the current statement, and whether it is in a compound one.
        self._loops: list[nodes.Loop] = []
        self._in_compound = False
        self._returns: list[tuple[nodes.Jump, nodes.Return]] = []

    def program(self) -> Translated:
        everything = list(syntax.walk(self._body))
        self._require_understood(everything)
        late = (*syntax.SCOPES, ast.GeneratorExp, ast.Try, ast.TryStar)
        always_live = syntax.read(*(x for x in everything if isinstance(x, late)))
        end = fill("return None", self._body[-1])
        body = self._block([*self._body, end])
        nodes.analyse(body, nodes.NOTHING)
        live = always_live & self._variables | set(self._code.co_freevars)
        return Translated(self._compiled(), body, self._returns, self._expressions.junctions, live)

    def _require_understood(self, everything: list[ast.AST]) -> None:
        calls = {x.func: x for x in everything if isinstance(x, ast.Call)}
        for node in everything:
            is_chain = isinstance(node, ast.Compare) and len(node.ops) > 1
            has_scope = is_chain or isinstance(node, syntax.COMPREHENSIONS)
            for inner in ast.walk(node) if has_scope else ():
                if isinstance(inner, ast.NamedExpr):
                    place = Location(self._code.co_filename, inner.lineno)
                    raise Failure("it has := in a comprehension or a chain", "", [place])
            if isinstance(node, ast.Name) and node.id not in self._variables:
                is_reflecting = node.id in _REFLECTING and node in calls
                if is_reflecting or (node.id == "type" and node not in calls):
                    place = Location(self._code.co_filename, node.lineno)
                    raise Failure(f"it uses {node.id}", "", [place])

    # Statements

    def _block(self, statements: Sequence[ast.stmt]) -> list[nodes.Statement]:
        block: list[nodes.Statement] = []
        for i, statement in enumerate(statements):
            for node in self._statement(statement):
                node.is_doomed = syntax.is_doomed(statements[i:])
                block.append(node)
        return block

    def _statement(self, statement: ast.stmt) -> list[nodes.Statement]:
        line = statement.lineno
        match statement:
            case ast.Global() | ast.Nonlocal() | ast.Pass() | ast.Expr(ast.Constant()):
                return []
            case ast.AnnAssign(target, _, value):
                plain = value and ast.copy_location(ast.Assign([target], value), statement)
                return self._statement(plain) if plain else []
            case ast.If():
                return [self._if(statement)]
            case ast.Assert(test):
                snippet, failure = (
                    self._snippet(test, self._expressions.truth),
                    nodes.Raise(line, None),
                )
                return [nodes.If(line, snippet, [], [failure], None)] if __debug__ else []
            case ast.Raise():
                return [nodes.Raise(line, self._snippet(statement))]
            case ast.Break():
                return [nodes.Goto(line, self._loops[-1].broken)]
            case ast.Continue():
                return [nodes.Goto(line, self._loops[-1].continued)]
            case ast.Return(value):
                return [self._return(line, value or fill("None", statement).value)]
            case ast.While() | ast.For():
                return [self._loop(statement)]
            case ast.With() | ast.Try() | ast.TryStar() | ast.Match():
                return [self._compound(statement)]
        return [nodes.Simple(line, self._snippet(statement))]

    def _if(self, statement: ast.If) -> nodes.If:
        test, body, orelse = statement.test, statement.body, statement.orelse
        junction, visit = syntax.junction(test, body, orelse), self._expressions
        is_exit = self._loops and syntax.has_jump([statement], ast.Break, ast.Return)
        # In a first iteration, a test of a counter would add a guard that no later one needs.
        may_count = self._loops and syntax.read(test) & self._loops[-1].assigns
        snippet = self._snippet(test, visit.loop_test if is_exit or may_count else visit.truth)
        return nodes.If(statement.lineno, snippet, self._block(body), self._block(orelse), junction)

    def _return(self, line: int, value: ast.expr) -> nodes.Statement:
        """Translate a ``return``, if possible as a jump to the end of the function.

        A result that is computed there need not be carried beside the variables that are in it.
        """
        is_put_off = not self._in_compound and (self._loops or not syntax.weight([value]))
        node = nodes.Return(line, self._snippet(value))
        if not is_put_off:
            return node
        self._returns.append((nodes.Jump(nodes.analyse([node], nodes.NOTHING)), node))
        return nodes.Goto(line, self._returns[-1][0])

    def _loop(self, statement: ast.While | ast.For) -> nodes.Loop:
        line, body = statement.lineno, statement.body
        if isinstance(statement, ast.While):
            assigns = syntax.assigned([statement.test, *body])
            header = self._snippet(statement.test, self._expressions.loop_test)
            loop = nodes.Loop(line, replace(header, is_while_test=True), None, assigns=assigns)
        else:
            item = f"the counter of the loop on line {line}"
            loop = nodes.Loop(line, self._snippet(statement.iter, self._expressions.iterable), item)
            loop.assigns = syntax.assigned([statement.target, *body]) | {item}
        loop.updates = syntax.only_updated([statement])
        has_two_tests = isinstance(getattr(statement, "test", None), ast.BoolOp)
        loop.has_exit = has_two_tests or syntax.has_jump(body, ast.Break, ast.Return)
        loop.exhausted = loop.exhausted if statement.orelse else loop.broken
        cut = _where_to_cut(statement)
        self._loops.append(loop)
        head, tail = self._block(body[:cut]), self._block(body[cut:])
        self._loops.pop()
        if isinstance(statement, ast.For):
            binding = self._snippet(fill(f"_0 = {_PARAMETER}", statement.target, statement.target))
            # Assigning the target again in the tail saves carrying it.
            head, tail = (x and [nodes.Simple(line, binding, loop.item), *x] for x in (head, tail))
            tail = tail or [nodes.Simple(line, binding, loop.item)]
        loop.head, loop.tail = head, tail or [nodes.Goto(line, loop.continued)]
        loop.orelse = self._block(statement.orelse)
        return loop

    def _compound(self, statement: ast.With | ast.Try | ast.TryStar | ast.Match) -> nodes.Compound:
        holders: list[tuple[Any, str]]
        if isinstance(statement, ast.With):
            holders = [(statement, "body")]
        elif isinstance(statement, ast.Match):
            holders = [(case, "body") for case in statement.cases]
        else:
            if syntax.has_jump(statement.finalbody, ast.Break, ast.Continue, ast.Return):
                place = Location(self._code.co_filename, statement.lineno)
                raise Failure("it jumps out of a finally clause", "", [place])
            holders = [(x, "body") for x in (statement, *statement.handlers)]
            holders += [(statement, "orelse")] if statement.orelse else []
        before, self._in_compound = self._in_compound, True
        blocks: list[Suite] = [self._block(getattr(*holder)) for holder in holders]
        self._in_compound = before
        for holder, name in holders:
            setattr(holder, name, [])
        reads = self._known(statement)
        self._expressions.visit(statement)
        for i, (holder, name) in enumerate(holders):
            setattr(holder, name, [fill(f"{_PARAMETER}({i})", statement)])
        snippet = Snippet(self._function(statement), statement.lineno, reads)
        return nodes.Compound(snippet.line, snippet, blocks, isinstance(statement, ast.With))

    # Snippets

    def _known(self, root: ast.AST) -> Names:
        return syntax.read(root) & self._variables

    def _snippet(self, root: ast.stmt | ast.expr, rewrite: Function | None = None) -> Snippet:
        needs = syntax.surely_read(root) & self._variables
        uses = needs if rewrite else needs - syntax.moved(root)
        assigns = syntax.surely_assigned(root)
        reads, operands = self._known(root), syntax.only_operands(root)
        rewritten = (rewrite or self._expressions.visit)(root)
        return Snippet(
            self._function(rewritten), root.lineno, reads, needs, uses, operands, assigns
        )

    def _function(self, root: ast.stmt | ast.expr) -> int:
        """Define the function for a snippet, and return its index."""
        shared = ", ".join(sorted(self._variables - {"__class__"}))
        lines = [f"def __snippet_{len(self._functions)}__({_PARAMETER}=None):", "pass"]
        lines += [f"nonlocal {shared}"] if shared else []
        lines += [f"global {', '.join(self._globals)}"] if self._globals else []
        function = fill("\n ".join(lines), root)
        function.body.append(fill("return _0", root, root) if isinstance(root, ast.expr) else root)
        self._functions.append(function)
        return len(self._functions) - 1

    def _hoist(self, value: ast.expr) -> ast.expr:
        name: ast.expr = fill(f"__snippet_{self._function(value)}__", value).value
        return name

    # The code

    def _compiled(self) -> CodeType:
        code, definition, arguments = self._code, self._definition, self._definition.args
        arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
        parameters = {x.arg for x in syntax.walk([arguments]) if isinstance(x, ast.arg)}
        others = [name for name in self._locals if name not in parameters]
        variables = "".join(f"{name}, " for name in sorted(self._variables))
        snippets = "".join(f"__snippet_{i}__, " for i in range(len(self._functions)))
        function = fill("def __rewritten__(): pass", definition)
        function.args = arguments
        function.body = [
            *(fill(f"del {name}", definition) for name in others),  # Only to make them local.
            *self._functions,
            fill(f"return {FLOW}.run(lambda: ({variables}), ({snippets}))", definition),
        ]
        if others:
            function.body[:0] = [fill(f"{' = '.join(others)} = None", definition)]
        outer = fill(f"def __outer__({', '.join([*code.co_freevars, FLOW])}): pass", definition)
        outer.body = [function]
        if (owner := _class_of(code)) is not None:  # Python mangles private names with that.
            outer, inner = fill(f"class {owner}: pass", definition), outer
            outer.body = [inner]
        module = source.compile_quietly(ast.Module([outer], []), code.co_filename)
        return self._named(next(x for x in with_nested(module) if x.co_name == function.name))

    def _named(self, code: CodeType) -> CodeType:
        """Mark the new code as rewritten, and put the original of each inner function back."""
        originals = list(source.namesakes(code, self._code))
        if len(originals) > 1 or code.co_name == "<lambda>":
            marks = functools.partial(source.fingerprint, skipped=set())
            originals = [x for x in originals if marks(x) == marks(code)]
        is_comprehension = code.co_name.endswith(("comp>", "expr>"))
        if originals and not is_comprehension and originals[0].co_freevars == code.co_freevars:
            return originals[0]
        constants = (self._named(x) if isinstance(x, CodeType) else x for x in code.co_consts)
        name = code.co_name if is_comprehension else self._code.co_name
        return code.replace(co_name=name, co_qualname=REWRITTEN, co_consts=tuple(constants))


def _where_to_cut(loop: ast.While | ast.For) -> int:
    """Return how many statements of the body are its head: those up to an exit that comes early."""
    body = loop.body
    exits = [i + 1 for i, x in enumerate(body) if syntax.has_jump([x], ast.Break, ast.Return)]
    cut = exits[0] if exits else 0
    is_early = syntax.weight(body[:cut]) < syntax.weight(body[cut:])
    if isinstance(loop, ast.For):
        is_kept = syntax.assigned([loop.target]).isdisjoint(syntax.assigned(body))
        is_early = is_early and is_kept and isinstance(loop.target, ast.Name)
    return cut if is_early and not syntax.has_jump(body[:cut], ast.Continue) else 0


def _class_of(code: CodeType) -> str | None:
    parts = code.co_qualname.split(".")
    owners = (a for a, b in zip(parts[-2::-1], parts[:0:-1], strict=True) if b != "<locals>")
    return next((name for name in owners if name.isidentifier()), None)

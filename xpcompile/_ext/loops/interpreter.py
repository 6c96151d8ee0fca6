"""Runs the statements of a rewritten function."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from xpcompile._core.function.numbers import is_number
from xpcompile._ext.loops import branches, nodes
from xpcompile._ext.loops.branches import fork, on_jump
from xpcompile._ext.loops.either import UNSET, Either, narrowed, options_of
from xpcompile._ext.loops.frames import LoopTracer
from xpcompile._ext.loops.loops import Looping
from xpcompile._ext.loops.nodes import JUMP, RESULT, RETURNED, Names, Snippet, Statement, Suite
from xpcompile._ext.loops.stage import Bail


class Interpreter:
    """Runs the innermost call of a trace, by walking the tree of its statements."""

    def __init__(self, tracing: LoopTracer) -> None:
        self._tracing, self._frame = tracing, tracing.frame

    def call(self) -> object:
        self._block(self._frame.program.body)
        self._return()
        return self._frame[RESULT]

    def _return(self) -> None:
        """Evaluate the ``return`` that has been jumped to, or each that the data may lead to."""
        tracing, frame = self._tracing, self._frame
        current = frame[JUMP]
        for jump, node in frame.program.returns:
            if jump is current:
                return self._statement(node)
            if any(x is jump for x in options_of(current)):
                break
        else:
            return

        def others() -> None:
            frame[JUMP] = narrowed(current, lambda x: x is not jump)
            self._return()

        this = functools.partial(self._statement, node)
        fork(tracing, branches.is_option(current, jump), this, others, nodes.NOTHING, is_users=True)

    def _block(self, block: Suite) -> None:
        for i, node in enumerate(block):
            if self._frame[JUMP] is not None:
                rest = functools.partial(self._block, block[i:])
                return on_jump(self._tracing, None, rest, block[-1].after)
            if node.is_doomed and self._tracing.is_speculative:
                raise Bail  # Before it formats its message, from values that are not known.
            if isinstance(node, nodes.If):
                if self._if(node, block[i + 1 :]):
                    return
            else:
                self._statement(node)

    def _statement(self, node: Statement) -> None:
        frame = self._frame
        match node:
            case nodes.Simple(snippet=snippet, item=item):
                self._evaluate(snippet, node.after, item and frame[item])
            case nodes.Goto():
                frame[JUMP] = node.jump
            case nodes.Return():
                frame[RESULT] = self._evaluate(node.value, nodes.NOTHING)
                frame[JUMP], frame.assigned_on[RESULT] = RETURNED, node.line
            case nodes.Raise(statement=statement):
                # Only an exception that the data has no say in may be caught.
                if statement is None or self._tracing.is_speculative:
                    raise Bail
                if any(frame[name] is UNSET for name in statement.needs):
                    raise Bail
                self._evaluate(statement, None)
            case nodes.Loop():
                self._loop(node)
            case nodes.Compound():
                self._evaluate(node.statement, None, functools.partial(self._inner, node))

    def _if(self, node: nodes.If, following: Suite) -> bool:
        """Run an ``if``. Return whether it has run `following` too, as part of one of its sides."""
        test, sides = self._evaluate(node.test, None), [node.body, node.orelse]
        self._tracing.note_outcome(node.junction, test)
        jumps = list(map(nodes.always_jumps, sides))
        takes_rest = bool(following) and any(jumps) and not self._tracing.knows(test)
        if takes_rest:
            sides = [x if ends else [*x, *following] for x, ends in zip(sides, jumps, strict=True)]
        if_true, if_false = (functools.partial(self._block, side) for side in sides)
        live = following[-1].after if takes_rest else node.after
        fork(self._tracing, test, if_true, if_false, live, is_users=True)
        return takes_rest

    def _loop(self, loop: nodes.Loop) -> None:
        tracing = self._tracing
        header = functools.partial(self._evaluate, loop.header, None)
        self._frame.open_loops += 1
        try:
            Looping(tracing, loop, header, self._block).execute()
        finally:
            self._frame.open_loops -= 1
        if loop.orelse:
            on_jump(tracing, loop.exhausted, lambda: self._block(loop.orelse), loop.after)
        on_jump(tracing, loop.broken, lambda: None, loop.after)

    def _inner(self, node: nodes.Compound, index: int) -> None:
        """Run a block of a compound statement. No bare ``except`` may catch what ends a trace."""
        error = sys.exception()
        is_own = type(error).__module__.startswith("xpcompile.")
        if error is not None and is_own and not isinstance(error, Exception):
            raise error
        self._block(node.blocks[index])

    # Snippets

    def _evaluate(self, snippet: Snippet, live: Names | None, argument: object = None) -> Any:
        """Run a snippet, once for each kind of value that its variables may have."""
        tracing, frame = self._tracing, self._frame
        frame.snippet = snippet
        tracing.stage.note_statement()
        for name in sorted(snippet.needs) if tracing.has_merged else ():
            if type(frame[name]) is Either:
                self._require_value(name)
            if (
                type(frame[name]) is Either
                and name in snippet.uses
                and not self._is_operand(name, snippet)
            ):
                again = functools.partial(self._evaluate, snippet, live, argument)
                return self._for_each_option(name, again, live)
        if tracing.stage.is_plain:
            return frame.snippets[snippet.index](argument)
        for name in snippet.reads if tracing.is_speculative else ():
            if (
                isinstance(frame[name], Iterator)
                and id(frame[name]) in tracing.snapshots[-1].reached
            ):
                tracing.refuse(f"the data decides how far the iterator {name} is advanced")
        value = frame.snippets[snippet.index](argument)
        frame.snippet = snippet
        frame.assigned_on |= dict.fromkeys(snippet.assigns, snippet.line)
        tracing.require_no_effect(is_quick=True)  # Here the line is known.
        return value

    def _is_operand(self, name: str, snippet: Snippet) -> bool:
        """Return whether it is enough that the operators of an `Either` run for each option."""
        stage, options = self._tracing.stage, options_of(self._frame[name])
        return name in snippet.operands and all(is_number(x) or stage.type_of(x) for x in options)

    def _require_value(self, name: str) -> None:
        """Have the graph expect that a variable is set, since Python would raise otherwise."""
        either = self._frame[name]
        if any(x is UNSET for x in options_of(either)):
            is_set = branches.negate(branches.is_option(either, UNSET))
            if not self._tracing.knows(is_set):
                self._tracing.stage.expect(is_set)
            elif not is_set:
                raise Bail
            self._frame[name] = narrowed(either, lambda x: x is not UNSET)

    def _for_each_option(self, name: str, action: Callable[[], object], live: Names | None) -> Any:
        def narrowing(option: object) -> object:
            self._frame[name] = option
            return action()

        return branches.split(self._tracing, self._frame[name], narrowing, live)

"""Analyses of syntax trees: the names that they read, assign and change, and their jumps."""

import ast
from collections.abc import Iterable, Iterator, Sequence

from xpcompile._ext.loops.nodes import Junction, Names, Span

#: These run later, or in a way that is not traced, so they are left as they are.
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOPS = (ast.For, ast.While)


def walk(roots: Sequence[ast.AST], stop: tuple[type, ...] = SCOPES) -> Iterator[ast.AST]:
    """Yield nodes as `ast.walk` does, without going into the kinds of node in `stop`."""
    for node in roots:
        yield node
        if not isinstance(node, stop):
            yield from walk(list(ast.iter_child_nodes(node)), stop)


def read(*roots: ast.AST) -> Names:
    """Return the names that may be read, in inner functions too."""
    nodes = list(walk(roots, ()))
    updated = [x.target for x in nodes if isinstance(x, ast.AugAssign)]
    names = [x for x in nodes if isinstance(x, ast.Name)]
    found = {x.id for x in names if not isinstance(x.ctx, ast.Store) or x in updated}
    return frozenset(found.union(*(x.names for x in nodes if isinstance(x, ast.Nonlocal))))


def _surely_run(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    children: list[ast.AST]
    if isinstance(node, ast.IfExp):
        children = [node.test]
    elif isinstance(node, ast.BoolOp):
        children = [node.values[0]]
    elif isinstance(node, ast.Compare):
        children = [node.left, node.comparators[0]]
    else:
        is_scope = isinstance(node, (*SCOPES, *COMPREHENSIONS))
        children = [] if is_scope else list(ast.iter_child_nodes(node))
    for child in children:
        yield from _surely_run(child)


def surely_read(root: ast.AST) -> Names:
    return frozenset(x.id for x in _surely_run(root) if isinstance(x, ast.Name)) & read(root)


def moved(root: ast.AST) -> Names:
    """Return the names whose values are only passed on, as in ``a, b = b, a``."""
    if isinstance(root, ast.Assign):
        is_unpacked = not isinstance(root.targets[0], ast.Name) and isinstance(root.value, ast.Name)
        return frozenset() if is_unpacked else moved(root.value)
    if isinstance(root, (ast.Tuple, ast.List)):
        return frozenset().union(*map(moved, root.elts))
    return frozenset([root.id] if isinstance(root, ast.Name) else ())


def only_operands(root: ast.AST) -> Names:
    """Return the names that appear only as operands of binary operators and comparisons."""
    nodes = list(walk([root], ()))
    operators = (x for x in nodes if isinstance(x, (ast.BinOp, ast.Compare)))
    operands = {child for x in operators for child in ast.iter_child_nodes(x)}
    names = [x for x in nodes if isinstance(x, ast.Name)]
    return read(root) - {x.id for x in names if x not in operands}


def _bound_by(nodes: Iterable[ast.AST]) -> Names:
    found = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            found.add(node.name)
    return frozenset(found)


def surely_assigned(root: ast.AST) -> Names:
    return _bound_by(_surely_run(root))


def assigned(roots: Sequence[ast.AST]) -> Names:
    return _bound_by(walk(roots, (*SCOPES, *COMPREHENSIONS)))


def only_updated(roots: Sequence[ast.AST]) -> Names:
    """Return the names that are assigned only by an operator such as ``+=``."""
    found = list(walk(roots, (*SCOPES, *COMPREHENSIONS)))
    targets = {node.target for node in found if isinstance(node, ast.AugAssign)}
    return _bound_by(targets) - _bound_by(node for node in found if node not in targets)


def has_jump(roots: Sequence[ast.AST], *kinds: type) -> bool:
    """Return whether a statement of one of these `kinds` jumps out of `roots`."""
    for node in walk(roots, (*SCOPES, *_LOOPS)):
        if isinstance(node, kinds):
            return True
        if isinstance(node, _LOOPS):
            returns = ast.Return in kinds and has_jump(node.body, ast.Return)
            if returns or has_jump(node.orelse, *kinds):
                return True
    return False


def is_doomed(statements: Sequence[ast.stmt]) -> bool:
    """Return whether some statements raise or warn before they can jump anywhere else."""
    for statement in statements:
        match statement:
            case ast.Raise() | ast.Expr(ast.Call(ast.Attribute(ast.Name("warnings"), "warn"))):
                return True
        if has_jump([statement], ast.Break, ast.Continue, ast.Return):
            return False
    return False


def weight(roots: Sequence[ast.AST]) -> int:
    """Estimate how much some statements compute, going by their text."""
    return sum(isinstance(x, (ast.Call, ast.BinOp, ast.AugAssign)) for x in walk(roots))


def span(first: ast.stmt | ast.expr, last: ast.stmt | ast.expr) -> Span:
    return (first.lineno, first.col_offset), (last.end_lineno or 0, last.end_col_offset or 0)


def junction(test: ast.expr, *sides: Sequence[ast.stmt | ast.expr]) -> Junction:
    return Junction(
        span(test, test), *(span(side[0], side[-1]) if side else None for side in sides)
    )

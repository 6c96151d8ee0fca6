"""The private names of torch stay few, and in one module.

Source code does not say whose attribute something is. So a private attribute counts as torch's
unless xpcompile defines it, or it is listed here as another library's.
"""

import ast
import pkgutil
import re

import pytest
from support import COMPAT, ROOT

LIMIT = 40
#: Of `sys`, of `os.environ` and of named tuples.
PYTHONS = {"_getframe", "_current_frames", "_data"}
PYTHONS |= {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
LOOKUPS = {"getattr", "hasattr", "setattr", "delattr"}


def private(names):
    return {name for name in names if re.fullmatch(r"_+[^\W_]\w*", name) and name[-2:] != "__"}


def assigned_names(nodes):
    """What is defined in class bodies, and on ``self`` or ``cls``."""
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value) in ("self", "cls"):
                yield node.attr
        elif isinstance(node, ast.ClassDef):
            yield from members(node)


def members(cls):
    for node in cls.body:
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign):
            yield ast.unparse(node.target)
        elif isinstance(node, ast.Assign):
            yield from map(ast.unparse, node.targets)


def imports(node):
    """Each dotted name that a statement imports, by the name that it binds."""
    if isinstance(node, ast.Import):
        return [(x.asname or x.name.partition(".")[0], x.name) for x in node.names]
    if isinstance(node, ast.ImportFrom):
        return [(x.asname or x.name, f"{node.module}.{x.name}") for x in node.names]
    return []


def names_of_torch(tree, own):
    """The private names in a module. `own` are the attributes that xpcompile defines."""
    nodes = list(ast.walk(tree))
    from_torch = [x for node in nodes for x in imports(node) if x[1].split(".")[0] == "torch"]
    roots = {bound for bound, _ in from_torch} | {"aten", "compat"}
    found = {part for _, dotted in from_torch for part in dotted.split(".")}

    def is_torchs(node):
        return re.match(r"\w*", ast.unparse(node))[0] in roots

    def attribute(owner, name):
        return {name} if is_torchs(owner) else {name} - own - PYTHONS

    for node in nodes:
        match node:
            case ast.Attribute(owner, name):
                found |= attribute(owner, name)
            case ast.Call(ast.Name(fn), [owner, ast.Constant(str(name)), *_]) if fn in LOOKUPS:
                found |= attribute(owner, name)
            case ast.Constant(str(text)):
                for dotted in re.findall(r"\b(?:torch|aten)(?:[.:]+\w+)+", text):
                    found.update(re.split(r"[.:]+", dotted))
            case ast.ClassDef() if any(map(is_torchs, node.bases)):
                found |= set(members(node)) & inherited(node, from_torch)
    return private(found)


def inherited(cls, from_torch):
    """The attributes of those bases of a class that come from torch or from the one module."""
    paths, names = dict(from_torch) | {"compat": COMPAT, "torch": "torch"}, set()
    for base in cls.bases:
        root, dot, rest = ast.unparse(base).partition(".")
        if root in paths:
            names.update(dir(pkgutil.resolve_name(paths[root] + dot + rest)))
    return names


@pytest.fixture(scope="module")
def used():
    """The private names of torch, by module."""
    trees = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
        for path in (ROOT / "xpcompile").rglob("*.py")
    }
    own = {name for tree in trees.values() for name in assigned_names(ast.walk(tree))}
    return {module: names_of_torch(tree, own) for module, tree in trees.items()}


def test_all_are_in_one_module(used):
    assert {module: names for module, names in used.items() if names and module != COMPAT} == {}


def test_there_are_few(used):
    assert 0 < len(used[COMPAT]) <= LIMIT, sorted(used[COMPAT])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("tensor._version", "_version"),
        ("import torch; torch.nn._mine", "_mine"),
        ("import torch._dynamo.config", "_dynamo"),
        ("from torch._C import Graph", "_C"),
        ("from torch.overrides import _pop_mode as pop", "_pop_mode"),
        ("getattr(op, '_schema', None)", "_schema"),
        ("names = ['torch.utils._pytree:_leaves']", "_pytree _leaves"),
        ("from torch import nn\nclass A(nn.Module):\n def _apply(s): ...\n _mine = 1", "_apply"),
        ("x._mine, x.__dict__, x._replace(), 'xpcompile._torch._x'", ""),
    ],
)
def test_the_check_finds_each_spelling(source, expected):
    assert names_of_torch(ast.parse(source), {"_mine"}) == set(expected.split())

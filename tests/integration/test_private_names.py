"""Torch's internals stay in one module, and the manual says how many there are.

In that module everything counts that is not shown to be public or someone else's: each attribute,
and each word in a string. Any other module may have no private name, and none of those strings.
Source code does not say whose attribute something is, so there a private attribute counts as
torch's unless xpcompile defines it, or it is listed here as Python's.
"""

import ast
import pkgutil
import re

import pytest
import torch
from support import COMPAT, ROOT

#: Of `sys`, of `os.environ` and of named tuples.
PYTHONS = {"_getframe", "_current_frames", "_data"}
PYTHONS |= {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
#: The attributes of Python's own containers, modules, functions and errors in the one module.
OF_PYTHON = set(
    """abs add append cache_clear callback ceil co_freevars environ floor get get_referents
    import_module isdir join mod modules partial path pop pow reduce removeprefix resolve_name
    setdefault startswith endswith truediv trunc union values fromkeys FrameSummary""".split()
)
#: What torch documents, and the words in it that are xpcompile's own.
PUBLIC = {"call_function", "default", "force_eager", "is_inference", "meta", "size", "target"}
PUBLIC |= {"DynamoValue", "locks", "result", "sympy", "torch", "triton", "variable", "xpcompile"}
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
def used(trees):
    """The private names of torch, by module."""
    own = {name for tree in trees.values() for name in assigned_names(ast.walk(tree))}
    return {module: names_of_torch(tree, own) for module, tree in trees.items()}


def test_all_are_in_one_module(used):
    assert {module: names for module, names in used.items() if names and module != COMPAT} == {}


def strings_in(tree):
    """Those that are no docstrings, and no sentences for the user."""
    docs = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (x for x in ast.walk(tree) if isinstance(x, ast.Constant) and id(x) not in docs)
    return {x.value for x in constants if isinstance(x.value, str) and " " not in x.value}


def is_public(node):
    """Whether an attribute is named in full from one of torch's modules, with no private part."""
    parts = ast.unparse(node).split(".")
    return parts[0] in ("torch", "fx") and not private(parts)


def internals(tree):
    """Every name, attribute, setting and string of torch's in a module, with or without a ``_``."""
    nodes = list(ast.walk(tree))
    tables = [x.value for x in tree.body if ast.unparse(x).startswith("IMPORTS = ")]
    aliases = {key.value for table in tables for key in table.keys}
    found = {
        x.attr
        for x in nodes
        if isinstance(x, ast.Attribute) and not is_public(x)
        if ast.unparse(x.value) not in ("self", "_this")
    }
    for text in strings_in(tree) - aliases:
        # Of a dotted path, only the name at its end is used.
        found.update(re.findall(r"[A-Za-z_]\w*", text)[-1:])
    found |= {x.name for x in nodes if isinstance(x, ast.FunctionDef) and x.name[0] == "_"} & set(
        dir(torch.utils._python_dispatch.TorchDispatchMode)
    )
    found |= {
        path.rpartition(".")[2]
        for x in nodes
        for _, path in imports(x)
        if "torch." in path and "._" in path
    }
    return {name for name in found - OF_PYTHON - PUBLIC if name[-2:] != "__"}


@pytest.fixture(scope="module")
def trees():
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
        for path in (ROOT / "xpcompile").rglob("*.py")
    }


def test_the_manual_has_their_number(trees):
    found = internals(trees[COMPAT])
    manual = " ".join((ROOT / "docs" / "architecture.md").read_text().split())
    assert f"uses {len(found)} of torch's internals" in manual, (len(found), sorted(found))


def test_none_stands_as_a_string_elsewhere(trees):
    configs = (pkgutil.resolve_name(f"torch.{x}.config") for x in ("_dynamo", "_functorch"))
    settings = {name for config in configs for name in config.get_config_copy()}
    # A single word, such as "call", has other meanings too.
    known = {x for x in internals(trees[COMPAT]) | settings if re.search("[a-z](_[a-z]|[A-Z])", x)}
    known -= set(dir(float))
    for module, tree in trees.items():
        has_meta = re.search(r"\.meta(\[|\.get\()'(?!xpcompile)", ast.unparse(tree))
        assert module == COMPAT or not (strings_in(tree) & known or has_meta), module


def test_the_count_finds_each_spelling():
    source = """
IMPORTS = {"alias": "torch._dynamo:run"}
def f(mode, node):
    "A docstring."
    return mode.shape_env, node.meta["val"], torch.Tensor, torch.ops.aten._to_copy, {}.get
"""
    assert internals(ast.parse(source)) == {"run", "shape_env", "val", "_to_copy"}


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

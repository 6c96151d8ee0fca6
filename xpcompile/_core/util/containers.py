"""Walks over nested tuples, lists, dicts and dataclasses. Written so that Dynamo can trace it.

Dynamo cannot trace `state.objects`, which takes any object apart, with shared parts and cycles.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias

#: ``None`` for a leaf, else ``(type, keys, structures of the children)``.
Structure: TypeAlias = Any


def children(value: Any) -> tuple[Sequence[object], Sequence[Any]] | None:
    """Return the keys and items of a container, or ``None`` for a leaf.

    The value ``None`` counts as an empty container.
    """
    kind = type(value)
    if value is None:
        return (), ()
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return range(len(value)), list(value)
    if kind is dict or kind is OrderedDict:
        return list(value.keys()), list(value.values())
    if hasattr(kind, "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(value)]
        names += [x for x in getattr(value, "__dict__", ()) if x not in names and _is_data(kind, x)]
        return names, [getattr(value, name) for name in names]
    return None


def _is_data(kind: type, name: str) -> bool:
    """Return whether an attribute is neither Python's own nor cached, and so has to be copied."""
    return not (name.startswith("__") or type(getattr(kind, name, None)) is cached_property)


def flatten(value: object) -> tuple[list[Any], Structure]:
    """Return the leaves of `value`, and the structure from which `unflatten` rebuilds it."""
    parts = children(value)
    if parts is None:
        return [value], None
    leaves, inner = [], []
    for item in parts[1]:
        more, structure = flatten(item)
        leaves.extend(more)
        inner.append(structure)
    return leaves, (type(value), tuple(parts[0]), tuple(inner))


def unflatten(structure: Structure, leaves: Sequence[object]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[object]) -> object:
    if structure is None:
        return next(leaves)
    kind, keys, inner = structure
    items = [_build(child, leaves) for child in inner]
    if kind is type(None):
        return None
    if kind is tuple or kind is list:
        return kind(items)
    if issubclass(kind, tuple):  # A subclass of a named tuple may compute in its `__new__`.
        return kind(*items) if kind.__bases__ == (tuple,) else tuple.__new__(kind, items)
    if issubclass(kind, dict):
        return kind(zip(keys, items, strict=True))
    instance = object.__new__(kind)
    for key, item in zip(keys, items, strict=True):
        object.__setattr__(instance, key, item)
    return instance


def map_leaves(fn: Callable[[Any], object], value: object) -> Any:
    leaves, structure = flatten(value)
    return unflatten(structure, [fn(leaf) for leaf in leaves])


def walk(value: Any) -> Iterator[Any]:
    """Yield the leaves of an operator's arguments or result, ``None`` and dataclasses included."""
    if issubclass(type(value), (tuple, list, dict)):
        for item in value.values() if issubclass(type(value), dict) else value:
            yield from walk(item)
    else:
        yield value


def transform(fn: Callable[[Any], object], value: Any) -> Any:
    """Apply `fn` to each leaf that `walk` yields, and return built-in tuples, lists and dicts."""
    if issubclass(type(value), tuple):
        return tuple(transform(fn, item) for item in value)
    if issubclass(type(value), list):
        return [transform(fn, item) for item in value]
    if issubclass(type(value), dict):
        return {key: transform(fn, item) for key, item in value.items()}
    return fn(value)


def leaves_like(structure: Structure, value: object) -> list[Any] | None:
    """Return the leaves of `value` in the order of `structure`, or ``None`` if it has another."""
    parts = children(value)
    if structure is None or parts is None:
        return [value] if structure is None and parts is None else None
    kind, keys, inner = structure
    given, items = parts
    if type(value) is not kind or len(given) != len(keys):
        return None
    leaves = []
    for key, child in zip(keys, inner, strict=True):
        more = leaves_like(child, items[given.index(key)]) if key in given else None
        if more is None:
            return None
        leaves.extend(more)
    return leaves


def paths(structure: Structure, root: str) -> list[str]:
    """Return the expression for each leaf, such as ``init[1]['x']``."""
    if structure is None:
        return [root]
    kind, keys, inner = structure
    indexed = issubclass(kind, (tuple, list, dict))
    found = []
    for key, child in zip(keys, inner, strict=True):
        found.extend(paths(child, f"{root}[{key!r}]" if indexed else f"{root}.{key}"))
    return found


def sketch(structure: Structure) -> str:
    """Return a structure as text, such as ``(*, {'x': *})``."""
    if structure is None:
        return "*"
    kind, keys, inner = structure
    items = [sketch(child) for child in inner]
    if kind is type(None):
        return "None"
    if kind is tuple:
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    if kind is list:
        return f"[{', '.join(items)}]"
    if not issubclass(kind, tuple):
        items = [f"{key!r}: {item}" for key, item in zip(keys, items, strict=True)]
    return f"{{{', '.join(items)}}}" if kind is dict else f"{kind.__name__}({', '.join(items)})"

"""Takes Python's objects apart, and builds copies of them around other contents.

A tracer uses this to hand the function proxies in the place of what its arguments hold,
to merge the variables of two branches, and to build a result again on each warm call.
"""

import enum
import functools
import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

from xpcompile._core.function.arguments import ATOMS, MAX_DEPTH, MAX_OBJECTS, too_deep, too_many
from xpcompile._core.function.budget import require_time
from xpcompile._core.state.kinds import PROXY, bases_in_c, is_written_in_c, slots_of
from xpcompile._core.util import bytecode, containers
from xpcompile._core.util.clones import clone_function
from xpcompile._core.util.origin import Overlay

#: The classes in C whose instances hold nothing but elements, attributes and `FIELDS`.
#: A subclass comes before its base.
_BASES: tuple[Any, ...] = (
    *(defaultdict, OrderedDict, dict, list, deque, set, frozenset, tuple),
    *(functools.partial, MethodType, slice, SimpleNamespace, object),
)
#: The fields that these keep in C and take as arguments. They count as their last elements.
FIELDS: dict[type, tuple[str, ...]] = {
    deque: ("maxlen",),
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    slice: ("start", "stop", "step"),
}
#: A longer list, tuple or dict of nothing but numbers and strings is a leaf of a `Tree`.
_LONG = 32


class Recipe(NamedTuple):
    """How to build an object from its items, which are its elements and then its attributes."""

    kind: Any
    #: The one of `_BASES` that it derives from.
    base: Any
    #: The keys of its elements, if it is a mapping.
    keys: tuple[Hashable, ...]
    #: The names of its attributes. ``None`` for a mapping that is its own ``__dict__``.
    attributes: tuple[str, ...] | None


def take_apart(value: Any) -> tuple[Recipe, list[Any]] | None:
    """Return the recipe and the items of a container, method, partial or ordinary instance."""
    kind: Any = type(value)
    if (base := _base_of(kind)) is None:
        return None
    keys, items = (), []
    if issubclass(base, dict):
        keys, items = tuple(base.keys(value)), list(base.values(value))
    elif hasattr(base, "__iter__"):
        items = list(base.__iter__(value))
    items += [getattr(value, name) for name in FIELDS.get(base, ())]
    if kind in (tuple, list, dict, MethodType):
        return Recipe(kind, base, keys, ()), items
    if getattr(value, "__dict__", None) is value:
        return Recipe(kind, base, keys, None), items
    slots = [*slots_of(kind), *(["default_factory"] if base is defaultdict else [])]
    attributes = {}
    for name in slots:
        with suppress(AttributeError):  # It is empty. `getattr` would go on to `__getattr__`.
            attributes[name] = object.__getattribute__(value, name)
    attributes |= vars(value) if kind.__dictoffset__ else {}
    return Recipe(kind, base, keys, tuple(attributes)), [*items, *attributes.values()]


@functools.lru_cache(1024)
def _base_of(kind: Any) -> Any:
    """Return the one of `_BASES` that accounts for all of a class's fields in C, if one does."""
    is_special = issubclass(kind, (enum.Enum, PROXY)) or kind.__module__.startswith("xpcompile.")
    if kind is object or is_special or hasattr(kind, "__del__"):  # A copy would run that too.
        return None
    base = next(x for x in _BASES if issubclass(kind, x))
    if hasattr(kind, "n_fields"):  # A struct sequence, as torch's functions return.
        return tuple if base is tuple else None
    is_understood = kind is base or not is_written_in_c(kind)
    return base if is_understood and bases_in_c(kind) <= set(base.__mro__) else None


def build(recipe: Recipe, items: Sequence[object]) -> Any:
    """Return a new object with these items. None of its class's own code runs."""
    count = len(items) - len(recipe.attributes or ())
    value = _create(recipe, items[:count])
    if recipe.attributes:
        _set_attributes(value, recipe.attributes, items[count:])
    return value


def _create(recipe: Recipe, elements: Sequence[Any]) -> Any:
    kind, base, keys, attributes = recipe
    if base is tuple or base is frozenset:
        return kind(elements) if hasattr(kind, "n_fields") else base.__new__(kind, elements)
    if base is functools.partial:
        return base.__new__(kind, elements[0], *elements[1], **elements[2])
    if base is MethodType or base is slice:
        return base(*elements)
    value = base.__new__(kind)
    if issubclass(base, dict):
        for key, element in zip(keys, elements, strict=True):
            base.__setitem__(value, key, element)
    elif base is deque:
        base.__init__(value, elements[:-1], elements[-1])
    elif elements:
        base.__init__(value, elements)
    if attributes is None:
        object.__setattr__(value, "__dict__", value)
    return value


def _set_attributes(owner: object, names: Sequence[str], values: Sequence[object]) -> None:
    for name, value in zip(names, values, strict=True):
        if isinstance(getattr(type(owner), str(name), None), MemberDescriptorType):
            object.__setattr__(owner, name, value)
        else:
            vars(owner)[name] = value


class LeafPlace(NamedTuple):
    """Where in a `Tree` a leaf lies."""

    #: Whether it is inside an instance or a function, rather than in containers alone.
    is_captured: bool
    #: Its name, if it is an attribute.
    attribute: str | None


@dataclass(eq=False)
class _Branch:
    """An inner node of a `Tree`."""

    value: Any
    #: A function has no recipe. This then has the names of the globals among its items.
    recipe: Recipe | tuple[str, ...]
    #: Its position in the tree's structure.
    index: int
    #: Each is a branch, or the position of a leaf.
    children: list["_Branch | int"] = field(default_factory=list)


def is_container(value: object) -> bool:
    """Return whether `value` is a tuple, list, dict or dataclass."""
    return value is not None and containers.children(value) is not None


class Tree:
    """An object that is taken apart down to its leaves. It may share parts, or hold itself.

    Parameters
    ----------
    root
        The object.
    opens
        Says which objects to look into. Anything else is a leaf. The items of a function are its
        defaults and the contents of its closure.
    with_globals
        Whether the globals that a function names are among its items too.
    """

    def __init__(
        self,
        root: object,
        opens: Callable[[object], bool] = is_container,
        *,
        with_globals: bool = False,
    ) -> None:
        self.leaves: list[Any] = []
        self.places: list[LeafPlace] = []
        #: Maps the id of each copy that `with_leaves` has made to its original.
        self.originals: dict[int, object] = {}
        self._opens, self._with_globals = opens, with_globals
        self._branches: dict[int, _Branch] = {}
        self._parents: dict[_Branch | int, list[_Branch]] = defaultdict(list)
        self._structure: list[Hashable] = []
        self._root = self._visit(root, LeafPlace(False, None), 0)

    @property
    def structure(self) -> Hashable:
        """A value that is equal for two trees that differ in nothing but their leaves."""
        return tuple(self._structure)

    def _visit(self, value: object, place: LeafPlace, depth: int) -> _Branch | int:
        require_time(len(self._structure))
        if len(self._structure) > MAX_OBJECTS:
            raise too_many()
        # Python shares equal tuples as it pleases, so each occurrence has leaves of its own.
        if id(value) in self._branches and type(value) is not tuple:
            self._structure.append(self._branches[id(value)].index)
            return self._branches[id(value)]
        is_open = type(value) not in ATOMS and depth <= MAX_DEPTH and self._opens(value)
        if not is_open or (parts := self._parts(value)) is None:
            self._structure.append(None)
            self.leaves.append(value)
            self.places.append(place)
            return len(self.leaves) - 1
        recipe, items = parts
        if len(items) > MAX_OBJECTS:
            raise too_many()
        branch = self._branches[id(value)] = _Branch(value, recipe, len(self._structure))
        names = (recipe.attributes or ()) if isinstance(recipe, Recipe) else ()
        code = value.__code__ if type(value) is FunctionType else None
        self._structure.append((recipe, code, len(items)))
        is_captured = place.is_captured or not is_container(value)
        for name, item in zip([None] * (len(items) - len(names)) + [*names], items, strict=True):
            branch.children.append(self._visit(item, LeafPlace(is_captured, name), depth + 1))
            self._parents[branch.children[-1]].append(branch)
        return branch

    def _parts(self, value: Any) -> tuple[Recipe | tuple[str, ...], list[Any]] | None:
        if type(value) is not FunctionType:
            return None if is_lookup_table(value, _LONG) else take_apart(value)
        scope = value.__globals__
        named = bytecode.names(value.__code__).globals if self._with_globals else ()
        names = tuple(name for name in named if name in scope)
        cells = [x.cell_contents if x != CellType() else None for x in value.__closure__ or ()]
        return names, [value.__defaults__, value.__kwdefaults__, *cells, *map(scope.get, names)]

    def with_leaves(self, new: Mapping[int, object]) -> Any:
        """Return the root with the leaves at some positions replaced.

        Only the objects that lead to one of those are copied. All others stay themselves.
        """
        changed: set[_Branch | int] = set()
        todo: list[_Branch | int] = [i for i, x in new.items() if x is not self.leaves[i]]
        for node in todo:
            if node not in changed:
                changed.add(node)
                todo += self._parents[node]
        return self._copy(self._root, new, changed, {}, 0)

    def _copy(
        self,
        node: _Branch | int,
        new: Mapping[int, object],
        changed: Container[_Branch | int],
        copies: dict[_Branch, object],
        depth: int,
    ) -> object:
        if isinstance(node, int):
            return new.get(node, self.leaves[node])
        if node not in changed or node in copies:
            return copies.get(node, node.value)
        if depth > MAX_DEPTH:  # A container holds itself.
            raise too_deep()
        # An instance or a function may hold itself, so its copy exists before its items do.
        items = (self._copy(child, new, changed, copies, depth + 1) for child in node.children)
        if isinstance(node.recipe, Recipe):
            names = node.recipe.attributes or ()
            elements = list(itertools.islice(items, len(node.children) - len(names)))
            made = copies.setdefault(node, _create(node.recipe, elements))
            _set_attributes(made, names, list(items))
        else:
            made = copies[node] = _blank_clone(node, changed)
            _fill_clone(made, node, list(items))
        self.originals[id(made)] = node.value
        return made


def _blank_clone(node: _Branch, changed: Container[_Branch | int]) -> FunctionType:
    """Clone a function with empty cells for what changes.

    The other cells stay shared with the original, since they may be assigned.
    """
    fn = node.value
    pairs = zip(fn.__closure__ or (), node.children[2:], strict=False)
    cells = tuple(CellType() if child in changed else cell for cell, child in pairs)
    return clone_function(fn, scope=Overlay(fn.__globals__) if node.recipe else None, cells=cells)


def _fill_clone(clone: FunctionType, node: _Branch, items: list[Any]) -> None:
    clone.__defaults__, clone.__kwdefaults__, *rest = items
    cells = clone.__closure__ or ()
    for cell, original, value in zip(cells, node.value.__closure__ or (), rest, strict=False):
        if cell is not original:
            cell.cell_contents = value
    assert not isinstance(node.recipe, Recipe)
    clone.__globals__.update(zip(node.recipe, rest[len(cells) :], strict=True))


def is_lookup_table(value: Any, longer_than: int) -> bool:
    """Return whether `value` is a long tuple, list or dict of nothing but numbers and strings."""
    if type(value) not in (tuple, list, dict) or len(value) <= longer_than:
        return False
    items = itertools.chain(value, value.values()) if type(value) is dict else value
    return ATOMS.issuperset(map(type, items))

"""Takes variables apart into arrays and numbers, so that those of two paths can be merged."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from xpcompile._core.function.arguments import ATOMS, MAX_DEPTH
from xpcompile._core.state import objects
from xpcompile._core.state.kinds import bases_in_c, slots_of
from xpcompile._core.state.objects import Recipe, Tree, is_container, take_apart
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.hooks import unwatched
from xpcompile._core.util.ownership import is_installed
from xpcompile._ext.dynamic.arithmetic import DATA_DEPENDENT_TYPES, MAX_INTEGER
from xpcompile._ext.dynamic.proxies import NumberProxy
from xpcompile._ext.loops.either import Either, options_of
from xpcompile._ext.loops.stage import ArrayType, Choice, Leaf, Refusal, Stage

#: A variable's name, and then a kind and an index for each level of containers.
Place: TypeAlias = tuple[Any, ...]
Test: TypeAlias = Callable[[object], bool]

_TAG = "tag"
#: The special methods that only make an instance, or that a dataclass or named tuple gets.
_GENERATED = (
    "annotate annotate_func delattr eq getnewargs getstate hash init new post_init replace repr "
    "setattr setstate"
).split()


class ValueKind(NamedTuple):
    """What has to be the same for two values to take the same place in a graph."""

    #: ``"array"``, ``"number"``, ``"container"`` or ``"constant"``.
    sort: str
    details: Hashable


@dataclass
class AbstractState:
    """Some variables, taken apart. Each place has one or more kinds, known by small integers."""

    kinds: dict[Place, set[int]] = field(default_factory=dict)
    #: The arrays and numbers, by a place and a kind. The tag of each place is a leaf too.
    leaves: dict[Place, Leaf] = field(default_factory=dict)
    #: The ids of the mutable containers, which a merge builds anew, and the new objects that it
    #: keeps as they are, by their places.
    rebuilt: set[int] = field(default_factory=set)
    kept: dict[Place, object] = field(default_factory=dict)

    def of(self, names: Container[str]) -> dict[Place, set[int]]:
        """Return the kinds at all places in the variables called `names`."""
        return {place: kinds for place, kinds in self.kinds.items() if place[0] in names}


@unwatched
def merged(states: Iterable[AbstractState]) -> AbstractState:
    """Return the union of the states' kinds, with one of their leaves for each."""
    whole = AbstractState()
    for abstract in states:
        whole.leaves = whole.leaves | abstract.leaves
        for place, kinds in abstract.kinds.items():
            whole.kinds[place] = whole.kinds.get(place, set()) | kinds
    return whole


def is_same(a: Leaf, b: Leaf) -> bool:
    return a is b or (type(a) in DATA_DEPENDENT_TYPES and type(a) is type(b) and repr(a) == repr(b))


def is_tag(place: Place) -> bool:
    """Return whether a place is that of a tag, which says which kind a value has."""
    return place[-1] is _TAG


class Kinds:
    """Converts variables to abstract states and back, and numbers the kinds of one trace."""

    def __init__(self, stage: Stage, split: Function) -> None:
        self._stage, self._split = stage, split
        self._keys: dict[ValueKind, int] = {}
        #: Each kind, with the value of a constant or the length of a container.
        self._samples: list[tuple[ValueKind, Any]] = []

    @unwatched
    def abstract(self, variables: Mapping[str, object], older: Container[int]) -> AbstractState:
        """Take variables apart into an abstract state.

        The mutable objects whose ids are in `older` may have other names, so they stay whole.
        """
        abstract = AbstractState()

        def add(place: Place, value: Any) -> None:
            keys = abstract.kinds[place] = set()
            for option in options_of(value):
                key, items = self._look_up(option, older if len(place) < MAX_DEPTH else None)
                keys.add(key)
                if (sort := self._samples[key][0].sort) in ("array", "number"):
                    abstract.leaves[*place, key] = option
                elif sort == "container" and not is_frozen(option):
                    parts = {id(option), id(getattr(option, "__dict__", option))}
                    if not parts.isdisjoint(abstract.rebuilt):
                        cause = f"{place[0]} shares a container with another variable"
                        raise Refusal(Failure(cause))
                    abstract.rebuilt |= parts
                elif sort == "constant" and type(option) not in ATOMS and id(option) not in older:
                    abstract.kept[*place, key] = option
                for i, item in enumerate(items):
                    add((*place, key, i), item)
            abstract.leaves[*place, _TAG] = value._xpc.tag if type(value) is Either else key

        for name, value in variables.items():
            add((name,), value)
        return abstract

    def key_of(self, constant: object) -> int:
        return self._look_up(constant, None)[0]

    def _look_up(self, value: Any, older: Container[int] | None) -> tuple[int, list[object]]:
        kind, items, sample = value.__class__, list[object](), value
        if (array := self._stage.type_of(value)) is not None:
            found, sample = ValueKind("array", array), None
        elif kind in DATA_DEPENDENT_TYPES and not (kind in (int, np.int64) and _is_huge(value)):
            found, sample = ValueKind("number", kind), None
        elif kind in ATOMS or isinstance(value, (np.generic, np.dtype, range)):
            value = sample = self._stage.symbolic.specialized(value)
            found = ValueKind("constant", (kind, repr(value)))
        elif (
            older is None
            or (id(value) in older and not is_frozen(value))
            or not _is_mergeable(value)
            or (parts := take_apart(value)) is None
        ):
            found = ValueKind("constant", id(value))
        else:
            (recipe, items), sample = parts, len(parts[1])
            # Keys such as 1 and 1.0 are equal, and yet another dict.
            found = ValueKind("container", (recipe, sample, *map(type, recipe.keys)))
        if found not in self._keys:
            self._keys[found] = len(self._samples)
            self._samples.append((found, sample))
        return self._keys[found], items

    @unwatched
    def build(self, abstract: AbstractState) -> dict[str, Any]:
        """Return the variables of an abstract state, with an `Either` for several kinds."""

        def value_at(place: Place) -> object:
            options = {key: option((*place, key)) for key in sorted(abstract.kinds[place])}
            if len(options) == 1:
                return options.popitem()[1]
            return Either(abstract.leaves[*place, _TAG], options, self._split)

        def option(place: Place) -> object:
            kind, sample = self._samples[place[-1]]
            if kind.sort != "container":
                return sample if kind.sort == "constant" else abstract.leaves[place]
            recipe = cast(tuple[Recipe], kind.details)[0]
            items = [value_at((*place, i)) for i in range(sample)]
            if _has_hidden_calls(recipe.kind) and first_either(items) is not None:
                raise Refusal(Failure(f"the data decides the kind of a field of {place[0]}"))
            return objects.build(recipe, items)

        return {place[0]: value_at(place) for place in abstract.kinds if len(place) == 1}

    @unwatched
    def clash(self, first: AbstractState, second: AbstractState) -> tuple[str, str] | None:
        """Return a variable whose array has another dtype or shape in each, and how they differ."""
        for place in first.kinds.keys() & second.kinds.keys():
            a, b = (set(self._array_types(x.kinds[place])) for x in (first, second))
            for quality in ("shape", "dtype") if a and b else ():
                ours, theirs = ({getattr(x, quality) for x in types} for types in (a, b))
                if not (ours <= theirs or theirs <= ours):
                    return place[0], f"{quality}: {min(ours - theirs)} and {min(theirs - ours)}"
        return None

    def _array_types(self, keys: set[int]) -> Iterator[ArrayType]:
        details = (self._samples[key][0].details for key in keys)
        return (x for x in details if isinstance(x, ArrayType))


def _is_huge(number: Any) -> bool:
    return not isinstance(number, NumberProxy) and abs(int(number)) >= MAX_INTEGER


def is_frozen(value: object) -> bool:
    parameters = getattr(type(value), "__dataclass_params__", None)
    return isinstance(value, tuple) or bool(parameters and parameters.frozen)


def _is_mergeable(value: object) -> bool:
    """Return whether `value` is a container, or an instance that only holds data."""
    kind = type(value)
    if not kind.__dictoffset__:
        return is_container(value)
    return kind is SimpleNamespace or (not callable(value) and _only_holds_data(kind))


def is_plain_data(value: object) -> bool:
    """Return whether `value` only holds data, and none of its own code may look at that unseen."""
    return _is_mergeable(value) and not _has_hidden_calls(type(value))


def _has_hidden_calls(kind: type) -> bool:
    """Return whether the user's code may run on an instance without a call that is rewritten."""
    members = (x for base in kind.__mro__ if not is_installed(base) for x in vars(base).items())
    return any(
        isinstance(x, property)
        or (name.startswith("__") and name.strip("_") not in _GENERATED and callable(x))
        for name, x in members
    )


def _only_holds_data(kind: type) -> bool:
    is_simple = (
        bases_in_c(kind) <= {dict, OrderedDict} and not slots_of(kind) and type(kind) is type
    )
    is_result = issubclass(kind, dict) or dataclasses.is_dataclass(kind)
    is_users = not is_installed(kind)
    return is_simple and (is_users or is_result)


def replaced(value: object, is_wanted: Test, new: Function) -> Any:
    """Return `value` with ``new(x)`` for each `x` in it that `is_wanted`. All else stays itself."""
    tree = Tree(value, _is_mergeable)
    return tree.with_leaves({i: new(x) for i, x in enumerate(tree.leaves) if is_wanted(x)})


def found_in(value: object, is_wanted: Test) -> list[Any]:
    return list(filter(is_wanted, Tree(value, _is_mergeable).leaves))


def chosen(result: object) -> object:
    """Return the result of a retrace, with the option that counts in the place of each `Choice`."""
    return replaced(result, lambda x: type(x) is Choice, lambda x: chosen(x.options[int(x.tag)]))


@unwatched
def first_either(value: object) -> Either | None:
    return next(iter(found_in(value, lambda x: type(x) is Either)), None)

"""Where the instances of a class keep their fields."""

import functools
import types

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


def is_written_in_c(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE)


@functools.lru_cache(1024)
def _adds_fields(cls: type) -> bool:
    """Whether a class is written in C, and gives its instances more than its base does."""
    sizes = {(x.__basicsize__, x.__itemsize__) for x in (cls, cls.__base__ or cls)}
    # Some tools for extensions make classes that have the flags of one written in Python.
    has_members = not vars(cls).keys().isdisjoint(("__slots__", "__dict__", "__weakref__"))
    return len(sizes) > 1 and (is_written_in_c(cls) or not has_members)


def bases_in_c(cls: type) -> set[type]:
    """The classes to which an instance owes fields that are neither in a slot nor a dict."""
    return {base for base in cls.__mro__ if _adds_fields(base)}


def slots_of(cls: type) -> list[str]:
    classes = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    members = [pair for base in classes for pair in vars(base).items()]
    return [name for name, member in members if type(member) is types.MemberDescriptorType]

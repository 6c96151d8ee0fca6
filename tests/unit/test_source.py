import types

import pytest

from xpcompile._ext.loops.source import definition_of


def is_listed(k):
    return k in {0, 8}


def with_items(items):
    """`is_listed`, with a set that is filled in this order. 0, 8 and 16 collide in a small one."""
    code = is_listed.__code__
    constants = tuple(frozenset(items) if type(x) is frozenset else x for x in code.co_consts)
    constants += (tuple(items),)  # Equal code objects would share the cache of their instructions.
    return types.FunctionType(code.replace(co_consts=constants), globals())


@pytest.mark.parametrize("items", [[0, 8], [8, 0]])
def test_the_order_of_a_set_is_no_edit(items):
    assert definition_of(with_items(items)).name == "is_listed"


def test_another_item_of_a_set_is_an_edit():
    assert definition_of(with_items([0, 16])) is None

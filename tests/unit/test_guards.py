"""Expressions, guards and templates: data that prints as the Python which checks or builds it."""

import math
import pickle

import numpy as np
import pytest
import torch
import torch.utils.flop_counter

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import MISS, Guard, first_failure, guarded_function
from xpcompile._core.ir.prologue import Prologue, link
from xpcompile._core.ir.template import Template, hole
from xpcompile._core.runtime.guards import in_cpp, layout_guards, settings_guards
from xpcompile._core.runtime.surroundings import Layout, Settings

ARGS, V1, V2 = ex.Expression("args"), ex.Variable("v1"), ex.Variable("v2")


def scale_is(value):
    conditions = ex.same(ex.call(type, V1), float), ex.equal(V1, value)
    return Guard("scale", conditions, "v1", ex.item(ex.item(ARGS, 0), "scale"))


def test_guard_prints_as_python():
    assert list(scale_is(2.0).lines(ex.Scope())) == [
        "v1 = args[0]['scale']  # scale",
        "if not (type(v1) is float and v1 == 2.0): return MISS",
    ]


def test_guards_compare_hash_and_travel():
    assert len({scale_is(2.0), scale_is(2.0), scale_is(3.0)}) == 2
    assert pickle.loads(pickle.dumps(scale_is(2.0))) == scale_is(2.0)


@pytest.mark.parametrize(
    ("a", "b", "equal"),
    [
        (0.0, -0.0, False),
        (1, True, False),
        (math.nan, float("nan"), True),
        (np.array([np.nan]), np.array([np.nan]), True),
        (np.zeros(2), np.zeros(3), False),
        (torch.ones(2), torch.ones(2), True),
        (torch.ones(2), torch.ones(1), False),
    ],
)
def test_constants_are_equal_if_nothing_can_tell_them_apart(a, b, equal):
    assert (ex.Constant(a) == ex.Constant(b)) is equal


@pytest.mark.parametrize(
    ("args", "holds"),
    [(({"scale": 2.0},), True), (({"scale": 2},), False), (({},), False), ((), False)],
)
def test_code_and_diagnosis_agree(args, holds):
    scope, guards = ex.Scope(), [Guard("always", ()), scale_is(2.0)]
    serve = scope.define(guarded_function(guards, ["return v1"], scope))
    assert serve(args, {}) == (2.0 if holds else MISS)
    assert first_failure(guards, args=args) == (None if holds else guards[1])


@pytest.mark.parametrize("name", ["args", "t", "v1", "type", "class", "<lambda>", "größe"])
def test_names_of_constants_never_clash(name):
    def fn():
        return name

    fn.__qualname__ = name
    parts = ex.call(type, V1), ex.call(fn), V1, hole(0), "{}", 10**100
    built = Template(ex.display(tuple, parts)).build(["tensor"], {"v1": 1})
    assert built == (int, name, 1, "tensor", "{}", 10**100)


@pytest.mark.parametrize("value", [(), (1,), [], [1, 2], set(), {1}], ids=repr)
def test_displays(value):
    assert ex.display(type(value), value).evaluate({}) == value


def test_template_builds_anew_each_time():
    template = Template(ex.display(dict, ("mean", hole(1), "of", ex.display(list, [V2]))))
    assert (str(template), template.variables) == ("{'mean': t[1], 'of': [v2]}", ("v2",))
    first, second = (template.build([0, 1.5], {"v2": "x"}) for _ in range(2))
    assert first == {"mean": 1.5, "of": ["x"]}
    assert first["of"] is not second["of"]
    assert pickle.loads(pickle.dumps(template)) == template


@pytest.fixture(params=[True, False], ids=["in C++", "in Python"])
def prologue(request):
    fetch = tuple(Guard("", (), f"v{i + 1}", ex.item(ARGS, i)) for i in range(2))
    layouts, settings = dict.fromkeys(("v1", "v2"), Layout.of(torch.ones(2, 2))), Settings.now()
    made = Prologue(fetch, (), settings_guards(settings), layout_guards(layouts))
    return in_cpp(made, layouts, settings) if request.param else made


def linked(prologue):
    run = ex.call(lambda x, y: (x + y, x - y), V1, V2)
    return link(prologue, run, Template(ex.display(list, [hole(1), V1])))


def test_a_linked_prologue_serves_a_call(prologue):
    x = torch.ones(2, 2)
    difference, same = linked(prologue)((x, x * 3), {})
    assert (difference.tolist(), same is x) == ([[-2, -2]] * 2, True)


OTHERS = {
    "shape": lambda x: x[:1],
    "strides": lambda x: x.T,
    "dtype": lambda x: x.double(),
    "requires grad": lambda x: x.requires_grad_(),
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "sparse": lambda x: x.to_sparse(),
    "inference": torch.inference_mode()(torch.clone),
    "no tensor": lambda x: x.numpy(),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_a_linked_prologue_misses_another_kind_of_tensor(prologue, kind):
    args = torch.ones(2, 2), OTHERS[kind](torch.ones(2, 2))
    assert linked(prologue)(args, {}) is MISS
    assert prologue.first_change(args, {}) == "the type or layout of an array"


@pytest.mark.parametrize(
    "setting",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        torch.overrides.BaseTorchFunctionMode,
        lambda: torch.utils.flop_counter.FlopCounterMode(display=False),
    ],
)
def test_a_linked_prologue_misses_under_other_settings(prologue, setting):
    serve, args = linked(prologue), (torch.ones(2, 2), torch.ones(2, 2))
    with setting():
        assert serve(args, {}) is MISS
        assert prologue.first_change(args, {}) is not None
    assert serve(args, {}) is not MISS

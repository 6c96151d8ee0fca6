"""Each pass on its own. The results are those of running the graph operation by operation."""

import math

import pytest
import torch
from graphs import halving, names, run, text, trace

from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.ir.printer import to_function
from xpcompile._core.passes import (
    flag,
    history,
    masks,
    memory,
    numerics,
    pipeline,
    placement,
    predication,
    safety,
    scalars,
    singularity,
    speedups,
)
from xpcompile._core.passes.tracing import expand, map_nodes
from xpcompile._core.runtime import host
from xpcompile._core.runtime.program import assemble
from xpcompile._core.util.errors import Failure

pytestmark = pytest.mark.usefixtures("fake_mode")


def f64(*values):
    return torch.tensor(values, dtype=torch.float64)


X, HALF = f64(4, 2), f64(0.5)[0]


def everything(builder, x, i, c):
    x[0].add_(1)
    y = builder.operate("aten.mul.Tensor", [1], (x.expm1().roll(1), c), {})
    z = x.repeat(4)
    builder.for_numpy()
    z = z - z.mean()
    torch_ops.expect(((z > -1) & ~z.isinf()).all())
    sides = []
    for side in (torch.sin, torch.cos):
        builder.open_block([])
        sides.append([side(c)])
        builder.close_block(True)
    torch_ops.expect(builder.close_cond(c > 0, sides, [[None]] * 2)[0] > 0)
    return *halving(builder, y[i]), x[1:]


@pytest.mark.parametrize("position", range(len(pipeline.PASSES)))
def test_pass_returns_a_new_graph_and_leaves_the_old_one(position):
    graph = trace(everything, X, torch.tensor([1]), HALF)
    for earlier in pipeline.PASSES[:position]:
        graph = earlier(graph)
    before = text(graph)
    run_pass = pipeline.PASSES[position]
    idle = history.require_independent_results, singularity.expect_regular_matrices
    is_idle = run_pass in (*idle, placement.keep_scalars_on_device)
    assert (text(run_pass(graph)) == before) == is_idle
    assert text(graph) == before


def test_pipeline_as_a_whole():
    graph = pipeline.lower(trace(everything, X, torch.tensor([1]), HALF), for_inductor=True)
    program, x = assemble(graph, to_function(graph.block)), f64(0, 0)
    looped, view = program(x, torch.tensor([1]), HALF)
    torch.testing.assert_close(looped, f64(math.expm1(1) / 2))
    assert (x.tolist(), view.data_ptr()) == ([1, 0], x[1:].data_ptr())
    with pytest.raises(primitives.GuardFailure):
        program(x, torch.tensor([2]), HALF)
    assert x.tolist() == [1, 0]


def test_other_backends_get_no_repairs():
    graph = trace(lambda _, x: x.expm1().roll(1), X)
    assert names(pipeline.lower(graph, for_inductor=False)) == ["expm1", "roll"]


@pytest.mark.parametrize("replacement", [lambda x: x, lambda x: x.t().contiguous().t()])
def test_expanded_node_keeps_its_layout_and_its_own_memory(replacement):
    x = torch.ones(2, 3)
    graph = map_nodes(trace(lambda _, x: x.abs(), x), lambda node: expand(node, replacement))
    (y,) = run(graph, x)
    assert y.is_contiguous()
    assert y.data_ptr() != x.data_ptr()


class TestScalars:
    def lowered(self, name, position, args, x):
        def fn(builder, x, c):
            return builder.operate(name, [position], args(x, c), {})

        graph = scalars.compute_floats_as_tensors(trace(fn, x, HALF))
        assert "operate" not in names(graph)
        return graph

    @pytest.mark.parametrize("x", [X, X.float(), X.int(), X.float()[0]], ids=str)
    def test_float_promotes_as_a_float_does(self, x):
        graph = self.lowered("aten.mul.Tensor", 1, lambda x, c: (x, c), x)
        torch.testing.assert_close(run(graph, x, f64(0.1)[0])[0], x * 0.1, rtol=0, atol=0)

    def test_other_bound_of_clamp(self):
        graph = self.lowered("aten.clamp.default", 2, lambda x, c: (x, 2.5, c), X)
        assert run(graph, X, f64(3)[0])[0].tolist() == [3, 2.5]

    def test_fill_value_that_overflows(self):
        graph = self.lowered("aten.full_like.default", 1, lambda x, c: (x, c), X.float())
        assert run(graph, X.float(), f64(math.inf)[0])[0].isinf().all()
        with pytest.raises(primitives.GuardFailure):
            run(graph, X.float(), f64(1e300)[0])


class TestSafety:
    @pytest.mark.parametrize(
        ("fn", "good", "bad"),
        [
            (lambda x, i: x[i], -2, 2),
            (lambda x, i: x.gather(0, i), 1, -1),
            (lambda x, i: x.take(i), -1, -3),
            (lambda x, i: x.index_fill(0, i, 0), -2, 2),
            (lambda x, i: x.long() // i, -1, 0),
            (lambda x, i: x.long().div(i, rounding_mode="trunc"), 3, 0),
            (lambda x, i: torch.linalg.inv(torch.diag(x * i)), 1, 0),
        ],
    )
    def test_bad_data_clears_the_flag_and_raises_nothing(self, fn, good, bad):
        good, bad = torch.tensor([good]), torch.tensor([bad])
        graph = trace(lambda _, x, i: fn(x, i), X, good)
        graph = flag.gather_expectations(safety.expect_valid_operands(graph))
        ok, result = run(graph, X, good)
        assert ok
        torch.testing.assert_close(result, fn(X, good))
        assert not run(graph, X, bad)[0]

    def test_harmless_operations_stay(self):
        graph = trace(lambda _, x: (x / x, (x > 0).long() // 2, x.var()), X)
        assert text(safety.expect_valid_operands(graph)) == text(graph)

    def test_variance_that_warns(self):
        with pytest.raises(Failure, match="degrees of freedom"):
            safety.expect_valid_operands(trace(lambda _, x: x.var(correction=2), X))


class TestRepeats:
    def quickened(self, fn, x=X):
        graph = speedups.quicken(trace(fn, x))
        torch.testing.assert_close(run(graph, x), run(trace(fn, x), x), rtol=0, atol=0)
        return names(graph)

    def test_repeated_chain_is_computed_once(self):
        found = self.quickened(lambda _, x: (x - x.mean()).exp() / (x - x.mean()).exp().sum())
        assert (found.count("mean"), found.count("exp")) == (1, 1)

    def test_equal_numbers_that_act_differently(self):
        assert self.quickened(lambda _, x: 1 / (x * 0.0) - 1 / (x * -0.0)).count("reciprocal") == 2

    def test_results_keep_their_own_memory(self):
        a, b = run(speedups.quicken(trace(lambda _, x: (x.exp(), x.exp()), X)), X)
        assert a.data_ptr() != b.data_ptr()

    @pytest.mark.parametrize(
        "view",
        [lambda x: x, lambda x: x[1:], lambda x: x.unsafe_split(1)[0], lambda x: x.t().reshape(-1)],
    )
    def test_result_that_is_changed_later(self, view):
        self.quickened(lambda _, x: view(x * 2).add_(1) * view(x * 2), torch.rand(3, 3))

    def test_operand_that_changes_between(self):
        def fn(_, x):
            y = x * 2
            return y.exp() + y.add_(1).exp()

        assert self.quickened(fn).count("exp") == 2

    def test_random_numbers_are_drawn_twice(self):
        graph = trace(lambda _, x: torch.rand_like(x) - torch.rand_like(x), X)
        assert names(speedups.quicken(graph)).count("rand_like") == 2

    def test_constants_are_folded(self):
        found = self.quickened(lambda _, x: x * (torch.full((), 3.0).add_(1).sqrt() - 5).floor())
        assert found == ["full", "mul"]

    def test_constant_in_a_list_of_one(self):
        assert "unbind" in self.quickened(lambda _, x: x * torch.ones(1).unbind()[0].exp())

    def test_constant_that_the_data_changes(self):
        assert "sqrt" in self.quickened(lambda _, x: x * torch.ones(()).add_(x[0]).sqrt())


class TestSpeedups:
    def test_roll(self):
        x = torch.arange(5.0)
        graph = speedups.quicken(trace(lambda _, x: (x.roll(-2), x.roll(5)), x))
        assert names(graph) == ["slice", "slice", "cat", "roll"]
        assert [y.tolist() for y in run(graph, x)] == [[2, 3, 4, 0, 1], x.tolist()]

    @pytest.mark.parametrize("shifts", [(1, -1), (2, 1, 2), (-3, -1)])
    def test_rolls_of_one_array_share_a_copy(self, shifts):
        def fn(_, x):
            return tuple(x.roll(k, axis) for k in shifts for axis in (0, -1))

        x = torch.rand(4, 5)
        graph = speedups.quicken(trace(fn, x))
        assert names(graph).count("cat") == 2
        torch.testing.assert_close(tuple(run(graph, x)), fn(None, x))

    def test_a_stencil_reads_only_the_copy(self):
        def stencil(_, x):
            return (2 * x - x.roll(1) - x.roll(-1)) * x

        x = torch.arange(5.0) ** 2
        graph = speedups.quicken(trace(stencil, x))
        readers = [node for node in graph.block.nodes if graph.block.params[0] in node.operands()]
        assert {node.op.overloadpacket.__name__ for node in readers} == {"slice", "cat"}
        assert torch.equal(run(graph, x)[0], stencil(None, x))

    def test_rolls_around_a_change(self):
        def fn(_, x):
            y = x * 2
            first = y.roll(1)
            y[0] = 7
            return first, y.roll(-1), x.roll(1).add_(1), x.roll(2)

        x = torch.rand(5)
        torch.testing.assert_close(tuple(run(speedups.quicken(trace(fn, x)), x)), fn(None, x))

    def test_roll_along_two_axes(self):
        x = torch.rand(3, 4)
        graph = speedups.quicken(trace(lambda _, x: x.roll((1, -3), (0, 1)), x))
        assert "roll" not in names(graph)
        assert torch.equal(run(graph, x)[0], x.roll((1, -3), (0, 1)))

    @pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.int64])
    @pytest.mark.parametrize("axis", [0, -1])
    def test_sort(self, dtype, axis):
        values = f64(0.0, -0.0, 1, -2, *([math.nan, math.inf] * dtype.is_floating_point))
        x = values[torch.randint(len(values), (300, 200))].to(dtype)
        graph = speedups.quicken(trace(lambda _, x: x.sort(dim=axis, stable=True).values, x))
        assert "sorted_rows" in names(graph)
        for data in (x, x.abs()):
            (got,), want = run(graph, data), data.sort(dim=axis, stable=True).values
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_stride=True)
            assert torch.equal(got.signbit(), want.signbit())

    def test_not_a_sort_whose_indices_are_used(self):
        assert names(speedups.quicken(trace(lambda _, x: x.sort().indices, X))) == ["sort"]

    @pytest.mark.parametrize(
        ("index", "value", "is_merged"),
        [
            (lambda i: (i, i), lambda x, s, i: s, True),
            (lambda i: (-1 - i, 2), lambda x, s, i: s.float(), False),
            (lambda i: (-1 - i, 2), lambda x, s, i: s, True),
            (lambda i: (i, i * i % 9), lambda x, s, i: s, False),
            (lambda i: (i, i), lambda x, s, i: x[i - 1, i - 1].float(), False),
        ],
    )
    def test_writes_to_elements(self, index, value, is_merged):
        def fill(_, x, s):
            x = x + 1
            for i in range(9):
                x[index(i)] = value(x, s, i)
            return x

        x = torch.rand(9, 9, dtype=torch.float64)
        graph = speedups.quicken(trace(fill, x, HALF))
        assert ("index_put_" in names(graph)) is is_merged
        assert torch.equal(run(graph, x, HALF)[0], fill(None, x, HALF))

    @pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
    def test_logic_on_masks(self, dtype):
        def fn(_, x):
            a, b = x > 0, x.abs() < 1
            return a & b, a | b[:1], a ^ b, a * b, torch.logical_and(a, x), a[0] & b[0]

        x = torch.randn(40, dtype=dtype)
        graph = masks.widen_logic(trace(fn, x))
        assert names(graph).count("ne") == (4 if dtype == torch.float64 else 0)
        torch.testing.assert_close(tuple(run(graph, x)), fn(None, x))

    @pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
    def test_nan_and_infinity_are_found_by_comparing(self, dtype):
        def fn(_, x):
            return x.isnan(), x.isinf()

        x = torch.tensor(
            [0, 1, math.nan, math.inf, -math.inf, torch.finfo(dtype).max] * 2, dtype=dtype
        )
        graph = masks.compare_in_vectors(trace(fn, x))
        assert not {"isnan", "isinf"} & set(names(graph))
        torch.testing.assert_close(tuple(run(graph, x)), fn(None, x))

    def test_mask_with_a_value_per_row_is_stored(self):
        def fn(_, x):
            return torch.where((x[:, :1] > 0.5).expand(x.shape), x, -x)

        x = torch.rand(3, 4)
        graph = speedups.quicken(trace(fn, x))
        assert names(graph).count("as_strided") == 1
        assert torch.equal(run(graph, x)[0], fn(None, x))

    def test_computed_column_is_stored(self):
        x = torch.rand(3, 4)
        graph = speedups.quicken(trace(lambda _, x: x / x.sum(1, keepdim=True) - x[:, :1], x))
        assert names(graph).count("as_strided") == 1
        assert torch.equal(run(graph, x)[0], x / x.sum(1, keepdim=True) - x[:, :1])

    def test_not_with_gradients(self):
        graph = trace(lambda _, x: x.roll(1), X.clone().requires_grad_())
        assert text(speedups.quicken(graph)) == text(graph)


class TestNumerics:
    @pytest.mark.parametrize("fn", [torch.expm1, lambda x: x.clone().expm1_()])
    def test_replaces_the_operator(self, fn):
        x = f64(3e-18, 0.4, 2)
        graph = numerics.repair(trace(lambda _, x: fn(x), x))
        assert not {"expm1", "expm1_"} & set(names(graph))
        torch.testing.assert_close(run(graph, x)[0], x.expm1(), rtol=1e-15, atol=0)

    def test_inside_a_loop(self):
        graph = trace(lambda builder, x: halving(builder, x, torch.Tensor.expm1_), X)
        assert "expm1_" not in names(numerics.repair(graph))

    def test_repair_may_decline(self):
        graph = trace(lambda _, x: x**3, X)
        assert text(numerics.repair(graph)) == text(graph)

    def test_gradient_is_the_originals(self):
        x = f64(0).requires_grad_()  # The repair of atanh has no slope there.
        graph = numerics.repair(trace(lambda _, x: x.atanh(), x))
        assert "log1p" in names(graph)
        assert torch.autograd.grad(run(graph, x)[0], x)[0] == 1


class TestFlag:
    def test_nothing_to_expect(self):
        graph = flag.gather_expectations(trace(halving, X))
        assert (graph.flagged, len(graph.block.results)) == (False, 1)

    def test_expectations_become_the_first_result(self):
        def fn(_, x):
            torch_ops.expect(x[0] > 0)
            torch_ops.expect(x[1] > 0)
            return -x

        graph = flag.gather_expectations(trace(fn, X))
        assert "expect" not in names(graph)
        flags = [bool(run(graph, f64(*x))[0]) for x in ((1, 1), (0, 1), (1, 0))]
        assert (graph.flagged, flags) == (True, [True, False, False])

    def test_loop_stops_when_its_body_fails(self):
        def fn(builder, x):
            return halving(builder, x, lambda v: torch_ops.expect(v[0] != 2))

        ok, x = run(flag.gather_expectations(trace(fn, X)), f64(4, math.inf))
        assert (bool(ok), x[0]) == (False, 1)

    def test_loop_does_not_start_after_a_failure(self):
        def fn(builder, x):
            torch_ops.expect(x[0] < 0)
            return halving(builder, x)

        ok, x = run(flag.gather_expectations(trace(fn, X)), X)
        assert (bool(ok), x.tolist()) == (False, X.tolist())

    def test_only_the_branch_that_runs_counts(self):
        def fn(builder, x):
            for bound in (3, 9):
                builder.open_block([])
                torch_ops.expect(x[0] > bound)
                builder.close_block(is_branch=True)
            return builder.close_cond(x[1] > 0, [[], []], [[], []])

        graph = flag.gather_expectations(trace(fn, X))
        assert [bool(run(graph, f64(4, sign))[0]) for sign in (1, -1)] == [True, False]

    def test_no_host_call_after_a_failure(self):
        def fn(builder, x):
            torch_ops.expect(x[0] < 0)
            return builder.host_call(0, (x,), [])

        graph = flag.gather_expectations(trace(fn, X))
        with host.recomputing(host.Link([], {})), pytest.raises(primitives.GuardFailure):
            run(graph, X)


class TestMemory:
    def test_views_of_inputs_and_of_each_other_leave_the_graph(self):
        def fn(_, x):
            y = x * 2
            return x[:1], y, y[1:], x + 1

        graph = memory.set_views_aside(trace(fn, X))
        assert names(graph) == ["mul", "add"]
        first, y, rest, other = to_function(graph.views)(X, *run(graph, X))
        assert (first.data_ptr(), rest.data_ptr()) == (X.data_ptr(), y[1:].data_ptr())
        assert other.tolist() == [5, 3]

    def test_changed_input_is_returned_instead(self):
        graph = memory.work_on_copies(trace(lambda _, x, y: x + y.mul_(2), X, X))
        x, y = f64(1, 1), f64(1, 2)
        total, new = run(graph, x, y)
        assert (graph.mutated, y.tolist()) == ((1,), [1, 2])
        assert (total.tolist(), new.tolist()) == ([3, 5], [2, 4])

    def test_gradient_through_a_changed_input(self):
        graph = trace(lambda _, x, y: y.mul_(x), X.clone().requires_grad_(), X)
        with pytest.raises(Failure, match="in place"):
            memory.work_on_copies(graph)


@pytest.mark.parametrize("fill", [torch.zeros, torch.ones])
def test_a_branch_that_makes_a_constant_array_is_predicated(fill):
    def fn(builder, x):
        sides = []
        for side in (lambda: fill(2, dtype=x.dtype), x.sin):
            builder.open_block([])
            sides.append([side()])
            builder.close_block(True)
        return builder.close_cond(x.sum() > 0, sides, [[None]] * 2)[0]

    graph = predication.predicate_branches(trace(fn, X))
    assert "cond" not in names(graph)
    assert torch.equal(run(graph, X)[0], fill(2, dtype=X.dtype))
    assert torch.equal(run(graph, -X)[0], (-X).sin())


def test_loop_drops_a_carry_that_nothing_reads():
    def with_idle_carry(builder, x):
        go, first = x.sum() > 1, x + 1
        v, _ = builder.open_block([x, first])
        v = v / 2
        return builder.close_while_loop(go, [x, first], v.sum() > 1, [v, v.exp()])[0]

    graph = trace(with_idle_carry, X)
    quicker = speedups.quicken(graph)
    assert "exp" in names(graph) and "exp" not in names(quicker)
    assert torch.equal(*run(quicker, X), *run(graph, X))


@pytest.mark.parametrize(("size", "is_stored"), [(8, False), (10_000, True)])
def test_a_costly_number_is_computed_once_for_many_elements(size, is_stored):
    x = torch.linspace(1, 2, size, dtype=torch.float64)
    graph = trace(lambda _, x: x / x.mean().sqrt() + x.sum(), x)
    quicker = speedups.quicken(graph)
    assert names(quicker).count("as_strided") == is_stored
    assert torch.equal(*run(quicker, x), *run(graph, x))

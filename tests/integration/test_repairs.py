"""Each numerical repair and each setting of Inductor has a case that is wrong without it.

A C++ compile takes seconds, so the repairs' cases share two graphs: one with the table of repairs,
and one without.
"""

import importlib
import math

import pytest
import torch
import torch._inductor.config
from support import IS_OLDEST_TORCH, NUMERICS, differences, plain_runs, run_python

from xpcompile import CompileError, xp_compile

numerics = importlib.import_module(NUMERICS)
aten, inf, nan = torch.ops.aten, math.inf, math.nan

on_pinned_torch = pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="each version of torch has its own faults"
)


def row(*values, dtype=torch.float64):
    """Long enough for vectorised code."""
    return torch.tensor(values, dtype=dtype).repeat(32)


def mask(value):
    """One whose values Inductor can work out."""
    return torch.full((5,), value)


def tensors():
    parts = torch.tensor([0.0, -0.0, 0.5, -2.0, inf, -inf, nan], dtype=torch.float64)
    return {
        "tiny": row(-3e-18),
        "tiny32": row(4e-8, dtype=torch.float32),
        "large": row(1e18),
        "huge": row(1.7e308),
        "near one": row(1 - 2e-15),
        "zeros": row(0.0, -0.0),
        "wide32": row(1.5e19, -1.5e19, dtype=torch.float32),
        "fifth": row(0.2),
        "two": row(2.0),
        "seven": row(7.0),
        "tenths": row(0.31, 0.71),
        "nan": torch.full((1, 1), nan, dtype=torch.float64),
        "lowest": row(-128, dtype=torch.int8)[0].clone(),
        "bytes": row(0, 3, dtype=torch.uint8).reshape(8, 8),
        "forty": torch.arange(80, 120, dtype=torch.uint8),
        "columns": torch.full((50_000, 20), 0.1),
        "large32": row(1e25, 3e25, dtype=torch.float32),
        "complex": torch.complex(parts.repeat_interleave(7), parts.repeat(7)),
        "complex64": torch.ones(5, dtype=torch.complex64),
        "noise": torch.rand(
            19, 21, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
        ),
    }


#: For each repaired overload, a function of that overload and of `tensors`.
CASES = {
    aten.expm1.default: lambda op, t: op(t["tiny"]),
    aten.elu.default: lambda op, t: op(t["tiny"]),
    aten.celu.default: lambda op, t: op(t["tiny"], 2.0),
    aten.atanh.default: lambda op, t: op(t["tiny"]),
    aten.acosh.default: lambda op, t: op(t["huge"]),
    aten.asinh.default: lambda op, t: op(t["huge"]),
    aten.erf.default: lambda op, t: op(t["tiny32"]),
    aten.erfinv.default: lambda op, t: op(t["near one"]),
    aten.fmod.Tensor: lambda op, t: op(t["huge"][:7], t["fifth"][:7]),
    aten.fmod.Scalar: lambda op, t: op(t["huge"][:7], 0.2),
    aten.remainder.Tensor: lambda op, t: op(t["large"], t["seven"]),
    aten.remainder.Scalar: lambda op, t: op(t["large"], 7),
    aten.remainder.Scalar_Tensor: lambda op, t: op(1e18, t["seven"]),
    aten.floor_divide.default: lambda op, t: op(t["two"], t["fifth"]),
    aten.floor_divide.Scalar: lambda op, t: op(t["two"], 0.2),
    aten.div.Tensor_mode: lambda op, t: op(t["two"], t["fifth"], rounding_mode="floor"),
    aten.div.Scalar_mode: lambda op, t: op(t["two"], 0.2, rounding_mode="floor"),
    aten.pow.Tensor_Scalar: lambda op, t: op(t["zeros"], -0.5),
    aten.eq.Tensor: lambda op, t: op(mask(True), mask(False)),
    aten.ne.Tensor: lambda op, t: op(mask(True), mask(False)),
    aten.eq.Scalar: lambda op, t: op(mask(True), False),
    aten.ne.Scalar: lambda op, t: op(mask(True), False),
    aten.ldexp.Tensor: lambda op, t: op(t["tiny32"], t["two"] * 100),
    aten.arange.default: lambda op, t: (op(6) % 3).bool().double(),
    aten.arange.start: lambda op, t: (op(1, 6) % 3).bool().double(),
    aten.arange.start_step: lambda op, t: op(0, 900, 100).byte().double(),
    aten.abs.default: lambda op, t: op(t["lowest"]).double(),
    aten.addcmul.default: lambda op, t: op(t["two"], t["huge"], t["two"], value=0.125),
    aten.addcdiv.default: lambda op, t: op(t["two"], t["huge"], t["fifth"], value=0.125),
    aten.addmm.default: lambda op, t: op(t["nan"], t["two"][None, :6], t["two"][:6, None], beta=0),
    aten.clamp.default: lambda op, t: op(t["zeros"], 0, 1),
    aten.clamp_min.default: lambda op, t: op(t["zeros"], 0),
    aten.clamp_max.default: lambda op, t: op(t["zeros"], 0),
    aten.round.decimals: lambda op, t: op(t["tenths"], decimals=1) == 0.3,
    aten._to_copy.default: lambda op, t: op(t["fifth"], dtype=torch.float32).double(),
    aten.add.Tensor: lambda op, t: op(t["complex64"], t["complex"][16]),
    aten.sgn.default: lambda op, t: op(t["complex"]),
    aten.logaddexp.default: lambda op, t: op(t["complex"][:, None], t["complex"]),
    aten.nan_to_num.default: lambda op, t: op(t["complex"], 2.0),
    aten.sum.default: lambda op, t: op(t["columns"]),
    aten.mean.default: lambda op, t: op(t["columns"]),
    aten.sum.dim_IntList: lambda op, t: op(t["columns"], [0]),
    aten.mean.dim: lambda op, t: op(t["columns"], [0]),
    aten.nansum.default: lambda op, t: op(t["columns"], [0]),
    aten.var.correction: lambda op, t: op(t["wide32"], [0]),
    aten.var_mean.correction: lambda op, t: op(t["wide32"], [0])[0],
    aten.std.correction: lambda op, t: op(t["large32"], [0]),
    aten.std_mean.correction: lambda op, t: op(t["large32"], [0])[0],
    aten.argmax.default: lambda op, t: op(t["noise"].T.abs()),
    aten.argmin.default: lambda op, t: op(t["noise"].T.abs()),
    aten.amax.default: lambda op, t: op(-t["forty"].char()),
    aten.amin.default: lambda op, t: op(t["forty"]),
    aten.aminmax.default: lambda op, t: op(t["forty"])[0],
    aten.max.dim: lambda op, t: op(t["noise"] > 0.5, 1)[0],
    aten.min.dim: lambda op, t: op(t["noise"] > 0.5, 1)[0],
    aten.max.default: lambda op, t: op(t["noise"] > 0.5),
    aten.min.default: lambda op, t: op(t["noise"] > 0.5),
    aten.bmm.default: lambda op, t: op(t["bytes"][None].int(), t["bytes"][None, :, :1].int()),
    aten.any.default: lambda op, t: op(t["bytes"]),
    aten.any.dim: lambda op, t: op(t["bytes"], 1),
    aten.any.dims: lambda op, t: op(t["bytes"], [0, 1]),
}

#: Here eager torch may be the less accurate, so each has the exact result for `TERMS` beside it.
TERMS = torch.full((400_000,), 0.1, dtype=torch.float64)
LONG_SUMS = {
    aten.dot.default: (lambda op, x: op(x, x), 0.1 * 0.1 * len(TERMS)),
    aten.vdot.default: (lambda op, x: op(x, x), 0.1 * 0.1 * len(TERMS)),
    aten.mv.default: (lambda op, x: op(x[None], x), 0.1 * 0.1 * len(TERMS)),
    aten.linalg_vector_norm.default: (lambda op, x: op(x, 1), 0.1 * len(TERMS)),
    aten.logsumexp.default: (
        lambda op, x: op(torch.cat([x, x[:1] * 10]), [0]),
        math.log(math.exp(0.1) * len(TERMS) + math.e),
    ),
}

#: Without the repair, these do not compile. Each needs a graph of its own to show that.
DO_NOT_COMPILE = [
    aten.eq.Tensor,
    aten.eq.Scalar,
    aten.ne.Tensor,
    aten.ne.Scalar,
    aten.nan_to_num.default,
    aten.max.dim,
    aten.min.dim,
    aten.max.default,
    aten.min.default,
]

#: Why a case may be right without its repair.
NOT_ALWAYS_WRONG = {
    aten.asinh.default: "only torch 2.11 needs it",
    aten._to_copy.default: "torch 2.11 needs it; on 2.13 it depends on the compiler and CPU",
    **dict.fromkeys(
        (aten.amax.default, aten.amin.default, aten.aminmax.default),
        "it depends on the width of the processor's vectors",
    ),
}


def results(ops, t):
    return [CASES[op](op, t) for op in ops]


def on_inductor(fn, *args):
    compiled = xp_compile(fn, strict=True)
    for _ in range(3):
        before = plain_runs(compiled)
        torch.default_generator.manual_seed(0)
        result = compiled(*args)
        if plain_runs(compiled) == before:
            return result
    raise AssertionError("No graph has run.")


def is_right(got, want):
    return (got.dtype, got.shape) == (want.dtype, want.shape) and not (
        differences(got, want, 16).any()
    )


def rightness(ops):
    """For each overload, whether Inductor gets its case right."""
    got, want = on_inductor(lambda t: results(ops, t), tensors()), results(ops, tensors())
    return dict(zip(ops, map(is_right, got, want), strict=True))


def remove_repairs(monkeypatch):
    for op in list(numerics.REPAIRS):
        monkeypatch.delitem(numerics.REPAIRS, op)


def test_every_repair_and_setting_has_a_case():
    # Those for Triton have their cases in test_cuda_arithmetic.py.
    for_cpu = (
        op for op, x in numerics.REPAIRS.items() if "triton" not in getattr(x, "func", x).__module__
    )
    assert set(map(str, for_cpu)) == set(map(str, CASES | LONG_SUMS))
    assert numerics.INDUCTOR_SETTINGS.keys() == SETTING_CASES.keys()


def test_remainder_of_constants():
    def fn(x):
        return x + torch.full((5,), -2.5) % 2

    assert torch.equal(on_inductor(fn, torch.ones(5)), fn(torch.ones(5)))


def test_right_with_the_repairs():
    assert [str(op) for op, right in rightness(list(CASES)).items() if not right] == []


def inexact_sums():
    got = on_inductor(lambda x: [case(op, x) for op, (case, _) in LONG_SUMS.items()], TERMS)
    pairs = zip(LONG_SUMS.items(), got, strict=True)
    return [op for (op, (_, exact)), y in pairs if abs(y / exact - 1) > 4e-15]


def test_long_sums_with_the_repairs():
    assert inexact_sums() == []


@on_pinned_torch
@pytest.mark.slow
def test_long_sums_without_the_repairs(monkeypatch):
    remove_repairs(monkeypatch)
    assert inexact_sums() == list(LONG_SUMS)


@on_pinned_torch
@pytest.mark.slow
def test_wrong_without_the_repairs(monkeypatch):
    remove_repairs(monkeypatch)
    ops = [op for op in CASES if op not in (*DO_NOT_COMPILE, *NOT_ALWAYS_WRONG)]
    assert [str(op) for op, right in rightness(ops).items() if right] == []


@on_pinned_torch
@pytest.mark.parametrize("op", DO_NOT_COMPILE, ids=str)
@pytest.mark.slow
def test_no_graph_without_the_repair(op, monkeypatch):
    monkeypatch.delitem(numerics.REPAIRS, op)
    with pytest.raises(CompileError, match="the backend failed"):
        rightness([op])


@on_pinned_torch
@pytest.mark.slow
def test_failure_in_code_generation_leaves_one_warning(tmp_path):
    program = """
        import logging, torch, xpcompile
        from xpcompile._core.passes.numerics import REPAIRS
        logging.basicConfig()
        REPAIRS.clear()
        mask = lambda fill: torch.full((64,), fill)
        f = xpcompile.xp_compile(lambda x: x + (mask(True) == mask(False)), when="first")
        assert [f(torch.ones(64))[0].item() for _ in range(4)] == [1] * 4
    """
    (temporary := tmp_path / "tmp").mkdir()
    done = run_python(program, TMPDIR=str(temporary), TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "own"))
    assert "the backend failed" in done.stderr
    assert (done.stderr.count("Warning"), done.stdout) == (1, "")
    assert len(done.stderr.splitlines()) < 6, done.stderr
    assert [x.name for x in temporary.glob("tmp*")] == []


SETTING_CASES = {
    "joint_graph_constant_folding": lambda t: (t["nan"] * 0).isnan(),
    "pattern_matcher": lambda t: ((t["noise"] + 1e9) * 3.3).softmax(1),
    "emulate_precision_casts": lambda t: (t["noise"].bfloat16() * 3 + 1).float(),
    "fallback_random": lambda t: torch.rand_like(t["two"]),
    "cpp.enable_unsafe_math_opt_flag": lambda t: (t["seven"] + t["large"]) - t["large"],
    "cpp.enable_floating_point_contract_flag": lambda t: t["noise"] * 0.1 - t["noise"] / 10,
    "cpp.use_decompose_tanh": lambda t: t["tiny32"].tanh(),
}

#: What a user may have turned on.
USER_SETTINGS = {
    "cpp.enable_unsafe_math_opt_flag": True,
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.use_decompose_tanh": True,
}


def rightness_of_settings(names):
    def fn(t):
        return [SETTING_CASES[name](t) for name in names]

    with torch._inductor.config.patch(USER_SETTINGS):
        got = on_inductor(fn, tensors())
    torch.default_generator.manual_seed(0)
    return dict(zip(names, map(is_right, got, fn(tensors())), strict=True))


def test_right_with_the_settings():
    wrong = [
        name for name, right in rightness_of_settings(list(SETTING_CASES)).items() if not right
    ]
    assert wrong == (["emulate_precision_casts"] if IS_OLDEST_TORCH else [])  # The manual says so.


@on_pinned_torch
@pytest.mark.parametrize("name", SETTING_CASES)
@pytest.mark.slow
def test_wrong_without_the_setting(name, monkeypatch):
    if "contract" in name and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this CPU has no fused multiply-add")
    monkeypatch.delitem(numerics.INDUCTOR_SETTINGS, name)
    assert rightness_of_settings([name]) == {name: False}

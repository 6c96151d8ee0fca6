"""Compiled maths against plain maths, by relative error with no absolute slack.

A C++ compile takes seconds, so each function here returns many named results from one graph.
"""

import math
import statistics

import array_api_compat.torch as plain_xp
import mpmath
import pytest
import torch
from support import differences
from torch.nn import functional

from xpcompile import xp_compile

inf, nan = math.inf, math.nan

floats = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def warm_call(fn, *args):
    compiled = xp_compile(fn, strict=True)
    compiled(*args)
    compiled(*args)
    return compiled(*args)


def assert_same(got, want, ulps=16):
    assert got.keys() == want.keys()
    faults = []
    for name, right in want.items():
        value = got[name]
        if (value.dtype, value.shape) != (right.dtype, right.shape):
            faults.append(f"{name}: {value.dtype} {value.shape}, not {right.dtype} {right.shape}")
        elif (wrong := differences(value, right, ulps)).any():
            faults.append(f"{name}: {value[wrong][:3].tolist()}, not {right[wrong][:3].tolist()}")
    assert not faults, "\n".join(faults)


def assert_matches_plain(fn, *args, ulps=16):
    assert_same(warm_call(fn, *args), fn(*args, xp=plain_xp), ulps)


def edge_values(dtype):
    """An odd number of values, so that vectorised code has a tail."""
    info = torch.finfo(dtype)
    small = [0.0, info.tiny / 8, info.tiny, 3e-18, 4e-8, 1e-3, 0.2, 0.31, 0.49, 0.51]
    near_one = [1 - 9 * info.eps, 1 - info.eps / 2, 1.0, 1 + info.eps]
    large = [2.0, 2.5, 7.0, 80.0, 1e9, 1e18, 4 * math.sqrt(info.max), info.max, inf]
    sizes = small + near_one + large
    return torch.tensor([*sizes, *(-size for size in sizes), nan], dtype=dtype)


def all_pairs(values):
    return values.repeat_interleave(len(values)), values.repeat(len(values))


def noise(*shape, dtype=torch.float64):
    return torch.rand(shape, dtype=dtype, generator=torch.Generator().manual_seed(0)) + 0.5


UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite isinf isnan
    log log1p log2 log10 negative reciprocal round sign signbit sin sinh square sqrt tan tanh trunc
"""
SPECIAL = """entr erf erfc erfcx erfinv exp2 expit gammaln i0 i0e i1 i1e log_ndtr logit ndtr ndtri
    psi sinc
"""
BINARY = """add atan2 copysign divide equal floor_divide greater hypot logaddexp multiply
    nextafter pow remainder subtract
"""


@floats
def test_unary_functions(dtype):
    def unary(x, *, xp):
        return {name: getattr(xp, name)(x) for name in UNARY.split()} | {
            "elu": functional.elu(x),
            "selu": functional.selu(x),
            "celu": functional.celu(x, 2.0),
        }

    assert_matches_plain(unary, edge_values(dtype))


@floats
def test_special_functions(dtype):
    def special(x, *, xp):
        return {name: getattr(torch.special, name)(x) for name in SPECIAL.split()}

    values = edge_values(dtype)
    # Eager `ndtr` is `(1 + erf) / 2`, which magnifies the last bit of `erf` in the left tail.
    assert_matches_plain(special, values[(values > -2) | (values < -10) | values.isnan()])


@floats
def test_binary_functions(dtype):
    def binary(x, y, *, xp):
        return {name: getattr(xp, name)(x, y) for name in BINARY.split()} | {
            # The standard leaves open which of 0 and -0 is the greater. Adding 0 drops the sign.
            "maximum": xp.maximum(x, y) + 0,
            "minimum": xp.minimum(x, y) + 0,
            "xlogy": torch.special.xlogy(x, y),
            "div floor": x.div(y, rounding_mode="floor"),
            "div trunc": x.div(y, rounding_mode="trunc"),
            "addcdiv": torch.zeros_like(x).addcdiv(x, y, value=0.125).abs(),
            "addcmul": torch.zeros_like(x).addcmul(x, y, value=0.125).abs(),
        }

    assert_matches_plain(binary, *all_pairs(edge_values(dtype)))


@floats
def test_python_scalar_operands(dtype):
    def with_scalars(x, *, xp):
        return {
            "x * 0": x * 0,
            "x * zeros": x * xp.zeros_like(x),
            "x + 0": x + 0,
            "x - x": x - x,
            "x / 3": x / 3,
            "x % 7": x % 7,
            "x % -inf": x % -inf,
            "x % 0.2": x % 0.2,
            "7 % x": 7 % x,
            "x // 0.2": x // 0.2,
            "x // 1": x // 1,
            "2 // x": 2 // x,
            "x ** -0.5": x**-0.5,
            "x ** 0.5": x**0.5,
            "x ** 3": x**3,
            "2 ** x": 2**x,
            "clamp": x.clamp(0, 1),
            "clamp_min": x.clamp_min(0),
            "clamp_max": x.clamp_max(0),
            "round": x.round(decimals=1) == 0.3,
            "round to tens": x.round(decimals=-1),
            "through float32": x.float().to(x.dtype),
            "through float16": x.half().to(x.dtype),
            "through bfloat16": x.bfloat16().to(x.dtype),
            "shifted by max": x[:20] * 3 - xp.max(x[:20] * 3, axis=0, keepdims=True),
        }

    assert_matches_plain(with_scalars, edge_values(dtype))


def test_hard_values_against_mpmath():
    points = {"expm1": 3e-18, "atanh": 3e-18, "acosh": 1e180, "asinh": 1e180, "erfinv": 1 - 2e-15}

    def at_points(x):
        return {name: getattr(torch, name)(x[row]) for row, name in enumerate(points)}

    def filled(value):
        return torch.full((32,), float(value), dtype=torch.float64)

    with mpmath.workdps(50):
        exact = {name: filled(getattr(mpmath, name)(x)) for name, x in points.items()}
    assert_same(warm_call(at_points, torch.stack([filled(x) for x in points.values()])), exact, 4)


def test_short_and_zero_dimensional_arrays():
    def short(x, scalar, byte, *, xp):
        return {
            "fmod": x.fmod(0.2),
            "fmod by array": x.fmod(x.flip(0)),
            "remainder": x % 0.2,
            "0-d remainder": scalar % 7,
            "0-d divisor": x.float() // scalar,
            "0-d expm1": xp.expm1(scalar),
            "0-d sum": xp.sum(scalar * -0.0),
            "0-d abs": xp.abs(byte).float(),
            "beta=0": torch.addmm(x[None, :1] * nan, x[None, 1:], x[1:, None], beta=0),
        }

    x = torch.tensor([1.7e308, 2.0, -3.0, 1e18, 5.0, 6.0, 1e-9], dtype=torch.float64)
    assert_matches_plain(short, x, x[1] / 10, torch.tensor(-128, dtype=torch.int8))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="fused half precision keeps extra digits")
def test_half_precision_rounds_at_each_step():
    def steps(x, *, xp):
        return {"steps": (x * 3 + 1).float()}

    assert_matches_plain(steps, noise(37, dtype=torch.bfloat16))


def test_results_do_not_alias_the_input():
    def identities(x, *, xp):
        return {"add": x + xp.zeros_like(x), "multiply": x * xp.ones_like(x), "power": x**1}

    x = noise(32)
    for result in warm_call(identities, x).values():
        result[0] = 9
    assert torch.equal(x, noise(32))


def test_integers_at_their_limits():
    def integers(x, y, *, xp):
        return {
            "wraps": x + y > x,
            "product": x * y,
            "shifts": (x << y) ^ (x >> y),
            "x % -7": x % -7,
            "x // -7": x // -7,
            "x % 0.3": x % 0.3,
            "x // 0.2": x // 0.2,
            "erf": torch.erf(x),
        }

    info = torch.iinfo(torch.int64)
    values = torch.tensor([0, 1, -1, 7, -7, 63, 64, info.max, info.min])
    assert_matches_plain(integers, *all_pairs(values))


def test_positions_among_integers_at_their_limit():
    def positions(*arrays, xp):
        return {f"{x.dtype} {x.shape}": xp.argmax(x, axis=-1) for x in arrays}

    # The wrong index varies from run to run, and may happen to be the right one.
    arrays = [
        torch.full(shape, torch.iinfo(dtype).min, dtype=dtype)
        for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32)
        for shape in ((36, 9), (4, 100), (324,))
    ]
    assert_matches_plain(positions, *arrays)


def test_reductions_of_masks():
    def reductions(x, byte, *, xp):
        return {
            "max": (x > 1).max(),
            "max by row": (x > 1).max(1).values,
            "any": byte.any(),
            "any by row": byte.any(1),
        }

    assert_matches_plain(reductions, noise(19, 21), noise(19, 21).to(torch.uint8))


def awkward_rows(dtype):
    info = torch.finfo(dtype)
    row = noise(37, dtype=dtype)
    scaled = [row * scale for scale in (1, info.tiny**0.66, info.max**0.66, -inf)]
    equal = [torch.full_like(row, value) for value in (0.1, 1e10 / 3, -0.0)]
    spoilt = [row.index_fill(0, torch.tensor([1, 35]), value) for value in (inf, -inf, nan)]
    return torch.stack(scaled + equal + spoilt)


@floats
def test_reductions(dtype):
    names = "sum prod mean var std max min argmax argmin any all cumulative_sum sort"

    def reductions(x, *, xp):
        return {name: getattr(xp, name)(x, axis=1) for name in names.split()} | {
            "short sum": xp.sum(x[:, :3], axis=1),
            "short mean": xp.mean(x[:, :3], axis=1),
            "std of all": xp.std(x[1], correction=1),
            "var_mean": torch.stack(torch.var_mean(x[:3], 1, keepdim=True)),
            "std_mean": torch.stack(torch.std_mean(x[:3], 1)),
            "norm": xp.linalg.vector_norm(x, axis=1),
            "logsumexp": x.logsumexp(1),
            "softmax": x.softmax(1),
            "log_softmax": x.log_softmax(1),
        }

    assert_matches_plain(reductions, awkward_rows(dtype))


def test_long_reductions_keep_their_digits():
    def long(x, offset):
        return {
            "sum": x.sum(),
            "mean": x.mean(),
            "nansum": x.nansum(),
            "column sums": x.sum(0),
            "column means": x.mean(0),
            "var": offset.var(),
        }

    x, offset = torch.full((50_000, 20), 0.1), noise(101) + 1e9
    exact = {name: value.float() for name, value in long(x.double(), offset).items()}
    exact["var"] = offset.new_tensor(statistics.variance(offset.tolist()))
    assert_same(warm_call(long, x, offset), exact, 4)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex(dtype):
    def complex_maths(z, m, conjugated, *, xp):
        return {
            "add": z[:, None] + z,
            "sgn": z.sgn(),
            "logaddexp": torch.logaddexp(z[:, None], z),
            "nan_to_num": z.nan_to_num(nan=2.0),
            "expm1": xp.expm1(z),
            "transposed": m + m.mT,
            "conjugate view": m.conj() + m,
            "conjugate input": conjugated + m,
            "its imaginary part": conjugated.imag * 2,
            "empty": m[:0] + m[:0],
            "0-d": m[0, 0] + m[1, 1],
            "wider 0-d": m + m[0, 0].to(torch.complex128),
            "std": m.std(0),
        }

    parts = torch.tensor([0.0, -0.0, 0.5, -2.0, inf, -inf, nan], dtype=dtype.to_real())
    m = noise(5, 5, dtype=dtype)
    assert_matches_plain(complex_maths, torch.complex(*all_pairs(parts)), m, m.clone().conj())

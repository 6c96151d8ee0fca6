"""Where Triton's arithmetic differs from eager torch's, a graph must not."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import warm

import xpcompile


@pytest.fixture(autouse=True)
def _on_cuda(device):
    if device != "cuda":
        pytest.skip("needs --device cuda")


def assert_exact(fn, *args, rtol=0.0):
    fast = xpcompile.xp_compile(fn, strict=True)
    torch.testing.assert_close(warm(fast, *args), fn(*args), rtol=rtol, atol=0, equal_nan=True)
    assert xpcompile.stats(fast).compiled_calls


def test_whole_quotients_stay_whole():
    def bins(a, b):
        return (a / b).floor(), (a / b).long(), a // b, a % b, a.div(b, rounding_mode="trunc")

    widths = torch.arange(1.0, 2001)[:, None]
    assert_exact(bins, widths * torch.arange(1, 200), widths)


def test_subnormal_numbers_are_not_flushed():
    def tails(x):
        return x.log(), x.sqrt(), x.rsqrt(), x.ceil(), x.log1p(), x.expm1(), x / (x + x)

    assert_exact(tails, torch.tensor([1e-39, 1e-42, 1e-44, 3.0]), rtol=1e-4)


def test_a_product_is_rounded_before_a_sum():
    a, b = torch.rand(2, 1000) + 1
    assert_exact(lambda a, b, c, d: (a * b - c * d).sqrt(), a, b, a.clone(), b.clone())


@pytest.mark.parametrize("length", [5, 100])
def test_a_sort_orders_ties_and_nan_as_eager_does(length):
    x = torch.randint(3, (16, length)).float()
    x[0, 1], x[1, 2], x[2, 0] = math.nan, -math.nan, math.inf
    assert_exact(lambda x: (x.argsort(descending=True), *x.sort(), x.argmax(1)), x)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_shifts_by_any_count(dtype):
    def shifts(x, n):
        left, right = x.clone(), x.clone()
        left <<= n
        right >>= n
        return x << n, x >> n, x << 3, x >> 70, left, right, (2**62 + 1) >> n.long()

    assert_exact(shifts, torch.randint(-9, 9, (4, 73), dtype=dtype), torch.arange(-3, 70).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_special_values(dtype):
    x = torch.tensor([-math.inf, -0.0, 0.0, 1.0, math.inf, math.nan], dtype=dtype)
    assert_exact(lambda x: (x.signbit(), x.i0(), torch.special.i1(x)), x)


def test_a_search_places_nan_last():
    def searches(rows, x):
        order = rows.flip(0).argsort()
        return (
            torch.searchsorted(rows, x),
            torch.searchsorted(rows, x, side="right", out_int32=True),
            torch.searchsorted(rows.flip(0), x, sorter=order),
            torch.searchsorted(rows, math.nan),
            torch.bucketize(x, rows, right=True),
        )

    rows = torch.tensor([0.0, 1.0, 1.0, 2.0, math.inf, math.nan])
    assert_exact(searches, rows, torch.tensor([math.nan, 1.0, 3.0, -1.0, math.inf]))


def test_a_sixth_is_rounded_as_in_eager():
    assert_exact(lambda x: (F.hardsigmoid(x), F.hardswish(x)), torch.randn(50).double())


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + torch.linspace(4.3, 1, 4, dtype=torch.int64),
        lambda x: F.max_pool2d(x[None], 2),
        lambda x: F.nll_loss(x, torch.arange(4), weight=x[0]),
    ],
)
def test_what_has_no_repair_runs_plain(fn):
    with pytest.raises(xpcompile.CompileError, match="on a GPU"):
        warm(xpcompile.xp_compile(fn, strict=True), torch.rand(4, 4))


def test_a_negated_zero_has_its_sign():
    assert_exact(lambda x: (1 / -x, 1 / -x.double()), torch.tensor([0.0, -0.0, 1.0]))


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_constant_zero_has_its_sign(zero):
    fast = xpcompile.xp_compile(lambda x: 1 / (x * zero), when="first")
    assert warm(fast, torch.ones(1)).item() == math.copysign(math.inf, zero)

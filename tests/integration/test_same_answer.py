"""Inputs that plain torch.compile gets wrong, on Inductor and on both routes."""

import collections
import math

import pytest
import torch
from support import Counter, assert_same, assert_whole, plain, rand, warm
from torch.autograd import forward_ad

import xpcompile
from xpcompile import FallbackWarning, xp_compile

inf, nan = math.inf, math.nan


def f64(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.main_path
def test_changing_float_shares_a_graph(tracer_only):

    def fn(x, c, *, xp):
        return (
            x * c + x ** (c + 1),
            xp.full_like(x, c),
            xp.clip(x, max=c),
            xp.where(x > c, x, c),
            c / x - max(c, 7.5),
            xp.astype(x, xp.int64) * c,
            xp.astype(x, xp.float32).sum() * c,
            xp.asarray(c),
            c * 2,
        )

    compiled, x = xp_compile(fn, strict=True), f64(2, 3.5, 0.1)
    for c in (1.0, 2.0, 3.0, 4.0, 0.1):
        assert_same(warm(compiled, x, c), plain(compiled, x, c))
    assert xpcompile.stats(compiled).compiles <= 3


FLOAT_USES = {
    "rtol": lambda x, t: torch.linalg.pinv(torch.diag(x) * t, rtol=t / 10),
    "order": lambda x, t: torch.linalg.vector_norm(x, ord=t),
    "math": lambda x, t: x * math.exp(t) + math.floor(t) + round(t, 1) + t % 0.7 + t**0.5,
    "branch": lambda x, t: x + 1 if t > 1.5 else x * t,
    "alpha": lambda x, t: torch.add(x, x, alpha=t) + torch.linspace(0, t, 2),
    "item": lambda x, t: x * (x.sum().item() / t),
}


@pytest.mark.parametrize("use", FLOAT_USES)
def test_float_is_never_stale(use):
    fn, x = FLOAT_USES[use], f64(2, 1)
    compiled = xp_compile(
        fn, strict=True, torch={"backend": "inductor" if use == "rtol" else "aot_eager"}
    )
    for t in (1.0, 2.0, 8.0, math.nextafter(8.0, 9), 1.0):
        assert_same(warm(compiled, x, t), fn(x, t), rtol=1e-14)


def test_special_floats(route):
    def fn(x, s):
        return 1 / (x * s)

    compiled = xp_compile(fn, strict=True)
    for s in (0.0, -0.0, 2.0, 3.0, -0.0, 0.0, inf, nan, 1e-320):
        assert_same(warm(compiled, f64(1), s), fn(f64(1), s))


def test_python_errors_of_float_arithmetic(counter):
    fn = counter.compile(lambda x, t: x * (1 / t) * math.sqrt(t))
    for t in (1.0, 2.0, 3.0):
        fn(rand(2), t)
    with pytest.raises(ZeroDivisionError):
        fn(rand(2), 0.0)
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        fn(rand(2), -1.0)


def test_equal_numbers_of_other_types(counter, route):
    fn, x = counter.compile(lambda x, c: x * c), torch.ones(2, dtype=torch.bool)
    for c in (True, 1, 1.0, 1 + 0j):
        assert_same(warm(fn, x, c), x * c)


def sharing(tensors):
    return [
        [a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a in tensors]
        for b in tensors
    ]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_results_share_memory_as_in_the_plain_call(route, requires_grad):
    def fn(x):
        y = x * 2
        copies = x + torch.zeros_like(x), x * torch.ones_like(x), x.clone(), x + 0, x * 1, x * 2
        return *copies, y, y[1:], (y.detach() if requires_grad else y).clone(), x[:1], x, x * 0

    x = f64(nan, inf, 1).requires_grad_(requires_grad)
    actual, expected = warm(xp_compile(fn, strict=True), x), fn(x)
    assert_same(actual, expected)
    assert sharing([x, *actual]) == sharing([x, *expected])
    assert actual[-2] is x


def test_overlapping_arguments(route):
    def fn(a, b):
        a += 1
        return b * 2

    compiled = xp_compile(fn, strict=True)
    warm(compiled, rand(3), rand(3))
    for _ in range(4):
        x, y = f64(1, 2, 3, 4), f64(1, 2, 3, 4)
        assert_same((compiled(x[:3], x[1:]), x), (fn(y[:3], y[1:]), y))


@pytest.mark.parametrize("with_loop", [False, True])
def test_arguments_are_read_before_they_are_overwritten(with_loop):
    def fn(a, b, v):
        if with_loop:
            a[:], b[:] = xpcompile.fori_loop(0, 2, lambda i, a, b: (a + b, b), (a, b))
        kept = a.clone()
        a[:] = b
        b[:] = kept
        v[1:] = v[:-1].clone()

    actual, expected = ([f64(1, 2), f64(3, 4), f64(1, 2, 3, 4, 5, 6)[::2]] for _ in range(2))
    xp_compile(fn, strict=True)(*actual)
    fn(*expected)
    assert_same(actual, expected)


def test_hooks_added_later(counter):
    layer, x = torch.nn.Linear(2, 1), torch.ones(2)
    fn = counter.compile(lambda x: layer(x))
    for register in (
        layer.register_forward_hook,
        torch.nn.modules.module.register_module_forward_hook,
    ):
        warm(fn, x)
        with register(lambda module, args, output: output * 0):
            assert plain(fn, x) == 0
            assert fn(x) == 0


def test_deque_with_a_maximum_length(counter):
    recent = collections.deque(maxlen=2)
    fn = counter.compile(lambda x: recent.append(x * 2) or sum(recent), strict=False)
    with pytest.warns(FallbackWarning, match="changes recent"):
        assert [fn(f64(i)).item() for i in range(5)] == [0, 2, 6, 10, 14]


def test_variance_does_not_fix_the_length(counter):
    fn = counter.compile(lambda x, xp: xp.std(x, axis=0))
    for n in range(3, 9):
        fn(rand(n))
    assert (len(counter.graphs), counter.runs) == (2, 3)


def test_conjugate_and_strided_arguments(route):
    def fn(z):
        return z * 2 + z.conj(), z.imag * 3

    compiled, z = xp_compile(fn, strict=True), rand(3, 3, dtype=torch.complex128)
    for x in (z, z.conj(), z.mT, z[:1].expand(3, 3)):
        assert_same(warm(compiled, x), fn(x))


def test_errors_that_depend_on_data(route):
    def fn(x, i, a):
        return x[i], x.gather(0, i), 7 // i, torch.linalg.inv(a)

    compiled, x, eye = xp_compile(fn, strict=True), rand(4), torch.eye(2)
    good = torch.ones(100_000, dtype=torch.int64)
    warm(compiled, x, good, eye)
    for arguments in ((x, good * 9, eye), (x, -good, eye), (x, good * 0, eye), (x, good, eye * 0)):
        with pytest.raises((IndexError, RuntimeError)) as expected:
            fn(*arguments)
        with pytest.raises(expected.type) as actual:
            compiled(*arguments)
        assert str(actual.value) == str(expected.value)


def test_random_numbers_follow_the_seed():
    def fn(x):
        torch.rand(2)
        xpcompile.check(x.sum() > 0, "negative", UserWarning)
        return x + torch.randn_like(x), torch.rand(3)

    compiled = xp_compile(fn, strict=True)

    def run(f):
        torch.manual_seed(0)
        results = [f(f64(1, 2)), f(f64(1, 2))]
        with pytest.warns(UserWarning, match="negative"):
            return [*results, f(f64(-1, -2)), torch.rand(1)]

    assert_same(run(compiled), run(fn))


def cube(x):
    return torch.sum(x**3)


def test_higher_derivatives(route):
    compiled, x = xp_compile(cube, strict=True), f64(2).requires_grad_()
    warm(compiled, x)
    assert torch.autograd.functional.hessian(compiled, x).item() == 12
    assert torch.autograd.gradgradcheck(compiled, x)
    assert xpcompile.stats(compiled).compiles == 1


def test_unused_result_sends_no_gradient(route):
    compiled = xp_compile(lambda x, y: (x * 2, torch.sqrt(x) + y), strict=True)
    x, y = f64(0).requires_grad_(), f64(1).requires_grad_()
    warm(compiled, x, y)[0].sum().backward()
    assert (x.grad.item(), y.grad) == (2, None)


def test_gradient_of_a_repaired_operation():
    def fn(x):
        return torch.expm1(x) + x.std() + x % 0.3

    assert torch.autograd.gradcheck(xp_compile(fn, strict=True), rand(4).requires_grad_())


def test_no_grad_inside(counter, route):
    def fn(x):
        with torch.no_grad():
            scale = x.abs().max()
        return x * scale * x.detach()

    x = f64(1, 2).requires_grad_()
    assert torch.autograd.grad(warm(counter.compile(fn), x).sum(), x)[0].tolist() == [2, 4]


def test_custom_function_keeps_its_gradient(counter):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: -grad)

    fn, x = counter.compile(lambda x: Reversed.apply(x).sum(), strict=False), f64(1)
    warm(fn, x)
    assert_whole(counter, fn, x)
    with pytest.warns(FallbackWarning, match="autograd.Function"):
        assert torch.autograd.grad(warm(fn, x.requires_grad_()), x)[0] == -1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_forward_mode_and_transforms(counter, route):
    fn, x = counter.compile(cube, strict=False), f64(2)
    warm(fn, x)
    with pytest.warns(FallbackWarning, match="forward-mode"), forward_ad.dual_level():
        assert forward_ad.unpack_dual(fn(forward_ad.make_dual(x, f64(1)))).tangent == 12
    with pytest.warns(FallbackWarning, match="torch.func"):
        assert torch.func.vmap(fn)(f64([1], [2])).tolist() == [1, 8]
    assert torch.func.grad(fn)(x) == 12
    assert torch.func.jvp(fn, (x,), (f64(1),))[1] == 12
    assert_whole(counter, fn, x)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_argument(counter, route):
    fn, a, x = counter.compile(lambda a, x: a @ x, strict=False), rand(3, 3), rand(3)
    warm(fn, a, x)
    with pytest.warns(FallbackWarning, match="sparse"):
        assert_same(warm(fn, a.to_sparse_csr(), x), a @ x)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8)
        self.last = torch.nn.Linear(8, 1)

    def forward(self, x, *, xp):
        return self.last(xp.tanh(self.norm(self.first(x))))


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.main_path
def test_training(backend, route):
    if (backend, route) == ("inductor", "trace"):
        pytest.skip("Both routes hand Inductor the same graph.")
    counter = Counter(backend)

    class Compiled(Network):
        forward = xp_compile(
            Network.forward, **(counter.options if backend != "inductor" else {"strict": True})
        )

    def train():
        torch.manual_seed(0)
        model, x = Compiled(), torch.randn(16, 4)
        optimiser, history = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(4):
            optimiser.zero_grad()
            model.train()(x).square().mean().backward()
            optimiser.step()
            for context in (torch.no_grad(), torch.inference_mode()):
                with context:
                    history.append(model.eval()(x))
            with torch.autocast("cpu", dtype=torch.bfloat16):
                low = model(x)
            history.append((low.dtype, low.requires_grad, history[-1].is_inference()))
            torch.testing.assert_close(low.float(), history[-2], atol=0.05, rtol=0.05)
        return history, dict(model.state_dict())

    torch.testing.assert_close(
        *([h[:2] + h[-3:-1], s] for h, s in (train(), plain(train))), atol=1e-5, rtol=1e-4
    )
    assert train()[0][-1] == (torch.bfloat16, True, True)
    stats = xpcompile.stats(Compiled.forward)
    assert (stats.compiles, stats.fallbacks) == (4, 0)

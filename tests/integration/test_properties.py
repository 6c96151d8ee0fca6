"""Random programs and random sequences of calls, compiled against plain."""

import warnings

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Counter, assert_same, assert_whole, plain, slow_on_dynamo, warm

from xpcompile import FallbackWarning, cond, fori_loop, scan, while_loop

LEAVES = {
    "sin": lambda x, c: torch.sin(x),
    "scale": lambda x, c: x * c,
    "centre": lambda x, c: x - x.mean(),
    "flip": lambda x, c: x.flip(0),
    "clip": lambda x, c: x.clamp(max=c),
    "same": lambda x, c: x,
    "in place": lambda x, c: x.clone().add_(c),
}
programs = st.recursive(
    st.sampled_from(sorted(LEAVES)),
    lambda inner: st.tuples(
        st.sampled_from(["then", "cond", "fori", "while", "scan"]), inner, inner
    ),
    max_leaves=4,
)


def evaluate(program, x, c):
    if isinstance(program, str):
        return LEAVES[program](x, c)
    kind, a, b = program
    if kind == "then":
        return evaluate(b, evaluate(a, x, c), c)
    if kind == "cond":
        return cond(x[0] > 0.1, lambda v: evaluate(a, v, c), lambda v: evaluate(b, v, c), (x,))
    if kind == "fori":
        return fori_loop(0, 2, lambda i, v: (evaluate(a, v, c) + x[i],), (evaluate(b, x, c),))[0]
    if kind == "while":
        going = lambda k, v: (k < 3) & (v[1] < 0.7)  # noqa: E731
        return while_loop(going, lambda k, v: (k + 1, evaluate(a, v, c)), (0, x))[1]
    return scan(lambda v, e: (evaluate(a, v, c) * e, None), evaluate(b, x, c), x)[0]


@slow_on_dynamo
@settings(max_examples=20)
@given(programs, st.integers(0, 100), st.booleans())
def test_random_programs(route, program, seed, requires_grad):
    counter, generator = Counter("aot_eager"), torch.Generator().manual_seed(seed)
    fn = counter.compile(lambda x, c: evaluate(program, x, c) * 1)

    def draw():
        return torch.randn(3, dtype=torch.float64, generator=generator).requires_grad_(
            requires_grad
        )

    warm(fn, draw(), 0.5)
    for _ in range(3):
        x = draw()
        result = assert_whole(counter, fn, x, 0.5)
        if requires_grad:
            expected = torch.autograd.grad(plain(fn, x, 0.5).sum(), x)
            assert_same(torch.autograd.grad(result.sum(), x), expected)


def subject(x, y, scale=1, how="sum", *, xp):
    z = x * scale + y
    if how == "update":
        x += 1
    if how == "branch" and xp.any(z > 2):
        z = -z
    return xp.sum(z), z - y, x.shape


calls = st.fixed_dictionaries(
    {
        "shape": st.sampled_from([(), (0,), (1,), (3,), (4,), (2, 3), (3, 3), (0, 2)]),
        "dtype": st.sampled_from([torch.float64, torch.float32, torch.int64, torch.complex128]),
        "layout": st.sampled_from(["contiguous", "transposed", "every other"]),
        "twice": st.booleans(),
        "scale": st.sampled_from([1, 2, 3, 0.5, 1.5, -0.0]),
        "how": st.sampled_from(["sum", "update", "branch"]),
    }
)


def outcome(fn, call, seed):
    generator = torch.Generator().manual_seed(seed)

    def draw():
        x = torch.randint(-3, 4, (*call["shape"], 2), generator=generator).to(call["dtype"])
        if call["layout"] == "every other":
            return x[..., 0]
        x = x[..., 0].clone(memory_format=torch.contiguous_format)
        return x.mT.contiguous().mT if call["layout"] == "transposed" and x.ndim == 2 else x

    x = draw()
    y = x if call["twice"] else draw()
    try:
        return fn(x, y, call["scale"], how=call["how"]), x, y
    except RuntimeError as error:
        return str(error)


@slow_on_dynamo
@settings(max_examples=15)
@given(st.lists(calls, min_size=3, max_size=6))
def test_random_sequences_of_calls(route, sequence):
    fn = Counter("aot_eager").compile(subject, strict=False)
    with warnings.catch_warnings():
        # Dynamo alone refuses some of these calls.
        warnings.simplefilter("error" if route == "trace" else "ignore", FallbackWarning)
        for seed, call in enumerate(sequence * 3):
            assert_same(outcome(fn, call, seed), plain(outcome, fn, call, seed))

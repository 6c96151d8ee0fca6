"""A trace is never stale: after warming up, each call behaves as the plain one does."""

import contextvars
import itertools
import logging
import math
import os
import random
import sys
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
import scipy.stats
import sklearn.metrics
import torch
from support import Counter, assert_same, assert_whole, check_compiles, plain, rand, warm

import xpcompile
from xpcompile import CompileError, FallbackWarning

pytestmark = pytest.mark.usefixtures("tracer_only")
SCALE = 2.0
COUNT = 0


@pytest.mark.main_path
def test_other_branch_earns_its_own_graph(counter):
    fn = counter.compile(lambda x: x + 1 if x.sum() > 0 else x[:1] - 1)
    x = torch.ones(2)
    warm(fn, x)
    assert_same(fn(-x), -x[:1] - 1)
    assert len(counter.graphs) == 1
    warm(fn, -x)
    assert_whole(counter, fn, -2 * x)
    assert_same(fn(x), x + 1)
    assert (len(counter.graphs), xpcompile.stats(fn).fallbacks) == (2, 0)


def test_validation_still_raises(counter):
    zscore = counter.wrap(scipy.stats.zscore)
    warm(zscore, rand(5), nan_policy="raise")
    with pytest.raises(ValueError, match="contains nan"):
        zscore(rand(5) * torch.nan, nan_policy="raise")
    assert_whole(counter, zscore, rand(5), nan_policy="raise")


@pytest.mark.parametrize("warm_first", [True, False])
def test_library_warning_fires_on_every_bad_call(counter, warm_first):
    skew = counter.wrap(scipy.stats.skew)
    if warm_first:
        warm(skew, rand(5))
    for _ in range(5):
        with pytest.warns(RuntimeWarning, match="Precision loss"):
            skew(torch.ones(5, dtype=torch.float64))
    warm(skew, rand(5))
    assert_whole(counter, skew, rand(5))


def test_warning_that_was_filtered_out_while_tracing(counter):
    def fn(x):
        warnings.warn("old", DeprecationWarning, stacklevel=1)
        return x + 1

    compiled = counter.compile(fn, strict=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warm(compiled, rand(2))
    with pytest.warns(DeprecationWarning, match="old"):
        compiled(rand(2))


def scaled(x):
    return x * SCALE


def sources_of_state(monkeypatch):
    """Pairs of a function that gives a number, and a function that changes that number."""
    module = types.ModuleType("settings")
    module.factor = 2
    monkeypatch.setitem(sys.modules, "settings", module)
    monkeypatch.setenv("FACTOR", "2")
    cell, table, array, tensor = 2, {"a": [2]}, np.array([2.0]), torch.tensor(2.0)
    variable = contextvars.ContextVar("variable", default=2)

    class Settings:
        __slots__ = ("slot",)
        shared = 2

        @property
        def doubled(self):
            return 2 * self.slot

    instance = Settings()
    instance.slot = 1

    def rebind():
        nonlocal cell
        cell = 3

    def imported():
        import settings

        return settings.factor

    def with_default(factor=2):
        return factor

    holder = types.SimpleNamespace(tensor=tensor.clone())
    return {
        "global": (lambda: scaled(1), lambda: monkeypatch.setitem(globals(), "SCALE", 3.0)),
        "helper": (
            lambda: scaled(1),
            lambda: monkeypatch.setitem(globals(), "scaled", lambda x: 3),
        ),
        "cell": (lambda: cell, rebind),
        "nested item": (lambda: table["a"][0], lambda: table["a"].insert(0, 3)),
        "module": (lambda: module.factor, lambda: setattr(module, "factor", 3)),
        "import": (imported, lambda: setattr(module, "factor", 3)),
        "class": (lambda: instance.shared, lambda: setattr(Settings, "shared", 3)),
        "property": (lambda: instance.doubled, lambda: setattr(instance, "slot", 1.5)),
        "default": (with_default, lambda: setattr(with_default, "__defaults__", (3,))),
        "NumPy array": (lambda: float(array.sum()), lambda: array.fill(3)),
        "tensor in place": (lambda: tensor, lambda: tensor.fill_(3)),
        "tensor replaced": (lambda: holder.tensor, lambda: setattr(holder, "tensor", tensor + 1)),
        "environment": (
            lambda: int(os.getenv("FACTOR")),
            lambda: monkeypatch.setenv("FACTOR", "3"),
        ),
        "context": (lambda: variable.get(), lambda: variable.set(3)),
    }


STATE = (
    "global,helper,cell,nested item,module,import,class,property,default,NumPy array,"
    "tensor in place,tensor replaced,environment,context"
)


@pytest.mark.parametrize("kind", STATE.split(","))
def test_state_changes(kind, counter, monkeypatch):
    read, change = sources_of_state(monkeypatch)[kind]
    fn, x = counter.compile(lambda x: x * read()), torch.ones(2)
    warm(fn, x)
    assert assert_whole(counter, fn, x).tolist() == [2, 2]
    change()
    assert fn(x).tolist() == [3, 3]
    warm(fn, x)
    assert assert_whole(counter, fn, x).tolist() == [3, 3]


def test_sklearn_config(counter):
    error, x = counter.wrap(sklearn.metrics.mean_squared_error), rand(5)
    with sklearn.config_context(assume_finite=True):
        assert math.isnan(warm(error, x, x * torch.nan))
    with pytest.raises(ValueError, match="NaN"):
        error(x, x * torch.nan)


def test_default_dtype_and_device(counter):
    fn, x = counter.compile(lambda x: (x / 2, torch.ones(1))), torch.arange(3)
    warm(fn, x)
    torch.set_default_dtype(torch.float64)
    try:
        assert [y.dtype for y in fn(x)] == [torch.float64] * 2
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"):
        assert fn(x)[1].is_meta


def bump():
    global COUNT
    COUNT += 1
    return COUNT


def varying_sources():
    rng, ticks, pool = np.random.default_rng(0), itertools.count(), ThreadPoolExecutor(1)
    own = torch.Generator()
    return {
        "NumPy's global state": lambda: np.random.rand(),
        "new generator": lambda: np.random.default_rng().random(),
        "captured generator": lambda: rng.random(),
        "random": random.random,
        "own torch generator": lambda: torch.rand((), generator=own),
        "clock": lambda: time.perf_counter_ns() % 1000003,
        "global counter": bump,
        "iterator": lambda: next(ticks),
        "thread": lambda: pool.submit(bump).result(),
    }


@pytest.mark.parametrize("kind", list(varying_sources()))
def test_nothing_is_frozen(kind, counter):
    source = varying_sources()[kind]
    fn = counter.compile(lambda x: x + source(), strict=False)
    with pytest.warns(FallbackWarning) as seen:
        results = {fn(torch.zeros((), dtype=torch.float64)).item() for _ in range(6)}
    assert (len(results), len(seen)) == (6, 1)


def test_random_stream_is_not_disturbed(counter):
    fn = counter.compile(lambda x: x * (np.random.rand() < 0.999), strict=False)
    np.random.seed(0)
    expected = np.random.rand(5)[-1]
    np.random.seed(0)
    with pytest.warns(FallbackWarning, match="random numbers"):
        for _ in range(4):
            fn(torch.ones(1))
    assert np.random.rand() == expected


def test_seeded_generator_is_a_constant():
    check_compiles(
        lambda x: x + torch.asarray(np.random.default_rng(0).random(3)), lambda: [rand(3)]
    )


@pytest.mark.parametrize("kind", ["print", "write", "log"])
def test_output_happens_once_a_call(kind, counter, capsys):
    logger = logging.Logger("test")
    logger.addHandler(logging.StreamHandler(sys.stdout))
    say = {
        "print": lambda: print("a"),
        "write": lambda: sys.stdout.write("a\n"),
        "log": lambda: logger.error("a"),
    }[kind]
    fn = counter.compile(lambda x: (say(), x + 1)[1], strict=False)
    with pytest.warns(FallbackWarning, match="prints, logs"):
        for _ in range(5):
            fn(rand(2))
    assert capsys.readouterr().out == "a\n" * 5


def test_logging_switched_on_later(counter, caplog):
    logger = logging.getLogger("traced")
    fn = counter.compile(lambda x: logger.info("hello") or x + 1, strict=False)
    warm(fn, rand(2))
    with caplog.at_level(logging.INFO, "traced"), pytest.warns(FallbackWarning):
        fn(rand(2))
    assert "hello" in caplog.messages


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_argument_changes_once(backend):
    def fn(x):
        x += 1
        return x * 2 if x.sum() > 0 else x * 3

    compiled = Counter(backend).compile(fn)
    for start in (1, 1, 1, 1, -5, -5, -5, 1):
        x = torch.full((2,), float(start))
        result = compiled(x)
        assert (x[0], result[0]) == (start + 1, (start + 1) * (2 if start > 0 else 3))


def test_branch_protects_an_index_and_a_division():
    def fn(x, i, d):
        return (x[i] if (i < len(x)).all() else x[:1]), (i // d if d != 0 else i)

    compiled, x = xpcompile.xp_compile(fn, strict=True), rand(4)
    warm(compiled, x, torch.ones(100_000, dtype=torch.int64), torch.tensor(2))
    arguments = x, torch.full((100_000,), 10**9), torch.tensor(0)
    assert_same(compiled(*arguments), fn(*arguments))


def masked_write(x):
    out, mask = torch.zeros_like(x), x > 0
    out[mask] = torch.log(x[mask]) * 2
    out[~mask] += 1
    return out


MASKED = {
    "write": masked_write,
    "sum": lambda x: x[x > 0].sum() + x[x < 0].mean(),
    "extremes": lambda x: (x[x < 0].max(), (x[x > 0] > 9).any()),
    "rows": lambda x: x.clone().index_put_((x[:, 0] > 0,), x[x[:, 0] > 0] * 2),
    "equal": lambda x: x * (2 if torch.equal(x, x.abs()) or torch.allclose(x, -x) else 3),
    "list of tensors": lambda x: torch.tensor([[x[0, 0], 1.0], [x.sum(), x.max()]]),
    "float results": lambda x: {"sum": float(x.sum()), "max": x.max().item()},
    "int result": lambda x: int((x > 0).sum()),
    "library call into C": lambda x: scipy.special.stdtr(x.abs() + 1, x) * 2,
}


@pytest.mark.parametrize("kind", MASKED)
def test_whole_on_any_data(kind):
    check_compiles(MASKED[kind], lambda: [rand(40, 3)], "aot_eager")


def test_gradient_through_a_mask(counter):
    fn = counter.compile(masked_write)
    x = torch.tensor([1.0, 0.0, -1.0, 2.0], requires_grad=True)
    assert torch.autograd.grad(warm(fn, x).sum(), x)[0].tolist() == [2, 0, 0, 1]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[x > 0],
        lambda x: x.sum() / len(x[x > 0]),
        lambda x: x.nonzero(),
        lambda x: torch.unique(x),
        lambda x: x[: int(x.max())],
        lambda x: max(map(float, x)),
        lambda x: x[[x.argmax(), x.argmin()], ...],
    ],
)
def test_what_python_has_seen_is_guarded(fn, counter):
    compiled = counter.compile(fn, strict=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        warm(compiled, torch.tensor([1.0, 0.0, 2.0, 2.0]))
        for values in ([2, 0, 1, 1], [3, 1, 0, 2], [0, 0, 0, 0]):
            x = torch.tensor(values, dtype=torch.float32)
            assert_same(compiled(x), fn(x))


def test_caught_error_is_not_frozen(counter):
    def fn(a):
        try:
            return torch.linalg.cholesky(a)
        except torch.linalg.LinAlgError:
            return a

    compiled, eye = counter.compile(fn, strict=False), 4 * torch.eye(2)
    warm(compiled, eye)
    assert_whole(counter, compiled, 2 * eye)
    for a in (-eye, -eye, -eye, eye):
        assert_same(compiled(a), fn(a))


def test_same_array_twice_is_another_case(counter):
    fn = counter.compile(lambda x, y: x * 0 if x is y else x + y)
    x, y = rand(2), rand(2)
    warm(fn, x, x)
    warm(fn, x, y)
    for arguments in ((x, x), (x, y), (y, y)):
        assert_same(fn(*arguments), plain(fn, *arguments))


def test_python_while_in_a_generator_is_refused(counter):
    def halves(x):
        while x.sum() > 1:
            yield (x := x / 2)

    def fn(x):
        return sum(halves(x))

    with pytest.raises(CompileError, match=r"(?s)while x.sum\(\) > 1.*while_loop"):
        counter.compile(fn)(torch.ones(3))


def test_data_that_never_repeats_is_reported(counter):
    fn = counter.compile(lambda x: x * len(range(int(x.sum()))), strict=False)
    with pytest.warns(FallbackWarning, match="different on every call"):
        for i in range(10):
            assert fn(torch.tensor([float(i)])) == i * i


def test_torch_compile_inside(counter):
    inner = torch.compile(lambda x: x * 2, backend="eager", fullgraph=True)
    fn = counter.compile(lambda x: inner(x) + 1, strict=False)
    with pytest.warns(FallbackWarning, match="calls torch.compile"):
        assert warm(fn, torch.ones(())) == 3


def drawing_in_a_loop(x):
    return xpcompile.fori_loop(0, 3, lambda i, v: (v + torch.randn_like(v),), (x,))[0]


def drawing_in_vain(x):
    torch.rand(2)
    return x[torch.randperm(4)] + torch.zeros(4).normal_()


@pytest.mark.parametrize(
    "fn",
    [
        drawing_in_a_loop,
        lambda x: xpcompile.cond(x.sum() > 0, lambda: x + torch.rand(4), lambda: -torch.rand(4)),
        drawing_in_vain,
        lambda x: x + 1 if torch.rand(()) < 0.9 else x,
        lambda x: torch.nn.functional.dropout(x, 0.5),
    ],
)
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_torchs_random_numbers_are_those_of_the_plain_call(fn, backend):
    def run(fn):
        torch.manual_seed(0)
        return [fn(torch.ones(4) * (-1) ** i) for i in range(12)], torch.rand(3)

    compiled = xpcompile.xp_compile(fn, strict=True, torch={"backend": backend})
    assert_same(run(compiled), run(fn))
    assert xpcompile.stats(compiled).compiled_calls >= 6


@pytest.mark.parametrize("seed", [torch.manual_seed, torch.default_generator.manual_seed])
def test_seeding_runs_plain(seed, counter):
    def fn(x):
        seed(3)
        return x + torch.rand(2)

    compiled, x = counter.compile(fn, strict=False), torch.ones(2)
    with pytest.warns(FallbackWarning, match="random numbers"):
        assert_same([compiled(x) for _ in range(4)], [fn(x)] * 4)

"""``when="auto"``: graphs come from the worker, and serve after a validation."""

import threading
import warnings

import numpy as np
import pytest
import scipy.stats
import torch
from support import (
    assert_same,
    assert_served,
    auto,
    plain,
    plain_runs,
    rand,
    slow,
    warm,
    warm_in_background,
)

import xpcompile
from xpcompile import (
    CompileError,
    FallbackWarning,
    callback,
    check,
    cond,
    scan,
    stats,
    while_loop,
    xp_compile,
)

pytestmark = pytest.mark.usefixtures("cache", "untimed")

SLOWER = "its graph is slower than the plain call"


def standardise(x, *, xp):
    return (x - xp.mean(x)) / xp.std(x)


def halve(x, *, xp):
    check(xp.all(xp.isfinite(x)), "x must be finite")
    return while_loop(lambda k, v: xp.max(xp.abs(v)) > 0.1, lambda k, v: (k + 1, v / 2), (0, x))


def branch_and_scan(x, *, xp):
    y = cond(xp.sum(x) > 0, xp.sin, xp.cos, (x,))
    return scan(lambda total, row: (total + row, total * row), y[0], y)


def library_kernels(x, *, xp):
    """A matrix product, a sort, an operator that runs eagerly, a view and a constant."""
    return xp.sort(x @ x.T)[:, 0] % 0.3 + xp.asarray([1.0, 2.0, 3.0, 4.0]), x.T


def with_host_call(x):
    return scipy.stats.ttest_1samp(x, 0.0)


def test_calls_do_not_wait():
    fn, x = auto(standardise), rand(5)
    warm(fn, x)
    assert not xpcompile.wait(0)
    assert stats(fn)[:3] == (3, 1, 0)
    assert stats(fn).plain_calls["its graph is being compiled"] == 1
    assert xpcompile.wait()
    fn(x)
    assert_served(fn, rand(5))


@pytest.mark.main_path
@pytest.mark.parametrize("fn", [halve, slow(library_kernels)])
def test_on_inductor(fn, device):
    compiled = xp_compile(fn)
    warm_in_background(compiled, rand(4, 3).to(device))
    assert_served(compiled, rand(4, 3).to(device) * 5)
    assert stats(compiled).compiles == 1
    assert stats(compiled).compile_time > 0


@pytest.mark.parametrize("fn", [halve, branch_and_scan, with_host_call, lambda x: (x, 1)])
def test_kinds_of_graph(fn):
    compiled = auto(fn)
    warm_in_background(compiled, rand(4, 3))
    for _ in range(3):
        assert_served(compiled, rand(4, 3))


def test_one_call_and_a_wait_are_enough():
    fn, x = auto(standardise), rand(6)
    fn(x)
    assert stats(fn).compiles == 0
    assert xpcompile.wait()
    for _ in range(2):
        fn(x)
    assert_served(fn, rand(6))
    assert stats(fn).compiles == 1


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_second_graph_serves_all_sizes_and_floats(backend):
    fn = auto(lambda x, a: (x * a).sum(0) / x.shape[0], backend)
    for n, a in [(5, 0.5), (7, 1.5), (9, 2.5), (30, 3.5)]:
        warm_in_background(fn, rand(n, 3), a)
        assert_served(fn, rand(n, 3), a)
    assert stats(fn).compiles == 2
    assert stats(fn).recompiles[0].startswith("x changed from float64[5, 3] to float64[7, 3]")


def test_a_graph_is_not_used_for_other_strides():
    fn = auto(lambda x: x * 2 + 1, "inductor")
    for step in (2, 3):
        warm_in_background(fn, rand(4 * step)[::step])
        assert_served(fn, rand(4 * step)[::step])


def test_each_path_gets_a_graph():
    fn, x = auto(lambda x: x.exp() if x.sum() > 0 else -x), torch.ones(3)
    warm_in_background(fn, x)
    warm_in_background(fn, -x)
    for sign in (2, -2, 3):
        assert_served(fn, sign * x)


@pytest.mark.parametrize("looping", [False, True])
def test_gradients(looping, device):
    def loss(x, w):
        y = halve(x * w, xp=torch)[1] if looping else torch.tanh(x @ w.T)
        return y.square().sum(), x.sign().long(), y[0] * 2

    def derivatives(fn):
        torch.manual_seed(1)
        x, w = (rand(4, 3).to(device).requires_grad_() for _ in range(2))
        total, _, row = fn(x, w)
        first = torch.autograd.grad(total + row.sum(), (x, w), retain_graph=True)
        (again,) = torch.autograd.grad(total, x, create_graph=True)
        return first, torch.autograd.grad(again.sum(), w)

    fn = xp_compile(loss)
    warm_in_background(fn, *(rand(4, 3).to(device).requires_grad_() for _ in range(2)))
    assert_same(derivatives(fn), derivatives(loss))
    assert stats(fn).compiled_calls == 1


@pytest.mark.parametrize("setting", [torch.no_grad, torch.inference_mode, torch.autocast])
def test_settings_of_torch_reach_the_worker(setting):
    fn, w = auto(lambda x: x @ w + 1), torch.ones(3, 3, requires_grad=True)
    with setting("cpu") if setting is torch.autocast else setting():
        warm_in_background(fn, torch.randn(2, 3))
        assert_served(fn, torch.randn(2, 3))


def test_numpy_input():
    fn = auto(scipy.stats.zscore, numpy="torch")
    warm_in_background(fn, np.arange(6.0))
    assert type(assert_served(fn, np.arange(6.0) ** 2)) is np.ndarray


def test_state_that_is_filled_in_once():
    kept = {}

    def fn(x):
        if "weights" not in kept:
            kept["weights"] = torch.arange(3.0)
        return x * kept["weights"]

    compiled = auto(fn)
    compiled(rand(3))
    warm_in_background(compiled, rand(3))
    assert_served(compiled, rand(3))


def test_threads():
    fn, wrong = auto(standardise), []

    def work():
        for _ in range(3):
            for _ in range(10):
                x = rand(8)
                if not torch.allclose(fn(x), (x - x.mean()) / x.std(correction=0)):
                    wrong.append(x)
            xpcompile.wait()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_served(fn, rand(8))
    assert (wrong, stats(fn).compiles) == ([], 1)


# Validation


def test_no_effect_happens_twice():
    seen = []

    def step(x):
        x += 1
        callback(seen.append, x.sum())
        return x * torch.rand(3)

    def run(fn):
        torch.manual_seed(0)
        x, results = torch.zeros(3), []
        seen.clear()
        for _ in range(5):
            results.append(fn(x))
            xpcompile.wait()
        return results, x, list(seen), torch.rand(2)

    compiled = auto(step)
    assert_same(run(compiled), run(step))
    assert stats(compiled).compiled_calls == 2


def test_a_loop_that_only_its_callback_ends_is_not_validated():
    def stop(k):
        if k >= limit[0]:
            raise StopIteration

    def body(k):
        callback(stop, k)
        return (k + 1,)

    fn, limit = auto(lambda k: while_loop(lambda k: k != 3, body, (k,))), [9]
    for _ in range(2):
        fn(torch.tensor(0))
    xpcompile.wait()
    with pytest.raises(StopIteration):
        fn(torch.tensor(4))


def test_a_graph_that_differs_is_dropped():
    def scale(x):
        return x * float(len(np.array2string(np.array(1 / 3))))  # No guard sees NumPy's options.

    fn, x = auto(scale), torch.ones(2)
    for _ in range(2):
        fn(x)
    xpcompile.wait()
    with np.printoptions(precision=2), pytest.warns(FallbackWarning, match="another") as seen:
        assert [fn(x).tolist() for _ in range(3)] == [[4, 4]] * 3
    assert (len(seen), stats(fn).compiled_calls, stats(fn).fallbacks) == (1, 0, 3)


def test_a_result_that_is_all_rounding_does_not_differ():
    fn = auto(lambda x: (x - x.mean()).sum(), "inductor")
    warm_in_background(fn, torch.randn(200))
    fn(torch.randn(200))
    assert stats(fn).compiled_calls == 1


def test_a_slower_graph_is_not_used_and_sizes_are_judged_apart(untimed):
    fn = auto(standardise)
    for n, untimed.graph_time in [(5, 1.5), (6, 1.5), (20_000, 0.1)]:
        warm_in_background(fn, rand(n))
        for _ in range(4):
            fn(rand(n))
    assert_served(fn, rand(20_000))
    assert stats(fn).compiles == 2
    assert stats(fn).compiled_calls >= 5
    assert stats(fn).plain_calls[SLOWER] == 4
    assert SLOWER in str(xpcompile.explain(fn, rand(5)))


def test_a_size_that_an_integer_gives_is_judged_apart(untimed):
    fn, x = auto(lambda x, n: x.sum() + torch.arange(n).sin().sum()), rand(3)
    for n, untimed.graph_time in [(5, 1.5), (6, 1.5), (20_000, 0.1)]:
        warm_in_background(fn, x, n)
        for _ in range(4):
            fn(x, n)
    assert_served(fn, x, 20_000)


def test_no_validation_rewinds_the_generator_while_another_thread_may_draw():
    fn, x, done = auto(lambda x: x + torch.rand(3)), rand(3), threading.Event()
    thread = threading.Thread(target=lambda: done.wait())
    thread.start()
    try:
        warm_in_background(fn, x)
        warm(fn, x)
    finally:
        done.set()
        thread.join()
    assert stats(fn).plain_calls["it draws random numbers while other threads may draw too"] == 4
    warm(fn, x)
    assert stats(fn).compiled_calls == 2


def test_one_noisy_timing_does_not_decide(untimed):
    fn, untimed.graph_time = auto(standardise), 5.0
    warm_in_background(fn, rand(5))
    untimed.graph_time = 0.5
    for _ in range(2):
        fn(rand(5))
    assert_served(fn, rand(5))


# What implies "first", and what needs it


@pytest.mark.parametrize("how", ["option", "mode", "backend", "stance", "default"])
def test_what_implies_first(how, counter, request):
    options = {"option": {"strict": True}, "backend": {"torch": {"backend": counter}}}.get(how, {})
    if how == "default":
        if not hasattr(torch.compiler, "set_default_backend"):
            pytest.skip("this torch has no default backend")
        torch.compiler.set_default_backend(counter)
        request.addfinalizer(lambda: torch.compiler.set_default_backend(None))
    fn = xp_compile(lambda x: x + 1, **options)
    stance = torch.compiler.set_stance(
        "default", force_backend=counter if how == "stance" else None
    )
    with xpcompile.mode("strict" if how == "mode" else "on"), stance:
        warm(fn, rand(3))
        assert_served(fn, rand(3))


def test_when_overrides_strict():
    fn = auto(lambda x: x * len(x.tolist()) if x.ndim == 2 else x + 1, strict=True)
    warm(fn, rand(3))
    assert plain_runs(fn) == 3
    with pytest.raises(CompileError):
        fn(rand(3, 3))


def test_a_backend_of_ones_own_needs_first(counter):
    with pytest.warns(FallbackWarning, match='when="first"'):
        warm(auto(standardise, counter), rand(3))
    assert not counter.graphs


SEEN = {}


def changes_state(x):
    SEEN["last"] = x + 1
    return x * 2


@torch.library.custom_op("tests::double", mutates_args=())
def own_operator(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


own_operator.register_fake(torch.empty_like)


def test_a_custom_operator_is_a_host_call(untimed, cache):
    fn = auto(lambda x: own_operator(x) + 1)
    for _ in range(2):  # The first call fills a cache of torch's.
        warm_in_background(fn, rand(3))
    assert_served(fn, rand(3))


@pytest.mark.parametrize(
    "fn",
    [
        changes_state,
        lambda x: torch.func.vmap(torch.sin)(x),
        lambda x: torch.func.jacrev(torch.sin)(x),
    ],
)
def test_warning_and_explain_say_when_only_first_compiles(fn):
    compiled = xp_compile(fn)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", FallbackWarning)
        assert_same(warm(compiled, rand(3) * 0), plain(compiled, rand(3) * 0))
    (message,) = (str(warning.message) for warning in seen)
    cause = message.partition("because ")[2].partition(".\n")[0]
    report, undecorated = (xpcompile.explain(f, rand(3)) for f in (compiled, fn))
    assert (report.whole, undecorated.whole) == (False, True)
    for text in (message, str(report), str(undecorated)):
        assert 'when="first"' in text
        assert cause in text

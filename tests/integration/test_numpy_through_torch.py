import warnings

import numpy as np
import pytest
import scipy.special
import scipy.stats
from sklearn.decomposition import PCA
from support import assert_same, assert_whole, auto, plain, slow, warm

import xpcompile
from xpcompile import FallbackWarning


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def read_only(x):
    x.flags.writeable = False
    return x


#: The integers are distinct, since SciPy warns about a column of equal values.
INPUTS = {
    "float64": lambda rng: rng.normal(size=(3, 5)),
    "float32": lambda rng: rng.normal(size=(3, 5)).astype(np.float32),
    "int64": lambda rng: rng.permutation(41)[:15].reshape(3, 5),
    "int32": lambda rng: rng.permutation(40)[:15].reshape(3, 5).astype(np.int32),
    "reversed": lambda rng: rng.normal(size=(3, 5))[::-1, ::-1],
    "read-only": lambda rng: read_only(rng.normal(size=(3, 5))),
    "big-endian": lambda rng: rng.normal(size=(3, 5)).astype(">f8"),
    "list": lambda rng: rng.normal(size=(3, 5)).tolist(),
}


def own(x, *, xp):
    x = xp.asarray(x)
    return {
        "scaled": xp.sqrt(xp.abs(x)) / 3 + x * 0.1,
        "total": xp.sum(x),
        "mean": xp.mean(x, axis=0),
    }


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize(
    "fn", [own, scipy.special.logsumexp, scipy.stats.zscore, scipy.stats.describe]
)
def test_types_dtypes_and_values(fn, kind, counter, rng):
    compiled = counter.wrap(fn, numpy="torch")
    for _ in range(2):
        x = INPUTS[kind](rng)
        assert_same(compiled(x), plain(compiled, x))
    assert_whole(counter, compiled, INPUTS[kind](rng))


@pytest.mark.main_path
def test_on_inductor_with_a_loop_and_a_callback():
    seen = []

    def fn(x, *, xp):
        def body(v):
            xpcompile.callback(seen.append, v)
            return (v / 2,)

        return xp.while_loop(lambda v: xp.max(v) > 1, body, (x,))

    compiled = xpcompile.xp_compile(fn, numpy="torch", strict=True)
    assert_same(warm(compiled, np.array([4.0])), (np.array([1.0]),))
    assert_same(seen, [np.array([4.0]), np.array([2.0])] * 3)
    assert xpcompile.stats(compiled).compiles == 1


@pytest.mark.parametrize("when", [slow("auto"), "first"])
def test_results_from_inductor_stay_as_they_are(when, untimed, cache, rng):
    """Small ones come out of buffers that the next call uses again."""

    def fn(x, *, xp):
        return x * 2, xp.sum(x), (x[1:] - x[:-1]).T, xp.argmax(x, axis=1), xp.asarray(xp.max(x) > 2)

    fast = xpcompile.xp_compile(fn, numpy="torch", when=when)
    for sizes in ([5] * 4, [6, 7, 8, 9, 9000, 9001, 9002]):
        for n in sizes:
            fast(rng.normal(size=(n, 3)))
            assert xpcompile.wait(300)
    served = xpcompile.stats(fast).compiled_calls
    inputs = [rng.normal(size=(n, 3)) for n in (5, 5, 30, 11, 9010, 9003)]
    results = list(map(fast, inputs))
    assert xpcompile.stats(fast).compiled_calls == served + len(inputs)
    for x, result in zip(inputs, results, strict=True):
        assert_same(result, fn(x, xp=np))
    assert [y.flags.owndata for y in results[0]] == [y.flags.owndata for y in fn(inputs[0], xp=np)]


@pytest.mark.main_path
def test_mixed_dtypes_and_captured_arrays(counter):
    weights = np.arange(3.0)
    fn = counter.compile(lambda x, n, xp: (x * n, x * xp.asarray(weights)), numpy="torch")
    arguments = np.float32([0.1, 0.2, 0.3]), np.array([2**30 + 1, 3, 5])
    warm(fn, *arguments)
    assert_whole(counter, fn, *arguments)
    weights[0] = 7
    assert_same(fn(*arguments), plain(fn, *arguments))


def test_fitted_estimator(counter, rng):
    pca = counter.wrap(PCA(2).fit(rng.normal(size=(9, 4))), numpy="torch")
    warm(pca.transform, rng.normal(size=(5, 4)))
    assert_whole(counter, pca.transform, rng.normal(size=(5, 4)))


@pytest.mark.parametrize(
    "x", [np.ma.masked_equal([1.0, 2.0], 2), np.array([1, 2], object), np.array(["a", "b"])]
)
def test_other_arrays_run_plain(x, counter):
    fn = counter.compile(lambda x: x + x, numpy="torch", strict=False)
    with pytest.warns(FallbackWarning, match="subclass|dtype"):
        result = warm(fn, x)
    assert (type(result), result.tolist()) == (type(x), (x + x).tolist())
    assert not counter.graphs


def test_numpy_warnings_are_kept(counter):
    fn = counter.compile(lambda x, xp: xp.log(x), numpy="torch")
    warm(fn, np.ones(2))
    with pytest.warns(RuntimeWarning, match="invalid value"):
        assert np.isnan(fn(-np.ones(2))).all()


def test_side_effects_happen_once(counter):
    def fn(x):
        x += 1
        return x * 2

    compiled, x = counter.compile(fn, numpy="torch", strict=False), np.zeros(2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        assert warm(compiled, x[::-1]).tolist() == [6, 6]
    assert x.tolist() == [3, 3]


def test_the_advice_offers_no_last_resort(untimed):
    fn = auto(lambda x: (x * 2).sum(), numpy="torch")
    with pytest.warns(FallbackWarning, match="different on every call") as caught:
        for width in range(3, 25):
            assert fn(np.ones((5, width))[:, 0]) == 10
    assert "Dynamo" not in str(caught[0].message)


def test_other_result_on_proxies_is_noticed(counter):
    fn = counter.compile(
        lambda x: x * hasattr(x, "__array_interface__"), numpy="torch", strict=False
    )
    with pytest.warns(FallbackWarning, match="another result when it is traced"):
        assert warm(fn, np.ones(1)) == 1


@pytest.mark.parametrize(
    ("fn", "harmless", "telling"),
    [
        (lambda x, xp: xp.median(x), [1.0, 2, 2, 3], [1.0, 2, 3, 4]),
        (lambda x: x.std(), [1.0, 1], [1.0, 2]),
        (lambda x: x > 16777216.5, [1, 2], [16777217, 2]),
    ],
)
def test_differences_that_the_first_data_hides(fn, harmless, telling, counter):
    compiled = counter.compile(fn, numpy="torch", strict=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        warm(compiled, np.array(harmless))
    assert_same(compiled(np.array(telling)), plain(compiled, np.array(telling)))

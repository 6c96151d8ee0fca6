"""On default settings, a process that only has NumPy's arrays never imports torch."""

import pytest
from support import run_python

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.switches]

#: Takes the clock out, as the fixture `untimed` does. The tests' own modules import torch.
PRELUDE = """
import pickle, sys, warnings
import numpy as np, scipy.signal, scipy.special, scipy.stats, xpcompile
from xpcompile._core.dispatch import backoff, validation
from xpcompile._core.function import budget

budget.BUDGET.available, backoff._FACTOR, timing = lambda: 1e9, 0, validation.Timing
validation.Timing = lambda plain, graph: timing(1.0, 0.1)
rng = np.random.default_rng(0)
"""

PROGRAMS = """
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

def shrink(x):
    x, steps = x * 9, 0
    while np.abs(x).max() > 1:
        x /= 2
        x[0] = x[1] if steps % 2 else x[2]
        steps += 1
    return x, steps

def in_place(x):
    x[x < 0] %= 0.3
    return x[::-1], x[x > 0.2].mean(), np.sort(x), np.convolve(x, x) * 2

def explicit(x):
    xpcompile.check(np.all(x < 100), "too large")
    return xpcompile.while_loop(lambda x: x.sum() < 99, lambda x: (abs(x) * 2,), (x,))

def spectrum(x):
    z = np.fft.fft(x)
    z[1:4] = np.where(x[:3] > 0, z[:3], 0)[::-1]
    return z, np.linalg.solve(np.eye(len(x)) * 99 + np.outer(x, x), x)

rows = rng.normal(size=(30, 8))
model = make_pipeline(StandardScaler(), Ridge()).fit(rows, rows[:, 0])
functions = [shrink, in_place, explicit, spectrum, lambda x: model.predict(x[None])]
cases = [(fn, lambda k: 8) for fn in functions] + [(scipy.stats.zscore, lambda k: 20 + k)]
cases = [(xpcompile.wrap(fn, numpy="torch"), fn, size) for fn, size in cases]
for k in range(9):
    for fast, fn, size in cases:
        x, before = rng.normal(size=size(k)), xpcompile.stats(fast).compiled_calls
        x.flat[:2] = 1, -1
        y = x.copy()
        found, expected = fast(x), fn(y)
        pairs = zip(found, expected) if type(expected) is tuple else [(found, expected)]
        for a, b in (*pairs, (x, y)):
            np.testing.assert_allclose(a, b, atol=1e-12, strict=True)
        assert k < 8 or xpcompile.stats(fast).compiled_calls > before, (fn, xpcompile.stats(fast))
    assert xpcompile.wait(300)
print(sum(xpcompile.stats(fast).compiles for fast, _, _ in cases), xpcompile.report())
assert "torch" not in sys.modules
"""


def test_graphs_come_from_the_worker_and_then_from_the_disk(tmp_path):
    script = tmp_path / "job.py"  # Loops are rewritten from their source.
    script.write_text(PRELUDE + PROGRAMS)
    source = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    first, second = (int(run_python(source).stdout.split()[0]) for _ in range(2))
    assert first >= 6 and second == 0


def test_the_first_wait_compiles():
    run_python(
        PRELUDE
        + """
skew, x = xpcompile.wrap(scipy.stats.skew), rng.normal(size=50)
skew(x)
assert xpcompile.wait(300)
assert xpcompile.stats(skew).compiles == 1
for _ in range(3):
    assert np.isclose(skew(x), scipy.stats.skew(x))
assert xpcompile.stats(skew).compiled_calls == 1
# The guards on a library's globals are skipped while its dicts are unchanged.
for _ in range(3):
    skew(x)
scipy.stats._stats_py._moment = lambda *args, **kwargs: np.float64(4)
assert skew(x) == scipy.stats.skew(x) == 0.5 and "torch" not in sys.modules
"""
    )


def test_calls_that_run_plain():
    run_python(
        PRELUDE
        + """
log = []
functions = print, lambda x: log.append(x) or x + 1, lambda x: x.tobytes(), lambda x: x / 0
with warnings.catch_warnings(record=True) as caught:
    for fast in (xpcompile.wrap(fn, numpy="torch") for fn in functions):
        for _ in range(5):
            fast(np.ones(3))
assert any(x.category is xpcompile.FallbackWarning for x in caught)
pickle.loads(pickle.dumps(xpcompile.wrap(scipy.stats.skew)))(np.arange(4.0))
assert "torch" not in sys.modules
"""
    )


@pytest.mark.slow
def test_two_matrices_of_any_shape():
    run_python(
        PRELUDE
        + """
fast = xpcompile.wrap(lambda a, b: a - b)
for k in range(9):
    (a, b), before = rng.normal(size=(2, 5 + k, 30 - k)), xpcompile.stats(fast).compiled_calls
    np.testing.assert_array_equal(fast(a, b), a - b)
    assert xpcompile.wait(300)
assert xpcompile.stats(fast).compiled_calls > before and "torch" not in sys.modules
"""
    )

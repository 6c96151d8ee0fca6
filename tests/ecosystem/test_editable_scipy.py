"""SciPy compiles as usual when it does not lie in site-packages."""

from pathlib import Path

import pytest
import scipy
from support import run_python


@pytest.mark.slow
def test_scipy_in_a_checkout(tmp_path):
    for path in Path(scipy.__path__[0]).parent.glob("scipy*"):
        (tmp_path / path.name).symlink_to(path)
    run_python(f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import scipy.special, scipy.stats, torch, xpcompile
        assert scipy.__file__.startswith({str(tmp_path)!r})

        runs = []
        def backend(module, example_inputs):
            return lambda *inputs: runs.append(module) or module(*inputs)

        cases = {{scipy.special.logsumexp: (), scipy.stats.skew: (), scipy.stats.ttest_1samp: (0,)}}
        for fn, rest in cases.items():
            compiled = xpcompile.wrap(fn, strict=True, torch={{"backend": backend}})
            for _ in range(4):
                runs.clear()
                x = torch.randn(9, dtype=torch.float64)
                torch.testing.assert_close(compiled(x, *rest), fn(x, *rest))
            assert (len(runs), xpcompile.stats(compiled).compiles) == (1, 1), fn
    """)

"""The manual's snippets, the docstrings' examples and the example programs all run."""

import doctest
import re
import subprocess
import sys

import pytest
from support import ROOT, slow

import xpcompile
import xpcompile.testing

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_script(path):
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


FIRST_READ = {"README.md", "authors.md", "users.md", "solvers.md"}


@pytest.mark.parametrize(
    "page",
    [page if page.name in FIRST_READ else slow(page) for page in PAGES if snippets(page)],
    ids=lambda page: page.name,
)
def test_snippets(page, tmp_path):
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(snippets(page)))
    done = run_script(script)
    assert "FallbackWarning" not in done.stderr
    if page.name == "README.md":  # Graphs serve both of its functions, as it says.
        compiled = re.findall(r"^(?:square_root|skew) +100 +(\d+)", done.stdout, re.MULTILINE)
        assert [int(count) > 80 for count in compiled] == [True, True], done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_reference_is_complete():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in xpcompile.__all__ if f"`{name}" not in reference] == []


@pytest.mark.parametrize("name", [*xpcompile.__all__, "assert_compiles"])
def test_docstrings(name):
    documented = getattr(xpcompile, name, None) or getattr(xpcompile.testing, name)
    assert documented.__doc__
    test = doctest.DocTestParser().get_doctest(documented.__doc__, {}, name, None, 0)
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("conjugate_gradient", "(?s)200 of 200 solves.*SciPy.*200 of 200 solves"),
        slow("heat_equation", "graphs: 1, compiled calls: 6"),
        slow("sinkhorn", "finite differences"),
        slow("k_means", "torch graphs: 1"),
        slow("wrap_scipy", "ttest_ind compiles whole"),
        slow("dask_workers", "1 graph"),
    ],
)
def test_examples(name, expected):
    assert re.search(expected, run_script(ROOT / "examples" / f"{name}.py").stdout)

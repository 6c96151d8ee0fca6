"""Graphs on disk: found again, never stale, and rebuilt when damaged."""

import os
import subprocess
import sys

import pytest
import torch
from support import ROOT, assert_served, auto, rand, run_python, warm, warm_in_background

import xpcompile
from xpcompile import stats
from xpcompile._core.cache import compile_queue, inductor_cache, request, toolchain

SCRIPT = """
import sys
import atexit, pickle
import scipy.special, torch, xpcompile
from support import remove_timing

remove_timing()

@xpcompile.xp_compile
def halve(x, *, xp):
    return xp.while_loop(lambda v: xp.max(v) > 1, lambda v: (v / 2,), (x,))[0]

def main():
    logsumexp = xpcompile.wrap(scipy.special.logsumexp)
    loss = xpcompile.wrap(lambda w: w.sin().sum())
    for scale in range(5, 10):
        x = torch.full((8, 16), scale, dtype=torch.float64)
        assert torch.allclose(logsumexp(x), scipy.special.logsumexp(x))
        assert 0.5 < halve(x).max() <= 1
        loss(x.requires_grad_()).backward()
        assert torch.allclose(x.grad, x.cos())
    print(sys.argv[1:], [xpcompile.stats(f).compiled_calls for f in (logsumexp, halve, loss)])
    print([name for name in ("torch._dynamo", "torch._inductor", "sympy") if name in sys.modules])

atexit.register(pickle.dumps, main)
main()
"""


def command(*args):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([*sys.path, str(ROOT / "tests")])}
    env.pop("XPCOMPILE_SHORTCUTS", None)
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_a_second_process_starts_at_once(cache, tmp_path, monkeypatch):
    script = tmp_path / "job.py"
    script.write_text(SCRIPT)
    first = command("-m", "xpcompile", "run", script, "--help", "--", "x")
    assert first[:2] == ["['--help', '--', 'x'] [0, 0, 0]", "[]"]
    rows = [line.split()[:4] for line in first if line.startswith(("halve", "logsumexp"))]
    assert rows == [["halve", "5", "0", "1"], ["logsumexp", "5", "0", "1"]]
    assert command(script) == ["[] [2, 2, 2]", "[]"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # Other tests need the real headers.
    (inductor_cache.create() / "header.gch").write_bytes(bytes(2**20))
    info, cleared = (command("-m", "xpcompile", "cache", action) for action in ("info", "clear"))
    assert (info[:2], cleared[1]) == ([f"folder  {cache}", "graphs  3"], "graphs  0")
    assert info[5:7] == [f"folder  {tmp_path}/xpcompile/inductor", "size    1.0 of 1024 MiB"]
    assert cleared[6] == "size    0.0 of 1024 MiB"


def test_run_fills_the_cache_from_a_short_job_on_numpy(cache, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import numpy, xpcompile\n"
        "options = {'numpy': 'torch', 'when': 'auto', 'torch': {'backend': 'eager'}}\n"
        "fn = xpcompile.xp_compile(lambda x: x + 1, **options)\n"
        "fn(numpy.ones(3))\n"
    )
    command("-m", "xpcompile", "run", script)
    assert len(list(cache.rglob("*.graph"))) == 1


def compiles_for(fn, *args):
    """How many graphs a new compiled form of `fn` has to have compiled."""
    compiled = auto(fn)
    warm_in_background(compiled, *args)
    assert_served(compiled, *args)
    return stats(compiled).compiles


@pytest.mark.usefixtures("cache", "untimed")
class TestInOneProcess:
    def test_the_operations_decide_and_not_the_source(self):
        x, scale = rand(3), 2
        assert compiles_for(lambda x: x * scale, x) == 1
        assert compiles_for(lambda y: y * 2, x) == 0
        scale = 3
        assert compiles_for(lambda x: x * scale, x) == 1
        assert compiles_for(lambda x: x * scale, x.float()) == 1

    def test_constants_are_not_stored(self):
        assert compiles_for(lambda x: x * torch.tensor([1.0, 2.0]), rand(2)) == 1
        assert compiles_for(lambda x: x * torch.tensor([3.0, 4.0]), rand(2)) == 0

    def test_a_graph_for_any_size_is_found_for_a_new_one(self):
        for start, compiles in [(3, 1), (30, 0)]:
            fn = auto(torch.sin)
            for n in range(start, start + 3):
                fn(rand(n))
            warm_in_background(fn, rand(start + 3))
            assert_served(fn, rand(90))
            assert stats(fn).compiles == compiles

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("numpy.__version__", "9.9"),
            ("sys.version", "9.9"),
            ("platform.machine", lambda: "other"),
            ("xpcompile._core.cache.toolchain._cpu_model", lambda: "other"),
        ],
    )
    def test_another_version_or_processor_has_other_names(self, name, value, monkeypatch):
        before = request.environment()
        monkeypatch.setattr(name, value)
        assert request.environment.__wrapped__() != before

    def test_another_torch_has_other_names(self, monkeypatch, tmp_path):
        before = request.environment()
        (tmp_path / "version.py").write_text("__version__ = '9.9'")
        monkeypatch.setattr(request, "torch_folder", lambda: tmp_path)
        assert request.environment.__wrapped__() != before

    def test_another_environment_is_not_served(self, monkeypatch):
        assert compiles_for(torch.cos, rand(3)) == 1
        monkeypatch.setattr(request, "environment", lambda: "other")
        with pytest.warns(xpcompile.FallbackWarning, match="another torch or xpcompile"):
            warm_in_background(auto(torch.cos), rand(3))

    def test_a_variable_of_inductor_is_in_the_key(self, monkeypatch):
        assert compiles_for(torch.cos, rand(3)) == 1
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/elsewhere")
        assert compiles_for(torch.cos, rand(3)) == 0
        monkeypatch.setenv("TORCHINDUCTOR_DEBUG_COMPILE", "1")
        assert compiles_for(torch.cos, rand(3)) == 1

    def test_the_compiler_is_in_the_key_unless_there_is_none(self, monkeypatch, tmp_path):
        assert compiles_for(torch.cos, rand(3)) == 1
        monkeypatch.setenv("CXX", str(tmp_path / "c++"))
        assert compiles_for(torch.cos, rand(3)) == 0
        (tmp_path / "c++").touch(0o700)
        assert compiles_for(torch.cos, rand(3)) == 1
        before = toolchain.compiler(os.environ), toolchain.cache_variables()
        (tmp_path / "c++").write_text("another release")
        assert toolchain.compiler(os.environ) != before[0]
        assert toolchain.cache_variables() != before[1]

    def test_damaged_entry_is_rebuilt(self, cache):
        assert compiles_for(torch.cos, rand(3)) == 1
        for path in cache.rglob("*.graph"):
            path.write_bytes(path.read_bytes()[:-9])
        assert [compiles_for(torch.cos, rand(3)) for _ in range(2)] == [1, 0]

    def test_cache_that_others_can_write_is_not_used(self, cache, caplog):
        assert compiles_for(torch.cos, rand(3)) == 1
        cache.chmod(0o777)
        assert compiles_for(torch.cos, rand(3)) == 1
        assert "others can write" in caplog.text

    def test_cache_that_cannot_be_written_costs_only_a_compile(self, cache):
        cache.touch(0o600)
        assert [compiles_for(torch.cos, rand(3)) for _ in range(2)] == [1, 1]

    def test_a_wait_for_another_process_is_pending_too(self, cache):
        from filelock import FileLock

        assert compiles_for(torch.cos, rand(3)) == 1
        (entry,) = cache.rglob("*.graph")
        hidden, fn = entry.rename(cache / "hidden"), auto(torch.cos)
        with FileLock(entry.with_suffix(".lock")):
            warm(fn, rand(3))
            assert not xpcompile.wait(0.3)
            hidden.rename(entry)
        assert xpcompile.wait(60)
        assert stats(fn).compiles == 0

    def test_a_process_that_never_finishes_is_not_waited_for(self, cache, monkeypatch):
        from filelock import FileLock

        assert compiles_for(torch.cos, rand(3)) == 1
        (entry,) = cache.rglob("*.graph")
        entry.unlink()
        monkeypatch.setattr(compile_queue, "PATIENCE_SECONDS", 0.2)
        with FileLock(entry.with_suffix(".lock")):
            assert compiles_for(torch.cos, rand(3)) == 1


@pytest.mark.slow
def test_eight_processes_compile_a_graph_once(cache):
    done = run_python("""
        import multiprocessing, torch, xpcompile
        from support import assert_served, auto, remove_timing, warm_in_background

        remove_timing()
        fork = multiprocessing.get_context("fork")
        together = fork.Barrier(8)

        def job(_):
            fn = auto(torch.sin)
            together.wait()
            warm_in_background(fn, torch.ones(3))
            assert_served(fn, torch.ones(3))
            return xpcompile.stats(fn).compiles

        with fork.Pool(8) as pool:
            print(sum(pool.map(job, range(8), 1)))
    """)
    assert done.stdout == "1\n"

"""The worker process: it stays out of the way, ends when it should, and may fail."""

import importlib
import os
import shutil
import signal
import time

import psutil
import pytest
import torch
from support import (
    ROOT,
    assert_served,
    auto,
    rand,
    run_python,
    start_python,
    warm,
    warm_in_background,
)

import xpcompile
from xpcompile import FallbackWarning, stats
from xpcompile._core.cache import compile_queue, process

pytestmark = pytest.mark.usefixtures("cache", "untimed")


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def workers(parent=None):
    children = psutil.Process(parent).children()
    return [
        x
        for x in children
        if not has_ended(x) and "cache.worker import main" in " ".join(x.cmdline())
    ]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def own_worker(monkeypatch):
    """The test's compiles go to a new worker. Gives a function that waits for that to start."""
    others = workers()
    monkeypatch.setattr(compile_queue, "_queue", compile_queue._Queue())
    monkeypatch.setattr(compile_queue, "IDLE_SECONDS", 0.2)
    return lambda: eventually(lambda: [x for x in workers() if x not in others])[0]


def slow_compiler(folder):
    """The environment for a C++ compiler that never answers."""
    script = folder / "slow-c++"
    script.write_text("#!/bin/sh\nsleep 1000\n")
    script.chmod(0o755)
    return {"CXX": str(script)}


def test_gets_a_graph_from_a_script_that_imported_multiprocessing_first():
    """That makes the script the first module in which pickle finds ``torch.contiguous_format``."""
    run_python(
        """
        import multiprocessing
        import torch, xpcompile

        fn = xpcompile.xp_compile(
            lambda x: x.T.contiguous(), when="auto", torch={"backend": "eager"}
        )
        for _ in range(4):
            fn(torch.ones(2, 3))
            xpcompile.wait()
        assert xpcompile.stats(fn)[1:3] == (1, 0), xpcompile.stats(fn)
        """
    )


def test_runs_at_low_priority_and_ends_when_idle(own_worker):
    fn = auto(torch.sin)
    warm(fn, rand(3))
    worker = own_worker()
    assert eventually(lambda: worker.nice() >= 10)
    assert xpcompile.wait(120)
    assert eventually(lambda: has_ended(worker))
    fn(rand(3))
    assert_served(fn, rand(3))


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "crashed, with signal 9"), (signal.SIGSTOP, "hangs")]
)
def test_crash_or_hang(number, cause, own_worker, monkeypatch):
    monkeypatch.setattr(process, "STALL_SECONDS", 0.5)
    fn = auto(torch.sin)
    warm(fn, rand(3))
    worker = own_worker()
    worker.send_signal(number)
    assert xpcompile.wait(120)
    with pytest.warns(FallbackWarning, match=cause) as seen:
        assert warm(fn, torch.zeros(3, dtype=torch.float64)).tolist() == [0, 0, 0]
    assert (len(seen), stats(fn).fallbacks, has_ended(worker)) == (1, 3, True)


def test_worker_that_cannot_be_started(own_worker, monkeypatch):
    monkeypatch.setattr("sys.executable", "/nowhere/python")
    with pytest.warns(FallbackWarning, match="cannot be started"):
        warm_in_background(auto(torch.sin), rand(3))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda patch: patch.delattr("os.geteuid"), "POSIX"),
        (lambda patch: patch.delattr("os.killpg"), "POSIX"),
        (lambda patch: patch.setattr("sys.frozen", True, raising=False), "Python executable"),
        (lambda patch: patch.setattr("sys.executable", "/nowhere/server"), "Python executable"),
        (lambda patch: patch.setattr("sys.executable", None), "Python executable"),
    ],
    ids=["no geteuid", "no killpg", "frozen", "embedded", "unknown executable"],
)
def test_one_warning_where_there_can_be_no_worker(change, cause, monkeypatch):
    monkeypatch.setattr("xpcompile._core.function.stats.RunningStats.outages", set())
    change(monkeypatch)
    with pytest.warns(FallbackWarning, match=cause) as seen:
        for fn in (auto(torch.sin), auto(torch.tan)):
            assert warm_in_background(fn, torch.zeros(1)).tolist() == [0]
            assert (stats(fn).compiles, stats(fn).compiled_calls) == (0, 0)
    assert len(seen) == 1


def test_deleted_working_directory_with_a_relative_cache(own_worker, monkeypatch, tmp_path):
    monkeypatch.setenv("XPCOMPILE_CACHE_DIR", "cache")
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    warm_in_background(fn := auto(torch.sin), rand(3))
    assert_served(fn, rand(3))


#: The end of a program whose graph must be compiled for it, and serve.
SERVED = """
import torch, xpcompile
from support import auto, remove_timing, warm_in_background

remove_timing()
warm_in_background(fn := auto(torch.sin), torch.ones(3))
fn(torch.ones(3))
assert (xpcompile.stats(fn).compiles, xpcompile.stats(fn).compiled_calls) == (1, 1)
"""


def another_release(folder):
    """Copy xpcompile into `folder`, with a comment more."""
    copy = shutil.copytree(
        ROOT / "xpcompile", folder / "xpcompile", ignore=shutil.ignore_patterns("__pycache__")
    )
    with (copy / "__init__.py").open("a") as file:
        print("#", folder.name, file=file)
    return folder


def test_imports_what_an_isolated_parent_does(tmp_path, monkeypatch):
    """That is what the front of its path has, and nothing from PYTHONPATH or beside the script."""
    for folder, module in [("ignored", "sitecustomize"), ("scripts", "sympy")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{module}.py").write_text("import os; os._exit(1)")
    monkeypatch.chdir(tmp_path / "scripts")
    front = ["", str(another_release(tmp_path / "vendor")), str(ROOT / "tests")]
    path = os.pathsep.join([str(tmp_path / "ignored"), str(ROOT)])
    run_python(f"import sys; sys.path[:0] = {front}{SERVED}", "-I", PYTHONPATH=path)


@pytest.mark.slow
def test_two_zipped_releases_do_not_share_graphs(tmp_path):
    for name in ("old", "new"):
        folder = another_release(tmp_path / name)
        run_python(SERVED, "-P", PYTHONPATH=shutil.make_archive(folder, "zip", folder))


def test_no_cpp_compiler(own_worker, monkeypatch, capfd):
    importlib.import_module("torch._inductor.config")  # It keeps the first CXX that it sees.
    monkeypatch.setenv("CXX", "nope")
    fn = xpcompile.xp_compile(lambda x: x.sin() + 1)
    with pytest.warns(FallbackWarning, match=r"Install g\+\+") as seen:
        for n in (3, 3, 4):
            warm_in_background(fn, rand(n))
        warm_in_background(xpcompile.xp_compile(lambda x: x.cos() + 1), rand(3))
    assert (len(seen), stats(fn).compiled_calls, capfd.readouterr()) == (1, 0, ("", ""))
    report = xpcompile.explain(fn, rand(3))
    assert not report.whole and "Install g++" in str(report)


@pytest.mark.slow
def test_a_temporary_folder_with_a_space(own_worker, monkeypatch, tmp_path):
    for name in ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR"):
        (tmp_path / f"a {name}").mkdir()
        monkeypatch.setenv(name, str(tmp_path / f"a {name}"))
    fn = xpcompile.xp_compile(lambda x: x.sin() + 1)
    warm_in_background(fn, rand(3))
    fn(rand(3))
    assert (stats(fn).compiled_calls, stats(fn).fallbacks) == (1, 0)


#: It has no ``if __name__``. It forks a child that lives on, which must not keep the worker going.
#: Nor must the worker or the compiler inherit its deafness to SIGTERM.
PARENT = """
    import os, signal, sys, time, torch, xpcompile
    from support import remove_timing
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    remove_timing()
    fn = xpcompile.xp_compile(lambda x: x.sin() + 1)
    for _ in range(3):
        fn(torch.ones(3))
    input()
    if (child := os.fork()) == 0:
        os.closerange(0, 3)
        time.sleep(1000)
    print(child, flush=True)
    input()
"""


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_ends_with_its_parent(ending, tmp_path):
    environment = slow_compiler(tmp_path)
    with start_python(PARENT, "-W", "ignore::DeprecationWarning", **environment) as parent:
        (worker,) = eventually(lambda: workers(parent.pid))
        compilers = eventually(lambda: ending == "exit" or worker.children(recursive=True))
        print(file=parent.stdin, flush=True)
        child = int(parent.stdout.readline())
        try:
            if ending == "kill":
                parent.kill()
            assert parent.communicate("\n", timeout=60) == ("", "")
            for started in [worker] if ending == "exit" else [worker, *compilers]:
                assert eventually(lambda started=started: has_ended(started))
        finally:
            os.kill(child, signal.SIGKILL)


def test_fork_while_a_compile_is_pending():
    run_python("""
        import os, torch, xpcompile
        from support import assert_served, auto, remove_timing, warm, warm_in_background

        remove_timing()
        fn, x = auto(torch.sin), torch.ones(3)
        warm(fn, x)
        child = os.fork()
        warm_in_background(fn, x)
        assert_served(fn, x)
        if child == 0:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)

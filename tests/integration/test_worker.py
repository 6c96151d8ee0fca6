"""The worker process: it stays out of the way, ends when it should, and may fail."""

import os
import signal
import time

import psutil
import pytest
import torch
from support import (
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
from xpcompile._torch.worker import courier, process

pytestmark = pytest.mark.usefixtures("cache", "untimed")


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def workers(parent=None):
    children = psutil.Process(parent).children()
    return [x for x in children if not has_ended(x) and "worker.main" in " ".join(x.cmdline())]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def own_worker(monkeypatch):
    """The test's compiles go to a new worker. Gives a function that waits for that to start."""
    others = workers()
    monkeypatch.setattr(courier, "_queue", courier._Queue())
    monkeypatch.setattr(courier, "IDLE_SECONDS", 0.2)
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
    monkeypatch.setattr("sys.executable", "/nowhere")
    with pytest.warns(FallbackWarning, match="cannot be started"):
        warm_in_background(auto(torch.sin), rand(3))


def test_no_cpp_compiler(own_worker, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("CXX", "nope")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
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
PARENT = """
    import os, sys, time, torch, xpcompile
    from support import remove_timing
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
    environment = slow_compiler(tmp_path) | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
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

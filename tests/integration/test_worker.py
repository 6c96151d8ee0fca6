"""The worker process: it stays out of the way, ends when it should, and may fail."""

import importlib
import os
import shutil
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
from support import (
    ROOT,
    assert_served,
    auto,
    rand,
    run_python,
    slow,
    start_python,
    warm,
    warm_in_background,
)

import xpcompile
from xpcompile import FallbackWarning, stats
from xpcompile._core.cache import compile_queue, process
from xpcompile._core.cache.store import REQUEST, Store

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


@pytest.mark.slow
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


@pytest.mark.skipif(
    (3, 13) <= sys.version_info < (3, 13, 3),
    reason="without a working directory, Python raises SystemError for a module's lazy attributes",
)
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


@pytest.mark.slow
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
    signal.signal(signal.SIGINT, signal.default_int_handler)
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
    while True:
        time.sleep(0.1)
"""


@pytest.mark.parametrize("ending", [slow(signal.SIGINT), signal.SIGKILL], ids=lambda x: x.name)
def test_ends_with_a_parent_that_is_interrupted_or_killed(ending, tmp_path):
    environment = slow_compiler(tmp_path)
    with start_python(PARENT, "-W", "ignore::DeprecationWarning", **environment) as parent:
        (worker,) = eventually(lambda: workers(parent.pid))
        compilers = eventually(lambda: worker.children(recursive=True))
        print(file=parent.stdin, flush=True)
        child = int(parent.stdout.readline())
        try:
            parent.send_signal(ending)
            assert parent.wait(60) == -ending
            for started in [worker, *compilers]:
                assert eventually(lambda started=started: has_ended(started))
            assert Store(REQUEST).names("") == []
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


# After a normal exit


def workers_of(cache):
    """The workers for a cache, whose parents may be gone."""
    found = []
    for each in psutil.process_iter():
        with suppress(psutil.Error):
            is_worker = "cache.worker import main" in " ".join(each.cmdline())
            if is_worker and each.environ().get("XPCOMPILE_CACHE_DIR") == str(cache):
                found.append(each)
    # A worker's fork looks like it, until that has become a compiler.
    return [x for x in found if x.pid == group_of(x)]


def group_of(process):
    with suppress(OSError):
        return os.getpgid(process.pid)


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """New workers hang at the start of Python until this function has been called."""
    (folder := tmp_path / "gate").mkdir()
    (folder / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if any('cache.worker import main' in x for x in sys.orig_argv):\n"
        f"    while not os.path.exists({str(folder / 'open')!r}):\n"
        "        time.sleep(0.02)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    yield (folder / "open").touch
    (folder / "open").touch()


#: The start of a program that asks for graphs.
ASKS = """
import multiprocessing, os, sys, time, torch, xpcompile
from support import assert_served, auto, remove_timing, warm, warm_in_background
from xpcompile._core.cache import compile_queue, process

remove_timing()

def ask(*functions, backend="eager"):
    compiled = [auto(fn, backend) for fn in functions]
    for fn in compiled:
        warm(fn, torch.ones(3))
    return compiled
"""


def test_a_short_script_leaves_its_graphs_to_the_worker_and_not_to_its_next_run(gate, cache):
    """Its first request is no graph, and too large for the socket to a worker that is not up."""
    first = """
from xpcompile._core.cache.future import GraphFuture
from xpcompile._core.cache.store import Store

compile_queue.submit(GraphFuture("0"), bytes(2**23), os.environ.copy(), Store(), lambda *x: None)
ask(torch.sin, torch.cos)
sys.exit(3)
"""
    second = """
compiled = ask(torch.sin, torch.cos)
print(xpcompile.wait(0.5), compile_queue._queue.worker, flush=True)
for fn in compiled:
    warm_in_background(fn, torch.ones(3))
    assert_served(fn, torch.ones(3))
    print(xpcompile.stats(fn).compiles)
"""
    done = run_python(ASKS + first, "-W", "error::ResourceWarning", check=False)
    assert (done.returncode, done.stdout, done.stderr) == (3, "", "")
    (worker,) = workers_of(cache)
    with start_python(ASKS + second) as again:
        waiting = again.stdout.readline()
        gate()
        assert (waiting, *again.communicate(timeout=300)) == ("False None\n", "0\n0\n", "")
    assert eventually(lambda: has_ended(worker))
    assert (len(Store().names("")), Store(REQUEST).names("")) == (2, [])


@pytest.mark.xfail(
    sys.version_info >= (3, 12, 4),
    reason="multiprocessing drops a child's KeyboardInterrupt before it runs the exit handlers",
)
@pytest.mark.slow
def test_many_children_of_multiprocessing_leave_two_workers_for_all_graphs(gate, cache):
    source = """
def job(fn):
    ask(fn)
    if fn is torch.exp:
        raise KeyboardInterrupt

functions = torch.sin, torch.cos, torch.tan, torch.tanh, torch.tanh, torch.exp
fork = multiprocessing.get_context("fork")
for child in [fork.Process(target=job, args=(fn,)) for fn in functions]:
    child.start()
"""
    run_python(ASKS + source)
    assert eventually(lambda: len(workers_of(cache)) == 2)
    gate()
    assert eventually(lambda: not workers_of(cache))
    assert (len(Store().names("")), Store(REQUEST).names("")) == (4, [])


def test_a_compile_that_is_under_way_is_finished_and_not_begun_again(cache, tmp_path):
    """The worker's `compile_request` is one that counts, and ends only after the parent has."""
    (tmp_path / "sitecustomize.py").write_text(f"""
import os, sys, time, types

def compile_request(data, parent=os.getppid()):
    with open({str(tmp_path / "compiles")!r}, "a") as file:
        print(os.getpid(), file=file)
    while os.getppid() == parent:
        time.sleep(0.02)
    return b"graph"

name = "xpcompile._core.cache.compiling"
sys.modules[name] = types.SimpleNamespace(compile_request=compile_request)
""")
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    with start_python(ASKS + "ask(torch.sin); input()", PYTHONPATH=path) as parent:
        eventually((tmp_path / "compiles").exists)
        (worker,) = workers(parent.pid)
        assert parent.communicate("\n", timeout=60) == ("", "")
    assert eventually(lambda: has_ended(worker))
    assert [Store().read(name) for name in Store().names("")] == [b"graph"]
    assert (tmp_path / "compiles").read_text() == f"{worker.pid}\n"


@pytest.mark.slow
def test_holds_nothing_of_its_parent_and_stops_when_the_cache_is_removed(cache, tmp_path):
    source = """
import fcntl, termios

os.setsid()
controller, terminal = os.openpty()
fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
os.set_inheritable(terminal, True)
os.set_inheritable(os.dup(1), True)
if os.fork():  # This is the shell, which keeps the terminal open.
    os.wait()
    print("ended", flush=True)
    sys.exit(input() or None)
ask(torch.sin, backend="inductor")
input()
"""
    environment = slow_compiler(tmp_path) | {"XDG_CACHE_HOME": str(cache)}
    flags = "-W", "ignore::DeprecationWarning"
    with start_python(ASKS + source, *flags, **environment) as shell:
        (worker,) = eventually(lambda: workers_of(cache))
        compilers = eventually(lambda: worker.children(recursive=True))
        assert worker.terminal()
        print(file=shell.stdin, flush=True)
        assert shell.stdout.readline() == "ended\n"
        assert eventually(lambda: (worker.cwd(), worker.terminal()) == ("/", None))
        worker.send_signal(signal.SIGHUP)
        assert shell.communicate("\n", timeout=60) == ("", "")
    assert (has_ended(worker), worker.nice() >= 10) == (False, True)
    cache.rename(tmp_path / "removed")
    for started in [worker, *compilers]:
        assert eventually(lambda started=started: has_ended(started))
    assert not cache.exists()


@pytest.mark.parametrize("ending", ["removed", "cleared", "out of time"])
def test_a_worker_that_starts_too_late_does_nothing(ending, gate, cache):
    limit = "process.LINGER_SECONDS = 0\n" if ending == "out of time" else ""
    run_python(f"{ASKS}{limit}ask(torch.sin)", XDG_CACHE_HOME=str(cache))
    (worker,) = workers_of(cache)
    if ending == "removed":
        shutil.rmtree(cache)
    elif ending == "cleared":
        Store().clear()
    gate()
    assert eventually(lambda: has_ended(worker))
    assert (cache.exists(), Store().names("")) == (ending != "removed", [])


@pytest.mark.slow
def test_stops_in_a_compile_when_its_time_is_up(cache, tmp_path):
    source = "process.LINGER_SECONDS = 3; ask(torch.sin, backend='inductor'); input()"
    with start_python(ASKS + source, **slow_compiler(tmp_path)) as parent:
        (worker,) = eventually(lambda: workers(parent.pid))
        compilers = eventually(lambda: worker.children(recursive=True))
        parent.communicate("\n", timeout=60)
    for started in [worker, *compilers]:
        assert eventually(lambda started=started: has_ended(started))


@pytest.mark.slow
def test_an_idle_worker_does_not_stay(cache):
    run_python(ASKS + "ask(torch.sin); xpcompile.wait()")
    assert eventually(lambda: not workers_of(cache))
    assert [x.name for x in cache.rglob("worker*")] == []

import os

# SciPy reads it when it is imported. An empty one turns off its switch, and that of scikit-learn.
os.environ.setdefault("SCIPY_ARRAY_API", "1")
os.environ.pop("XPCOMPILE_MODE", None)

import gc
import importlib
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path

import array_api_compat
import hypothesis
import pytest
import sklearn
import torch

pytest.register_assert_rewrite("support")

from support import Counter, remove_timing, use_route  # noqa: E402

from xpcompile._core.cache import backlog, interpreter  # noqa: E402
from xpcompile._core.cache.store import RESULT, Store  # noqa: E402

hypothesis.settings.register_profile(
    "same every time",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("same every time")

gc.set_threshold(50_000)  # With torch and JAX loaded, collections would take an eighth of the time.

LIBRARIES = {
    "numpy": "array_api_compat.numpy",
    "strict": "array_api_strict",
    "torch": "array_api_compat.torch",
    "jax": "jax.numpy",
}


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        help="where the tests make their tensors: cpu, an accelerator such as cuda, or simulated",
    )


def pytest_configure(config):
    if config.option.device == "simulated":
        importlib.import_module("simulated_device").install()
        in_worker = "import simulated_device; simulated_device.install()\nmain()"
        interpreter._PROGRAM = interpreter._PROGRAM.replace("main()", in_worker)


@pytest.fixture(autouse=True)
def device(pytestconfig):
    """The device that ``--device`` names. It is torch's default during the test."""
    name = pytestconfig.option.device
    with nullcontext() if name == "cpu" else torch.device(name):
        yield name


@pytest.fixture(autouse=True)
def _array_api_dispatch():
    with sklearn.config_context(array_api_dispatch=bool(os.environ["SCIPY_ARRAY_API"])):
        yield


@pytest.fixture(autouse=True)
def _seed():
    """A test gets the same random tensors whichever tests have run before it."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """No test reads or fills the user's disk cache. Inductor's lasts from one run to the next."""
    shared = Path(tempfile.gettempdir(), f"xpcompile-tests-{os.geteuid()}")
    shared.mkdir(0o700, exist_ok=True)  # Torch warns on a GPU if it is missing.
    os.environ["XDG_CACHE_HOME"] = str(shared)
    os.environ["XPCOMPILE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    # No worker stays behind: not for a test's subprocess, since the slots of this cache are taken,
    # nor for this process or its forks.
    Store().create()
    while backlog.Backlog(Store().root, "tests").take_slot() is not None:
        pass
    backlog.SLOTS = 0
    return Store(RESULT)


@pytest.fixture(autouse=True)
def _no_stored_refusals(_own_cache):
    """Tests may share graphs, but a graph that is slower in one gets its chance in the next."""
    for name in _own_cache.names(""):
        _own_cache.discard(name)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty disk cache. Its removal ends the workers that subprocesses have left behind."""
    monkeypatch.setenv("XPCOMPILE_CACHE_DIR", str(tmp_path / "a cache"))
    yield tmp_path / "a cache"
    shutil.rmtree(tmp_path / "a cache", ignore_errors=True)


@pytest.fixture
def untimed(monkeypatch):
    """Takes the clock out of ``when="auto"``. A graph takes `graph_time`, and a plain call 1."""
    return remove_timing(monkeypatch.setattr)


@pytest.fixture(params=LIBRARIES)
def xp(request):
    """Each array library in turn."""
    if request.param == "jax":
        importlib.import_module("jax").config.update("jax_enable_x64", True)
    module = importlib.import_module(LIBRARIES[request.param])
    return array_api_compat.array_namespace(module.asarray(0))


@pytest.fixture
def counter():
    return Counter()


@pytest.fixture(params=["trace", "dynamo"])
def route(request, monkeypatch):
    """The tracer, and then the last resort of a caller that waits."""
    use_route(request.param, monkeypatch)
    return request.param


@pytest.fixture
def tracer_only(monkeypatch):
    """A caller that waits has no last resort, and so compiles just what the default does."""
    use_route("trace", monkeypatch)

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it when it is imported.
os.environ.pop("XPCOMPILE_MODE", None)

import importlib

import array_api_compat
import pytest
import sklearn
import torch

pytest.register_assert_rewrite("support")

from support import Counter, force_recording  # noqa: E402

LIBRARIES = {
    "numpy": "array_api_compat.numpy",
    "strict": "array_api_strict",
    "torch": "array_api_compat.torch",
    "jax": "jax.numpy",
}


@pytest.fixture(autouse=True)
def _array_api_dispatch():
    with sklearn.config_context(array_api_dispatch=True):
        yield


@pytest.fixture(autouse=True)
def _seed():
    """A test gets the same random tensors whichever tests have run before it."""
    torch.default_generator.manual_seed(0)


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


@pytest.fixture(params=["dynamo", "recording"])
def route(request, monkeypatch):
    """Each of torch's two routes in turn."""
    if request.param == "recording":
        force_recording(monkeypatch)
    return request.param

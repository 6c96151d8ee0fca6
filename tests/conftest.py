import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it when it is imported.
os.environ.pop("XPCOMPILE_MODE", None)

import importlib

import array_api_compat
import pytest
import sklearn
from support import Counter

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
        monkeypatch.setattr("xpcompile._torch.dispatcher.Calls.are_readable", False)
    return request.param

"""Finds torch's files without importing it, which takes more than a second."""

import functools
import importlib.util
from pathlib import Path


@functools.cache
def torch_folder() -> Path:
    """Return the folder of the package ``torch``, or raise `ImportError`."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'torch'", name="torch")
    return Path(spec.origin).parent

"""Loads the extension modules that the worker has built. They come as bytes."""

import hashlib
import importlib.util
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Function

#: The loaded modules, by the hash of their files. Python never unloads one, so each is loaded once.
_modules: dict[bytes, ModuleType] = {}


def load_kernel(library: bytes) -> Function:
    """Return the function in one of Inductor's extension modules."""
    kernel: Function = getattr(load_module(compat.KERNEL_FUNCTION, library), compat.KERNEL_FUNCTION)
    return kernel


def load_module(name: str, library: bytes) -> ModuleType:
    """Load a copy of a library, so that nothing done to the cache can harm a running process."""
    key = hashlib.sha256(library).digest()
    if key not in _modules:
        with tempfile.TemporaryDirectory(prefix="xpcompile-") as folder:
            path = Path(folder, f"{name}.so")
            path.write_bytes(library)
            spec = importlib.util.spec_from_file_location(f"{Path(folder).name}.{name}", path)
            assert spec is not None
            _modules[key] = importlib.util.module_from_spec(spec)
            sys.modules.pop(spec.name, None)
    return _modules[key]

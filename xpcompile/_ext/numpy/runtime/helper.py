"""Loads ``helper.cpp`` and Inductor's kernels, and connects the two."""

import ctypes
import os
from typing import Any

from xpcompile._core.ir.prologue import Prologue
from xpcompile._core.runtime.dict_versions import by_versions
from xpcompile._core.runtime.libraries import load_kernel, load_module
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.installation import torch_folder

#: A kernel is made to read this variable in the place of Inductor's own, whose name is as long.
#: So it never meets a kernel for tensors that another thread is loading.
_DATA_GETTER = "_XPCOMPILE_ARRAY_DATA_GETTER".ljust(len(compat.DATA_GETTER), "_")

#: The helper, once a graph has brought one along. All that this process can load are alike.
_loaded: list[Any] = []


def load(library: bytes) -> Any:
    """Return the helper's module, given its file."""
    if not _loaded:
        _loaded.append(load_module("helper", library))
    return _loaded[0]


def kernel(library: bytes) -> Function:
    """Return one of Inductor's kernels as a function of arrays. The helper has to be loaded."""
    for name in compat.LIBRARIES:
        if name.encode() in library:  # Torch's import would have loaded it.
            for path in torch_folder().joinpath("lib").glob(f"{name}[.-]*"):
                ctypes.CDLL(str(path))
    os.environ[_DATA_GETTER] = str(_loaded[0].data_getter())
    return load_kernel(library.replace(compat.DATA_GETTER.encode(), _DATA_GETTER.encode()))


def quicken(prologue: Prologue) -> Prologue:
    """Return a prologue that skips the guards on libraries while those have not changed."""
    if not _loaded:
        return prologue
    _loaded[0].stamp(({},))  # It raises if Python has no watcher of dicts left.
    return prologue._replace(libraries=by_versions(prologue.libraries, _loaded[0].stamp))

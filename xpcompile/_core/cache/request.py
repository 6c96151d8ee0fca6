"""All that the worker needs to compile a trace, and the name of the result in the cache.

The name is a hash of the traced operations and of all else that decides the kernels. It has nothing
of the function's source or state in it: whatever those are, they have just led to these operations.
So an entry cannot be stale.
"""

import functools
import hashlib
import io
import pickle
import pkgutil
import platform
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any, NamedTuple

import numpy as np

from xpcompile._core.cache.toolchain import digest, processor
from xpcompile._core.ir.blocks import Graph
from xpcompile._core.ir.printer import Symbol
from xpcompile._core.util.installation import torch_folder


class Request(NamedTuple):
    """What is sent to the worker. The prologue and the epilogue stay with the caller."""

    #: The name of the `Compiler` for the trace's array library.
    compiler: str
    graph: Graph
    layouts: Sequence[Any]
    settings: Any
    #: The dynamic sizes, each as the index of an input and an axis.
    axes: Sequence[tuple[int, int]]
    backend: str
    #: ``mode`` or ``options``, if given.
    keywords: Mapping[str, Any]
    #: The `environment` of the process that asks.
    environment: str


def family_name(structure: Hashable, layouts: Sequence[Any], options: object) -> str:
    """Return the common prefix of the names of all graphs for traces with one structure."""
    devices = sorted({str(x.spec.device) for x in layouts})
    accelerators = [_describe(x) for x in devices if x.startswith("cuda")]
    return digest(environment(), structure, options, accelerators)


def _describe(accelerator: str) -> object:
    import torch

    return torch.cuda.get_device_name(accelerator), torch.cuda.get_device_capability(accelerator)


def graph_name(family: str, layouts: Sequence[Any], compiler: str) -> str:
    """Return the name of one graph of a family.

    It covers the layouts, since the sizes that a dynamic graph is compiled with decide which others
    it holds for.
    """
    return f"{family}-{digest(list(layouts))}-{compiler}"


@functools.cache
def environment() -> str:
    """Return a hash of the versions and the processor. For xpcompile, its source is hashed."""
    source = hashlib.sha256()
    for module in _modules(resources.files("xpcompile")):
        source.update(module.read_bytes())
    source.update((torch_folder() / "version.py").read_bytes())
    versions = sys.version, np.__version__, platform.libc_ver()
    return digest(source.digest(), versions, processor())


def _modules(package: Traversable) -> Iterator[Traversable]:
    """Yield the files of a package's code, which may be in an archive, or be bytecode alone."""
    for item in sorted(package.iterdir(), key=lambda x: x.name):
        if item.name.endswith((".py", ".pyc", ".cpp")):
            yield item
        elif item.name != "__pycache__" and item.is_dir():
            yield from _modules(item)


# Pickling a graph for another process


class _Pickler(pickle.Pickler):
    """Pickles operators, symbolic sizes and memory formats by name."""

    def reducer_override(self, value: Any) -> Any:
        if not type(value).__module__.startswith("torch"):
            return NotImplemented
        import torch

        from xpcompile._core.ir.operators import find_operator, is_operator

        if is_operator(value):
            return find_operator, (str(value),)
        if isinstance(value, torch.SymInt):
            return Symbol, (str(value),)
        if isinstance(value, torch.memory_format):
            # Pickle would look it up through any module that has imported torch, such as a script.
            return pkgutil.resolve_name, (str(value),)
        return NotImplemented


def dumps(value: object) -> bytes:
    data = io.BytesIO()
    _Pickler(data).dump(value)
    return data.getvalue()

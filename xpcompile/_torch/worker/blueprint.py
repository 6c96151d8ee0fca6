"""All that the worker needs to compile a recording, and the name of the result in the cache.

The name is a hash of the recorded operations and of all else that decides the kernels. It has
nothing of the function's source or state in it: whatever those are now, they have just led to
these operations. So an entry cannot be stale.
"""

import functools
import hashlib
import itertools
import os
import platform
import sys
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.runtime.surroundings import Layout, Settings

_CPU_FIELDS = ("vendor_id", "model name", "flags", "CPU implementer", "CPU part", "Features")


class Blueprint(NamedTuple):
    graph: Graph
    layouts: Sequence[Layout]
    settings: Settings
    #: As for `RecordedGraph`.
    axes: Sequence[tuple[int, int]]
    backend: str
    #: ``mode`` or ``options``, if given.
    keywords: Mapping[str, Any]
    #: The `environment` of the process that asks.
    environment: str


def family_name(structure: Hashable, layouts: Sequence[Layout], options: object) -> str:
    """The start of the names of all graphs for recordings with one structure."""
    devices = sorted({x.spec.device for x in layouts if x.spec.device.type == "cuda"}, key=str)
    accelerators = [
        (torch.cuda.get_device_name(x), torch.cuda.get_device_capability(x)) for x in devices
    ]
    return _digest(environment(), structure, options, accelerators)


def graph_name(family: str, layouts: Sequence[Layout]) -> str:
    """The sizes that a graph for any size is compiled with decide which others it holds for."""
    return f"{family}-{_digest(list(layouts))}"


@functools.cache
def environment() -> str:
    """A hash of the versions and the processor. xpcompile's version is its very source."""
    source = hashlib.sha256()
    for folder, folders, names in os.walk(Path(__file__).parents[2]):  # `rglob` takes 3 ms more.
        folders[:] = sorted({*folders} - {"__pycache__"})
        for name in sorted(x for x in names if x.endswith(".py")):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                source.update(file.read())
    versions = sys.version, torch.__version__, torch.version.git_version, platform.libc_ver()
    return _digest(source.digest(), versions, _processor())


def _processor() -> object:
    """Kernels are built for the very processor, as ``-march=native`` finds it."""
    info = Path("/proc/cpuinfo")
    with info.open() if info.exists() else open(os.devnull) as lines:
        first = itertools.takewhile(str.strip, lines)
        described = [line for line in first if line.startswith(_CPU_FIELDS)] or platform.node()
    return platform.machine(), described, torch.backends.cpu.get_cpu_capability()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

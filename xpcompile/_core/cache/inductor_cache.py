"""The private folder in which Inductor keeps what it builds for the worker.

Inductor's default lies in the shared temporary folder, where anyone could plant a kernel. This one
does not follow ``XPCOMPILE_CACHE_DIR``, because a precompiled header takes 156 MB and seconds to
build. Files may be removed under a running worker, which then compiles in a temporary folder.
"""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from xpcompile._core.cache import folders
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.interrupts import suppress

MAX_BYTES = 2**30
#: How a precompiled header starts until GCC has finished it, which takes less than so many seconds.
_UNFINISHED, _BUILD_SECONDS = b"gpcWrite", 600


def suits_inductor(path: str | Path) -> bool:
    """Return whether Inductor can use a path, which it does not quote for the compiler."""
    return not re.search(r"""[\s'"\\]""", str(path))


def create() -> Path:
    """Return the first of the possible folders that can be used, or raise a `Failure`."""
    for folder in _candidates():
        with suppress(OSError):
            folders.create(folder)
            forbids_loading = os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)
            if os.access(folder, os.W_OK) and not forbids_loading:
                return folder
    advice = "Point TMPDIR at a folder of your own that has no space in its path."
    raise Failure("there is no private folder to compile in", ForCaller(advice), hint=Hint.OUTAGE)


def existing() -> list[Path]:
    """Return the folders that workers have used. A user normally has one."""
    return [x for x in _candidates() if os.path.isdir(x) and folders.is_trusted(x)]


def usage(folder: Path) -> int:
    """Return the bytes that the files in `folder` take."""
    return sum(status.st_size for _, status in _files(folder))


def trim(folder: Path) -> None:
    """Remove the files that cannot be trusted, and the least recently used beyond the cap."""
    files = list(_files(folder))
    unsound = [x for x, status in files if not folders.is_private(status) or _is_torn(x, status)]
    for path in (*unsound, *folders.beyond(MAX_BYTES, files)):
        with suppress(OSError):
            _remove(path, folder)


def clear(folder: Path) -> None:
    """Remove all files. Raises `OSError` for one that cannot be removed."""
    for path, _ in list(_files(folder)):
        _remove(path, folder)


def _candidates() -> list[Path]:
    roots = dict.fromkeys(folders.user_roots())
    return [root / "inductor" for root in roots if suits_inductor(root)]


def _files(folder: Path) -> Iterator[folders.File]:
    return folders.statuses(Path(at, name) for at, _, names in os.walk(folder) for name in names)


def _is_torn(path: Path, status: os.stat_result) -> bool:
    """Return whether a killed compiler has left this header, which Inductor would never rebuild."""
    if path.suffix == ".gch" and time.time() > status.st_mtime + _BUILD_SECONDS:
        with suppress(OSError), path.open("rb") as file:
            start = file.read(len(_UNFINISHED))
            os.utime(path, (status.st_atime, status.st_mtime))  # This read is not a use.
            return _UNFINISHED.startswith(start)
    return False


def _remove(path: Path, top: Path) -> None:
    """Remove a file, and the folders below `top` that this leaves empty."""
    path.unlink(missing_ok=True)
    with suppress(OSError):
        for parent in path.relative_to(top).parents[:-1]:
            (top / parent).rmdir()

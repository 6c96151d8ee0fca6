"""The disk cache: one file of bytes for each name, under a cap on their total size.

What is stored is code, so only files and folders that nobody else can write to are read. A file
starts with a hash of its name and contents. No failure of the disk is an error here: an entry that
cannot be read or written is just not there.
"""

import hashlib
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from xpcompile._core.cache import folders
from xpcompile._core.util.interrupts import suppress

MAX_BYTES = 512 * 2**20
#: The kinds of entry: a compiled graph, a request in the backlog, and the result of a validation.
GRAPH, REQUEST, RESULT = _KINDS = ".graph", ".request", ".result"
_LOCK, _PARTIAL = ".lock", ".partial"


class Store:
    """The entries of one kind in the disk cache.

    That lies in `root`, or else in the folder that the environment names when this is created.
    """

    def __init__(self, kind: str = GRAPH, root: Path | None = None) -> None:
        self._kind, self.root = kind, root or _root()
        self.folder = self.root / "graphs"

    def create(self) -> None:
        """Make the folder, if the disk allows that."""
        with suppress(OSError):
            folders.create(self.folder)

    def is_private(self) -> bool:
        """Return whether only this user can write to it. A missing one will be made private."""
        return folders.is_trusted(self.folder)

    def read(self, name: str) -> bytes | None:
        """Return the data of an entry, unless it is missing, damaged or not private."""
        path, data = self.folder / (name + self._kind), None
        with suppress(OSError), path.open("rb") as file:
            if self.is_private() and folders.is_private(os.fstat(file.fileno())):
                check, rest = file.read(32), file.read()
                data = rest if check == _digest(name, rest) else None
                os.utime(path)  # It has been used, so it is the last to go.
        return data

    def has(self, name: str) -> bool:
        """Return whether there is a file for an entry, sound or not."""
        return os.path.exists(self.folder / (name + self._kind))

    def names(self, prefix: str) -> list[str]:
        return sorted(x.stem for x in self._files(self._kind) if x.name.startswith(prefix))

    def write(self, name: str, data: bytes) -> None:
        """Write an entry atomically. For a graph, also trim the cache to its cap."""
        with suppress(OSError), ExitStack() as cleanup:
            folders.create(self.folder)
            handle, partial = tempfile.mkstemp(_PARTIAL, dir=self.folder)
            cleanup.callback(Path(partial).unlink, missing_ok=True)
            with open(handle, "wb") as file:
                file.write(_digest(name, data) + data)
            os.replace(partial, self.folder / (name + self._kind))
            if self._kind == GRAPH:  # The others are written while the user's program waits.
                self._trim()

    def discard(self, name: str) -> None:
        """Remove an entry, if the disk allows that."""
        with suppress(OSError):
            (self.folder / (name + self._kind)).unlink()

    def lock_file(self, name: str) -> Path:
        """Return the file to lock while an entry is built. Raises `OSError`."""
        folders.create(self.folder)
        return self.folder / (name + _LOCK)

    def usage(self) -> tuple[int, int]:
        """Return the number of entries, and the bytes that they take."""
        sizes = [status.st_size for _, status in folders.statuses(self._files(self._kind))]
        return len(sizes), sum(sizes)

    def clear(self) -> None:
        """Remove the entries of all kinds. Raises `OSError` for one that cannot be removed."""
        for path in self._files(*_KINDS, _PARTIAL, _LOCK):
            path.unlink(missing_ok=True)

    def _trim(self) -> None:
        """Remove the entries of any kind that have gone unused for longest."""
        for path in folders.beyond(MAX_BYTES, folders.statuses(self._files(*_KINDS, _PARTIAL))):
            path.unlink(missing_ok=True)
            path.with_suffix(_LOCK).unlink(missing_ok=True)

    def _files(self, *suffixes: str) -> list[Path]:
        with suppress(OSError):
            return [self.folder / x for x in os.listdir(self.folder) if x.endswith(suffixes)]
        return []


def _root() -> Path:
    """Return the folder that the user has chosen, or else the default, or one that cannot exist."""
    if chosen := os.environ.get("XPCOMPILE_CACHE_DIR"):
        # The path may start from a home folder or a working directory that is not there.
        with suppress(OSError, RuntimeError):
            return Path(os.path.abspath(Path(chosen).expanduser()))
    return next(folders.user_roots(), Path(os.devnull))


def _digest(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()

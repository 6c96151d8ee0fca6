"""The disk cache: one file of bytes for each name, under a cap on their total size.

What is stored is code, so only files and folders that nobody else can write to are read. A file
starts with a hash of its name and contents. No failure of the disk is an error here: an entry that
cannot be read or written is just not there.
"""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import platformdirs

MAX_BYTES = 512 * 2**20
_ENTRY, _LOCK, _PARTIAL = ".graph", ".lock", ".partial"


class Store:
    """The cache as the environment names it just now."""

    def __init__(self) -> None:
        chosen = os.environ.get("XPCOMPILE_CACHE_DIR") or platformdirs.user_cache_dir("xpcompile")
        self.root = Path(os.path.abspath(os.path.expanduser(chosen)))
        self.folder = self.root / "graphs"

    def is_private(self) -> bool:
        """False if others can write to it. One that is not there yet will be made private."""
        with suppress(OSError):
            return _is_private(self.root.stat()) and _is_private(self.folder.stat())
        return True

    def read(self, name: str) -> bytes | None:
        path, data = self.folder / (name + _ENTRY), None
        with suppress(OSError), path.open("rb") as file:
            if self.is_private() and _is_private(os.fstat(file.fileno())):
                check, rest = file.read(32), file.read()
                data = rest if check == _digest(name, rest) else None
                os.utime(path)  # It has been used, so it is the last to go.
        return data

    def names(self, prefix: str) -> list[str]:
        return sorted(x.stem for x in self._files(_ENTRY) if x.name.startswith(prefix))

    def write(self, name: str, data: bytes) -> None:
        with suppress(OSError), ExitStack() as cleanup:
            self._create()
            handle, partial = tempfile.mkstemp(_PARTIAL, dir=self.folder)
            cleanup.callback(Path(partial).unlink, missing_ok=True)
            with open(handle, "wb") as file:
                file.write(_digest(name, data) + data)
            os.replace(partial, self.folder / (name + _ENTRY))
            self._trim(MAX_BYTES)

    def lock_file(self, name: str) -> Path:
        """The file to lock while an entry is built. Raises `OSError`."""
        self._create()
        return self.folder / (name + _LOCK)

    def usage(self) -> tuple[int, int]:
        """The number of entries, and the bytes that they take."""
        sizes = [status.st_size for _, status in self._statuses(_ENTRY)]
        return len(sizes), sum(sizes)

    def clear(self) -> None:
        """Raises `OSError` for what cannot be removed."""
        for path in self._files(_ENTRY, _PARTIAL, _LOCK):
            path.unlink(missing_ok=True)

    def _create(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        if not self.is_private():
            raise PermissionError(self.root)
        self.folder.mkdir(0o700, exist_ok=True)

    def _trim(self, limit: int) -> None:
        """Remove the entries that have gone unused for longest."""
        found = sorted(self._statuses(_ENTRY, _PARTIAL), key=lambda pair: -pair[1].st_mtime)
        for path, status in found:
            limit -= status.st_size
            if limit < 0:
                path.unlink(missing_ok=True)
                path.with_suffix(_LOCK).unlink(missing_ok=True)

    def _files(self, *suffixes: str) -> list[Path]:
        with suppress(OSError):
            return [self.folder / x for x in os.listdir(self.folder) if x.endswith(suffixes)]
        return []

    def _statuses(self, *suffixes: str) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self._files(*suffixes):
            with suppress(OSError):  # Another process has just removed it.
                yield path, path.stat()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()

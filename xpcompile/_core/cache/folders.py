"""Where the caches lie, and how they are kept private and small.

They hold code, so only files and folders that nobody else can write to are used.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from xpcompile._core.util.interrupts import suppress

#: A file, and its status when it was listed.
File = tuple[Path, os.stat_result]


def user_roots() -> Iterator[Path]:
    """Yield the platform's cache folder for the user, if there is one, and then temporary ones."""
    with suppress(RuntimeError):  # The user has no home folder.
        yield Path(platformdirs.user_cache_dir("xpcompile")).expanduser()
    if hasattr(os, "geteuid"):
        for temporary in filter(os.path.isabs, (os.environ.get("TMPDIR", ""), "/tmp")):
            yield Path(temporary, f"xpcompile-{os.geteuid()}")


def is_private(status: os.stat_result) -> bool:
    """Return whether only this user can write to a file. Without POSIX, that cannot be told."""
    is_own = hasattr(os, "geteuid") and status.st_uid == os.geteuid()
    return is_own and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def is_trusted(folder: Path) -> bool:
    """Return whether `folder` and its parent are private, or are not there and can be made so."""
    with suppress(OSError):
        for path in (folder.parent, folder):
            # The owner of a symbolic link can point it elsewhere at any time.
            if not is_private(path.stat()) or path.lstat().st_uid not in (0, os.geteuid()):
                return False
    return True


def create(folder: Path) -> None:
    """Make `folder` and its parent as private folders, or raise `OSError`."""
    for path in (folder.parent, folder):
        path.mkdir(0o700, parents=True, exist_ok=True)
        if not is_trusted(folder):
            raise PermissionError(f"others can write to {path}")


def statuses(paths: Iterable[Path]) -> Iterator[File]:
    """Yield each file that is still there with its status."""
    for path in paths:
        with suppress(OSError):  # Another process has just removed it.
            yield path, path.lstat()


def beyond(limit: int, files: Iterable[File]) -> Iterator[Path]:
    """Yield the files to remove for the rest to fit in `limit` bytes: the least recently used."""
    for path, status in sorted(files, key=lambda x: -max(x[1].st_atime, x[1].st_mtime)):
        limit -= status.st_size
        if limit < 0:
            yield path

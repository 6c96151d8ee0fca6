"""The worker's folder for Inductor: where it lies, and what is removed from it."""

import os
import stat

import pytest

from xpcompile._core.cache import folders, inductor_cache
from xpcompile._core.util.errors import Failure


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return inductor_cache.create()


def write(path, data=b"data", used=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    path.chmod(0o600)
    os.utime(path, used and (used, used))


def contents(folder):
    return sorted(str(x.relative_to(folder)) for x in folder.rglob("*"))


def test_it_is_private_and_the_same_for_any_cache(folder, tmp_path, cache):
    assert folder == inductor_cache.create() == tmp_path / "home/xpcompile/inductor"
    assert {stat.S_IMODE(x.stat().st_mode) for x in (folder, folder.parent)} == {0o700}


@pytest.mark.parametrize("home", ["a home", "it's", "file/home"])
def test_a_home_that_cannot_be_used(home, folder, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / home))
    assert inductor_cache.create() == tmp_path / f"xpcompile-{os.geteuid()}/inductor"
    assert inductor_cache.create() in inductor_cache.existing()


@pytest.mark.parametrize("part", [".", ".."])
def test_one_that_others_can_write_is_passed_over(part, folder):
    (folder / part).chmod(0o770)
    assert folder not in [inductor_cache.create(), *inductor_cache.existing()]


def test_none_that_is_the_users_own(folder, monkeypatch):
    monkeypatch.setattr(folders, "user_roots", lambda: [folder.parent])
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(Failure, match="no private folder"):
        inductor_cache.create()


def test_unused_files_go_first_with_their_folders(folder, monkeypatch):
    for used, name in enumerate(["a/b/old", "c/newer", "c/newest"], 1):
        write(folder / name, used=used)
    monkeypatch.setattr(inductor_cache, "MAX_BYTES", 8)
    inductor_cache.trim(folder)
    assert (contents(folder), inductor_cache.usage(folder)) == (["c", "c/newer", "c/newest"], 8)


def test_unsound_files_go(folder):
    write(folder / "open.so")
    (folder / "open.so").chmod(0o666)
    write(folder / "killed.gch", b"gpcWrite...", used=1)
    write(folder / "building.gch", b"gpcWrite...")
    write(folder / "finished.gch", b"gpch+014...", used=1)
    inductor_cache.trim(folder)
    assert contents(folder) == ["building.gch", "finished.gch"]


def test_clear_follows_no_link(folder, tmp_path):
    write(tmp_path / "other/notes")
    write(folder / "a/kernel.so")
    (folder / "link").symlink_to(tmp_path / "other")
    inductor_cache.clear(folder)
    assert (inductor_cache.usage(folder), contents(tmp_path / "other")) == (0, ["notes"])

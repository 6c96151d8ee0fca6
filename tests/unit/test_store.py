"""The disk cache, as a store of bytes."""

import os
import stat

import pytest

from xpcompile._core.cache import store
from xpcompile._core.cache.store import Store


@pytest.fixture
def filled(cache):
    Store().write("one", b"data")
    return Store()


def test_round_trip_in_a_private_folder(filled, cache):
    assert (filled.read("one"), filled.read("two"), filled.names("o")) == (b"data", None, ["one"])
    assert {stat.S_IMODE(x.stat().st_mode) for x in (cache, *cache.rglob("*"))} == {0o700, 0o600}


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_damaged_entry_is_absent(filled, damage):
    path = filled.folder / "one.graph"
    path.write_bytes(damage(path.read_bytes()))
    assert filled.read("one") is None


def test_entry_under_another_name_is_absent(filled):
    (filled.folder / "one.graph").rename(filled.folder / "two.graph")
    assert filled.read("two") is None


@pytest.mark.parametrize("part", ["", "graphs", "graphs/one.graph"])
@pytest.mark.parametrize("writer", [stat.S_IWGRP, stat.S_IWOTH])
def test_what_others_can_write_is_not_read(filled, cache, part, writer):
    (cache / part).chmod(0o700 | writer)
    assert filled.read("one") is None


def test_what_another_user_owns_is_neither_read_nor_written(filled, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    filled.write("two", b"data")
    assert (filled.read("one"), filled.names("")) == (None, ["one"])


def test_unused_entries_go_first(filled, monkeypatch):
    filled.write("two", b"data")
    for age, name in enumerate(("one", "two")):
        os.utime(filled.folder / f"{name}.graph", (age, age))
    filled.read("one")
    monkeypatch.setattr(store, "MAX_BYTES", filled.usage()[1])
    filled.write("new", b"data")
    assert filled.names("") == ["new", "one"]


@pytest.mark.parametrize("kind", [store.REQUEST, store.RESULT])
def test_other_kinds_are_kept_apart_but_trimmed_and_cleared_too(kind, filled, monkeypatch):
    other = Store(kind)
    for name in ("old", "one"):
        other.write(name, b"more")
    assert (filled.read("one"), other.read("one"), filled.usage()[0]) == (b"data", b"more", 1)
    os.utime(filled.folder / f"old{kind}", (0, 0))
    monkeypatch.setattr(store, "MAX_BYTES", 2 * filled.usage()[1])
    filled.write("one", b"data")
    assert other.names("") == ["one"]
    filled.clear()
    assert other.names("") == []


def test_failed_write_leaves_the_old_entry_and_nothing_else(filled, monkeypatch):
    def full(*paths):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", full)
    filled.write("one", b"other")
    assert (filled.read("one"), os.listdir(filled.folder)) == (b"data", ["one.graph"])


def test_folder_that_cannot_be_made(cache):
    cache.touch(0o600)
    Store().write("one", b"data")
    assert (Store().read("one"), Store().usage()) == (None, (0, 0))


def test_clear_removes_nothing_but_its_own(filled):
    (filled.folder / "notes.txt").touch()
    filled.clear()
    assert os.listdir(filled.folder) == ["notes.txt"]


@pytest.mark.parametrize("chosen", ["", "~/cache"])
def test_user_without_a_home_has_a_temporary_cache(chosen, tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setenv("XPCOMPILE_CACHE_DIR", chosen)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    Store().write("one", b"data")
    assert (Store().read("one"), Store().root.parent) == (b"data", tmp_path)


def test_nothing_is_read_where_owners_cannot_be_told(filled, monkeypatch):
    monkeypatch.delattr(os, "geteuid")
    assert (Store().read("one"), Store().is_private()) == (None, False)

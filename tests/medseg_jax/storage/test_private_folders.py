"""The cache, and what a killed job leaves of a folder."""

import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from etils import epath

from medseg_jax.errors import UserError
from medseg_jax.storage import cache, files
from medseg_jax.storage.files import require_empty, staged_folder


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A cache as earlier releases left it."""
    monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path))
    (tmp_path / "entries").mkdir()
    for folder in (tmp_path, tmp_path / "entries"):
        folder.chmod(0o755)
    return tmp_path


def test_a_cache_that_exists_becomes_private(root):
    assert mode_of(cache.cache_root() / "entries") == 0o700
    assert mode_of(cache.claim("scans").parent) == mode_of(root) == 0o700


@pytest.mark.parametrize(("mode", "neighbour"), [(0o1777, "compiled"), (0o755, "thesis")])
def test_a_folder_with_other_users_or_uses_keeps_its_permissions(root, mode, neighbour):
    (root / neighbour).mkdir()
    root.chmod(mode)
    assert (mode_of(cache.claim("scans").parent), mode_of(root)) == (0o700, mode)


def test_a_second_user_gets_entries_of_their_own(root, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    entry = cache.claim("scans")
    assert (entry.parent.name, mode_of(entry.parent)) == ("entries-54321", 0o700)
    assert mode_of(root) == mode_of(root / "entries") == 0o755


def test_a_cache_that_cannot_be_made_names_its_variable(root, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(Path, "mkdir", refuse)
    with pytest.raises(UserError, match="Set MEDSEG_CACHE"):
        cache.claim("scans")


def test_what_a_killed_job_staged_is_private_and_cleared_by_the_next(tmp_path):
    with staged_folder(epath.Path(tmp_path / "live/a")) as staged:
        (staged / "scan").write_text("")
        (hidden,) = filter(Path.is_dir, (tmp_path / "live").iterdir())
        assert mode_of(hidden) == 0o700
        shutil.copytree(tmp_path / "live", tmp_path / "killed")  # The same files, but nobody holds them.
        for parent in ("live", "killed"):
            with staged_folder(epath.Path(tmp_path / parent / "b")):
                pass
    assert sorted(os.listdir(tmp_path / "live")) == ["a", "b"] and (tmp_path / "live/a/scan").exists()
    assert os.listdir(tmp_path / "killed") == ["b"]
    assert mode_of(tmp_path / "live/a") == mode_of(tmp_path / "live")


def test_a_folder_that_was_being_filled_at_the_kill_is_completed(tmp_path, monkeypatch):
    target, killed, rename = tmp_path / "target", tmp_path / "killed", Path.rename

    def copy_before_the_last(path, new):
        if path.name == "last" and not killed.exists():
            shutil.copytree(target, killed)
        return rename(path, new)

    monkeypatch.setattr(Path, "rename", copy_before_the_last)
    target.mkdir()
    with staged_folder(epath.Path(target), last="last") as staged:
        for name in ("last", "weights"):
            (staged / name).write_text("")
    with pytest.raises(UserError, match="not empty"):
        require_empty(epath.Path(killed))
    assert sorted(os.listdir(killed)) == ["last", "weights"]


def test_an_upload_that_was_cut_short_blocks_no_retry(tmp_path, monkeypatch):
    """A local folder stands in for the bucket."""

    class Bucket:
        lost = "last"

        def pipe_file(self, path, content):
            Path(path).write_bytes(content)

        def put_file(self, source, path):
            if path.endswith(self.lost):
                raise ConnectionError
            shutil.copy(source, path)

    def upload():
        require_empty(target)
        with staged_folder(target, last="last") as staged:
            for name in ("last", "weights"):
                (staged / name).write_text("")

    (target := epath.Path(tmp_path / "bucket")).mkdir()
    monkeypatch.setattr(files, "is_local", lambda _: False)
    monkeypatch.setattr(files, "_file_system", lambda _: Bucket())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(ConnectionError):
        upload()
    Bucket.lost = "nothing"
    upload()
    assert sorted(os.listdir(target)) == ["last", "weights"] and os.listdir(tmp_path) == ["bucket"]
    with pytest.raises(UserError, match="not empty"):
        upload()

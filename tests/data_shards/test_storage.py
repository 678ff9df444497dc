import os

import pytest

from data_shards import storage


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    storage.write(f"{tmp_path}/a", "old")
    with pytest.raises(KeyboardInterrupt), storage.writing(f"{tmp_path}/a") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert storage.sizes(str(tmp_path)) == {"a": 3} and storage.read(f"{tmp_path}/a") == b"old"


def test_a_file_that_vanishes_during_a_listing_is_passed_over(tmp_path, monkeypatch):
    for name in "ab":
        storage.write(f"{tmp_path}/{name}", name)
    entries = list(os.scandir(tmp_path))
    (tmp_path / "a").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda folder: entries)
        assert storage.sizes(str(tmp_path)) == {"b": 1}


def test_only_our_own_half_written_files_are_removed(tmp_path):
    for name in ("novel.unfinished", f".{'a' * 32}.unfinished"):
        (tmp_path / name).touch()
    storage.remove_unfinished(str(tmp_path))
    assert list(storage.sizes(str(tmp_path))) == ["novel.unfinished"]

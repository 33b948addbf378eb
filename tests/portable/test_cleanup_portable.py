"""The cleanup and the backup, on every system that piggycron runs on."""

import os
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from piggycron import Scheduler
from piggycron.tasks import backup_sqlite, delete_old_files

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows holds open files")


@pytest.fixture
def uploads(tmp_path):
    (tmp_path / "uploads").mkdir()
    return tmp_path / "uploads"


def make(root, *names):
    """Files of 5 bytes, each dated a second after the last, long ago."""
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("12345")
        os.utime(root / name, (1e9 + number, 1e9 + number))


def files(root):
    return sorted(p.relative_to(root).as_posix() for p in root.rglob("[!.]*") if p.is_file())


def sweep(root, older_than="1 day", **options):
    return delete_old_files(root, older_than=older_than, age_from="modified", **options)()


def pass_days(monkeypatch, days):
    later = time.time() + days * 86400
    monkeypatch.setattr("time.time", lambda: later)


def test_a_task_deletes_old_files_and_names_them(uploads, tmp_path):
    make(uploads, "a/b/счёт.pdf", "avatars/me", "new")
    (uploads / "new").touch()
    scheduler = Scheduler(tmp_path / "store")
    cleanup = delete_old_files(uploads, older_than="1d", age_from="modified", exclude="Avatars")
    task = scheduler.add(cleanup, every="1h")
    scheduler.run_due()
    assert files(uploads) == ["avatars/me", "new"]
    assert task.history()[0].log == "deleted: a/b/счёт.pdf\n"


def test_a_file_that_is_moved_in_gets_its_full_time(uploads, tmp_path, monkeypatch):
    make(tmp_path, "elsewhere/photo")
    (tmp_path / "elsewhere/photo").rename(uploads / "photo")
    cleanup = delete_old_files(uploads, older_than="1 day")
    assert cleanup().arrived_lately == 1
    pass_days(monkeypatch, 1.1)
    assert cleanup().deleted == 1


def test_old_folders_go_once_they_are_empty(uploads, monkeypatch):
    make(uploads, "a/b/c")
    pass_days(monkeypatch, 2)
    assert sweep(uploads).folders_removed == 2
    assert os.listdir(uploads) == []


def test_the_oldest_go_until_the_folder_fits(uploads):
    make(uploads, "z/1", "2", "a/3", "z/4")
    sweep(uploads, "36000 days", max_size="10 bytes")
    assert files(uploads) == ["a/3", "z/4"]


def test_the_trash_overwrites_nothing_and_is_emptied(uploads, tmp_path, monkeypatch):
    for _ in range(2):
        make(uploads, "a/photo")
        sweep(uploads, trash=tmp_path / "trash")
    assert [name.partition("/")[2] for name in files(tmp_path / "trash")] == ["a/photo"] * 2
    pass_days(monkeypatch, 8)
    sweep(uploads, trash=tmp_path / "trash")
    assert os.listdir(tmp_path / "trash") == []


def test_a_link_or_junction_is_neither_followed_nor_deleted(uploads, tmp_path):
    make(tmp_path, "outside/file")
    try:
        if sys.platform == "win32":
            import _winapi

            _winapi.CreateJunction(str(tmp_path / "outside"), str(uploads / "link"))
        else:
            (uploads / "link").symlink_to(tmp_path / "outside")
    except OSError:
        pytest.skip("this system makes no junctions")
    assert sweep(uploads).errors == 0
    assert (uploads / "link/file").exists()


@on_windows
@pytest.mark.parametrize("trash", [None, "trash"])
def test_a_file_in_use_is_left_for_later(uploads, tmp_path, trash):
    make(uploads, "open")
    with open(uploads / "open"):
        result = sweep(uploads, trash=trash and tmp_path / trash)
    assert "0 errors; left 1 file in use for later" in str(result)
    sweep(uploads, trash=trash and tmp_path / trash)
    assert files(uploads) == []


@on_windows
def test_a_folder_cannot_be_swapped_while_it_is_swept(uploads, tmp_path):
    make(uploads, "a/file")
    result = sweep(uploads, keep=lambda path: (uploads / "a").rename(tmp_path / "a") and False)
    assert "keep= raised PermissionError" in str(result)


@pytest.mark.parametrize(
    ("directory", "cause"),
    [
        (Path(__file__).anchor, "whole file system"),
        ("~", "home folder"),
        (sys.prefix, "this Python"),
        (os.path.normcase(Path(__file__).parent), "app's code"),
    ],
    ids=range(4),
)
def test_a_dangerous_folder_is_refused(directory, cause):
    with pytest.raises(ValueError, match=cause):
        delete_old_files(directory, older_than="1d", dry_run=True)


@pytest.fixture
def backup(tmp_path):
    with closing(sqlite3.connect(tmp_path / "my site.db", isolation_level=None)) as db:
        db.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (1)")
        yield backup_sqlite(tmp_path / "my site.db", to=tmp_path / "copies", keep=1)


def test_a_backup_of_an_open_database_replaces_the_last(backup, tmp_path):
    backup()
    copy = backup()
    assert list((tmp_path / "copies").iterdir()) == [copy]
    with closing(sqlite3.connect(copy)) as db:
        assert db.execute("SELECT n FROM t").fetchall() == [(1,)]


@on_windows
def test_an_old_backup_in_use_goes_at_the_next(backup, tmp_path):
    with open(backup()):
        backup()
    copy = backup()
    assert list((tmp_path / "copies").iterdir()) == [copy]

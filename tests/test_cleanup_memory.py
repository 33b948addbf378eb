"""How a cleanup remembers, above all in `piggycron cleanup` and a call outside a task."""

import errno
import os
import random

import pytest
from support import python
from sweeping import DAY, Notes, files, moment, plant, set_clock

from piggycron.tasks import delete_old_files
from piggycron.tasks._saved_table import SavedTable

COMMAND = """
    import runpy, sys, time
    now = float(sys.argv.pop())
    time.time = lambda: now
    runpy.run_module("piggycron", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home/.local/state/piggycron"


@pytest.fixture
def call(uploads, monkeypatch):
    """A new cleanup sweeps at the time when all that arrived before `cutoff` has expired."""

    def call(cutoff, **rules):
        with monkeypatch.context() as patch:
            set_clock(patch, cutoff + DAY)
            return str(delete_old_files(uploads, older_than="1 day", **rules)())

    return call


@pytest.fixture
def command(uploads):
    def command(cutoff):
        return python(COMMAND, "cleanup", uploads, "--older-than", "1d", cutoff + DAY).stdout

    return command


def stir(uploads):
    """Make the folders busy, and give a time just before that."""
    before = moment()
    plant(uploads, "album/new")
    for folder in (uploads, uploads / "album"):
        (folder / "passing").touch()
        (folder / "passing").unlink()
    return before


@pytest.mark.parametrize("caller", ["call", "command"])
def test_a_folder_that_is_moved_in_and_written_to_waits_once(
    uploads, tmp_path, state, request, caller
):
    sweep = request.getfixturevalue(caller)
    plant(tmp_path, "album/photo")
    before = moment()
    (tmp_path / "album").rename(uploads / "album")
    stir(uploads)
    assert "kept 1 old file whose folder may have been moved in lately" in sweep(before)
    assert files(uploads) == ["album/new", "album/photo"]
    sweep(stir(uploads))
    assert files(uploads) == ["album/new"]
    assert [path.stat().st_mode & 0o77 for path in (state, *state.iterdir())] == [0, 0]


def test_a_dry_run_reads_the_memory_and_writes_none(uploads, tmp_path, state, call):
    plant(uploads, "album/photo")
    assert call(stir(uploads), dry_run=True).startswith("would delete 0 files")
    assert not (tmp_path / "home").exists()
    call(stir(uploads))
    [memory] = state.iterdir()
    saved = memory.read_bytes()
    assert call(stir(uploads), dry_run=True).startswith("would delete 1 file")
    assert memory.read_bytes() == saved


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda old: old[:-9], lambda old: old[:-13] + b"A" * 12, lambda _: b"\xff\n"],
    ids=["empty", "cut", "zeroed", "garbage"],
)
def test_a_damaged_memory_costs_one_more_wait(uploads, state, call, damage):
    plant(uploads, "album/photo")
    call(stir(uploads))
    [memory] = state.iterdir()
    memory.write_bytes(damage(memory.read_bytes()))
    assert call(stir(uploads)).startswith("deleted 0 files")
    assert call(stir(uploads)).startswith("deleted 1 file")


@pytest.mark.parametrize(
    ("place", "cause"), [("file", "Not a directory"), ("uploads/state", "inside the swept folder")]
)
def test_with_nowhere_to_remember_files_stay_and_the_result_says_why(
    uploads, tmp_path, call, monkeypatch, caplog, place, cause
):
    plant(tmp_path, "uploads/album/photo", "file")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / place))
    for _ in range(2):
        assert cause in call(stir(uploads))
    assert "busy folders will wait again" in caplog.text
    assert files(uploads) == ["album/new", "album/photo"]


def test_with_nowhere_to_remember_one_cleanup_still_waits_only_once(uploads, tmp_path, monkeypatch):
    plant(tmp_path, "uploads/album/photo", "home")
    cleanup = delete_old_files(uploads, older_than="1 day")
    cleanup()
    set_clock(monkeypatch, stir(uploads) + DAY)
    cleanup()
    assert files(uploads) == ["album/new"]


def test_a_memory_that_could_not_be_updated_is_not_believed(
    uploads, tmp_path, state, call, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    plant(uploads, "album/photo")
    call(stir(uploads))
    (uploads / "album").rename(tmp_path / "album")
    with monkeypatch.context() as patch:
        patch.setattr("os.replace", refuse)
        call(before := moment())
    assert os.listdir(state) == []
    (tmp_path / "album").rename(uploads / "album")
    stir(uploads)
    assert call(before).startswith("deleted 0 files")


@pytest.mark.parametrize("runner", ["pytest", "unittest"])
def test_a_sites_tests_leave_nothing_in_the_home_folder(uploads, tmp_path, runner):
    plant(uploads, "album/photo")
    (tmp_path / "test_site.py").write_text(
        "import unittest\n"
        "from piggycron.tasks import delete_old_files\n"
        "class Test(unittest.TestCase):\n"
        "    def test_sweep(self):\n"
        f"        assert delete_old_files({str(uploads)!r}, older_than='1ms')().deleted == 1\n"
    )
    code = f"import runpy; runpy.run_module({runner!r}, run_name='__main__')"
    assert python(code, cwd=tmp_path).returncode == 0
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize("seed", range(30))
def test_a_saved_row_outlasts_kills_and_full_disks_between_any_two_pages(monkeypatch, seed):
    class Unreliable(Notes):
        def remember(self, name, text):
            if (luck := rng.random()) < 0.04:
                raise SystemExit
            return luck > 0.1 and super().remember(name, text)

    monkeypatch.setattr("piggycron.tasks._saved_table._ROWS_IN_PAGE", 4)
    rng, memory, saved, noted = random.Random(seed), Unreliable(), {}, {}
    table = SavedTable("I", memory, "rows")
    for value in range(300):
        try:
            table.note(key := rng.randrange(25), value)
            noted[key] = value
            if (choice := rng.random()) < 0.1:
                table.save_only(table.drain())
            elif choice < 0.5:
                table.save()
            saved = saved if table.has_news else dict(noted)
        except SystemExit:
            table = SavedTable("I", memory, "rows")
            noted = {key: row[0] for key in range(25) if (row := table.get(key))}
            assert all(noted[key] >= least for key, least in saved.items())
    assert saved

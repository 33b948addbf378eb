"""trash=, and the record of what went."""

import errno
import os
import re
import shutil
import signal
import time
from contextlib import suppress

import pytest
from support import python
from sweeping import DAY, NEVER, by_date, deploy, files, moment, plant, run_once, set_clock


@pytest.fixture
def trash(tmp_path):
    return tmp_path / "var/trash"


@pytest.fixture
def today(monkeypatch):
    """The clock stands a little ahead, so that midnight cannot fall inside a test."""
    set_clock(monkeypatch, time.time() + 600)
    return time.strftime("%Y-%m-%d", time.gmtime(time.time()))


def trashed(trash):
    return [name for name in files(trash) if not name.startswith(".")]


def test_files_go_under_the_day_and_their_own_path(uploads, trash, today):
    plant(uploads, "a/b/photo", "top")
    assert str(by_date(uploads, trash=trash)()) == (
        "trashed 2 files (20 bytes), 0 errors; trashed files still use quota for 7 days"
    )
    assert trashed(trash) == [f"{today}/a/b/photo", f"{today}/top"]
    assert files(uploads) == []
    assert trash.stat().st_mode & 0o77 == 0


@pytest.mark.parametrize("there", ["a/b", "a/b/c", "a"])
def test_nothing_in_the_trash_is_overwritten(uploads, trash, today, there):
    plant(trash / today, there, size=3)
    plant(uploads, "a/b")
    by_date(uploads, trash=trash)()
    assert trashed(trash) == [f"{today}/{there}", f"{today}_2/a/b"]
    assert (trash / today / there).stat().st_size == 3


def test_no_link_in_the_trash_is_followed(uploads, trash, today, tmp_path):
    (tmp_path / "outside").mkdir()
    (trash / today).mkdir(parents=True)
    (trash / today / "a").symlink_to(tmp_path / "outside")
    (trash / today / "dangling").symlink_to(tmp_path / "outside/nothing")
    plant(uploads, "a/b", "dangling")
    by_date(uploads, trash=trash)()
    assert files(trash / f"{today}_2") == ["a/b", "dangling"]
    assert files(tmp_path / "outside") == []


def test_the_trash_is_emptied_after_its_time_and_no_sooner(uploads, trash, monkeypatch):
    plant(uploads, "a/first", "odd\nname", os.fsdecode(b"\xff"))
    cleanup = by_date(uploads, trash=trash)
    cleanup()
    between = moment()
    plant(uploads, "a/second")
    cleanup()
    set_clock(monkeypatch, between + 6.9 * DAY)
    assert cleanup().deleted == 0
    set_clock(monkeypatch, between + 7 * DAY)
    assert "deleted 3 files (30 bytes) from the trash" in str(cleanup())
    set_clock(monkeypatch, between + 8 * DAY)
    cleanup()
    assert os.listdir(trash) == []


def test_emptying_touches_only_what_this_task_put_there(uploads, trash, tmp_path, monkeypatch):
    plant(uploads, "ours", "replaced", "edited", "theirs.tmp")
    run_once(tmp_path / "store", by_date(uploads, trash=trash, patterns="*.tmp"), "other")
    run_once(tmp_path / "store", by_date(uploads, trash=trash))
    [replaced], [edited] = trash.glob("*/replaced"), trash.glob("*/edited")
    replaced.rename(tmp_path / "rescued")
    plant(replaced.parent, "replaced", "notes")
    edited.write_text("an owner's edit")
    plant(trash, "2001-01-01/by-hand")
    set_clock(monkeypatch, time.time() + 30 * DAY)
    run_once(tmp_path / "store", by_date(uploads, trash=trash))
    left = sorted(name.partition("/")[2] for name in trashed(trash))
    assert left == ["by-hand", "edited", "notes", "replaced", "theirs.tmp"]


def test_a_file_that_is_put_back_gets_its_full_time_again(uploads, trash, monkeypatch):
    plant(uploads, "photo")
    by_date(uploads, trash=trash)()
    between = moment()
    next(trash.glob("*/photo")).rename(uploads / "photo")
    set_clock(monkeypatch, between + 7 * DAY)
    by_date(uploads, "7 days", age_from="arrival", trash=trash)()
    assert files(uploads) == ["photo"]
    assert os.listdir(trash) == []


def test_a_damaged_list_neither_stops_the_emptying_nor_leads_outside(uploads, trash, monkeypatch):
    plant(uploads, "first")
    by_date(uploads, trash=trash)()
    plant(trash.parent, "outside")
    facts = (trash.parent / "outside").stat()
    with next(trash.glob(".piggycron-*")).open("a") as listing:
        listing.write(f'\n[0, {[10, int(facts.st_mtime)]}, "..", "outside"]\n7\n[1, [')
    plant(uploads, "second")
    by_date(uploads, trash=trash)()
    set_clock(monkeypatch, time.time() + 8 * DAY)
    by_date(uploads, trash=trash)()
    assert files(trash.parent) == ["outside"]


def test_what_a_killed_sweep_trashed_is_emptied_too(uploads, trash, monkeypatch):
    plant(uploads, "a", "b", "c")
    code = """
        import os, sys
        from piggycron.tasks import delete_old_files
        keep = lambda path: len(os.listdir(sys.argv[1])) == 1 and os.kill(os.getpid(), 9)
        rules = dict(older_than="1d", age_from="modified", trash=sys.argv[2], keep=keep)
        delete_old_files(sys.argv[1], **rules)()
    """
    assert python(code, uploads, trash).returncode == -signal.SIGKILL
    set_clock(monkeypatch, time.time() + 8 * DAY)
    assert by_date(uploads, NEVER, trash=trash)().deleted == 2


def test_the_size_cap_fills_the_trash_and_a_dry_run_does_not(uploads, trash, today):
    plant(uploads, "1", "2")
    rules = {"older_than": NEVER, "max_size": "10 B", "trash": trash}
    assert str(by_date(uploads, dry_run=True, **rules)()).startswith("would trash 1 file")
    assert not trash.exists()
    by_date(uploads, **rules)()
    assert trashed(trash) == [f"{today}/1"]


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("uploads", "inside the swept folder"),
        ("uploads/.trash", "inside the swept folder"),
        ("link/trash", "inside the swept folder"),
        (".", "holds the swept folder"),
        ("file/trash", "is a file"),
    ],
)
def test_a_trash_in_the_wrong_place_is_refused(uploads, tmp_path, place, cause):
    (tmp_path / "link").symlink_to(uploads)
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=f"trash=.*{cause}"):
        by_date(uploads, trash=tmp_path / place)


def test_a_trash_that_comes_to_be_on_another_file_system_is_refused(uploads, tmp_path, mount):
    plant(uploads, "file")
    cleanup = by_date(uploads, trash=tmp_path / "disk/trash")
    mount(tmp_path / "disk", "-t", "tmpfs", "tmpfs")
    with pytest.raises(ValueError, match="another file system"):
        cleanup()
    assert files(uploads) == ["file"]


@pytest.mark.parametrize("with_trash", [False, True])
def test_a_full_disk_is_freed_by_the_cap_or_from_the_trash(tmp_path, mount, with_trash):
    mount(disk := tmp_path / "disk", "-t", "tmpfs", "-o", "size=4m", "tmpfs")
    for number in range(20):
        plant(disk / "uploads", f"{number}/photo")
        (disk / f"uploads/{number}/photo").write_bytes(bytes(20_000))
    rules = {"age_from": "arrival", "max_size": "200 kB", "min_age": "1ms", "trash_for": "1ms"}
    cleanup = by_date(disk / "uploads", trash=disk / "trash" if with_trash else None, **rules)
    scheduler, task = deploy(disk / "store", cleanup)
    moment()
    if with_trash:
        run_once(disk / "store", cleanup)
    task.schedule()
    with suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass
    moment()
    [run] = scheduler.run_due()
    assert run.outcome == "ok"
    assert "deleted 10 files (200.0 kB)" in run.detail


def test_the_log_names_what_was_trashed_and_emptied(uploads, trash, tmp_path, today, monkeypatch):
    plant(uploads, "a/two\nlines")
    cleanup = by_date(uploads, trash=trash)
    assert run_once(tmp_path / "store", cleanup).log == "trashed: a/two\\nlines\n"
    set_clock(monkeypatch, time.time() + 8 * DAY)
    log = run_once(tmp_path / "store", cleanup).log
    assert log == f"deleted from the trash: {today}/a/two\\nlines\n"


@pytest.mark.parametrize(("length", "named"), [(10, 200), (250, 69)])
def test_the_log_names_200_files_if_they_fit_and_counts_the_rest(uploads, tmp_path, length, named):
    plant(uploads, *(f"{n:0{length}}" for n in range(300)))
    *names, last = run_once(tmp_path / "store", by_date(uploads)).log.splitlines()
    assert len([name for name in names if re.fullmatch(r"deleted: \d+", name)]) == named
    assert last == f"deleted {300 - named} more files, not named here"


@pytest.fixture
def disk(tmp_path, mount):
    """With two uploads, of which a cap of 100 kB takes one."""
    mount(disk := tmp_path / "disk", "-t", "tmpfs", "-o", "size=4m", "tmpfs")
    for name in ("1", "2"):
        plant(disk / "uploads", name)
        (disk / "uploads" / name).write_bytes(bytes(100_000))
        os.utime(disk / "uploads" / name, (1e9, 1e9))
    return disk


def capped(disk, **rules):
    return by_date(disk / "uploads", NEVER, max_size="100 kB", trash=disk / "trash", **rules)


def fill(disk):
    with suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass


def test_a_trash_that_cannot_be_written_is_named_as_the_cause(disk, tmp_path):
    fill(disk)
    run = run_once(tmp_path / "store", capped(disk))
    assert run.outcome == "failed"
    assert f"is full, and the trash '{disk}/trash' cannot be written. To make room" in run.summary
    assert "200.0 kB left, 100.0 kB could not be taken;" in run.detail
    assert files(disk / "uploads") == ["1", "2"]


def test_a_run_fails_while_the_disk_is_full_and_the_trash_holds_space(disk, tmp_path):
    assert run_once(tmp_path / "store", capped(disk)).outcome == "ok"
    fill(disk)
    run = run_once(tmp_path / "store", capped(disk))
    assert run.outcome == "failed"
    assert "holds 100.0 kB. To make room, delete its oldest day folders" in run.summary
    assert "holds 100.0 kB. To make room" in str(capped(disk, dry_run=True)())
    assert len(trashed(disk / "trash")) == 1
    shutil.rmtree(next((disk / "trash").glob("2*")))
    assert run_once(tmp_path / "store", capped(disk)).outcome == "ok"


def test_a_full_quota_is_noticed_though_the_disk_has_room(uploads, trash, monkeypatch):
    def refuse(**_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    plant(uploads, "photo")
    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    with pytest.raises(OSError, match=r"quota is full, and the trash .* holds 10 bytes"):
        by_date(uploads, trash=trash)()


def test_a_cleanup_leaves_another_its_time_in_a_shared_trash(uploads, trash, monkeypatch):
    plant(uploads, "a.tmp", "b.jpg")
    by_date(uploads, patterns="*.jpg", trash=trash, trash_for="30 days")()
    brief = by_date(uploads, patterns="*.tmp", trash=trash, trash_for="1h")
    brief()
    set_clock(monkeypatch, time.time() + DAY)
    brief()
    assert [os.path.basename(name) for name in trashed(trash)] == ["b.jpg"]
    set_clock(monkeypatch, time.time() + 30 * DAY)
    brief()
    assert os.listdir(trash) == []


@pytest.mark.parametrize(("trash_for", "days", "deleted"), [("1h", 1, 1), ("30 days", 8, 0)])
def test_a_new_trash_for_applies_to_what_is_there(
    uploads, trash, monkeypatch, trash_for, days, deleted
):
    plant(uploads, "photo")
    by_date(uploads, trash=trash)()
    set_clock(monkeypatch, time.time() + days * DAY)
    assert by_date(uploads, trash=trash, trash_for=trash_for)().deleted == deleted


def kill_in_a_move(uploads, trash, now):
    code = """
        import os, sys, time
        from piggycron.tasks import delete_old_files
        time.time = lambda: float(sys.argv[3])
        os.rename = lambda *_, **__: os.kill(os.getpid(), 9)
        delete_old_files(sys.argv[1], older_than="1d", age_from="modified", trash=sys.argv[2])()
    """
    assert python(code, uploads, trash, str(now)).returncode == -signal.SIGKILL


def test_a_file_whose_move_was_killed_gets_its_own_place_in_the_trash(uploads, trash, today):
    plant(uploads, "cat.jpg")
    kill_in_a_move(uploads, trash, time.time())
    by_date(uploads, trash=trash)()
    assert trashed(trash) == [f"{today}/cat.jpg"]
    assert (trash / today / "cat.jpg").stat().st_size == 10


def test_what_a_killed_move_left_in_the_trash_is_emptied(uploads, trash, monkeypatch):
    plant(uploads, "cat.jpg")
    kill_in_a_move(uploads, trash, time.time())
    by_date(uploads, trash=trash)()
    set_clock(monkeypatch, time.time() + 8 * DAY)
    by_date(uploads, trash=trash)()
    assert os.listdir(trash) == []


def copy_whole_seconds(source, target):
    """As tar does."""
    shutil.copyfile(source, target)
    os.utime(target, (int(os.stat(source).st_mtime),) * 2)


def restore(trash, copy):
    trash.rename(original := trash.with_name("original"))
    shutil.copytree(original, trash, copy_function=copy)


@pytest.mark.parametrize("copy", [shutil.copy2, copy_whole_seconds])
def test_a_trash_that_was_restored_from_a_backup_is_emptied(uploads, trash, monkeypatch, copy):
    plant(uploads, "a/photo")
    os.utime(uploads / "a/photo", (1e9 + 0.75,) * 2)
    by_date(uploads, trash=trash)()
    restore(trash, copy)
    set_clock(monkeypatch, time.time() + 8 * DAY)
    assert by_date(uploads, trash=trash)().deleted == 1
    assert os.listdir(trash) == []


def test_files_that_lost_their_dates_in_the_trash_stay_and_are_counted(uploads, trash, monkeypatch):
    plant(uploads, "a", "b")
    by_date(uploads, trash=trash)()
    restore(trash, shutil.copyfile)
    set_clock(monkeypatch, time.time() + 8 * DAY)
    assert "left 2 files in the trash whose size or date" in str(by_date(uploads, trash=trash)())
    assert len(trashed(trash)) == 2


def test_a_trash_that_a_moved_folder_left_behind_is_reported(uploads, trash, today, monkeypatch):
    plant(uploads, "photo")
    by_date(uploads, trash=trash)()
    cleanup = by_date(uploads.rename(uploads.with_name("moved")), trash=trash)
    set_clock(monkeypatch, time.time() + 8 * DAY)
    assert "overdue" not in str(cleanup())
    set_clock(monkeypatch, time.time() + 8 * DAY)
    assert f"the trash's folder {today} is overdue" in str(cleanup())
    assert trashed(trash) == [f"{today}/photo"]
    shutil.rmtree(trash / today)
    assert "overdue" not in str(cleanup())

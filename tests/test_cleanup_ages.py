"""When a file's age begins, and what a sweep does with progress that other rules saved."""

import os
import shutil
import time
from contextlib import closing

import pytest
from support import python
from sweeping import (
    DAY,
    NEVER,
    Clock,
    Notes,
    by_date,
    deploy,
    files,
    moment,
    plant,
    run_once,
    set_clock,
    stop_after_each_file,
)

from piggycron import Scheduler, current_run
from piggycron._preview import preview
from piggycron.tasks import delete_old_files
from piggycron.tasks._sweep import Sweep
from piggycron.testing import sandbox


@pytest.fixture
def sweep(uploads, tmp_path, monkeypatch):
    """Run the task at the time when all that arrived before `cutoff` has expired."""

    def sweep(cutoff=None):
        with monkeypatch.context() as patch:
            if cutoff:
                patch.setattr("piggycron.tasks._sweep.time", Clock(cutoff + DAY))
            return run_once(tmp_path / "store", delete_old_files(uploads, older_than="1 day"))

    return sweep


@pytest.mark.parametrize("has_run", [True, False])
@pytest.mark.parametrize("then", ["thumbnail", "chmod", "nothing"])
def test_an_album_that_is_moved_in_gets_its_full_time(uploads, tmp_path, sweep, has_run, then):
    plant(tmp_path, "album/photo", "album/deep/photo")
    if has_run:
        sweep()
    before = moment()
    (tmp_path / "album").rename(uploads / "album")
    moment()
    if then == "thumbnail":
        plant(uploads, "album/thumbnail")
    elif then == "chmod":
        (uploads / "album").chmod(0o755)
    assert sweep(before).detail.startswith("deleted 0 files")
    after = moment()
    plant(uploads, "album/later", "later")
    sweep(after)
    assert files(uploads) == ["album/later", "later"]


def test_an_album_that_replaces_one_of_its_name_gets_its_full_time(uploads, tmp_path, sweep):
    plant(tmp_path, "album/photo", "uploads/album/other")
    sweep()
    before = moment()
    (uploads / "album").rename(tmp_path / "former")
    (tmp_path / "album").rename(uploads / "album")
    plant(uploads, "album/thumbnail")
    sweep(before)
    assert files(uploads) == ["album/photo", "album/thumbnail"]


@pytest.mark.parametrize("was_missed", [True, False])
def test_an_album_that_comes_back_gets_its_full_time(uploads, tmp_path, sweep, was_missed):
    plant(uploads, "album/photo")
    sweep()
    (uploads / "album").rename(tmp_path / "album")
    if was_missed:
        sweep()
    before = moment()
    (tmp_path / "album").rename(uploads / "album")
    sweep(before)
    assert files(uploads) == ["album/photo"]


@pytest.mark.parametrize("change", ["added", "removed"])
def test_an_album_that_comes_back_changed_gets_its_full_time(uploads, tmp_path, sweep, change):
    plant(uploads, "album/photo", "album/deep/photo", "album/blurred")
    sweep()
    (uploads / "album").rename(tmp_path / "album")
    if change == "added":
        plant(tmp_path, "album/thumbnail")
    else:
        (tmp_path / "album/blurred").unlink()
    before = moment()
    (tmp_path / "album").rename(uploads / "album")
    assert sweep(before).detail.startswith("deleted 0 files")
    after = moment()
    plant(uploads, "album/later", "later")
    sweep(after)
    assert files(uploads) == ["album/later", "later"]


def test_a_move_is_not_hidden_by_setting_back_the_date_of_the_top(uploads, tmp_path, sweep):
    plant(tmp_path, "album/photo")
    before = moment()
    (tmp_path / "album").rename(uploads / "album")
    os.utime(uploads, (1e9, 1e9))  # as rsync -a does
    sweep(before)
    assert files(uploads) == ["album/photo"]


def test_a_chmod_after_each_upload_keeps_no_expired_file(uploads, tmp_path, sweep, monkeypatch):
    plant(uploads, "user/deep/old", "user/old")
    sweep()
    between = moment()
    for name in ("user/deep/new", "user/new", "new"):
        plant(uploads, name)
        moment()
        (uploads / name).parent.chmod(0o755)
        moment()
    listed = []
    scheduler, _ = deploy(tmp_path / "store", delete_old_files(uploads, older_than="1 day"))
    with monkeypatch.context() as patch:
        set_clock(patch, between + DAY)
        preview(scheduler, "cleanup", listed.append)
    assert sorted(listed) == ["user/deep/old", "user/old"]
    sweep(between)
    assert files(uploads) == ["new", "user/deep/new", "user/new"]


def test_an_upload_by_way_of_the_top_and_a_chmod_are_no_move(uploads, sweep):
    plant(uploads, "user/old")
    sweep()
    between = moment()
    plant(uploads, "new")
    (uploads / "new").rename(uploads / "user/new")
    (uploads / "user").chmod(0o755)
    sweep(between)
    assert files(uploads) == ["user/new"]


def test_with_nothing_remembered_a_chmod_is_still_no_move(uploads, monkeypatch):
    plant(uploads, "user/old")
    between = moment()
    plant(uploads, "user/new")
    moment()
    (uploads / "user").chmod(0o755)
    set_clock(monkeypatch, between + DAY)
    delete_old_files(uploads, older_than="1 day")()
    assert files(uploads) == ["user/new"]


def test_a_cleanup_that_is_called_directly_remembers_between_its_calls(
    uploads, tmp_path, monkeypatch
):
    plant(tmp_path, "album/photo", "uploads/busy/old")
    cleanup = delete_old_files(uploads, older_than="1 day")
    cleanup()
    before = moment()
    (tmp_path / "album").rename(uploads / "album")
    moment()
    plant(uploads, "album/thumbnail", "busy/new")
    set_clock(monkeypatch, before + DAY)
    cleanup()
    assert files(uploads) == ["album/photo", "album/thumbnail", "busy/new"]


def test_every_folder_is_remembered_however_many(uploads, sweep):
    folders = [str(number) for number in range(21_000)]
    plant(uploads, *(f"{folder}/old" for folder in folders))
    sweep()
    between = moment()
    plant(uploads, "new", *(f"{folder}/new" for folder in folders))
    assert sweep(between).detail.startswith("deleted 21,000 files")


def test_sweeps_that_always_stop_forget_just_the_folders_that_have_gone(uploads, monkeypatch):
    def sweep_with_a_stop():
        with closing(Sweep(cleanup._rules, memory, None)) as first:
            state = [first.advance(0) for _ in range(12)][-1]
        with closing(Sweep(cleanup._rules, memory, None)) as second:
            second.adopt(state)
            second.advance(60)
        return sum(map(len, memory.texts.values()))

    plant(uploads, *(f"{name}/deep/old" for name in range(31)))
    memory, cleanup = Notes(), delete_old_files(uploads, older_than="1 day")
    full = sweep_with_a_stop()
    for number in range(15):
        shutil.rmtree(uploads / str(number))
    assert sweep_with_a_stop() == full
    between = moment()
    sizes = [sweep_with_a_stop() for _ in range(20)]
    assert sizes[-1] == min(sizes) == pytest.approx(full * 33 / 63, abs=4)
    plant(uploads, "new", *(f"{name}/new" for name in range(15, 31)))
    set_clock(monkeypatch, between + DAY)
    *_, result = cleanup.legs(memory=memory)
    assert result.deleted == 16


def test_the_folders_are_remembered_in_every_kind_of_store(uploads, store, monkeypatch):
    plant(uploads, "busy/old")
    cleanup = delete_old_files(uploads, older_than="1 day")
    scheduler, task = deploy(store, cleanup)
    task.schedule()
    scheduler.run_due()
    between = moment()
    plant(uploads, "busy/new", "new")
    monkeypatch.setattr("piggycron.tasks._sweep.time", Clock(between + DAY))
    task.schedule()
    scheduler.run_due()
    scheduler.stop()
    assert files(uploads) == ["busy/new", "new"]


@pytest.mark.parametrize("age_from", ["arrival", "modified"])
def test_a_date_years_ahead_counts_from_arrival(uploads, monkeypatch, age_from):
    plant(uploads, "sub/photo")
    for name in ("sub/photo", "sub"):
        os.utime(uploads / name, (time.time() + 3650 * DAY,) * 2)
    cleanup = by_date(uploads, age_from=age_from)
    assert cleanup().deleted == 0
    set_clock(monkeypatch, time.time() + DAY + 1)
    cleanup()
    assert os.listdir(uploads) == []


@pytest.mark.parametrize("rules", ["", "max_size='1GB'"])
def test_unreadable_folders_that_are_not_swept_are_no_error(folder, mount, rules):
    for name in ("lost+found", ".snapshots", "private"):
        (folder / name).mkdir(mode=0)
    mount(folder / "volume", "-t", "tmpfs", "-o", "mode=0", "tmpfs")
    code = f"""
        import os, sys
        from piggycron.tasks import delete_old_files
        cleanup = delete_old_files(sys.argv[1], older_than="1d", exclude="private", {rules})
        cleanup()
        os.setuid(65534)
        print(cleanup().errors)
    """
    assert python(code, folder).stdout == "0\n"


AVATARS = [f"avatars/deep/{n}.png" for n in range(6)]


def pause_inside_avatars(store, root, **rules):
    def keep(path):
        task.pause()

    scheduler, task = deploy(store, by_date(root, keep=keep, **rules))
    task.schedule()
    assert [run.outcome for run in scheduler.run_due()] == ["stopped"]
    return keep


def resume(store, cleanup):
    scheduler, task = deploy(store, cleanup)
    for _ in range(50):
        task.resume()
        if (outcome := scheduler.run_due()[-1].outcome) != "stopped":
            return outcome
    return None


CAPPED = {"older_than": NEVER, "max_size": "1 B"}


@pytest.mark.parametrize("before", [{}, CAPPED], ids=["by age", "by size"])
@pytest.mark.parametrize(
    "change",
    [
        {"exclude": ["avatars"]},
        {"exclude": ["*.png"]},
        {"patterns": "*.tmp"},
        {"recursive": False},
        {"older_than": NEVER, "max_size": None},
        {"older_than": NEVER, "max_size": "50 B"},
        {"older_than": NEVER, "min_age": NEVER},
        {"age_from": "arrival"},
        {"dry_run": True},
        {"keep": lambda path: True},
    ],
    ids=lambda change: "+".join(change),
)
def test_a_resumed_sweep_obeys_todays_rules(uploads, tmp_path, monkeypatch, before, change):
    stop_after_each_file(monkeypatch)
    plant(uploads, *AVATARS)
    keep = pause_inside_avatars(tmp_path / "store", uploads, **before)
    left = files(uploads)
    assert len(left) == 5
    assert resume(tmp_path / "store", by_date(uploads, **{"keep": keep, **before, **change}))
    assert files(uploads) == left


def test_a_resumed_sweep_uses_todays_trash(uploads, tmp_path, monkeypatch):
    stop_after_each_file(monkeypatch)
    plant(uploads, *AVATARS)
    keep = pause_inside_avatars(tmp_path / "store", uploads)
    resume(tmp_path / "store", by_date(uploads, keep=keep, trash=tmp_path / "trash"))
    assert len(list((tmp_path / "trash").rglob("*.png"))) == 5


def test_a_dry_run_that_is_made_real_goes_back_for_what_it_passed(uploads, tmp_path, monkeypatch):
    stop_after_each_file(monkeypatch)
    plant(uploads, *AVATARS)
    keep = pause_inside_avatars(tmp_path / "store", uploads, dry_run=True)
    resume(tmp_path / "store", by_date(uploads, keep=keep))
    assert files(uploads) == []


def test_a_resumed_sweep_starts_anew_in_todays_directory(uploads, tmp_path, monkeypatch):
    stop_after_each_file(monkeypatch)
    plant(uploads, *AVATARS)
    plant(tmp_path / "other", "top", *AVATARS)
    (link := tmp_path / "link").symlink_to(uploads)
    keep = pause_inside_avatars(tmp_path / "store", link)
    link.unlink()
    link.symlink_to(tmp_path / "other")
    resume(tmp_path / "store", by_date(link, keep=keep))
    assert len(files(uploads)) == 5
    assert files(tmp_path / "other") == []


def test_progress_that_the_first_release_saved_leads_into_no_excluded_folder(uploads, tmp_path):
    def first_release():
        way = [[[], False, 1, 0], [["avatars"], True, 1, 0], [["deep"], True, 0, 0]]
        current_run().step(f"sweep {uploads}", lambda: {"result": {"dry_run": False}, "way": way})
        task.pause()
        current_run().checkpoint()

    plant(uploads, "old", *AVATARS)
    scheduler, task = deploy(tmp_path / "store", first_release)
    task.schedule()
    scheduler.run_due()
    assert resume(tmp_path / "store", by_date(uploads, exclude="avatars")) == "ok"
    assert files(uploads) == AVATARS


def test_in_the_sandbox_neither_the_folder_nor_the_trash_is_touched(uploads, tmp_path):
    plant(uploads, "old")
    scheduler = Scheduler(tmp_path / "store")
    scheduler.add(by_date(uploads, max_size="1 B", trash=tmp_path / "trash"), every="1h")
    with sandbox(scheduler) as box:
        assert box.advance("1h")[0].outcome == "ok"
    assert files(tmp_path) == ["uploads/old"]


def test_a_folder_in_doubt_that_a_link_excludes_holds_up_no_other_file(uploads, monkeypatch):
    for name in ("v2/oldest", "newer"):
        plant(uploads, name)
        before = moment()
    plant(uploads, "v2/young")
    (uploads / "current").symlink_to("v2")
    set_clock(monkeypatch, before + 3600)
    delete_old_files(uploads, older_than="1d", max_size="20 B", exclude="current")()
    assert files(uploads) == ["v2/oldest", "v2/young"]


def test_no_newer_file_goes_for_size_in_place_of_one_whose_folder_is_in_doubt(
    uploads, tmp_path, monkeypatch
):
    def write(name):
        (uploads / name).parent.mkdir(exist_ok=True)
        (uploads / name).write_bytes(bytes(1000))
        return moment()

    def sweep_an_hour_after(instant):
        monkeypatch.setattr("piggycron.tasks._sweep.time", Clock(instant + 3600))
        return run_once(tmp_path / "s", delete_old_files(uploads, older_than="1d", max_size="3kB"))

    *_, before = map(write, ["busy/oldest", "newer"])
    *_, after = map(write, ["busy/young", "young"])
    assert "may have been moved in" in sweep_an_hour_after(before).detail
    assert len(files(uploads)) == 4
    assert sweep_an_hour_after(after).outcome == "ok"
    assert files(uploads) == ["busy/young", "newer", "young"]

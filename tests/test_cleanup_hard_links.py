"""Files that have several names."""

import json
import os
import random
import signal
import time
import tracemalloc
from contextlib import closing
from types import SimpleNamespace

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

from piggycron._preview import preview
from piggycron.tasks import delete_old_files
from piggycron.tasks._sweep import Sweep
from piggycron.tasks._table import Table


@pytest.fixture
def twins(uploads):
    """The oldest of three files is called both a and sub/z."""
    plant(uploads, "a")
    link(uploads, "a", "sub/z")
    for number, name in enumerate("mn", 1):
        moment()
        plant(uploads, name)
        os.utime(uploads / name, (1e9 + number,) * 2)
    moment()
    return uploads


def link(root, name, *others):
    for other in others:
        (root / other).parent.mkdir(parents=True, exist_ok=True)
        os.link(root / name, root / other)


def run_with_stops(scheduler, task, monkeypatch, steps):
    """Each run is stopped after as many steps as `steps` returns."""
    monkeypatch.setattr("piggycron._worker.terms.Terms.is_spent", lambda _: next(answers, True))
    task.schedule()
    for _ in range(300):
        answers = iter([False] * steps())
        if {"ok", "failed"} & {run.outcome for run in scheduler.run_due()}:
            return
    raise AssertionError("the sweep never ends")


@pytest.mark.parametrize("name", ["a", "sub/z"])
@pytest.mark.parametrize("rule", ["keep", "link"])
def test_no_name_goes_for_size_while_another_stays(twins, rule, name):
    (twins / "current").symlink_to(name)
    rules = {"keep": lambda path: path == twins / name} if rule == "keep" else {"exclude": "curr*"}
    assert by_date(twins, NEVER, max_size="20 B", **rules)().size == 20
    assert files(twins) == ["a", "current", "n", "sub/z"]


@pytest.mark.parametrize("name", ["a", "z"])
def test_no_name_goes_for_size_if_keep_raises_for_one(twins, name):
    with pytest.raises(OSError, match="30 bytes left, 10 bytes could not be taken;"):
        by_date(twins, NEVER, max_size="20 B", keep=lambda path: path.name == name and 1 / 0)()
    assert files(twins) == ["a", "m", "n", "sub/z"]


def test_an_expired_file_that_cannot_be_taken_is_stuck_once(twins):
    os.utime(twins / "a", (0, 0))
    cleanup = by_date(twins, "15000d", max_size="10 B", keep=lambda p: p.name in "az" and 1 / 0)
    with pytest.raises(OSError, match="20 bytes left, 10 bytes could not be taken;"):
        cleanup()


@pytest.mark.parametrize("name", ["a", "z"])
def test_a_kept_name_settles_it_though_keep_raises_for_another(twins, name):
    answers = {name: True, "m": False}
    by_date(twins, NEVER, max_size="20 B", keep=lambda path: answers[path.name])()
    assert files(twins) == ["a", "n", "sub/z"]


def test_no_name_goes_for_size_if_the_folder_of_one_is_read_only(twins, monkeypatch):
    def access(name, mode, *, dir_fd=None, access=os.access):
        is_sub = dir_fd is not None and os.path.samestat(os.stat(dir_fd), os.stat(twins / "sub"))
        return not (is_sub and mode & os.W_OK) and access(name, mode, dir_fd=dir_fd)

    monkeypatch.setattr("os.access", access)
    with pytest.raises(OSError, match="'sub/z': its folder cannot be written"):
        by_date(twins, NEVER, max_size="20 B")()
    assert files(twins) == ["a", "m", "n", "sub/z"]


def test_no_stop_comes_between_two_names(twins, tmp_path, monkeypatch):
    """Taking the first makes the second look newly arrived."""
    stop_after_each_file(monkeypatch)
    cleanup = delete_old_files(
        twins, older_than=NEVER, max_size="20 B", min_age="1ms", keep=lambda _: task.pause() and 0
    )
    scheduler, task = deploy(tmp_path / "store", cleanup)
    task.schedule()
    for _ in range(4):
        scheduler.run_due()
        task.resume()
    assert files(twins) == ["m", "n"]


SITE = """
    import json, os, signal, sys, time, types
    from piggycron import Scheduler
    from piggycron.tasks import _sweep, delete_old_files

    uploads, store, rules, now, takes = json.loads(sys.argv[1])
    _sweep.time = types.SimpleNamespace(time=lambda: now, monotonic=time.monotonic)

    def dying(take):
        def call(*names, **folders):
            global takes
            take(*names, **folders)
            if folders and not (takes := takes - 1):
                os.kill(os.getpid(), signal.SIGKILL)
        return call

    os.unlink, os.rename = dying(os.unlink), dying(os.rename)
    cleanup = delete_old_files(uploads, **rules)
    if store:
        scheduler = Scheduler(store)
        scheduler.add(cleanup, name="cleanup").schedule(key="once")
        scheduler.run_due()
    else:
        cleanup()
"""


@pytest.mark.parametrize("takes", [1, 2])
@pytest.mark.parametrize("caller", ["task", "call"])
@pytest.mark.parametrize("has_trash", [False, True])
@pytest.mark.parametrize("rule", ["age", "size"])
def test_a_kill_between_two_names_restarts_no_age(
    uploads, tmp_path, monkeypatch, rule, has_trash, caller, takes
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    plant(uploads, "a")
    link(uploads, "a", "b", "c", "../backup")
    now = moment() + DAY
    plant(uploads, "newer")
    rules = {"older_than": "1 day"} if rule == "age" else {"older_than": NEVER, "max_size": "10 B"}
    rules["trash"] = str(tmp_path / "trash") if has_trash else None
    site = [str(uploads), str(tmp_path / "store") if caller == "task" else None, rules, now]
    assert python(SITE, json.dumps([*site, takes])).returncode == -signal.SIGKILL
    assert len(files(uploads)) == 4 - takes
    assert python(SITE, json.dumps([*site, 0])).returncode == 0
    assert files(uploads) == ["newer"]


@pytest.fixture
def pausing(uploads, tmp_path, monkeypatch):
    """Gives a function that runs a cleanup until one more name has gone. All are long expired."""
    stop_after_each_file(monkeypatch)

    def pausing(**rules):
        monkeypatch.setattr("piggycron.tasks._sweep.time", Clock(moment() + DAY))
        cleanup = delete_old_files(
            uploads, older_than="1d", keep=lambda _: task.pause() and 0, **rules
        )
        scheduler, task = deploy(tmp_path / "store", cleanup)
        task.schedule()

        def go_on():
            task.resume()
            return scheduler.run_due()[-1]

        return go_on

    return pausing


@pytest.mark.parametrize("has_trash", [False, True])
def test_a_stop_between_two_names_restarts_no_age(uploads, tmp_path, pausing, has_trash):
    plant(uploads, "a", "m")
    link(uploads, "a", "b", "sub/c", "../backup")
    link(uploads, "m", "sub/n")
    go_on = pausing(trash=tmp_path / "trash" if has_trash else None)
    runs = [go_on() for _ in range(6)]
    assert files(uploads) == []
    assert runs[-1].outcome == "ok"
    assert "5 files (20 bytes)" in runs[-1].detail


def test_a_name_that_is_linked_during_a_stop_is_new(uploads, pausing):
    plant(uploads, "a")
    link(uploads, "a", "b")
    go_on = pausing()
    go_on()
    [left] = files(uploads)
    link(uploads, left, "new")
    assert go_on().outcome == "ok"
    assert files(uploads) == [left, "new"]


def test_a_name_that_is_put_back_during_a_stop_is_new(uploads, tmp_path, pausing, monkeypatch):
    plant(uploads, "a")
    link(uploads, "a", "b")
    go_on = pausing(trash=tmp_path / "trash")
    monkeypatch.setattr("piggycron.tasks._stamps.time", Clock(time.time() - 60))
    go_on()
    [trashed] = (tmp_path / "trash").glob("*/[ab]")
    trashed.rename(uploads / trashed.name)
    assert go_on().outcome == "ok"
    assert files(uploads) == ["a", "b"]


def test_a_stop_between_two_names_keeps_neither_in_the_trash(twins, tmp_path, monkeypatch):
    link(twins, "a", *map(str, range(9)))
    cleanup = by_date(twins, trash=tmp_path / "trash", trash_for="1 day")
    scheduler, task = deploy(tmp_path / "store", cleanup)
    run_with_stops(scheduler, task, monkeypatch, lambda: 99)
    stop_after_each_file(monkeypatch)
    monkeypatch.setattr("piggycron.tasks._sweep.time", Clock(moment() + DAY))
    run_with_stops(scheduler, task, monkeypatch, lambda: 3)
    assert len(task.history()) > 3
    assert files(tmp_path / "trash") == []


def test_names_that_a_resumed_walk_passes_by_go_at_the_next_sweep(uploads, monkeypatch):
    def sweep(*states):
        with closing(Sweep(cleanup._rules, memory, None)) as sweep:
            for state in states:
                sweep.adopt(state)
            sweep.advance(60)

    plant(uploads, *map(str, range(200)))
    for name in os.listdir(uploads):
        link(uploads, name, f"{name}-again")
    set_clock(monkeypatch, moment())
    memory, cleanup = Notes(), delete_old_files(uploads, older_than="1ms")
    with closing(Sweep(cleanup._rules, memory, None)) as killed:
        saved, *_ = (killed.advance(0) for _ in range(300))
    sweep(saved)
    assert files(uploads)
    sweep()
    assert files(uploads) == []


@pytest.mark.parametrize("name", ["z", "(z)"])
def test_a_kill_between_two_names_keeps_the_place_of_the_one_moved_in_last(uploads, tmp_path, name):
    def kill_after_first_name(path, from_trash):
        if path == "!album/first":
            raise SystemExit

    def sweep(max_size, on_file=None):
        rules = {"older_than": "1d", "max_size": max_size, "min_age": "1ms"}
        return closing(Sweep(delete_old_files(uploads, **rules)._rules, memory, on_file))

    plant(tmp_path, "!album/file")
    link(tmp_path, "!album/file", "!album/again")
    plant(uploads, name)
    link(tmp_path, f"uploads/{name}", "!album/first")
    moment()
    plant(uploads, "older")
    moment()
    (tmp_path / "!album").rename(uploads / "!album")
    memory, states = Notes(), []
    with sweep("1 GB") as first:
        first.advance(60)
    moment()
    plant(uploads, "newest")
    moment()
    with sweep("10 B", kill_after_first_name) as killed, pytest.raises(SystemExit):
        states.extend(killed.advance(0) for _ in range(100))
    with sweep("10 B") as resumed:
        resumed.adopt(states[-1])
        resumed.advance(60)
    assert files(uploads) == ["newest"]


HOLDING_BACK = {
    "keep": lambda names: {"keep": lambda path: path.parent.name in names},
    "exclude": lambda names: {"exclude": names},
    "patterns": lambda names: {"patterns": ["-", *(f"{n}/*" for n in "abcd" if n not in names)]},
}


@pytest.mark.parametrize("seed", range(24))
def test_names_that_stay_keep_their_age_in_later_sweeps(uploads, tmp_path, monkeypatch, seed):
    rng, held, memory = random.Random(seed), list("abcd"), Notes()
    plant(uploads, "a/f")
    link(uploads, "a/f", "b/f", "c/f", "d/f", *["../backup/f"] * (seed % 2))
    trash = {"trash": tmp_path / "trash", "trash_for": "1ms"} if seed % 3 else {}
    list(delete_old_files(uploads, older_than=NEVER).legs(memory=memory))
    now = moment() + DAY
    rng.shuffle(held)
    while held:
        del held[: (released := rng.randint(0, 2))]
        set_clock(monkeypatch, now := now + 0.0015)
        rules = HOLDING_BACK[rng.choice(list(HOLDING_BACK))](held)
        cleanup = delete_old_files(uploads, older_than="1d", **rules, **trash)
        *_, foreseen = cleanup.as_dry_run().legs(memory=memory)
        *_, result = cleanup.legs(memory=memory)
        assert (foreseen.deleted, foreseen.trashed) == (result.deleted, result.trashed)
        assert files(uploads) == [f"{name}/f" for name in sorted(held)]
        assert (result.bytes_trashed if trash else result.bytes_freed) == 10 * bool(released)
    assert not [name for name in memory.texts if name.startswith("stamps")]


def test_emptying_the_trash_restarts_no_age_in_the_folder(twins, tmp_path, monkeypatch):
    rules = {"older_than": "1d", "trash": tmp_path / "trash", "trash_for": "1h"}
    set_clock(monkeypatch, moment() + DAY)
    delete_old_files(twins, patterns="z", **rules)()
    moment()
    (twins / "a").chmod(0o600)
    delete_old_files(twins, patterns="none", **rules)()
    moment()
    set_clock(monkeypatch, (twins / "a").stat().st_ctime + 0.01 + 2 * DAY)
    result = delete_old_files(twins, **rules | {"older_than": "2d"})()
    assert (result.deleted, files(twins)) == (1, [])


def test_a_change_to_a_file_that_was_only_looked_ahead_at_counts(uploads, tmp_path, monkeypatch):
    def keep(path):
        seen.append(path)
        if len(seen) == 1:
            return False
        moment()
        path.chmod(0o600)
        return True

    seen, rules = [], {"older_than": "1d", "trash": tmp_path / "trash"}
    plant(uploads, "a", "b")
    for name in "ab":
        link(uploads, name, f".hidden/{name}")
    set_clock(monkeypatch, moment() + DAY)
    delete_old_files(uploads, keep=keep, **rules)()
    assert delete_old_files(uploads, **rules)().trashed == 0


def test_a_name_that_stays_keeps_its_place_in_line_for_the_size(twins):
    delete_old_files(twins, older_than="1ms", patterns="a")()
    moment()
    delete_old_files(twins, older_than=NEVER, max_size="20 B", min_age="1ms")()
    assert files(twins) == ["m", "n"]


@pytest.mark.parametrize("change", [lambda path: path.chmod(0o600), lambda path: path.touch()])
def test_a_name_that_stays_is_new_once_its_owner_changes_it(twins, monkeypatch, change):
    set_clock(monkeypatch, moment() + DAY)
    delete_old_files(twins, older_than="1d", patterns="z")()
    moment()
    change(twins / "a")
    delete_old_files(twins, older_than="1d")()
    assert files(twins) == ["a"]


def test_both_names_of_a_file_dated_years_ahead_go(uploads, monkeypatch):
    plant(uploads, "a")
    os.utime(uploads / "a", (4e9, 4e9))
    link(uploads, "a", "b")
    set_clock(monkeypatch, moment())
    assert delete_old_files(uploads, older_than="1ms")().deleted == 2


def test_a_name_that_is_linked_after_two_have_gone_is_new(uploads, tmp_path, monkeypatch):
    def upload_again(path):
        if files(uploads) == []:
            link(tmp_path, "backup", "uploads/sub/new")

    plant(uploads, "a")
    link(uploads, "a", "b", "../backup")
    (uploads / "sub").mkdir()
    set_clock(monkeypatch, moment())
    *_, result = delete_old_files(uploads, older_than="1ms").legs(upload_again)
    assert (result.deleted, files(uploads)) == (2, ["sub/new"])


@pytest.mark.parametrize("form", ["{}", "{}/file", "{}/deep/file"])
@pytest.mark.parametrize(("place", "writes"), [("../backup", range(1)), ("copy", range(2, 12))])
def test_many_linked_files_share_a_write_and_leave_nothing_remembered(uploads, form, place, writes):
    plant(uploads, *(names := [form.format(number) for number in range(300)]))
    for name in names:
        link(uploads, name, f"{place}/{name}")
    memory = Notes()
    *_, result = by_date(uploads).legs(memory=memory)
    assert (files(uploads), result.bytes_freed) == ([], 3000)
    assert memory.writes in writes
    assert memory.texts == {}


@pytest.mark.parametrize(("max_size", "left"), [("20 B", ["a", "album/z", "n"]), ("10 B", ["n"])])
def test_a_file_is_as_new_as_its_name_that_was_moved_in_last(uploads, tmp_path, max_size, left):
    plant(uploads, "a")
    link(tmp_path, "uploads/a", "album/z")
    moment()
    plant(uploads, "m")
    moment()
    (tmp_path / "album").rename(uploads / "album")
    cleanup = delete_old_files(uploads, older_than="1d", max_size=max_size, min_age="1ms")
    run_once(tmp_path / "store", delete_old_files(uploads, older_than="1d"))
    moment()
    plant(uploads, "n")
    moment()
    run_once(tmp_path / "store", cleanup)
    assert files(uploads) == left


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("rules", [{}, {"older_than": NEVER, "max_size": "1 B"}])
def test_the_bytes_freed_count_a_file_once(twins, rules, dry_run):
    result = by_date(twins, dry_run=dry_run, **rules)()
    assert (result.deleted, result.bytes_freed) == (4, 30)


def test_all_names_leave_the_trash_on_time(twins, tmp_path, monkeypatch):
    cleanup = by_date(twins, trash=tmp_path / "trash", trash_for="1 day")
    assert cleanup().bytes_trashed == 30
    set_clock(monkeypatch, moment() + DAY)
    result = cleanup()
    assert (result.deleted, result.bytes_freed) == (4, 30)


def test_a_file_leaves_the_trash_though_backups_go_on_linking_it(uploads, tmp_path, monkeypatch):
    plant(uploads, "a")
    cleanup, now = by_date(uploads, trash=tmp_path / "trash", trash_for="1h"), time.time()
    set_clock(monkeypatch, now - DAY - 2 * 3600)
    cleanup()
    [trashed] = (tmp_path / "trash").glob("*/a")
    os.link(trashed, tmp_path / "backup")
    set_clock(monkeypatch, now - 2 * 3600)
    assert cleanup().deleted == 0
    set_clock(monkeypatch, now)
    assert cleanup().deleted == 1


def test_over_100_000_linked_files_count_once_each(uploads, monkeypatch):
    """The listing is made up, since so many real files would take long to make."""
    plant(uploads, "model")
    model, count = (uploads / "model").stat(), 101_000
    times = {"st_mtime": model.st_mtime, "st_ctime": model.st_ctime}
    entries = (
        SimpleNamespace(name=str(n), is_file=lambda follow_symlinks: True) for n in range(2 * count)
    )

    def lstat(name, dir_fd):
        return os.stat_result((model.st_mode, int(name) % count, 0, 2, *model[4:]), times)

    monkeypatch.setattr("piggycron.tasks._disk.Directory.scan", lambda _: entries)
    monkeypatch.setattr("piggycron.tasks._sweep.lstat_at", lstat)
    assert by_date(uploads, NEVER, max_size="2 MB")().size == 10 * count


def test_inodes_of_any_length_are_told_apart_in_little_memory():
    count, table = 50_000, Table("I")
    tracemalloc.start()
    for inode in range(count):
        table.put(inode << 70 | 1, inode)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 30 * count
    assert all(table.get(inode << 70 | 1) == (inode,) for inode in range(count))


@pytest.mark.parametrize("seed", range(25))
def test_just_the_oldest_files_go_whose_every_name_may(uploads, tmp_path, monkeypatch, seed):
    """With so little memory that a file's names fall in different walks, and stops in between."""
    rng = random.Random(seed)
    stop_after_each_file(monkeypatch)
    monkeypatch.setattr("piggycron.tasks._sweep._SURVEY_SECONDS", rng.choice([0, 1]))
    for name, value in (("_MOST_BYTES", 400), ("_BLOCK", 4), ("_SAMPLE_EVERY", 2)):
        monkeypatch.setattr(f"piggycron.tasks._oldest.{name}", value)
    ends, planted = ["kept", "pdf", "aliased", *["free"] * 12], []
    for number, date in enumerate(rng.sample(range(1, 1000), 25)):
        folders = rng.choices(["", "a/", "a/b/", "c/", ".d/"], [4, 4, 4, 4, 1], k=rng.randint(1, 4))
        names = [f"{f}{number}-{n}.{rng.choice(ends)}" for n, f in enumerate(folders)]
        planted.append((rng.choice([0, *[10**9 + date] * 5]), names, rng.randrange(100)))
        plant(uploads, names[0], size=planted[-1][2])
        os.utime(uploads / names[0], (planted[-1][0],) * 2)
        link(uploads, *names, *[f"../backup/{number}"] * rng.randrange(2))
        for n, name in enumerate(names):
            if name.endswith("aliased"):
                (uploads / f"link{number}-{n}.pdf").symlink_to(name)

    size, max_size, expected = sum(row[2] for row in planted), rng.randrange(500, 1200), []
    for date, names, length in sorted(planted):
        free = [name for name in names if name.endswith("free") and name[0] != "."]
        if date == 0 or (free == names and length and size > max_size):
            expected += free
            size -= length * (free == names)

    rules = {"exclude": "*.pdf", "keep": lambda path: path.suffix == ".kept"}
    rules["trash"] = rng.choice([None, tmp_path / "trash"])
    cleanup = by_date(uploads, "15000d", max_size=f"{max_size} B", **rules)
    scheduler, task = deploy(tmp_path / "store", cleanup)
    before, listed = files(uploads), []
    preview(scheduler, "cleanup", listed.append)
    assert sorted(listed) == sorted(expected)
    dry = deploy(tmp_path / "dry", cleanup.as_dry_run())
    run_with_stops(*dry, monkeypatch, lambda: rng.randrange(3, 12))
    assert f" {len(expected)} files (" in dry[1].history()[0].summary
    run_with_stops(scheduler, task, monkeypatch, lambda: rng.randrange(3, 12))
    assert files(uploads) == sorted(set(before) - set(expected))
    assert task.history()[0].outcome == ("ok" if size <= max_size else "failed")

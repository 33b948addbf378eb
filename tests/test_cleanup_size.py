"""max_size."""

import os
import random
import signal
import tracemalloc
from datetime import timedelta

import pytest
from support import python
from sweeping import (
    DAY,
    NEVER,
    by_date,
    deploy,
    files,
    moment,
    plant,
    run_once,
    set_clock,
    stop_after_each_file,
)

from piggycron import Scheduler
from piggycron._preview import preview
from piggycron.tasks import delete_old_files
from piggycron.tasks._oldest import Oldest
from piggycron.tasks._sweep import Sweep
from piggycron.testing import sandbox


def test_after_the_age_rule_the_oldest_go_until_the_folder_fits(uploads):
    plant(uploads, "expired", "z/1", "2", "a/3", "z/4")
    os.utime(uploads / "expired", (0, 0))
    result = by_date(uploads, "15000 days", max_size="20 bytes")()
    assert files(uploads) == ["a/3", "z/4"]
    assert str(result) == (
        "deleted 3 files (30 bytes), 0 errors; 2 files had to go for max_size; "
        "the folder holds 20 bytes of 20 bytes"
    )


@pytest.mark.parametrize(
    ("protected", "rules"),
    [
        ("avatars/a", {"exclude": "avatars"}),
        ("a.pdf", {"exclude": "*.pdf"}),
        ("a.pdf", {"patterns": "*.tmp"}),
        ("sub/a", {"recursive": False}),
        ("a", {"keep": lambda path: path.name == "a"}),
        (".hidden", {}),
        (".cache/a", {}),
        ("index.html", {}),
        ("lost+found/#12", {}),
        ("store/piggycron.sqlite3", {}),
    ],
)
@pytest.mark.parametrize("older_than", [NEVER, "15000 days"])
def test_a_protected_file_stays_and_counts_toward_the_size(uploads, protected, rules, older_than):
    plant(uploads, protected, "1.tmp", "2.tmp")
    os.utime(uploads / protected, (0, 0))
    by_date(uploads, older_than, max_size="20 B", **rules)()
    assert files(uploads) == sorted([protected, "2.tmp"])


def test_a_folder_that_cannot_fit_fails_the_run_and_says_why(uploads, tmp_path):
    plant(uploads, "old", "logo.svg", "young", "younger")
    for name in ("young", "younger"):
        (uploads / name).touch()
    cleanup = by_date(uploads, NEVER, max_size="5 B", exclude="*.svg")
    run = run_once(tmp_path / "store", cleanup)
    assert run.outcome == "failed"
    assert (
        "cannot be made to fit max_size (5 bytes): of the 30 bytes left, 20 bytes is younger "
        "than min_age (1 hour) and 10 bytes is protected"
    ) in run.summary
    assert run.log == "deleted: old\n"
    with pytest.raises(OSError, match="cannot be made to fit"):
        cleanup()


def test_a_file_that_is_replaced_after_it_was_chosen_stays(uploads):
    plant(uploads, "1", "2", "3", "4")

    def replace_the_second(path):
        if path.name == "1":
            (uploads / "2").write_bytes(b"new upload")

    by_date(uploads, NEVER, max_size="20 B", keep=replace_the_second)()
    assert files(uploads) == ["2", "4"]


def test_files_go_in_their_order_of_arrival_across_new_folders(uploads, tmp_path):
    cleanup = delete_old_files(uploads, older_than="1d", max_size="20 B", min_age="1ms")
    run_once(tmp_path / "store", cleanup)
    for name in ("a/1", "b/2", "a/3", "4"):
        plant(uploads, name)
        moment()
    run_once(tmp_path / "store", cleanup)
    assert files(uploads) == ["4", "a/3"]


def test_an_album_that_was_moved_in_is_not_the_first_to_go(uploads, tmp_path):
    plant(tmp_path, "album/photo")
    moment()
    plant(uploads, "first")
    moment()
    cleanup = delete_old_files(uploads, older_than="1d", max_size="20 B", min_age="1ms")
    run_once(tmp_path / "store", cleanup)
    moment()
    (tmp_path / "album").rename(uploads / "album")
    plant(uploads, "album/thumbnail")
    moment()
    run_once(tmp_path / "store", cleanup)
    assert files(uploads) == ["album/photo", "album/thumbnail"]


@pytest.mark.parametrize("older_than", [NEVER, "15000 days"])
def test_room_made_during_a_pause_spares_files(uploads, tmp_path, monkeypatch, older_than):
    """Paused among the oldest files, or in the age rule once the big file has been counted."""
    stop_after_each_file(monkeypatch)
    plant(uploads, *(f"sub/{n}" for n in range(6)))
    os.utime(uploads / "sub/0", (0, 0))
    plant(uploads, "big.iso", size=40)

    def keep(path):
        task.pause()

    cleanup = by_date(uploads, older_than, max_size="50 B", exclude="*.iso", keep=keep)
    scheduler, task = deploy(tmp_path / "store", cleanup)
    task.schedule()
    scheduler.run_due()
    (uploads / "big.iso").unlink()
    task.resume()
    assert [run.outcome for run in scheduler.run_due()] == ["ok"]
    assert files(uploads) == [f"sub/{n}" for n in range(1, 6)]


def test_a_kill_among_unrecorded_deletions_costs_no_more_files(uploads, tmp_path):
    plant(uploads, *(f"{n:02}" for n in range(20)))
    code = """
        import os, sys
        from piggycron import Scheduler
        from piggycron.tasks import delete_old_files
        keep = lambda path: path.name == sys.argv[3] and os.kill(os.getpid(), 9)
        rules = dict(older_than="36000d", age_from="modified", max_size="100 B", keep=keep)
        scheduler = Scheduler(sys.argv[2])
        scheduler.add(delete_old_files(sys.argv[1], **rules), every="1h")
        print(scheduler.run_due()[-1].outcome)
    """
    assert python(code, uploads, tmp_path / "store", "06").returncode == -signal.SIGKILL
    assert python(code, uploads, tmp_path / "store", "none").stdout == "ok\n"
    assert files(uploads) == [str(n) for n in range(10, 20)]


@pytest.mark.parametrize("seed", range(12))
def test_however_it_is_stopped_it_takes_just_what_the_preview_lists(
    uploads, tmp_path, monkeypatch, seed
):
    """With so little memory that it needs many walks, and a stop in each of them."""
    rng = random.Random(seed)
    stop_after_each_file(monkeypatch)
    monkeypatch.setattr("piggycron.tasks._sweep._SURVEY_SECONDS", rng.choice([0, 1]))
    for name, value in (("_MOST_BYTES", 400), ("_BLOCK", 4), ("_SAMPLE_EVERY", 2)):
        monkeypatch.setattr(f"piggycron.tasks._oldest.{name}", value)
    rows = []
    for number in range(50):
        path = "/".join([*rng.choices("ab", k=rng.randrange(3)), str(number)])
        rows.append((rng.choice([0, *range(10**9, 10**9 + 9)]), path, rng.randrange(100)))
        plant(uploads, path, size=rows[-1][2])
        os.utime(uploads / path, (rows[-1][0],) * 2)
    size, max_size, expected = sum(row[2] for row in rows), rng.randrange(1000, 2000), []
    for date, path, length in sorted(rows):
        if not path.endswith("7") and (date == 0 or (length and size > max_size)):
            expected.append(path)
            size -= length
    cleanup = by_date(uploads, "15000d", max_size=f"{max_size} B", keep=lambda p: p.name[-1] == "7")
    scheduler, task = deploy(tmp_path / "store", cleanup)
    listed = []
    preview(scheduler, "cleanup", listed.append)
    assert sorted(listed) == sorted(expected)

    spent = lambda terms: next(answers, True)  # noqa: E731
    monkeypatch.setattr("piggycron._worker.terms.Terms.is_spent", spent)
    task.schedule()
    for _ in range(300):
        answers = iter([False] * rng.randrange(3, 12))
        if "ok" in [run.outcome for run in scheduler.run_due()]:
            break
    assert len(task.history()) > 1
    assert files(uploads) == sorted({row[1] for row in rows} - set(expected))


def test_candidates_come_out_oldest_first_in_bounded_memory(monkeypatch):
    monkeypatch.setattr("piggycron.tasks._oldest._MOST_BYTES", 1_000_000)
    rng, oldest = random.Random(1), Oldest()
    dates = [float(rng.randrange(50)) for _ in range(60_000)]
    tracemalloc.start()
    for at in range(0, len(dates), 100):
        oldest.add(dates[at : at + 100], [f"{n:0200}" for n in range(at, at + 100)], [1] * 100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    found = [(date, int(path)) for date, path, _ in oldest]
    assert peak < 4_000_000
    assert len(found) > 1000
    assert found == sorted(zip(dates, range(len(dates)), strict=True))[: len(found)]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GB", 2 * 10**9),
        (" 1.5 gb ", 15 * 10**8),
        ("2 GiB", 2**31),
        ("500M", 500 * 2**20),
        ("10kB", 10_000),
        (2**30, 2**30),
    ],
)
def test_sizes_as_people_write_them(uploads, text, size):
    assert by_date(uploads, max_size=text)().max_size == size


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        (500, "no unit"),
        ("500", "no unit"),
        ("1,5 GB", "comma"),
        ("0 GB", "from 1 byte"),
        ("-1 GB", "not a size"),
        ("80%", "not a size"),
        (True, "not a size"),
        (10**5000, "huge"),
        ("9" * 10**6 + "GB", "not a size"),
    ],
    ids=range(9),
)
def test_an_unclear_size_is_refused(uploads, size, cause):
    with pytest.raises(ValueError, match=f"max_size.*{cause}"):
        by_date(uploads, max_size=size)


@pytest.mark.parametrize("stops", [1, 2, 3])
@pytest.mark.parametrize("meanwhile", ["uploads", "deletions", "truncations"])
def test_a_measuring_that_is_stopped_takes_nothing_from_a_folder_that_fits(
    uploads, tmp_path, monkeypatch, meanwhile, stops
):
    stop_after_each_file(monkeypatch)
    monkeypatch.setattr("piggycron.tasks._sweep._SURVEY_SECONDS", 0)
    names = [f"user{n}/file" for n in range(200)]
    plant(uploads, *names, size=1000)
    max_size = "201 kB" if meanwhile == "uploads" else "100 kB"
    scheduler, task = deploy(tmp_path / "store", by_date(uploads, NEVER, max_size=max_size))
    answers, measured = iter([False] * 5), []
    measure = Sweep._measure_files
    monkeypatch.setattr(Sweep, "_measure_files", lambda *a: measured.append(measure(*a)))
    task.schedule()
    with monkeypatch.context() as patch:
        patch.setattr("piggycron._worker.terms.Terms.is_spent", lambda _: next(answers, True))
        scheduler.run_due()  # stops in the age rule, so that the folder must be measured
        patch.setattr(
            "piggycron._worker.terms.Terms.is_spent", lambda _: len(measured) > 50 * stops
        )
        assert [run.outcome for run in scheduler.run_due()] == ["stopped"]
    if meanwhile == "uploads":
        plant(uploads, *(f"new{n}" for n in range(100)), size=1)
    for name in names[::2] if meanwhile == "deletions" else ():
        (uploads / name).unlink()
    for name in names if meanwhile == "truncations" else ():
        os.truncate(uploads / name, 500)
    before = files(uploads)
    assert [run.outcome for run in scheduler.run_due()] == ["ok"]
    assert files(uploads) == before


@pytest.mark.parametrize("stage", ["age", "size"])
def test_a_kill_in_a_first_sweep_leaves_the_oldest_first_in_line(uploads, tmp_path, stage):
    plant(uploads, "2020/a", "2020/b", "2020/c")
    expiry = moment() if stage == "age" else 0
    plant(uploads, "newer1", "newer2")
    youth = moment()
    plant(uploads, "fresh")
    code = """
        import os, sys, time, types
        from piggycron import Scheduler
        from piggycron.tasks import _sweep, delete_old_files
        root, store, fatal, expiry, youth = *sys.argv[1:4], *map(int, sys.argv[4:])
        now = youth / 1000 + 60
        _sweep.time = types.SimpleNamespace(time=lambda: now, monotonic=time.monotonic)
        keep = lambda path: len(os.listdir(path.parent)) == int(fatal) and os.kill(os.getpid(), 9)
        older_than = f"{youth - expiry + 60_000}ms"
        rules = dict(older_than=older_than, min_age="60s", max_size="30 B", keep=keep)
        scheduler = Scheduler(store)
        scheduler.add(delete_old_files(root, **rules), every="1h")
        scheduler.run_due()
    """
    times = str(int(expiry * 1000)), str(int(youth * 1000))
    assert python(code, uploads, tmp_path / "store", "2", *times).returncode == -signal.SIGKILL
    python(code, uploads, tmp_path / "store", "0", *times)
    assert files(uploads) == ["fresh", "newer1", "newer2"]


def test_an_empty_file_is_not_taken_for_size(uploads):
    plant(uploads, "empty", "old", "new")
    os.truncate(uploads / "empty", 0)
    os.utime(uploads / "empty", (9e8, 9e8))
    by_date(uploads, NEVER, max_size="10 B")()
    assert files(uploads) == ["empty", "new"]


@pytest.mark.parametrize("with_trash", [False, True])
@pytest.mark.parametrize("rule", ["age", "size"])
def test_all_hard_links_to_an_old_file_go_before_a_newer_file(
    uploads, tmp_path, monkeypatch, rule, with_trash
):
    plant(uploads, "a")
    for name in ("b", "c"):
        os.link(uploads / "a", uploads / name)
    between = moment()
    plant(uploads, "newer")
    moment()
    rules = {"older_than": "1d"} if rule == "age" else {"older_than": NEVER, "max_size": "10 B"}
    set_clock(monkeypatch, between + DAY)
    delete_old_files(uploads, trash=tmp_path / "trash" if with_trash else None, **rules)()
    assert files(uploads) == ["newer"]


@pytest.mark.parametrize("rule", ["age", "size"])
@pytest.mark.parametrize("again", ["retries", "run_now"])
def test_a_sweep_that_failed_starts_again(uploads, tmp_path, monkeypatch, rule, again):
    stop_after_each_file(monkeypatch)
    plant(uploads, *"123456")
    outage = [ConnectionError("database is down")]

    def keep(path):
        if outage:
            raise outage[0]

    rules = {"older_than": NEVER, "max_size": "40 B"} if rule == "size" else {}
    scheduler = Scheduler(tmp_path / "store")
    cleanup = by_date(uploads, keep=keep, **rules)
    task = scheduler.add(cleanup, every="1000d", retries=2 * (again == "retries"))
    with sandbox(scheduler, only=[task]) as box:

        def try_again():
            box.now += timedelta(days=1)
            if again == "run_now":
                task.run_now()
            return scheduler.run_due()

        [first], [second] = scheduler.run_due(), try_again()
        outage.clear()
        [third] = try_again()
    assert [first.outcome, second.outcome, third.outcome] == ["failed", "failed", "ok"]
    assert second.summary == first.summary
    assert "0 errors" in third.summary
    assert files(uploads) == (list("3456") if rule == "size" else [])


def test_a_sweep_that_succeeded_is_not_repeated_when_its_job_is_retried(uploads, tmp_path):
    cleanup, results = by_date(uploads), []
    scheduler, task = deploy(tmp_path / "store", lambda: results.append(cleanup().deleted) or 1 / 0)
    plant(uploads, "first")
    key = task.schedule()
    scheduler.run_due()
    plant(uploads, "second")
    task.retry(key)
    scheduler.run_due()
    assert results == [1, 1]
    assert files(uploads) == ["second"]


@pytest.mark.parametrize("older_than", [NEVER, "15000 days"])
@pytest.mark.parametrize("is_paused", [False, True])
def test_no_newer_file_goes_in_place_of_one_for_which_keep_raised(
    uploads, tmp_path, monkeypatch, older_than, is_paused
):
    stop_after_each_file(monkeypatch)
    plant(uploads, *"123456")
    os.utime(uploads / "1", (0, 0))

    def keep(path):
        if path.name == "1":
            if is_paused:
                task.pause()
            raise ConnectionError("database is down")

    cleanup = by_date(uploads, older_than, max_size="40 B", keep=keep)
    scheduler, task = deploy(tmp_path / "store", cleanup)
    task.schedule()
    for _ in range(3):
        scheduler.run_due()
        task.resume()
    assert files(uploads) == list("13456")
    assert task.history()[0].outcome == "failed"
    assert "10 bytes could not be taken" in task.history()[0].summary


def test_no_newer_file_goes_in_place_of_one_that_cannot_be_deleted(uploads, monkeypatch):
    def unlink(name, **where):
        if name == "1":
            raise PermissionError(1, "Operation not permitted")
        os.remove(name, **where)

    plant(uploads, *"1234")
    monkeypatch.setattr("os.unlink", unlink)
    with pytest.raises(OSError, match="30 bytes left, 10 bytes could not be taken;"):
        by_date(uploads, NEVER, max_size="20 B")()
    assert files(uploads) == list("134")

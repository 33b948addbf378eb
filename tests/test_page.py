"""What the admin page shows, and what its buttons do."""

import asyncio
import os
import random
import signal
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from subprocess import PIPE

import pytest
from pages import Owner
from support import START, python, running_python, settle, wait_for
from werkzeug.test import Client
from werkzeug.wrappers import Request

from piggycron import Scheduler, current_run
from piggycron.admin import AdminApp, HealthApp
from piggycron.tasks import delete_old_files
from piggycron.testing import sandbox

MAILING = """
    import os, sys
    from piggycron import Scheduler, current_run
    def send(number):
        current_run().log(f"sending {number}")
        if number == 2:
            os.kill(os.getpid(), 9)
    def mailing():
        current_run().each(range(5), send, in_doubt="skip")
    scheduler = Scheduler(sys.argv[1])
    scheduler.add(mailing, every="daily")
    scheduler.run_due()
"""


def owner_of(scheduler):
    """The page alone, without the middleware, so that work starts only when the test says."""
    admin = AdminApp(scheduler, authorize=lambda request: True, user=lambda request: "ann")
    return Owner(Client(Request.application(admin.respond)))


@pytest.fixture
def owner(scheduler):
    return owner_of(scheduler)


def fail(**arguments):
    raise ValueError(f"no luck with {arguments}")


def state(page):
    return page.read("[data-task] .pill")


@contextmanager
def under_way(scheduler, **options):
    """A task whose job "slow" is running."""
    started, finish = threading.Event(), threading.Event()

    def work():
        current_run().log("half way")
        started.set()
        finish.wait(60)

    task = scheduler.add(work, name="task", **options)
    task.schedule(key="slow")
    scheduler.poke()
    started.wait(60)
    try:
        yield task
    finally:
        finish.set()
        settle(scheduler)


@pytest.fixture
def killed_mailing(site, store):
    """Killed at the third of five addresses. Gives the addresses that are mailed afterwards."""
    assert python(MAILING, store).returncode == -signal.SIGKILL
    sent = []
    site.add(
        lambda: current_run().each(range(5), sent.append, in_doubt="skip"),
        name="mailing",
        every="daily",
    )
    wait_for(lambda: not site.status()[0].running)
    return sent


# The truth


def test_a_killed_mailing_is_shown_as_resuming_with_its_log(site, killed_mailing):
    owner = owner_of(site)
    assert state(owner.open()) == "resuming"
    page = owner.open(task="mailing")
    assert "resumes by itself" in page.read("#notes")
    assert "sending 2" in page.read("#now")
    assert page.follow("The whole log").read("h1") == "Run 1 interrupted"


def test_run_now_on_a_killed_mailing_takes_only_what_is_left(site, killed_mailing):
    page = owner_of(site).open().press("Run now")
    assert "goes on from where it stopped" in page.notice
    site.run_due()
    assert killed_mailing == [3, 4]


def test_run_now_from_a_page_that_has_gone_stale_is_questioned(site, killed_mailing):
    stale = owner_of(site).open(task="mailing")
    site.run_due()
    question = stale.press("Run now")
    site.run_due()
    assert killed_mailing == [3, 4]
    assert "has changed since your page was loaded" in question.text
    assert "starts from the beginning" in question.text


def test_work_in_doubt_stays_on_the_overview_until_it_is_dismissed(site, killed_mailing):
    site.run_due()
    owner = owner_of(site)
    assert state(owner.open()) == "in doubt"
    page = owner.open(task="mailing")
    assert "'2' may or may not have been done" in page.read("#doubts")
    page.press("Dismiss").press("I have checked; dismiss")
    assert state(owner.open()) == "idle"


def test_a_running_job_is_listed_as_running_with_its_log_so_far(site):
    with under_way(site):
        page = owner_of(site).open(task="task")
    assert page.read_all("#now .pill") == ["running"]
    assert page.read("#now pre") == "half way"
    assert page.read("#waiting") == ""


def test_only_a_page_with_news_to_come_updates_itself(scheduler, owner):
    with under_way(scheduler):
        assert owner.open().soup.script
        assert not owner.open().follow("Stop updating").soup.script
    assert not owner.open().soup.script


def test_a_task_that_waits_for_its_rate_says_so(scheduler, box, owner):
    scheduler.add(lambda: None, name="task", rate="1/hour").schedule_many([{}, {}])
    scheduler.run_due()
    assert state(owner.open()) == "waiting for its rate"


def test_a_failure_is_shown_with_its_reason_and_a_retry_as_one(scheduler, box, owner):
    scheduler.add(fail, retries=1).schedule()
    scheduler.run_due()
    assert state(owner.open()) == "will retry"
    assert "will be tried again: ValueError: no luck" in owner.open().text
    box.now += timedelta(hours=1)
    scheduler.run_due()
    assert state(owner.open()) == "failed"
    assert "1 failed job to retry or dismiss: ValueError: no luck" in owner.open().text


def test_last_success_is_the_time_of_the_retry_that_worked(scheduler, box, owner):
    scheduler.add(lambda: 1 / (box.now > START), name="task", retries=1).schedule()
    scheduler.run_due()
    box.advance("1h")
    assert owner.open(task="task").fact("Last success").startswith("2030-01-01 00:01:00 UTC")


@pytest.mark.parametrize(
    ("month", "due"), [(1, "2030-01-01 07:00:00 CET"), (7, "2030-07-01 07:00:00 CEST")]
)
def test_times_are_exact_and_in_the_sites_zone(tmp_path, month, due):
    scheduler = Scheduler(tmp_path, timezone="Europe/Berlin")
    scheduler.add(print, cron="0 7 * * *")
    with sandbox(scheduler, now=START.replace(month=month)):
        assert owner_of(scheduler).open(task="print").fact("Next due").startswith(due)


def test_a_task_with_a_zone_of_its_own_is_also_due_in_that(scheduler, box, owner):
    scheduler.add(print, cron="0 7 * * *", timezone="Europe/Berlin")
    expected = "2030-01-01 06:00:00 UTC in 6 hours 2030-01-01 07:00:00 CET"
    assert owner.open(task="print").fact("Next due") == expected


def test_a_job_in_the_far_future_does_not_break_the_page(tmp_path):
    scheduler = Scheduler(tmp_path, timezone="Asia/Tokyo")
    scheduler.add(print).schedule(at=datetime.now(UTC) + timedelta(days=36000))
    assert owner_of(scheduler).open(task="print").status == 200


def test_a_paused_site_shows_no_due_time_and_its_tasks_own_pauses(scheduler, box, owner):
    first, second = (scheduler.add(print, name=name, every="2s") for name in "ab")
    first.pause()
    page = owner.open().press("Pause all")
    assert page.read_all("[data-label='Next due']") == [
        "not while it is paused",
        "not while the site is paused",
    ]
    page.press("Resume", "#task-a").press("Pause", "#task-b").press("Resume all")
    assert (first.status().paused, second.status().paused) == (False, True)


def test_a_site_that_is_switched_off_says_so_and_promises_no_run(tmp_path):
    scheduler = Scheduler(tmp_path, enabled=False)
    scheduler.add(print, every="1s")
    page = owner_of(scheduler).open().press("Run now")
    assert "piggycron is switched off here" in page.read("#off")
    assert "this copy of the site will not run it" in page.notice
    assert state(page) == "switched off"


def test_the_stores_age_is_given(scheduler, box, owner):
    box.now += timedelta(days=3)
    assert "The store was made 3 days ago, at 2030-01-01 00:00:00 UTC" in owner.open().text


def test_a_host_that_gives_background_work_no_cpu_is_named_with_the_fix(scheduler, box, owner):
    with scheduler.dispatcher.site.store.write() as db:
        db.update_site(starved_at=db.now)
    assert "Have the host keep the CPU on" in owner.open().read("#starved")


def test_the_process_that_holds_a_frozen_store_is_named(scheduler, owner, tmp_path, monkeypatch):
    monkeypatch.setattr("piggycron._store.store.PATIENCE", 1)
    code = """
        import sys
        from piggycron import Scheduler
        with Scheduler(sys.argv[1]).dispatcher.site.store.write():
            print(flush=True)
            sys.stdin.read()
    """
    with running_python(code, tmp_path / "store", stdin=PIPE, stdout=PIPE) as holder:
        holder.stdout.readline()
        page = owner.open()
    assert page.status == 503
    assert f"process {holder.pid}" in page.text


def test_the_jobs_of_a_task_that_left_the_code_can_be_cancelled_but_not_run(tmp_path):
    Scheduler(tmp_path).add(print).schedule(after="1h", key="left")
    page = owner_of(Scheduler(tmp_path)).open(task="print")
    assert page.buttons == ["Pause all", "Cancel"]
    assert "Cancelled the job “left”" in page.press("Cancel").press("Cancel the job").notice


def test_one_tasks_damaged_rows_do_not_hide_the_others(scheduler, box, owner):
    for name in "ab":
        scheduler.add(print, name=name, every="1h")
    scheduler.run_due()
    with scheduler.dispatcher.site.store.write() as db:
        db.execute("UPDATE piggycron_v2_runs SET outcome = 'garbled' WHERE task = 'a'")
    page = owner.open()
    assert page.read_all("[data-task] .pill") == ["failed", "idle"]
    assert "its rows are damaged" in page.read("#task-a")


def test_doctor_is_on_the_page_also_when_the_store_is_broken(scheduler, owner, tmp_path):
    (tmp_path / "store").write_text("a file in the way")
    assert "Name a folder as the store" in owner.open().follow("Doctor").text


def test_doctor_checks_each_kind_of_store(site):
    page = owner_of(site).open().follow("Doctor")
    assert "a held lock keeps a second process out" in page.text


# Safe actions


def test_running_a_task_again_asks_first(scheduler, box, owner):
    task = scheduler.add(lambda: "200 mails", name="task", every="daily")
    scheduler.run_due()
    question = owner.open().press("Run now")
    assert "started at 2030-01-01 00:00:00 UTC and finished (200 mails)" in question.text
    assert scheduler.run_due() == []
    question.press("Run it again")
    scheduler.run_due()
    assert len(task.history()) == 2


@pytest.mark.parametrize(
    "end", [lambda: current_run().defer("1h"), lambda: 1 / 0], ids=["deferred", "awaiting a retry"]
)
def test_starting_a_job_over_asks_first(scheduler, owner, end):
    scheduler.add(end, name="task", every="daily", retries=1, retry_delay="1h")
    scheduler.run_due()
    question = owner.open().press("Run now")
    assert "it may do again" in question.text
    assert "Run it again" in question.buttons


def test_a_question_that_has_gone_stale_is_put_again(scheduler, box, owner):
    scheduler.add(print, every="daily")
    scheduler.run_due()
    question = owner.open().press("Run now")
    box.advance("1 day")
    assert "has changed since" in question.press("Run it again").text
    assert scheduler.run_due() == []


@pytest.mark.parametrize("ends_meanwhile", [False, True])
def test_run_now_names_the_keyed_job_that_it_takes_up_and_repeats_nothing(
    scheduler, owner, ends_meanwhile
):
    sent = []

    def send(number):
        assert number or mailing.history()
        sent.append(number)

    work = lambda: current_run().each(range(2), send, in_doubt="skip")  # noqa: E731
    mailing = scheduler.add(work, name="mailing")
    mailing.schedule(key="january")
    scheduler.run_due()
    question = owner.open().press("Run now")
    assert "Go on with the job “january”" in question.text
    assert "has changed" not in question.text
    if ends_meanwhile:
        mailing.retry("january")
        scheduler.run_due()
    assert ("has changed" in question.press("Go on with it").text) == ends_meanwhile
    scheduler.run_due()
    assert sent == [1, 0]


def test_a_schedule_that_was_saved_again_meanwhile_can_still_be_cancelled(scheduler, owner):
    task, schedule = scheduler.add(print, name="task"), {"key": "a\nß ", "cron": "0 8 * * *"}
    task.schedule(**schedule)
    question = owner.open(task="task").press("Cancel")
    task.schedule(**schedule)
    assert "Cancelled" in question.press("Cancel the schedule").notice
    assert task.schedules() == []


def test_a_slot_that_a_shutdown_cut_off_gives_that_as_its_reason(scheduler, owner, monkeypatch):
    monkeypatch.setattr("piggycron._worker.control._SHUTDOWN_GRACE", 0)
    began = threading.Event()
    scheduler.add(lambda: began.set() or asyncio.sleep(600), name="task", every="1h")
    scheduler.poke()
    assert began.wait(30)
    scheduler.stop()
    assert "cut off part way" in owner.open().text


def test_run_now_does_not_queue_a_second_run_behind_a_running_one(scheduler, owner):
    finish = threading.Event()
    task = scheduler.add(lambda: finish.wait(60), name="task")
    page = owner.open()
    task.run_now()
    scheduler.poke()
    wait_for(lambda: task.status().running)
    notice = page.press("Run now").notice
    finish.set()
    assert "is already running" in notice


def test_cancelling_a_running_job_says_that_it_may_still_finish(scheduler, owner):
    with under_way(scheduler):
        page = owner.open(task="task").press("Cancel").press("Cancel the job")
    assert "may still finish" in page.notice
    assert page.read("#now .pill") == "stopping"


def test_a_job_that_took_the_key_meanwhile_is_not_cancelled(scheduler, box, owner):
    task = scheduler.add(print)
    task.schedule(key="k", after="1h")
    question = owner.open(task="print").press("Cancel")
    task.schedule(key="k", after="2h")
    assert question.press("Cancel the job").notice.startswith("Nothing was changed")
    assert task.job("k").state == "waiting"


def test_a_retry_does_not_repeat_a_job_that_has_succeeded_meanwhile(scheduler, box, owner):
    task = scheduler.add(lambda: 1 / (box.now > START), name="task")
    task.schedule(key="a\nb")
    scheduler.run_due()
    stale = owner.open(task="task")
    assert "Queued a retry of the job “a\\nb”" in owner.open(task="task").press("Retry").notice
    box.now += timedelta(seconds=1)
    scheduler.run_due()
    assert "is already done" in stale.press("Retry").notice


def test_work_in_doubt_that_the_owner_has_not_seen_is_not_dismissed(scheduler, owner, tmp_path):
    task = scheduler.add(print, name="mailing")
    python(MAILING, tmp_path / "store")
    python(MAILING.replace("== 2", "== 3"), tmp_path / "store")
    page = owner.open(task="mailing")
    scheduler.run_due()
    page.press("Dismiss", "#doubts").press("I have checked; dismiss")
    assert [doubt.detail[:3] for doubt in task.doubts()] == ["'3'"]


def test_a_form_that_is_sent_twice_has_one_effect_and_names_it(site):
    task, owner = site.add(lambda: None, name="task"), owner_of(site)
    page = owner.open()
    first = page.press("Run now")
    site.run_due()
    second = page.press("Run now")
    site.run_due()
    assert len(task.history()) == 1
    assert (
        second.notice == first.notice == "Queued a run of “task”, which starts from the beginning."
    )


def test_an_action_leads_back_to_a_location_that_browsers_follow(scheduler, box, owner):
    assert owner.open().press("Pause all").link.startswith("?")


def test_pausing_twice_does_not_resume(scheduler, box, owner):
    task, one, other = scheduler.add(print), owner.open(), owner.open()
    one.press("Pause all")
    assert other.press("Pause all").notice == "The site was already paused."
    assert task.status().paused


def test_a_notice_is_shown_once_and_cannot_be_made_up(scheduler, box, owner):
    page = owner.open().press("Pause all")
    assert page.notice.startswith("Paused all tasks")
    assert page.reload().notice == ""
    owner.client.set_cookie("piggycron_notice", "0.1Paused")
    assert owner.open(done="pause").notice == ""


def test_a_notice_with_the_longest_names_fits_in_its_cookie(scheduler, box, owner):
    scheduler.add(print, name="🐷" * 255).schedule(key="🐷" * 255, after="1h")
    page = owner.open(task="🐷" * 255).press("Cancel").press("Cancel the job")
    assert page.notice.endswith("🐷…”.")


def test_who_did_what_is_logged_and_listed(scheduler, box, owner, caplog):
    scheduler.add(print)
    page = owner.open().press("Pause")
    assert "ann, on the admin page: Paused “print”" in caplog.text
    assert "Paused “print”" in page.read("#actions")
    assert page.read("#actions").endswith("By ann")


@pytest.mark.parametrize("seed", range(3))
def test_any_presses_on_old_pages_never_repeat_a_job_or_upset_the_counts(
    scheduler, box, owner, seed
):
    chance, finished = random.Random(seed), []

    def work():
        assert chance.random() < 0.4
        finished.append(current_run().key)

    task = scheduler.add(work, name="task")
    keys = task.schedule_many({"key": f"k{n}", "after": f"{n}m"} for n in range(12))
    pages = [owner.open(task="task")]
    for _ in range(40):
        page = chance.choice([page for page in pages[-4:] if page.buttons] or pages[:1])
        pages.append(page.press(chance.choice(page.buttons)))
        box.now += timedelta(seconds=20)
        scheduler.run_due()
    states = [task.job(key).state for key in keys]
    assert {page.status for page in pages} == {200}
    assert sorted(filter(None, finished)) == sorted(k for k in keys if task.job(k).state == "done")
    assert task.status().failed_jobs == len(task.jobs(failed=True)) >= states.count("failed")


# Volume


def test_jobs_are_paged(scheduler, box, owner):
    scheduler.add(print).schedule_many({"after": f"{n + 1}h", "key": f"job-{n}"} for n in range(60))
    first = owner.open(task="print")
    assert first.read_all("#waiting .name") == [f"job-{n}" for n in range(50)]
    assert first.follow("Next").read_all("#waiting .name") == [f"job-{n}" for n in range(50, 60)]


def test_cancelling_the_last_job_of_the_last_page_leads_to_the_page_before(scheduler, box, owner):
    scheduler.add(print).schedule_many({"after": f"{n + 1}h", "key": f"j{n}"} for n in range(101))
    page = owner.open(task="print").follow("Last").press("Cancel").press("Cancel the job")
    assert "Page 2 of 2" in page.text
    assert len(page.read_all("#waiting .name")) == 50


def test_a_job_is_found_by_its_key_or_the_start_of_it(site):
    task, owner = site.add(print), owner_of(site)
    for key in ("order-1", "order-12", "order_1", "Order-1", "100%", "счёт-1"):
        task.schedule(key=key, after="1h")
    task.schedule(key="order-weekly", cron="@weekly")
    assert owner.open(key=" order-1 ").read_all(".name") == ["order-1", "order-12"]
    assert owner.open(key="order-w").read_all("#schedules .name") == ["order-weekly"]
    assert owner.open(task="print", key="сч").read_all(".name") == ["счёт-1"]
    assert "No job or stored schedule" in owner.open(key="%").text


def test_all_failed_items_can_be_read(site):
    def work():
        current_run().each(range(120), lambda n: n % 2 or fail(), in_doubt="repeat")

    site.add(work, every="daily")
    site.run_due()
    first = owner_of(site).open(task="work").follow("Traceback and failed items")
    items = first.read_all("#failed code") + first.follow("Next").read_all("#failed code")
    assert sorted(items) == sorted(
        f"'{n}': ValueError: no luck with {{}}" for n in range(0, 120, 2)
    )


def test_a_failed_job_keeps_its_time_and_traceback_after_100_more_runs(scheduler, box, owner):
    task = scheduler.add(lambda n: 1 / n, name="task")
    task.schedule(key="first", kwargs={"n": 0})
    scheduler.run_due()
    task.schedule_many([{"kwargs": {"n": 1}, "after": "1m"}] * 110)
    box.advance("1h")
    page = owner.open(task="task").follow("first")
    assert page.fact("Failed").startswith("2030-01-01 00:00:00 UTC")
    assert "Traceback (most recent call last)" in page.read("#error")


def test_history_has_each_runs_key_and_arguments_and_leads_to_its_log(site):
    task = site.add(lambda user: current_run().log(f"mailed {user}"), name="task")
    task.schedule(key="welcome-7", kwargs={"user": "Zoë"})
    site.run_due()
    page = owner_of(site).open(task="task")
    assert 'welcome-7{"user":"Zoë"}' in page.read("#history")
    assert page.follow("ok", "#history").read("#log pre") == "mailed Zoë"


@pytest.mark.parametrize(("verb", "waiting"), [("Retry", 7), ("Dismiss", 0)])
def test_all_failed_jobs_that_the_owner_saw_are_dealt_with(site, monkeypatch, verb, waiting):
    monkeypatch.setattr("piggycron.admin._plans._JOBS_AT_ONCE", 3)
    task = site.add(fail)
    task.schedule_many([{}] * 7)
    site.run_due()
    page = owner_of(site).open(task="fail")
    task.schedule(key="later")
    site.run_due()
    assert "7 failed jobs of “fail”" in page.press(f"{verb} all").press(f"{verb} 7 jobs").notice
    assert [job.key for job in task.jobs(failed=True)] == ["later"]
    assert task.status().waiting_jobs == waiting


def test_too_many_failed_jobs_for_one_request_are_not_reported_as_done(
    scheduler, box, owner, monkeypatch
):
    monkeypatch.setattr("piggycron.admin._plans._JOBS_AT_ONCE", 3)
    monkeypatch.setattr("piggycron.admin._actions._SECONDS_FOR_MANY", 0)
    scheduler.add(fail).schedule_many([{}] * 7)
    scheduler.run_due()
    page = owner.open(task="fail").press("Dismiss all").press("Dismiss 7 jobs")
    assert "only some" in page.notice
    assert "only some" in owner.open().read("#actions")


def test_dismissing_the_failed_jobs_makes_the_site_healthy(scheduler, box, owner):
    scheduler.add(fail).schedule()
    scheduler.run_due()
    assert Client(HealthApp(scheduler)).get("/").status_code == 503
    owner.open(task="fail").press("Dismiss").press("Dismiss the job")
    assert Client(HealthApp(scheduler)).get("/").status_code == 200


def test_stored_schedules_are_listed_and_can_be_cancelled(site):
    task = site.add(lambda user: None, name="task")
    task.schedule(key="report-7", cron="0 9 * * mon", kwargs={"user": 7})
    page = owner_of(site).open(task="task")
    assert 'report-7 at 09:00 on Monday (UTC) {"user": 7}' in page.read("#schedules")
    question = page.press("Cancel")
    assert len(task.schedules()) == 1
    question.press("Cancel the schedule")
    assert task.schedules() == []


def test_a_cleanup_can_be_previewed_and_loses_nothing(scheduler, owner, tmp_path):
    (uploads := tmp_path / "uploads").mkdir()
    for name in ("old <b>", "new"):
        (uploads / name).write_text("x")
    os.utime(uploads / "old <b>", (time.time() - 7200,) * 2)
    cleanup = delete_old_files(uploads, older_than="1h", age_from="modified")
    scheduler.add(cleanup, name="cleanup", every="1h")
    page = owner.open(task="cleanup").follow("Preview")
    assert page.read_all("#files code") == ["old <b>"]
    assert "would delete 1 file" in page.text
    assert len(os.listdir(uploads)) == 2


def test_a_preview_that_fails_says_why(scheduler, owner, tmp_path):
    (uploads := tmp_path / "uploads").mkdir()
    (uploads / "file").write_text("x")
    os.utime(uploads / "file", (0, 0))
    cleanup = delete_old_files(uploads, older_than="1h", age_from="modified", keep=lambda _: fail())
    scheduler.add(cleanup, name="cleanup")
    assert "no luck" in owner.open(task="cleanup").follow("Preview").text

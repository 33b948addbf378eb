"""A model of the promises, against random lives of a site.

PIGGYCRON_TEST_LIVES=5000 makes it a long run, and PIGGYCRON_TEST_SEED another one.
"""

import logging
import os
import shutil
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from support import Clock, Killed

from piggycron import Scheduler, current_run
from piggycron._store import Store

ITEMS = range(3)
INTERVAL = timedelta(hours=5)
RATE, WINDOW = 2, timedelta(hours=1)
RULES = [{"cron": "0 7 * * *"}, {"cron": "30 7,19 * * *"}, {"every": INTERVAL}, {}]

keys = st.sampled_from("ab")
versions = st.integers(0, 1)
tasks = st.sampled_from(["mail", "digest"])
# What happens to each of the next items that any job starts.
upsets = st.lists(
    st.sampled_from(["none", "kill", "fail", "defer", "pause", "cancel", "replace", "look"]),
    max_size=6,
)


@dataclass
class Accepted:
    """A one-off job that schedule() took."""

    key: str
    due: object
    is_wanted: bool = True
    is_done: bool = False
    attempt: int = 0
    items: Counter = field(default_factory=Counter)


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.clock = tempfile.mkdtemp(), Clock()
        self.clock.move(seconds=1)
        self.jobs, self.problems, self.upsets, self.starts = [], [], [], []
        self.slot_items, self.running, self.faults = Counter(), [], []
        self.slots, self.by_hand, self.kills = {}, set(), 0
        self.paused, self.went_back, self.latest = set(), False, self.clock.now
        self.sites = [self.start_worker(rule) for rule in RULES[:2]]

    def teardown(self):
        try:
            self.come_to_rest()
        finally:
            for site in self.sites:
                site.stop()
            shutil.rmtree(self.folder)

    def start_worker(self, rule):
        site = Scheduler(self.folder, on_problem=self.problems.append)
        clock = lambda: self.clock.now.timestamp()  # noqa: E731
        site.dispatcher.site.real_store = Store(self.folder, scratch=True, clock=clock)  # no syncs
        site.add(self.mail, retries=1, concurrency=1)
        site.add(partial(self.digest, "every" in rule), retries=1, **rule)
        site.add(self.report)
        site.add(lambda: self.starts.append(self.clock.now), name="paced", rate=f"{RATE}/hour")
        return site

    # The site's tasks. They note faults and do not raise them, since that would be a failed run.

    def expect(self, holds, promise):
        if not holds:
            self.faults.append(promise)

    def mail(self, number):
        job = self.jobs[number]
        self.expect("mail" not in self.paused, "a paused task ran")
        self.expect(not job.is_done, "a finished job ran again")
        self.expect(self.went_back or job.due <= self.clock.now, "a job ran early")
        attempt = current_run().attempt
        self.expect(job.is_wanted or attempt == job.attempt, "a job that is not wanted was retried")
        job.attempt = attempt
        self.each_item(job.items, None)
        job.is_done = True

    def digest(self, is_interval):
        slot, now = current_run().due_at, self.clock.now
        if slot not in self.by_hand and slot not in self.slots:
            is_early = is_interval and any(now - at < 0.9 * INTERVAL for at in self.slots.values())
            self.expect(self.went_back or not is_early, "an interval was cut short")
            self.slots[slot] = now
        self.each_item(self.slot_items, ("digest", slot))

    def report(self):
        self.each_item(self.slot_items, (current_run().key, current_run().due_at))

    def each_item(self, done, slot):
        run = current_run()
        self.expect(run.task not in self.running, "a task overlapped itself")
        self.running.append(run.task)
        is_cron_slot = slot and run.due_at.second == 0  # the clock is never on a whole minute

        def send(item):
            upset, name = self.upsets.pop() if self.upsets else "none", (slot, item)
            assert upset != "fail"
            if upset == "defer":
                run.defer("10m")
            done[name] += 1
            self.expect(done[name] == 1 or (slot and not is_cron_slot), "an item was done twice")
            self.upset(upset, run)

        try:
            run.each(ITEMS, send, in_doubt="skip")
        finally:
            self.running.remove(run.task)

    def upset(self, upset, run):
        if upset == "kill":
            self.kills += 1
            raise Killed
        if upset == "pause":
            self.pause(1, run.task)
        elif upset == "cancel" and run.task == "mail":
            self.cancel(1, run.key)
        elif upset == "replace" and run.task == "mail":
            self.schedule(1, run.key, 0, 0)
            self.upsets.append("fail")
        elif upset == "look" and len(self.running) == 1:
            with suppress(Killed):
                self.sites[1].run_due()

    # What people and hosts do

    @rule(
        version=versions, key=keys, hours=st.sampled_from([0, 0, 2, 50]), priority=st.integers(0, 1)
    )
    def schedule(self, version, key, hours, priority):
        self.unwant(key)
        self.jobs.append(Accepted(key, due := self.clock.now + timedelta(hours=hours)))
        kwargs = {"number": len(self.jobs) - 1}
        self.sites[version].tasks["mail"].schedule(
            key=key, at=due, priority=priority, kwargs=kwargs
        )

    def wanted(self):
        return [job for job in self.jobs if job.is_wanted]

    def unwant(self, key):
        for job in self.jobs:
            job.is_wanted &= job.key != key

    @rule(version=versions, key=keys)
    def cancel(self, version, key):
        self.unwant(key)
        self.sites[version].tasks["mail"].cancel(key)

    @rule(version=versions, key=keys, rule=st.sampled_from(RULES))
    def store_or_remove_a_schedule(self, version, key, rule):
        task = self.sites[version].tasks["report"]
        task.schedule(key=key, **rule) if rule else task.cancel(key)

    @rule(version=versions, count=st.integers(1, 4))
    def schedule_paced_jobs(self, version, count):
        self.sites[version].tasks["paced"].schedule_many([{}] * count)

    @rule(version=versions, task=st.sampled_from(["mail", "digest", "report"]))
    def retry(self, version, task):
        task = self.sites[version].tasks[task]
        for job in task.jobs(failed=True):
            with self.asked_for_by_hand():
                assert task.retry(job.key)

    @rule(version=versions)
    def run_now(self, version):
        with self.asked_for_by_hand():
            self.sites[version].tasks["digest"].run_now()

    @contextmanager
    def asked_for_by_hand(self):
        """At a time of its own, to tell its job from the slots."""
        self.move_clock(timedelta(milliseconds=1))
        self.by_hand.add(self.clock.now)
        yield
        self.move_clock(timedelta(milliseconds=1))

    @rule(version=versions, task=tasks)
    def pause(self, version, task):
        self.sites[version].tasks[task].pause()
        self.paused.add(task)

    @rule(version=versions, task=tasks)
    def resume(self, version, task):
        self.sites[version].tasks[task].resume()
        self.paused.discard(task)

    @rule(version=versions, rule=st.sampled_from(RULES))
    def deploy(self, version, rule):
        self.sites[version].stop()
        self.sites[version] = self.start_worker(rule)

    @rule(by=st.sampled_from([timedelta(minutes=m) for m in (2, 30, 420, 1440, 5000, -60, -4000)]))
    def move_clock(self, by):
        by = abs(by) if self.clock_is_steady else by
        self.clock.now += by
        self.went_back |= by < timedelta(0)
        self.latest = max(self.latest, self.clock.now)

    @rule(version=versions, upsets=upsets, then=st.sampled_from([0, 2, 420]))
    def serve(self, version, upsets, then):
        self.upsets = list(upsets)
        with suppress(Killed):
            self.sites[version].run_due()
        self.move_clock(timedelta(minutes=then))

    @initialize(first=st.sampled_from(RULES), second=st.sampled_from(RULES), steady=st.booleans())
    def start(self, first, second, steady):
        self.clock_is_steady = steady
        for version, rule_ in enumerate((first, second)):
            self.deploy(version, rule_)
            self.serve(version, [], 420)

    @rule(version=versions, key=keys, upsets=upsets, with_rule=st.sampled_from([None, *RULES]))
    def schedule_and_serve(self, version, key, upsets, with_rule):
        self.schedule(version, key, 0, 0)
        if with_rule is not None:
            self.store_or_remove_a_schedule(version, key, with_rule)
        self.serve(version, upsets, 2)

    @rule(hours=st.lists(st.sampled_from([1, 5, 12, 24, 24, -24, -60]), min_size=2, max_size=6))
    def serve_for_days(self, hours):
        for version, by in enumerate(hours):
            self.serve(version % 2, [], 60 * by)

    # The promises

    @invariant()
    def tasks_saw_no_broken_promise(self):
        assert self.faults == []

    @invariant()
    def no_job_is_lost_and_its_state_is_true(self):
        for job in self.wanted():
            stored = self.sites[0].tasks["mail"].job(job.key)
            if job.is_done:  # and perhaps so long ago that it was pruned
                assert stored is None or stored.state == "done"
            else:
                assert stored.state in ("waiting", "failed")
                assert stored.kwargs == {"number": self.jobs.index(job)}

    @invariant()
    def statuses_agree_with_the_jobs(self):
        for status in self.sites[0].status():
            task = self.sites[0].tasks[status.name]
            assert status.waiting_jobs == len(task.jobs(limit=1000))
            assert status.failed_jobs == len(task.jobs(failed=True))
            assert status.stored_schedules == len(task.schedules())
            assert status.doubts == len(task.doubts())
            assert not status.running
            assert status.name != "mail" or status.failed_jobs <= len(self.wanted())
            assert not (status.healthy and (status.failed_jobs or status.doubts))

    @invariant()
    def no_window_holds_more_than_the_rate(self):
        for earlier, later in zip(self.starts, self.starts[RATE:], strict=False):
            assert self.went_back or later - earlier >= WINDOW

    def come_to_rest(self):
        """With no more upsets, all that is wanted gets done, and the site is healthy again."""
        site, self.upsets = self.sites[0], []
        self.clock.now = self.latest + timedelta(days=3)
        for name, task in site.tasks.items():
            self.resume(0, name)
            for _ in range(3 + len(task.jobs(limit=1000)) * (name == "paced")):
                self.retry(0, name)
                site.run_due()
                self.clock.move(hours=1)
        site.run_due()
        self.tasks_saw_no_broken_promise()
        for job in self.wanted():
            assert job.is_done
            assert len(job.items) == len(ITEMS)
        doubts = sum(task.dismiss_doubts() for task in site.tasks.values())
        assert doubts == self.kills
        assert doubts <= [problem.kind for problem in self.problems].count("in_doubt")
        assert [status for status in site.status() if not status.healthy] == []
        assert sum(status.waiting_jobs for status in site.status()) == 0


def test_the_promises_hold_through_any_life_of_a_site(caplog):
    caplog.set_level(logging.CRITICAL, "piggycron")  # or the failing life is lost among the logs
    limits = settings(
        max_examples=int(os.environ.get("PIGGYCRON_TEST_LIVES", 100)),
        stateful_step_count=40,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking a failure takes many minutes
        suppress_health_check=list(HealthCheck),
    )
    seeded = seed(int(os.environ.get("PIGGYCRON_TEST_SEED", 12)))(Life)
    run_state_machine_as_test(seeded, settings=limits)

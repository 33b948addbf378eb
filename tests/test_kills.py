"""SIGKILL at random moments. PIGGYCRON_TEST_KILLS=1000 makes the stress test a long one."""

import os
import random
import re
import sqlite3
import time
from collections import Counter
from contextlib import ExitStack, closing

import pytest
from support import lines, running_python, wait_for

from piggycron import Scheduler

WORKER = """
    import fcntl, os, random, sys, time
    from piggycron import Scheduler, current_run
    store, folder = sys.argv[1:]
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def work(name, group):
        # A witness of the test's own, which also dies with its process.
        with open(f"{folder}/witness-{group}", "w") as witness:
            try:
                fcntl.flock(witness, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.write(log, f"overlap {name}\\n".encode())
            os.write(log, f"{name} {current_run().due_at.timestamp()}\\n".encode())
            time.sleep(random.uniform(0, 0.15))

    scheduler = Scheduler(store)
    for n in range(20):
        group = f"shared{n % 2}" if n < 4 else None
        job = lambda n=n, group=group: work(f"task{n}", group or n)
        scheduler.add(job, name=f"task{n}", every=f"{400 + 20 * n}ms", lock=group)
    scheduler.start()
    time.sleep(3000)
"""


def test_random_kills_cause_no_overlap_no_repeated_slot_and_no_stall(store, tmp_path):
    rng, kills = random.Random(7), int(os.environ.get("PIGGYCRON_TEST_KILLS", 25))
    interrupted = 0

    def start():
        stack = ExitStack()
        log = stack.enter_context(open(tmp_path / "errors", "a"))  # noqa: SIM115
        return stack, stack.enter_context(running_python(WORKER, store, tmp_path, stderr=log))

    def tasks_run(since):
        return {line.split()[0] for line in lines(tmp_path / "log")[since:]}

    workers = [start() for _ in range(8)]
    try:
        wait_for(lambda: len(tasks_run(0)) >= 20, 90)
        killed = 0
        while killed < kills or not interrupted:
            assert killed < kills + 500, "no kill ever hit a run"
            time.sleep(rng.uniform(0, 0.3))
            stack, victim = workers.pop(rng.randrange(8))
            victim.kill()
            stack.close()
            workers.append(start())
            killed += 1
            interrupted = (tmp_path / "errors").read_text().count("interrupted:")
        seen = len(lines(tmp_path / "log"))
        wait_for(lambda: len(tasks_run(seen)) >= 20, 90)
    finally:
        for stack, worker in workers:
            worker.kill()
            stack.close()
    runs = lines(tmp_path / "log")
    print(f"{killed} kills, {len(runs)} runs, {interrupted} interrupted")
    assert "overlap" not in tasks_run(0)
    assert len(set(runs)) == len(runs)
    [news] = [line for line in lines(tmp_path / "errors") if "interrupted:" not in line]
    assert news.startswith("made a new store")
    assert len(Scheduler(store).status()) == 20
    if "://" not in store:
        with closing(sqlite3.connect(f"{store}/piggycron.sqlite3")) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


MAILER = """
    import os, sys, time
    from piggycron import Scheduler, current_run
    store, folder, in_doubt = sys.argv[1:]
    sent = os.open(f"{folder}/sent", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def report(problem):
        with open(f"{folder}/problems", "a") as file:
            print(problem, file=file)

    scheduler = Scheduler(store, on_problem=report)

    @scheduler.task(every="1 day")
    def mailing():
        # Slow enough, even on a RAM disk, that the tenth kill comes before the end.
        send = lambda address: (os.write(sent, f"{address}\\n".encode()), time.sleep(0.0003))
        current_run().each([f"r{n:04}" for n in range(5000)], send, in_doubt=in_doubt)

    while mailing.status().last_outcome != "ok":
        scheduler.run_due()
"""


@pytest.mark.parametrize("in_doubt", ["skip", "repeat"])
def test_a_mailing_to_5000_survives_10_kills(store, tmp_path, in_doubt):
    rng, sent = random.Random(8), tmp_path / "sent"
    sent.touch()
    for _ in range(10):
        target = sent.stat().st_size + 6 * rng.randrange(5, 200)
        with running_python(MAILER, store, tmp_path, in_doubt) as mailer:
            wait_for(lambda target=target: sent.stat().st_size >= target)
            mailer.kill()
    with running_python(MAILER, store, tmp_path, in_doubt) as mailer:
        assert mailer.wait(300) == 0
    everyone, counts = {f"r{n:04}" for n in range(5000)}, Counter(lines(sent))
    doubts = set(re.findall(r"in doubt: '(r\d+)'", (tmp_path / "problems").read_text()))
    history = Counter(run.outcome for run in Scheduler(store).history())
    assert history == {"interrupted": 10, "ok": 1}
    if in_doubt == "skip":
        assert max(counts.values()) == 1
        assert len(doubts) == 10 and everyone - counts.keys() <= doubts
    else:
        assert counts.keys() == everyone and counts.total() <= 5010 and not doubts

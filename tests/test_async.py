"""Async tasks, on a loop of their own and on an app's."""

import asyncio
import itertools
import logging
import multiprocessing
import os
import random
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import copy_context
from functools import partial

import anyio
import pytest
from asgiref.sync import async_to_sync, sync_to_async
from support import health, outcomes, settle, wait_for

from piggycron import RunLogHandler, current_run


@pytest.fixture(params=["own loop", "app's loop"])
def start(request, scheduler):
    """Sets off what is due, in the background."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    wait_for(loop.is_running)
    scheduler.dispatcher.loop = loop if request.param == "app's loop" else None
    yield lambda: (scheduler.dispatcher.gate.wake(), scheduler.poke())
    scheduler.stop()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def finish(scheduler, start):
    start()
    settle(scheduler)
    return scheduler.history()[0]


async def echo(value):
    await asyncio.sleep(0)
    return value


def test_an_async_task_has_its_run_its_log_and_its_result(scheduler, start):
    @scheduler.task
    async def task(n):
        current_run().log("hello")
        current_run().checkpoint()
        return await echo([n, current_run().key])

    task.schedule(key="k", kwargs={"n": 1})
    assert finish(scheduler, start).log == "hello\n"
    assert task.job("k").result == [1, "k"]


@pytest.mark.parametrize(("code", "outcome"), [(0, "ok"), (3, "failed")])
def test_an_exit_ends_the_run_and_not_the_loop(scheduler, start, code, outcome):
    async def task():
        sys.exit(code)

    scheduler.add(task).schedule_many([{}, {}])
    finish(scheduler, start)
    assert outcomes(scheduler.tasks["task"]) == [outcome] * 2


@pytest.mark.parametrize("cause", ["timeout", "cancelled", "stopped"])
def test_a_timeout_a_cancel_and_shutdown_cancel_it_between_checkpoints(scheduler, start, cause):
    events = []

    @scheduler.task(timeout="200ms" if cause == "timeout" else None)
    async def task():
        try:
            events.append("began")
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            events.append(await echo("cleaned up"))

    task.schedule(key="k")
    start()
    wait_for(lambda: events)
    {"timeout": bool, "cancelled": lambda: task.cancel("k"), "stopped": scheduler.stop}[cause]()
    assert wait_for(lambda: outcomes(task)) == [cause]
    assert events == ["began", "cleaned up"]


@pytest.mark.parametrize("sign", [None, "retries", "checkpoint", "step"])
def test_only_a_job_that_is_made_to_repeat_starts_again_after_shutdown_cut_it_off(
    scheduler, start, monkeypatch, problems, sign
):
    monkeypatch.setattr("piggycron._worker.control._SHUTDOWN_GRACE", 0)
    charges = []

    @scheduler.task(retries=int(sign == "retries"))
    async def task():
        if sign == "checkpoint":
            current_run().checkpoint()
        if sign == "step":
            await current_run().step("first", int)
        charges.append(1)
        await asyncio.sleep(600 * (len(charges) == 1))

    task.schedule(key="k")
    start()
    wait_for(lambda: charges)
    scheduler.stop()
    scheduler.run_due()
    job = task.job("k")
    if sign:
        assert (outcomes(task), job.state, health(scheduler)) == (["stopped", "ok"], "done", 200)
    else:
        assert (outcomes(task), job.state, health(scheduler)) == (["stopped"], "failed", 503)
        assert "cut off part way" in job.error
        assert [(problem.kind, problem.detail) for problem in problems] == [
            ("interrupted", job.error)
        ]


async def in_a_generator(call):
    async def results():
        yield await call

    return [result async for result in results()]


async def in_a_group(call):
    async with asyncio.TaskGroup() as group:
        group.create_task(call)


async def in_an_anyio_group(call):
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: call)


async def as_completed(call):
    return [await result for result in asyncio.as_completed([call])]


async def in_executor(*call):
    await asyncio.get_running_loop().run_in_executor(None, copy_context().run, *call)


JOINS = {
    "await": lambda call: call,
    "generator": in_a_generator,
    "gather": asyncio.gather,
    "create_task": asyncio.create_task,
    "wait": lambda call: asyncio.wait([asyncio.create_task(call)]),
    "wait_for": lambda call: asyncio.wait_for(call, 60),
    "shield": asyncio.shield,
    "as_completed": as_completed,
    "group": in_a_group,
    "anyio group": in_an_anyio_group,
}
THREADS = {
    "to_thread": asyncio.to_thread,
    "executor": in_executor,
    "sync_to_async": lambda func, *args: sync_to_async(func, thread_sensitive=False)(*args),
    "anyio": partial(anyio.to_thread.run_sync, abandon_on_cancel=True),
}


@pytest.mark.parametrize(
    ("join", "thread"),
    [*itertools.product(JOINS, ["to_thread"]), *itertools.product(["await"], list(THREADS)[1:])],
)
def test_a_run_lasts_as_long_as_the_thread_of_a_call_that_was_cancelled(
    scheduler, start, join, thread
):
    began, cancelled, release = threading.Event(), threading.Event(), threading.Event()

    @scheduler.task
    async def task():
        try:
            await JOINS[join](THREADS[thread](lambda: began.set() or release.wait(30)))
        finally:
            cancelled.set()

    task.schedule(key="k")
    start()
    assert began.wait(30)
    task.cancel("k")
    assert cancelled.wait(30)
    release.wait(0.3)  # in which a run that did not wait would end
    assert task.status().running
    release.set()
    assert wait_for(lambda: outcomes(task)) == ["cancelled"]


@pytest.mark.skipif(os.name == "nt", reason="it needs a shell")
def test_a_run_lasts_as_long_as_a_call_in_a_process_pool(scheduler, start, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        script = "touch began; for n in $(seq 600); do test -e release && exit; sleep 0.05; done"
        work = partial(subprocess.call, script, shell=True, cwd=tmp_path)

        @scheduler.task
        async def task():
            await asyncio.get_running_loop().run_in_executor(pool, work)

        task.schedule(key="k")
        start()
        wait_for((tmp_path / "began").exists)
        task.cancel("k")
        threading.Event().wait(0.4)  # in which a run that did not wait would end
        assert task.status().running
        (tmp_path / "release").touch()
        assert wait_for(lambda: outcomes(task)) == ["cancelled"]


@pytest.mark.parametrize("start", ["app's loop"], indirect=True)
def test_a_cancelled_run_does_not_wait_for_the_thread_of_a_lasting_task(scheduler, start):
    began, release, lasting = threading.Event(), threading.Event(), []

    @scheduler.task
    async def task():
        call = asyncio.to_thread(lambda: began.set() or release.wait())
        lasting.append(asyncio.create_task(call))
        await asyncio.sleep(600)

    task.schedule(key="k")
    start()
    try:
        assert began.wait(30)
        task.cancel("k")
        assert wait_for(lambda: outcomes(task)) == ["cancelled"]
    finally:
        release.set()
    wait_for(lasting[0].done)


@pytest.fixture
def logger():
    logger, handler = logging.getLogger("mysite"), RunLogHandler()
    logger.addHandler(handler)
    yield logger
    logger.removeHandler(handler)


def test_the_log_has_the_records_of_all_that_a_run_waits_for_in_order(scheduler, start, logger):
    async def say(text):
        logger.warning(text)

    @scheduler.task
    async def task():
        await say("1")
        await asyncio.gather(say("2"), say("3"))
        await current_run().step("say", say, "4")
        await asyncio.to_thread(logger.warning, "5")
        current_run().log("6")

    task.schedule()
    assert finish(scheduler, start).log.split() == list("123456")


def test_the_log_of_a_gather_that_fails_says_why(scheduler, start, logger):
    async def fail():
        logger.warning("no answer")
        raise OSError

    @scheduler.task
    async def task():
        await asyncio.gather(fail(), asyncio.sleep(0.1))

    task.schedule()
    assert finish(scheduler, start).log == "no answer\n"


def test_a_step_that_a_shutdown_cuts_off_inside_a_transaction_is_in_doubt(
    scheduler, start, monkeypatch
):
    monkeypatch.setattr("piggycron._worker.control._SHUTDOWN_GRACE", 0)
    scheduler.add_context(nullcontext)
    began = threading.Event()

    @scheduler.task
    async def task():
        await current_run().step("first", int)
        await current_run().step("pay", lambda: began.set() or asyncio.sleep(600))

    task.schedule()
    start()
    assert began.wait(30)
    scheduler.stop()
    assert "'pay' ended part way" in task.doubts()[0].detail


@pytest.mark.parametrize("join", JOINS)
def test_records_of_all_that_a_run_waits_for_are_stored_while_it_goes_on(
    scheduler, start, logger, join
):
    release = threading.Event()

    async def child():
        logger.warning("task")
        for name, call in THREADS.items():
            await call(logger.warning, name)
        await asyncio.to_thread(release.wait, 30)

    @scheduler.task
    async def task():
        await JOINS[join](child())

    def stored_log():
        with scheduler.dispatcher.site.store.read() as db:
            return [run.log.split() for run in db.unfinished_runs("task")]

    task.schedule()
    start()
    wait_for(lambda: stored_log() == [["task", *THREADS]])
    release.set()


def test_a_plain_task_gets_the_records_of_async_to_sync(scheduler, start, logger):
    async def say():
        await asyncio.gather(asyncio.to_thread(logger.warning, "thread"))
        logger.warning("task")

    scheduler.add(lambda: async_to_sync(say)(), name="task").schedule()
    assert finish(scheduler, start).log.split() == ["thread", "task"]


def test_a_plain_task_gets_the_records_of_a_thread_that_async_to_sync_awaits(
    scheduler, start, logger
):
    async def say():
        asyncio.get_running_loop().call_soon((is_awaited := threading.Event()).set)
        await asyncio.to_thread(lambda: is_awaited.wait(30) and logger.warning("thread"))

    scheduler.add(lambda: async_to_sync(say)(), name="task").schedule()
    assert finish(scheduler, start).log == "thread\n"


@pytest.mark.parametrize("start", ["app's loop"], indirect=True)
@pytest.mark.parametrize("outlasts_run", [True, False])
def test_a_shared_task_that_a_run_starts_puts_nobodys_records_in_its_log(
    scheduler, start, logger, outlasts_run
):
    senders, sent = set(), asyncio.Event()

    async def send():
        logger.warning("a visitor's mail")
        asyncio.get_running_loop().call_soon(logger.warning, "a visitor's mail")
        for call in THREADS.values():
            await call(logger.warning, "a visitor's mail")

    async def sender():
        for join in JOINS.values():
            await join(send())
        sent.set()
        await asyncio.sleep(600 * outlasts_run)

    @scheduler.task
    async def task():
        senders.add(shared := asyncio.create_task(sender()))
        shared.add_done_callback(senders.discard)
        await sent.wait()
        await asyncio.gather(asyncio.sleep(0.01), asyncio.to_thread(logger.warning, "its own"))

    task.schedule()
    log = finish(scheduler, start).log
    for shared in list(senders):
        shared.get_loop().call_soon_threadsafe(shared.cancel)
    wait_for(lambda: not senders)
    assert log.splitlines()[0] == "its own"
    assert log.splitlines()[1].startswith("[records left out")
    assert "visitor" not in log


def test_steps_and_items_are_awaited_and_resume_also_side_by_side(scheduler, start):
    calls = []

    async def note(name):
        calls.append(await echo(name))
        if name == "b":
            current_run().log("pausing")
            await asyncio.to_thread(task.pause)
        return name

    async def addresses():
        for address in "abc":
            yield await echo(address)

    @scheduler.task
    async def task():
        run = current_run()
        steps = (
            run.step("one", note, "x"),
            run.step("two", lambda: note("y")),
            run.step("3", str, 3),
        )
        loaded = await asyncio.gather(*steps)
        await run.each(addresses(), lambda a: run.step("inner", note, a), in_doubt="skip")
        return loaded

    task.schedule(key="k")
    assert finish(scheduler, start).outcome == "stopped"
    task.resume()
    finish(scheduler, start)
    assert (sorted(calls[:2]), calls[2:]) == (["x", "y"], ["a", "b", "c"])
    assert task.job("k").result == ["x", "y", "3"]


def test_shutdown_lets_a_skip_item_finish_and_leaves_nothing_in_doubt(scheduler, start):
    sent = []

    async def send(item):
        await asyncio.sleep(0.2)
        sent.append(item)

    @scheduler.task
    async def task():
        await current_run().each(range(1000), send, in_doubt="skip")

    task.schedule()
    start()
    wait_for(lambda: sent)
    scheduler.stop()
    assert outcomes(task) == ["stopped"]
    assert task.status().progress == f"{len(sent)} of 1,000 items"
    assert health(scheduler) == 200


def test_an_async_item_can_fail_defer_and_keep_to_a_rate(scheduler, box):
    sent = []

    async def send(item):
        if item == 1 and box.now.minute == 0:
            current_run().defer("1 min")
        sent.append((item, f"{box.now:%H:%M}"))

    @scheduler.task
    async def task():
        await current_run().each(range(4), send, in_doubt="skip", rate="4/hour")
        await current_run().each([0], lambda n: echo(1 / n), in_doubt="skip")

    task.schedule()
    with pytest.raises(Exception, match="1 failed"):
        box.advance("2h")
    assert sent == [(0, "00:00"), (1, "00:01"), (2, "00:01"), (3, "01:01")]


def test_a_plain_task_may_have_async_steps_and_items(scheduler, start):
    def task():
        current_run().each([1, 2], echo, in_doubt="skip")
        return current_run().step("load", echo, "loaded")

    scheduler.add(task).schedule()
    assert finish(scheduler, start).detail == "loaded"


def test_a_plain_task_that_runs_its_own_loop_keeps_its_plain_steps(scheduler):
    async def main():
        return current_run().step("plain", int, "7") + current_run().step("async", echo, 1)

    scheduler.add(lambda: asyncio.run(main()), name="task").schedule()
    assert scheduler.run_due()[0].detail == "8"


def test_run_due_works_inside_an_async_test(scheduler):
    async def test():
        scheduler.add(echo).schedule(kwargs={"value": "fine"})
        return scheduler.run_due()[0].detail

    assert asyncio.run(test()) == "fine"


def test_an_each_that_is_not_awaited_fails_the_run(scheduler, start):
    async def task():
        current_run().each([1], print, in_doubt="skip")

    scheduler.add(task).schedule()
    assert "unless you await them" in finish(scheduler, start).summary


@pytest.mark.parametrize("first", ["_contain", "_supervise"])
def test_a_run_whose_loop_ends_is_stopped_with_its_thread_and_goes_on_later(scheduler, first):
    began, release = threading.Event(), threading.Event()

    @scheduler.task(retries=1)
    async def task():
        if not began.is_set():
            await asyncio.to_thread(lambda: began.set() or release.wait(30))

    async def serve():
        scheduler.dispatcher.loop = asyncio.get_running_loop()
        scheduler.poke()
        await asyncio.to_thread(began.wait, 30)
        # As asyncio.run() does at its end, where the order is left to chance.
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for other in sorted(others, key=lambda other: other.get_coro().__name__ != first):
            other.cancel()
        await asyncio.sleep(0.3)  # in which a run that did not wait would end
        assert task.status().running
        release.set()

    task.schedule()
    asyncio.run(serve())
    settle(scheduler)
    scheduler.run_due()
    assert outcomes(task) == ["stopped", "ok"]


def test_a_result_that_could_be_awaited_is_taken_as_it_is(scheduler, start):
    class Row:
        def __await__(self):
            pytest.fail("it was awaited")

    async def task():
        await current_run().each([1], lambda n: echo(Row()), in_doubt="skip")
        return Row()

    scheduler.add(task).schedule()
    assert finish(scheduler, start).outcome == "ok"


def test_the_rate_of_one_each_repeats_no_item_of_another(scheduler, box):
    sent = []

    async def send(item):
        sent.append(item)
        await asyncio.sleep(0.05 if item.startswith("mail") else 0.02)
        await current_run().step("receipt", str, item)

    @scheduler.task
    async def task():
        run = current_run()
        await asyncio.gather(
            run.each(["mail 1", "mail 2"], send, in_doubt="skip"),
            run.each(["sms 1", "sms 2"], send, in_doubt="skip", rate="1/hour"),
        )

    task.schedule()
    box.advance("2h")
    assert sorted(sent) == ["mail 1", "mail 2", "sms 1", "sms 2"]
    assert (outcomes(task), task.doubts()) == (["deferred", "ok"], [])


def test_a_failure_lets_an_item_beside_it_finish_and_starts_no_other(scheduler, start):
    sent, began = [], []

    async def send(item):
        began.append(item)
        await asyncio.sleep(0.1)
        sent.append(item)

    async def fail_once():
        while not began:
            await asyncio.sleep(0)
        assert task.history()

    @scheduler.task
    async def task():
        await asyncio.gather(current_run().each(list("abc"), send, in_doubt="skip"), fail_once())

    task.schedule(key="k")
    assert finish(scheduler, start).outcome == "failed"
    assert (began, sent, task.doubts()) == (["a"], ["a"], [])
    task.retry("k")
    finish(scheduler, start)
    assert sent == ["a", "b", "c"]


def test_the_timeout_also_ends_a_step_that_a_deferral_is_waiting_for(scheduler, start):
    began = []

    async def hang():
        began.append(1)
        await asyncio.sleep(600)

    async def defer():
        while not began:
            await asyncio.sleep(0)
        current_run().defer("1h")

    @scheduler.task(timeout="500ms")
    async def task():
        await asyncio.gather(current_run().step("hang", hang), defer())

    task.schedule()
    assert finish(scheduler, start).outcome == ("deferred" if began else "timeout")


def test_a_cancel_ends_items_that_always_overlap(scheduler, start):
    began, turns = [], itertools.count()

    async def send(item):
        """Each ends only when the next has begun, or has had the time to."""
        began.append(turn := next(turns))
        if turn == 3:
            await asyncio.to_thread(task.cancel, "k")
        for _ in range(50):
            await asyncio.sleep(0.01 * (len(began) == turn + 1))

    @scheduler.task
    async def task():
        await asyncio.gather(*(current_run().each(range(9), send, in_doubt="skip") for _ in "ab"))

    task.schedule(key="k")
    assert finish(scheduler, start).outcome == "cancelled"
    assert len(began) <= 5
    assert task.doubts() == []


def test_an_item_that_the_task_itself_cuts_off_is_in_doubt(scheduler, start):
    async def send(item):
        asyncio.current_task().cancel()
        await asyncio.sleep(600)

    @scheduler.task
    async def task():
        with suppress(asyncio.CancelledError):
            await asyncio.create_task(current_run().each(["ann"], send, in_doubt="skip"))

    task.schedule()
    assert finish(scheduler, start).outcome == "ok"
    assert "'ann' may or may not have been done" in task.doubts()[0].detail


@pytest.mark.parametrize("call", ["step", "each"])
def test_calls_that_only_timing_would_tell_apart_are_refused(scheduler, start, call):
    async def bill(name):
        run = current_run()
        await (run.step("bill", str) if call == "step" else run.each([1], str, in_doubt="skip"))

    @scheduler.task
    async def task():
        await asyncio.gather(bill("ann"), bill("bob"))

    task.schedule()
    assert "two asyncio tasks" in finish(scheduler, start).summary


def test_branches_of_different_functions_resume_in_any_order(scheduler, start):
    sent, order = [], []

    async def mail():
        await current_run().each([1], lambda n: sent.append("mail"), in_doubt="skip")
        return await current_run().step("name", str, "mail")

    async def sms():
        await current_run().each([2], lambda n: sent.append("sms"), in_doubt="skip")
        return await current_run().step("name", str, "sms")

    @scheduler.task
    async def task():
        names = [await asyncio.create_task(branch()) for branch in order]
        assert order == [sms, mail]
        return names

    task.schedule(key="k")
    for order[:] in ([mail, sms], [sms, mail]):
        task.retry("k")
        finish(scheduler, start)
    assert (sent, task.job("k").result) == (["mail", "sms"], ["sms", "mail"])


def test_at_shutdown_a_short_async_task_finishes_and_so_is_not_repeated(scheduler, start):
    began = []

    @scheduler.task
    async def task():
        began.append(stopping := scheduler.dispatcher.pool.stop_signal)
        while not stopping.is_set():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.2)

    task.schedule()
    start()
    wait_for(lambda: began)
    scheduler.stop()
    assert outcomes(task) == ["ok"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PIGGYCRON_TEST_LIVES", 100)) // 10))
def test_whatever_happens_beside_it_an_item_is_done_once_or_is_in_doubt(
    scheduler, start, clock, seed
):
    rng, began, ended = random.Random(seed), Counter(), Counter()
    branches = [[f"{branch}{number}" for number in range(4)] for branch in "abc"]
    upsets = rng.choices(["none", "none", "defer", "fail", "pause", "nest"], k=12)
    join = rng.choice([asyncio.gather, in_a_group])

    async def dawdle():
        for _ in range(rng.randrange(3)):
            await asyncio.sleep(0.002)

    async def send(item):
        upset = upsets.pop() if upsets else "none"
        assert upset != "fail"
        if upset == "defer":
            current_run().defer("1 min")
        began[item] += 1
        await dawdle()
        if upset == "pause":
            await asyncio.to_thread(task.pause)
        elif upset == "nest":
            await current_run().step("inner", dawdle)
        ended[item] += 1

    @clock.drives(scheduler).task(retries=20, retry_delay="1s")
    async def task():
        rates, each = [None, None, "2/hour"], current_run().each
        await join(
            *(each(b, send, in_doubt="skip", rate=r) for b, r in zip(branches, rates, strict=True))
        )

    task.schedule(key="k")
    for _ in range(30):
        if task.job("k").state != "done":
            finish(scheduler, start)
            task.resume()
            clock.move(hours=7)
    doubts = " ".join(doubt.detail for doubt in task.doubts())
    assert task.job("k").state == "done"
    assert began == Counter(itertools.chain(*branches))
    assert all(bool(ended[item]) != (repr(item) in doubts) for item in began)
    assert join is in_a_group or not doubts  # a group cancels the rest when one fails


async def in_a_group(*coroutines):
    async with asyncio.TaskGroup() as group:
        for coroutine in coroutines:
            group.create_task(coroutine)

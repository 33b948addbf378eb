"""The asyncio tasks that a run starts on the app's loop: which end with it, and which log in it."""

import asyncio
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from support import outcomes, settle, wait_for
from test_async import JOINS, THREADS

from piggycron import RunLogHandler, current_run


@pytest.fixture(params=["lazy", "eager"] if sys.version_info >= (3, 12) else ["lazy"])
def loop(request, scheduler):
    """The app's."""

    async def serve():
        scheduler.dispatcher.loop = asyncio.get_running_loop()
        if request.param == "eager":
            scheduler.dispatcher.loop.set_task_factory(asyncio.eager_task_factory)
        await ended.wait()

    ended = asyncio.Event()
    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    thread.start()
    loop = wait_for(lambda: scheduler.dispatcher.loop)
    yield loop
    loop.call_soon_threadsafe(ended.set)
    thread.join()


@pytest.fixture
def say():
    logger, handler = logging.getLogger("mysite"), RunLogHandler()
    logger.addHandler(handler)
    yield logger.warning
    logger.removeHandler(handler)


def start(scheduler, function):
    task = scheduler.add(function, name="task")
    task.schedule(key="k")
    scheduler.poke()
    return task


def finish(scheduler, function):
    start(scheduler, function)
    settle(scheduler)
    return scheduler.history()[0]


def stored_logs(scheduler):
    with scheduler.dispatcher.site.store.read() as db:
        return [run.log for run in db.unfinished_runs("task")]


async def turns(count=10):
    for _ in range(count):
        await asyncio.sleep(0)


async def beside_in_gather(child, other):
    await asyncio.gather(child(), other())


async def beside_in_gather_of_tasks(child, other):
    await asyncio.gather(asyncio.create_task(child()), other())


async def beside_in_wait(child, other):
    tasks = [asyncio.create_task(child()), asyncio.create_task(other())]
    done, _ = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
    await done.pop()


async def beside_in_as_completed(child, other):
    for result in asyncio.as_completed([child(), other()]):
        await result


async def between_results(child, other):
    for result in asyncio.as_completed([child(), turns(1)]):
        await result
        await other()


async def in_a_variable(child, other):
    started = asyncio.create_task(child())
    await other()
    await started


async def in_a_dict(child, other):
    started = {"one": [asyncio.create_task(child())]}
    await other()
    await asyncio.gather(*started["one"])


async def in_an_object(child, other):
    batch = SimpleNamespace(task=asyncio.create_task(child()))
    await other()
    await batch.task


async def in_an_early_gather(child, other):
    results = asyncio.gather(child(), return_exceptions=True)
    await other()
    await results


async def in_a_group(child, other):
    async with asyncio.TaskGroup() as group:
        group.create_task(child())
        await other()


async def in_a_variable_of_a_child(child, other):
    await in_a_variable(lambda: in_a_variable(child, turns), other)


async def in_a_variable_of_a_branch(child, other):
    await asyncio.gather(in_a_variable(child, other))


async def in_a_variable_of_a_group(child, other):
    await in_a_group(lambda: in_a_variable(child, other), turns)


async def in_a_gather_of_a_child(child, other):
    await in_a_variable(lambda: beside_in_gather(child, turns), other)


FORMS = [
    beside_in_gather,
    beside_in_gather_of_tasks,
    beside_in_wait,
    beside_in_as_completed,
    between_results,
    in_a_variable,
    in_a_dict,
    in_an_object,
    in_an_early_gather,
    in_a_group,
    in_a_variable_of_a_child,
    in_a_variable_of_a_branch,
    in_a_variable_of_a_group,
    in_a_gather_of_a_child,
]


async def end_as(outcome, scheduler):
    if outcome == "deferred":
        current_run().defer("1h")
    if outcome == "cancelled":
        await asyncio.to_thread(scheduler.tasks["task"].cancel, "k")
        await asyncio.sleep(600)
    raise OSError


@pytest.mark.parametrize("outcome", ["failed", "deferred", "cancelled"])
@pytest.mark.parametrize("form", FORMS)
def test_a_run_that_is_cut_short_ends_its_children_first(scheduler, loop, form, outcome):
    began, seen = asyncio.Event(), []

    async def child():
        try:
            async with asyncio.timeout(600):
                began.set()
                await asyncio.sleep(600)
        finally:
            seen.append((await asyncio.to_thread(scheduler.tasks["task"].status)).running)

    async def other():
        await began.wait()
        await end_as(outcome, scheduler)

    async def task():
        await form(child, other)

    ended = finish(scheduler, task).outcome
    assert [bool(running) for running in seen] == [True]
    assert ended == outcome


@pytest.mark.parametrize("how", ["returns", "fails later"])
def test_children_end_too_if_the_function_catches_what_cut_it_short(scheduler, loop, how):
    ended = []

    async def child():
        try:
            await asyncio.sleep(600)
        finally:
            ended.append(True)

    async def attempt(form, outcome):
        with suppress(OSError, asyncio.CancelledError):
            await form(child, lambda: end_as(outcome, scheduler))

    async def task():
        if how == "returns":
            return await attempt(in_a_variable, "cancelled")
        await attempt(beside_in_gather, "failed")
        raise ValueError

    finish(scheduler, task)
    assert ended


async def given_up(child, other):
    started = asyncio.create_task(child())
    with suppress(OSError):
        await other()
    await asyncio.wait_for(started, 0)


@pytest.mark.parametrize(
    "form", [beside_in_gather, in_a_variable, in_a_variable_of_a_child, given_up]
)
@pytest.mark.parametrize("thread", THREADS)
def test_a_run_lasts_as_long_as_the_thread_of_a_child(scheduler, loop, form, thread):
    began, cancelled, release = asyncio.Event(), threading.Event(), threading.Event()

    async def child():
        try:
            await THREADS[thread](lambda: (loop.call_soon_threadsafe(began.set), release.wait(30)))
        finally:
            cancelled.set()

    async def fail():
        await began.wait()
        raise OSError

    async def function():
        await form(child, fail)

    check_it_fails_only_once_released(start(scheduler, function), cancelled.is_set, release)


def check_it_fails_only_once_released(task, is_ending, release):
    try:
        wait_for(is_ending)
        release.wait(0.2)  # in which a run that did not wait would end
        assert task.status().running
    finally:
        release.set()
    assert wait_for(lambda: outcomes(task)) == ["failed"]


@pytest.mark.parametrize("form", ["gather", "variables"])
def test_a_run_lasts_as_long_as_its_call_in_a_pool(scheduler, loop, form):
    began, failed, release = asyncio.Event(), threading.Event(), threading.Event()

    def call():
        loop.call_soon_threadsafe(began.set)
        release.wait(30)

    async def fail():
        await began.wait()
        failed.set()
        raise OSError

    async def function():
        if form == "gather":
            await asyncio.gather(loop.run_in_executor(None, call), fail())
        calls = [loop.run_in_executor(None, call)]
        await fail()
        await asyncio.gather(*calls)

    check_it_fails_only_once_released(start(scheduler, function), failed.is_set, release)


def test_a_failed_gather_starts_no_more_of_its_calls_in_a_pool(scheduler, loop):
    release, queued = threading.Event(), []

    async def function():
        first = loop.run_in_executor(pool, release.wait, 30)
        queued.append(pool.submit(int))
        await asyncio.gather(first, asyncio.wrap_future(queued[0]), asyncio.to_thread(int, "x"))

    with ThreadPoolExecutor(1) as pool:
        task = start(scheduler, function)
        check_it_fails_only_once_released(task, lambda: queued and queued[0].cancelled(), release)


@pytest.mark.parametrize("outcome", ["failed", "cancelled"])
@pytest.mark.parametrize(
    "keeper", ["global", "object", "group", "request", "nobody", "shield", "shield that timed out"]
)
def test_a_task_that_is_not_the_runs_alone_goes_on(scheduler, loop, monkeypatch, keeper, outcome):
    app, handed, release, done = SimpleNamespace(), asyncio.Queue(), asyncio.Event(), []
    monkeypatch.setitem(globals(), "SENDER", None)

    async def send():
        await release.wait()
        done.append("sent")

    async def sender():
        with suppress(ZeroDivisionError):  # which leaves the first mail under way
            await asyncio.gather(send(), asyncio.to_thread(divmod, 1, 0))
        await beside_in_as_completed(send, lambda: in_a_variable(send, send))

    async def request():
        async with asyncio.TaskGroup() as app.group:
            await (await handed.get())

    async def own():
        try:
            await asyncio.sleep(600)
        finally:
            done.append("own")

    async def task():
        mine = asyncio.create_task(own())
        shared = (app.group if keeper == "group" else asyncio).create_task(sender())
        await turns()
        if keeper == "global":
            globals()["SENDER"] = shared
        elif keeper == "object":
            app.tasks = {shared}
        elif keeper == "request":
            handed.put_nowait(shared)
        elif keeper == "nobody":
            del shared
        elif keeper == "shield":
            return await asyncio.gather(JOINS["shield"](shared), end_as(outcome, scheduler))
        elif keeper == "shield that timed out":
            await give_up_on(shared, scheduler, outcome)
        await end_as(outcome, scheduler)
        return await mine

    asyncio.run_coroutine_threadsafe(request(), loop)
    wait_for(lambda: hasattr(app, "group"))
    assert finish(scheduler, task).outcome == outcome
    assert done == ["own"]
    loop.call_soon_threadsafe(release.set)
    wait_for(lambda: done.count("sent") == 4, 10)


async def give_up_on(task, scheduler, outcome):
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(task), 0.001)
    await end_as(outcome, scheduler)


def test_a_run_that_returns_leaves_its_children_alone(scheduler, loop):
    release, done = asyncio.Event(), threading.Event()

    async def child():
        await release.wait()
        done.set()

    async def task():
        await asyncio.wait([asyncio.create_task(child())], timeout=0)

    assert finish(scheduler, task).outcome == "ok"
    loop.call_soon_threadsafe(release.set)
    assert done.wait(30)


@pytest.mark.parametrize("ends", ["long before", "just before", "after"])
@pytest.mark.parametrize("form", [form for form in FORMS if form is not beside_in_wait])
def test_the_log_has_the_records_of_a_child_that_is_awaited_later(scheduler, loop, say, form, ends):
    said = asyncio.Event()

    async def child():
        say("1")
        await turns(5)
        await asyncio.to_thread(say, "2")
        said.set()
        await turns(20 * (ends == "after"))

    async def other():
        await said.wait()
        await turns(20 * (ends == "long before"))

    async def task():
        await form(child, other)

    assert sorted(finish(scheduler, task).log.split()) == ["1", "2"]


def test_the_records_of_children_that_never_wait_keep_their_order(scheduler, loop, say):
    async def child(text):
        say(text)

    async def task():
        await asyncio.gather(child("1"), in_a_variable(lambda: child("2"), turns))
        say("3")
        await asyncio.create_task(child("4"))

    assert finish(scheduler, task).log.split() == list("1234")


@pytest.mark.parametrize("how", ["awaits it", "only holds it"])
def test_what_was_held_back_is_stored_while_the_run_goes_on(scheduler, loop, say, how):
    release = asyncio.Event()

    async def child():
        say("early")
        await release.wait()

    async def task():
        await in_a_variable(child, turns if how == "awaits it" else release.wait)

    start(scheduler, task)
    wait_for(lambda: stored_logs(scheduler) == ["early\n"], 20)
    loop.call_soon_threadsafe(release.set)
    settle(scheduler)


@pytest.mark.parametrize("outcome", ["failed", "cancelled"])
def test_the_log_has_the_records_of_a_child_that_ends_with_the_run(scheduler, loop, say, outcome):
    async def child():
        say("began")
        try:
            await asyncio.sleep(600)
        finally:
            say("ended")

    async def task():
        await in_a_variable(child, lambda: end_as(outcome, scheduler))

    assert finish(scheduler, task).log.split() == ["began", "ended"]


@pytest.mark.parametrize("thread_sensitive", [True, False])
def test_the_log_has_the_records_of_async_to_sync_in_a_thread(
    scheduler, loop, say, thread_sensitive
):
    async def inner():
        say("1")
        await sync_to_async(say)("2")
        await asyncio.gather(asyncio.to_thread(say, "3"))

    async def task():
        await sync_to_async(lambda: async_to_sync(inner)(), thread_sensitive=thread_sensitive)()

    assert finish(scheduler, task).log.split() == list("123")


def test_the_log_has_the_records_of_a_pool_of_workers(scheduler, loop, say):
    async def task():
        async def work():
            while True:
                say(await queue.get())
                await turns(1)
                queue.task_done()

        queue = asyncio.Queue()
        workers = [asyncio.create_task(work()) for _ in range(2)]
        for item in "12345":
            queue.put_nowait(item)
        await queue.join()
        for worker in workers:
            worker.cancel()

    assert sorted(finish(scheduler, task).log.split()) == list("12345")


def test_the_log_has_the_records_of_children_that_leave_the_runs_own_set(scheduler, loop, say):
    async def child(number, slots):
        say("x")
        await turns(1 + number % 7)
        slots.release()

    async def task():
        tasks, slots = set(), asyncio.Semaphore(20)
        for number in range(2000):
            await slots.acquire()
            tasks.add(started := asyncio.create_task(child(number, slots)))
            started.add_done_callback(tasks.discard)
        await asyncio.gather(*tasks)

    assert finish(scheduler, task).log == "x\n" * 2000


@pytest.mark.parametrize("pause", [1, 2, 10])
def test_the_log_has_the_records_of_thousands_of_children(scheduler, loop, say, pause):
    async def child():
        say("x")
        await turns(1)

    async def task():
        rows = [{"id": [n]} for n in range(100_000)]
        children = [asyncio.create_task(child()) for _ in range(9000)]
        await turns(pause)
        await asyncio.gather(*children)
        return len(rows)

    assert finish(scheduler, task).log == "x\n" * 9000


@pytest.mark.parametrize("keeper", ["object", "list", "set", "set by name", "itself", "nobody"])
def test_the_records_of_a_task_that_may_work_for_others_are_only_counted(
    scheduler, loop, say, keeper
):
    class Mailer:
        async def send(self):
            await in_a_variable(self.mail, turns)
            await self.mail()
            if keeper == "itself":
                self.task = None
            sent.set()

        async def mail(self):
            say("a visitor's mail")

    mailer, listed, running, sent = Mailer(), [], set(), asyncio.Event()

    async def task():
        shared, alias = asyncio.create_task(mailer.send()), listed
        tasks = running if keeper == "set by name" else None
        if keeper in ("object", "itself"):
            mailer.task = shared
        elif keeper == "list":
            alias.append(shared)
        elif keeper in ("set", "set by name"):
            (running if tasks is None else tasks).add(shared)
            shared.add_done_callback(running.discard)
        else:
            del shared
        await sent.wait()
        await turns()

    assert finish(scheduler, task).log == "[records left out, as they may not be this run's: 2]\n"


def test_a_lasting_task_that_the_app_holds_too_never_gets_into_the_log(
    scheduler, loop, say, monkeypatch
):
    monkeypatch.setattr("piggycron._worker.aio.awaiting._SORT_SECONDS", 0)
    senders, own_is_known = [], threading.Event()

    async def forever(text):
        say(text)
        await asyncio.sleep(600)

    async def function():
        shared, own = (
            asyncio.create_task(forever("a visitor's")),
            asyncio.create_task(forever("own")),
        )
        senders.append(shared)
        await asyncio.to_thread(own_is_known.wait, 30)
        own.cancel()

    task = start(scheduler, function)
    wait_for(lambda: stored_logs(scheduler) == ["own\n"], 20)
    own_is_known.set()
    settle(scheduler)
    assert task.history()[0].log == "own\n[records left out, as they may not be this run's: 1]\n"


def test_what_is_held_back_is_bounded(scheduler, loop, say):
    async def child():
        for _ in range(10):
            say("x" * 2000)
        await turns(5)

    async def task():
        children = [asyncio.create_task(child()) for _ in range(200)]
        await turns()
        await asyncio.gather(*children)

    assert "records left out" in finish(scheduler, task).log

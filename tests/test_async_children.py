"""The asyncio tasks that a run starts on the app's loop: which end with it, and which log in it."""

import asyncio
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import partial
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


async def in_a_gather_of_a_branch(child, other):
    await asyncio.gather(beside_in_gather(child, turns), other())


async def in_a_gather_of_a_group(child, other):
    await in_a_group(lambda: beside_in_gather(child, turns), other)


async def in_an_as_completed_of_a_branch(child, other):
    await beside_in_gather(lambda: between_results(child, asyncio.Event().wait), other)


AWAITED_NOW = [
    beside_in_gather,
    beside_in_gather_of_tasks,
    beside_in_as_completed,
    between_results,
    in_a_group,
    in_a_gather_of_a_branch,
    in_a_gather_of_a_group,
    in_an_as_completed_of_a_branch,
]
AWAITED_LATER = [
    in_a_variable,
    in_a_dict,
    in_an_object,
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
@pytest.mark.parametrize("form", AWAITED_NOW)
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
            await asyncio.sleep(0.1)
            ended.append(True)

    async def task():
        outcome = "cancelled" if how == "returns" else "failed"
        with suppress(OSError, asyncio.CancelledError):
            await asyncio.gather(child(), end_as(outcome, scheduler))
        if how == "fails later":
            raise ValueError

    finish(scheduler, task)
    assert ended


async def given_up(child, other):
    started = asyncio.create_task(child())
    with suppress(OSError):
        await other()
    await asyncio.wait_for(started, 0)


@pytest.mark.parametrize(
    "form", [beside_in_gather, between_results, in_a_gather_of_a_branch, given_up]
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


def test_a_run_lasts_as_long_as_its_call_in_a_pool(scheduler, loop):
    began, failed, release = asyncio.Event(), threading.Event(), threading.Event()

    def call():
        loop.call_soon_threadsafe(began.set)
        release.wait(30)

    async def fail():
        await began.wait()
        failed.set()
        raise OSError

    async def function():
        await asyncio.gather(loop.run_in_executor(None, call), fail())

    check_it_fails_only_once_released(start(scheduler, function), failed.is_set, release)


def test_a_run_lasts_until_the_queued_calls_of_its_failed_gather_are_done(scheduler, loop):
    failed, release, done = threading.Event(), threading.Event(), []

    async def function():
        calls = [(release.wait, 30), (done.append, "queued")]
        try:
            await asyncio.gather(*(loop.run_in_executor(pool, *call) for call in calls), fail())
        except OSError:
            failed.set()
            raise ValueError from None

    with ThreadPoolExecutor(1) as pool:
        check_it_fails_only_once_released(start(scheduler, function), failed.is_set, release)
        assert done == ["queued"]


async def fail():
    await turns()
    raise OSError


async def failing_gather(child):
    await asyncio.gather(child(), fail())


async def first_result(child):
    await next(iter(asyncio.as_completed([child(), turns()])))


async def in_an_async_generator(child):
    async def results():
        for result in asyncio.as_completed([child(), turns()]):
            yield await result

    await anext(generator := results())
    await generator.aclose()


async def under_a_timeout(child):
    async with asyncio.timeout(0.01):
        await between_results(child, asyncio.Event().wait)


async def result_after_wait(child):
    await asyncio.wait([started := asyncio.create_task(failing_gather(child))])
    started.result()


LEFT_BY_THE_RUN = [
    first_result,
    in_an_async_generator,
    under_a_timeout,
    lambda child: in_a_group(lambda: failing_gather(child), turns),
    lambda child: in_a_group(lambda: between_results(child, asyncio.Event().wait), fail),
    lambda child: in_a_group(lambda: beside_in_gather(child, turns), fail),
    lambda child: asyncio.gather(fail(), failing_gather(child)),
    lambda child: asyncio.gather(fail(), asyncio.gather(child())),
    lambda child: asyncio.gather(failing_gather(child), return_exceptions=True),
    lambda child: asyncio.gather(current_run().step("s", failing_gather, child), fail()),
]
LEFT_BY_OTHERS = [
    lambda child: asyncio.shield(asyncio.gather(child(), fail())),
    lambda child: asyncio.shield(failing_gather(child)),
    lambda child: asyncio.shield(first_result(child)),
    result_after_wait,
]


@pytest.mark.parametrize("has_factory", [False, True])
@pytest.mark.parametrize("form", LEFT_BY_THE_RUN + LEFT_BY_OTHERS)
def test_what_is_left_behind_ends_if_a_cancel_could_have_reached_it(
    scheduler, loop, form, has_factory
):
    release, states = asyncio.Event(), []

    async def child():
        states.append("running")
        try:
            await release.wait()
        finally:
            await asyncio.sleep(0.1)
            states.append("ended")

    async def task():
        await form(child)
        raise ValueError

    if has_factory and loop.get_task_factory():
        loop.set_task_factory(asyncio.create_eager_task_factory(partial(asyncio.Task)))
    elif has_factory:
        loop.set_task_factory(lambda loop, call, **more: asyncio.Task(call, loop=loop, **more))
    assert finish(scheduler, task).outcome == "failed"
    assert states == ["running", "ended"][: 1 + (form in LEFT_BY_THE_RUN)]
    loop.call_soon_threadsafe(release.set)
    wait_for(lambda: "ended" in states)


def test_a_child_that_swallows_cancels_is_cancelled_again(scheduler, loop, monkeypatch):
    monkeypatch.setattr("piggycron._worker.aio.children._CLEANUP_SECONDS", 0.1)

    async def stubborn():
        for _ in range(3):
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(600)

    assert finish(scheduler, lambda: failing_gather(stubborn)).outcome == "failed"


HOLDS = {
    "variable": lambda task: turns(),
    "wait": lambda task: asyncio.wait([task]),
    "as_completed": lambda task: next(iter(asyncio.as_completed([task]))),
    "shield": asyncio.shield,
    "shield that timed out": lambda task: given_up_on(asyncio.shield(task)),
}


async def given_up_on(awaitable):
    with suppress(TimeoutError):
        await asyncio.wait_for(awaitable, 0.001)


@pytest.mark.parametrize("outcome", ["failed", "cancelled"])
@pytest.mark.parametrize("hold", HOLDS)
def test_a_task_that_a_cancel_does_not_reach_goes_on(scheduler, loop, hold, outcome):
    """It may be the app's, even if the run alone holds it by now."""
    release, done = asyncio.Event(), []

    async def send():
        await release.wait()
        done.append("sent")

    async def sender():
        with suppress(ZeroDivisionError):  # which leaves the first mail under way
            await asyncio.gather(send(), asyncio.to_thread(divmod, 1, 0))
        await beside_in_as_completed(send, lambda: in_a_variable(send, send))

    async def own():
        try:
            await asyncio.sleep(600)
        finally:
            done.append("own")

    async def end():
        await turns()
        await end_as(outcome, scheduler)

    async def task():
        shared = asyncio.create_task(sender())
        await asyncio.gather(own(), HOLDS[hold](shared), end())

    assert finish(scheduler, task).outcome == outcome
    assert done == ["own"]
    loop.call_soon_threadsafe(release.set)
    wait_for(lambda: done.count("sent") == 4, 10)


def test_the_loop_gets_its_task_factory_back_when_the_last_run_ends(scheduler, loop, say):
    before, said, release = loop.get_task_factory(), [], asyncio.Event()

    async def slow():
        said.append(True)
        await release.wait()
        await in_a_variable(lambda: asyncio.to_thread(say, "own"), lambda: asyncio.sleep(0.05))

    async def request():
        return type(asyncio.create_task(turns(0)))

    slow_task = scheduler.add(slow, name="slow")
    slow_task.schedule()
    scheduler.poke()
    wait_for(lambda: said)
    quick = start(scheduler, lambda: turns())
    wait_for(lambda: outcomes(quick) == ["ok"])
    assert asyncio.run_coroutine_threadsafe(request(), loop).result() is asyncio.Task
    loop.call_soon_threadsafe(release.set)
    settle(scheduler)
    assert slow_task.history()[0].log == "own\n"
    assert loop.get_task_factory() is before


def test_a_run_fails_if_the_loop_refuses_a_task_factory(scheduler, loop, monkeypatch):
    def refuse():
        raise NotImplementedError("no factories here")

    monkeypatch.setattr(loop, "get_task_factory", refuse)
    run = finish(scheduler, loop.create_future)
    assert (run.outcome, "no factories here" in run.detail) == ("failed", True)


def test_a_task_factory_of_the_app_stays_and_a_gather_still_ends(scheduler, loop, say):
    made = []

    def factory(loop, coroutine, **options):
        made.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def child():
        try:
            await asyncio.sleep(600)
        finally:
            say("ended")

    async def task():
        await asyncio.gather(child(), end_as("failed", scheduler))

    loop.set_task_factory(factory)
    assert finish(scheduler, task).log == "ended\n"
    assert "child" in made
    assert loop.get_task_factory() is factory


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
@pytest.mark.parametrize("form", [*AWAITED_NOW[:-1], *AWAITED_LATER])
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

    assert finish(scheduler, task).log.split() == ["1", "2"]


def test_the_records_of_children_that_never_wait_keep_their_order(scheduler, loop, say):
    async def child(text):
        say(text)

    async def task():
        await asyncio.gather(child("1"), in_a_variable(lambda: child("2"), turns))
        say("3")
        await asyncio.create_task(child("4"))

    assert finish(scheduler, task).log.split() == list("1234")


def test_what_was_held_back_is_stored_once_the_run_awaits_it(scheduler, loop, say):
    release = asyncio.Event()

    async def child():
        say("early")
        await release.wait()

    async def task():
        await in_a_variable(child, turns)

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
        await beside_in_gather(child, lambda: end_as(outcome, scheduler))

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
        await asyncio.gather(*workers, return_exceptions=True)

    assert sorted(finish(scheduler, task).log.split()) == list("12345")


@pytest.mark.parametrize("join", ["await", "gather", "wait_for", "shield", "as_completed"])
def test_each_way_to_await_a_task_that_has_ended_gives_its_records(scheduler, loop, say, join):
    async def child():
        say("early")

    async def task():
        started = asyncio.create_task(child())
        await turns()
        await JOINS[join](started)

    assert finish(scheduler, task).log == "early\n"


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


@pytest.mark.parametrize("lets_go", ["as it begins", "as it ends", "never"])
def test_the_records_of_a_task_that_the_run_never_awaits_are_only_counted(
    scheduler, loop, say, lets_go
):
    app = SimpleNamespace(sender=None)

    async def mail():
        say("a visitor's mail")

    async def send():
        await turns(1)
        if lets_go == "as it begins":
            app.sender = None
        await in_a_variable(mail, turns)
        await mail()
        if lets_go == "as it ends":
            app.sender = None

    async def request(sender):
        await sender

    async def task():
        sender = app.sender = asyncio.create_task(send())
        loop.call_soon(loop.create_task, request(sender), context=Context())
        while not sender.done():
            await turns(1)
        return sender.result(), sender.exception(), len(asyncio.all_tasks())

    assert finish(scheduler, task).log == "[records left out, as they may not be this run's: 2]\n"


def test_a_callback_that_holds_what_the_run_awaits_makes_no_task_the_runs(scheduler, loop, say):
    queue = asyncio.Queue()

    async def send():
        await turns(1)
        say("a visitor's mail")
        queue.task_done()

    async def task():
        queue.put_nowait("mail")
        asyncio.create_task(send()).add_done_callback(lambda _: queue.qsize())
        await queue.join()

    assert finish(scheduler, task).log == "[records left out, as they may not be this run's: 1]\n"


@pytest.mark.parametrize(
    "wrap", [asyncio.gather, asyncio.shield, lambda t: asyncio.shield(t).cancel()]
)
def test_a_gather_or_shield_that_nobody_awaits_gives_no_records(scheduler, loop, say, wrap):
    async def send():
        await turns(1)
        say("a visitor's mail")
        await turns(20)

    async def task():
        sender = asyncio.create_task(send())
        await turns()
        wrap(sender)
        await turns(30)

    assert finish(scheduler, task).log == "[records left out, as they may not be this run's: 1]\n"


def test_the_log_has_the_records_of_a_child_that_another_awaited_first(scheduler, loop, say):
    async def child():
        say("early")

    async def task():
        started = asyncio.create_task(child())
        await turns()
        other = asyncio.create_task(asyncio.wait([started]))
        await turns()
        await started
        return other.done()

    assert finish(scheduler, task).log == "early\n"


def test_tasks_that_are_gone_leave_their_room_to_others(scheduler, loop, say):
    async def child(text):
        say(text)

    async def task():
        for _ in range(200):
            asyncio.create_task(child("x" * 10_000))  # noqa: RUF006
            await turns(2)
        await in_a_variable(lambda: child("own"), turns)

    assert finish(scheduler, task).log.startswith("own\n[records left out")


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

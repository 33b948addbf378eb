"""The backend's contract. test_django_tasks.py runs this with pytest-django, for each API."""

import asyncio
import inspect
import pickle
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth.models import User
from django.db import transaction
from django.db.backends.signals import connection_created
from django.urls import reverse, set_script_prefix
from django.utils import timezone, translation
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from shop import tasks
from shop.api import api, exceptions, signals, task

from piggycron import current_run
from piggycron.django import TaskBackend, schedule_on_commit, site_scheduler
from piggycron.testing import sandbox

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")
scheduler = site_scheduler()
backend = api.default_task_backend
InvalidTask = getattr(exceptions, "InvalidTask", None) or exceptions.InvalidTaskError
passes_options = pytest.mark.skipif(
    "kwargs" not in inspect.signature(task).parameters, reason="Django 6.0 passes no options on"
)


def finished(result):
    scheduler.run_due()
    result.refresh()
    return result


def waiting(django_task):
    return scheduler.tasks[django_task.module_path].jobs()


@pytest.fixture(autouse=True)
def heard():
    tasks.calls.clear()
    heard, names = [], ("enqueued", "started", "finished")

    def receive(signal, sender, task_result, **kwargs):
        User.objects.count()
        [name] = [name for name in names if signal is getattr(signals, f"task_{name}")]
        heard.append((name, sender, task_result.status))

    for name in names:
        getattr(signals, f"task_{name}").connect(receive)
    yield heard
    for name in names:
        getattr(signals, f"task_{name}").disconnect(receive)


def test_each_api_gets_its_own_classes():
    assert isinstance(api.task_backends["default"], api.backends.base.BaseTaskBackend)
    assert isinstance(tasks.echo, api.base.Task)
    assert isinstance(tasks.echo.enqueue(), api.TaskResult)


def test_a_new_result_is_ready_and_reads_back_the_same():
    chosen = tasks.echo.using(priority=7, queue_name="mail", run_after=timezone.now())
    result = chosen.enqueue(1, two=3)
    assert result.status == "READY"
    assert result.task == chosen
    assert (result.args, result.kwargs) == ([1], {"two": 3})
    assert (result.started_at, result.finished_at, result.attempts) == (None, None, 0)
    assert len(result.id) == 32
    assert tasks.echo.get_result(result.id) == result


def test_a_finished_result_has_its_value_and_its_times_in_order():
    result = finished(tasks.echo.enqueue((1, b"two"), args={3: None}))
    assert result.return_value == [[[1, "two"]], {"args": {"3": None}}]
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert (result.attempts, result.errors) == (1, [])


@hypothesis_settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.recursive(
        st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_any_json_makes_the_round_trip(value):
    assert finished(tasks.echo.enqueue(value, v=value)).return_value == [[value], {"v": value}]


@pytest.mark.parametrize(
    ("value", "error"),
    [(datetime.now(UTC), TypeError), (b"\xff", ValueError), ("x" * 2_000_000, ValueError)],
    ids=["datetime", "bytes", "huge"],
)
def test_an_argument_that_cannot_be_stored_is_refused_before_the_commit(value, error):
    with transaction.atomic(), pytest.raises(error):
        tasks.echo.enqueue(value)
    assert waiting(tasks.echo) == []


def test_a_result_has_its_arguments_for_as_long_as_it_is_kept():
    results = [finished(tasks.describe.enqueue("x" * 900_000)) for _ in range(4)]
    assert tasks.describe.get_result(results[0].id).args == ["x" * 900_000]


def test_an_async_task_queries_the_database_and_leaves_no_thread():
    User.objects.create(username="ann")
    before, opened = threading.active_count(), []
    result = tasks.count_users.enqueue()

    def note(connection, **kwargs):
        opened.append(threading.current_thread())

    connection_created.connect(note)
    assert finished(result).return_value == 1
    assert opened
    assert threading.active_count() == before


def test_an_async_task_runs_when_async_code_asks_for_due_work():
    result = tasks.count_users.enqueue()
    assert async_to_sync(sync_to_async(finished))(result).return_value == 0


def test_the_async_calls_work():
    async def use():
        result = await tasks.echo.aenqueue(1)
        await result.arefresh()
        return result, await tasks.echo.aget_result(result.id)

    first, second = asyncio.run(use())
    assert first == second


def test_the_context_tells_of_the_running_attempt():
    result = finished(tasks.describe.enqueue("word"))
    assert result.return_value == [result.id, 1, "RUNNING", "word"]


def test_an_error_keeps_its_class_and_traceback():
    result = finished(tasks.fail.enqueue())
    [error] = result.errors
    assert (result.status, result.attempts) == ("FAILED", 1)
    assert error.exception_class is tasks.OutOfStock
    assert error.traceback.startswith("Traceback")
    assert error.traceback.endswith("OutOfStock: no more\nat all\n")


@pytest.mark.parametrize(("code", "status"), [(0, "SUCCESSFUL"), (1, "FAILED")])
def test_sys_exit_counts_by_its_code(code, status, heard):
    assert finished(tasks.leave.enqueue(code)).status == status
    assert heard[-1] == ("finished", TaskBackend, status)


def test_retries_from_the_settings_add_attempts_and_errors_and_finish_once(heard):
    with sandbox(scheduler, only=["shop.tasks.flaky"]) as box:
        result = tasks.flaky.enqueue()
        with pytest.raises(tasks.OutOfStock):
            box.advance()
        result.refresh()
        assert (result.status, result.attempts, result.finished_at) == ("READY", 1, None)
        with pytest.raises(KeyError):
            box.advance("1h")
        box.advance("1h")
        result.refresh()
    assert (result.return_value, result.attempts) == (2, 3)
    assert [error.exception_class for error in result.errors] == [tasks.OutOfStock, KeyError]
    assert result.started_at < result.last_attempted_at
    assert [name for name, *_ in heard] == ["enqueued", *["started"] * 3, "finished"]


@pytest.mark.parametrize(("kind", "error"), [("object", TypeError), ("huge", ValueError)])
def test_a_value_that_cannot_be_stored_fails_the_result_with_no_retry(kind, error):
    result = finished(tasks.unstorable.enqueue(kind))
    assert result.status == "FAILED"
    assert result.errors[0].exception_class is error


@pytest.mark.parametrize("name", ["overrun", "overrun_async"])
def test_a_timeout_fails_the_result(name, heard):
    assert finished(getattr(tasks, name).enqueue()).errors[0].exception_class is TimeoutError
    assert heard[-1] == ("finished", TaskBackend, "FAILED")


def test_a_cancelled_job_has_failed():
    result = tasks.echo.enqueue()
    scheduler.tasks["shop.tasks.echo"].cancel(result.id)
    assert finished(result).errors[0].exception_class.__name__ == "CancelledError"
    assert tasks.calls == []


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("echo", "SUCCESSFUL"),
        ("count_users", "SUCCESSFUL"),
        ("fail", "FAILED"),
        ("fail_async", "FAILED"),
    ],
)
def test_the_three_signals_come_in_order(name, status, heard):
    finished(getattr(tasks, name).enqueue())
    states = [("enqueued", "READY"), ("started", "RUNNING"), ("finished", status)]
    assert heard == [(signal, TaskBackend, state) for signal, state in states]


@pytest.mark.parametrize("name", ["fail", "fail_async"])
def test_djangos_logger_gets_the_error(name, caplog):
    finished(getattr(tasks, name).enqueue())
    [record] = [r for r in caplog.records if r.name == api.__name__ and r.levelname == "ERROR"]
    assert isinstance(record.exc_info[1], tasks.OutOfStock | ValueError)


@pytest.mark.parametrize(
    "act",
    [
        lambda: 1 / 0,
        lambda: sys.exit(1),
        lambda: current_run().defer("1h"),
        lambda: time.sleep(0.3),
    ],
    ids=["raises", "exits", "stops the run", "outlasts the timeout"],
)
def test_no_receiver_fails_or_repeats_a_function_that_has_returned(act):
    def receive(**kwargs):
        act()

    signals.task_finished.connect(receive)
    try:
        assert finished(tasks.pay.enqueue()).status == "SUCCESSFUL"
    finally:
        signals.task_finished.disconnect(receive)


def test_higher_priority_goes_first_and_then_the_order_of_arrival():
    long_ago = datetime(1960, 1, 1, tzinfo=UTC)
    tasks.echo.using(priority=-100).enqueue("last")
    tasks.echo.enqueue("second")
    tasks.echo.using(run_after=long_ago).enqueue("third")
    tasks.echo.using(priority=100.0).enqueue("first")
    scheduler.run_due()
    assert tasks.calls == [("first",), ("second",), ("third",), ("last",)]


@pytest.mark.parametrize("use_tz", [True, False])
def test_run_after_holds_the_job_back(use_tz, settings):
    settings.USE_TZ = use_tz
    with sandbox(scheduler, only=["shop.tasks.echo"]) as box:
        result = tasks.echo.using(run_after=timezone.now() + timedelta(hours=2)).enqueue()
        assert box.advance("119m") == []
        box.advance("2m")
        result.refresh()
    assert abs(result.started_at - result.enqueued_at - timedelta(hours=2)) < timedelta(seconds=1)


def test_djangos_own_rules_apply():
    with pytest.raises(InvalidTask, match="Queue 'post'"):
        tasks.echo.using(queue_name="post")
    with pytest.raises(InvalidTask, match="aware"):
        tasks.echo.using(run_after=datetime.now())


def test_a_result_outlives_its_queue(settings):
    result = tasks.echo.using(queue_name="mail").enqueue()
    settings.TASKS = {"default": {"BACKEND": "piggycron.django.TaskBackend"}}
    assert finished(result).status == "SUCCESSFUL"


@pytest.mark.parametrize("ending", ["", "0" * 24, "\0", "\ud800", "x" * 1000, "%"], ids=ascii)
def test_an_unknown_id_does_not_exist(ending):
    prefix = tasks.echo.enqueue().id[:8]
    for result_id in (ending, prefix + ending, 123, None):
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            backend.get_result(result_id)


def test_another_tasks_result_is_a_mismatch():
    with pytest.raises(exceptions.TaskResultMismatch):
        tasks.fail.get_result(tasks.echo.enqueue().id)


@pytest.mark.skipif("__reduce__" not in vars(api.base.Task), reason="this API cannot pickle")
def test_a_result_can_be_pickled():
    result = finished(tasks.echo.enqueue(1))
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize("database", ["default", "other"])
def test_a_job_is_stored_at_the_commit_as_it_was_enqueued(database):
    with transaction.atomic(using=database):
        result = tasks.echo.enqueue(basket := ["apple"])
        basket.append("pear")
        assert waiting(tasks.echo) == []
        assert backend.get_result(result.id) == result
    assert finished(result).return_value == [[["apple"]], {}]


@pytest.mark.parametrize("outer", ["default", "other"])
@pytest.mark.parametrize("inner", ["default", "other"])
@pytest.mark.parametrize("rolls_back", ["outer", "inner", "neither"])
def test_a_job_needs_every_open_transaction_to_commit(outer, inner, rolls_back):
    with transaction.atomic(using=outer):
        with transaction.atomic(using=inner):
            result = tasks.echo.enqueue()
            transaction.set_rollback(rolls_back == "inner", using=inner)
        transaction.set_rollback(rolls_back == "outer", using=outer)
    assert [job.key for job in waiting(tasks.echo)] == [result.id] * (rolls_back == "neither")


def test_schedule_on_commit_does_the_same_for_any_task():
    plain = scheduler.add(lambda n: n, name="plain")
    with suppress(KeyError), transaction.atomic():
        schedule_on_commit(plain, kwargs={"n": 1})
        raise KeyError
    with transaction.atomic():
        with pytest.raises(TypeError, match="do not fit"):
            schedule_on_commit(plain, kwargs={"m": 1})
        key = schedule_on_commit(plain, kwargs={"n": 2})
    assert [(job.key, job.kwargs) for job in plain.jobs()] == [(key, {"n": 2})]


def test_a_stored_schedule_runs_a_django_task():
    handle = scheduler.tasks["shop.tasks.describe"]
    handle.schedule(key="daily", every="1d", kwargs={"args": ["word"]})
    scheduler.run_due()
    result_id, *rest = handle.job("daily").result
    assert rest == [1, "RUNNING", "word"]
    assert backend.get_result(result_id).status == "SUCCESSFUL"


def test_a_job_made_by_hand_must_fit():
    leave = scheduler.tasks["shop.tasks.leave"]
    with pytest.raises(TypeError, match=r"only when scheduled with arguments .*'code'"):
        leave.run_now()
    with pytest.raises(TypeError, match=r'do not fit.*\{"args": \[...\], "kwargs": \{...\}\}'):
        leave.schedule(kwargs={"code": 0})
    leave.schedule(kwargs={"kwargs": {"code": 0}})
    assert [run.outcome for run in scheduler.run_due()] == ["ok"]


def twice_a_day(): ...


def wrongly_set(): ...


def needs_an_argument(what): ...


@passes_options
def test_the_decorator_takes_our_options():
    declared = task(cron="0 8,20 1 1 *", retries=2, priority=5)(twice_a_day)
    assert declared.using(priority=1).retries == 2
    assert scheduler.tasks[declared.module_path].status().schedule.endswith("(Asia/Tokyo)")


@passes_options
def test_a_wrong_option_is_refused_where_it_is_given():
    with pytest.raises(InvalidTask, match="wrongly_set': retries='many'"):
        task(retries="many")(wrongly_set)
    with pytest.raises(InvalidTask, match="missing a required argument: 'what'"):
        task(every="1h")(needs_an_argument)
    with pytest.raises(TypeError, match="retrys"):
        task(retrys=1)(wrongly_set)


def test_a_run_has_a_commands_state_and_gives_its_thread_back_as_it_was(settings):
    def state():
        return reverse("home"), translation.get_language(), timezone.get_current_timezone_name()

    def meddle():
        seen.append(state())
        translation.activate("es")
        timezone.activate("Europe/Madrid")

    settings.FORCE_SCRIPT_NAME, seen = "/shop", []
    scheduler.add(meddle).schedule_many([{}, {}])
    set_script_prefix("/visitor")
    try:
        with translation.override("de"), timezone.override("Europe/Berlin"):
            scheduler.run_due()
            assert state() == ("/visitor/", "de", "Europe/Berlin")
    finally:
        set_script_prefix("/")
    assert seen == [("/shop/", "en-us", "Asia/Tokyo")] * 2

import io
import sys
import threading
import time

import pytest
from support import errors, hello, outcomes, poke, settle, visit, wait_for
from werkzeug.middleware.lint import LintMiddleware
from werkzeug.test import Client

from piggycron import SchedulerMiddleware, new_session


@pytest.fixture
def task(scheduler):
    return scheduler.add(lambda: "done", name="task", every="1h")


def test_a_request_runs_what_is_due_and_leaves_no_thread(scheduler, task):
    app = LintMiddleware(SchedulerMiddleware(hello, scheduler))
    with Client(app).get("/") as response:
        assert (response.text, list(response.headers)) == (
            "hello",
            [("Content-Type", "text/plain")],
        )
    [run] = wait_for(task.history)
    assert (run.outcome, run.trigger, run.detail) == ("ok", "request", "done")
    wait_for(lambda: all(thread.name != "piggycron" for thread in threading.enumerate()))


def test_the_apps_own_iterable_and_start_response_pass_through(scheduler, task):
    body, seen = io.BytesIO(), []
    app = SchedulerMiddleware(lambda *call: seen.append(call) or body, scheduler)
    environ = {}
    assert app(environ, print) is body and app(environ, print) is body
    assert seen == [(environ, print)] * 2 and environ == {} and not body.closed


def test_the_apps_exception_passes_through_and_tasks_still_run(scheduler, task):
    with pytest.raises(ZeroDivisionError):
        visit(SchedulerMiddleware(lambda *call: 1 / 0, scheduler))
    assert wait_for(lambda: outcomes(task)) == ["ok"]


def test_a_request_with_nothing_due_calls_only_the_clock_and_the_app(scheduler, task, monkeypatch):
    monkeypatch.setattr(scheduler.dispatcher.gate, "period", 1000)
    app, calls = SchedulerMiddleware(lambda *call: None, scheduler), []
    poke(scheduler)

    def record(frame, event, function):
        if event in ("call", "c_call"):
            calls.append(function.__name__ if function else frame.f_code.co_name)

    sys.setprofile(record)
    app({}, None)
    sys.setprofile(None)
    assert calls == ["__call__", "<lambda>", "monotonic", "setprofile"]


def test_a_job_scheduled_by_a_view_starts_from_that_same_request(scheduler):
    task = scheduler.add(lambda: None, name="mail")
    poke(scheduler)
    visit(SchedulerMiddleware(lambda *call: [task.schedule().encode()], scheduler))
    assert wait_for(lambda: outcomes(task)) == ["ok"]


def test_new_session_picks_only_visitors_without_the_cookie(scheduler, task):
    app = SchedulerMiddleware(hello, scheduler, trigger=new_session(cookie="sid"))
    visit(app, HTTP_COOKIE="theme=dark; sid=1")
    settle(scheduler)
    assert task.history() == []
    response = Client(app, use_cookies=False).get("/", headers={"Cookie": "other_sid=1"})
    assert "Set-Cookie" not in response.headers
    assert wait_for(lambda: outcomes(task)) == ["ok"]


def test_a_trigger_cannot_eat_the_body_and_its_error_is_logged_once(scheduler, task, caplog):
    def echo(environ, start_response):
        start_response("200 OK", [])
        return [environ["wsgi.input"].read()]

    client = Client(SchedulerMiddleware(echo, scheduler, trigger=lambda request: request.form))
    for _ in range(3):
        scheduler.dispatcher.gate.wake()
        assert client.post("/", data={"a": "1"}).text == "a=1"
    assert len(errors(caplog)) == 1 and "trigger" in errors(caplog)[0]
    assert wait_for(lambda: outcomes(task)) == ["ok"]


def test_when_a_thread_is_refused_work_runs_after_the_response(scheduler, task, caplog):
    body = io.BytesIO(b"hello")
    app = SchedulerMiddleware(lambda *call: body, scheduler)
    threading.stack_size(2**50)  # no host can grant this
    try:
        response = visit(app)
        assert list(response) == [b"hello"] and task.history() == []
        response.close()
    finally:
        threading.stack_size(0)
    assert body.closed and outcomes(task) == ["ok"]
    assert "cannot start a thread" in errors(caplog)[0]


def test_the_timer_runs_tasks_until_it_is_stopped(scheduler):
    task = scheduler.add(time.time, every="50ms")
    scheduler.start()
    scheduler.start()
    wait_for(lambda: len(task.history()) >= 3)
    scheduler.stop()
    wait_for(lambda: all(thread.name != "piggycron" for thread in threading.enumerate()))
    assert {run.trigger for run in task.history()} == {"timer"}
    count = len(task.history())
    wait_for(lambda: poke(scheduler) or len(task.history()) > count)

import functools
from contextlib import nullcontext

import pytest
from support import python

from piggycron import Scheduler, SchedulerMiddleware, new_session


async def stream():
    yield


def generator():
    yield


class StreamingCallable:
    async def __call__(self):
        yield


@pytest.mark.parametrize(
    ("func", "options", "cause"),
    [
        (print, {"every": "5M"}, "minutes or months"),
        (print, {"every": "1h", "cron": "@daily"}, "not both"),
        (print, {"evry": "1h"}, "Did you mean 'every'"),
        (print, {"cron": "@daily", "timezone": "europe/berlim"}, "Did you mean 'Europe/Berlin'"),
        (print, {"retries": -1}, "retries=-1"),
        (print, {"lock": True}, "lock must be text"),
        (print, {"concurrency": 0}, "concurrency=0"),
        (print, {"concurrency": 2, "lock": "db"}, "one at a time"),
        (print, {"rate": "fast"}, "rate='fast'"),
        (print, {"retry_on": OSError()}, "exception classes"),
        (print, {"monitor": "hc.example/1"}, "monitor must start with http"),
        (print, {"process": True}, "import_name"),
        (functools.partial(generator), {}, "generator"),
        (StreamingCallable(), {}, "generator"),
        (generator, {}, "generator"),
        (lambda user: None, {"every": "1h"}, "'user'.*functools.partial"),
        ("result", {}, "without calling it"),
    ],
)
def test_a_bad_declaration_names_the_task_and_the_fix(scheduler, func, options, cause):
    with pytest.raises((TypeError, ValueError), match=f"task 'job'.*{cause}"):
        scheduler.add(func, name="job", **options)
    assert not scheduler.tasks


def test_a_name_is_needed_and_used_once(scheduler):
    with pytest.raises(ValueError, match="name="):
        scheduler.add(lambda: None)
    scheduler.add(print)
    with pytest.raises(ValueError, match="'print' is declared twice"):
        scheduler.add(print)


@pytest.mark.parametrize("location", ["var/store", "", "redis://user:hunter2@host/0"])
def test_a_store_must_be_an_absolute_path_or_a_known_url(location):
    with pytest.raises(ValueError, match="store") as refusal:
        Scheduler(location)
    assert "hunter2" not in str(refusal.value)


def test_a_function_that_was_called_or_left_uncalled_by_mistake_is_refused(scheduler, tmp_path):
    with pytest.raises(TypeError, match="without calling it"):
        Scheduler(tmp_path, context=nullcontext())
    with pytest.raises(TypeError, match="parentheses"):
        SchedulerMiddleware(print, scheduler, trigger=new_session)
    with pytest.raises(TypeError, match="every='1h'"):
        scheduler.task("1h")


@pytest.mark.parametrize("hidden", [stream, generator])
def test_work_that_a_wrapper_hid_fails_rather_than_succeeding_unrun(scheduler, hidden):
    scheduler.add(lambda: hidden(), name="hidden", every="1h")
    [run] = scheduler.run_due()
    assert run.outcome == "failed" and "would not run it" in run.detail


def test_a_task_is_still_the_plain_function(scheduler):
    @scheduler.task
    def double(number):
        """Twice."""
        return number * 2

    assert (double(4), double.__doc__, scheduler.tasks["double"]) == (8, "Twice.", double)
    assert double.history() == []


def test_importing_declaring_and_wrapping_are_inert(tmp_path):
    code = """
        import sys, threading
        from piggycron import Scheduler, SchedulerMiddleware
        from piggycron.tasks import delete_old_files
        opened = []
        sys.addaudithook(lambda event, args: event in ("open", "sqlite3.connect", "os.mkdir")
                         and sys.argv[1] in str(args[0]) and opened.append(args))
        scheduler = Scheduler(sys.argv[1] + "/store")
        scheduler.add(delete_old_files(sys.argv[1] + "/up", older_than="1d"), every="1h")
        SchedulerMiddleware(print, scheduler, timer=True)
        heavy = {"werkzeug", "filelock", "click", "jinja2", "flask", "django", "psycopg"}
        print(opened, threading.active_count(), heavy & set(sys.modules))
    """
    assert python(code, tmp_path).stdout == "[] 1 set()\n"

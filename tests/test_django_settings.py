"""PIGGYCRON, the system checks, and Django's conventions."""

import json

import pytest
from django_sites import Site

IN_CODE = """
    del PIGGYCRON
    PIGGYCRON_SCHEDULER = "jobs:scheduler"
"""


def in_code(folder, arguments="", settings=""):
    site = Site(folder, IN_CODE)
    site.add("settings.py", settings)
    site.add("jobs.py", "from piggycron import Scheduler")
    site.add("jobs.py", f"scheduler = Scheduler({str(folder / 'store')!r}, {arguments})")
    return site


def with_task(folder, table):
    return Site(folder, f"PIGGYCRON['tasks']['it'] = {table}")


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "greet 'Ann Lee' --times 2"},
        {"command": ["greet", "Ann Lee"], "args": ["--times", 2]},
        {"command": "greet 'Ann Lee'", "args": {"times": 2}},
        {"command": "greet 'Ann Lee' --times=2", "process": True},
    ],
    ids=["text", "list", "dict", "process"],
)
def test_a_commands_output_is_its_runs_log(entry, tmp_path):
    site = with_task(tmp_path, {**entry, "every": "1h"})
    assert site.run("scheduler.run_due()") == ""
    [run] = site.history()
    assert run.log == "not asking\nhello Ann Lee\nhello Ann Lee\n"
    assert run.summary == "hello Ann Lee"


COMMAND = """
from django.core.management import BaseCommand

class Command(BaseCommand):
    def add_arguments(self, parser):
        parser.add_argument({flag!r}, action="store_true", dest="sure")

    def handle(self, sure, **options):
        {body}
"""


def log_of_command(folder, body, flag="--no-input"):
    site = with_task(folder, {"command": "mine", "every": "1h"})
    site.add("shop/management/commands/mine.py", COMMAND.format(flag=flag, body=body))
    site.run("scheduler.run_due()")
    return site.history()[0].log


@pytest.mark.parametrize(
    ("flag", "is_given"), [("--no-input", True), ("--noinput", True), ("--no-input-file", False)]
)
def test_no_input_is_given_whatever_the_command_calls_its_value(flag, is_given, tmp_path):
    assert log_of_command(tmp_path, "return str(sure)", flag) == f"{is_given}\n"


def test_a_commands_output_takes_bytes_as_a_real_stream_does(tmp_path):
    body = (
        "out = self.stdout; out.write('caf', ending=''); "
        "[out.buffer.write(bytes([byte])) for byte in '\\xe9'.encode(out.encoding)]; out.write('!')"
    )
    assert log_of_command(tmp_path, body) == "caf\xe9!\n"


def test_a_command_that_fails_keeps_its_log_and_reaches_the_admins(tmp_path):
    site = with_task(tmp_path, {"command": "greet nobody", "every": "1h"})
    site.add("settings.py", "ADMINS = [('Ann', 'ann@example.org')]")
    site.add("settings.py", "EMAIL_BACKEND = 'django.core.mail.backends.console.EmailBackend'")
    mail = site.run("scheduler.run_due()")
    assert "Subject: [Django] task 'it' failed: CommandError: who?" in mail
    assert site.history()[0].log == "not asking\n"
    site.add("settings.py", "PIGGYCRON.update(store='second', on_problem=print)")
    assert site.run("scheduler.run_due()") == "task 'it' failed: CommandError: who?"


def test_settings_take_python_values_and_paths_from_the_base_dir(tmp_path):
    settings = """
        from datetime import timedelta
        PIGGYCRON["store"] = "var/store"
        PIGGYCRON["tasks"] = {
            "pid": {"call": os.getpid, "every": timedelta(hours=1), "retry_on": (OSError,)},
            "clean": {
                "builtin": "delete_old_files",
                "args": {"directory": Path("uploads"), "older_than": "1 day"},
                "every": "1h",
            },
        }
    """
    site = Site(tmp_path, settings)
    (tmp_path / "uploads").mkdir()
    code = "import settings; scheduler.run_due(); print(*settings.PIGGYCRON['tasks']['clean'])"
    assert site.run(code) == "builtin args every"
    assert [run.outcome for run in site.history("var/store")] == ["ok", "ok"]


def task_is(table):
    return f"PIGGYCRON['tasks']['it'] = {table}"


@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        ("del PIGGYCRON", "E001", 'store is missing; add "store": "~/piggycron/'),
        ("PIGGYCRON = []", "E001", "must be a dict, not list"),
        ("PIGGYCRON['TASKS'] = {}", "E001", "unknown key 'TASKS'. Did you mean 'tasks'"),
        ("del BASE_DIR; PIGGYCRON['store'] = 'var'", "E001", "must be an absolute path"),
        ("PIGGYCRON_SCHEDULER = 'jobs'", "E001", "give store to the Scheduler"),
        ("del PIGGYCRON; PIGGYCRON_SCHEDULER = 'jobs'", "E001", "No module named 'jobs'"),
        (task_is({"comand": "greet"}), "E001", "task 'it': unknown key 'comand'. Did you mean"),
        (task_is({"every": "1h"}), "E001", 'give one of "command"'),
        (task_is({"command": "greet", "call": "os.getpid"}), "E001", 'give one of "command"'),
        (task_is({"command": "greet x", "every": 60}), "E001", "every=60 has no unit"),
        (task_is({"command": ""}), "E001", "command is empty"),
        (task_is({"call": "shop.tasks.echo"}), "E001", "name the entry 'shop.tasks.echo'"),
        (task_is({"call": "shop.tasks.leave", "every": "1h"}), "E001", "argument: 'code'"),
        ("PIGGYCRON['tasks']['shop.tasks.eco'] = {}", "E001", "Did you mean 'echo'"),
        (
            task_is(
                {"builtin": "delete_old_files", "args": {"directory": ".", "older_than": "1d"}}
            ),
            "E001",
            "directory holds the whole site",
        ),
        (task_is({"command": "gret"}), "E002", "no command 'gret'. Did you mean 'greet'"),
        (task_is({"command": "greet x --tims 2"}), "E002", "unrecognized arguments: --tims"),
        (task_is({"command": "greet x", "args": {"tims": 2}}), "E002", "tims"),
        (task_is({"command": "greet", "args": {"name": "x"}}), "E002", "'name' is a positional"),
        ("INSTALLED_APPS.remove('piggycron.django')", "E003", "INSTALLED_APPS"),
        ("TASKS['default']['OPTIONS'] = {'retries': 1}", "E004", "under its dotted path"),
        ("MIDDLEWARE = []", "W001", "piggycron.django.SchedulerMiddleware"),
        ("MEDIA_ROOT = BASE_DIR", "W004", "inside MEDIA_ROOT"),
    ],
)
def test_a_mistake_is_a_system_check(settings, code, message, tmp_path):
    site = Site(tmp_path, settings)
    site.add("shop/models.py", "from . import tasks")  # Django checks TASKS once it is in use
    output = site.manage("check", "--fail-level=WARNING", status=1)
    assert f"(piggycron.{code})" in output
    assert message in output


def test_a_sound_site_passes_the_checks_and_touches_no_store(tmp_path):
    with_task(tmp_path, {"command": "greet x"}).manage("check", "--fail-level=WARNING")
    assert not (tmp_path / "store").exists()


def test_every_tasks_mistake_is_listed_and_the_site_does_not_start_with_them(tmp_path):
    site = Site(tmp_path, "PIGGYCRON['tasks'] = {'one': {}, 'two': {}}")
    assert site.manage("check", status=1).count("piggycron.E001") == 2
    assert "ImproperlyConfigured: PIGGYCRON: task 'one'" in site.python("app.py", status=1)
    assert "task 'two'" in site.manage("piggycron", "status", status=2)


def test_an_apps_tasks_module_that_cannot_be_imported_is_a_warning(tmp_path):
    site = Site(tmp_path, "INSTALLED_APPS += ['blog']")
    site.add("blog/__init__.py", "")
    site.add("blog/tasks.py", "import some_other_queue")
    assert "(piggycron.W002) blog.tasks cannot be imported" in site.manage("check", status=None)
    assert "blog.tasks cannot be imported" in site.python("app.py", status=None)


def test_error_reports_show_no_password_from_the_settings(tmp_path):
    settings = """
        PIGGYCRON["store"] = "postgresql://me:s3cret@127.0.0.1:1/site"
        PIGGYCRON["on_problem"] = dict(to="a@b.c", sender="a@b.c", smtp="smtp://me:s3cret@localhost")
        PIGGYCRON["tasks"]["shop.tasks.echo"] = {"monitor": "http://127.0.0.1:1/s3cret"}
    """
    code = """
        from django.views.debug import ExceptionReporter
        report = ExceptionReporter(None, ValueError, ValueError(), None)
        print(report.get_traceback_text(), report.get_traceback_html())
    """
    report = Site(tmp_path, settings).run(code)
    assert "PIGGYCRON" in report
    assert "s3cret" not in report


def next_hour_in_utc(site):
    statuses = json.loads(site.manage("piggycron", "status", "--json"))
    return next(status["next_due"] for status in statuses if status["name"] == "it")[11:13]


@pytest.mark.parametrize(("zone", "hour"), [(None, "23"), ("UTC", "08")])
def test_cron_in_the_settings_follows_time_zone_unless_given_one(zone, hour, tmp_path):
    site = with_task(tmp_path, {"command": "greet x", "cron": "0 8 * * *", "timezone": zone})
    assert next_hour_in_utc(site) == hour


@pytest.mark.parametrize(
    ("of_site", "of_task", "hour"), [(None, None, "23"), ("UTC", None, "08"), (None, "UTC", "08")]
)
def test_cron_in_code_follows_time_zone_unless_given_one(of_site, of_task, hour, tmp_path):
    site = in_code(tmp_path, f"timezone={of_site!r}")
    site.add("jobs.py", f"scheduler.add(print, name='it', cron='0 8 * * *', timezone={of_task!r})")
    assert next_hour_in_utc(site) == hour


def test_a_handle_made_before_django_was_set_up_stores_schedules_in_time_zone(tmp_path):
    site = in_code(tmp_path)
    site.add("jobs.py", "it = scheduler.add(print)")
    code = "from jobs import it; import app; it.schedule(key='k', cron='0 8 * * *')\n"
    assert site.python("-c", code + "print(it.schedules()[0].next_due.hour)") == "23\n"


def test_settings_can_add_tasks_to_a_scheduler_in_code(tmp_path):
    table = {"tasks": {"it": {"command": "greet x", "every": "1h", "process": True}}}
    site = in_code(tmp_path, settings=f"PIGGYCRON = {table}")
    site.manage("piggycron", "run")
    assert [run.summary for run in site.history()] == ["hello x"]


@pytest.mark.parametrize(
    "command", [["manage.py", "piggycron"], ["-m", "piggycron", "--app=app"]], ids=["manage", "app"]
)
def test_tasks_that_only_the_urlconf_imports_are_the_same_everywhere(command, tmp_path):
    site = in_code(tmp_path, "import_name='app'")
    site.add("urls.py", "from jobs import scheduler")
    site.add("urls.py", "scheduler.add(os.getpid, every='1h', process=True)")
    site.python(*command, "run")
    assert [(run.task, run.outcome) for run in site.history()] == [("getpid", "ok")]


def test_an_apps_tasks_module_is_found_and_may_use_the_sites_scheduler(tmp_path):
    site = Site(tmp_path, "INSTALLED_APPS += ['blog']")
    site.add("blog/__init__.py", "")
    site.add("blog/tasks.py", "import os, piggycron.django")
    site.add("blog/tasks.py", "piggycron.django.site_scheduler().add(os.getpid, every='1h')")
    assert site.run("print(*(run.task for run in scheduler.run_due()))") == "getpid"


def test_models_may_import_a_module_that_uses_the_sites_scheduler(tmp_path):
    site = with_task(tmp_path, {"command": "greet x"})
    site.add("shop/models.py", "import os, piggycron.django")
    site.add("shop/models.py", "piggycron.django.site_scheduler().add(os.getpid)")
    assert site.run("print(*list(scheduler.tasks)[:2])") == "getpid it"


def test_a_site_needs_no_tasks_api(tmp_path):
    site = with_task(tmp_path, {"command": "greet x", "every": "1h"})
    site.add("settings.py", "import sys; sys.modules['django_tasks'] = None; del TASKS")
    site.add("settings.py", "INSTALLED_APPS = ['shop', 'piggycron.django']")
    for name in ("shop/tasks.py", "urls.py"):
        (tmp_path / name).write_text("urlpatterns = []")
    site.manage("piggycron", "run")
    assert [run.outcome for run in site.history()] == ["ok"]

"""The backend for Django's tasks."""

import os
import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest
from django_sites import APIS, Site
from servers import gunicorn, serving, uwsgi_without_threads
from support import get, lines, wait_for


@pytest.mark.parametrize("api", APIS)
def test_the_backend_keeps_the_contract(api, tmp_path):
    settings = f"""
        TASKS_API = {api!r}
        PIGGYCRON["tasks"] = {{
            "shop.tasks.flaky": {{"retries": 2}},
            "shop.tasks.unstorable": {{"retries": 2}},
            "shop.tasks.overrun": {{"timeout": "50ms"}},
            "shop.tasks.overrun_async": {{"timeout": "50ms"}},
            "shop.tasks.pay": {{"timeout": "50ms", "retries": 1}},
        }}
    """
    Site(tmp_path, settings).python(
        "-m", "pytest", "--ds=settings", "-q", "--tb=short", "backend_cases.py"
    )


@pytest.mark.skipif(not find_spec("django.tasks"), reason="needs Django 6")
def test_both_apis_work_in_one_process(tmp_path):
    site = Site(tmp_path)
    site.add("shop/tasks.py", "import django_tasks\n@django_tasks.task\ndef old(): return 1")
    code = """
        import django.tasks, django_tasks
        from shop.tasks import echo, old
        ids = echo.enqueue().id, old.enqueue().id
        scheduler.run_due()
        for api in (django.tasks, django_tasks):
            for result in map(api.default_task_backend.get_result, ids):
                print(type(result).__module__, result.status)
    """
    expected = ["django.tasks.base SUCCESSFUL", "django_tasks.base SUCCESSFUL"]
    assert site.run(code).splitlines() == expected * 2


def test_a_process_that_never_imported_the_task_runs_it_and_another_reads_it(store, tmp_path):
    site = Site(tmp_path, f"PIGGYCRON['store'] = {store!r}")
    result_id = site.run("from shop.seldom import rare; print(rare.enqueue().id)")
    pid = site.run("import os; scheduler.run_due(); print(os.getpid())")
    read = f"""
        from shop.api import api
        print(api.default_task_backend.get_result({result_id!r}).return_value)
    """
    assert site.run(read) == pid
    assert "no longer declared" not in site.manage("piggycron", "status")


@pytest.mark.parametrize("name", ["shop.seldom.plain", "shop.gone.task", "this.s", "manage.x"])
def test_a_job_that_names_no_django_task_calls_nothing(name, tmp_path):
    site = Site(tmp_path)
    site.run(f"scheduler.add(lambda: None, name={name!r}).schedule()")
    assert site.run("print(scheduler.run_due())") == "[]"
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize("where", ["settings", "decorator"])
def test_a_django_task_can_have_a_process_of_its_own(where, tmp_path):
    site = Site(tmp_path)
    if where == "settings":
        site.add("settings.py", 'PIGGYCRON["tasks"]["shop.seldom.rare"] = {"process": True}')
    else:
        site.add("settings.py", 'TASKS_API = "django_tasks"')
        site.add("shop/seldom.py", "@task(process=True)\ndef apart(): return os.getpid()")
    code = f"""
        import os
        from shop import seldom
        result = seldom.{"rare" if where == "settings" else "apart"}.enqueue()
        scheduler.run_due()
        result.refresh()
        print(result.return_value != os.getpid())
    """
    assert site.run(code) == "True"


def test_a_django_task_goes_on_a_schedule_under_its_path_or_any_name(tmp_path):
    settings = """
        PIGGYCRON["tasks"] = {
            "shop.tasks.echo": {"every": "1h"},
            "described": {"call": "shop.tasks.describe", "every": "1h", "args": {"word": "hi"}},
        }
    """
    site = Site(tmp_path, settings)
    site.manage("piggycron", "run")
    details = {run.task: run.detail for run in site.history()}
    assert details["shop.tasks.echo"] == "[[], {}]"
    assert details["described"].endswith("1, 'RUNNING', 'hi']")


@pytest.mark.parametrize(
    ("arguments", "sent"),
    [("", "0 2 1"), ("'en'", "0 2 1"), ("language='en'", "0 2 1"), ("'de'", "0 2 0 1 2")],
)
def test_run_now_takes_up_a_failed_job_that_makes_the_same_call(arguments, sent, tmp_path):
    site = Site(tmp_path)
    site.add(
        "shop/tasks.py",
        """
        @task(takes_context=True)
        def mailing(context, language="en"):
            def send(number):
                assert number != 1 or os.path.exists("mended")
                note("sent", number)
            current_run().each(range(3), send, in_doubt="skip")
        """,
    )
    site.run(f"from shop.tasks import mailing\nmailing.enqueue({arguments})\nscheduler.run_due()")
    (site.folder / "mended").touch()
    site.run("scheduler.tasks['shop.tasks.mailing'].run_now()\nscheduler.run_due()")
    assert lines(site.folder / "sent") == sent.split()


def test_the_settings_can_switch_off_a_decorators_schedule(tmp_path):
    site = Site(tmp_path, 'TASKS_API = "django_tasks"')
    site.add("settings.py", 'PIGGYCRON["tasks"]["shop.tasks.tick"] = {"enabled": False}')
    site.add("shop/tasks.py", "@task(every='1h')\ndef tick(n=0): return n")
    site.run("from shop.tasks import tick; tick.enqueue(5); scheduler.run_due()")
    assert [run.detail for run in site.history()] == ["5"]


def test_a_task_that_is_switched_off_keeps_its_other_options(tmp_path):
    settings = """
        PIGGYCRON["tasks"] = {
            "shop.seldom.rare": {"every": "1h", "rate": "2/hour", "enabled": False},
            "shop.gone.task": {"every": "1h", "enabled": False},
            "again": {"call": "shop.seldom.rare", "every": "1h", "enabled": False},
        }
    """
    code = """
        from shop.seldom import rare
        print(len(scheduler.run_due()))
        rare.enqueue(), rare.enqueue(), rare.enqueue()
        print(len(scheduler.run_due()))
    """
    assert Site(tmp_path, settings).run(code).split() == ["0", "2"]


TWINS = """
import functools
from .api import task

def purge(dry=False): return dry
@functools.wraps(purge)
def preview(): return purge(dry=True)
"""


@pytest.mark.parametrize(
    ("in_module", "elsewhere", "path"),
    [
        ("task(purge), task(preview)", "", "shop.twins.purge"),
        ("task(purge)", "twins.task(twins.preview)", "shop.twins.purge"),
        ("task(lambda: 1), task(lambda: 2)", "", "shop.twins.<lambda>"),
    ],
    ids=["wrapper", "wrapper in another module", "lambdas"],
)
def test_two_functions_with_one_path_are_refused(in_module, elsewhere, path, tmp_path):
    site = Site(tmp_path)
    site.add("shop/twins.py", TWINS + in_module)
    output = site.run(f"from shop import twins; {elsewhere}", status=1)
    assert f"task {path!r}: two different functions have this path" in output


def test_one_function_may_be_declared_again_and_a_reload_runs_the_new_code(tmp_path):
    site = Site(tmp_path)
    site.add("shop/edited.py", "from .api import task\n@task\ndef version(): return 'old'")
    code = """
        import importlib, pathlib
        from shop import edited
        old, file = edited.version, pathlib.Path(edited.__file__)
        edited.task(priority=1)(old.func).enqueue()
        scheduler.run_due()
        file.write_text(file.read_text().replace("old", "newer"))
        importlib.reload(edited).version.enqueue()
        old.using(priority=2).enqueue()
        scheduler.run_due()
    """
    site.run(code)
    assert [run.detail for run in site.history()] == ["old", "newer", "newer"]


DEADLY_RECEIVER = """
import signal
from django.dispatch import receiver
from .api import signals

@receiver(signals.task_finished)
def die(task_result, **kwargs):
    note("heard", *task_result.args, echo.get_result(task_result.id).status)
    if task_result.args == [1]:
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("options", [{}, {"process": True}, {"concurrency": 2}], ids=str)
def test_a_kill_in_a_receiver_costs_neither_the_finished_job_nor_the_next(options, tmp_path):
    site = Site(tmp_path, f"PIGGYCRON['tasks']['shop.tasks.echo'] = {options}")
    site.add("settings.py", "PIGGYCRON['max_threads'] = 1")
    site.add("shop/tasks.py", DEADLY_RECEIVER)
    site.run("from shop.tasks import echo; echo.enqueue(1), echo.enqueue(2)")
    site.manage("piggycron", "run", status=None)
    site.manage("piggycron", "run")
    assert [run.outcome for run in site.history()] == ["ok", "ok"]
    assert lines(tmp_path / "heard") == ["1 SUCCESSFUL", "2 SUCCESSFUL"]


def test_a_slots_job_is_signalled_though_the_store_drops_it(tmp_path):
    site = Site(tmp_path)
    for name in ("echo", "fail"):
        site.add("settings.py", f"PIGGYCRON['tasks']['shop.tasks.{name}'] = {{'every': '1h'}}")
    code = """
        from shop.api import signals
        def show(task_result, **kwargs):
            print(task_result.status, *(e.exception_class_path for e in task_result.errors))
        signals.task_finished.connect(show)
        scheduler.run_due()
    """
    assert sorted(site.run(code).splitlines()) == ["FAILED shop.tasks.OutOfStock", "SUCCESSFUL"]


def test_a_slow_task_holds_up_no_other_and_when_killed_is_reported_and_failed(folder):
    site = Site(folder, 'PIGGYCRON["on_problem"] = "hooks.report"')
    site.add("hooks.py", "from shop.api import note\ndef report(p): note('problems', p.kind)")
    site.manage("migrate")
    with serving(gunicorn(), folder) as server:
        result_id = get(server.port, "/enqueue/slow").body.decode()
        read = f"""
            from shop.tasks import slow
            result = slow.get_result({result_id!r})
            print(result.status, *(error.exception_class_path for error in result.errors))
        """
        [pid] = wait_for(lambda: lines(folder / "started"))
        get(server.port, "/enqueue/echo")
        assert wait_for(site.history)[0].task == "shop.tasks.echo"
        assert site.run(read) == "RUNNING"
        os.kill(int(pid), signal.SIGKILL)
        assert site.run(read) == "FAILED builtins.InterruptedError"
        wait_for(lambda: get(server.port) and lines(folder / "problems"))
    assert lines(folder / "problems") == ["interrupted"]


def test_with_no_outbox_and_the_store_locked_the_visitor_is_served_and_the_loss_reported(tmp_path):
    settings = """
        ADMINS = ["admin@example.org"] if find_spec("django.tasks") else [("", "admin@example.org")]
        EMAIL_BACKEND = "django.core.mail.backends.locmem.EmailBackend"
    """
    site = Site(tmp_path, settings)
    site.manage("migrate", "auth")
    code = """
        import subprocess, sys, time
        from django.core import mail
        from django.test import Client
        import piggycron._store.store
        piggycron._store.store.PATIENCE = 0.2
        hold = ("import sys, app, piggycron.django as d\\n"
                "with d.site_scheduler().dispatcher.site.store.write(): print(flush=True); input()")
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        with subprocess.Popen([sys.executable, "-c", hold], **pipes) as holder:
            holder.stdout.readline()
            print(Client().get("/enqueue/echo").status_code)
            holder.communicate(b"\\n")
        for _ in range(400):
            Client().get("/")
            if doubts := scheduler.tasks["shop.tasks.echo"].doubts():
                break
            time.sleep(0.05)
        scheduler.run_due()
        print(sum("is lost" in message.subject for message in mail.outbox), len(doubts))
    """
    assert site.run(code).splitlines() == ["200", "1 1"]


WAGTAIL_SETTINGS = """
INSTALLED_APPS += ["piggycron.django"]
MIDDLEWARE += ["piggycron.django.SchedulerMiddleware"]
PIGGYCRON = {
    "store": BASE_DIR / "var/piggycron",
    "tasks": {"publish": {"command": "publish_scheduled", "every": "1m"}},
}
TASKS = {"default": {"BACKEND": "piggycron.django.TaskBackend"}}
"""

WAGTAIL_PAGES = """
import time
from datetime import timedelta
from django.utils import timezone
from home.models import HomePage

home = HomePage.objects.get()
home.add_child(instance=HomePage(title="Aardvark", slug="new"))
soon = timezone.now() + timedelta(seconds=2)
page = home.add_child(instance=HomePage(title="Later", slug="later", live=False, go_live_at=soon))
page.save_revision().publish()
time.sleep(max(0, (soon - timezone.now()).total_seconds()))
print(HomePage.objects.get(slug="later").live, HomePage.objects.search("Aardvark").count())
"""


@pytest.fixture
def wagtail(folder):
    start = [sys.executable, "-m", "wagtail.bin.wagtail", "start", "mysite", folder]
    subprocess.run(start, check=True, capture_output=True)
    site = Site(folder, source=None)
    site.add("mysite/settings/base.py", WAGTAIL_SETTINGS)
    site.add("app.py", "from mysite.wsgi import application")
    return site


def test_stock_wagtail_on_one_worker_without_threads_publishes_and_indexes(wagtail):
    host = uwsgi_without_threads()
    host(wagtail.folder, 0)  # skips before the slow part, if it must
    wagtail.manage("migrate")
    assert wagtail.run(WAGTAIL_PAGES) == "False 0"
    with serving(host, wagtail.folder) as server:
        wait_for(lambda: get(server.port, "/later/").status == 200)
        wait_for(lambda: b"/new/" in get(server.port, "/search/?query=Aardvark").body)
    runs = wagtail.history("var/piggycron")
    assert {run.outcome for run in runs} == {"ok"}


def test_on_wagtail_a_page_behind_the_catch_all_is_found_by_a_check(wagtail):
    page = 'path("piggycron/", include("piggycron.django.urls"))'
    wagtail.add("mysite/urls.py", f"urlpatterns += [{page}]")
    assert "piggycron.W003" in wagtail.manage("check", status=None)
    wagtail.add("mysite/urls.py", f"urlpatterns.insert(0, {page})")
    assert "piggycron" not in wagtail.manage("check", status=None)
    resolve = "from django.urls import resolve; print(resolve('/piggycron/').url_name)"
    assert wagtail.run(resolve) == "piggycron"


def test_a_plain_on_commit_line_also_reports_its_loss_and_does_not_raise(tmp_path):
    code = """
        import shutil
        from django.db import transaction
        heard, folder = [], scheduler.dispatcher.site.store.folder
        scheduler.dispatcher.site.on_problem = heard.append
        welcome = scheduler.add(lambda user_id: None, name="welcome")
        welcome.pause()
        shutil.rmtree(folder), open(folder, "w").close()
        with transaction.atomic():
            transaction.on_commit(lambda: welcome.schedule(kwargs={"user_id": 7}))
        print(heard[0].detail.splitlines()[-1])
    """
    assert Site(tmp_path).run(code).splitlines() == ['Arguments: {"user_id":7}']


def test_an_unhealthy_answer_to_a_monitor_mails_nobody(tmp_path):
    code = """
        import logging
        from django.test import RequestFactory
        from django.utils.log import log_response
        from piggycron.django.urls import health
        scheduler.add(lambda: 1 / 0, name="bad", every="1h")
        scheduler.run_due()
        logging.getLogger("django.request").addFilter(lambda record: print("logged"))
        response = health(request := RequestFactory().get("/"))
        log_response("as Django's handler does", response=response, request=request)
        print(response.status_code)
    """
    assert Site(tmp_path).run(code).splitlines() == ["503"]

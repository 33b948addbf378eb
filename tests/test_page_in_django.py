"""The admin page in a Django site: its permissions, its CSRF token and its place in the admin."""

import json
import os
import textwrap
from pathlib import Path

import pytest
from servers import gunicorn, serving
from support import python, wait_for

SETTINGS = """
import os
from pathlib import Path

HERE = Path(__file__).resolve().parent
PIGGYCRON_SCHEDULER = "jobs:scheduler"
INSTALLED_APPS = ["piggycron.django"] + [
    f"django.contrib.{app}" for app in ("admin", "auth", "contenttypes", "messages", "sessions")
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
if os.environ.get("NO_CSRF_MIDDLEWARE"):
    del MIDDLEWARE[1]
CSRF_USE_SESSIONS = bool(os.environ.get("CSRF_USE_SESSIONS"))
PROCESSORS = [
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
    "django.template.context_processors.request",
]
TEMPLATES = [{
    "BACKEND": "django.template.backends.django.DjangoTemplates",
    "APP_DIRS": True,
    "OPTIONS": {"context_processors": PROCESSORS},
}]
SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF, STATIC_URL = "test", ["*"], "urls", "static/"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": HERE / "db"}}
"""
FILES = {
    "settings.py": SETTINGS,
    "urls.py": """
        from django.contrib import admin
        from django.urls import include, path
        urlpatterns = [
            path("admin/", admin.site.urls), path("piggycron/", include("piggycron.django.urls"))
        ]
    """,
    "jobs.py": """
        from django.conf import settings
        from piggycron import Scheduler
        scheduler = Scheduler(settings.HERE / "store")
        task = scheduler.add(lambda: "sent", name="mailing")
    """,
    "app.py": """
        from django.core.wsgi import get_wsgi_application
        from piggycron import SchedulerMiddleware
        application = get_wsgi_application()
        from jobs import scheduler
        application = SchedulerMiddleware(application, scheduler)
    """,
}
PRELUDE = """
import django, json
django.setup()
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.test import Client
from jobs import task
from pages import Owner

call_command("migrate", verbosity=0)

def user(name, *codenames, is_staff=True, **more):
    made = User.objects.create_user(name, password="pw", is_staff=is_staff, **more)
    ours = Permission.objects.filter(content_type__app_label="piggycron")
    made.user_permissions.set(ours.get(codename=codename) for codename in codenames)
    return made

def owner(user, path="/piggycron/"):
    client = Client(enforce_csrf_checks=True)
    client.force_login(user)
    return Owner(client, path)
"""
ENVIRON = {"DJANGO_SETTINGS_MODULE": "settings", "PYTHONPATH": str(Path(__file__).parent)}


@pytest.fixture
def django(folder):
    """Runs code in the site, and gives what that leaves in `answer` and the site's log."""
    for name, text in FILES.items():
        (folder / name).write_text(textwrap.dedent(text))

    def run(code, **environ):
        program = f"{PRELUDE}{textwrap.dedent(code)}\nprint(json.dumps(answer))"
        done = python(program, cwd=folder, env={**os.environ, **ENVIRON, **environ})
        assert done.returncode == 0, done.stderr
        run.log = done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


def test_signed_out_under_login_required_middleware_the_page_leads_to_the_admins_login(django):
    code = """
        health = Client().get("/piggycron/health").status_code
        answer = Client().get("/piggycron/?task=mailing")["Location"], health
    """
    assert django(code) == ["/admin/login/?next=/piggycron/%3Ftask%3Dmailing", 200]


def test_who_may_see_the_page_and_who_finds_it_in_the_admins_index(django):
    code = """
        users = [
            user("guest", "view_task", is_staff=False), user("staff"), user("viewer", "view_task"),
            user("operator", "change_task"), user("root", is_superuser=True),
        ]
        answer = {
            u.username: [
                owner(u).open().status,
                owner(u, "/admin/piggycron/task/").client.get("/admin/piggycron/task/").status_code,
                "Scheduled tasks" in owner(u, "/admin/").open().text,
            ]
            for u in users
        }
    """
    assert django(code) == {
        "guest": [403, 302, False],
        "staff": [403, 403, False],
        "viewer": [200, 200, True],
        "operator": [200, 200, True],
        "root": [200, 200, True],
    }


def test_staff_without_the_permission_are_told_which_they_lack(django):
    assert "“Can view scheduled task”" in django('answer = owner(user("ann")).open().text')


def test_a_viewer_sees_no_buttons_and_cannot_act(django):
    code = """
        task.schedule(key="k", after="1d")
        task.schedule(key="s", cron="@weekly")
        viewer = owner(user("viewer", "view_task"))
        pages = [viewer.open(), page := viewer.open(task="mailing"), page.follow("k")]
        pages += [viewer.open(key="k"), viewer.open(ask="run", of="mailing")]
        form = {"action": "pause", "csrfmiddlewaretoken": viewer.client.cookies["csrftoken"].value}
        answer = [p.buttons for p in pages], viewer.send(form).status, task.status().paused
    """
    assert django(code) == [[[]] * 5, 403, False]


@pytest.mark.parametrize("setup", ["PLAIN", "NO_CSRF_MIDDLEWARE", "CSRF_USE_SESSIONS"])
def test_forms_carry_djangos_token_and_actions_are_logged_by_name(django, setup):
    code = """
        ann = owner(user("ann", "change_task"))
        page = ann.open()
        forged = ann.send({**page.form("Pause"), "csrfmiddlewaretoken": "x" * 64})
        answer = [forged.status, task.status().paused]
        page = page.press("Pause")
        answer += [page.notice[:16], page.reload().notice, task.status().paused]
    """
    assert django(code, **{setup: "1"}) == [403, False, "Paused “mailing”", "", True]
    assert "ann, on the admin page: Paused “mailing”" in django.log


def test_a_form_from_before_logout_is_refused_after_another_user_logs_in(django):
    code = """
        user("bob", "change_task")
        ann = owner(user("ann", "change_task"))
        page = ann.open()
        token = {"csrfmiddlewaretoken": page.form("Pause")["csrfmiddlewaretoken"]}
        ann.client.post("/admin/logout/", token)
        ann.client.post("/admin/login/", {**token, "username": "bob", "password": "pw"})
        refusal = page.press("Pause")
        answer = ann.open().status, refusal.status, "earlier login" in refusal.text
    """
    assert django(code) == [200, 403, True]


def test_a_proxy_that_rewrites_host_is_named_as_the_cause(django):
    code = """
        ann = owner(user("ann", "change_task"))
        form, headers = ann.open().form("Pause"), {"Origin": "http://shop.example"}
        answer = ann.client.post("/piggycron/", form, headers=headers).text
    """
    assert "add that address to CSRF_TRUSTED_ORIGINS" in django(code)


def test_the_page_works_under_asgi(django):
    code = """
        import asyncio
        from django.test import AsyncClient
        task.schedule(key="счёт", after="1d")
        client = AsyncClient()
        client.force_login(user("ann", "change_task"))
        async def use():
            await client.post("/piggycron/?key=счёт", {"action": "pause"})
            return (await client.get("/piggycron/", {"key": "счёт"})).text
        answer = asyncio.run(use())
    """
    page = django(code)
    assert "Paused all tasks" in page
    assert 'aria-label="Cancel: счёт"' in page


def test_the_model_that_carries_the_permissions_upsets_no_management_command(django):
    code = """
        call_command("makemigrations", "piggycron", "--check", "--dry-run")
        call_command("dumpdata", output="dump.json")
        call_command("dumpdata", "--all", output="dump.json")
        ours = Permission.objects.filter(content_type__app_label="piggycron")
        answer = sorted(permission.name for permission in ours)
    """
    assert django(code) == ["Can change scheduled task", "Can view scheduled task"]


def test_in_a_browser_go_from_the_admin_to_the_page_run_a_task_and_go_back(browser, django, folder):
    django('answer = user("ann", "change_task").pk')
    with serving(gunicorn("--workers=2"), folder, **ENVIRON) as site:
        browser.get(f"http://127.0.0.1:{site.port}/admin/")
        browser.find_element("name", "username").send_keys("ann")
        browser.find_element("name", "password").send_keys("pw\n")
        browser.find_element("link text", "Scheduled tasks").click()
        run_now = browser.find_element("xpath", "//button[text()='Run now']")
        assert run_now.value_of_css_property("border-radius") == "7px"
        run_now.click()
        browser.find_element("css selector", "rect.good")
        browser.find_element("link text", "Site admin").click()
        assert wait_for(lambda: browser.title.startswith("Site administration"))

import re
import threading
from datetime import timedelta

import pytest
from pages import Owner
from support import ROOT, START, outcomes, python, settle, wait_for
from werkzeug.exceptions import Unauthorized
from werkzeug.middleware.lint import LintMiddleware
from werkzeug.test import Client
from werkzeug.utils import redirect

from piggycron import current_run
from piggycron.admin import AdminApp, HealthApp

HOSTILE = "<script>alert(1)</script>\"'&/?#"


@pytest.fixture
def client(scheduler):
    return Client(AdminApp(scheduler, authorize=lambda request: True))


def post(client, headers=None, **form):
    token = re.search(r'name="token" value="(\w+)"', client.get("/").text)[1]
    return client.post("/", data={"token": token, **form}, headers=headers)


@pytest.mark.parametrize(
    ("authorize", "status"),
    [
        (lambda request: False, 403),
        (lambda request: None, 403),
        (lambda request: "False", 403),
        (lambda request: request.is_secure.__bool__, 403),
        (lambda request: 1 / 0, 403),
        (lambda request: redirect("/login"), 302),
        (lambda request: (_ for _ in ()).throw(Unauthorized()), 401),
    ],
)
def test_only_true_lets_a_request_in(scheduler, box, authorize, status):
    scheduler.add(print, name="secret-task")
    response = Client(AdminApp(scheduler, authorize=authorize)).get("/")
    assert response.status_code == status and "secret-task" not in response.text


def test_authorize_is_required(scheduler):
    with pytest.raises(TypeError, match="authorize"):
        AdminApp(scheduler, authorize=None)


@pytest.mark.parametrize(
    "forgery",
    [
        {"token": ""},
        {"token": "\xe9"},
        {"headers": {"Sec-Fetch-Site": "same-site"}},
        {"headers": {"Origin": "http://evil.example"}},
        {"headers": {"Origin": "null"}},
    ],
)
def test_a_cross_site_request_changes_nothing(scheduler, box, client, forgery):
    task = scheduler.add(print)
    assert post(client, action="pause", **forgery).status_code == 403
    page = client.get("/?action=pause")
    assert not task.status().paused and page.headers["X-Frame-Options"] == "DENY"
    assert post(client, action="pause", headers={"Origin": "http://localhost"}).status_code == 303
    assert task.status().paused


def test_names_keys_results_and_errors_stay_text(scheduler, box, client):
    def fail(text):
        current_run().log(text)
        raise ValueError(text)

    task = scheduler.add(fail, name=HOSTILE)
    task.schedule(key=HOSTILE, kwargs={"text": HOSTILE + "\udcff"})
    scheduler.run_due()
    job = Owner(client).open(task=HOSTILE).form("Retry")["target"]
    for query in (
        {},
        {"task": HOSTILE},
        {"task": f"{HOSTILE}!"},
        {"task": HOSTILE, "job": job},
        {"task": HOSTILE, "run": 1},
        {"key": HOSTILE},
        {"ask": "cancel", "of": HOSTILE, "target": job},
    ):
        page = client.get("/", query_string=query).text
        assert "<script" not in page and "&lt;script&gt;" in page


def test_run_now_queues_the_work_and_does_it_outside_the_request(scheduler, client):
    task = scheduler.add(lambda: threading.current_thread().name, name="task", cron="@yearly")
    task.pause()
    assert post(client, action="run", task="task").status_code == 303
    [run] = wait_for(task.history)
    assert (run.trigger, run.detail) == ("manual", "piggycron")


def test_a_broken_store_is_explained_to_admins_and_hidden_from_monitors(
    scheduler, client, tmp_path
):
    (tmp_path / "store").write_text("a file in the way")
    assert "cannot use the store" in client.get("/").text
    response = Client(HealthApp(scheduler)).get("/")
    assert (response.status_code, response.text) == (503, "unhealthy\n")


def test_health_is_uncached_and_wakes_the_site(scheduler):
    task = scheduler.add(lambda: None, name="task", every="1h")
    with Client(LintMiddleware(HealthApp(scheduler))).get("/") as response:
        assert (response.status_code, response.headers["Cache-Control"]) == (200, "no-store")
    settle(scheduler)
    assert outcomes(task) == ["ok"]


def test_a_monitor_every_five_minutes_on_a_silent_site_always_sees_200(scheduler, box, problems):
    for schedule in ({"every": "1s"}, {"every": "5m"}, {"cron": "1 * * * *"}):
        scheduler.add(lambda: None, name=str(schedule), **schedule)
    monitor = Client(HealthApp(scheduler))
    for call in range(50):
        box.now = START + timedelta(minutes=5 * call)
        assert monitor.get("/").status_code == 200
        scheduler.run_due()
    assert not problems
    box.now += timedelta(hours=1)
    assert monitor.get("/").status_code == 503


def test_health_is_503_while_a_task_is_failing(scheduler, box):
    scheduler.add(lambda: 1 / (box.now > START), name="task", every="1h")
    monitor = Client(HealthApp(scheduler))
    scheduler.run_due()
    assert monitor.get("/").status_code == 503
    box.advance("1h")
    assert monitor.get("/").status_code == 200


def log_in(client, name):
    client.set_cookie("login", name)


@pytest.mark.parametrize("user", [None, lambda request: request.cookies["login"]])
def test_a_form_from_an_earlier_login_is_refused(scheduler, box, user):
    task = scheduler.add(print)
    owner = Owner(Client(AdminApp(scheduler, authorize=lambda request: True, user=user)))
    log_in(owner.client, "ann")
    page = owner.open()
    log_in(owner.client, "bob")
    assert page.press("Pause").status == 403
    assert not task.status().paused


def test_a_form_dies_once_its_browser_has_been_turned_away(scheduler, box):
    owner = Owner(Client(AdminApp(scheduler, authorize=lambda request: is_in)))
    is_in = True
    page = owner.open()
    is_in = False
    owner.open()
    is_in = True
    assert page.press("Pause all").status == 403


def test_a_form_works_only_in_the_browser_that_got_it(scheduler, box, client):
    other = Owner(Client(client.application))
    other.open()
    assert other.send(Owner(client).open().form("Pause all")).status == 403


def test_a_site_whose_cookies_keep_changing_costs_one_more_click(scheduler, box, client):
    task, page = scheduler.add(print), Owner(client).open()
    client.set_cookie("visits", "1")
    page = page.press("Pause")
    client.set_cookie("visits", "2")
    page.press("It is still me; go on")
    assert task.status().paused


def test_other_cookies_do_not_matter_once_the_user_has_a_name(scheduler, box):
    app = AdminApp(scheduler, authorize=lambda request: True, user=lambda request: "ann")
    page = Owner(client := Client(app)).open()
    client.set_cookie("visits", "1")
    assert page.press("Pause all").notice.startswith("Paused all tasks")


def test_the_stores_secret_is_not_on_the_page(scheduler, box, client):
    with scheduler.dispatcher.site.store.read() as db:
        secret = db.site.secret
    assert secret not in client.get("/").text


def test_a_proxy_that_rewrites_host_is_named_as_the_cause(scheduler, box, client):
    page = post(client, action="pause", headers={"Origin": "http://shop.example"})
    assert "a proxy is rewriting the Host header" in page.text


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://shop.example", "X-Forwarded-Host": "shop.example, inner.example"},
        {"Origin": "http://localhost:8080"},
        {"Origin": "https://shop.example", "Sec-Fetch-Site": "same-origin"},
    ],
)
def test_forms_work_behind_a_proxy_that_leaves_a_trace_of_the_host(scheduler, box, client, headers):
    assert post(client, action="pause", headers=headers).status_code == 303


def test_a_refusal_says_that_permission_is_lacking_and_is_styled(scheduler, box):
    page = Owner(client := Client(AdminApp(scheduler, authorize=lambda request: False))).open()
    assert "You do not have permission" in page.text
    assert client.get(page.soup.find(rel="stylesheet")["href"]).mimetype == "text/css"


@pytest.mark.parametrize(
    "query",
    [
        "static=../_page.py",
        "page=-1&failed=x&history=" + "9" * 5000,
        "task=task&page=\u00b2&doubts=99999",
        "task=task&run=" + "9" * 30,
        "task=task&job=%00",
        "task=%00",
        "key=%00",
        "key=%ff%F4%8F%BF%BF",
        "key=" + "k" * 300,
        "key=",
        "ask=pause&of=task",
        "ask=cancel",
        "ask=retry-all&of=task",
        "task=task&view=preview",
    ],
    ids=lambda query: query[:30],
)
def test_no_url_breaks_the_page(site, query):
    site.add(print, name="task").schedule(after="1h")
    client = Client(AdminApp(site, authorize=lambda request: True))
    assert client.get(f"/?{query}").status_code in (200, 400, 404)


@pytest.mark.parametrize("target", ["", "1", "x y", "1 nan", "9" * 18 + " 1.0"])
def test_no_form_breaks_the_page(site, target):
    site.add(print, name="task").schedule(after="1h")
    client = Client(AdminApp(site, authorize=lambda request: True))
    for action in ("retry-all", "dismiss-doubts", "cancel", "cancel-schedule"):
        answer = post(client, action=action, task="task", target=target, confirmed="1")
        assert answer.status_code == 303


def test_the_manuals_example_guards_the_page_and_serves_the_health_url(tmp_path):
    manual = (ROOT / "docs/admin-page.md").read_text()
    (tmp_path / "wsgi.py").write_text(re.search(r"```python\n(.*?)```", manual, re.S)[1])
    code = """
        import os, werkzeug.test, wsgi
        os.environ["ADMIN_PASSWORD"] = "pw"
        get = werkzeug.test.Client(wsgi.application).get
        answers = get("/tasks"), get("/tasks", auth=("", "pw")), get("/health")
        print(*(answer.status_code for answer in answers))
    """
    assert python(code, cwd=tmp_path).stdout == "401 200 200\n"


def test_the_page_and_the_health_url_do_no_more_work_for_more_waiting_jobs(scheduler, box, client):
    task, steps = scheduler.add(lambda: None, name="task", every="1h"), []

    def count_steps(jobs):
        task.schedule_many([{}, {"after": "1d"}] * jobs)
        scheduler.dispatcher.site.store.connection._db.set_progress_handler(
            lambda: steps.append(1), 10
        )
        steps.clear()
        for query in ("", "?task=task", "?key=1"):
            client.get(f"/{query}")
        Client(HealthApp(scheduler)).get("/")
        return len(steps)

    box.now += timedelta(seconds=1)
    few = count_steps(100)
    assert 0 < count_steps(10_000) < 1.5 * few

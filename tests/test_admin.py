import re
import threading
from datetime import timedelta

import pytest
from support import START, outcomes, settle, wait_for
from werkzeug.exceptions import Unauthorized
from werkzeug.middleware.lint import LintMiddleware
from werkzeug.test import Client
from werkzeug.utils import redirect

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
        raise ValueError(text)

    task = scheduler.add(fail, name=HOSTILE)
    task.schedule(key=HOSTILE, kwargs={"text": HOSTILE + "\udcff"})
    scheduler.run_due()
    for query in ({}, {"task": HOSTILE}, {"task": f"{HOSTILE}!"}):
        page = client.get("/", query_string=query).text
        assert "<script" not in page and "&lt;script&gt;" in page


def test_run_now_queues_the_work_and_does_it_outside_the_request(scheduler, client):
    task = scheduler.add(lambda: threading.current_thread().name, name="task", cron="@yearly")
    task.pause()
    assert post(client, action="run", task="task").status_code == 303
    [run] = wait_for(task.history)
    assert (run.trigger, run.detail) == ("manual", "piggycron")


def test_jobs_can_be_paged_retried_and_cancelled(scheduler, box, client):
    task = scheduler.add(lambda: 1 / 0, name="task")
    task.schedule(key="a\nb")
    scheduler.run_due()
    for number in range(60):
        task.schedule(after=f"{number + 1}h", key=f"job-{number}")
    first, second = (client.get(f"/?task=task&page={page}").text for page in (1, 2))
    assert "Traceback" in first and "job-49" in first and "job-50" not in first
    assert "job-50" in second and 'value="a%0Ab"' in first
    assert post(client, action="retry", task="task", key="a%0Ab").status_code == 303
    assert post(client, action="cancel", task="task", key="job-0").status_code == 303
    assert post(client, action="cancel", task="task", key="job-0").status_code == 409
    assert (task.status().waiting_jobs, task.status().failed_jobs) == (60, 0)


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

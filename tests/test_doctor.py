"""The doctor's checks of a store's surroundings, and the doctor inside web workers."""

import json
import subprocess

import pytest
from servers import HOSTS, serving
from support import get

from piggycron import Scheduler
from piggycron._doctor import examine

APP = """
import json
from pathlib import Path
from piggycron import Scheduler, SchedulerMiddleware
from piggycron._doctor import examine

scheduler = Scheduler(Path(__file__).parent / "store")

def site(environ, start_response):
    scheduler.resume()
    body = json.dumps({finding.check: finding for finding in examine(scheduler)}).encode()
    start_response("200 OK", [("Content-Type", "application/json")])
    return [body]

application = SchedulerMiddleware(site, scheduler)
"""


def warnings(store, check):
    scheduler = Scheduler(store)
    scheduler.run_due()
    findings = list(examine(scheduler))
    scheduler.stop()
    return [finding for finding in findings if finding[:2] == ("warning", check)]


@pytest.mark.parametrize("host", HOSTS)
def test_the_lock_is_proved_from_inside_a_request(folder, host):
    (folder / "app.py").write_text(APP)
    with serving(HOSTS[host], folder) as server:
        findings = json.loads(get(server.port).body)
    assert findings["lock"][:3] == ["ok", "lock", "a held lock keeps a second process out"]


@pytest.mark.parametrize(
    "text",
    [
        "*.pyc\n",
        "*\n",
        "*.sqlite3\n",
        "*.sqlite3*\r\n",
        "# piggycron.sqlite3*\n",
        "*\n!piggycron.sqlite3\n",
        "**/piggycron.*\n",
        "var/piggycron.sqlite3*\n",
        "piggycron.sqlite3*\n",
    ],
)
def test_a_sites_own_gitignore_is_judged_as_git_judges_it(tmp_path, text):
    (tmp_path / ".gitignore").write_text(text)
    is_warned = bool(warnings(tmp_path, "guards"))
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    untracked = subprocess.check_output(["git", "status", "--short"], cwd=tmp_path, text=True)
    assert is_warned == bool(
        {"piggycron.sqlite3", "piggycron.sqlite3-journal"} & {*untracked.split()}
    )


@pytest.mark.parametrize(
    ("text", "is_warned"),
    [
        ("RewriteEngine On\n", True),
        ("# Require all denied\n", True),
        ("<Files .env>\nRequire all denied\n</Files>\n", True),
        ("<Limit POST>\nDeny from all\n</Limit>\n", True),
        ('<FilesMatch "(">\nRequire all denied\n</FilesMatch>\n', True),
        ("deny from all\n", False),
        ('<Files "piggycron.sqlite3*">\r\nRequire all denied\r\n</Files>\r\n', False),
        ('<Files ~ "\\.sqlite3">\nRequire all denied\n</Files>\n', False),
    ],
)
def test_a_sites_own_htaccess_is_warned_of_unless_it_denies_the_store(tmp_path, text, is_warned):
    (tmp_path / ".htaccess").write_bytes(text.encode())
    assert bool(warnings(tmp_path, "guards")) == is_warned
    assert (tmp_path / ".htaccess").read_bytes() == text.encode()


@pytest.mark.parametrize("releases", ["releases", "builds"])
def test_a_store_that_a_deploy_left_behind_is_named(tmp_path, releases):
    old, new = tmp_path / releases / "1", tmp_path / releases / "2"
    assert warnings(old / "var", "deploys") == []
    new.mkdir()
    if releases == "builds":
        (tmp_path / "current").symlink_to(new)
    [finding] = warnings(new / "var", "deploys")
    assert str(old / "var") in finding.message


def test_releases_that_share_a_store_are_not_warned_of(tmp_path):
    (tmp_path / "shared").mkdir()
    for name in "12":
        (tmp_path / "releases" / name).mkdir(parents=True)
        (tmp_path / "releases" / name / "var").symlink_to(tmp_path / "shared")
        assert warnings(tmp_path / "releases" / name / "var", "deploys") == []


def test_two_sites_side_by_side_are_not_taken_for_releases(tmp_path):
    warnings(tmp_path / "shop/var", "deploys")
    assert warnings(tmp_path / "blog/var", "deploys") == []


def test_doctor_names_a_renamed_tasks_waiting_jobs_right_after_the_deploy(tmp_path):
    Scheduler(tmp_path).add(print, name="old").schedule(after="1h")
    messages = [finding.message for finding in examine(Scheduler(tmp_path))]
    assert "task 'old' is not in the code, so nothing runs the work that it has" in messages

"""The manual's examples run, its links lead somewhere, and the package installs."""

import logging
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT, blocks, python, require

import piggycron
from piggycron import Scheduler

REAL_HOME = os.path.expanduser("~")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


pytestmark = pytest.mark.usefixtures("home")

CHECKS = {
    "tasks.md": "assert [run.detail for run in scheduler.run_due()] == ['12 new items']",
    "jobs.md": "scheduler.run_due()\nassert export.job(key).result == {'url': '/files/orders.csv'}",
    "testing.md": "assert scheduler.history() == []",
    "long-work.md": "digest.schedule()\n"
    "assert {run.detail for run in scheduler.run_due()} == {'2 of 2 items', ''}\n"
    "assert rebuild_index.status().last_outcome == 'ok'",
    "asgi.md": "from fastapi.testclient import TestClient\nimport time\n"
    "with TestClient(app) as client:\n"
    "    key = client.post('/signup?name=Ann').json()\n"
    "    for _ in range(2000): welcome.job(key).state == 'done' or time.sleep(0.02)\n"
    "    assert welcome.job(key).progress == '1 of 1 items'\n"
    "    assert [client.get(p).status_code for p in ('/tasks/', '/health')] == [403, 200]",
    "operating.md": "scheduler.add(lambda: logging.warning('hi'), name='task', every='1h')\n"
    "assert scheduler.run_due()[0].log == 'hi\\n'",
    "admin-page.md": "from werkzeug.test import Client\nos.environ['ADMIN_PASSWORD'] = 'pw'\n"
    "get = lambda path, **more: Client(application).get(path, **more).status_code\n"
    "assert (get('/tasks'), get('/tasks', auth=('', 'pw')), get('/health')) == (401, 200, 200)",
}
# The tests of their own subjects run the examples of these.
TESTED_ELSEWHERE = {
    "built-ins.md",
    "cleanup.md",
    "commands.md",
    "django.md",
    "flask.md",
    "stores.md",
}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES[1:] if blocks(page, "python") and page.name not in TESTED_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run(page, tmp_path):
    (tmp_path / "wsgi.py").write_text("\n".join(blocks(page, "python")))
    done = python(f"from wsgi import *\n{CHECKS[page.name]}", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_the_config_example_runs(tmp_path):
    (tmp_path / "uploads").mkdir()
    (tmp_path / "site.toml").write_text(blocks(ROOT / "docs/operating.md", "toml")[0])
    assert [run.outcome for run in Scheduler.from_toml(tmp_path / "site.toml").run_due()] == ["ok"]


def test_the_reference_names_everything_that_is_public():
    reference = (ROOT / "docs/reference.md").read_text()
    classes = [getattr(piggycron, name) for name in piggycron.__all__]
    members = [
        name
        for kind in classes
        if isinstance(kind, type) and not issubclass(kind, Exception | logging.Handler)
        for name in {**vars(kind), **getattr(kind, "__annotations__", {})}
        if not name.startswith("_")
        if name not in ("of", "app", "recall", "remember", "log_record")
    ]
    assert [
        n for n in (*piggycron.__all__, *members) if not re.search(rf"[`.]{n}\b", reference)
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_readmes_example_outside_the_checkout(source, tmp_path):
    def run(*command, cwd=tmp_path):
        # pip's settings may be in the real home.
        environ = {**os.environ, "HOME": REAL_HOME} if "pip" in command else None
        done = subprocess.run(command, cwd=cwd, env=environ, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    project, site, bin = tmp_path / "project", tmp_path / "site", tmp_path / "venv/bin"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", project)
        [target] = tmp_path.glob("*.whl")
    else:
        require(shutil.which("git"), "git")
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(*git, *step, cwd=project)
        target = f"git+file://{project}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", bin / "python", "install", target)

    (site / "uploads").mkdir(parents=True)
    (site / "uploads/old").touch()
    (site / "mysite.py").write_text("import werkzeug\napp = werkzeug.Response('hello')")
    (site / "wsgi.py").write_text(blocks(ROOT / "README.md", "python")[0].replace("1 day", "1ms"))
    visit = (
        "import time, wsgi, werkzeug.test, piggycron.admin\n"
        "print(werkzeug.test.Client(wsgi.application).get('/').text)\n"
        "for _ in range(600): len(wsgi.scheduler.history()) == 2 or time.sleep(0.05)\n"
        "admin = piggycron.admin.AdminApp(wsgi.scheduler, authorize=lambda request: True)\n"
        "print(werkzeug.test.Client(admin).get('/').status_code)"
    )
    assert run(bin / "python", "-c", visit, cwd=site) == "hello\n200\n"
    assert "deleted 1 file" in run(bin / "piggycron", "--app", "wsgi", "history", cwd=site)
    assert not (site / "uploads/old").exists()

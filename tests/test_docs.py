"""The manual's examples run, its links lead somewhere, and the package installs."""

import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT, python, require

from piggycron import Scheduler

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


CHECKS = {
    "tasks.md": "assert len(runs) > 384",
    "built-ins.md": "assert scheduler.tasks['delete_old_files']().errors == 0\n"
    "assert str(BASE) in scheduler.tasks['disk-use']()",
    "long-work.md": "digest.schedule()\n"
    "assert {run.detail for run in scheduler.run_due()} == {'2 of 2 items', ''}\n"
    "assert rebuild_index.status().last_outcome == 'ok'",
    "operating.md": "from werkzeug.test import Client\nos.environ['ADMIN_PASSWORD'] = 'pw'\n"
    "get = lambda path, **more: Client(application).get(path, **more).status_code\n"
    "assert (get('/tasks'), get('/tasks', auth=('', 'pw')), get('/health')) == (401, 200, 200)",
    "frameworks.md": "app = create_app()\nassert scheduler.run_due()[1].detail == app.name\n"
    "assert app.test_client().get('/piggycron/').status_code == 403",
}


@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if blocks(p, "python")], ids=lambda p: p.name
)
def test_a_pages_examples_run(page, tmp_path):
    (tmp_path / "uploads").mkdir()
    (tmp_path / "wsgi.py").write_text("\n".join(blocks(page, "python")))
    done = python(f"from wsgi import *\n{CHECKS[page.name]}", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_the_config_example_runs(tmp_path):
    (tmp_path / "uploads").mkdir()
    (tmp_path / "site.toml").write_text(blocks(ROOT / "docs/operating.md", "toml")[0])
    assert [run.outcome for run in Scheduler.from_toml(tmp_path / "site.toml").run_due()] == ["ok"]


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
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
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

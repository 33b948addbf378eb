"""The pages on the built-ins, the commands that they show, and the upload demo."""

import io
import json
import re
import runpy
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support import EXAMPLES, blocks, python
from sweeping import by_date, files, moment, plant
from werkzeug.test import Client

pytestmark = pytest.mark.usefixtures("home")

FIRST, DJANGO, SQLALCHEMY, ALL_BUT = blocks("cleanup.md")


def piggycron(arguments, cwd, code=0):
    command = [sys.executable, "-m", "piggycron", *shlex.split(arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done.stdout


def test_the_built_ins_example_runs(tmp_path):
    (tmp_path / "uploads").mkdir()
    (tmp_path / "wsgi.py").write_text(blocks("built-ins.md")[0])
    with closing(sqlite3.connect(tmp_path / "site.db")) as db:
        db.execute("CREATE TABLE t (n)")
    piggycron("--app wsgi run delete_old_files", tmp_path)
    piggycron("--app wsgi run backup_sqlite", tmp_path)
    assert len(files(tmp_path / "backups")) == 1


def test_the_first_example_previews_trashes_and_records(tmp_path):
    plant(tmp_path / "uploads", "cat.jpg", "avatars/me.jpg", "a.pdf")
    (tmp_path / "wsgi.py").write_text(FIRST.replace("30 days", "1ms"))
    own_rules, no_site = blocks("cleanup.md", "sh")[0].replace("piggycron ", "").splitlines()
    assert piggycron(own_rules, tmp_path).startswith("cat.jpg\nwould trash 1 file (10 bytes)")
    assert json.loads(piggycron(f"{own_rules} --json", tmp_path))["files"] == ["cat.jpg"]
    assert "would hold 30 bytes of 2.0 GB" in piggycron(no_site, tmp_path)
    assert not Path("~/piggycron/mysite-trash").expanduser().exists()
    piggycron("--app wsgi run old-uploads", tmp_path)
    assert files(tmp_path / "uploads") == ["a.pdf", "avatars/me.jpg"]
    assert "trashed: cat.jpg" in piggycron("--app wsgi history -v", tmp_path)


def test_the_first_example_empties_what_an_earlier_release_trashed(tmp_path):
    plant(tmp_path / "shared", "cat.jpg")
    site = FIRST.replace('"30 days"', '"1ms", trash_for="1ms"')
    for release in (tmp_path / "a", tmp_path / "b"):
        release.mkdir()
        (release / "uploads").symlink_to(tmp_path / "shared")
        (release / "wsgi.py").write_text(site)
        piggycron("--app wsgi run old-uploads", release)
    assert "deleted from the trash" in piggycron("--app wsgi history -v", tmp_path / "b")


def test_the_cleanup_command_caps_and_trashes_and_tells_when_it_cannot(tmp_path):
    plant(tmp_path / "up", "1", "2", "3.pdf")
    command = "cleanup up --older-than 36000d --age-from modified --exclude *.pdf --trash bin"
    assert "trashed 1 file" in piggycron(f"{command} --max-size 20B", tmp_path)
    assert files(tmp_path / "up") == ["2", "3.pdf"]
    assert "cannot be made to fit" in piggycron(f"{command} --max-size 5B", tmp_path, code=1)


DJANGO_MODELS = """
import os, django
from django.conf import settings
database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}
settings.configure(DATABASES={"default": database}, MEDIA_ROOT=os.getcwd() + "/uploads/")
django.setup()
from django.db import connection, models
class Document(models.Model):
    file = models.FileField(null=True)
    class Meta:
        app_label, db_table = "shop", "documents"
connection.execute_wrappers.append(lambda call, *args: print("query") or call(*args))
"""
SQLALCHEMY_MODELS = """
from sqlalchemy import Column, Integer, String, create_engine, event, orm
engine = create_engine("sqlite:///site.db")
Session = orm.sessionmaker(engine)
class Document(orm.declarative_base()):
    __tablename__ = "documents"
    id, file = Column(Integer, primary_key=True), Column(String)
event.listen(engine, "before_cursor_execute", lambda *args: print("query"))
"""


@pytest.mark.parametrize(
    ("models", "recipe"),
    [(DJANGO_MODELS, DJANGO), (SQLALCHEMY_MODELS, SQLALCHEMY)],
    ids=["django", "sqlalchemy"],
)
def test_files_that_a_model_refers_to_are_kept_with_one_query_a_sweep(tmp_path, models, recipe):
    plant(tmp_path / "uploads", "a/счёт.pdf", "b.pdf", "orphan", "a/orphan")
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/models.py").write_text(models)
    (tmp_path / "wsgi.py").write_text(FIRST + recipe.replace("1 day", "1ms"))
    with closing(sqlite3.connect(tmp_path / "site.db")) as db, db:
        db.execute("CREATE TABLE documents (id INTEGER PRIMARY KEY, file)")
        db.execute("INSERT INTO documents (file) VALUES ('a/счёт.pdf'), ('b.pdf'), (''), (NULL)")
    listed = piggycron("--app wsgi run orphans --dry-run", tmp_path).splitlines()[:-1]
    assert sorted(listed) == ["a/orphan", "orphan", "query"]
    code = """
        import sqlite3, wsgi
        wsgi.scheduler.tasks["old-uploads"].pause()
        print(wsgi.scheduler.run_due()[0].detail)
        with sqlite3.connect("site.db") as db:
            db.execute("DELETE FROM documents WHERE file = 'b.pdf'")
        print(wsgi.orphans())
    """
    assert python(code, cwd=tmp_path).stdout.splitlines() == [
        "query",
        "deleted 2 files (20 bytes), 0 errors",
        "query",
        "deleted 1 file (10 bytes), 0 errors",
    ]
    assert files(tmp_path / "uploads") == ["a/счёт.pdf"]


def test_the_keep_that_resolves_works_through_a_link(tmp_path):
    plant(tmp_path / "shared", "used", "tmp/orphan")
    (tmp_path / "uploads").symlink_to("shared")
    exec(ALL_BUT, site := {"BASE": tmp_path})
    assert by_date(tmp_path / "uploads", keep=site["all_but_tmp"])().errors == 0
    assert files(tmp_path / "shared") == ["used"]


@pytest.mark.parametrize(
    ("models", "recipe"),
    [(DJANGO_MODELS, DJANGO), (SQLALCHEMY_MODELS, SQLALCHEMY)],
    ids=["django", "sqlalchemy"],
)
@pytest.mark.parametrize("directory", ["uploads", "../../shared", "uploads/../shared"])
def test_the_recipes_keep_files_however_links_spell_their_paths(
    tmp_path, models, recipe, directory
):
    plant(tmp_path / "shared", "plain", "v2/linked", "orphan")
    (tmp_path / "shared/latest").symlink_to("v2")
    (release := tmp_path / "releases/7").mkdir(parents=True)
    (tmp_path / "current").symlink_to(release)
    (release / "uploads").symlink_to(tmp_path / "shared")
    (release / "shop").mkdir()
    (release / "shop/models.py").write_text(models)
    (release / "rules.py").write_text(FIRST + recipe)
    (release / "site.toml").write_text(
        'store = "store"\n[tasks.orphans]\nbuiltin = "delete_old_files"\nevery = "daily"\n'
        f'args = {{ directory = "{directory}", older_than = "1ms", keep = "rules:InUse" }}'
    )
    with closing(sqlite3.connect(release / "site.db")) as db, db:
        db.execute("CREATE TABLE documents (id INTEGER PRIMARY KEY, file)")
        db.execute("INSERT INTO documents (file) VALUES ('plain'), ('latest/linked'), ('lost')")
    piggycron(f"--config {tmp_path}/current/site.toml run orphans", release)
    assert files(tmp_path / "shared") == ["plain", "v2/linked"]


@pytest.fixture
def demo(tmp_path, monkeypatch):
    monkeypatch.setenv("DEMO_VAR", str(tmp_path))
    monkeypatch.setenv("DEMO_AGE", "600")
    return runpy.run_path(EXAMPLES / "uploads/app.py")


def upload(demo, name, content=b"oink"):
    head = f'--x\r\nContent-Disposition: form-data; name="file"; filename="{name}"\r\n\r\n'
    body = io.BytesIO(head.encode() + content + b"\r\n--x--\r\n")
    form = "multipart/form-data; boundary=x"
    return Client(demo["site"]).post("/", input_stream=body, content_type=form)


def test_the_demo_keeps_every_upload_under_a_safe_name_of_its_own(demo, tmp_path):
    for name in ("отчёт.pdf", "счёт.pdf", "счёт.pdf", "../up", ".htaccess", "index.html", ".."):
        upload(demo, name, name.encode())
    names = ["_index.html", "_up", "htaccess", "upload", "отчёт.pdf", "счёт (2).pdf", "счёт.pdf"]
    assert files(tmp_path / "uploads") == names
    with Client(demo["site"]).get("/files/отчёт.pdf") as response:
        assert response.text == "отчёт.pdf"


def test_the_demo_states_its_limit(demo, tmp_path):
    refusal = upload(demo, "big", bytes(21_000_000))
    assert refusal.status_code == 413
    assert "up to 20 MB" in refusal.text
    assert upload(demo, "just-fits", bytes(20_000_000)).status_code == 303


def test_the_demo_shows_the_cap_and_the_trash(demo, monkeypatch):
    client = Client(demo["site"])
    for _ in range(3):
        client.post("/", data={"large": ""})
        later = moment() + 10
    monkeypatch.setattr("time.time", lambda: later)
    demo["scheduler"].run_due()
    page = client.get("/").text
    assert "20.0 MB of 25.0 MB" in page
    assert re.search(r"<span>[\d-]+/video.bin</span>", page)

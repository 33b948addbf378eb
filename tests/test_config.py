import sys
import time

import pytest
from sweeping import files, plant

from piggycron import Scheduler
from piggycron._loader import load_scheduler

CLEANUP = """store = "var/piggycron"
timezone = "Europe/Berlin"

[tasks.old-uploads]  # f\xfcr Uploads
builtin = "delete_old_files"
every = "1h"
args = { directory = "uploads", older_than = "1ms" }
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", sys.path.copy())

    def load(text, encoding="utf-8"):
        (tmp_path / "site.toml").write_bytes(text.encode(encoding))
        return Scheduler.from_toml(tmp_path / "site.toml")

    return load


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_a_few_lines_give_upload_cleanup_beside_the_file(load, tmp_path, newline, encoding):
    (tmp_path / "uploads").mkdir()
    (tmp_path / "uploads/old").touch()
    time.sleep(0.02)
    [run] = load(CLEANUP.replace("\n", newline), encoding).run_due()
    assert run.task == "old-uploads" and run.detail.startswith("deleted 1 file")
    assert (tmp_path / "var/piggycron").is_dir()


def test_calls_arguments_hooks_and_disabled_tasks(load, tmp_path):
    (tmp_path / "config_jobs.py").write_text("seen = []\ndef greet(who): raise OSError(who)")
    scheduler = load(
        """
        store = "store"
        on_problem = "config_jobs:seen.append"
        [tasks.greet]
        call = "config_jobs:greet"
        args.who = "world"
        every = "daily"
        retries = 2
        [tasks.where]
        builtin = "run_command"
        args = { argv = ["pwd"], timeout = "30s" }
        every = "1h"
        [tasks.off]
        call = "not_installed:function"
        enabled = false
        """
    )
    assert [run.summary for run in scheduler.run_due()] == ["OSError: world", str(tmp_path)]
    assert list(scheduler.tasks) == ["greet", "where"]
    assert len(sys.modules.pop("config_jobs").seen) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("every", "evry", "task 'old-uploads': unknown key 'evry'. Did you mean 'every'"),
        ("older_than", "older-than", "task 'old-uploads': args: .*Did you mean 'older_than'"),
        ("[tasks.", "[task.", "unknown key 'task'. Did you mean 'tasks'"),
        ("delete_old_files", "delete_old", "Did you mean 'delete_old_files'"),
        ('builtin = "delete_old_files"', 'call = "os:getpi"', "call = .*Did you mean 'getpid'"),
        ('builtin = "delete_old_files"', 'call = "nope:f"', "No module named 'nope'"),
        ('"1h"', "3600", "task 'old-uploads': every=3600 has no unit"),
        ('"1h"', "\u201c1h\u201d", "line 6.*straight quotes"),
        ('every = "1h"', 'enabled = "false"', "enabled='false' must be true or false"),
        ('"uploads"', '""', "directory = '' must be a path"),
        ('"uploads"', '"."', "directory holds the config file"),
        ('"uploads"', '"files\\temp"', "forward slashes"),
        (', older_than = "1ms"', "", "older_than is missing"),
        pytest.param(
            *(", older_than", ",\nolder_than", "one line"),
            marks=pytest.mark.skipif(sys.version_info >= (3, 15), reason="TOML 1.1 allows it"),
        ),
        ('"var/piggycron"', '"$STORE"', "not expanded"),
        ('builtin = "delete_old_files"', 'call = "os"', "is not a function"),
        ('store = "var/piggycron"', "", "store is missing"),
        ("[tasks.old-uploads]", "[[tasks]]", "tasks must be a table"),
        ("Berlin", "Berln", "Did you mean 'Europe/Berlin'"),
    ],
)
def test_a_mistake_names_the_file_the_task_and_the_key(load, tmp_path, old, new, message):
    with pytest.raises(ValueError, match=f"^{tmp_path}/site.toml: .*{message}"):
        load(CLEANUP.replace(old, new))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_with_the_fix(load, encoding):
    with pytest.raises(ValueError, match="save it with the encoding UTF-8"):
        load(CLEANUP, encoding)


def test_a_drive_letter_is_part_of_the_apps_path(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", sys.path.copy())
    (folder := tmp_path / "C:").mkdir()
    code = f"import piggycron\nours = piggycron.Scheduler({str(tmp_path)!r})"
    (folder / "on_a_drive.py").write_text(code)
    found = load_scheduler(f"{folder}/on_a_drive.py:ours")
    assert found is sys.modules.pop("on_a_drive").ours


def test_keep_gets_paths_as_the_config_file_was_named(tmp_path, monkeypatch):
    """A keep that compares them with paths of that spelling would else protect nothing."""
    monkeypatch.setattr("sys.path", sys.path.copy())
    plant(tmp_path / "release/uploads", "wanted", "orphan")
    (current := tmp_path / "current").symlink_to(tmp_path / "release")
    wanted = str(current / "uploads/wanted")
    (current / "linked_rules.py").write_text(f"keep = lambda path: str(path) == {wanted!r}")
    rules = '"1d", age_from = "modified", keep = "linked_rules:keep"'
    (current / "site.toml").write_text(CLEANUP.replace('"1ms"', rules), encoding="utf-8")
    Scheduler.from_toml(current / "site.toml").run_due()
    assert files(current / "uploads") == ["wanted"]


@pytest.mark.parametrize(
    "store", ['"Server=db;Pwd=hunter2"', '["mysql://u:hunter2@db/x"]', '{ password = "hunter2" }']
)
def test_a_store_of_the_wrong_shape_is_refused_without_its_password(load, store):
    with pytest.raises(ValueError, match="store") as refusal:
        load(f"store = {store}")
    assert "hunter2" not in str(refusal.value)

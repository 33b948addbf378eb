import itertools
import json
import os
import pickle
import random
import shutil
import sys
import time
import tracemalloc
from pathlib import Path

import pytest
from support import ROOT, python

from piggycron import Scheduler
from piggycron.tasks import delete_old_files

LONG_AGO = (1_000_000_000, 1_000_000_000)


def make(root, *names):
    """Files, or with a trailing slash folders, all with an old modification time."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).mkdir() if name.endswith("/") else (root / name).write_text("12345")
    for path in (root, *root.rglob("*")):
        os.utime(path, LONG_AGO, follow_symlinks=False)


def left(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


def sweep(root, **options):
    return delete_old_files(root, older_than="1 day", age_from="modified", **options)()


def test_old_files_go_and_the_result_counts_them(uploads):
    make(uploads, "a", "sub/b", "sub/new")
    (uploads / "sub/new").touch()
    assert str(sweep(uploads)) == "deleted 2 files (10 bytes), 0 errors"
    assert left(uploads) == ["sub", "sub/new"]


def test_a_fresh_upload_with_an_old_date_is_kept_and_the_result_says_why(uploads, monkeypatch):
    make(uploads, "unzipped/photo")
    cleanup = delete_old_files(uploads, older_than="1 day")
    assert 'kept 1 file that arrived lately with an old date (age_from="modified"' in str(cleanup())
    tomorrow = time.time() + 86401
    monkeypatch.setattr("time.time", lambda: tomorrow)
    assert cleanup().deleted == 1 and left(uploads) == []


def test_guard_files_special_files_and_stores_are_kept(uploads):
    kept = [".htaccess", ".git/config", "index.html", "a/index.php", "a/Web.config"]
    scheduler = Scheduler(uploads / "store")
    scheduler.add(print, every="1h")
    scheduler.run_due()
    os.mkfifo(uploads / "pipe")
    make(uploads, *kept)
    before = left(uploads)
    assert sweep(uploads).deleted == 0 and left(uploads) == before


def test_no_symlink_is_followed_or_deleted(uploads, tmp_path):
    make(tmp_path, "outside/file")
    (uploads / "to-folder").symlink_to(tmp_path / "outside")
    (uploads / "to-file").symlink_to(tmp_path / "outside/file")
    make(uploads)
    assert sweep(uploads).deleted == 0
    assert len(os.listdir(uploads)) == 2 and (tmp_path / "outside/file").exists()


def test_a_symlink_swapped_in_during_the_sweep_is_not_followed(uploads, tmp_path):
    make(tmp_path, "outside/x", "outside/y", *(f"uploads/{d}/{f}" for d in "abc" for f in "xy"))

    def swap(path):
        for name in "abc":
            if not (uploads / name).is_symlink():
                (uploads / name).rename(tmp_path / name)
                (uploads / name).symlink_to(tmp_path / "outside")

    assert sweep(uploads, keep=swap).errors == 0
    assert left(tmp_path / "outside") == ["x", "y"]


def test_the_sweep_stays_on_one_file_system(uploads, mount):
    mount(uploads / "mounted", "-t", "tmpfs", "tmpfs")
    make(uploads, "mounted/file", "file")
    assert sweep(uploads).errors == 0 and left(uploads) == ["mounted", "mounted/file"]


def test_a_folder_goes_only_if_empty_and_old_before_the_sweep(uploads):
    make(uploads, "old/", "emptied/deep/file", "touched/file")
    (uploads / "just-made").mkdir()
    os.utime(uploads / "touched")
    assert sweep(uploads).folders_removed == 3
    assert left(uploads) == ["just-made", "touched"]


@pytest.mark.parametrize(
    ("options", "deleted"),
    [
        ({"patterns": "*.tmp"}, "a.tmp keep/c.tmp keep/deep/d.tmp"),
        ({"patterns": ["keep/*.tmp", "b.*"]}, "b.PDF keep/c.tmp"),
        ({"patterns": ["keep/**/*.tmp"]}, "keep/c.tmp keep/deep/d.tmp"),
        ({"exclude": ["*.pdf", "deep/"]}, "a.tmp keep/c.tmp"),
        ({"exclude": "./keep/*"}, "a.tmp b.PDF"),
        ({"exclude": ["**/*.tmp"]}, "b.PDF"),
        ({"exclude": [".pdf", "uploads/keep/deep"]}, "a.tmp keep/c.tmp"),
        ({"patterns": ["keep/", "a*/"]}, "keep/c.tmp keep/deep/d.tmp"),
        ({"recursive": False}, "a.tmp b.PDF"),
        ({"keep": lambda path: path.is_file() and path.suffix == ".tmp"}, "b.PDF"),
    ],
)
def test_patterns_exclude_and_keep_choose_the_files(uploads, options, deleted):
    names = ["a.tmp", "b.PDF", "keep/c.tmp", "keep/deep/d.tmp"]
    make(uploads, *names)
    sweep(uploads, **options)
    assert [name for name in names if not (uploads / name).exists()] == deleted.split()


def test_a_file_is_kept_if_keep_fails_or_it_is_replaced_while_keep_thinks(uploads):
    make(uploads, "asked", "replaced")

    def keep(path):
        if path.name == "asked":
            raise ConnectionError("database is down")
        path.unlink()
        path.write_text("new upload")

    assert "'asked': kept, since keep= raised ConnectionError" in str(sweep(uploads, keep=keep))
    assert left(uploads) == ["asked", "replaced"]


def test_a_dry_run_changes_nothing_and_predicts_the_real_one(uploads):
    rng = random.Random(9)
    paths = {"/".join([*rng.choices("abc", k=rng.randrange(5)), f"{n}.f"]) for n in range(300)}
    make(uploads, *paths)
    for path in rng.sample(sorted(paths), 10):
        (uploads / path).touch()
    before, dry = left(uploads), sweep(uploads, dry_run=True)
    assert left(uploads) == before and str(dry).startswith("would delete 290 files")
    assert str(sweep(uploads)) == str(dry).replace("would delete", "deleted")


def test_vanishing_entries_and_odd_names_do_not_end_the_sweep(uploads):
    odd = ["new\nline", os.fsdecode(b"\xff\xfe"), "-rf", " ", "x" * 255]
    make(uploads, *odd, *(f"gone{n}/{m}" for n in range(5) for m in range(3)))

    def vanish(path):
        for number in range(5):
            shutil.rmtree(uploads / f"gone{number}", ignore_errors=True)

    assert sweep(uploads, keep=vanish).errors == 0 and left(uploads) == []


def test_a_very_deep_tree_is_reported_and_the_rest_is_swept(uploads):
    make(uploads, "/".join("d" * 300) + "/file", "shallow")
    result = sweep(uploads)
    assert (result.deleted, result.errors) == (1, 1) and "200 folders deep" in str(result)


def test_unreadable_and_undeletable_entries_are_reported(folder):
    make(folder, "closed/file", "fixed/file", "file")
    folder.chmod(0o777)
    (folder / "closed").chmod(0)
    (folder / "fixed").chmod(0o555)
    code = """
        import os, sys
        from piggycron.tasks import delete_old_files
        cleanup = delete_old_files(sys.argv[1], older_than="1d", age_from="modified")
        if os.geteuid() == 0:
            os.setuid(65534)
        print(cleanup())
    """
    done = python(code, folder)
    for name in ("closed", "fixed"):
        (folder / name).chmod(0o755)
    assert "deleted 1 file (5 bytes), 2 errors" in done.stdout
    assert "'fixed/file': Permission denied" in done.stderr


def test_a_sweep_stopped_after_every_leg_visits_each_file_once(uploads, scheduler, monkeypatch):
    monkeypatch.setattr("piggycron.tasks._cleanup._LEG_SECONDS", 0)
    names = [f"{a}/{b}/{n}" for a in "ab" for b in "cd" for n in range(4)]
    make(uploads, *names, "e/f/0")
    asked = []

    def keep(path):
        asked.append(path)
        task.pause()
        return int(path.name) % 2

    cleanup = delete_old_files(uploads, older_than="1d", age_from="modified", keep=keep)
    task = scheduler.add(cleanup, every="1h")
    while scheduler.run_due():
        task.resume()
    assert len(asked) == len(set(asked)) == 17 and len(task.history()) == 18
    assert task.history()[0].detail == "deleted 9 files (45 bytes) and 2 empty folders, 0 errors"


def test_memory_stays_flat_as_files_grow_in_number(uploads):
    peaks = []
    for count in (200, 20_000):
        for number in range(count):
            (uploads / str(number)).touch()
        time.sleep(0.02)
        cleanup = delete_old_files(uploads, older_than="1ms")
        tracemalloc.start()
        assert cleanup().deleted == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 50_000


def test_a_missing_folder_is_a_failed_run_that_names_it(scheduler, tmp_path):
    scheduler.add(delete_old_files(tmp_path / "typo", older_than="1d"), every="1h")
    [run] = scheduler.run_due()
    assert run.outcome == "failed" and str(tmp_path / "typo") in run.summary


@pytest.mark.parametrize(
    ("directory", "cause"),
    [
        ("", "empty"),
        (Path(""), "absolute"),
        ("uploads", "absolute"),
        (None, "must be a path"),
        ("/", "whole file system"),
        ("/tmp/..", "whole file system"),
        ("~", "home folder"),
        (sys.prefix, "virtual environment"),
        (ROOT / "tests", "app's code"),
        (Path(pytest.__file__).parent, "app's code"),
    ],
    ids=range(10),
)
def test_a_dangerous_folder_is_refused_at_declaration(directory, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        delete_old_files(directory, older_than="1d", dry_run=True)


def test_a_link_that_comes_to_point_at_code_is_refused_at_the_run(tmp_path):
    cleanup = delete_old_files(tmp_path / "link", older_than="1d", dry_run=True)
    (tmp_path / "link").symlink_to(ROOT / "tests")
    with pytest.raises(ValueError, match="app's code"):
        cleanup()


@pytest.mark.parametrize(
    "options",
    [
        {"older_than": "6m"},
        {"older_than": 30},
        {"age_from": "mtime"},
        {"patterns": []},
        {"exclude": "/srv/keep"},
        {"exclude": "*.pdf, *.doc"},
        {"exclude": "*.pdf *.doc"},
        {"exclude": "avatars,logos"},
        {"exclude": "avatars\\*"},
        {"exclude": None},
        {"patterns": ["*", "!*.pdf"]},
        {"patterns": ".tmp"},
        {"dry_run": "no"},
        {"keep": ["a"]},
    ],
)
def test_a_bad_option_is_refused_by_name(uploads, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        delete_old_files(uploads, **{"older_than": "1d", **options})


def test_old_files_in_a_folder_that_was_just_moved_in_are_kept(uploads, tmp_path, monkeypatch):
    for name in ("album/deep/photo", "uploads/busy/old"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    time.sleep(0.05)
    between = time.time()
    time.sleep(0.05)
    (tmp_path / "album").rename(uploads / "album")
    (uploads / "busy/new").touch()
    monkeypatch.setattr("time.time", lambda: between + 86400)
    result = delete_old_files(uploads, older_than="1 day")()
    assert (result.deleted, result.arrived_lately) == (0, 2)
    assert (uploads / "album/deep/photo").exists()
    assert (uploads / "busy/old").exists()  # it may have been moved in just before the album


def test_an_excluded_name_with_brackets_is_kept(uploads):
    make(uploads, "report[1].txt")
    assert sweep(uploads, exclude="report[1].txt").deleted == 0


def test_a_run_that_meets_errors_and_deletes_nothing_has_failed(uploads, scheduler, problems):
    make(uploads, "file")
    cleanup = delete_old_files(uploads, older_than="1d", age_from="modified", keep=lambda _: 1 / 0)
    scheduler.add(cleanup, every="1h")
    assert [run.outcome for run in scheduler.run_due()] == ["failed"]
    assert "deleted 0 files (0 bytes), 1 error" in str(problems[0])


@pytest.mark.parametrize("option", ["patterns", "exclude"])
@pytest.mark.parametrize(
    "globs",
    ["*" * 50_000, "*a" * 25_000, ["a"] * 50_000, ["*a" * 400] * 5000, itertools.repeat("a")],
    ids=range(5),
)
def test_endless_globs_are_refused_in_few_words(uploads, option, globs):
    with pytest.raises(ValueError, match=f"^{option}.{{0,60}} is too long.{{0,120}}$"):
        sweep(uploads, **{option: globs})


def test_a_keep_class_is_made_once_a_sweep_and_only_if_a_file_is_to_go(uploads):
    made = []

    class Wanted:
        def __init__(self):
            made.append(self)

        def __call__(self, path):
            return path.name == "a"

    sweep(uploads, keep=Wanted)
    make(uploads, "a", "b", "c")
    sweep(uploads, keep=Wanted)
    assert left(uploads) == ["a"]
    assert len(made) == 1


def test_every_file_stays_if_the_keep_class_cannot_be_made(uploads):
    class Wanted:
        def __init__(self):
            raise ConnectionError("database is down")

        def __call__(self, path):
            return False

    make(uploads, "a", "b")
    assert sweep(uploads, keep=Wanted).errors == 2
    assert left(uploads) == ["a", "b"]


def test_a_sweep_leaves_no_descriptor_open(uploads, tmp_path):
    make(uploads, "a/b/c", "a/d/e", "f")
    before = len(os.listdir("/dev/fd"))
    sweep(uploads, trash=tmp_path / "trash", trash_for="1ms", max_size="1 kB")
    assert len(os.listdir("/dev/fd")) == before


def test_a_result_can_be_compared_shown_pickled_and_printed_as_json(uploads):
    make(uploads, "file")
    result = sweep(uploads, dry_run=True)
    assert pickle.loads(pickle.dumps(result)) == result == sweep(uploads, dry_run=True)
    assert repr(result).startswith("CleanupResult(dry_run=True, deleted=1, bytes_freed=5,")
    options = ["--older-than", "1d", "--age-from", "modified", "--dry-run", "--json"]
    code = "import runpy; runpy.run_module('piggycron', run_name='__main__')"
    done = python(code, "cleanup", uploads, *options)
    assert json.loads(done.stdout) == vars(result)


def test_a_sweep_imports_no_dataclasses(uploads):
    code = """
        import sys
        from piggycron.tasks import delete_old_files
        delete_old_files(sys.argv[1], older_than="1d")()
        print("dataclasses" in sys.modules)
    """
    assert python(code, uploads).stdout == "False\n"

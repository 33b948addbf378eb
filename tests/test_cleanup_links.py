"""Files that have several paths."""

import glob
import os
import random
import re
import runpy
import tracemalloc
from itertools import pairwise, permutations
from pathlib import Path

import pytest
from sweeping import NEVER, by_date, files, plant, run_once


@pytest.fixture
def real(tmp_path, monkeypatch):
    """Reached as ~/www/uploads too, where www leads to a release and uploads out of that."""
    plant(tmp_path / "data/shared", "used", "tmp/orphan")
    (tmp_path / "releases/7").mkdir(parents=True)
    (tmp_path / "releases/7/uploads").symlink_to(tmp_path / "data/shared")
    (tmp_path / "home").mkdir()
    (tmp_path / "home/www").symlink_to(tmp_path / "releases/7")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "data/shared"


@pytest.fixture
def link(real, tmp_path):
    return tmp_path / "home/www/uploads"


SPELLINGS = ["data/shared", "releases/7/uploads", "home/www/uploads"]


@pytest.mark.parametrize("given", SPELLINGS)
@pytest.mark.parametrize("known", ["data/shared", "home/www/uploads"])
def test_keep_is_asked_under_the_path_that_the_site_knows(real, tmp_path, given, known):
    (site := tmp_path / "home/www/wsgi.py").write_text("sweep()")
    in_use = {tmp_path / known / "used"}
    runpy.run_path(str(site), {"sweep": by_date(tmp_path / given, keep=in_use.__contains__)})
    assert files(real) == ["used"]


def test_keep_is_asked_under_a_path_that_is_resolved_in_part(real, link, tmp_path):
    by_date(link, keep=lambda path: path == tmp_path / "releases/7/uploads/used")()
    assert files(real) == ["used"]


def test_keep_is_asked_under_a_link_in_the_home_folder(real, tmp_path):
    (tmp_path / "home/data").symlink_to(tmp_path / "data")
    result = by_date(real, keep=lambda path: path == tmp_path / "home/data/shared/used")()
    assert f"other paths to them, such as '{tmp_path}/home/data/shared/used'" in str(result)
    assert files(real) == ["used"]


def test_keep_is_asked_under_every_link_however_many(real, tmp_path):
    links = [tmp_path / f"home/site{number}" for number in range(20)]
    for number in range(3000):
        (tmp_path / f"home/{number}").touch()
    for link in links:
        link.symlink_to(real)
        plant(real, link.name)
    by_date(real, keep={link / link.name for link in links}.__contains__)()
    assert files(real) == sorted(link.name for link in links)


@pytest.mark.parametrize("form", ["name", "relative_to", "dict", "resolve"])
def test_a_keep_that_no_other_path_misleads_lets_files_go(real, link, form):
    keep = {
        "name": lambda path: path.name != "orphan",
        "relative_to": lambda path: str(path.relative_to(link)) == "used",
        "dict": {link / "used": True, link / "tmp/orphan": False}.__getitem__,
        "resolve": lambda path: not path.resolve().is_relative_to((link / "tmp").resolve()),
    }
    assert by_date(link, keep=keep[form])().errors == 0
    assert files(real) == ["used"]


@pytest.mark.parametrize(
    "rules", [{}, {"older_than": NEVER, "max_size": "20 B"}], ids=["age", "size"]
)
@pytest.mark.parametrize("form", ["mixed", "all but", "relpath"])
def test_a_keep_that_contradicts_itself_loses_no_file_and_fails_the_run(
    real, link, tmp_path, form, rules
):
    plant(real, "tmp/used", "tmp/orphan", "used")
    in_use = {real / "tmp/used"}
    keep = {
        "mixed": lambda path: path in in_use or not path.is_relative_to(link / "tmp"),
        "all but": lambda path: not path.is_relative_to(link / "tmp"),
        "relpath": lambda path: not os.path.relpath(path, link).startswith("tmp"),
    }
    run = run_once(tmp_path / "store", by_date(link, keep=keep[form], **rules))
    assert files(real) == ["tmp/orphan", "tmp/used", "used"]
    assert run.outcome == "failed"
    assert "call path.resolve() and compare with resolved paths" in run.summary
    result = by_date(link, keep=keep[form], dry_run=True, **rules)()
    assert re.search(rf"no to '{link}/(tmp/\w+)' and yes to '{real}/\1'", str(result))

    def mended(path):
        path = path.resolve()
        return path in in_use or not path.is_relative_to((link / "tmp").resolve())

    assert run_once(tmp_path / "store", by_date(link, keep=mended, **rules)).outcome == "ok"
    assert files(real) == ["tmp/used", "used"]


def test_a_file_stays_if_keep_fails_under_another_path(real, link):
    def keep(path):
        if path.is_relative_to(real):
            raise ConnectionError("database is down")

    assert by_date(link, keep=keep)().errors == 2
    assert files(real) == ["tmp/orphan", "used"]


@pytest.mark.parametrize(
    "rules", [{}, {"older_than": NEVER, "max_size": "10 B"}], ids=["age", "size"]
)
@pytest.mark.parametrize(
    "known",
    ["current/deep/page", "latest", ".links/site/deep/page", "all/site/deep/page", "top/latest"],
)
@pytest.mark.parametrize("top", ["data/shared", "home/www/uploads"])
def test_keep_is_asked_through_the_links_in_the_folder(real, link, tmp_path, top, known, rules):
    plant(real, "v2/deep/page", "v2/deep/other", "used", "tmp/orphan")
    (real / ".links").mkdir()
    links = {"current": "v2", "latest": "current/deep/page", ".links/site": "../v2"}
    for name, target in (links | {"all": ".links", "top": "."}).items():
        (real / name).symlink_to(target)
    assert by_date(link, keep={tmp_path / top / known}.__contains__, **rules)().errors == 0
    assert files(real) == ["latest", "v2/deep/page"]


@pytest.mark.parametrize(("target", "known"), [("tmp", "near/orphan"), ("tmp/orphan", "near")])
def test_keep_is_asked_through_a_link_from_the_home_folder_to_a_part(real, tmp_path, target, known):
    (tmp_path / "home/near").symlink_to(real / target)
    by_date(real, keep={tmp_path / "home" / known}.__contains__)()
    assert files(real) == ["tmp/orphan"]


@pytest.mark.parametrize("rule", ["keep", "exclude"])
def test_a_link_in_a_subfolder_counts_for_a_sweep_of_the_top_alone(real, rule):
    (real / "tmp/me").symlink_to("../used")
    rules = {"keep": {real / "tmp/me"}.__contains__} if rule == "keep" else {"exclude": "tmp"}
    assert by_date(real, recursive=False, **rules)().deleted == 0


def test_keep_hears_of_no_link_whose_file_is_not_about_to_go(real):
    (real / "young").touch()
    for name in ("young", "used", "nothing"):
        (real / f"to-{name}").symlink_to(name)
    by_date(real, keep=(asked := []).append)()
    assert sorted(asked) == [real / "tmp/orphan", real / "to-used", real / "used"]


@pytest.mark.parametrize("seed", range(20))
def test_a_file_stays_whichever_links_its_known_path_takes(uploads, seed):
    rng, folders = random.Random(seed), ["a", "a/b", "c", "c/d", "e"]
    plant(uploads, *(f"{folder}/file" for folder in folders))
    for number in range(10):
        (uploads / rng.choice(["", *folders]) / str(number)).symlink_to(
            uploads / rng.choice(folders)
        )
    path, passed = uploads, set()
    while steps := [
        step for step in sorted(path.iterdir()) if step.is_dir() and step.resolve() not in passed
    ]:
        passed.add((path := rng.choice(steps)).resolve())
    by_date(uploads, keep={path / "file"}.__contains__)()
    assert files(uploads) == [str((path / "file").resolve().relative_to(uploads))]


MESH, CHAIN = [*permutations(range(9), 2)], [*pairwise(range(1100))]


def link_folders(uploads, links):
    for folder, target in links:
        (uploads / str(folder)).mkdir(exist_ok=True)
        (uploads / str(folder) / f"to-{target}").symlink_to(uploads / str(target))
    plant(uploads, f"{target}/file")


@pytest.mark.parametrize(
    ("links", "rules"),
    [
        (MESH, {"exclude": ["*.pdf", "1/**/*.zip"]}),
        (CHAIN, {"exclude": ["*.pdf", "1/**/*.zip"]}),
        (CHAIN, {"keep": lambda path: not path.stat()}),
        (CHAIN, {"keep": lambda path: not path.is_file()}),
    ],
)
def test_folders_that_link_to_each_other_are_swept(uploads, links, rules):
    link_folders(uploads, links)
    (by_link := uploads.with_name("link")).symlink_to(uploads)  # which is one more on each path
    result = by_date(by_link, **rules)()
    assert (result.deleted, result.errors) == (1, 0)


def test_a_file_stays_if_it_has_too_many_paths_to_ask_keep_about(uploads):
    link_folders(uploads, MESH)
    plant(uploads, "plain/file")
    result = by_date(uploads, keep=lambda path: False)()
    assert (files(uploads), result.errors) == (["7/file"], 1)
    assert "symlinks that lead to each other give it over 10,000 paths" in result.first_errors[0]


@pytest.mark.parametrize("exclude", ["0", "to-1", "0/**/file", "0/" + "*/" * 30 + "**/to-1099"])
def test_exclude_keeps_a_file_at_the_end_of_any_chain_of_links(uploads, exclude):
    link_folders(uploads, CHAIN)
    plant(uploads, "other/file")
    by_date(uploads, exclude=exclude)()
    assert files(uploads) == ["1099/file"]


def test_keep_is_asked_under_the_longest_path_that_can_be_opened(uploads):
    link_folders(uploads, pairwise(range(33)))
    known = uploads.joinpath("0", *(f"to-{number}" for number in range(1, 33)), "file")
    by_date(uploads, keep={known}.__contains__)()
    assert known.exists()


@pytest.mark.parametrize(
    ("exclude", "left"),
    [
        ("media/avatars", ["avatars/me"]),
        ("avatars", ["avatars/me"]),
        ("media", []),
        (["media/avatars", "media", "./media"], ["avatars/me"]),
    ],
)
def test_exclude_matches_through_a_link_to_the_folder_itself(uploads, exclude, left):
    plant(uploads, "avatars/me", "other")
    (uploads / "media").symlink_to(".")
    (uploads / "avatars/up").symlink_to("..")
    by_date(uploads, exclude=exclude)()
    assert files(uploads) == left


def test_many_globs_that_span_folders_take_little_memory(uploads):
    plant(uploads, *(f"u{number}/a.png" for number in range(500)))
    (uploads / "link").symlink_to("u1")
    cleanup = by_date(uploads, exclude=[f"**/u{number}/*.jpg" for number in range(500)])
    tracemalloc.start()
    try:
        assert cleanup().deleted == 500
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(60))
def test_exclude_keeps_just_the_files_that_a_shell_would_reach(uploads, seed):
    rng, folders = random.Random(seed), ["a", "a/b", "c", "c/d", "e"]
    plant(uploads, *(everything := sorted(f"{folder}/file" for folder in folders)))
    for name in "uvwxyz":
        (uploads / rng.choice(["", *folders]) / name).symlink_to(uploads / rng.choice(folders))
    parts = [rng.choice(["*", "*", "[u-z]", "[a-e]", "[a-cw-z]"]) for _ in range(rng.randint(2, 7))]
    reached, ahead = set(), list(map(Path, glob.glob(os.path.join(uploads, *parts))))
    while ahead:
        if (path := ahead.pop().resolve()) not in reached:
            reached.add(path)
            ahead += path.iterdir() if path.is_dir() else ()
    by_date(uploads, exclude="/".join(parts))()
    assert files(uploads) == [name for name in everything if uploads / name in reached]


@pytest.mark.parametrize("rules", [{"keep": lambda path: False}, {"exclude": "*.pdf"}])
def test_a_link_that_vanishes_while_it_is_read_is_no_error(real, tmp_path, monkeypatch, rules):
    def readlink(path, readlink=os.readlink):
        if os.path.basename(path) == "passing":
            os.unlink(path)
        return readlink(path)

    for folder in (real, tmp_path / "home"):
        (folder / "passing").symlink_to(real / "used")
    monkeypatch.setattr("os.readlink", readlink)
    result = by_date(real, **rules)()
    assert (result.deleted, result.errors) == (2, 0)


def test_with_no_link_keep_is_asked_once_for_each_file(real):
    asked = []
    by_date(real, keep=asked.append)()
    assert sorted(asked) == [real / "tmp/orphan", real / "used"]


@pytest.mark.parametrize(
    "rules", [{}, {"older_than": NEVER, "max_size": "10 B"}], ids=["age", "size"]
)
@pytest.mark.parametrize("exclude", ["current", "site/current/*", "site/*/deep", "*.pdf"])
def test_exclude_keeps_what_it_matches_through_a_link(tmp_path, exclude, rules):
    plant(tmp_path, "v2/deep/page", "v1/deep/page")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/current").symlink_to("../v2")
    (tmp_path / "site/latest.pdf").symlink_to("current/deep/page")
    by_date(tmp_path, exclude=exclude, **rules)()
    assert files(tmp_path) == ["site/latest.pdf", "v2/deep/page"]


@pytest.mark.parametrize("exclude", ["avatars", "avatars/*", "current", "current/*.jpg"])
@pytest.mark.parametrize("to", ["file", "folder"])
def test_exclude_keeps_what_a_link_in_an_excluded_folder_leads_to(tmp_path, exclude, to):
    plant(tmp_path, "blobs/1/data", "blobs/2/data")
    (tmp_path / "avatars").mkdir()
    (tmp_path / "avatars/me.jpg").symlink_to("../blobs/1/data" if to == "file" else "../blobs/1")
    (tmp_path / "avatars/loop").symlink_to(".")
    (tmp_path / "current").symlink_to("avatars")
    by_date(tmp_path, exclude=exclude)()
    assert files(tmp_path / "blobs") == ["1/data"]


def test_an_empty_folder_stays_if_an_excluded_link_leads_to_it(tmp_path):
    for name in ("v1", "v2"):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (1e9, 1e9))
    (tmp_path / "current").symlink_to("v2")
    by_date(tmp_path, exclude="current")()
    assert sorted(os.listdir(tmp_path)) == ["current", "v2"]


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(("max_size", "taken", "size"), [(30, 0, 30), (20, 2, 20), (10, 3, 10)])
def test_a_file_with_two_names_counts_once(tmp_path, max_size, taken, size, dry_run):
    plant(tmp_path, "1", "2", "3")
    os.link(tmp_path / "1", tmp_path / "again")
    result = by_date(tmp_path, NEVER, max_size=f"{max_size} B", dry_run=dry_run)()
    assert (result.deleted, result.size) == (taken, size)


def test_no_name_goes_for_size_while_another_is_protected(tmp_path):
    plant(tmp_path, "1", "2", "3")
    os.link(tmp_path / "1", tmp_path / "1.pdf")
    by_date(tmp_path, NEVER, max_size="20 B", exclude="*.pdf")()
    assert files(tmp_path) == ["1", "1.pdf", "3"]

"""Files that have several paths."""

import os
import runpy

import pytest
from sweeping import by_date, files, plant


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
    assert f"keep= kept files by their paths under '{tmp_path}/home/data/shared'" in str(result)
    assert files(real) == ["used"]


@pytest.mark.parametrize("form", ["relative_to", "dict", "all but", "relpath"])
def test_a_keep_that_knows_only_the_given_path_still_lets_files_go(real, link, form):
    keep = {
        "relative_to": lambda path: str(path.relative_to(link)) == "used",
        "dict": {link / "used": True, link / "tmp/orphan": False}.__getitem__,
        "all but": lambda path: not path.is_relative_to(link / "tmp"),
        "relpath": lambda path: os.path.relpath(path, link) != "tmp/orphan",
    }
    assert by_date(link, keep=keep[form])().errors == 0
    assert files(real) == ["used"]


def test_a_file_stays_if_keep_fails_under_another_path(real, link):
    def keep(path):
        if path.is_relative_to(real):
            raise ConnectionError("database is down")

    assert by_date(link, keep=keep)().errors == 2
    assert files(real) == ["tmp/orphan", "used"]


def test_with_no_link_keep_is_asked_once_for_each_file(real):
    asked = []
    by_date(real, keep=asked.append)()
    assert sorted(asked) == [real / "tmp/orphan", real / "used"]

"""Globs that must not take what they were written to protect."""

from itertools import product
from unicodedata import normalize

import pytest
from sweeping import by_date, files, plant


@pytest.mark.parametrize("option", ["patterns", "exclude"])
@pytest.mark.parametrize(
    ("glob", "fix"), [("[^_]*", "[!...]"), ("[[:digit:]]*", "[0-9]"), ("[![:digit:]]*", "[0-9]")]
)
def test_a_shell_only_class_is_refused_with_what_to_write(tmp_path, option, glob, fix):
    with pytest.raises(ValueError, match=option) as refusal:
        by_date(tmp_path, **{option: glob})
    assert fix in str(refusal.value)


def test_an_extension_in_several_parts_is_excluded(tmp_path):
    plant(tmp_path, "a.pdf", "b.tar.gz", "c.db-wal", "d.gz")
    by_date(tmp_path, exclude=[".pdf", ".tar.gz", ".db-wal"])()
    assert files(tmp_path) == ["a.pdf", "b.tar.gz", "c.db-wal"]


@pytest.mark.parametrize("glob", ["Verträge", "Vertr?ge", "Verträge/März*", "Büro/Verträge"])
@pytest.mark.parametrize("forms", list(product(["NFC", "NFD"], repeat=3)), ids="-".join)
def test_an_excluded_name_is_kept_however_its_accents_are_written(tmp_path, glob, forms):
    root = tmp_path / normalize(forms[0], "Büro")
    plant(root, f"{normalize(forms[0], 'Verträge')}/{normalize(forms[1], 'März.pdf')}", "über")
    by_date(root, exclude=normalize(forms[2], glob))()
    assert [normalize("NFC", name) for name in files(root)] == ["Verträge/März.pdf"]


@pytest.mark.parametrize(
    ("exclude", "left"), [("current", ["logo.png"]), ("v2", ["logo.png"]), ("v3", [])]
)
def test_a_links_target_inside_the_folder_is_excluded_by_either_name(tmp_path, exclude, left):
    plant(tmp_path, "v2/logo.png")
    (tmp_path / "current").symlink_to("v2")
    by_date(tmp_path, exclude=exclude)()
    assert files(tmp_path / "v2") == left

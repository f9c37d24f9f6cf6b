"""Which files a folder or a glob names."""

import pytest

from recplug import InputError
from recplug.app.data.files.reader import find_files


def found(root, pattern=""):
    files, skipped = find_files(root / pattern)
    return [[str(path.relative_to(root)) for path in paths] for paths in (files, skipped)]


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize("pattern", ["", "*", "*/*.csv", "**/*.csv"])
def test_a_wildcard_does_not_enter_a_hidden_folder(tmp_path, pattern):
    make(tmp_path, "_logs/day/a.csv", "_logs/_temporary/a.csv")
    assert found(tmp_path / "_logs", pattern) == [["day/a.csv"], ["_temporary"]]


def test_a_pattern_may_ask_for_hidden_names(tmp_path):
    make(tmp_path, "_1/a.csv")
    assert found(tmp_path, "_*/a.csv") == [["_1/a.csv"], []]


@pytest.mark.parametrize("pattern", ["", "*/*.csv"])
def test_a_linked_file_is_read_once_under_its_own_name(tmp_path, pattern):
    make(tmp_path, "day_1/a.csv", "day_2/a.csv")
    (tmp_path / "current").symlink_to("day_2")
    assert found(tmp_path, pattern) == [["day_1/a.csv", "day_2/a.csv"], ["current/a.csv"]]


def test_a_loop_of_links_ends(tmp_path):
    make(tmp_path, "day/a.csv")
    (tmp_path / "day" / "up").symlink_to("..")
    assert found(tmp_path) == [["day/a.csv"], ["day/up"]]


@pytest.mark.parametrize(("pattern", "why"), [("v [2]", "names that start with"), ("v [2]/*", "in a glob are written")])
def test_finding_nothing_has_a_reason(tmp_path, pattern, why):
    make(tmp_path, "v [2]/_a.csv")
    with pytest.raises(InputError, match=f"found no data file .*{why}"):
        found(tmp_path, pattern)

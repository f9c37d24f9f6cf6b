import math
import re

import numpy as np
import pyarrow as pa
import pytest

from recplug import ConfigError, InputError
from recplug.app.data.dataset import SparseColumn
from recplug.app.data.ids import hash_ids
from tests.app.data.files import (
    CRITEO_HEADER,
    as_lists,
    content,
    criteo_rows,
    features,
    load,
    real_data,
    row_of,
    small_blocks,
    write_ratings_folder,
    write_rows,
)


def test_taking_bags():
    bags = SparseColumn(np.array([1, 2, 3, 4, 5, 6]), np.array([2, 0, 3, 1]))
    assert as_lists(bags.take(np.array([3, 1, 0, 2, 0]))) == [[6], [], [1, 2], [3, 4, 5], [1, 2]]
    assert as_lists(bags.take(np.array([], int))) == []


@pytest.mark.parametrize("rows", [1024, 99_991, 2**31 - 1])
def test_ids_hash_to_fnv1a(rows):
    published = {b"": 0xCBF29CE484222325, b"a": 0xAF63DC4C8601EC8C, b"foobar": 0x85944171F73967E8}
    ids = pa.array([b"sliced away", *published])[1:]
    assert hash_ids(ids, rows).tolist() == [(value ^ value >> 32) % rows for value in published.values()]


def test_synthetic_clicks_repeat_and_are_skewed_and_multi_hot():
    dataset = load("synthetic", samples=5000)
    assert content(dataset) == content(load("synthetic", samples=5000))
    assert "synthetic" in dataset.description
    assert np.bincount(dataset.samples.sparse["user"].ids).max() > 500
    assert set(dataset.samples.sparse["tags"].lengths) == set(range(7))


def test_criteo_values(tmp_path):
    rows = criteo_rows(20)
    rows[0][1:4] = ["", "-1", "260.0"]
    rows[0][14:16] = ["foobar", ""]
    samples = load("criteo", write_rows(tmp_path / "log", rows), hash_rows=1000).in_memory().samples
    assert samples.labels[:, 0].tolist() == [0, 1] * 10
    assert samples.dense[0, :3] == pytest.approx([0, -math.log(2), math.log(261)])
    assert [samples.sparse[name].ids[0] for name in ("C1", "C2")] == hash_ids(pa.array([b"foobar", b""]), 1000).tolist()


CRITEO_SPELLINGS = {
    "commas": lambda path, rows: write_rows(path, rows, ","),
    "header": lambda path, rows: write_rows(path, [CRITEO_HEADER, *rows]),
    "byte-order mark": lambda path, rows: write_rows(path, rows, encoding="utf-8-sig"),
    "marked header": lambda path, rows: write_rows(path, [CRITEO_HEADER, *rows], ",", encoding="utf-8-sig"),
    "reordered": lambda path, rows: write_rows(path, [row[::-1] for row in [CRITEO_HEADER, *rows]]),
    "quoted": lambda path, rows: write_rows(path, [[f'"{c}"' for c in row] for row in [CRITEO_HEADER, *rows]], ","),
    "id column and CRLF": lambda path, rows: write_rows(
        path, [["Id", "Label", *CRITEO_HEADER[1:]], *([n, *row] for n, row in enumerate(rows))], ",", "\r\n"
    ),
}


@pytest.mark.parametrize("spelling", CRITEO_SPELLINGS)
def test_criteo_spellings_read_alike(tmp_path, spelling):
    rows = criteo_rows(20)
    dataset = load("criteo", CRITEO_SPELLINGS[spelling](tmp_path / "other", rows))
    assert content(dataset) == content(load("criteo", write_rows(tmp_path / "plain", rows)))
    assert dataset.notes == ()


@pytest.mark.parametrize("ids", [range(1, 21), range(900, 700, -10)])
def test_a_leading_id_needs_no_header(tmp_path, ids):
    rows = criteo_rows(20)
    dataset = load("criteo", write_rows(tmp_path / "other", [[n, *row] for n, row in zip(ids, rows, strict=True)]))
    assert content(dataset) == content(load("criteo", write_rows(tmp_path / "plain", rows)))
    assert "taken for row ids" in dataset.notes[0]


def test_an_extra_column_that_may_be_anywhere_is_refused(tmp_path):
    path = write_rows(tmp_path / "log", [[*row, "x"] for row in criteo_rows(20)])
    with pytest.raises(InputError, match=r"line 1: 41 fields, expected 40; check data\.columns"):
        load("criteo", path)
    assert load("criteo", path, columns=[*CRITEO_HEADER, "more"]).stats.count == 20


def test_empty_lines_are_announced(tmp_path):
    rows = criteo_rows(20)
    dataset = load("criteo", write_rows(tmp_path / "log", [[], *rows[:5], [], *rows[5:], []]))
    assert dataset.stats.count == 20
    assert dataset.notes == (f"{tmp_path / 'log'}: empty lines skipped: 3",)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda row: row[:-1], "39 fields, expected 40"),
        (lambda row: [*row, "é"], "41 fields, expected 40"),
        (lambda row: ["2", *row[1:]], "label is '2'; expected 0 or 1"),
        (lambda row: ["", *row[1:]], "label is empty; expected a number"),
        (lambda row: [*row[:3], "many", *row[4:]], "I3 is 'many'; expected a number"),
        (lambda row: [*row[:3], "inf", *row[4:]], "I3 is 'inf'; expected a number"),
    ],
)
@pytest.mark.parametrize("line", [5, 90])
def test_a_bad_criteo_row_is_located(tmp_path, damage, message, line):
    lines = [CRITEO_HEADER, [], *criteo_rows(100)]
    lines[line - 1] = damage(lines[line - 1])
    path = write_rows(tmp_path / "log", lines)
    with small_blocks(), pytest.raises(InputError, match=re.escape(f"{path}, line {line}: {message}")):
        load("criteo", path)


def test_an_open_quote_does_not_swallow_rows(tmp_path):
    rows = criteo_rows(20)
    rows[3][-1] = '"open'
    with pytest.raises(InputError, match="line 4: field 40 has no closing quote"):
        load("criteo", write_rows(tmp_path / "log", rows, ","))
    rows[8][-1] = 'shut"'
    with pytest.raises(InputError, match=r"line 4: C26 .* closing quote"):
        load("criteo", write_rows(tmp_path / "log", rows, ","))
    # Tab-separated logs are often raw, with quotes that mean nothing.
    ids = features(load("criteo", write_rows(tmp_path / "log", rows)))[1]["C26"]
    assert ids == [[row_of(row[-1])] for row in rows]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no rows"),
        ([CRITEO_HEADER], "has no rows"),
        ([["text"]], "line 1: found no separator"),
        ([["just some text"]], "line 1: 3 fields, expected 40"),
        ([CRITEO_HEADER[:-1]], "line 1: the header has no column named 'C26'"),
        (criteo_rows(2), "the evaluation part has no samples"),
        (criteo_rows(20)[::2], "the training part has only the label 0"),
    ],
)
def test_an_unusable_criteo_file_is_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        load("criteo", write_rows(tmp_path / "log", rows))


@pytest.mark.parametrize("source", ["criteo", "ratings"])
def test_a_wrong_path_is_refused(tmp_path, source):
    with pytest.raises(ConfigError, match="give --data PATH"):
        load(source)
    with pytest.raises(InputError, match="No such file"):
        load(source, tmp_path / "absent")
    with pytest.raises(InputError, match=r"found no data file|has no ratings\.dat or ratings\.csv"):
        load(source, tmp_path)


@pytest.mark.parametrize(
    ("name", "rows", "clicks"),
    [("train_10k.tsv", 10_000, 2182), ("header_floats_200.csv", 200, 49), ("id_header_crlf_2k.csv", 1999, 418)],
)
def test_real_criteo_files(name, rows, clicks):
    samples = load("criteo", real_data(f"criteo/{name}")).in_memory().samples
    assert (len(samples), samples.labels.sum()) == (rows, clicks)


@pytest.mark.parametrize(
    ("suffix", "encoding", "stars"),
    [
        (".dat", "utf-8", [8, 7, 0, 10]),
        (".dat", "latin-1", [4, 3, 1, 5]),
        (".csv", "utf-8", [4.0, 3.5, 0.5, 5.0]),
        (".TSV", "utf-16", [8, 7, 0, 10]),
    ],
    ids=["MovieTweetings", "MovieLens dat", "MovieLens csv", "saved again"],
)
def test_ratings_formats(tmp_path, suffix, encoding, stars):
    ratings = list(zip([7, 7, 9, 9], [1, 2, 3, 1], stars, [40, 10, 30, 20], strict=True))
    movies = [(1, "Été, 2001 (1984) (1980)", "War|Drama"), (2, "Untitled", "Drama"), (3, "Trois: Été (2020)", "")]
    if suffix == ".csv":
        ratings.insert(0, ("userId", "movieId", "rating", "timestamp"))
        movies = [("movieId", "title", "genres"), *((m, f'"{t}"', g or "(no genres listed)") for m, t, g in movies)]
    for stem, rows in (("ratings", ratings), ("movies", movies)):
        write_rows(
            tmp_path / (stem + suffix), rows, {".csv": ",", ".dat": "::", ".TSV": "\t"}[suffix], "\r\n", encoding
        )
    dataset = load("ratings", tmp_path, eval_fraction=0.5)
    assert content(dataset) == (
        [0, 1, 0, 1],
        (
            [[0, 1], [-1, 0], [1, 0], [-1, 0]],
            {"user": [[0], [1], [1], [0]], "movie": [[1], [0], [2], [0]], "genres": [[0], [1, 0], [], [1, 0]]},
        ),
    )
    assert dataset.table_rows == {"user": 2, "movie": 3, "genres": 2}
    assert [list(rows) for rows in dataset.split(0.5)] == [[0, 1], [2, 3]]


def test_no_feature_depends_on_a_rating(tmp_path):
    before = load("ratings", write_ratings_folder(tmp_path))
    rows = [line.split("::") for line in (tmp_path / "ratings.dat").read_text().splitlines()]
    write_rows(tmp_path / "ratings.dat", [(u, m, 12 - int(stars), t) for u, m, stars, t in rows], "::")
    after = load("ratings", tmp_path)
    assert (after.samples.labels != before.samples.labels).all()
    assert features(after) == features(before)


def test_an_unknown_scale_needs_a_threshold(tmp_path):
    write_ratings_folder(tmp_path)
    write_rows(tmp_path / "ratings.dat", [(1, 1, 10 + 80 * (row % 2), row) for row in range(10)], "::")
    with pytest.raises(InputError, match=r"ratings\.dat, line 2: rating is '90'.*positive_rating"):
        load("ratings", tmp_path)
    assert load("ratings", tmp_path, positive_rating=50).samples.labels[:, 0].tolist() == [0, 1] * 5


def test_ratings_of_unlisted_movies_are_kept_and_announced(tmp_path):
    write_ratings_folder(tmp_path)
    write_rows(tmp_path / "movies.dat", [(0, "Film (1990)", "War"), (0, "Film (1990)", "Drama|War")], "::")
    dataset = load("ratings", tmp_path)
    assert len(dataset.samples) == 200
    assert as_lists(dataset.samples.sparse["genres"])[:2] == [[1, 0], []]
    assert dataset.notes[0].endswith("kept with no genre or year: 9")


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("ratings.dat", b"1::2::3", "line 201: 3 fields, expected 4"),
        ("ratings.dat", b"::2::3::4", "line 201: userId is empty"),
        ("ratings.dat", b"1::2::3::today", "line 201: timestamp is 'today'"),
        ("movies.dat", b"11::\xc9t\xe9 (1999)", "line 11: 2 fields, expected 3"),
    ],
)
def test_a_bad_ratings_row_is_located(tmp_path, name, line, message):
    with (write_ratings_folder(tmp_path) / name).open("ab") as file:
        file.write(line)
    with pytest.raises(InputError, match=re.escape(f"{name}, {message}")):
        load("ratings", tmp_path)


def test_real_movietweetings():
    folder = real_data("movietweetings-100k")
    dataset = load("ratings", folder)
    rows = sorted((line.split("::") for line in (folder / "ratings.dat").read_text().split()), key=lambda r: int(r[3]))
    assert dataset.samples.labels[:, 0].tolist() == [int(row[2]) >= 8 for row in rows]
    assert (dataset.samples.sparse["genres"].lengths == 0).sum() == 79
    assert dataset.notes == ()

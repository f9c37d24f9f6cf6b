"""Rows without their label: training says so, and scoring reads them with no column shifted."""

import pyarrow as pa
import pyarrow.parquet
import pytest

from recplug import InputError
from recplug.app.data.config import Data
from recplug.app.data.files.reader import Reader
from recplug.app.data.files.table import ReadOptions
from recplug.app.data.mapping import ColumnMapping
from tests.app.data.files import CRITEO_HEADER, criteo_rows, load, write_rows

MISSING = "the label seems to be missing, and `recplug predict` scores such rows"
CRITEO = ColumnMapping(Data(source="criteo"), labelled=False).options
RATINGS = ReadOptions(("user", "movie"), (), ("user", "movie", "rating", "time"), label="rating")


def read(path, options):
    with Reader([path], options) as reader:
        blocks = [[cells.fill_null("").to_pylist() for cells in rows.cells.values()] for rows in reader.blocks(0)]
    return [list(row) for block in blocks for row in zip(*block, strict=True)]


@pytest.mark.parametrize("form", ["no header", "header", "parquet", "json", "one column"])
def test_training_says_that_the_label_is_missing(tmp_path, form):
    path, keys = tmp_path / "log", {"label": "y", "ids": ["u"] if form == "one column" else ["u", "v"]}
    if form == "parquet":
        pyarrow.parquet.write_table(pa.table({"u": [1], "v": [2]}), path)
    else:
        texts = {"no header": "1,2\n", "header": "u,v\n1,2\n", "json": '{"u": 1, "v": 2}', "one column": "u\n1\n"}
        path.write_text(texts[form])
    with pytest.raises(InputError, match=MISSING):
        load("files", path, **keys, columns=["y", "u", "v"] if form == "no header" else None)


def test_one_short_row_is_not_blamed_on_the_label(tmp_path):
    rows = criteo_rows(20)
    with pytest.raises(InputError, match=f"line 1: 39 fields, expected 40; {MISSING}"):
        load("criteo", write_rows(tmp_path / "test", [row[1:] for row in rows]))
    with pytest.raises(InputError, match=r"line 21: 39 fields, expected 40$"):
        load("criteo", write_rows(tmp_path / "cut", [*rows, rows[0][:-1]]))


@pytest.mark.parametrize("count", [1, 2, 30])
@pytest.mark.parametrize("last", ["", "beef"])
@pytest.mark.parametrize("header", [False, True])
def test_criteo_rows_are_read_right_or_refused(tmp_path, count, last, header):
    rows = [[*row[:-1], last] for row in criteo_rows(count)]
    for label, row_id, end in ((n & 1, n >> 1 & 1, n >> 2) for n in range(8)):
        lines = [[60_000_000 + n] * row_id + row[1 - label :] + [""] * end for n, row in enumerate(rows)]
        path = write_rows(tmp_path / "log", [CRITEO_HEADER[1 - label :]] * header + lines)
        try:
            assert read(path, CRITEO) == [row[1:] for row in rows]
        except InputError:
            doubtful = (row_id and end) or (count == 1 and (row_id or end)) or (row_id and count == 2)
            assert doubtful or (not last and (row_id or end or (label and not header)))


@pytest.mark.parametrize(
    "text",
    ["5::70::9::1000\n3::80::2::1001\n", "5::70::1000\n3::80::1001\n", "5,70,1000,\n3,80,1001,\n"],
)
def test_a_label_in_the_middle_may_be_left_out(tmp_path, text):
    (path := tmp_path / "log").write_text(text)
    assert read(path, RATINGS) == [["5", "70"], ["3", "80"]]


@pytest.mark.parametrize(
    ("text", "columns"),
    [("1,5,70\n2,3,80\n3,3,90\n", "uvy"), ("1,5,\n0,3,\n", "yuv"), ("r7,a,b\nr2,c,d\n", "uvy")],
)
def test_rows_that_fit_two_ways_are_refused(tmp_path, text, columns):
    (path := tmp_path / "log").write_text(text)
    with pytest.raises(InputError, match=r"not clear whether they have the label.*give the file a header"):
        read(path, ReadOptions(("u", "v"), (), tuple(columns), label="y"))


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("User ID\nNew York\n7\n", None),
        ('"user_id"\r\n"New York"\r\n7', ("y", "user_id")),
        ("New York\n7\n", ("y", "user_id")),
        ("1,New York\n0,7\n", ("y", "user_id")),
        ("1;New York\n0;7\n", ("y", "user_id")),
    ],
)
def test_one_column_is_enough(tmp_path, text, columns):
    (path := tmp_path / "log").write_text(text)
    assert read(path, ReadOptions(("user_id",), (), columns, label="y")) == [["New York"], ["7"]]


def test_no_row_is_taken_for_a_title(tmp_path):
    options = ReadOptions(("u", "v"), (), ("y", "u", "v"), label="y")
    assert read(write_rows(tmp_path / "log", [["a", ""], ["b", "7"]]), options) == [["a", ""], ["b", "7"]]
    with pytest.raises(InputError, match="line 1: this row is above the header"):
        read(write_rows(tmp_path / "log", ["ab", "uv", "cd"]), options)


@pytest.mark.parametrize("start", [0, 1])
def test_a_title_as_wide_as_the_table_is_skipped(tmp_path, start):
    rows = criteo_rows(9)
    lines = [["Report"] + [""] * (39 - start), *(row[start:] for row in rows)]
    assert read(write_rows(tmp_path / "log", lines), CRITEO) == [row[1:] for row in rows]

"""A user's own log: the mapping of its columns, and the many ways in which it may be saved."""

import bz2
import csv
import decimal
import gzip
import io
import lzma
import math
import os
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from recplug import ConfigError, InputError
from recplug.app.data.config import Data
from recplug.app.data.files import records
from recplug.app.data.files.table import AMBIGUOUS, NOT_A_NUMBER, parse_column
from recplug.app.data.sources import load_dataset, open_source
from recplug.app.dlrm import run_folder
from recplug.app.dlrm.config import Job, load_job
from tests.app.data.files import as_lists, load, row_of, small_blocks

COUNTING_POOL = pa.proxy_memory_pool(pa.default_memory_pool())  # which has to outlive what it allocates
TOO_LONG = "which is longer than the 8,192 bytes that an id may have"
HEADER = ["clicked", "w", "price", "user_id", "city", "tags", "seconds", "remark"]
ROWS = [
    [
        n % 2,
        n % 3 / 2,
        "" if n % 7 == 0 else n * 100.5 - 600,
        2**70 + n % 5,
        ["Orléans", "260", "", "NA"][n % 4],
        "/".join(["x", "7", "ü"][: n % 4]),
        "" if n % 5 == 0 else n,
        ['said "no"', "a, b; c"][n % 2],
    ]
    for n in range(40)
]
MAPPING = {
    "label": "clicked",
    "weight": "w",
    "dense": {"price": {}, "w": {"transform": "raw"}},
    "ids": {"user": {"column": "user_id", "rows": 1000}, "city": {}},
    "multi_hot": {"tags": {"separator": "/"}},
    "twa": ["seconds"],
}
EXPECTED = {
    "labels": [row[0] for row in ROWS],
    "weights": [row[1] for row in ROWS],
    "dense": np.float32([[math.copysign(math.log1p(abs(row[2] or 0)), row[2] or 0), row[1]] for row in ROWS]),
    "user": [[row_of(row[3], 1000)] for row in ROWS],
    "city": [[row_of(row[4])] for row in ROWS],
    "tags": [[row_of(tag) for tag in row[5].split("/") if tag] for row in ROWS],
    "seconds": [row[6] or math.nan for row in ROWS],
}


def as_text(rows=(HEADER, *ROWS), separator=",", newline="\n", **options):
    csv.writer(out := io.StringIO(), delimiter=separator, lineterminator=newline, **options).writerows(rows)
    return out.getvalue()


def changed(column, change, rows=ROWS):
    place = HEADER.index(column)
    return [HEADER, *([*row[:place], change(row[place]), *row[place + 1 :]] for row in rows)]


def as_parquet(rows=ROWS, **types):
    cells = {name: [None if row[place] == "" else row[place] for row in rows] for place, name in enumerate(HEADER)}
    cells["user_id"] = [decimal.Decimal(each) for each in cells["user_id"]]
    cells["tags"] = [each and each.split("/") for each in cells["tags"]]
    table = pa.table(cells)
    for name, kind in types.items():
        table = table.set_column(HEADER.index(name), name.upper(), table[name].cast(kind))
    pyarrow.parquet.write_table(table, out := io.BytesIO(), row_group_size=25)
    return out.getvalue()


def read(tmp_path, data, **keys):
    (tmp_path / "log").write_bytes(data.encode() if isinstance(data, str) else data)
    with small_blocks():
        dataset = load("files", tmp_path / "log", **MAPPING | keys)
        return dataset.in_memory()


def assert_is_the_log(dataset):
    samples = dataset.in_memory().samples
    found = {"labels": samples.labels[:, 0], "weights": samples.weights, "dense": samples.dense, **samples.twa}
    np.testing.assert_equal(found | {name: as_lists(bags) for name, bags in samples.sparse.items()}, EXPECTED)


CLEAN = as_text()
LINES = CLEAN.splitlines(keepends=True)
SAME = {
    "clean": CLEAN,
    **{f"separated by {each!r}": as_text(separator=each) for each in "\t;| "},
    "spaces after commas": as_text(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "all quoted": as_text(quoting=csv.QUOTE_ALL),
    "CRLF": as_text(newline="\r\n"),
    "CR": as_text(newline="\r"),
    "no last line end": CLEAN.rstrip(),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le")},
    "split accents": unicodedata.normalize("NFD", CLEAN),
    **{packer.__name__: packer.compress(CLEAN.encode()) for packer in (gzip, bz2, lzma)},
    "Zstandard": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "a first word that starts as bzip2 does": as_text([["BZh91", *HEADER], *(["", *row] for row in ROWS)]),
    "gzip of UTF-16, in two members": b"".join(
        map(gzip.compress, (CLEAN.encode("utf-16")[:501], CLEAN.encode("utf-16")[501:]))
    ),
    "header's spelling": as_text([[name.title().replace("_", " ") + " " for name in HEADER], *ROWS]),
    "reordered": as_text(row[::-1] for row in (HEADER, *ROWS)),
    "leading id": as_text([["", *HEADER], *([n, *row] for n, row in enumerate(ROWS))]),
    "trailing separators": as_text([*row, ""] for row in (HEADER, *ROWS)),
    "260.0 as an id": as_text(changed("city", lambda city: city.replace("260", "260.0"))),
    "1.0 as a label": as_text(changed("clicked", float)),
    "True as a label": as_text(changed("clicked", bool)),
    "exponents": as_text(changed("price", lambda price: price and f"{price:.6E}")),
    "thousands": as_text(changed("price", lambda price: price and f"{price:,}")),
    "t as a label": as_text(changed("clicked", lambda clicked: "ft"[clicked])),
    "Parquet": as_parquet(),
    "Parquet of other types": as_parquet(
        clicked=pa.bool_(),
        price=pa.float32(),
        user_id=pa.large_string(),
        city=pa.dictionary(pa.int8(), pa.string()),
        tags=pa.large_list(pa.binary()),
        seconds=pa.string(),
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_a_log_reads_alike_however_it_is_saved(tmp_path, name):
    assert_is_the_log(dataset := read(tmp_path, SAME[name]))
    assert dataset.notes == ()


ANNOUNCED = {
    "lines above the table skipped: 2": f"Clicks, by city\nsep=,\n{CLEAN}",
    "empty lines skipped: 5": "".join(["\n", *LINES[:9], " \n", ",,,\n", *LINES[9:], "\n,,,,,,,\n"]),
    "repeated headers skipped: 1": "".join([*LINES[:20], "\ufeff", LINES[0], *LINES[20:]]),
    "rows with a line break inside quotes: 40": as_text(changed("remark", lambda _: "\n1,1,1,1,1,1,1,1" * 3)),
    "cells such as NA or NaN, read as empty: 6": as_text(changed("price", lambda price: price or "NA")),
    "files taken to have a decimal comma: 1": as_text(changed("price", lambda price: price and f"{price:_}"), ";")
    .replace(".", ",")
    .replace("_", "."),
    "lines above the table skipped: 1": f"-- SELECT day, {', '.join(HEADER)}, hour FROM clicks\n{CLEAN}",
    "lines above the table skipped: 3": f"Übersicht\nof\nclicks\n{CLEAN}".encode("utf-16-le"),
    "separators that end each row ignored: 1": as_text([HEADER, *([*row, ""] for row in ROWS)]),
    "unnamed first columns, taken for row ids and ignored: 1": as_text(
        [HEADER, *([n, *row] for n, row in enumerate(ROWS))]
    ),
}


@pytest.mark.parametrize("note", ANNOUNCED)
def test_what_is_skipped_or_guessed_is_announced(tmp_path, note):
    assert_is_the_log(dataset := read(tmp_path, ANNOUNCED[note]))
    assert dataset.notes == (f"{tmp_path / 'log'}: {note}",)


@pytest.mark.parametrize(
    "data", [as_text(ROWS), "Clicks\n\n" + as_text(ROWS, ";"), CLEAN], ids=["bare", "title", "header"]
)
def test_the_header_is_optional_once_the_columns_are_listed(tmp_path, data):
    assert_is_the_log(read(tmp_path, data, columns=HEADER))


def test_a_separator_of_ones_own_and_lists_as_pandas_writes_them(tmp_path):
    data = as_text(changed("tags", lambda tags: str(tags.split("/") if tags else [])), "~")
    assert_is_the_log(read(tmp_path, data, separator="~", multi_hot={"tags": {"separator": ","}}))


@pytest.mark.parametrize("kind", [pa.int16(), pa.uint64(), pa.float64(), pa.string()])
def test_an_integer_id_hashes_as_its_digits(tmp_path, kind):
    dataset = read(
        tmp_path, as_parquet(seconds=kind), ids=["seconds"], multi_hot={"bag": {"column": "seconds", "separator": " "}}
    )
    assert as_lists(dataset.samples.sparse["seconds"]) == [[row_of(row[6])] for row in ROWS]
    assert as_lists(dataset.samples.sparse["bag"]) == [[row_of(row[6])] if row[6] else [] for row in ROWS]


def test_a_threshold_and_verbatim_ids(tmp_path):
    data = as_text(changed("city", lambda _: "1.0"))
    samples = read(
        tmp_path, data, label="w", label_threshold=1, dense=[], ids="city", verbatim=True, weight=None
    ).samples
    assert samples.labels[:, 0].tolist() == [row[1] >= 1 for row in ROWS]
    assert set(samples.sparse["city"].ids) == {row_of("1.0")}
    assert samples.dense.tolist() == [[0]] * 40


@pytest.mark.parametrize("pattern", ["", "day_*", "**/*"])
def test_files_are_read_in_natural_order_whatever_their_formats(tmp_path, pattern):
    (tmp_path / "day_10").mkdir()
    (tmp_path / "day_1.csv").write_text(as_text([HEADER, *ROWS[:10]]))
    (tmp_path / "day_2.gz").write_bytes(gzip.compress(as_text([HEADER, *ROWS[10:20]], "\t").encode()))
    (tmp_path / "day_3").write_bytes(bz2.compress(b""))
    (tmp_path / "day_10" / "part-0").write_bytes(as_parquet(ROWS[20:]))
    (tmp_path / "day_10" / "_SUCCESS").write_text("done")
    assert_is_the_log(dataset := load("files", tmp_path / pattern, **MAPPING))
    assert dataset.description.startswith("40 rows from 4 files")
    assert dataset.notes == (
        f"{tmp_path}/day_10/_SUCCESS: hidden files or folders skipped: 1",
        f"{tmp_path}/day_3: files with no rows: 1",
    )


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("clicked", "4", "clicked is '4'; expected 0 or 1; set data.label_threshold"),
        ("w", "-1", "w is '-1'; expected a weight of 0 or more"),
        ("w", "", "w is empty; expected a number"),
        ("price", "#DIV/0!", "price is '#DIV/0!'; expected a number"),
        ("price", "-inf", "price is '-inf'; expected a number"),
        ("price", "1,5", "price is '1,5'; expected a number"),
        ("user_id", "1.18059E+21", "user_id is '1.18059E+21', which has lost digits"),
        ("city", "a\nb", "city is 'a\\nb', which runs over a line's end"),
        ("city", "a" + "\u0301\u0316" * 20_000, "city is 'a" + "\u0301\u0316" * 19 + f"\u0301...', {TOO_LONG}"),
        ("tags", "x/" + "y" * 8193, f"tags is '{'y' * 40}...', {TOO_LONG}"),
        ("price", "1" * 80_000 + "x", f"price is '{'1' * 40}...'; expected a number"),
        ("tags", "x/" * 100_001, "tags has 100,001 ids, and a bag may have 100,000"),
    ],
    ids=lambda value: value[:12],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_bad_cell_is_located(tmp_path, column, cell, message, pack):
    before = changed("remark", lambda _: "two\nlines", ROWS[:30])
    data = as_text([*before, changed(column, lambda _: cell)[1], *ROWS])
    with pytest.raises(InputError, match=re.escape(f"log, line 62: {message}")):
        read(tmp_path, pack(data.encode()))


BROKEN = {
    "log, line 1: the header has no column named 'user_id'; did you mean 'user_ids'?": CLEAN.replace(
        "user_id", "user_ids"
    ),
    "log, line 1: the header has 2 columns named 'city'": CLEAN.replace("remark", "city"),
    "if it has no header, list all its columns as data.columns": as_text(ROWS),
    "log, line 1: this row is above the header, at line 2": LINES[1] + CLEAN,
    "log, line 42: 2 fields, expected 8": CLEAN + "Total,20\n",
    "log, line 2: price is '1.234'; expected a clear decimal mark; set data.decimal": as_text(
        changed("price", lambda _: "1.234", [[row[0], 1, *row[2:]] for row in ROWS]), ";"
    ),
    "log, line 2: price is '7.382'; expected a clear decimal mark": as_text(
        changed("price", lambda _: "7.382", [[row[0], 1, *row[2:]] for row in ROWS]), "\t"
    ),
    "log, line 42: the row is longer than 8,388,608 bytes": CLEAN + "x" * (records.MAX_LINE_BYTES + 1) + "\n" + CLEAN,
    "log, line 1: the row is longer than 8,388,608 bytes": "x," * records.MAX_LINE_BYTES,
    "log starts with more than 8,388,608 bytes of empty lines": gzip.compress(b"\n" * 2**25, 1),
    "the file is damaged or cut short": gzip.compress(CLEAN.encode())[:-20],
    "log: the file is damaged or cut short": gzip.compress(b"")[:10] + b"\xff" * 50,
    "the file is damaged or cut short: Parquet magic bytes": as_parquet()[:-20],
    'line 3: 9 fields, expected 8; a quote inside quotes has to be doubled, and not written as \\"': CLEAN.replace(
        "a, b; c", 'a \\"b\\" c, d'
    ),
    "line 2: 9 fields, expected 8; if each row has one more than the header, give that column a name": as_text(
        [HEADER[::-1], *([7 * n, *row[::-1]] for n, row in enumerate(ROWS))]
    ),
    "line 2: 9 fields, expected 8; if each": as_text(
        [["id", *HEADER[:-1]], *([n, row[0], *row[:-1]] for n, row in enumerate(ROWS))]
    ),
    "line 1: spaces align the columns": "  ".join(HEADER) + "\n" + "  ".join("1" * 8),
    "is not text or Parquet": b"PK\x03\x04" + CLEAN.encode(),
    "log, row 1: user_id is '1.1805916207174113e+21', which has lost digits": as_parquet(user_id=pa.float64()),
    "log: column 'seconds' holds timestamp": as_parquet(seconds=pa.timestamp("ms")),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_or_ambiguous_file_is_named(tmp_path, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path, BROKEN[message])


@pytest.mark.parametrize("packer", [gzip, bz2, lzma, None])
@pytest.mark.parametrize("name", ["log.gz", "log.bz2", "log.zst", "log.parquet"])
def test_a_name_does_not_decide_how_a_file_is_read(tmp_path, packer, name):
    (tmp_path / name).write_bytes(packer.compress(CLEAN.encode()) if packer else CLEAN.encode())
    assert_is_the_log(load("files", tmp_path / name, **MAPPING))


@pytest.mark.parametrize("pack", [bz2.compress, lzma.compress, lambda data: pa.compress(data, "zstd", asbytes=True)])
@pytest.mark.parametrize("rest", [b"", b"\xff" * 2000], ids=["cut", "overwritten"])
def test_every_decompressors_error_is_named(tmp_path, pack, rest):
    with pytest.raises(InputError, match="the file is damaged or cut short"):
        read(tmp_path, pack(CLEAN.encode())[:20] + rest)


def test_bags_and_single_ids_are_not_mixed_up(tmp_path):
    with pytest.raises(InputError, match="line 3: tags is 'x'; expected a list; to read text, give the column's `sep"):
        read(tmp_path, CLEAN, multi_hot=["tags"])
    with pytest.raises(InputError, match=r"'tags' holds lists; move it to data\.multi_hot"):
        read(tmp_path, as_parquet(), ids=["tags"], multi_hot={})


@pytest.mark.parametrize("name", ["day_2 (1).csv", "Copy of day_2.csv", "old/day_2.parquet"])
def test_a_copy_of_a_file_is_read_once_in_the_originals_place(tmp_path, name):
    (tmp_path / "old").mkdir()
    (tmp_path / "day_1.csv").write_text(as_text([HEADER, *ROWS[:20]]))
    (tmp_path / "day_2.csv").write_text(text := as_text([HEADER, *ROWS[20:]]))
    (tmp_path / name).write_bytes(as_parquet(ROWS[20:]) if "parquet" in name else text.encode())
    assert_is_the_log(dataset := load("files", tmp_path, **MAPPING))
    assert dataset.description.startswith("40 rows from 2 files")
    assert dataset.notes == (f"{tmp_path / name}: copies of a file that is read under another name skipped: 1",)


def test_small_files_with_equal_samples_are_copies_only_with_equal_bytes(tmp_path):
    for name, time in {"a": 1, "b": 2, "b copy": 2}.items():
        (tmp_path / name).write_text(f"y,user,time\n0,u,{time}\n1,v,{time}\n")
    assert load("files", tmp_path, label="y", ids="user", eval_fraction=0).stats.count == 4


@pytest.mark.parametrize("held_out", ["logs/val", "copy.parquet"])
def test_what_is_at_eval_path_is_left_out_of_training(tmp_path, held_out):
    (tmp_path / "logs/val").mkdir(parents=True)
    (tmp_path / "logs/day.csv").write_text(CLEAN)
    (tmp_path / "logs/val/day.csv").write_text(as_text([HEADER, *ROWS[:25:-1]]))
    (tmp_path / "copy.parquet").write_bytes(as_parquet(ROWS[:25:-1]))
    assert_is_the_log(dataset := load("files", tmp_path / "logs", eval_path=tmp_path / held_out, **MAPPING))
    assert dataset.validation.stats.count == 14
    with pytest.raises(InputError, match=r"all the samples at \S* are also at data\.eval_path"):
        load("files", tmp_path / "logs/val", eval_path=tmp_path / held_out, **MAPPING)


@pytest.mark.parametrize("shape", ["text", "list", "late list"])
def test_a_long_id_that_parquet_stores_once_is_refused_in_little_memory(tmp_path, shape):
    long = pa.DictionaryArray.from_arrays(np.zeros(2000, np.int32), ["x" * 2**20])
    empty = 300 * (shape == "late list")
    cells = long if shape == "text" else pa.ListArray.from_arrays([*[0] * empty, *range(2001)], long)
    table = pa.table({"y": np.arange(len(cells)) % 2, "u": cells})
    pyarrow.parquet.write_table(table, tmp_path / "log", store_schema=False, dictionary_pagesize_limit=2**22)
    usual = pa.default_memory_pool()
    pa.set_memory_pool(COUNTING_POOL)
    try:
        with pytest.raises(InputError, match=f"row {empty + 1}: u is .*{TOO_LONG}"):
            load("files", tmp_path / "log", label="y", **{"ids" if shape == "text" else "multi_hot": "u"})
    finally:
        pa.set_memory_pool(usual)
    assert 2**20 < COUNTING_POOL.max_memory() < 2**29  # all the rows would take 2 GB


@pytest.mark.parametrize("row", ["{},u\n", '{{"y": {}, "u": "u"}}\n'], ids=["csv", "json"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_millions_of_empty_lines_are_passed_in_a_few_blocks(tmp_path, row, end):
    rows, empty = row.format(0) + row.format(1), end * 3_000_000
    (path := tmp_path / "log").write_bytes(gzip.compress(f"{rows}{empty}{rows}{empty}".encode(), 1))
    keys = {"label": "y", "ids": "u", "columns": ["y", "u"], "eval_fraction": 0}
    dataset = load("files", path, **keys)
    assert (dataset.stats.count, dataset.notes) == (4, (f"{path}: empty lines skipped: 6,000,000",))
    with open_source(Data(source="files", path=path, **keys)).reader() as reader:
        lines = [block.lines.tolist() for block in reader.blocks(0)]
    assert len(lines) < 15 and list(filter(None, lines)) == [[1, 2], [3_000_003, 3_000_004]]


def test_a_wrong_separator_is_named(tmp_path):
    data = as_text(changed("tags", lambda tags: tags.replace("/", "|")))
    with pytest.raises(InputError, match=re.escape("no bag of tags has its separator '\\t', but 'x|7' has '|'")):
        read(tmp_path, data, multi_hot={"tags": {"separator": "TAB"}})
    assert read(tmp_path, data, verbatim=True).samples.sparse["tags"].lengths.max() == 1
    settled = read(tmp_path, data + LINES[-1])  # one bag has the separator, so the others' bars belong to their ids
    assert settled.samples.sparse["tags"].lengths[-2:].tolist() == [1, 3]
    with pytest.raises(InputError, match=r"parted by data\.separator ';'"):
        read(tmp_path, CLEAN, separator="semicolon")


def test_a_bags_separator_is_not_taken_for_the_files(tmp_path):
    (tmp_path / "log").write_text("0,a|b|c\n1,a|b|c\n" * 5)
    keys = {"label": "y", "multi_hot": {"tags": {"separator": "|"}}, "columns": ["y", "tags"]}
    assert load("files", tmp_path / "log", **keys).in_memory().samples.sparse["tags"].lengths.tolist() == [3] * 10


def test_a_path_that_names_no_user_is_only_missing():
    with pytest.raises(InputError, match="cannot read ~no-such-user/logs: No such file"):
        load("files", "~no-such-user/logs", **MAPPING)


def test_too_many_synthetic_samples_are_refused():
    with pytest.raises(ConfigError, match="memory cannot hold so many"):
        load("synthetic", samples=10**15)


def test_one_column_is_not_taken_for_two(tmp_path):
    with pytest.raises(InputError, match="one column for both 'clicked' and 'Clicked'"):
        read(tmp_path, CLEAN, dense=["Clicked"])


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_last_separator_is_told_from_a_row_id_by_the_label(tmp_path, count):
    def head(text):
        (tmp_path / "log").write_text(text)
        return open_source(Data(source="files", path=tmp_path / "log", label="y", ids="user")).head(9).samples

    samples = head("n,y,user\n" + "".join(f"{n},1,u{n},\n" for n in range(count)))
    assert as_lists(samples.sparse["user"]) == [[row_of(f"u{n}")] for n in range(count)]
    with pytest.raises(InputError, match="line 2: 4 fields, expected 3"):  # either reading has labels
        head("n,y,user\n" + "".join(f"{n},1,0,\n" for n in range(count + 2)))


def test_a_sparse_first_row_without_a_header_is_no_title(tmp_path):
    samples = read(tmp_path, "true,,,,a,,,\n" + as_text(ROWS), columns=HEADER, weight=None).samples
    assert len(samples) == 41


def test_unused_parquet_columns_may_be_of_any_type(tmp_path):
    table = pyarrow.parquet.read_table(io.BytesIO(as_parquet()))
    pyarrow.parquet.write_table(table.append_column("key", pa.array([bytes(16)] * 40, pa.uuid())), out := io.BytesIO())
    assert_is_the_log(read(tmp_path, out.getvalue()))


@pytest.mark.parametrize(
    ("data", "keys", "differs"),
    [
        (CLEAN, {"dense": ["w", "price"]}, "data.dense"),
        (as_text(changed("price", lambda price: 1)), {}, "samples"),
        (CLEAN.replace(",x,", ",x/x,", 1).replace(",x/7,", ",7,", 1), {}, "samples"),
    ],
    ids=["other columns", "other numbers", "the same ids in other bags"],
)
def test_a_run_resumes_only_on_the_same_samples(tmp_path, data, keys, differs):
    def claim(data, **keys):
        (tmp_path / "log").write_text(data)
        job = Job(data=Data(source="files", path=tmp_path / "log", **MAPPING | keys))
        run_folder.claim(tmp_path, run_folder.identity(job, load_dataset(job.data), "train"))

    claim(CLEAN)
    claim(as_text(separator="\t"))
    with pytest.raises(ConfigError, match=f"another job, whose {differs} is"):
        claim(data, **keys)


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="is a pipe"):
        load("files", tmp_path / "pipe", **MAPPING)


@pytest.mark.parametrize(
    ("cell", "by_mark"),
    [
        ("1.234", [1.234, 1234, 1.234, AMBIGUOUS]),
        ("1,234", [1234, 1.234, AMBIGUOUS, AMBIGUOUS]),
        ("0,125", [NOT_A_NUMBER, 0.125, AMBIGUOUS, 0.125]),
        ("\N{MINUS SIGN}1\N{NO-BREAK SPACE}234", [-1234] * 4),
        ("1_0", [NOT_A_NUMBER] * 4),
    ],
)
def test_a_number_is_read_by_its_files_decimal_mark(cell, by_mark):
    assert [parse_column(pa.array([cell]), mark)[0] for mark in (".", ",", "plain", "open")] == by_mark


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.separator=''", "is empty; put a value such as | or > in quotes"),
        ("data={source: criteo, path: [a, b]}", "a folder or a glob names several files"),
        ("data.label=", "needs a `label` column"),
        ("data.ids=[]", "at least one under `ids` or `multi_hot`"),
        ("data.ids=[a, a]", "'a' is listed twice"),
        ("data.multi_hot=[user]", "'user' is under both"),
        ("data.dense=[click]", "the label 'click' is also a feature"),
        ("data.twa=[loss]", "write NAME: {column: loss}"),
        ("data.source=criteo", "`label` needs `source: files`"),
        ("metrics.twa.a.tensor=secs", "'secs' is neither a sample's own tensor nor a column under data.twa"),
    ],
)
def test_a_mapping_that_makes_no_samples_is_refused(override, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load_job(overrides=["data={source: files, label: click, ids: [user]}", override])


def test_names_stay_as_written():
    data = load_job(overrides=["data={source: files, label: no, ids: 5, dense: [1.50, 007, on, Ad-Id]}"]).data
    assert (data.labels, list(data.ids), list(data.dense)) == (["no"], ["5"], ["1.50", "007", "on", "Ad-Id"])

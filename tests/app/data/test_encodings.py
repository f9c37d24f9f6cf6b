"""Text in any encoding gives the ids of its characters, and none is guessed."""

import gzip
import json
import re

import pyarrow as pa
import pyarrow.parquet
import pytest

from recplug import ConfigError, InputError
from recplug.app.data.config import Data
from recplug.app.data.sources import load_dataset
from recplug.app.dlrm import run_folder
from recplug.app.dlrm.config import Job, load_job
from tests.app.data.files import load, row_of, small_blocks, write_ratings_folder, write_rows

# In Shift-JIS the second byte of ポ is `|`, and that of 表 is a backslash.
JAPANESE = ["東京", "ポスト", "表", "大阪"] * 50


def as_text(ids, name="id", separator=","):
    return f"y{separator}{name}\n" + "".join(f"{n % 2}{separator}{each}\n" for n, each in enumerate(ids))


def as_parquet(cells):
    table = pa.table({"y": [n % 2 for n in range(len(cells))], "id": cells})
    pyarrow.parquet.write_table(table, out := pa.BufferOutputStream())
    return out.getvalue().to_pybytes()


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The table rows of a log's ids, and its notes."""
    monkeypatch.chdir(tmp_path)

    def read(data, name="id", **keys):
        (tmp_path / "log").write_bytes(data)
        with small_blocks():
            dataset = load("files", "log", label="y", ids=[name], **keys).in_memory()
        return dataset.samples.sparse[name].ids.tolist(), dataset.notes

    return read


def rows_of(ids):
    return list(map(row_of, ids))


@pytest.mark.parametrize("encoding", ["Shift-JIS", "cp932", "euc_jp", "iso2022_jp", "gb18030", "utf-8", "utf-16-le"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_is_read_in_the_given_encoding(read, encoding, pack):
    data = pack(as_text(JAPANESE, "都市", "|").encode(encoding))
    assert read(data, "都市", encoding=encoding) == (rows_of(JAPANESE), ())


@pytest.mark.parametrize(("saved", "given"), [("utf-8-sig", "utf8"), ("utf-8", "utf-8-sig"), ("utf-16-be", "utf-16")])
def test_a_byte_order_mark_need_not_be_named(read, saved, given):
    assert read(as_text(JAPANESE).encode(saved), encoding=given) == (rows_of(JAPANESE), ())


@pytest.mark.parametrize(("word", "encoding"), [("東京", "shift_jis"), ("Омск", "cp1251"), ("piña", "cp1252")])
def test_text_that_is_not_utf_8_needs_its_encoding(read, word, encoding):
    ids = [*"a" * 300, *[word] * 10]
    lines = "".join(json.dumps({"y": n % 2, "id": each}, ensure_ascii=False) + "\n" for n, each in enumerate(ids))
    for data, place in (
        (as_text(ids).encode(encoding), "log, line 302"),
        (lines.encode(encoding), "log, line 301"),
        (as_parquet([each.encode(encoding) for each in ids]), "log: column 'id'"),
    ):
        with pytest.raises(InputError, match=rf"{place} is not UTF-8 text; set data\.encoding"):
            read(data)
        assert read(data, encoding=encoding) == (rows_of(ids), ())


def test_the_encoding_is_named_before_what_it_breaks(read):
    with pytest.raises(InputError, match=r"line 1 is not UTF-8 text; set data\.encoding"):
        read(as_text(JAPANESE, "都市").encode("shift_jis"), "都市")
    with pytest.raises(InputError, match=r"line 2 is not UTF-8 text; set data\.encoding"):
        read(as_text(JAPANESE[1:], separator="|").encode("shift_jis"))


def test_cp1252_takes_every_byte_as_windows_does(read):
    """Releases read any such file so by default, and their runs depend on it. Python's cp1252 has five gaps."""
    cells = [b"pi\xf1a", b"\x805", b"a\x81\x8d\x8f\x90\x9d", "東京".encode("shift_jis")] * 5
    expected = rows_of(["piña", "€5", "a\x81\x8d\x8f\x90\x9d", "“Œ\u2039ž"] * 5), ()
    text = b"y,id\n" + b"".join(b"%d,%s\n" % (n % 2, cell) for n, cell in enumerate(cells))
    assert read(text, encoding="cp1252") == read(as_parquet(cells), encoding="cp1252") == expected


def test_parquets_binary_columns_take_the_encoding_and_its_strings_do_not(read):
    binary = as_parquet([each.encode("shift_jis") for each in JAPANESE])
    assert read(binary, encoding="shift_jis") == read(as_parquet(JAPANESE), encoding="shift_jis")
    assert read(binary, encoding="shift_jis") == (rows_of(JAPANESE), ())
    with pytest.raises(InputError, match=r"log: column 'id' is not euc_jp text; correct data\.encoding"):
        read(binary, encoding="euc_jp")


def test_both_files_of_ratings_take_the_encoding(tmp_path):
    write_ratings_folder(tmp_path)
    write_rows(tmp_path / "ratings.dat", [("東京", 0, 3 + n % 2 * 6, n) for n in range(10)], "::", encoding="sjis")
    write_rows(tmp_path / "movies.dat", [(0, "表 (1990)", "スポーツ")], "::", encoding="sjis")
    dataset = load("ratings", tmp_path, encoding="sjis")
    assert (dataset.table_rows["genres"], dataset.notes) == (1, ())
    with pytest.raises(InputError, match=r"ratings\.dat, line 1 is not UTF-8 text; set data\.encoding"):
        load("ratings", tmp_path)
    write_rows(tmp_path / "ratings.dat", [(1, 0, 3 + n % 2 * 6, n) for n in range(10)], "::")
    with pytest.raises(InputError, match=r"movies\.dat, line 1 is not UTF-8 text"):  # for the genre, not the title
        load("ratings", tmp_path)


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        ("shift_jis", "utf-8", "log, line 302 is not utf-8 text; correct data.encoding"),
        ("shift_jis", "euc_jp", "log, line 302 is not euc_jp text; correct data.encoding"),
        ("utf-8", "ascii", "log, line 302 is not ascii text; correct data.encoding"),
        ("utf-8-sig", "cp1252", "log starts as utf-8-sig does, but data.encoding is cp1252"),
        ("utf-16", "utf-16-be", "log starts as utf-16 does, but data.encoding is utf-16-be"),
        ("utf-16", "shift_jis", "log starts as utf-16 does, but data.encoding is shift_jis"),
        ("utf-8", "utf-16", "correct data.encoding, if the file is not utf-16"),
        ("utf-8", "utf-16-le", "correct data.encoding, if the file is not utf-16-le"),
    ],
)
def test_a_wrong_encoding_is_named(read, saved, given, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(as_text([*"a" * 300, *JAPANESE]).encode(saved), encoding=given)


def test_utf_8_under_another_name_is_refused(read):
    ids = [*"a" * 300, "Ángel"]
    for data in (as_text(ids).encode(), as_parquet([each.encode() for each in ids])):
        with pytest.raises(InputError, match=r"log: its text is valid UTF-8, but data\.encoding is cp1252"):
            read(data, encoding="cp1252")
    ids = ["piÃ±a", *"a" * 300, "piña"]  # of which the first is valid UTF-8 by chance
    assert read(as_text(ids).encode("cp1252"), encoding="cp1252") == (rows_of(ids), ())


@pytest.mark.parametrize("data", [bytes(99), bytes(range(4)) * 50, bytes(range(256)), b"\1\0\0\0\xff\xff\xff\xff" * 9])
def test_a_binary_file_is_not_passed_off_as_utf_16_or_32(read, data):
    with pytest.raises(InputError, match="is not text or Parquet"):
        read(data)


@pytest.mark.parametrize("name", ["shift-jiss", "zlib", "undefined", "''"])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(ConfigError, match=r"data\.encoding: '.*' is no encoding that Python knows"):
        load_job("criteo", [f"data.encoding={name}"])


def test_a_run_resumes_under_any_encoding_that_gives_its_samples(tmp_path):
    def claim(**keys):
        job = Job(data=Data(source="files", path=tmp_path / "log", label="y", ids="id", **keys))
        run_folder.claim(tmp_path, run_folder.identity(job, load_dataset(job.data), "train"))

    (tmp_path / "log").write_bytes(as_text(["piña"] * 10).encode("cp1252"))
    claim(encoding="latin-1")
    claim(encoding="cp1252")
    with pytest.raises(ConfigError, match="another job, whose samples is"):
        claim(encoding="cp1250")

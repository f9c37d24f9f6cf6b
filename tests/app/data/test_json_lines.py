"""JSON Lines gives the samples of the equal CSV file, whatever block a row falls in."""

import gzip
import json

import pyarrow as pa
import pytest

from recplug import InputError
from recplug.app.data.files.reader import Reader
from recplug.app.data.files.table import ReadOptions
from tests.app.data.files import content, load, row_of, small_blocks, write_rows

KEYS = {"label": "y", "dense": ["price"], "ids": ["user_id"], "multi_hot": {"tags": {"separator": "|"}}}
USERS = [7, "7", 2**53 + 1, 2**64 + 1, -(2**63) - 1, "2024-01-01 00:00:00", "2024-01-01", 260.0, 1.5, True, "007"]
USERS += [None, "", " e\u0301 ", 'a":1}\\', "null", "\x1bu\x01"]
GOOD = '{"y": 1, "price": 2, "user_id": "u", "tags": ["a"]}\n'


@pytest.fixture(scope="module")
def equal(tmp_path_factory):
    """Lines, and the samples of their CSV file. Each user, and no price or tags at first, lasts several blocks."""
    lines, rows = [], [["y", "price", "user_id", "tags"]]
    for n in range(6 * len(USERS)):
        user, tags = USERS[n // 6], [None, [], [2**63, "b", None], ["ü"]][n % 4 if n > 20 else 0]
        price = None if n < 30 else [n, n / 7, str(n), -1e-7][n % 4]
        other = [{"y": "no", "userid": [1, {}]}, "text", [[1], 2], 3][n % 4]
        row = {"other": other, "Y": [False, True, 0, "1"][n % 4], "userId": user, "tags": tags, "price": price}
        kept = {key: value for key, value in row.items() if value is not None or n % 12 > 9}
        lines.append(json.dumps(kept, ensure_ascii=n % 8 < 4).replace('"price": null', '"price": NaN'))
        bag = "|".join(str(tag) for tag in tags or () if tag)
        rows.append([n % 2, price or "", "true" if user is True else user or "", bag])
    return lines, content(load("files", write_rows(tmp_path_factory.mktemp("csv") / "log", rows), **KEYS))


FORMS = {
    "plain": lambda text: text.encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "utf-16": lambda text: text.encode("utf-16"),
    "marks": lambda text: ("\ufeff" + text.replace("\n", "\n\ufeff", 9)).encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" * 300 + text.replace("\n", "\n \n")).encode(),
    "no last line end": lambda text: text.strip().encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_samples_are_those_of_the_csv_file(tmp_path, equal, form):
    lines, expected = equal
    (path := tmp_path / "log").write_bytes(FORMS[form]("\n".join(lines) + "\n"))
    assert content(load("files", path, **KEYS)) == expected
    with small_blocks():
        assert content(load("files", path, **KEYS)) == expected


def test_a_column_has_one_type_in_all_blocks(tmp_path, equal):
    (path := tmp_path / "log").write_text("\n".join(equal[0]))
    with small_blocks(), Reader([path], ReadOptions(("price", "user_id", "tags"), ())) as reader:
        types = {tuple(cells.type for cells in rows.cells.values()) for rows in reader.blocks(0)}
    assert types == {(pa.string(), pa.string(), pa.list_(pa.string()))}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"y": 1, "user_id": "u}', "not valid JSON at character 21"),
        ('{"y": 1, "user_id": None}', "not valid JSON at character 21"),
        ('{"y": 1, "user_id": {"a": 1}', "the object does not end on this line"),
        ('{"y": 1}{"y": 0}', "not valid JSON at character 9"),
        ('\0"y": 1}', "not valid JSON at character 1"),
        *(
            (f'{{"y": 1, "{key}": {bare}}}', "not valid JSON at character")
            for key, bare in [("user_id", each) for each in ("12ab", "007", "tom", "1.2.3", "-", "1.")] + [("x", "fa")]
        ),
        ("{:}", "not valid JSON"),
        ("null", "'null' is not an object"),
        ('{"y": 1, "y": 0}', ".*specified twice"),
        ('{"y": 1, "user_id": "\\ud800"}', ".*surrogate"),
        ('{"y": 1, "user_id": {"a": 1}}', "user_id holds an object or nested lists"),
        ('{"y": 1, "tags": [[1]]}', "tags holds an object or nested lists"),
        ('{"y": 1, "tags": "a"}', "tags is one value here, and a list in an earlier row"),
        ('{"y": 1, "userId": "u"}', "it has 'userId' where others have 'user_id'"),
        ('{"y": 1, "user_id": 1.23457e+17}', "user_id is '1.23457e\\+17', which has lost digits"),
        ('{"y": 1, "price": Infinity}', "price is 'Infinity'; expected a number"),
        ('{"y": null}', "y is empty"),
        ('{"price": 1}', "it has no key 'y'; the label seems to be missing, and `recplug predict`"),
    ],
)
@pytest.mark.parametrize("above", [1, 40])
def test_a_bad_line_is_named(tmp_path, line, cause, above):
    (path := tmp_path / "log").write_text(f"{GOOD * above}\n{line}\n{GOOD * 9}")
    with small_blocks(), pytest.raises(InputError, match=f"log, line {above + 2}: {cause}"):
        load("files", path, **KEYS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps([json.loads(GOOD)] * 3), "is one JSON array"),
        (json.dumps([json.loads(GOOD)] * 3, indent=2), "is one JSON array"),
        (json.dumps(json.loads(GOOD), indent=2), "line 1: .* pretty-printed"),
        ("// a comment\n" + GOOD * 3, "line 1: not valid JSON"),
        (GOOD.replace("price", "prize") * 30, "has no column named 'price'; did you mean 'prize'"),
        (GOOD.replace('"price": 2', '"more": {"price": 2}') * 30, "has no column named 'price'"),
    ],
)
def test_other_json_is_refused(tmp_path, text, cause):
    (path := tmp_path / "log").write_text(text)
    with pytest.raises(InputError, match=cause):
        load("files", path, **KEYS)


def test_an_id_may_have_a_line_break(tmp_path):
    (path := tmp_path / "log").write_text('{"y": 0, "u": "a\\nb"}\n{"y": 1, "u": "a"}\n')
    assert content(load("files", path, label="y", ids="u", eval_fraction=0))[1][1]["u"] == [
        [row_of("a\nb")],
        [row_of("a")],
    ]


def test_a_decimal_comma_holds_for_strings_alone(tmp_path):
    (path := tmp_path / "log").write_text('{"y": 0, "x": 1.125, "u": 1}\n{"y": 1, "x": "1.125,5", "u": 1}\n')
    keys = {"label": "y", "ids": "u", "dense": {"x": {"transform": "raw"}}, "eval_fraction": 0}
    assert content(load("files", path, decimal=",", **keys))[1][0] == [[1.125], [1125.5]]


@pytest.mark.parametrize(
    "text",
    [
        'more\ty\tu\n{"a": 1}\t0\ta\n{"a": 2}\t1\tb\n',
        '{"day": 1}\ny\tu\n0\ta\n1\tb\n',
        '{"a": 1}\t0\ta\n{"a": 2}\t1\tb\n',
    ],
)
def test_delimited_text_may_start_with_json(tmp_path, text):
    (path := tmp_path / "log").write_text(text)
    assert content(load("files", path, label="y", ids="u", columns=["more", "y", "u"], eval_fraction=0))[0] == [0, 1]

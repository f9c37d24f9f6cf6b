"""Ids and bags, as other programs write them."""

import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from recplug import InputError
from recplug.app.data.files.table import RowBlock
from recplug.app.data.ids import bags_of_ids, single_ids


def rows(cells, decimal="plain"):
    return RowBlock(Path("log"), {"c": pa.array(cells)}, np.arange(len(cells)) + 1, 0, 0, decimal=decimal)


@pytest.mark.parametrize(
    ("cell", "decimal", "expected"),
    [
        ("1e+05", "plain", "100000"),
        ("1.2345678E7", "plain", "12345678"),
        ("-1.0E7", "plain", "-10000000"),
        ("1.234567e+06", "plain", "1234567"),
        ("260.000", "plain", "260"),
        (f"{2**70 + 1}.0", "plain", str(2**70 + 1)),
        ("260,0", "open", "260"),
        ("1.000", ",", "1.000"),
        ("12e34", "plain", "12e34"),
        ("1e5", "plain", "1e5"),
    ],
)
def test_an_id_that_was_written_as_a_float(cell, decimal, expected):
    assert single_ids(rows([cell, None, "a.b"], decimal), "c", False).to_pylist() == [expected, None, "a.b"]


@pytest.mark.parametrize(
    "cell", ["1E+11", "1,23457E+11", "1.23457e+06", "1e+16", "1.23e+07", "9007199254740992.0", "1.2345678901234567E18"]
)
def test_an_id_that_may_be_rounded_is_refused_unless_verbatim(cell):
    with pytest.raises(InputError, match=r"line 2: .* has lost digits .* set data\.verbatim"):
        single_ids(rows(["1", cell], "open"), "c", False)
    assert single_ids(rows([cell], "open"), "c", True).to_pylist() == [cell]


@pytest.mark.parametrize("scale", [0, 2, 18])
def test_whole_decimals_are_integers(scale):
    cells = pa.array([Decimal(0), Decimal(260), None], pa.decimal128(38, scale))
    assert single_ids(rows(cells), "c", False).to_pylist() == ["0", "260", None]


@pytest.mark.parametrize("separator", ", ")
@pytest.mark.parametrize(
    ("cell", "ids"),
    [
        (str(["a, b", "it's"]), ["a, b", "it's"]),
        ('["a b","[c]"]', ["a b", "[c]"]),
        (str(np.array(["a b", "c"])), ["a b", "c"]),
        (str(np.arange(60)), list(map(str, range(60)))),
        ("[1.0, 2.0]", ["1", "2"]),
        ('{a,"b c"}', ["a", "b c"]),
        (str(("a",)), ["a"]),
        ("[ ]", []),
        ("[1. 2.]", ["1", "2"]),
        ("[np.int64(1), np.str_('a')]", ["1", "a"]),
        ("[1, null, nullable, None]", ["1", "nullable"]),
        (json.dumps(["café", "\N{GRINNING FACE}"]), ["café", "\N{GRINNING FACE}"]),
        ("{}", []),
        ("\\N", []),
    ],
)
def test_a_printed_list_is_a_bag(cell, ids, separator):
    items, lengths = bags_of_ids(rows([cell, None, f"x{separator}y"]), "c", separator, False)
    assert (items.to_pylist(), lengths.tolist()) == ([*ids, "x", "y"], [len(ids), 0, 2])


def test_brackets_and_spaces_may_belong_to_an_id():
    assert bags_of_ids(rows(["[New York, Up (2009)]"]), "c", ",", False)[0].to_pylist() == ["New York", "Up (2009)"]
    assert bags_of_ids(rows(["[a],[b]"]), "c", ",", True)[0].to_pylist() == ["[a]", "[b]"]
    assert bags_of_ids(rows(["(none)", "[a]|[b]"]), "c", "|", False)[0].to_pylist() == ["(none)", "[a]", "[b]"]


@pytest.mark.parametrize(
    ("cell", "separator", "message"),
    [
        (str(np.arange(2000)), ",", "shortened with"),
        ("tensor([1, 2])", ",", "a flat list"),
        ("[[1], [2]]", ",", "a flat list"),
        ("['a', 'b']", "|", "for lists, set its `separator` to ','"),
    ],
)
def test_a_list_that_cannot_be_read_is_refused(cell, separator, message):
    with pytest.raises(InputError, match=message):
        bags_of_ids(rows([cell]), "c", separator, False)

"""A column of bags of ids, from Parquet's lists, from separated text, or from lists as programs print them."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recplug.data.files.cells import all_bytes, to_mask, trimmed
from recplug.data.files.table import RowBlock, shown
from recplug.data.ids import as_ids

MAX_BAG_IDS = 100_000

_USUAL_SEPARATORS = "|,;\t"
# As Python, NumPy, JSON, Spark and PostgreSQL print a list.
_LIST = r"""(?s)^(?:\[\s*(['"].*|[^\]]*)\]|\{(['"].*|[^}]*)\}|\((['"].*|[^)]*)\))$"""
_ITEM = r"""[\s,]*(?:(?:null|NULL|None|nan)(?:,|$)|'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^{}]+))[\s,]*"""
_NUMPY_SCALAR = r"np\.[a-z]+[0-9_]*\(('[^']*'|[^)]*)\)"
_OTHER_LIST = r"(?s)^(\[.*\]|(array|tensor|c|set|WrappedArray|ArraySeq)\(.*\))$"
_JSON_ESCAPES = re.compile(
    r"(\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{2})[0-9a-fA-F]{2}"
)
_BETWEEN_ITEMS = "\0"


def bags_of_ids(rows: RowBlock, column: str, separator: str | None, verbatim: bool) -> tuple[pa.Array, np.ndarray]:
    """The values and lengths of the column's bags, as in a JaggedTensor. Empty items are dropped."""
    cells = rows.cells[column]
    if pa.types.is_list(cells.type):
        items, owners = cells.flatten(), pc.list_parent_indices(cells).to_numpy()
    elif pa.types.is_string(cells.type):
        bags = _split(rows, column, separator, verbatim)
        items, owners = trimmed(bags.flatten()), pc.list_parent_indices(bags).to_numpy()
    else:
        items, owners = cells, np.arange(len(cells))
    items = as_ids(rows, column, items, verbatim, lambda index: owners[index])
    filled = to_mask(pc.not_equal(items, ""))
    lengths = np.bincount(owners[filled], minlength=len(rows)).astype(np.int32)
    if (lengths > MAX_BAG_IDS).any():
        row = int(np.argmax(lengths > MAX_BAG_IDS))
        raise rows.error(row, f"{column} has {lengths[row]:,} ids, and a bag may have {MAX_BAG_IDS:,}")
    return items.filter(filled), lengths


def _split(rows: RowBlock, column: str, separator: str | None, verbatim: bool) -> pa.Array:
    cells = rows.cells[column]
    if separator is None:
        expected = "a list; to read text, give the column's `separator` under data.multi_hot"
        rows.require(~to_mask(cells.is_valid()), column, expected)
    text, separator = all_bytes(cells), separator or " "
    if b"\\N" in text:  # Hive's and PostgreSQL's null
        cells = pc.if_else(pc.equal(cells, "\\N"), None, cells)
    if not verbatim and any(bracket in text for bracket in b"[({"):
        listed = _find_lists(rows, column, separator)
        if listed.any():
            rows.doubts.add((f"bags of {column}", ""))
            plain = pc.replace_substring(cells, separator, _BETWEEN_ITEMS)
            return pc.split_pattern(pc.if_else(listed, _list_items(cells, separator), plain), _BETWEEN_ITEMS)
    if separator.encode() in text:
        rows.doubts.add((f"bags of {column}", ""))
    elif not verbatim:
        for other in filter(lambda other: other.encode() in text, _USUAL_SEPARATORS):
            example = shown(cells.filter(pc.match_substring(cells, other))[0].as_py())
            problem = f"no bag of {column} has its separator {separator!r}, but {example} has {other!r}"
            fix = "correct its `separator` under data.multi_hot, or set data.verbatim if that is one id"
            rows.doubts.add((f"bags of {column}", f"{problem}; {fix}"))
    return pc.split_pattern(cells, separator)


def _find_lists(rows: RowBlock, column: str, separator: str) -> np.ndarray:
    """Which cells to read as lists. One that looks like a list and cannot be read as one is refused."""

    def matching(pattern: str) -> np.ndarray:
        return to_mask(pc.match_substring_regex(rows.cells[column], pattern))

    listed = matching(_LIST)
    if separator not in (",", " "):  # here [none] may be an id, but [] and a list of several are not
        is_list = listed & matching(r"""^[\[{]([\]}]$|['"]|[-\d.]+[,\s])""")
        rows.require(~is_list, column, f"ids parted by {separator!r}; for lists, set its `separator` to ','")
        return is_list
    expected = "a flat list such as [1, 2]; if the brackets belong to the ids, set data.verbatim"
    rows.require(listed | ~matching(_OTHER_LIST), column, expected)
    rows.require(~(listed & matching(r"\s\.\.\.([,\s]|\]$)")), column, "a whole list, not one shortened with '...'")
    return listed


def _list_items(cells: pa.Array, separator: str) -> pa.Array:
    """Each list with _BETWEEN_ITEMS after each of its items, and nothing else."""
    inside, text = pc.replace_substring_regex(cells, _LIST, r"\1\2\3"), all_bytes(cells)
    if b"np." in text:
        inside = pc.replace_substring_regex(inside, _NUMPY_SCALAR, r"\1")
    if b"\\u" in text:
        unescaped = (cell and _JSON_ESCAPES.sub(_unescaped, cell) for cell in inside.to_pylist())
        inside = pa.array(unescaped, pa.string())

    def parted_at(ends: str) -> pa.Array:
        return pc.replace_substring_regex(inside, _ITEM.format(ends), rf"\1\2\3{_BETWEEN_ITEMS}")

    if separator == " ":
        return parted_at(r",\s")
    # [New York] is one id where commas part them, but [1 2] is two.
    by_space = to_mask(pc.match_substring_regex(inside, r"^[-+.\de]+\s[-+.\de\s]*$"))
    return pc.if_else(by_space, parted_at(r",\s"), parted_at(",")) if by_space.any() else parted_at(",")


def _unescaped(escape: re.Match[str]) -> str:
    return str(json.loads(f'"{escape[0]}"'))

"""Bags in text that are written as lists, with brackets and perhaps quotes."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recplug.data.files.cells import all_bytes, decode_column, to_mask
from recplug.data.files.table import Rows

# As Python, NumPy, JSON, Spark and PostgreSQL print a list.
_LIST = r"""(?s)^(?:\[\s*(['"].*|[^\]]*)\]|\{(['"].*|[^}]*)\}|\((['"].*|[^)]*)\))$"""
_ITEM = r"""[\s,]*(?:(?:null|NULL|None|nan)(?:,|$)|'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^{}]+))[\s,]*"""
_NUMPY_SCALAR = r"np\.[a-z]+[0-9_]*\(('[^']*'|[^)]*)\)"
_OTHER_LIST = r"(?s)^(\[.*\]|(array|tensor|c|set|WrappedArray|ArraySeq)\(.*\))$"
_JSON_ESCAPES = re.compile(
    r"(\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{2})[0-9a-fA-F]{2}"
)
BETWEEN_ITEMS = "\0"


def find_lists(rows: Rows, column: str, separator: str) -> np.ndarray:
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


def list_items(cells: pa.Array, separator: str) -> pa.Array:
    """Each list with BETWEEN_ITEMS after each of its items, and nothing else."""
    inside, text = pc.replace_substring_regex(cells, _LIST, r"\1\2\3"), all_bytes(cells)
    if b"np." in text:
        inside = pc.replace_substring_regex(inside, _NUMPY_SCALAR, r"\1")
    if b"\\u" in text:
        unescaped = (cell and _JSON_ESCAPES.sub(_unescaped, cell) for cell in inside.to_pylist())
        inside = decode_column(pa.array(unescaped, pa.string()))

    def parted_at(ends: str) -> pa.Array:
        return pc.replace_substring_regex(inside, _ITEM.format(ends), rf"\1\2\3{BETWEEN_ITEMS}")

    if separator == " ":
        return parted_at(r",\s")
    # [New York] is one id where commas part them, but [1 2] is two.
    by_space = to_mask(pc.match_substring_regex(inside, r"^[-+.\de]+\s[-+.\de\s]*$"))
    return pc.if_else(by_space, parted_at(r",\s"), parted_at(",")) if by_space.any() else parted_at(",")


def _unescaped(escape: re.Match[str]) -> str:
    return str(json.loads(f'"{escape[0]}"'))

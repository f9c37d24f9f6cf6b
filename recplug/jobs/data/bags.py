"""A column of bags of ids, from lists or from text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recplug.jobs.data.ids import as_ids
from recplug.jobs.files.cells import all_bytes, to_mask
from recplug.jobs.files.table import Rows

MAX_BAG_IDS = 100_000

# As Python, NumPy, JSON, Spark and PostgreSQL print a list.
_LIST = r"""(?s)^[\[({]\s*(['"].*|[^\])}]*)[\])}]$"""
_ITEM = r"""[\s,]*(?:'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^{}]+))[\s,]*"""
_BETWEEN_ITEMS = "\0"


def bags_of_ids(rows: Rows, column: str, separator: str | None, verbatim: bool) -> tuple[pa.Array, np.ndarray]:
    """The ids end to end, and how many each row has. An empty item is no id."""
    cells = rows.cells[column]
    if pa.types.is_list(cells.type):
        items, owners = cells.flatten(), pc.list_parent_indices(cells).to_numpy()
    elif pa.types.is_string(cells.type):
        bags = _split(rows, column, separator)
        items, owners = pc.ascii_trim_whitespace(bags.flatten()), pc.list_parent_indices(bags).to_numpy()
    else:
        items, owners = cells, np.arange(len(cells))
    items = as_ids(rows, column, items, verbatim, lambda index: owners[index])
    filled = to_mask(pc.not_equal(items, ""))
    lengths = np.bincount(owners[filled], minlength=len(rows)).astype(np.int32)
    if (lengths > MAX_BAG_IDS).any():
        row = int(np.argmax(lengths > MAX_BAG_IDS))
        raise rows.error(row, f"{column} has {lengths[row]:,} ids, and a bag may have {MAX_BAG_IDS:,}")
    return items.filter(filled), lengths


def _split(rows: Rows, column: str, separator: str | None) -> pa.Array:
    cells = rows.cells[column]
    if separator is None:
        expected = "a list; to read text, give the column's `separator` under data.multi_hot"
        rows.require(~to_mask(cells.is_valid()), column, expected)
    text, separator = all_bytes(cells), separator or " "
    if b"\\N" in text:  # Hive's and PostgreSQL's null
        cells = pc.if_else(pc.equal(cells, "\\N"), None, cells)
    if not any(bracket in text for bracket in b"[({"):
        return pc.split_pattern(cells, separator)
    listed = to_mask(pc.match_substring_regex(cells, _LIST))
    if separator not in (",", " "):
        # Here [none] may be an id, but [] and a list of several are not.
        is_list = to_mask(pc.match_substring_regex(cells, r"""^\[(\]$|['"]|[-\d.]+[,\s])"""))
        rows.require(~(listed & is_list), column, f"ids parted by {separator!r}; for lists, set its `separator` to ','")
        return pc.split_pattern(cells, separator)
    shortened = listed & to_mask(pc.match_substring_regex(cells, r"\s\.\.\.[,\s]"))
    rows.require(~shortened, column, "a whole list, and not one that NumPy has shortened with '...'")
    plain = pc.replace_substring(cells, separator, _BETWEEN_ITEMS)
    return pc.split_pattern(pc.if_else(listed, _list_items(cells, separator), plain), _BETWEEN_ITEMS)


def _list_items(cells: pa.Array, separator: str) -> pa.Array:
    inside = pc.replace_substring_regex(cells, _LIST, r"\1")

    def parted_at(ends: str) -> pa.Array:
        return pc.replace_substring_regex(inside, _ITEM.format(ends), rf"\1\2\3{_BETWEEN_ITEMS}")

    # [New York] is one id where commas part them, but [1 2] is two.
    by_space = to_mask(pc.match_substring_regex(inside, r"^[-+.\de]+\s[-+.\de\s]*$"))
    if separator == " ":
        return parted_at(r",\s")
    return pc.if_else(by_space, parted_at(r",\s"), parted_at(",")) if by_space.any() else parted_at(",")

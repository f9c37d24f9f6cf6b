"""A column of bags of ids, from lists or from text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recplug.data.files.cells import all_bytes, to_mask
from recplug.data.files.table import Rows
from recplug.data.ids import as_ids
from recplug.data.printed_lists import BETWEEN_ITEMS, find_lists, list_items

MAX_BAG_IDS = 100_000

_USUAL_SEPARATORS = "|,;\t"


def bags_of_ids(rows: Rows, column: str, separator: str | None, verbatim: bool) -> tuple[pa.Array, np.ndarray]:
    """The ids end to end, and how many each row has. An empty item is no id."""
    cells = rows.cells[column]
    if pa.types.is_list(cells.type):
        items, owners = cells.flatten(), pc.list_parent_indices(cells).to_numpy()
    elif pa.types.is_string(cells.type):
        bags = _split(rows, column, separator, verbatim)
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


def _split(rows: Rows, column: str, separator: str | None, verbatim: bool) -> pa.Array:
    cells = rows.cells[column]
    if separator is None:
        expected = "a list; to read text, give the column's `separator` under data.multi_hot"
        rows.require(~to_mask(cells.is_valid()), column, expected)
    text, separator = all_bytes(cells), separator or " "
    if b"\\N" in text:  # Hive's and PostgreSQL's null
        cells = pc.if_else(pc.equal(cells, "\\N"), None, cells)
    if not verbatim and any(bracket in text for bracket in b"[({"):
        listed = find_lists(rows, column, separator)
        if listed.any():
            plain = pc.replace_substring(cells, separator, BETWEEN_ITEMS)
            return pc.split_pattern(pc.if_else(listed, list_items(cells, separator), plain), BETWEEN_ITEMS)
    if separator.encode() not in text:
        for other in filter(lambda other: other.encode() in text, _USUAL_SEPARATORS):
            note = f"bags of {column} that have {other!r} but not their separator {separator!r}, read as one id"
            rows.notes[note] += int(to_mask(pc.match_substring(cells, other)).sum())
    return pc.split_pattern(cells, separator)

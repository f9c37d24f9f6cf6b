"""A column of ids, or of bags of them, as text that is alike however the file stores it."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recplug.errors import InputError
from recplug.jobs.files.cells import all_bytes
from recplug.jobs.files.table import Rows, shown

MAX_BAG_IDS = 100_000

_ROUNDED = "has lost digits as a floating-point number; save the column as text or integers"


def single_ids(rows: Rows, column: str, verbatim: bool = False) -> pa.Array:
    """An empty cell is null."""
    if pa.types.is_list(rows.cells[column].type):
        raise InputError(f"{rows.path}: column {column!r} holds lists; move it to data.multi_hot")
    return _as_text(rows, column, rows.cells[column], verbatim, lambda index: index)


def bags_of_ids(rows: Rows, column: str, separator: str | None, verbatim: bool) -> tuple[pa.Array, np.ndarray]:
    """The ids end to end, and how many each row has. An empty item is no id."""
    cells = rows.cells[column]
    if pa.types.is_list(cells.type):
        items, owners = cells.flatten(), pc.list_parent_indices(cells).to_numpy()
    elif pa.types.is_string(cells.type):
        items, owners = _split(rows, column, separator)
    else:
        items, owners = cells, np.arange(len(cells))
    items = _as_text(rows, column, items, verbatim, lambda index: owners[index])
    filled = _mask(pc.not_equal(items, ""))
    lengths = np.bincount(owners[filled], minlength=len(rows)).astype(np.int32)
    if (lengths > MAX_BAG_IDS).any():
        row = int(np.argmax(lengths > MAX_BAG_IDS))
        raise rows.error(row, f"{column} has {lengths[row]:,} ids, and a bag may have {MAX_BAG_IDS:,}")
    return items.filter(filled), lengths


def _split(rows: Rows, column: str, separator: str | None) -> tuple[pa.Array, np.ndarray]:
    """Takes `a|b` and the like, and the `['a', 'b']` that pandas writes for a list."""
    cells = rows.cells[column]
    if separator is None:
        expected = "a list; to read text, give the column's `separator` under data.multi_hot"
        rows.require(~_mask(cells.is_valid()), column, expected)
    listed = b"[" in all_bytes(cells)
    if listed:
        cells = pc.replace_substring_regex(cells, r"(?s)^\[(.*)\]$", r"\1")
    bags = pc.split_pattern(cells, separator or " ")
    items = pc.ascii_trim_whitespace(bags.flatten())
    if b"'" in (text := all_bytes(items)) or b'"' in text:
        items = pc.replace_substring_regex(items, r"""^(?:'(.*)'|"(.*)")$""", r"\1\2")
    return items, pc.list_parent_indices(bags).to_numpy()


def _as_text(rows: Rows, column: str, ids: pa.Array, verbatim: bool, row_of: Callable[[int], int]) -> pa.Array:
    def refuse(bad: pa.Array, cause: str) -> None:
        if (found := _mask(bad)).any():
            index = int(np.argmax(found))
            raise rows.error(row_of(index), f"{column} is {shown(ids[index].as_py())}, which {cause}")

    if pa.types.is_floating(ids.type):  # as pandas stores integers beside a missing value
        values = ids.cast(pa.float64())
        digits = np.finfo(f"f{ids.type.byte_width}").nmant + 1
        refuse(pc.greater_equal(pc.abs(values), 2.0**digits), _ROUNDED)
        whole = pc.if_else(pc.equal(pc.floor(values), values), values, None).cast(pa.int64())
        return pc.coalesce(whole.cast(pa.string()), pc.if_else(pc.is_nan(values), None, ids.cast(pa.string())))
    if not pa.types.is_string(ids.type):
        try:
            ids = ids.cast(pa.string())
        except pa.ArrowNotImplementedError:
            raise InputError(f"{rows.path}: column {column!r} holds {ids.type}; expected ids") from None
    text = all_bytes(ids)
    if rows.unit == "line" and (b"\n" in text or b"\r" in text):
        refuse(pc.match_substring_regex(ids, r"[\r\n]"), "runs over a line's end; is a closing quote missing?")
    if not verbatim and (b"." in text or (rows.decimal == "," and b"," in text)):
        mark = "[.,]" if rows.decimal == "," else "[.]"
        refuse(pc.match_substring_regex(ids, rf"^-?\d{mark}\d+[eE]\+\d+$"), f"{_ROUNDED}, or set its `verbatim`")
        ids = pc.replace_substring_regex(ids, rf"^(-?\d+){mark}0+$", r"\1")
    return ids


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)

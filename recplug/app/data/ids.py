"""Turns a column of ids into text that does not depend on how the file stores it, and hashes that to table rows.

A bag of ids may be a list of Parquet or JSON, separated text, or a list as a program prints it.
"""

import decimal
import json
import re
import unicodedata
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recplug.app.data.dataset import NO_GROUP
from recplug.app.data.files.table import RowBlock, all_bytes, shown, to_mask, trimmed
from recplug.errors import InputError
from recplug.kernels.cpu.native import native

_MAX_ID_BYTES = 8192
_MAX_BAG_IDS = 100_000

_ROUNDED = "has lost digits as a floating-point number; save the column as text or integers"
_MAY_BE_ROUNDED = f"{_ROUNDED}, or set data.verbatim"
_DEFAULT_DIGITS = 6  # to which printf, awk and spreadsheets round a number with an exponent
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


def single_ids(rows: RowBlock, column: str, verbatim: bool) -> pa.Array:
    """The id of each row, as text. An empty cell is null."""
    if pa.types.is_list(rows.cells[column].type):
        raise InputError(f"{rows.path}: column {column!r} holds lists; move it to data.multi_hot")
    return as_ids(rows, column, rows.cells[column], verbatim)


def bags_of_ids(
    rows: RowBlock, column: str, separator: str | None, verbatim: bool, last: int | None = None
) -> tuple[pa.Array, np.ndarray]:
    """The values and lengths of the column's bags, as in a JaggedTensor, with the `last` items that are not empty."""
    cells = rows.cells[column]
    if pa.types.is_list(cells.type):
        items, owners = cells.flatten(), pc.list_parent_indices(cells).to_numpy()
    elif pa.types.is_string(cells.type):
        bags = _split(rows, column, separator, verbatim)
        items, owners = trimmed(bags.flatten()), pc.list_parent_indices(bags).to_numpy()
    else:
        items, owners = cells, np.arange(len(cells))
    items = as_ids(rows, column, items, verbatim, owners)
    filled = to_mask(pc.not_equal(items, ""))
    lengths = np.bincount(owners[filled], minlength=len(rows)).astype(np.int32)
    if (lengths > _MAX_BAG_IDS).any():
        row = int(np.argmax(lengths > _MAX_BAG_IDS))
        raise rows.error(row, f"{column} has {lengths[row]:,} ids, and a bag may have {_MAX_BAG_IDS:,}")
    if last and lengths.max(initial=0) > last:
        filled = filled & (np.cumsum(lengths)[owners] - np.cumsum(filled) < last)
        lengths = np.minimum(lengths, last)
    return items.filter(filled), lengths


def group_hashes(ids: pa.Array) -> np.ndarray:
    """[ids] int64. All 64 bits are kept, since the ids that share a table's row are still different groups."""
    return np.where(to_mask(pc.not_equal(ids, "")), hash_ids(ids, None), NO_GROUP)


def as_ids(rows: RowBlock, column: str, ids: pa.Array, verbatim: bool, owners: np.ndarray | None = None) -> pa.Array:
    """Ids of any Arrow type as text. For errors, `owners` has the row of each id, if they are the items of bags."""

    def refuse(bad: pa.Array, cause: str) -> None:
        if (found := to_mask(bad)).any():
            index = int(np.argmax(found))
            row = index if owners is None else owners[index]
            raise rows.error(row, f"{column} is {shown(ids[index].as_py())}, which {cause}")

    if pa.types.is_floating(ids.type):  # as pandas stores integers beside a missing value
        values = ids.cast(pa.float64())
        digits = np.finfo(f"f{ids.type.byte_width}").nmant + 1
        refuse(pc.greater_equal(pc.abs(values), 2.0**digits), _ROUNDED)
        whole = pc.if_else(pc.equal(pc.floor(values), values), values, None).cast(pa.int64())
        return pc.coalesce(whole.cast(pa.string()), pc.if_else(pc.is_nan(values), None, ids.cast(pa.string())))
    if pa.types.is_decimal(ids.type):
        # Arrow prints a zero as 0E-9, and its version 17 as 0.E-9.
        return pc.replace_substring_regex(ids.cast(pa.string()), r"^(-?\d+)(\.0+|\.?E-\d+)$", r"\1")
    if not pa.types.is_string(ids.type):
        try:
            return ids.cast(pa.string())
        except pa.ArrowNotImplementedError:
            raise InputError(f"{rows.path}: column {column!r} holds {ids.type}; expected ids") from None
    text = all_bytes(ids)
    if len(text) > _MAX_ID_BYTES and pc.max(lengths := pc.binary_length(ids)).as_py() > _MAX_ID_BYTES:
        refuse(pc.greater(lengths, _MAX_ID_BYTES), f"is longer than the {_MAX_ID_BYTES:,} bytes that an id may have")
    if not (text.isascii() or unicodedata.is_normalized("NFC", text.decode(errors="replace"))):
        ids = pa.array([each and unicodedata.normalize("NFC", each) for each in ids.to_pylist()], pa.string())
    if rows.delimited and (b"\n" in text or b"\r" in text):
        refuse(pc.match_substring_regex(ids, r"[\r\n]"), "runs over a line's end; is a closing quote missing?")
    either_mark = rows.decimal in (",", "open")
    if verbatim or not (b"." in text or b"+" in text or (either_mark and b"," in text)):
        return ids
    return _without_float_notation(ids, either_mark, lambda rounded: refuse(rounded, _MAY_BE_ROUNDED))


def _without_float_notation(ids: pa.Array, either_mark: bool, refuse: Callable[[pa.Array], None]) -> pa.Array:
    """260 for 260.0 and 2.6E2. `refuse` is told which ids may have been rounded."""
    # Hexadecimal ids such as 12e34 have neither a mark nor a sign.
    exponents = to_mask(pc.match_substring_regex(ids, r"^-?\d([.,]\d+[eE]\+?|[eE]\+)\d{1,3}$"))
    if exponents.any():
        exact = pa.array(map(_written_out, ids.filter(exponents).to_pylist()), pa.string())
        ids = pc.replace_with_mask(ids, exponents, exact)
        refuse(pc.and_(exponents, ids.is_null()))
    zeros = "[.,](?:0|00|0000+)" if either_mark else r"\.0*"  # three may be thousands
    long = to_mask(pc.match_substring_regex(ids, rf"^-?[1-9]\d{{15,300}}{zeros}$"))
    stripped = pc.replace_substring_regex(ids, rf"^(-?\d+){zeros}$", r"\1")
    numbers = [int(each) for each in stripped.filter(long).to_pylist()]
    past_floats = [number for number in numbers if abs(number) >= 2**53]
    if past_floats and all(map(_is_a_float, past_floats)):  # else the column never was floating-point
        refuse(pc.and_(long, pc.equal(stripped, str(past_floats[0]))))
    return stripped


def _is_a_float(number: int) -> bool:
    return number in (int(float(number)), int(decimal.Decimal(repr(float(number)))))


def _written_out(text: str) -> str | None:
    """A number with an exponent in plain digits, unless it may have been rounded."""
    number = decimal.Decimal(text.replace(",", "."))
    digits, plain = len(number.as_tuple().digits), f"{number:f}"
    # Java's 1.2345678E7 and R's 1e+05 are as short as they can be and stay exact. A spreadsheet's 1E+11 may be rounded.
    shortened = "e" in text and digits < _DEFAULT_DIGITS and len(text) < len(plain)
    exact = digits > number.adjusted() or "+" not in text or shortened
    return plain if exact and abs(number) < 2**53 else None


def hash_ids(ids: pa.Array, rows: int | None) -> np.ndarray:
    """64-bit FNV-1a of each id's bytes, with its high half folded in. Null is the empty id.

    The result is that modulo `rows`, as int32, or without `rows` all its bits, as int64.
    """
    # All read-only, or Numba would compile the kernel for each mix.
    filled, offsets, data = (
        np.frombuffer(memoryview(buffer or b"").toreadonly(), np.uint8) for buffer in ids.buffers()
    )
    offsets = offsets[: len(offsets) // 4 * 4].view(np.uint32)
    hashes = _fnv1a(filled, offsets, data, ids.offset, len(ids), np.uint64(rows or 0))
    return hashes.astype(np.int32) if rows else hashes.view(np.int64)


@native(allocates=True)
def _fnv1a(
    filled: np.ndarray, offsets: np.ndarray, data: np.ndarray, first: int, count: int, rows: np.uint64
) -> np.ndarray:
    result = np.empty(count, np.uint64)
    for index in range(first, first + count):
        state = np.uint64(0xCBF29CE484222325)
        if not len(filled) or filled[index >> 3] >> (index & 7) & 1:
            for position in range(np.uint64(offsets[index]), np.uint64(offsets[index + 1])):
                state = (state ^ np.uint64(data[position])) * np.uint64(0x100000001B3)
        # FNV's low bits mix poorly, and a power-of-two table would see nothing else.
        state ^= state >> np.uint64(32)
        result[index - first] = state % rows if rows else state
    return result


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

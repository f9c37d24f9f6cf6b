"""Reads JSON Lines. A position is a byte of the text, as for delimited text.

pyarrow.json infers types block by block: it rounds long integers, parses text as times, and refuses a key that has
both numbers and strings. So numbers and booleans are put in quotes before it parses, and it reads only the wanted keys,
as strings or lists of them. Each cell is then the text that a CSV file would have.

msgspec gives values as written, but it refuses Python's NaN and silently keeps the last of a repeated key, and with
those two handled in Python it is up to 2.5 times slower on files that have them.
"""

import codecs
import json
import re
from bisect import bisect_left
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from recplug.app.data.files.dialect import EMPTY_LINES, LINE_END, TOO_LONG, count_line_ends
from recplug.app.data.files.records import MAX_LINE_BYTES
from recplug.app.data.files.table import (
    END,
    LABEL_MISSING,
    Doubts,
    ReadOptions,
    RowBlock,
    find_columns,
    name_key,
    shown,
    to_mask,
    trimmed,
)
from recplug.app.data.files.text import Text
from recplug.errors import InputError

_STARTS_AS_JSON = re.compile(r'\[?\s*\{\s*("([^"\\]|\\.)*"\s*:|\})')
# What follows a JSON file's first value: nothing, or another object, perhaps after one bad line.
_GOES_ON_AS_JSON = re.compile(r',?\s*$|\{|,?[ \t]*[\r\n]\s*(\S[^\r\n]*[\r\n]\s*)?\{\s*["}]')
_ONE_A_LINE = "JSON Lines has one whole object on each line"
_QUOTE = ord('"')
_IS_BARE = bytes(chr(code).isalnum() or chr(code) in "+-." for code in range(128)).ljust(256, b"\0")
_IS_MARK = bytes(code in b"{}:" for code in range(256))
_STARTS_A_VALUE = np.array([code in b"-0123456789tfI" for code in range(256)])  # I is Python's Infinity
_BARE_VALUES = r"^(?:(?:-?(?:(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?|Infinity)|true|false|null|NaN)[\s,\]}])*$"
_MANY_BLANK_BYTES = 100
_LIST = pa.list_(pa.string())


def is_json(head: bytes) -> bool:
    """False for delimited text that only starts with JSON, as its title or its first cell."""
    text = head.replace(codecs.BOM_UTF8, b"").decode("latin-1").lstrip()
    # Below a stray first line, such as a comment, an object's keys would pass for a header.
    starts = _STARTS_AS_JSON.match(text)
    if not (starts or _STARTS_AS_JSON.match(text := text.partition("\n")[2].lstrip())):
        return False
    try:
        return bool(_GOES_ON_AS_JSON.match(text, json.JSONDecoder().raw_decode(text)[1]))
    except (ValueError, RecursionError):
        return bool(starts)


class _Quoted(NamedTuple):
    text: pa.Buffer  # the rows, with their numbers and booleans in quotes
    keys: pa.Array  # every key of every row, as written, without those of nested objects
    after_keys: pa.Array  # the text from each key's closing quote on
    key_rows: np.ndarray
    well_formed: bool  # whether the bare values are, which pyarrow cannot tell once they are in quotes


class _Lines(NamedTuple):
    rows: list[bytes]  # the lines that are not blank, in UTF-8
    numbers: np.ndarray
    end: int
    next_line: int
    notes: Counter[str]
    doubts: Doubts


class JsonLinesFile:
    def __init__(self, text: Text, options: ReadOptions) -> None:
        self._text, self._options = text, options
        self.start, self.first_line, self.notes = 0, 1, Counter[str]()
        if text.head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
            raise InputError(f"{text.path} is one JSON array, but {_ONE_A_LINE}; convert it with jq -c '.[]'")
        self._keys, self._schema = self._find_keys()

    def part_starts(self) -> range:
        return self._text.part_starts(0)

    def row_near(self, position: int) -> int:
        end = LINE_END.search(self._text.lines(position - 1, 0))
        return position - 1 + end.end() if end else position

    def read(self, start: int, stop: int, line: int) -> RowBlock:
        lines = self._lines(start, stop, line)
        quoted = _quoted(lines.rows, self._options.decimal)
        table = self._table(lines, quoted, self._schema)
        cells = {name: _plain(table[key].combine_chunks()) for name, key in self._keys.items()}
        decimal = self._options.decimal or "plain"
        rows = RowBlock(self._text.path, cells, lines.numbers, lines.end, lines.next_line, "line", decimal, lines.notes)
        rows.doubts.update(lines.doubts)
        self._check_keys(rows, quoted)
        return rows

    def _find_keys(self) -> tuple[dict[str, str], pa.Schema]:
        """Each column's key and its type in the whole file. It reads on until every column has had a value."""
        options, start, line = self._options, 0, 1
        seen: dict[str, None] = {}
        types: dict[str, pa.DataType] = {}
        while (lines := self._lines(start, END, line)).end > start:
            quoted = _quoted(lines.rows, None)
            self._table(lines, quoted, pa.schema([]))
            seen |= dict.fromkeys(map(_name, quoted.keys.unique().to_pylist()))
            filled = pc.invert(pc.match_substring_regex(quoted.after_keys, r'^"\s*:\s*(null|NaN)'))
            keys, values = quoted.keys.filter(filled), quoted.after_keys.filter(filled)
            firsts = pc.index_in(distinct := keys.unique(), keys)
            are_lists = pc.match_substring_regex(values.take(firsts), r'^"\s*:\s*\[')
            for key, is_list in zip(distinct.to_pylist(), are_lists.to_pylist(), strict=True):
                types.setdefault(_name(key), _LIST if is_list else pa.string())
            known = set(map(name_key, types))
            lacking = [
                name for name in options.names if name not in types and (name in seen or name_key(name) not in known)
            ]
            if not lacking or (seen and options.label in set(lacking) & set(options.numeric)):  # which every row needs
                break
            start, line = lines.end, lines.next_line
        names = list(seen)
        places = find_columns(options.names, names, str(self._text.path), options.label)
        found = {name: names[place] for name, place in places.items()}
        return found, pa.schema({key: types.get(key, pa.string()) for key in found.values()})

    def _check_keys(self, rows: RowBlock, quoted: _Quoted) -> None:
        """Refuses a row that lacks its label, or spells a key otherwise, which would pass for an empty cell."""
        written = {key: _name(key) for key in quoted.keys.unique().to_pylist()}

        def have(names: set[str]) -> np.ndarray:
            keys = pa.array([key for key, name in written.items() if name in names], pa.binary())
            return np.bincount(quoted.key_rows[to_mask(pc.is_in(quoted.keys, keys))], minlength=len(rows)) > 0

        others = {name: name_key(name) for name in set(written.values()).difference(self._keys.values())}
        for column, key in self._keys.items():
            if not rows.cells[column].null_count:
                continue
            for other in sorted(name for name, loose in others.items() if loose == name_key(key)):
                if (bad := have({other}) & ~have({key})).any():
                    raise rows.error(int(bad.argmax()), f"it has {other!r} where others have {key!r}; spell them alike")
            if column == self._options.label and column in self._options.numeric and (bad := ~have({key})).any():
                raise rows.error(int(bad.argmax()), f"it has no key {key!r}; {LABEL_MISSING}")

    def _lines(self, start: int, stop: int, line: int) -> _Lines:
        """A block of the whole lines that start in [start, stop)."""
        size = self._text.block_bytes(start, line)
        while True:
            data = self._text.read(start, size, line)
            blank = data[: min(len(data) - len(data.lstrip(b" \t\r\n")), stop - start)]
            if (end := max(blank.rfind(b"\n"), blank.rfind(b"\r", 0, -1)) + 1) > _MANY_BLANK_BYTES:
                empty = count_line_ends(blank, 0, end)  # at once, since there may be millions
                return _Lines([], np.arange(0), start + end, line + empty, Counter({EMPTY_LINES: empty}), set())
            lines = data.splitlines(keepends=True)
            if len(data) < size or len(lines) > 1 or size > MAX_LINE_BYTES + 2:
                break
            size *= 2
        if len(data) == size and len(lines) > 1:
            lines.pop()  # which may be cut short
        starts = np.cumsum([0, *map(len, lines)])
        lines = lines[: np.searchsorted(starts, stop - start)]
        for number, each in enumerate(lines, line):
            if len(each) > MAX_LINE_BYTES + 2:
                raise InputError(f"{self._text.path}, line {number}: {TOO_LONG}; {_ONE_A_LINE}")
        length = int(starts[len(lines)])
        doubts = set() if data.isascii() else self._text.check_encoding(data[:length], line)
        # Files that were joined end to end each bring their byte-order mark.
        lines = [each.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\x1a") for each in lines]
        rows = list(filter(None, lines))
        notes = Counter({EMPTY_LINES: len(lines) - len(rows)})
        numbers = line + np.flatnonzero(list(map(bool, lines)))
        return _Lines(rows, numbers, start + length, line + len(lines), +notes, doubts)

    def _table(self, lines: _Lines, quoted: _Quoted, schema: pa.Schema) -> pa.Table:
        rows = lines.rows
        if not isinstance(table := _parsed(rows, quoted, schema), str):
            return table

        def fault(some: list[bytes]) -> str:
            return found if isinstance(found := _parsed(some, _quoted(some, None), schema), str) else ""

        # Arrow's errors do not tell the line, so this looks for the shortest start of the block that fails.
        row = bisect_left(range(len(rows)), True, key=lambda last: bool(fault(rows[: last + 1])))
        raise InputError(f"{self._text.path}, line {lines.numbers[row]}: {_cause(rows[row], schema) or table}")


def _quoted(rows: list[bytes], decimal: str | None) -> _Quoted:
    """Finds the keys and the bare values by the quotes around them. It leaves the grammar to pyarrow."""
    data = b"\n".join([*rows, b"   "])
    masked = data.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in data else data
    codes, is_quote = np.frombuffer(data, np.uint8).copy(), np.frombuffer(masked, np.uint8) == _QUOTE
    outside = ~np.logical_xor.accumulate(is_quote)

    marks = np.flatnonzero(np.frombuffer(data.translate(_IS_MARK), bool) & outside)
    steps = (codes[marks] == ord("{")).astype(np.int32) - (codes[marks] == ord("}"))
    colons = marks[(steps == 0) & (steps.cumsum() == 1)]
    quotes = np.flatnonzero(is_quote)
    closing = np.searchsorted(quotes, colons) - 1
    closing = closing[(closing > 0) & (np.diff(closing, prepend=-1) > 0)]  # which drops nothing from valid JSON
    bounds = np.append(np.stack([quotes[closing - 1] + 1, quotes[closing]], axis=1), len(data)).astype(np.int32)
    pieces = pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, pa.py_buffer(bounds), pa.py_buffer(data)])
    key_rows = np.searchsorted(np.cumsum([len(row) + 1 for row in rows]), bounds[:-1:2], "right")

    is_bare = np.frombuffer(data.translate(_IS_BARE), bool) & outside
    values = codes[is_bare | np.roll(is_bare, 1)].tobytes()  # each with the byte after it
    well_formed = pc.match_substring_regex(pa.scalar(values), _BARE_VALUES).as_py()
    spans = np.flatnonzero(np.diff(is_bare, prepend=False)).reshape(-1, 2)
    if decimal == ",":  # which holds for the strings, and JSON's numbers become strings
        codes[is_bare & (codes == ord("."))] = ord(",")
    firsts = codes[spans[:, 0]]
    # Python writes NaN for a missing value. It becomes null.
    nans = spans[firsts == ord("N"), :1] + np.arange(3)
    nans = nans[(codes[nans] == list(b"NaN")).all(axis=1)]
    codes[nans] = list(b"nul")
    edges = spans[_STARTS_A_VALUE[firsts]].ravel()
    added = np.repeat(np.array(list(b'"l'), np.uint8), [len(edges), len(nans)])
    text = np.insert(codes, np.append(edges, nans[:, 2] + 1), added)
    return _Quoted(pa.py_buffer(text), pieces[::2], pieces[1::2], key_rows, well_formed)


def _parsed(rows: list[bytes], quoted: _Quoted, schema: pa.Schema) -> pa.Table | str:
    """The rows' columns, or else what is wrong with the rows."""
    if not rows:
        return schema.empty_table()
    if not quoted.well_formed or not all(row.startswith(b"{") and row.endswith(b"}") for row in rows):
        return _ONE_A_LINE
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(quoted.text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=quoted.text.size + 1),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)  # an escape may be half of a surrogate pair
    except pa.ArrowInvalid as error:
        return re.sub(r"\.? in row \d+$", "", str(error))
    return table if len(table) == len(rows) or not schema else _ONE_A_LINE


def _cause(row: bytes, schema: pa.Schema) -> str | None:
    try:
        values = json.loads(row.decode(), parse_int=str)
    except json.JSONDecodeError as error:
        if error.pos >= len(error.doc):
            return f"the object does not end on this line, as in a file that is pretty-printed or cut; {_ONE_A_LINE}"
        return f"not valid JSON at character {error.pos + 1} ({error.msg.removesuffix(' at')}); {_ONE_A_LINE}"
    except RecursionError:
        return None
    if not isinstance(values, dict):
        return f"{shown(row.decode())} is not an object; {_ONE_A_LINE}"
    if re.search("[\ud800-\udfff]", json.dumps(values, ensure_ascii=False)):
        return "a \\u escape is half of a surrogate pair, as in text that was cut inside a character"
    for field in schema:
        value = values.get(field.name)
        if any(isinstance(each, dict | list) for each in (value if isinstance(value, list) else [value])):
            return f"{field.name} holds an object or nested lists; expected one value or a flat list"
        if value is not None and value == value and isinstance(value, list) != (field.type == _LIST):  # NaN is null
            here, before = ("one value", "a list") if field.type == _LIST else ("a list", "one value")
            return f"{field.name} is {here} here, and {before} in an earlier row; write all its rows alike"
    return None


@lru_cache(1 << 12)
def _name(key: bytes) -> str:
    return str(json.loads(f'"{key.decode()}"'))


def _plain(cells: pa.Array) -> pa.Array:
    if cells.type == _LIST:
        return pa.ListArray.from_arrays(cells.offsets, _plain(cells.values), mask=cells.is_null())
    return trimmed(cells)

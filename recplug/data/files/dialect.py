"""Detects a text file's separator, header and decimal mark from its first lines.

`csv.Sniffer` guesses from the look of the text alone. Here the job's column names decide, so that a title is skipped,
and a separator inside bags is not taken for the file's.
"""

import codecs
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice, pairwise, zip_longest
from pathlib import Path

from recplug.data.files.cells import decode_cell
from recplug.data.files.numbers import DecimalMark, decimal_mark, is_flag, is_number
from recplug.data.files.records import MAX_COLUMNS, MAX_LINE_BYTES, split_one
from recplug.data.files.table import ReadOptions, find_columns, name_key
from recplug.errors import InputError

LINE_END = re.compile(rb"\r\n|\r|\n")
EMPTY_LINES = "empty lines skipped"
TOO_LONG = f"the row is longer than {MAX_LINE_BYTES:,} bytes"
_SEPARATORS = ("\t", "::", ",", ";", "|", "\x01", " ")
_LINES_LOOKED_AT = 100


@dataclass(frozen=True)
class Dialect:
    separator: bytes
    width: int
    places: dict[str, int]  # the index of each wanted column
    header: bytes  # as written; empty if there is none
    start: int  # the position and line of what follows the title and the header
    first_line: int
    decimal: DecimalMark
    notes: Counter[str]


@dataclass(frozen=True)
class _Line:
    number: int
    start: int
    end: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


class _Head:
    """The first lines that are not blank, split on demand by each candidate separator."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        first = len(codecs.BOM_UTF8) if text.startswith(codecs.BOM_UTF8) else 0
        starts = [first, *(end.end() for end in LINE_END.finditer(text)), len(text)]
        filled = ((number, start) for number, (start, end) in enumerate(pairwise(starts), 1) if text[start:end].strip())
        self.starts = list(islice(filled, _LINES_LOOKED_AT))
        self._lines: dict[str, list[_Line]] = {}

    def lines(self, separator: str) -> list[_Line]:
        if separator not in self._lines:
            lines = self._lines[separator] = []
            for number, start in self.starts:
                if not lines or start >= lines[-1].end:  # or it is inside the quotes of the line before
                    cells, end = split_one(self.text, start, separator.encode())
                    lines.append(_Line(number, start, end, [decode_cell(cell) for cell in cells]))
        return self._lines[separator]


def sniff_dialect(path: Path, text: bytes, options: ReadOptions) -> Dialect:
    """`text` is the file's start, in whole lines."""
    head = _Head(text)
    if not head.starts:  # an empty file
        return Dialect(b",", 1, dict.fromkeys(options.names, 0), b"", 0, 1, "plain", Counter())
    for number, start in head.starts:
        if len(text) - start > MAX_LINE_BYTES and not LINE_END.search(text, start, start + MAX_LINE_BYTES + 1):
            raise InputError(f"{path}, line {number}: {TOO_LONG}")
    separators = [options.separator] if options.separator else [each for each in _SEPARATORS if each.encode() in text]
    if not separators:
        raise InputError(f"{path}, line {head.starts[0][0]}: found no separator between fields; set data.separator")

    if found := _header(head, separators, options):
        separator, header = found
        names = header.cells
        places = find_columns(options.names, names, f"{path}, line {header.number}: the header")
        if separator == " " and not options.separator and not all(names[1:-1]):
            raise InputError(f"{path}, line {header.number}: spaces align the columns; save them with one separator")
        above = [line for line in head.lines(separator) if line.number < header.number]
        for line in above:
            if len(line.cells) == len(names) and options.numeric and _is_value(line.cells[places[options.numeric[0]]]):
                raise InputError(f"{path}, line {line.number}: this row is above the header, at line {header.number}")
        written = text[header.start : header.end]
        start = header.end + len(end[0] if (end := LINE_END.match(text, header.end)) else b"")
    elif options.all_columns:
        names, written = list(options.all_columns), b""
        places = find_columns(options.names, names, "data.columns")
        separator = max(separators, key=lambda each: _fit(head.lines(each), len(names)))
        lines = head.lines(separator)
        first = next((index for index, line in enumerate(lines) if not _is_title(line, len(names))), 0)
        above, start = lines[:first], lines[first].start
    else:
        parted = f", parted by data.separator {options.separator!r}," if options.separator else ""
        raise InputError(
            f"{path}: none of its first {len(head.starts)} line(s) is a header of at most {MAX_COLUMNS:,} columns"
            f"{parted} that names {options.names[0]!r}; if it has no header, list all its columns as data.columns"
        )

    titles, first_line = sum(line.filled > 0 for line in above), 1 + len(LINE_END.findall(text, 0, start))
    empty = (header.number if found else first_line) - 1 - titles
    notes = Counter({"lines above the table skipped": titles, EMPTY_LINES: empty})
    dialect = Dialect(separator.encode(), len(names), places, written, start, first_line, "plain", +notes)
    rows = [line.cells for line in head.lines(separator) if line.start >= start and line.filled]
    dialect = _with_unnamed_column(dialect, rows)
    rows = [row for row in rows if len(row) == dialect.width]
    numbers = (row[dialect.places[name]] for row in rows for name in options.numeric)
    decimal = options.decimal or decimal_mark(numbers, separator)
    guess = Counter({"files taken to have a decimal comma": int(decimal == "," and not options.decimal)})
    return replace(dialect, decimal=decimal, notes=dialect.notes + guess)


def _header(head: _Head, separators: list[str], options: ReadOptions) -> tuple[str, _Line] | None:
    """The separator and line that name most of the wanted columns. A header that lacks a few is still found."""
    keys = set(map(name_key, options.names))
    best, most = None, 0
    for separator in separators:
        for line, below in zip_longest(lines := head.lines(separator), lines[1:]):
            if len(line.cells) < 2:
                continue
            named = len(keys.intersection(map(name_key, line.cells)))
            # A title may name them all too, as a query does, but the next line then has another width.
            if named == len(keys) and (not below or len(below.cells) - len(line.cells) in (0, 1)):
                return separator, line
            # An id may happen to be a column's name, and so may a word of a title.
            is_row = options.all_columns and (2 * named < len(keys) or any(map(is_number, line.cells)))
            if named > most and (named == len(keys) or (not is_row and (separator != " " or len(separators) == 1))):
                best, most = (separator, line), named
    return best


def _fit(lines: list[_Line], width: int) -> tuple[int, int, int]:
    """A sort key: the more lines have `width` cells, or one more, the better their separator fits."""
    widths = [len(line.cells) for line in lines]
    return widths.count(width) + widths.count(width + 1), widths.count(width), sum(widths)


def _is_title(line: _Line, width: int) -> bool:
    return bool(line.cells) and line.filled <= max(1, width // 2) and not any(map(_is_value, line.cells))


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_flag(cell)


def _with_unnamed_column(dialect: Dialect, rows: list[list[str]]) -> Dialect:
    """Allows for one field more than there are names, if it is clearly a leading row id or a trailing separator."""
    if 2 * sum(len(row) == dialect.width + 1 for row in rows) <= len(rows):
        return dialect
    rows = [row for row in rows if len(row) == dialect.width + 1]
    ids, label = [row[0] for row in rows], next(iter(dialect.places.values()))
    label_stays, label_moves = (all(is_flag(row[place]) for row in rows) for place in (label, label + 1))
    distinct = len(set(ids)) == len(ids)
    # Distinct values alone prove little: they may be the first named column's, with the extra column somewhere else.
    counted = all(each.isdecimal() and len(each) < 40 for each in ids) and all(
        int(later) == int(earlier) + 1 for earlier, later in pairwise(ids)
    )
    leading = len(rows) >= 3 and (counted or (distinct and label == 0 and label_moves))
    trailing = not any(row[-1] for row in rows) and not (distinct and label_moves and not label_stays)
    if leading and label_stays:  # the column that counts may as well be the first named one
        leading, trailing = False, trailing and not label_moves
    if leading == trailing:
        return dialect  # which fails at the first row
    note = "unnamed first columns, taken for row ids and ignored" if leading else "separators that end each row ignored"
    places = {name: place + leading for name, place in dialect.places.items()}
    return replace(dialect, width=dialect.width + 1, places=places, notes=dialect.notes + Counter({note: 1}))

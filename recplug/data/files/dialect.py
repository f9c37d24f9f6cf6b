"""Detects a text file's separator, header and decimal mark from its first lines.

`csv.Sniffer` guesses from the look of the text alone. Here the job's column names decide, so that a title is skipped,
and a separator inside bags is not taken for the file's.
"""

import codecs
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import compress, count, zip_longest
from pathlib import Path

from recplug.data.files.cells import normalized_word
from recplug.data.files.layout import FieldLayout, counts_up, find_layout
from recplug.data.files.numbers import DecimalMark, decimal_mark, is_flag, is_number
from recplug.data.files.records import MAX_COLUMNS, MAX_LINE_BYTES, split_one
from recplug.data.files.table import ReadOptions, find_columns, name_key
from recplug.errors import InputError

LINE_END = re.compile(rb"\r\n|\r|\n")
EMPTY_LINES = "empty lines skipped"
TOO_LONG = f"the row is longer than {MAX_LINE_BYTES:,} bytes"
_SEPARATORS = ("\t", "::", ",", ";", "|", "\x01", " ")
_LINES_LOOKED_AT = 100
_REST_OF_LINE = re.compile(rb"\S[^\r\n]*")


def count_line_ends(text: bytes, start: int = 0, end: int | None = None) -> int:
    return text.count(b"\n", start, end) + text.count(b"\r", start, end) - text.count(b"\r\n", start, end)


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
    lacks_label: bool = False  # the label is wanted, and most of the first rows have a field too few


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
        self.starts: list[tuple[int, int]] = []  # each one's number and position
        number, end = 1, len(codecs.BOM_UTF8) if text.startswith(codecs.BOM_UTF8) else 0
        while len(self.starts) < _LINES_LOOKED_AT and (filled := _REST_OF_LINE.search(text, end)):
            start = max(end, *(text.rfind(line_end, end, filled.start()) + 1 for line_end in b"\r\n"))
            number += count_line_ends(text, end, start)
            self.starts.append((number, start))
            end = filled.end()
        self._lines: dict[str, list[_Line]] = {}

    def lines(self, separator: str) -> list[_Line]:
        if separator not in self._lines:
            lines = self._lines[separator] = []
            for number, start in self.starts:
                if not lines or start >= lines[-1].end:  # or it is inside the quotes of the line before
                    cells, end = split_one(self.text, start, separator.encode())
                    words = [normalized_word(cell.decode(errors="replace"), "NFC") for cell in cells]
                    lines.append(_Line(number, start, end, words))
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
    # In rows to score, no label is parsed, and so none shows which lines are rows or where their fields lie.
    scoring = options.label is not None and options.label not in options.numeric
    optional = scoring and options.label not in options.names
    alone = options.separator or ("\t" if b"\t" in text else ",")  # the separator of a file of one column
    found = _header(head, separators, options)
    if not found and (optional or not options.all_columns):
        found = _lone_header(head, alone, options)
    if not found and options.label and len(options.all_columns or ()) == 2:
        # Each line may be one cell, such as a bag, whose spaces or bars do not part it from a label.
        parting = [each for each in separators if not optional or _parts_off_a_flag(head.lines(each))]
        separators = parting or [alone]
    if not (separators or found):
        raise InputError(f"{path}, line {head.starts[0][0]}: found no separator between fields; set data.separator")

    if found:
        separator, header = found
        names = header.cells
        places = find_columns(options.names, names, f"{path}, line {header.number}: the header", options.label)
        if separator == " " and not options.separator and not all(names[1:-1]):
            raise InputError(f"{path}, line {header.number}: spaces align the columns; save them with one separator")
        above = [line for line in head.lines(separator) if line.number < header.number]
        for line in above:
            if len(line.cells) == len(names) and _is_row(line, [places[name] for name in options.numeric], scoring):
                raise InputError(f"{path}, line {line.number}: this row is above the header, at line {header.number}")
        written = text[header.start : header.end]
        start = header.end + len(end[0] if (end := LINE_END.match(text, header.end)) else b"")
    elif options.all_columns:
        names, written = list(options.all_columns), b""
        places = find_columns(options.names, names, "data.columns")
        separator = max(separators, key=lambda each: _fit(head.lines(each), len(names), optional))
        lines = head.lines(separator)
        is_row = (not _is_title(line, len(names)) or (scoring and _may_be_scored(line, options)) for line in lines)
        first = next(compress(count(), is_row), 0)
        above, start = lines[:first], lines[first].start
    else:
        parted = f", parted by data.separator {options.separator!r}," if options.separator else ""
        raise InputError(
            f"{path}: none of its first {len(head.starts)} line(s) is a header of at most {MAX_COLUMNS:,} columns"
            f"{parted} that names {options.names[0]!r}; if it has no header, list all its columns as data.columns"
        )

    titles, first_line = sum(line.filled > 0 for line in above), 1 + count_line_ends(text, 0, start)
    empty = (header.number if found else first_line) - 1 - titles
    notes = Counter({"lines above the table skipped": titles, EMPTY_LINES: empty})
    dialect = Dialect(separator.encode(), len(names), places, written, start, first_line, "plain", +notes)
    rows = [line.cells for line in head.lines(separator) if line.start >= start and line.filled]
    label = _label_column(names, options.label)
    if scoring:
        wanted, numeric = list(places.values()), [places[name] for name in options.numeric]
        layout = find_layout(rows, len(names), wanted, numeric, label, optional and not found, str(path))
    else:
        layout = _unnamed_column(dialect, rows)
    short = 2 * sum(len(row) == len(names) - 1 for row in rows) > len(rows)
    dialect = replace(
        dialect,
        width=layout.width(len(names)),
        places={name: layout.field(place) for name, place in places.items()},
        notes=dialect.notes + layout.notes(),
        lacks_label=short and options.label in places,
    )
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


def _lone_header(head: _Head, separator: str, options: ReadOptions) -> tuple[str, _Line] | None:
    """The header of a file of one column, if the job wants only one besides the label."""
    keys = [name_key(name) for name in options.names if name != options.label]
    found = (line for line in head.lines(separator) if len(line.cells) == 1 and [name_key(line.cells[0])] == keys)
    return next(((separator, line) for line in found), None)


def _label_column(names: list[str], label: str | None) -> int | None:
    keys = list(map(name_key, names))
    if label in names:
        return names.index(label)
    return keys.index(name_key(label)) if label and name_key(label) in keys else None


def _parts_off_a_flag(lines: list[_Line]) -> bool:
    return all(len(line.cells) == 2 for line in lines) and any(
        all(is_flag(line.cells[place]) for line in lines) for place in (0, 1)
    )


def _fit(lines: list[_Line], width: int, label_optional: bool) -> tuple[int, int, int]:
    """A sort key: the more lines have `width` cells, or one more, the better their separator fits."""
    widths = [len(line.cells) for line in lines]
    near = widths.count(width) + widths.count(width + 1) + label_optional * widths.count(width - 1)
    return near, widths.count(width), sum(widths)


def _is_row(line: _Line, numeric: list[int], scoring: bool) -> bool:
    """Whether a line of the table's width is one of its rows. In training, the first numeric column is the label."""
    if scoring:
        return line.filled == len(line.cells) or any(_is_value(line.cells[place]) for place in numeric)
    return bool(numeric) and _is_value(line.cells[numeric[0]])


def _is_title(line: _Line, width: int) -> bool:
    return bool(line.cells) and line.filled <= max(1, width // 2) and not any(map(_is_value, line.cells))


def _may_be_scored(line: _Line, options: ReadOptions) -> bool:
    """A row with no label and few ids looks like a title, unless its only text stands where a number belongs."""
    columns = options.all_columns or ()
    if len(line.cells) < len(columns) - 1:
        return False
    first = next(name for name in columns if name != options.label or len(line.cells) >= len(columns))
    return not (line.filled == 1 and line.cells[0] and first in (options.label, *options.numeric))


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_flag(cell)


def _unnamed_column(dialect: Dialect, rows: list[list[str]]) -> FieldLayout:
    """Allows for one field more than there are names, if it is clearly a leading row id or a trailing separator."""
    if 2 * sum(len(row) == dialect.width + 1 for row in rows) <= len(rows):
        return FieldLayout()
    rows = [row for row in rows if len(row) == dialect.width + 1]
    ids, label = [row[0] for row in rows], next(iter(dialect.places.values()))
    label_stays, label_moves = (all(is_flag(row[place]) for row in rows) for place in (label, label + 1))
    distinct = len(set(ids)) == len(ids)
    # Distinct values alone prove little: they may be the first named column's, with the extra column somewhere else.
    leading = len(rows) >= 3 and (counts_up(ids) or (distinct and label == 0 and label_moves))
    trailing = not any(row[-1] for row in rows) and not (distinct and label_moves and not label_stays)
    if leading and label_stays:  # the column that counts may as well be the first named one
        leading, trailing = False, trailing and not label_moves
    if leading == trailing:
        return FieldLayout()  # which fails at the first row
    return FieldLayout(None, leading, trailing)

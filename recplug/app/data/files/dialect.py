"""Detects from a text file's first lines its separator, header and decimal mark, and which field is which column.

`csv.Sniffer` guesses from the look of the text alone. Here the job's column names decide, so that a title is skipped,
and a separator inside bags is not taken for the file's.
"""

import codecs
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count, pairwise, product, starmap, zip_longest
from pathlib import Path
from typing import NamedTuple

from recplug.app.data.files.records import MAX_COLUMNS, MAX_LINE_BYTES, split_one
from recplug.app.data.files.table import (
    DecimalMark,
    ReadOptions,
    decimal_mark,
    find_columns,
    is_flag,
    is_number,
    name_key,
    normalized_word,
    parse_number,
)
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
    rows = [line.cells for line in head.lines(separator) if line.start >= start and line.filled]
    label = _label_column(names, options.label)
    if scoring:
        wanted, numeric = list(places.values()), [places[name] for name in options.numeric]
        layout = _find_layout(rows, len(names), wanted, numeric, label, optional and not found, str(path))
    else:
        layout = _unnamed_column(rows, len(names), next(iter(places.values())))
    short = 2 * sum(len(row) == len(names) - 1 for row in rows) > len(rows)
    lacks_label = short and options.label in places
    width, places = layout.width(len(names)), {name: layout.field(place) for name, place in places.items()}
    numbers = (row[places[name]] for row in rows if len(row) == width for name in options.numeric)
    decimal = options.decimal or decimal_mark(numbers, separator)
    guess = Counter({"files taken to have a decimal comma": int(decimal == "," and not options.decimal)})
    notes = notes + layout.notes() + guess
    return Dialect(separator.encode(), width, places, written, start, first_line, decimal, notes, lacks_label)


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


class _FieldLayout(NamedTuple):
    """How a file's fields differ from the columns that its header or data.columns names."""

    dropped: int | None = None  # the index of the label's column, if the rows lack it
    leading: bool = False  # a row id comes first
    trailing: bool = False  # a separator ends the row

    def width(self, columns: int) -> int:
        return columns - (self.dropped is not None) + self.leading + self.trailing

    def field(self, column: int) -> int:
        return column + self.leading - (self.dropped is not None and column > self.dropped)

    def notes(self) -> Counter[str]:
        notes = {
            "files with a field too few, taken to lack the label": int(self.dropped is not None),
            "unnamed first columns, taken for row ids and ignored": int(self.leading),
            "separators that end each row ignored": int(self.trailing),
        }
        return +Counter(notes)


def _find_layout(
    rows: list[list[str]],
    columns: int,
    wanted: list[int],
    numeric: list[int],
    label: int | None,
    optional: bool,
    where: str,
) -> _FieldLayout:
    """The layout that the first rows fit. If several do, and they give the `wanted` columns other fields, it refuses.

    `wanted`, `numeric` and `label` are indices among the `columns`. The rows may lack the label if it is `optional`.
    """
    if not rows:
        return _FieldLayout()
    width = Counter(map(len, rows)).most_common(1)[0][0]
    fields = list(zip(*(row for row in rows if len(row) == width), strict=True))
    choices = product((None, label) if optional and label is not None else (None,), (False, True), (False, True))
    layouts = [layout for layout in starmap(_FieldLayout, choices) if layout.width(columns) == width]
    if len(layouts) < 2:
        return layouts[0] if layouts and not layouts[0].leading else _FieldLayout()
    counted, distinct = len(fields[0]) > 1 and _counts_up(fields[0]), len(set(fields[0])) == len(fields[0])

    def labels(layout: _FieldLayout) -> Sequence[str]:
        return () if label is None or layout.dropped is not None else fields[layout.field(label)]

    def fits(layout: _FieldLayout) -> bool:
        flags = bool(labels(layout)) and all(map(is_flag, labels(layout)))
        return (
            (not layout.leading or counted or (distinct and (flags or (width > columns and len(fields[0]) == 1))))
            and not (layout.trailing and any(fields[-1]))
            and all(map(_are_numbers, (labels(layout), *(fields[layout.field(column)] for column in numeric))))
        )

    fitting = list(filter(fits, layouts))
    if len({tuple(map(layout.field, wanted)) for layout in fitting}) == 1:
        # As in training, a row id that does not count up is believed only before a label in the first column.
        if not fitting[0].leading or counted or (label == 0 and len(fields[0]) > 2):
            return fitting[0]
        return _FieldLayout()  # which fails at the first row
    if not fitting and (
        width > columns or _are_numbers(labels(_FieldLayout())) or (label == 0 and distinct and columns > 2)
    ):
        return _FieldLayout()  # which fails at a bad cell, or has row ids in the label's place
    doubt = "they have the label" if width == columns else "the extra one is the first or the last"
    or_else = ", or remove the label's" if width == columns else ""
    raise InputError(
        f"{where}: its rows have {width} fields, and it is not clear whether {doubt}, since a row id or a separator "
        f"at the end may be among them; give the file a header that names every field{or_else}"
    )


def _are_numbers(cells: Sequence[str]) -> bool:
    """Whether at least half of the filled cells are numbers, so that one bad cell does not decide a layout."""
    filled = [cell for cell in cells if cell != "?" and not math.isnan(parse_number(cell, "open"))]
    return 2 * sum(is_number(cell) or is_flag(cell) for cell in filled) >= len(filled)


def _unnamed_column(rows: list[list[str]], columns: int, label: int) -> _FieldLayout:
    """Allows for one field more than there are names, if it is clearly a leading row id or a trailing separator."""
    if 2 * sum(len(row) == columns + 1 for row in rows) <= len(rows):
        return _FieldLayout()
    rows = [row for row in rows if len(row) == columns + 1]
    ids = [row[0] for row in rows]
    label_stays, label_moves = (all(is_flag(row[place]) for row in rows) for place in (label, label + 1))
    distinct = len(set(ids)) == len(ids)
    # Distinct values alone prove little: they may be the first named column's, with the extra column somewhere else.
    leading = len(rows) >= 3 and (_counts_up(ids) or (distinct and label == 0 and label_moves))
    trailing = not any(row[-1] for row in rows) and not (distinct and label_moves and not label_stays)
    if leading and label_stays:  # the column that counts may as well be the first named one
        leading, trailing = False, trailing and not label_moves
    if leading == trailing:
        return _FieldLayout()  # which fails at the first row
    return _FieldLayout(None, leading, trailing)


def _counts_up(ids: Sequence[str]) -> bool:
    return all(each.isdecimal() and len(each) < 40 for each in ids) and all(
        int(later) == int(earlier) + 1 for earlier, later in pairwise(ids)
    )

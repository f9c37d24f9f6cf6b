"""Splits delimited text into records and cells.

pyarrow.csv cannot stand in for this. It reports neither a record's line, which errors need, nor its byte position,
which ranks that share a file need. It refuses `::` and a space before an opening quote, and it joins the rows of
a raw tab-separated log at a stray quote. DuckDB's reader fails on a title above the header, on mixed line ends and
on a line of spaces.
"""

from typing import NamedTuple

import numba
import numpy as np

from recplug.kernels.cpu.native import native

MAX_LINE_BYTES = 8 << 20
MAX_COLUMNS = 20_000

# Why splitting stopped.
DONE, NEEDS_MORE, WRONG_WIDTH, OPEN_QUOTE, TOO_LONG = range(5)
# What a quote at the start of a cell means. Tab-separated logs are often raw, so there it may be just a character.
_NEVER_QUOTES, _MAY_QUOTE, _QUOTES = range(3)

_TAB, _LF, _CR, _END_OF_DOS_FILE, _SPACE, _QUOTE = b'\t\n\r\x1a "'
_NOT_QUOTED, _NOT_CLOSED, _UNKNOWN = -1, -2, -3

_kernel = native(allocates=True)
_helper = numba.njit(inline="always")


class Records(NamedTuple):
    bounds: np.ndarray  # [records, width, 2]: where each cell starts and ends, inside its quotes
    lines: np.ndarray  # [records]: the lines before each
    end: int  # the position after the last record, where the record that `status` is about starts
    line_count: int  # the lines before `end`
    status: int
    fields: int  # of the record at `end`, if its width is wrong
    empty: int  # lines skipped
    headers: int  # repeats of the header skipped
    multiline: int  # records with a line break inside quotes


def split_records(data: bytes, separator: bytes, width: int, header: bytes, stop: int, final: bool) -> Records:
    """The whole records that start before `stop`, up to the first bad one. `final` says that the file ends here."""
    line_ends = sum(int(np.count_nonzero(_view(data) == end)) for end in (_LF, _CR))
    bounds = np.empty((min(line_ends, len(data) // max(width - 1, 1)) + 2, width, 2), np.int32)
    lines = np.empty(len(bounds), np.int64)
    count, *rest = _split(
        _view(data), _view(separator), _quoting(separator), _view(header), stop, final, MAX_LINE_BYTES, bounds, lines
    )
    return Records(bounds[:count], lines[:count], *rest)


def split_one(data: bytes, start: int, separator: bytes) -> tuple[list[bytes], int]:
    """The cells of the record at `start`, and where it ends. One that is broken or too wide has no cells."""
    arguments = _view(data), start, _view(separator), _quoting(separator), True, 0
    status, width, _, _, _ = _record(*arguments, np.empty((0, 2), np.int32))
    if status != DONE or width > MAX_COLUMNS:
        return [], start
    bounds = np.empty((1, width, 2), np.int32)
    _, _, end, _, _ = _record(*arguments, bounds[0])
    text, offsets = gather_columns(data, bounds, np.arange(width))
    return [text[first:last].tobytes() for first, last in offsets], end


def gather_columns(data: bytes, bounds: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cells of distinct columns end to end, trimmed and unescaped, and their offsets as [columns, records + 1]."""
    size = int(bounds[-1, -1, 1] - bounds[0, 0, 0]) if len(bounds) else 0
    text, offsets = np.empty(size, np.uint8), np.empty((len(columns), len(bounds) + 1), np.int32)
    _gather(_view(data), bounds, columns, text, offsets)
    return text, offsets


def _view(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8)


def _quoting(separator: bytes) -> int:
    return {b"::": _NEVER_QUOTES, b"\x01": _NEVER_QUOTES, b"\t": _MAY_QUOTE}.get(separator, _QUOTES)


@_helper
def _matches(data: np.ndarray, position: int, word: np.ndarray) -> bool:
    index = 0
    while index < len(word) and position + index < len(data) and data[position + index] == word[index]:
        index += 1
    return index == len(word)


@_helper
def _line_end(data: np.ndarray, position: int) -> int:
    """The length of the line end at a position: 0 if there is none."""
    if data[position] == _CR:
        return 2 if position + 1 < len(data) and data[position + 1] == _LF else 1
    return 1 if data[position] == _LF else 0


@_kernel
def _are_whole_rows(data: np.ndarray, position: int, width: int) -> bool:
    """Whether the next two lines that are not empty each have the tabs of a whole row."""
    for _ in range(2):
        tabs = 0
        while position < len(data) and not _line_end(data, position):
            tabs += data[position] == _TAB
            position += 1
        if tabs != width - 1:
            return False
        while position < len(data) and _line_end(data, position):
            position += 1
    return True


@_kernel
def _closing_quote(data: np.ndarray, opening: int, separator: np.ndarray, final: bool) -> tuple[int, int, int]:
    """Where the quote closes, where its cell ends, and the line breaks between."""
    position, breaks = opening + 1, 0
    while position < len(data):
        if data[position] != _QUOTE:
            length = _line_end(data, position)
            breaks += length > 0
            position += max(length, 1)
        elif position + 1 < len(data) and data[position + 1] == _QUOTE:
            position += 2
        else:
            end = position + 1
            while end < len(data) and data[end] == _SPACE and separator[0] != _SPACE:
                end += 1
            if end + len(separator) > len(data) and not final:
                break
            if end == len(data) or _line_end(data, end) or _matches(data, end, separator):
                return position, end, breaks
            return _NOT_CLOSED if breaks else _NOT_QUOTED, 0, breaks  # the latter is a cell such as: "Cats" (1998)
    return _NOT_CLOSED if final else _UNKNOWN, 0, breaks


@_kernel
def _record(
    data: np.ndarray, start: int, separator: np.ndarray, quoting: int, final: bool, width: int, bounds: np.ndarray
) -> tuple[int, int, int, int, int]:
    """Fills `bounds`. Gives the status, the cells, the record's end without and with its line end, and its lines.

    `width` is that of the table, or 0 if it is not known.
    """
    size, mark = np.uint64(len(data)), separator[0]
    one = np.uint64(1)  # unsigned positions spare each read the check for a negative index
    position, fields, lines = np.uint64(start), 0, 1
    while True:
        first = position
        while position < size and data[position] == _SPACE and mark != _SPACE:
            position += one
        closing, end, breaks = _NOT_QUOTED, 0, 0
        if quoting != _NEVER_QUOTES and position < size and data[position] == _QUOTE:
            closing, end, breaks = _closing_quote(data, np.int64(position), separator, final)
            if quoting == _MAY_QUOTE and (closing == _NOT_CLOSED or (breaks and _are_whole_rows(data, start, width))):
                closing = _NOT_QUOTED
            if closing in (_UNKNOWN, _NOT_CLOSED):
                return NEEDS_MORE if closing == _UNKNOWN else OPEN_QUOTE, fields, 0, 0, 0
        if closing >= 0:
            first, last, position = position + one, np.uint64(closing), np.uint64(end)
            lines += breaks
        else:
            while position < size:
                byte = data[position]
                if byte == mark:
                    if len(separator) == 1 or _matches(data, np.int64(position), separator):
                        break
                elif byte <= _CR and byte in (_LF, _CR):
                    break
                position += one
            last = position
        if fields < len(bounds):
            bounds[fields, 0], bounds[fields, 1] = first, last
        fields += 1
        if position + one >= size and not final:  # a CR here may be half of a CRLF
            return NEEDS_MORE, fields, 0, 0, 0
        if position == size or data[position] != mark:
            end = int(np.int64(position))
            return DONE, fields, end, end + (_line_end(data, end) if position < size else 0), lines
        position += np.uint64(len(separator))


@_helper
def _is_empty(data: np.ndarray, position: int, end: int, separator: np.ndarray) -> bool:
    while position < end:
        if _matches(data, position, separator):
            position += len(separator)
        elif data[position] in (_SPACE, _TAB, _QUOTE, _END_OF_DOS_FILE):
            position += 1
        else:
            break
    return position >= end


@_kernel
def _split(
    data: np.ndarray,
    separator: np.ndarray,
    quoting: int,
    header: np.ndarray,
    stop: int,
    final: bool,
    max_bytes: int,
    bounds: np.ndarray,
    lines: np.ndarray,
) -> tuple[int, int, int, int, int, int, int, int]:
    count = position = line = fields = empty = headers = multiline = 0
    status, width = DONE, bounds.shape[1]
    while position < min(stop, len(data)):
        if data[position] == _LF:  # an empty line, of which there may be millions
            position, line, empty = position + 1, line + 1, empty + 1
            continue
        # Files that were joined end to end each bring their byte-order mark.
        marked = position + 2 < len(data) and data[position] == 0xEF and data[position + 1] == 0xBB
        first = position + 3 if marked and data[position + 2] == 0xBF else position
        status, fields, end, after, spanned = _record(data, first, separator, quoting, final, width, bounds[count])
        if status in (DONE, NEEDS_MORE) and (end if status == DONE else len(data) - 2) - position > max_bytes:
            status = TOO_LONG
        if status != DONE:
            break
        if _is_empty(data, first, end, separator):
            empty += 1
        elif end - first == len(header) and _matches(data, first, header):
            headers += 1
        elif fields != width:
            status = WRONG_WIDTH
            break
        else:
            lines[count] = line
            multiline += spanned > 1
            count += 1
        position, line = after, line + spanned
    return count, position, line, status, fields, empty, headers, multiline


@_kernel
def _gather(data: np.ndarray, bounds: np.ndarray, columns: np.ndarray, text: np.ndarray, offsets: np.ndarray) -> None:
    # Record by record, each column into a stretch of its own: column by column, the cache misses cost twice the time.
    ends, one = np.zeros(len(columns), np.uint64), np.uint64(1)
    for record in range(len(bounds)):
        for index, column in enumerate(columns[:-1]):
            ends[index + 1] += np.uint64(bounds[record, column, 1] - bounds[record, column, 0])
    ends = np.cumsum(ends)
    offsets[:, 0] = ends
    for record in range(len(bounds)):
        for index, column in enumerate(columns):
            first, last = np.uint64(bounds[record, column, 0]), np.uint64(bounds[record, column, 1])
            quoted = first > 0 and data[first - one] == _QUOTE  # which no separator holds
            while first < last and data[first] <= _SPACE:
                first += one
            while first < last and data[last - one] <= _SPACE:
                last -= one
            end = ends[index]
            while first < last:
                text[end] = data[first]
                end += one
                first += one
                if quoted and data[first - one] == _QUOTE:
                    first += one
            offsets[index, record + 1] = ends[index] = end

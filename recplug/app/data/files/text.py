"""Reads text files. A position is a byte of the text, after it is decompressed and converted to UTF-8.

`TextFile` gives the rows of delimited text. It reads through `Text`, as JSON Lines does.
"""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from xopen import xopen

from recplug.app.data.files import records
from recplug.app.data.files.dialect import EMPTY_LINES, LINE_END, TOO_LONG, count_line_ends, sniff_dialect
from recplug.app.data.files.table import LABEL_MISSING, Doubts, ReadOptions, RowBlock, codec_errors, encoding_doubts
from recplug.errors import InputError

_BLOCK_BYTES = 1 << 21
_BLOCK_ROWS = 1 << 13
_PART_BYTES = 1 << 25
_HEAD_BYTES = 1 << 16
_STREAM_BYTES = 1 << 20  # decompressed at once
_SAMPLE_BYTES = 1 << 22  # from which a stream's size is estimated
_GUESSES = 100
_BLANK = b' \t\r\n,;|"'
_BINARY = re.compile(rb"PK\x03\x04|[^\r\n\0]*\0")  # zip and xlsx, or a NUL in the first line
# xopen takes any file that starts with "BZh" for bzip2, but the first id of a text file may start so too.
_NOT_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))")


class TextFile:
    """A `TableFile` of delimited text, such as CSV."""

    def __init__(self, text: "Text", options: ReadOptions) -> None:
        # MovieLens 1M has titles in Latin-1, of which only the year is read.
        self._text, self._titles = text, () if options.encoding else options.titles
        try:
            self._dialect = sniff_dialect(text.path, text.head, options)
        except InputError as error:
            if not (hint := text.encoding_hint()):
                text.check_encoding(text.head[: text.head.rfind(b"\n") + 1], 1)
            raise InputError(f"{error}{hint}") from None
        self.start, self.first_line, self.notes = self._dialect.start, self._dialect.first_line, self._dialect.notes
        text.check_encoding(text.head[: self.start], 1)

    def part_starts(self) -> range:
        return self._text.part_starts(self.start)

    def row_near(self, position: int) -> int:
        """A line may start inside quotes, so this takes the first line from which the next rows parse."""
        text = self._text.lines(position - 1, 0)
        for end in islice(LINE_END.finditer(text), _GUESSES):
            if self._split(text[end.end() :], len(text), final=False).status in (records.DONE, records.NEEDS_MORE):
                return position - 1 + end.end()
        return position

    def read(self, start: int, stop: int, line: int) -> RowBlock:
        size = self._text.block_bytes(start, line)
        while True:
            data = self._text.read(start, size, line)
            found = self._split(data, stop - start, final=len(data) < size)
            if found.end or found.status != records.NEEDS_MORE:
                break
            size *= 2
        if found.status not in (records.DONE, records.NEEDS_MORE):
            row = LINE_END.split(data[found.end :], 1)[0]
            if not self._titles:
                self._text.check_encoding(data[: found.end] + row, line)
            cause = self._cause(found, row) + ("" if row.isascii() else self._text.encoding_hint())
            raise InputError(f"{self._text.path}, line {line + found.line_count}: {cause}")
        cells = self._columns(data, found.bounds)
        doubts: Doubts = set()
        if not data.isascii():
            for name in self._titles:
                titles = cells[name].view(pa.binary()).to_pylist()
                cells[name] = pa.array([each and each.decode(errors="replace") for each in titles], pa.string())
            if not (self._titles and all(map(_is_utf8, cells.values()))):
                doubts = self._text.check_encoding(data[: found.end], line)
        notes = Counter({EMPTY_LINES: found.empty, "repeated headers skipped": found.headers})
        notes["rows with a line break inside quotes"] = found.multiline
        place = line + found.lines, start + found.end, line + found.line_count
        return RowBlock(
            self._text.path, cells, *place, "line", self._dialect.decimal, +notes, doubts=doubts, delimited=True
        )

    def _split(self, data: bytes, stop: int, final: bool) -> records.Records:
        dialect = self._dialect
        return records.split_records(data, dialect.separator, dialect.width, dialect.header, stop, final)

    def _cause(self, found: records.Records, row: bytes) -> str:
        dialect = self._dialect
        if found.status == records.WRONG_WIDTH:
            cause = f"{found.fields} fields, expected {dialect.width}"
            if dialect.lacks_label and found.fields == dialect.width - 1:
                return f"{cause}; {LABEL_MISSING}"
        elif found.status == records.OPEN_QUOTE:
            cause = f"field {found.fields + 1} has no closing quote"
        else:
            cause = f"{TOO_LONG}, or it has no closing quote"
        if b'\\"' in row:
            return f'{cause}; a quote inside quotes has to be doubled, and not written as \\"'
        if found.status == records.WRONG_WIDTH and found.fields > dialect.width:
            if not dialect.header:
                return f"{cause}; check data.columns"
            if not len(found.bounds) and found.fields == dialect.width + 1:
                return f"{cause}; if each row has one more than the header, give that column a name"
        return cause

    def _columns(self, data: bytes, bounds: np.ndarray) -> dict[str, pa.Array]:
        places = np.unique(list(self._dialect.places.values()))  # an empty file has all at 0
        text, offsets = records.gather_columns(data, bounds, places)
        filled = np.packbits(offsets[:, 1:] > offsets[:, :-1], axis=1, bitorder="little")
        buffer, columns = pa.py_buffer(text), {}
        for index, place in enumerate(places.tolist()):
            buffers = [pa.py_buffer(filled[index]), pa.py_buffer(offsets[index]), buffer]
            columns[place] = pa.Array.from_buffers(pa.string(), len(bounds), buffers)
        return {name: columns[place] for name, place in self._dialect.places.items()}


def _is_utf8(cells: pa.Array) -> bool:
    try:
        cells.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


class Text:
    """A text file of any format: its bytes as UTF-8, its parts and blocks, and the errors of its encoding."""

    def __init__(self, path: Path, file: BufferedReader, encoding: str | None) -> None:
        self.path, self._encoding = path, encoding
        self._contents = _Contents(file, encoding)
        if encoding:
            self._compare_encodings(encoding)
        self.head = head = self.lines(0, 1)
        if _BINARY.match(head):
            raise InputError(f"{path} is not text or Parquet; save it as CSV, plain or as gzip, bzip2, xz or Zstandard")
        if len(head) > records.MAX_LINE_BYTES and head.isspace():
            raise InputError(
                f"{path} starts with more than {records.MAX_LINE_BYTES:,} bytes of empty lines; remove them"
            )
        # A rank parses whole blocks, so a block of short rows must not dwarf the rank's part of a window.
        line_bytes = len(head) // (count_line_ends(head) + 1) + 1
        self._block_bytes = min(_BLOCK_BYTES, _BLOCK_ROWS * line_bytes)

    def block_bytes(self, start: int, line: int) -> int:
        """How much to read at once. A stretch of empty lines has no rows to bound, and is passed in large blocks."""
        return self._block_bytes if self.read(start, 1 << 12, line).strip(_BLANK) else _BLOCK_BYTES

    def part_starts(self, start: int) -> range:
        return range(start, max(self._contents.estimated_size(), start + 1), _PART_BYTES)

    def lines(self, start: int, line: int) -> bytes:
        """At least four whole lines from `start` on, unless the file ends or a line is too long."""
        size = _HEAD_BYTES
        while len(text := self.read(start, size, line)) == size:
            whole = text[: max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1]
            if len(list(islice(LINE_END.finditer(whole.strip()), 4))) == 4:
                return whole
            if size > records.MAX_LINE_BYTES:
                return whole if whole.strip() else text
            size *= 4
        return text

    def read(self, start: int, size: int, line: int) -> bytes:
        try:
            return self._contents.read(start, size)
        except (OSError, UnicodeError) as error:
            cause = f"the file is damaged or cut short: {error}"
            hint = self.encoding_hint() if isinstance(error, UnicodeError) else ""
            raise InputError(f"{self.path}, after line {line}: {cause}{hint}") from None

    def _compare_encodings(self, given: str) -> None:
        """Refuses a file whose first bytes contradict data.encoding."""
        detected = self._contents.detected
        is_swapped = self._contents.sample.decode(given, "replace").startswith("\ufffe")  # a byte-order mark
        if is_swapped or (detected != "utf-8" and detected.split("-")[:2] != given.split("-")[:2]):
            raise InputError(f"{self.path} starts as {detected} does, but data.encoding is {given}; correct the key")

    def check_encoding(self, text: bytes, line: int) -> Doubts:
        """Refuses whole lines, from `line` on, that are not valid in the file's encoding."""
        try:
            decoded = text.decode()
        except UnicodeDecodeError as error:
            where = f"{self.path}, line {line + count_line_ends(text, 0, error.start)}"
            if self._encoding:
                raise InputError(f"{where} is not {self._encoding} text; correct data.encoding") from None
            raise InputError(f"{where} is not UTF-8 text; set data.encoding, such as to cp1252 or shift_jis") from None
        if not self._encoding or self._encoding.startswith("utf"):
            return set()
        return encoding_doubts(decoded.encode(self._encoding, codec_errors(self._encoding, "replace")), self._encoding)

    def encoding_hint(self) -> str:
        """The end of an error that a wrong encoding may have caused."""
        if self._encoding:
            return f"; or correct data.encoding, if the file is not {self._encoding}"
        if self._contents.detected.endswith(("-le", "-be")):  # no byte-order mark, and binary files have zeros too
            return f"; the file was taken for {self._contents.detected}, but perhaps it is not text or Parquet"
        return ""


class _Contents:
    """Plain UTF-8 is read in place. Any other file is a stream: a read before the last one's start rewinds it.

    Bytes that are not valid in the user's `encoding` come out as invalid UTF-8, so that the caller can name their line.
    """

    def __init__(self, file: BufferedReader, encoding: str | None) -> None:
        self._file, self._file_bytes = file, file.seek(0, 2)
        source = self._decompressed()
        self.sample = _read(source, 1 << 16)  # the first bytes, in the file's own encoding
        self.detected = json.detect_encoding(self.sample)  # UTF-8, UTF-16 or UTF-32
        # Where the user gives only "utf-16", the file tells the byte order.
        self._encoding = encoding if encoding and not self.detected.startswith(encoding) else self.detected
        self._errors = codec_errors(encoding, "surrogateescape") if encoding else "strict"
        self._in_place = source is file and self._encoding.startswith("utf-8")
        self._rewind()

    def read(self, start: int, size: int) -> bytes:
        """Returns fewer than `size` bytes only at the end of the file."""
        if self._in_place:
            self._file.seek(start)
            return self._file.read(size)
        if start < self._held_from:
            self._rewind()
        while True:
            passed = min(start - self._held_from, len(self._held))
            del self._held[:passed]
            self._held_from += passed
            if len(self._held) >= size or (block := next(self._blocks, None)) is None:
                return bytes(memoryview(self._held)[:size])
            self._held += block

    def estimated_size(self) -> int:
        """Extrapolates from the first megabytes. It errs high, since one rank alone checks all that lies past it."""
        if self._in_place:
            return self._file_bytes
        self._rewind()
        grown = 0
        with suppress(StopIteration, OSError, UnicodeError):  # whoever reads up to a fault reports it, with its line
            while self._file.tell() <= _SAMPLE_BYTES and grown < 16 * _SAMPLE_BYTES:
                grown += len(next(self._blocks))
        size = int(1.25 * self._file_bytes * grown / max(self._file.tell(), 1))
        self._rewind()
        return size

    def _decompressed(self) -> BinaryIO:
        self._file.seek(0)
        return self._file if _NOT_BZIP2.match(self._file.peek()) else xopen(self._file, "rb", threads=0)

    def _rewind(self) -> None:
        source = self._decompressed()
        self._blocks: Iterator[bytes] = iter(lambda: _read(source, _STREAM_BYTES), b"")
        if not self._encoding.startswith("utf-8"):
            texts = codecs.iterdecode(self._blocks, self._encoding, self._errors)
            self._blocks = (text.encode(errors="surrogatepass") for text in texts)
        self._held, self._held_from = bytearray(), 0


def _read(source: BinaryIO, size: int) -> bytes:
    try:
        return source.read(size)
    except Exception as error:  # each of xopen's decompressors has an error type of its own
        raise OSError(error) from None

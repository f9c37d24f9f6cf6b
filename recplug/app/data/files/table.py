"""What the readers of all formats share: their interface, their blocks of rows, and the rules for text cells."""

import codecs
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recplug.errors import InputError, did_you_mean

# Each is a topic, and what one block suggests is wrong with its file. A block that has "" settles the topic for all.
Doubts = set[tuple[str, str]]
# A file that has not shown its mark is "plain" if 1.234 can be read as a fraction, and "open" if that is ambiguous.
DecimalMark = Literal[".", ",", "plain", "open"]

END = 2**62  # a position past the end of any file
LABEL_MISSING = "the label seems to be missing, and `recplug predict` scores such rows"
NOT_A_NUMBER, AMBIGUOUS = math.inf, -math.inf
_WORDS = {"true": 1.0, "false": 0.0, "t": 1.0, "f": 0.0, "yes": 1.0, "no": 0.0}
_WORDS |= dict.fromkeys(("", "na", "n/a", "nan", "-nan", "+nan", "null", "none", "\\n", "<na>"), math.nan)
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
_THOUSANDS = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other} ']\d{{3}})+([{mark}]\d*)?", re.ASCII)
    for mark, other in (".,", ",.")
}
_SPACE_AND_CONTROLS = bytes(range(0x21)).decode()
_LONGEST_WORD = 400


@dataclass(frozen=True)
class ReadOptions:
    """The columns to read, and the job's settings for its files. None means that each file tells."""

    names: tuple[str, ...]
    numeric: tuple[str, ...]  # those of `names` that hold numbers
    all_columns: tuple[str, ...] | None = None  # all the columns of a file that has no header
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    label: str | None = None  # the column that rows yet to be scored lack, whether or not it is among `names`
    copied: tuple[str, ...] = ()  # those of `names` that are only copied, and need no decoding
    titles: tuple[str, ...] = ()  # those of `names` of which only the ASCII matters, so that any other bytes will do


@dataclass(frozen=True)
class RowBlock:
    """Consecutive rows of a file. An empty cell is null."""

    path: Path
    cells: dict[str, pa.Array]
    lines: np.ndarray  # each row's line, from 1
    end: int  # the position after the last row
    next_line: int
    unit: Literal["line", "row"] = "line"
    decimal: DecimalMark = "plain"
    notes: Counter[str] = field(default_factory=Counter)  # what was skipped or filled in, and how often
    stored: dict[str, pa.Array] = field(default_factory=dict)  # the columns as a Parquet file has them
    doubts: Doubts = field(default_factory=set)
    delimited: bool = False  # so that a line break in an id suggests a stray quote

    def __len__(self) -> int:
        return len(self.lines)

    def error(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.path}, {self.unit} {self.lines[row]}: {cause}")

    def require(self, valid: np.ndarray, column: str, expected: str) -> None:
        """Raises an InputError for the first row whose `valid` is False."""
        if not valid.all():
            row = int(np.argmin(valid))
            cell = self.cells[column][row].as_py()
            raise self.error(row, f"{column} is {'empty' if cell is None else shown(cell)}; expected {expected}")

    def numbers(self, column: str, missing: bool = False, fix: str = "") -> np.ndarray:
        """The column as finite float64. An empty cell is NaN if `missing` is set. `fix` ends the error for text."""
        cells = self.cells[column]
        if pa.types.is_string(cells.type):
            values = parse_column(cells, self.decimal)
            self.require(values != AMBIGUOUS, column, "a clear decimal mark; set data.decimal to '.' or ','")
        else:
            try:
                values = _to_floats(cells)
            except pa.ArrowNotImplementedError:
                raise InputError(f"{self.path}: column {column!r} holds {cells.type}; expected numbers") from None
        expected = "a number with a decimal comma" if self.decimal == "," else "a number"
        self.require(~np.isinf(values), column, expected + fix)
        if not missing:
            self.require(~np.isnan(values), column, expected)
        if missing and (words := int(np.count_nonzero(np.isnan(values))) - cells.null_count):
            self.notes["cells such as NA or NaN, read as empty"] += words
        return values


class TableFile(Protocol):
    """An open file. A position is a byte of text or a row of Parquet. Reading backward may restart the file."""

    start: int  # the position of the first row
    first_line: int
    notes: Counter[str]  # what was skipped or guessed above the first row

    def part_starts(self) -> range:
        """Positions that divide the file into parts of equal work. Only the first is sure to start a row."""

    def row_near(self, position: int) -> int:
        """A guess at where the first row at or after `position` starts."""

    def read(self, start: int, stop: int, line: int) -> RowBlock:
        """The next block of rows that start in [start, stop), the first at `line`. Its `end` is `start` if none do."""


def check_doubts(path: Path, doubts: Doubts) -> None:
    """Refuses a file for a doubt that none of its blocks has settled."""
    for topic, problem in sorted(doubts):
        if (topic, "") not in doubts:
            raise InputError(f"{path}: {problem}")


def shown(cell: object) -> str:
    text = str(cell)
    return repr(text if len(text) <= 40 else f"{text[:40]}...")


def name_key(name: str) -> str:
    """The same key for `User ID`, `user_id` and `userId`."""
    return "".join(filter(str.isalnum, normalized_word(name, "NFKC").casefold())) or name


def find_columns(wanted: Sequence[str], names: Sequence[str], where: str, label: str | None = None) -> dict[str, int]:
    """The index in `names` of each wanted column. `where` starts an error's sentence, as in "a.csv: the header"."""
    loose = [name_key(name) for name in names]
    columns: dict[int, str] = {}
    for column in wanted:
        key = name_key(column)
        found = [place for place, name in enumerate(loose) if name == key]
        found = [place for place in found if names[place] == column] or found
        if not found:
            unused = [name[:40] for name in names if name and name not in wanted]
            hint = f"; {did_you_mean(column, unused)}" if unused else ""
            if column == label and all(name_key(other) in loose for other in wanted if other != label):
                hint = f"; {LABEL_MISSING}{hint}"
            raise InputError(f"{where} has no column named {column!r}{hint}")
        if len(found) > 1:
            raise InputError(f"{where} has {len(found)} columns named {column!r}; rename all but one")
        if (other := columns.setdefault(found[0], column)) != column:
            raise InputError(f"{where} has one column for both {other!r} and {column!r}; spell them alike")
    return {column: place for place, column in columns.items()}


def normalized_word(text: str, form: Literal["NFC", "NFKC"]) -> str:
    """A name or a number, normalized. Text too long for either is cut, since the time can grow with its square."""
    return unicodedata.normalize(form, text) if len(text) <= _LONGEST_WORD else f"{text[:_LONGEST_WORD]}..."


def trimmed(cells: pa.Array) -> pa.Array:
    """Strings as delimited text gives them: without spaces or control codes around, and null if they are empty."""
    return null_if_empty(pc.ascii_trim(cells, _SPACE_AND_CONTROLS))


def null_if_empty(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(cells, ""), None, cells)


def all_bytes(cells: pa.Array) -> bytes:
    """The cells' bytes, concatenated. One search in these is much faster than a search in each cell."""
    _, offsets, data = cells.buffers()
    if not len(cells) or data is None:
        return b""
    bounds = memoryview(offsets).cast("i")
    return data[bounds[cells.offset] : bounds[cells.offset + len(cells)]].to_pybytes()


def to_mask(flags: pa.Array) -> np.ndarray:
    """A boolean column as a NumPy array, with False for null."""
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def parse_column(cells: pa.Array, decimal: DecimalMark) -> np.ndarray:
    """Text cells as float64: NaN for a missing value, and NOT_A_NUMBER or AMBIGUOUS for a bad one."""
    if decimal in (".", "plain") or b"." not in all_bytes(cells):
        with suppress(pa.ArrowInvalid):
            return np.abs(values := _to_floats(cells), out=values, where=values == AMBIGUOUS)
    distinct = cells.fill_null("").dictionary_encode()
    parsed = np.array([parse_number(cell, decimal) for cell in distinct.dictionary.to_pylist()])
    return parsed[distinct.indices.to_numpy()]


def _to_floats(cells: pa.Array) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False, writable=True)


def parse_number(cell: str, decimal: DecimalMark) -> float:
    """A number as people and spreadsheets write it, with the results of `parse_column`."""
    text = _folded(cell)
    if text in _WORDS:
        return _WORDS[text]
    if decimal in _THOUSANDS:
        return _parse_with_mark(text, decimal)
    if decimal == "plain" and "," not in text:
        return _parse_with_mark(text, ".")
    by_point, by_comma = _parse_with_mark(text, "."), _parse_with_mark(text, ",")
    if by_comma in (by_point, NOT_A_NUMBER):
        return by_point
    # In a plain file, a decimal comma puts in doubt each 1.234 that was read as a fraction.
    return by_comma if by_point == NOT_A_NUMBER and decimal == "open" else AMBIGUOUS


def is_number(cell: str) -> bool:
    return any(_parse_with_mark(_folded(cell), mark) != NOT_A_NUMBER for mark in ".,")


def is_flag(cell: str) -> bool:
    """0 or 1, in any spelling."""
    return parse_number(cell, "open") in (0, 1)


def decimal_mark(cells: Iterable[str], separator: str) -> DecimalMark:
    """The decimal mark under which more of these cells are numbers."""
    texts = [_folded(cell) for cell in cells if "." in cell or "," in cell]
    points, commas = (sum(_parse_with_mark(text, mark) != NOT_A_NUMBER for text in texts) for mark in ".,")
    if points != commas:
        return "." if points > commas else ","
    # Spreadsheets use semicolons where the comma is the decimal mark. And real fractions seldom all look like 1.234.
    return "open" if separator == ";" or (texts and separator != ",") else "plain"


def _folded(cell: str) -> str:
    return normalized_word(cell, "NFKC").replace("\N{MINUS SIGN}", "-").strip().lower()


def _parse_with_mark(text: str, mark: str) -> float:
    other = "," if mark == "." else "."
    if _THOUSANDS[mark].fullmatch(text):
        text = re.sub(f"[{other} ']", "", text)
    if other in text or not _PLAIN.fullmatch(text := text.replace(mark, ".")):
        return NOT_A_NUMBER
    return value if math.isfinite(value := float(text)) else NOT_A_NUMBER


def _as_latin_1(error: UnicodeError) -> tuple[str | bytes, int]:
    assert isinstance(error, UnicodeDecodeError | UnicodeEncodeError)
    gap = error.object[error.start : error.end]
    return gap.encode("latin-1") if isinstance(gap, str) else gap.decode("latin-1"), error.end


# Python's cp1252 refuses five bytes, which Windows takes for the control codes of the same numbers, as Latin-1 does.
codecs.register_error("recplug.cp1252", _as_latin_1)


def codec_errors(encoding: str, otherwise: str) -> str:
    """The `errors` argument for a codec."""
    return "recplug.cp1252" if encoding == "cp1252" else otherwise


def encoding_doubts(raw: bytes, encoding: str) -> Doubts:
    """Text in another encoding is hardly ever valid UTF-8, while cp1252 and its like take UTF-8 for other letters."""
    if raw.isascii():
        return set()
    with suppress(UnicodeDecodeError):
        raw.decode()
        fix = "set that to utf-8, and save all the job's files so"
        return {("encoding", f"its text is valid UTF-8, but data.encoding is {encoding}; {fix}")}
    return {("encoding", "")}

"""What the readers of all formats share: their options, their interface, and the blocks of rows that they return."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import pyarrow as pa

from recplug.data.files.cells import Doubts, normalized_word
from recplug.data.files.numbers import AMBIGUOUS, DecimalMark, parse_column, to_floats
from recplug.errors import InputError, did_you_mean

END = 2**62  # a position past the end of any file
LABEL_MISSING = "the label seems to be missing, and `recplug predict` scores such rows"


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

    def numbers(self, column: str, missing: bool = False) -> np.ndarray:
        """The column as finite float64. An empty cell is NaN if `missing` is set, and else an error."""
        cells = self.cells[column]
        if pa.types.is_string(cells.type):
            values = parse_column(cells, self.decimal)
            self.require(values != AMBIGUOUS, column, "a clear decimal mark; set data.decimal to '.' or ','")
        else:
            try:
                values = to_floats(cells)
            except pa.ArrowNotImplementedError:
                raise InputError(f"{self.path}: column {column!r} holds {cells.type}; expected numbers") from None
        expected = "a number with a decimal comma" if self.decimal == "," else "a number"
        self.require(~np.isinf(values) if missing else np.isfinite(values), column, expected)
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

"""Delimited text as columns of bytes, with errors that name the file and the line.

Cells are never decoded, so UTF-8 and Latin-1 files read alike.
"""

import codecs
import csv
import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recplug.errors import InputError

_BLOCK_BYTES = 1 << 24
_UNIT_SEPARATOR = "\x1f"


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a file."""

    path: Path
    cells: pa.RecordBatch
    lines: np.ndarray  # each row's line in the file, from 1

    def __len__(self) -> int:
        return len(self.lines)

    def require(self, valid: np.ndarray, column: str, expected: str) -> None:
        """Refuses the first row that is not valid."""
        if not valid.all():
            row = int(np.argmin(valid))
            cell = self.cells[column][row].as_py().decode(errors="replace")
            found = repr(cell[:40]) if cell else "empty"
            raise InputError(f"{self.path}, line {self.lines[row]}: {column} is {found}; expected {expected}")

    def ids(self, column: str) -> pa.Array:
        self.require(_filled(self.cells[column]).to_numpy(zero_copy_only=False), column, "an id")
        return self.cells[column]

    def numbers(self, column: str, empty: bytes | None = None) -> np.ndarray:
        """The column as finite float64. An empty cell is read as `empty`, or else refused."""
        cells = self.cells[column]
        if empty is not None:
            cells = pc.if_else(_filled(cells), cells, empty)
        try:
            values = cells.cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:  # which does not say where
            values = np.array([_number_or_nan(cell) for cell in cells.to_pylist()])
        self.require(np.isfinite(values), column, "a number")
        return values


class DelimitedFile:
    """A file whose separator is the first of `separators` that occurs in its first line."""

    def __init__(self, path: Path, separators: Sequence[str]) -> None:
        self.path = path
        self._empty_lines = 0
        lines = _first_lines(path)
        self._leading_lines = next((number for number, line in enumerate(lines) if line), -1)
        if self._leading_lines < 0:
            raise InputError(f"{path} is empty")
        first_line = lines[self._leading_lines].decode("latin-1")
        self._where = f"{path}, line {self._leading_lines + 1}"
        if "\0" in first_line:
            raise InputError(f"{path} is not UTF-8 or Latin-1 text; if it is compressed, unpack it")
        self._separator = next((separator for separator in separators if separator in first_line), "")
        if not self._separator:
            raise InputError(f"{self._where}: expected fields separated by {' or '.join(map(repr, separators))}")
        self._quoted = self._separator == ","
        fields = next(csv.reader([first_line])) if self._quoted else first_line.split(self._separator)
        self._first_fields = [field.strip().lower() for field in fields]

    @property
    def notes(self) -> tuple[str, ...]:
        """What `read` has skipped."""
        return (f"{self.path}: empty lines skipped: {self._empty_lines:,}",) if self._empty_lines else ()

    def read(self, columns: Sequence[str]) -> Iterator[Rows]:
        """The columns, a block at a time. A header may name them in any order and case; without one, order counts."""
        has_header = any(column.lower() in self._first_fields for column in columns)
        names = self._names_from_header(columns) if has_header else list(columns)
        next_line = self._leading_lines + has_header + 1
        self._empty_lines, row_count = self._leading_lines, 0
        for cells in self._blocks(names, skipped_lines=next_line - 1):
            filled = functools.reduce(pc.or_, map(_filled, cells.columns))
            rows = Rows(self.path, cells.filter(filled), next_line + pc.indices_nonzero(filled).to_numpy())
            for name in names if self._quoted else ():
                # An open quote swallows the rows after it.
                broken = pc.match_substring(rows.cells[name], "\n").to_numpy(zero_copy_only=False)
                rows.require(~broken, name, "its closing quote on the same line")
            next_line += len(cells)
            self._empty_lines += len(cells) - len(rows)
            row_count += len(rows)
            yield rows
        if not row_count:
            raise InputError(f"{self.path} has no rows")

    def _names_from_header(self, columns: Sequence[str]) -> list[str]:
        names = [f"unused {position}" for position in range(len(self._first_fields))]
        for column in columns:
            if (count := self._first_fields.count(column.lower())) != 1:
                raise InputError(f"{self._where}: the header has {count or 'no'} columns named {column!r}")
            names[self._first_fields.index(column.lower())] = column
        return names

    def _blocks(self, names: list[str], skipped_lines: int) -> Iterator[pa.RecordBatch]:
        if len(self._separator) == 1:
            source, separator = pa.OSFile(os.fsencode(self.path)), self._separator
        else:  # pyarrow takes only one character
            text = self.path.read_bytes().replace(self._separator.encode(), _UNIT_SEPARATOR.encode())
            source, separator = pa.BufferReader(text), _UNIT_SEPARATOR
        # Rows keep their line numbers only on one thread, and with empty lines left in.
        read = pyarrow.csv.ReadOptions(
            column_names=names, skip_rows=skipped_lines, block_size=_BLOCK_BYTES, use_threads=False
        )
        parse = pyarrow.csv.ParseOptions(
            delimiter=separator, quote_char='"' if self._quoted else False, ignore_empty_lines=False
        )
        convert = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary()))
        try:
            yield from pyarrow.csv.open_csv(source, read, parse, convert)
        except pa.ArrowInvalid as error:
            # pyarrow has a callback for such rows, but fails to call it when the row is not UTF-8.
            if shape := re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+)", str(error)):
                raise InputError(f"{self.path}, line {shape[1]}: {shape[3]} fields, expected {shape[2]}") from None
            raise InputError(f"{self.path}: {str(error).splitlines()[0]}") from None


def _first_lines(path: Path) -> list[bytes]:
    try:
        with path.open("rb") as file:
            if not file.seekable():
                raise InputError(f"{path} is a pipe, and it must be read twice; save it as a file")
            return file.read(1 << 16).removeprefix(codecs.BOM_UTF8).splitlines()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _filled(cells: pa.Array) -> pa.Array:
    return pc.greater(pc.binary_length(cells), 0)


def _number_or_nan(cell: bytes) -> float:
    try:
        return float(cell)
    except ValueError:
        return np.nan

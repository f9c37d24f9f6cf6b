"""The file that `recplug predict` writes: Parquet or CSV, which appears only once it is whole."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from recplug.errors import ConfigError, InputError
from recplug.utils.drafts import Draft

_ENDINGS = (".parquet", ".csv")
_ROWS_PER_WRITE = 1 << 17  # and so of a Parquet row group
_FORMULA = r"^[=+\-@\t\r]"
_NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"


def check_prediction_file(path: Path, keep: Sequence[str], predictions: Sequence[str]) -> None:
    if path.suffix.lower() not in _ENDINGS:
        raise ConfigError(f"--out {path}: its ending chooses the format, and has to be {' or '.join(_ENDINGS)}")
    if taken := set(keep) & set(predictions):
        raise ConfigError(f"--keep {min(taken)}: the output has a column of that name already")


class PredictionFile:
    def __init__(self, path: Path, labels: int = 1) -> None:
        """The last `labels` columns of its tables are predictions."""
        self._path, self._is_csv, self._labels = path, path.suffix.lower() == ".csv", labels
        self._draft = Draft(path)
        self._writer: pa.csv.CSVWriter | pa.parquet.ParquetWriter | None = None
        self._schema: pa.Schema | None = None
        self._held: list[pa.Table] = []

    def add(self, tables: Sequence[pa.Table]) -> None:
        for table in tables:
            table = pa.table([_common(column.combine_chunks()) for column in table.columns], table.column_names)
            self._held.append(_for_spreadsheets(table, table.num_columns - self._labels) if self._is_csv else table)
        if sum(map(len, self._held)) >= _ROWS_PER_WRITE:
            self._write()

    def finish(self) -> None:
        if self._held:
            self._write()
        assert self._writer
        with self._explained():
            self._writer.close()
            self._draft.commit()

    def discard(self) -> None:
        """Does nothing after `finish`."""
        self._draft.discard()
        if self._writer:
            with suppress(OSError, pa.ArrowException):  # or it would report a full disk again, as it is collected
                self._writer.close()

    def _write(self) -> None:
        if not self._schema:  # a column of nulls alone may have text later on
            self._schema = pa.schema(
                each.with_type(pa.string()) if each.type == pa.null() else each for each in self._held[0].schema
            )
        table, self._held = pa.concat_tables(map(self._conformed, self._held)), []
        with self._explained():
            kind = pa.csv.CSVWriter if self._is_csv else pa.parquet.ParquetWriter
            self._writer = self._writer or kind(pa.OSFile(str(self._draft.path), "wb"), self._schema)
            self._writer.write_table(table)

    def _conformed(self, table: pa.Table) -> pa.Table:
        """Text is never cast to a number, which would turn 007 into 7."""
        assert self._schema
        for first, later in zip(self._schema, table.schema, strict=True):
            if not (later.type in (first.type, pa.null()) or (first.type == pa.string() and not later.type.num_fields)):
                raise InputError(
                    f"--keep {first.name}: it holds {first.type} in the first file, and {later.type} in a later one; "
                    "predict each kind of file by itself, or write CSV"
                )
        return table.cast(self._schema)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error}") from None


def _common(cells: pa.Array) -> pa.Array:
    """The same values, in one type for all the ways in which Arrow stores text."""
    cells = cells.dictionary_decode() if isinstance(cells, pa.DictionaryArray) else cells
    return cells.cast(pa.string()) if cells.type in (pa.large_string(), pa.string_view()) else cells


def _for_spreadsheets(table: pa.Table, kept: int) -> pa.Table:
    columns = table.columns
    for index, name in enumerate(table.column_names[:kept]):
        try:
            columns[index] = _as_text(table[name].combine_chunks())
        except (ValueError, pa.ArrowException):
            raise InputError(f"--keep {name}: CSV cannot hold its {table[name].type}; write Parquet") from None
    return pa.table(columns, _as_text(pa.array(table.column_names)).to_pylist())


def _as_text(cells: pa.Array) -> pa.Array:
    """A spreadsheet would run a cell that starts as a formula does, so that gets an apostrophe in front."""
    cells = cells.storage if isinstance(cells, pa.ExtensionArray) else cells
    if cells.type.num_fields or "binary" in str(cells.type):
        write = partial(json.dumps, ensure_ascii=False, default=str) if cells.type.num_fields else bytes.hex
        return pa.array([None if each is None else write(each) for each in cells.to_pylist()], pa.string())
    text = cells.cast(pa.string())
    is_formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)

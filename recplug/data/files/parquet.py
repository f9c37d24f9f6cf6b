"""Reads a Parquet file. A position is a row."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from recplug.data.files.cells import TAKEN_FOR_LATIN_1, all_bytes, decode_column, trimmed
from recplug.data.files.table import ReadOptions, RowBlock, find_columns
from recplug.errors import InputError
from recplug.utils.text import count_undecodable

_BLOCK_ROWS = 1 << 13
_PART_ROWS = 1 << 17
# The read buffer of each column. Without it Arrow reads a whole row group, which may be the whole file.
_BUFFER_BYTES = 1 << 16
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


class ParquetFile:
    def __init__(self, path: Path, file: BinaryIO, options: ReadOptions) -> None:
        self._path, self._decimal, self._encoding = path, options.decimal or "plain", options.encoding
        self._copied = options.copied
        self._file = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        schema, footer = self._file.schema_arrow, self._file.metadata
        names = schema.names
        places = find_columns(options.names, names, str(path), options.label)
        self._names = {name: names[place] for name, place in places.items()}
        self._groups = np.cumsum([0, *(footer.row_group(group).num_rows for group in range(footer.num_row_groups))])
        self.start, self.first_line, self.notes = 0, 1, Counter[str]()
        self._no_rows = pa.record_batch({name: pa.nulls(0, schema.field(name).type) for name in self._names.values()})
        self._held, self._held_from, self._group = self._no_rows, 0, -1
        self._batches: Iterator[pa.RecordBatch] = iter(())

    def part_starts(self) -> range:
        return range(0, max(self._file.metadata.num_rows, 1), _PART_ROWS)

    def row_near(self, position: int) -> int:
        return position

    def read(self, start: int, stop: int, line: int) -> RowBlock:
        try:
            batch = self._from(start).slice(0, stop - start) if start < self._groups[-1] else self._no_rows
        except (pa.ArrowException, OSError, StopIteration) as error:
            raise InputError(f"{self._path}, after row {start}: the file is damaged: {error}") from None
        notes, end = Counter[str](), start + len(batch)
        stored = {name: batch.column(own_name) for name, own_name in self._names.items()}
        cells = {name: each if name in self._copied else self._plain(each, notes) for name, each in stored.items()}
        lines = np.arange(start, end) + 1
        return RowBlock(self._path, cells, lines, end, end + 1, "row", self._decimal, +notes, stored)

    def _from(self, start: int) -> pa.RecordBatch:
        """The rows from `start` to the end of its batch."""
        group = int(np.searchsorted(self._groups, start, "right")) - 1
        if group != self._group or start < self._held_from:
            columns = list(self._names.values())
            self._batches = self._file.iter_batches(_BLOCK_ROWS, [group], columns, use_threads=False)
            self._held, self._held_from, self._group = self._no_rows, int(self._groups[group]), group
        while start >= self._held_from + len(self._held):
            self._held_from += len(self._held)
            self._held = next(self._batches)
        return self._held.slice(start - self._held_from)

    def _plain(self, cells: pa.Array, notes: Counter[str]) -> pa.Array:
        """Text as a text file would give it, and every kind of list as a ListArray."""
        if isinstance(cells, pa.ExtensionArray):
            return self._plain(cells.storage, notes)
        if isinstance(cells, pa.DictionaryArray):
            return self._plain(cells.dictionary_decode(), notes)
        if isinstance(cells, _LISTS) and not pa.types.is_map(cells.type):
            offsets = np.cumsum([0, *pc.list_value_length(cells).fill_null(0).to_numpy()], dtype=np.int32)
            return pa.ListArray.from_arrays(offsets, self._plain(cells.flatten(), notes))
        if pa.types.is_nested(cells.type) or not ("string" in str(cells.type) or "binary" in str(cells.type)):
            return cells
        raw = cells.cast(pa.binary())
        undecodable = 0 if (data := all_bytes(raw)).isascii() else count_undecodable(data)
        if self._encoding and (undecodable or "binary" in str(cells.type)):  # Parquet's strings are UTF-8 by definition
            try:
                raw = pa.array([cell and cell.decode(self._encoding) for cell in raw.to_pylist()], pa.string())
            except UnicodeError as error:
                raise InputError(f"{self._path} is not {self._encoding} text: {error}; correct data.encoding") from None
        else:
            notes[TAKEN_FOR_LATIN_1] += undecodable
        return trimmed(decode_column(raw))

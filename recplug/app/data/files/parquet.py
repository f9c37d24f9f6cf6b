"""Reads a Parquet file. A position is a row."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from recplug.app.data.files.table import (
    Doubts,
    ReadOptions,
    RowBlock,
    all_bytes,
    codec_errors,
    encoding_doubts,
    find_columns,
    null_if_empty,
    trimmed,
)
from recplug.errors import InputError

_BLOCK_ROWS = 1 << 13
_BLOCK_BYTES = 1 << 25  # which bounds a block of long values
_PART_ROWS = 1 << 17
_PROBE_ROWS = 1 << 8
# The read buffer of each column. Without it Arrow reads a whole row group, which may be the whole file.
_BUFFER_BYTES = 1 << 16
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


class ParquetFile:
    def __init__(self, path: Path, file: BinaryIO, options: ReadOptions) -> None:
        self._path, self._decimal, self._encoding = path, options.decimal or "plain", options.encoding
        self._copied = options.copied
        open_file = partial(pyarrow.parquet.ParquetFile, file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        self._file = open_file()
        schema, footer = self._file.schema_arrow, self._file.metadata
        names = schema.names
        places = find_columns(options.names, names, str(path), options.label)
        self._names = {name: names[place] for name, place in places.items()}
        paths = [footer.schema.column(index).path for index in range(footer.num_columns)]
        self._leaves = {  # the stored columns that make up the wanted ones
            index: name
            for name in self._names.values()
            for index, leaf in enumerate(paths)
            if f"{leaf}.".startswith(f"{name}.")
        }
        self._unexpanded = open_file(metadata=footer, read_dictionary=[paths[index] for index in self._leaves])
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
        doubts: Doubts = set()
        stored = {name: batch.column(own_name) for name, own_name in self._names.items()}
        cells = {
            name: each if name in self._copied else self._plain(each, name, doubts) for name, each in stored.items()
        }
        end = start + len(batch)
        lines = np.arange(start, end) + 1
        return RowBlock(self._path, cells, lines, end, end + 1, "row", self._decimal, stored=stored, doubts=doubts)

    def _from(self, start: int) -> pa.RecordBatch:
        """The rows from `start` to the end of its batch."""
        group = int(np.searchsorted(self._groups, start, "right")) - 1
        if group != self._group or start < self._held_from:
            columns = list(self._names.values())
            self._batches = self._file.iter_batches(self._block_rows(group), [group], columns, use_threads=False)
            self._held, self._held_from, self._group = self._no_rows, int(self._groups[group]), group
        while start >= self._held_from + len(self._held):
            self._held_from += len(self._held)
            self._held = next(self._batches)
        return self._held.slice(start - self._held_from)

    def _block_rows(self, group: int) -> int:
        """A file stores a repeated value once, and a batch has it in every row. So long values get small batches."""
        layout, row_bytes = self._file.metadata.row_group(group), 1.0
        for index, name in self._leaves.items():
            chunk = layout.column(index)
            size = chunk.total_uncompressed_size
            if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                batches = self._unexpanded.iter_batches(_PROBE_ROWS, [group], [name], use_threads=False)
                size += chunk.num_values * next(filter(None, (_longest(each[0]) for each in batches)), 0)
            row_bytes += size / layout.num_rows
        return max(1, min(_BLOCK_ROWS, int(_BLOCK_BYTES / row_bytes)))

    def _plain(self, cells: pa.Array, name: str, doubts: Doubts) -> pa.Array:
        """Text as a text file would give it, and every kind of list as a ListArray."""
        if isinstance(cells, pa.ExtensionArray):
            return self._plain(cells.storage, name, doubts)
        if isinstance(cells, pa.DictionaryArray):
            return self._plain(cells.dictionary_decode(), name, doubts)
        if isinstance(cells, _LISTS) and not pa.types.is_map(cells.type):
            offsets = np.cumsum([0, *pc.list_value_length(cells).fill_null(0).to_numpy()], dtype=np.int32)
            return pa.ListArray.from_arrays(offsets, self._plain(cells.flatten(), name, doubts))
        if pa.types.is_nested(cells.type) or not ("string" in str(cells.type) or "binary" in str(cells.type)):
            return cells
        raw, is_binary = cells.cast(pa.binary()), "binary" in str(cells.type)
        encoding = self._encoding if is_binary else None  # Parquet's strings are UTF-8 by definition
        try:
            if encoding and not encoding.startswith("utf-8"):
                errors = codec_errors(encoding, "strict")
                text = pa.array([cell and cell.decode(encoding, errors) for cell in raw.to_pylist()], pa.string())
                doubts |= encoding_doubts(all_bytes(raw), encoding)
            else:
                text = raw.cast(pa.string())
        except (UnicodeError, pa.ArrowInvalid):
            fix = "correct data.encoding" if encoding else "set data.encoding, to cp1252 for bytes that are no text"
            fix = fix if is_binary else "store it as binary, and set data.encoding"
            raise InputError(f"{self._path}: column {name!r} is not {encoding or 'UTF-8'} text; {fix}") from None
        # In bytes such as a UUID's, a control code is part of the id.
        return null_if_empty(pc.ascii_trim_whitespace(text)) if is_binary else trimmed(text)


def _longest(cells: pa.Array) -> int:
    """The bytes of the longest value in the dictionary of a column, which Arrow gives whole with its first value."""
    while isinstance(cells, _LISTS):
        cells = cells.values
    if not isinstance(cells, pa.DictionaryArray):
        return 1
    return int(pc.max(pc.binary_length(cells.dictionary)).as_py() or 0)

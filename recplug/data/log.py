"""A log in any number of files, which may be far larger than memory. Each epoch reads it a window at a time.

A window is divided into `batch_size` lanes of consecutive rows, and each step takes one row from each lane, in a random
order. Each rank owns a range of lanes, so it reads only consecutive rows and sends none, and yet a step's samples do
not depend on the number of ranks.
"""

import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from recplug.data.config import Data
from recplug.data.dataset import Dataset, EpochSpec, FileKey, InMemory
from recplug.data.files.paths import find_files
from recplug.data.files.reader import Reader
from recplug.data.files.table import RowBlock, name_key
from recplug.data.mapping import ColumnMapping
from recplug.data.ratings import RatingsMapping
from recplug.data.samples import Samples, SampleStats, concatenate
from recplug.errors import InputError

BLOCK = np.dtype([(name, np.int64) for name in ("file", "start", "end", "rows", "fingerprint")])


class Log:
    """A log's files and columns, before `scan` has checked it. It holds no open file, so it can be pickled."""

    def __init__(
        self, path: Path, config: Data, mapping: ColumnMapping | RatingsMapping, keep: tuple[str, ...] = ()
    ) -> None:
        self.path, self.config, self.mapping = path, config, mapping
        options = mapping.options
        features = {name_key(name): name for name in options.names}
        self._kept = {name: name if name in options.names else features.get(name_key(name), name) for name in keep}
        copied = tuple(name for name in self._kept.values() if name not in options.names)
        label = None if options.label in copied else options.label  # which the rows then have to have
        self._options = replace(options, names=(*options.names, *copied), label=label, copied=copied)
        self.paths, self.skipped = find_files(path)
        self.table_rows = self.mapping.table_rows
        # Most mistakes show in the first rows, long before the whole log is checked.
        self.no_samples = self.head(1).no_samples

    def reader(self) -> Reader:
        return Reader(self.paths, self._options)

    def kept(self, rows: RowBlock) -> dict[str, pa.Array]:
        """The columns of `keep`, which a Parquet file gives unchanged."""
        return {name: (rows.stored or rows.cells)[column] for name, column in self._kept.items()}

    def describe(self, count: int, file_count: int) -> str:
        kind = "Criteo rows" if self.config.source == "criteo" else "rows"
        files = f"{file_count:,} files at " if file_count > 1 else ""
        return f"{count:,} {kind} from {files}{self.path}"

    def head(self, count: int) -> InMemory:
        """The first samples, or all if there are fewer."""
        parts, found = [], 0
        for samples in self._blocks():
            parts.append(samples)
            if (found := found + len(samples)) >= count:
                break
        if not found:
            raise InputError(f"{self.path} has no rows")
        count = min(count, found)
        samples = concatenate(parts).take(np.arange(count))
        return InMemory(samples, self.table_rows, self.describe(count, len(self.paths)), managed=self.config.managed)

    def _blocks(self) -> Iterator[Samples]:
        with self.reader() as reader:
            for file in range(len(self.paths)):
                yield from map(self.mapping.samples, filter(len, reader.blocks(file)))


def fingerprint(samples: Samples) -> int:
    crc = 0
    for array in samples.arrays():
        crc = zlib.crc32(array.data, crc)
    return crc


class StreamedLog(Dataset):
    """A checked log. `blocks` lists where each block of rows lies, and its fingerprint, as records of type BLOCK."""

    def __init__(
        self,
        log: Log,
        blocks: np.ndarray,
        stats: SampleStats,
        files: dict[FileKey, Path],
        description: str,
        notes: tuple[str, ...],
    ) -> None:
        self.table_rows, self.files, self.description, self.notes = log.table_rows, files, description, notes
        self._log, self._blocks, self.stats, self.no_samples = log, blocks, stats, log.no_samples
        self.managed = log.config.managed
        self._ends = np.cumsum(blocks["rows"])
        # One reader, on one thread, serves every pass: evaluation goes on in a packed file where training left off.
        self._reader, self._thread = log.reader(), ThreadPoolExecutor(1, "recplug-reader")
        self._block = lru_cache(1)(self._read_block)  # a window mostly starts in the last block of the one before

    def local_batches(self, spec: EpochSpec) -> Iterator[Samples]:
        steps = max(1, self._log.config.shuffle_rows // spec.batch_size)
        first_window, skipped = divmod(spec.first_step, steps)
        windows = range(first_window, -(-len(spec.rows) // (steps * spec.batch_size)))
        pending = self._thread.submit(self._window, spec, steps, first_window) if windows else None
        for window in windows:
            assert pending is not None
            samples, sizes = pending.result()
            if window + 1 in windows:  # read while this one trains
                pending = self._thread.submit(self._window, spec, steps, window + 1)
            spans = list(pairwise(np.cumsum([0, *sizes])))[skipped:]
            yield from (samples.take(slice(*span)) for span in spans if span[0] < span[1])
            skipped = 0

    @property
    def block_rows(self) -> list[int]:
        return self._blocks["rows"].tolist()

    def read_block(self, index: int) -> "Future[tuple[dict[str, pa.Array], Samples]]":
        """A block's kept columns and its samples, in the files' order."""
        return self._thread.submit(self._read_block, *self._blocks[index].tolist())

    def in_memory(self) -> InMemory:
        samples = self._thread.submit(self._read, 0, self.stats.count).result()
        return InMemory(samples, self.table_rows, self.description, self.notes, self.managed)

    def _window(self, spec: EpochSpec, steps: int, window: int) -> tuple[Samples, list[int]]:
        """This rank's samples of a window, in the order of its steps, and how many each step takes."""
        size = steps * spec.batch_size
        rows = spec.rows[window * size : (window + 1) * size]
        whole_steps, rest = divmod(len(rows), spec.batch_size)
        lengths = whole_steps + (np.arange(spec.batch_size) < rest)
        starts = np.cumsum(lengths) - lengths
        own = np.array_split(np.arange(spec.batch_size), spec.world_size)[spec.rank]
        if not lengths[own].sum():
            return self.no_samples, []
        turns = np.tile(np.arange(lengths[0], dtype=np.int32), (spec.batch_size, 1))
        if generator := spec.generator(window):
            for lanes in (turns[:rest], turns[rest:, :whole_steps]):
                generator.permuted(lanes, axis=1, out=lanes)
        first = starts[own[0]]
        order = (starts[own] - first)[:, None] + turns[own]
        samples = self._read(rows.start + first, rows.start + first + lengths[own].sum())
        taken = np.arange(lengths[0])[:, None] < lengths[own]
        return samples.take(order.T[taken]), taken.sum(axis=1).tolist()

    def _read(self, start: int, stop: int) -> Samples:
        parts = []
        for index in range(np.searchsorted(self._ends, start, "right"), np.searchsorted(self._ends, stop) + 1):
            _, samples = self._block(*self._blocks[index].tolist())
            first = self._ends[index] - len(samples)
            if first < start or self._ends[index] > stop:
                samples = samples.take(slice(max(start - first, 0), stop - first))
            parts.append(samples)
        return concatenate(parts)

    def _read_block(
        self, file: int, start: int, end: int, rows: int, expected: int
    ) -> tuple[dict[str, pa.Array], Samples]:
        table = self._reader.file(file)
        try:
            samples = self._log.mapping.samples(cells := table.read(start, end, 0))
            if (len(samples), fingerprint(samples)) == (rows, expected):
                return self._log.kept(cells), samples
        except InputError:  # every row was good when the job began
            pass
        raise InputError(f"{self._log.paths[file]} has changed since the job checked it, or it differs between nodes")

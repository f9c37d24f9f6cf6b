"""A log in any number of files, which may be far larger than memory. `scan` checks it, and `StreamedLog` reads it.

Before training, the ranks make one pass that checks every row and finds where each block of rows lies. Each file is cut
into parts, which the ranks take in turn. A rank has to guess where the first row of its part starts, since a line may
begin inside quotes. The part before tells whether it was right, and if not, the part is read again.

Each epoch then reads the log a window at a time. A window is divided into `batch_size` lanes of consecutive rows, and
each step takes one row from each lane, in a random order. Each rank owns a range of lanes, so it reads only consecutive
rows and sends none, and yet a step's samples do not depend on the number of ranks.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from recplug.app.data.config import Data
from recplug.app.data.dataset import Dataset, EpochSpec, FileKey, InMemory, Samples, SampleStats, concatenate, file_key
from recplug.app.data.files.reader import Notes, Reader, find_files
from recplug.app.data.files.table import END, Doubts, RowBlock, check_doubts, name_key
from recplug.app.data.mapping import ColumnMapping
from recplug.app.data.ratings import RatingsMapping
from recplug.errors import InputError

_BLOCK = np.dtype([(name, np.int64) for name in ("file", "start", "end", "rows", "fingerprint")])
_COPIES = "copies of a file that is read under another name skipped"
_HELD_OUT = "files whose samples are at data.eval_path, left out of training"

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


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
        return self.holding(samples, self.describe(count, len(self.paths)))

    def holding(self, samples: Samples, description: str, notes: tuple[str, ...] = ()) -> InMemory:
        config = self.config
        return InMemory(
            samples, self.table_rows, description, notes, config.managed, shared=config.shared, means=config.means
        )

    def _blocks(self) -> Iterator[Samples]:
        with self.reader() as reader:
            for file in range(len(self.paths)):
                yield from map(self.mapping.samples, filter(len, reader.blocks(file)))


class StreamedLog(Dataset):
    """A checked log. `blocks` lists where each block of rows lies, and its fingerprint, as records of type _BLOCK."""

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
        self.managed, self.shared, self.means = log.config.managed, log.config.shared, log.config.means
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

    def head(self, count: int) -> InMemory:
        return self._log.head(count)

    @property
    def block_rows(self) -> list[int]:
        return self._blocks["rows"].tolist()

    def read_block(self, index: int) -> "Future[tuple[dict[str, pa.Array], Samples]]":
        """A block's kept columns and its samples, in the files' order."""
        return self._thread.submit(self._read_block, *self._blocks[index].tolist())

    def in_memory(self) -> InMemory:
        samples = self._thread.submit(self._read, 0, self.stats.count).result()
        return self._log.holding(samples, self.description, self.notes)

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
            if (len(samples), _fingerprint(samples)) == (rows, expected):
                return self._log.kept(cells), samples
        except InputError:  # every row was good when the job began
            pass
        raise InputError(f"{self._log.paths[file]} has changed since the job checked it, or it differs between nodes")


class ReaderGroup(NamedTuple):
    """The ranks that check a log together, and an all-gather of objects among them. By default, one process alone."""

    rank: int = 0
    world_size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]


class _Part(NamedTuple):
    file: int
    start: int
    stop: int
    line: int | None  # None: `start` is only near a row


class _ScannedPart(NamedTuple):
    start: int
    end: int
    line_count: int
    blocks: np.ndarray
    stats: SampleStats
    notes: Counter[str]
    doubts: Doubts


def scan(
    log: Log,
    group: ReaderGroup,
    progress: Callable[[float], None] = lambda done: None,
    held_out: Collection[FileKey] = (),
) -> StreamedLog:
    """A collective. All ranks get the same dataset, without the files that are `held_out`, or the same error."""
    _check_same_files(log, group)
    notes, blocks, file_stats = Notes(), [], [SampleStats()] * len(log.paths)
    doubts: list[Doubts] = [set() for _ in log.paths]
    for path, note in log.skipped.items():
        notes.add(path, {note: 1})
    with log.reader() as reader:
        read = partial(_scan_part, log, reader)
        parts = list(_parts(log, reader, group, notes))
        position = line = 0
        for index, (part, found) in enumerate(zip(parts, _map_on_ranks(read, parts, group), strict=True)):
            if part.line is not None:
                position, line = part.start, part.line
            if isinstance(found, InputError) or found.start != position:  # now that the line is known
                owner = index % group.world_size
                again = part._replace(start=position, line=line)
                found = group.gather(_attempt(read, again) if group.rank == owner else None)[owner]
                if isinstance(found, InputError):
                    raise found
            position, line = found.end, line + found.line_count
            file_stats[part.file] += found.stats
            doubts[part.file] |= found.doubts
            blocks.append(found.blocks)
            notes.add(log.paths[part.file], found.notes)
            progress((index + 1) / len(parts))
    for path, own in zip(log.paths, doubts, strict=True):
        check_doubts(path, own)
    files, left_out = _distinct_files(log, file_stats, held_out, notes)
    if not files and held_out:
        raise InputError(f"all the samples at {log.path} are also at data.eval_path; give other files to train on")
    stats = sum((each for file, each in enumerate(file_stats) if file not in left_out), SampleStats())
    kept = (every := np.concatenate(blocks))[~np.isin(every["file"], list(left_out))]
    return StreamedLog(
        log, kept, stats, files, log.describe(stats.count, len(log.paths) - len(left_out)), notes.lines()
    )


def _distinct_files(
    log: Log, file_stats: list[SampleStats], held_out: Collection[FileKey], notes: Notes
) -> tuple[dict[FileKey, Path], set[int]]:
    """The files to read, and the indices of the others. Rows without labels are all read, since each gets a score."""
    files, left_out = dict[FileKey, Path](), set[int]()
    # A copy mostly has a longer name, and the original's name tells its place in time.
    for file, path in sorted(enumerate(log.paths), key=lambda pair: len(str(pair[1]))):
        if not file_stats[file].count:
            notes.add(path, {"files with no rows": 1})
        elif log.mapping.labelled:
            if (key := file_key(path, file_stats[file])) in held_out or key in files:
                notes.add(path, {_HELD_OUT if key in held_out else _COPIES: 1})
                left_out.add(file)
            else:
                files[key] = path
    return files, left_out


def _parts(log: Log, reader: Reader, group: ReaderGroup, notes: Notes) -> Iterator[_Part]:
    def look(file: int) -> tuple[Counter[str], int, range]:
        opened = reader.file(file)
        return opened.notes, opened.first_line, opened.part_starts()

    for file, found in enumerate(_map_on_ranks(look, range(len(log.paths)), group)):
        if isinstance(found, InputError):
            raise found
        counts, first_line, starts = found
        notes.add(log.paths[file], counts)
        for index, (start, stop) in enumerate(pairwise([*starts, END])):
            yield _Part(file, start, stop, None if index else first_line)


def _scan_part(log: Log, reader: Reader, part: _Part) -> _ScannedPart:
    first = start = reader.file(part.file).row_near(part.start) if part.line is None else part.start
    first_line = line = part.line or 0
    blocks, stats, notes = [], SampleStats(), Counter[str]()
    doubts: Doubts = set()
    for rows in reader.blocks(part.file, start, part.stop, line):
        if len(rows):
            samples = log.mapping.samples(rows)
            blocks.append((part.file, start, rows.end, len(rows), _fingerprint(samples)))
            stats += SampleStats.of(samples, every_column=log.config.source == "files")
        notes += rows.notes
        doubts |= rows.doubts
        start, line = rows.end, rows.next_line
    return _ScannedPart(first, start, line - first_line, np.array(blocks, _BLOCK), stats, notes, doubts)


def _map_on_ranks(
    work: Callable[[_Item], _Result], items: Sequence[_Item], group: ReaderGroup
) -> Iterator[_Result | InputError]:
    """Runs `work` on the items round-robin, and yields every result on every rank.

    It gathers after each round, so that no rank waits long, and an error shows early.
    """
    for start in range(0, len(items), group.world_size):
        turn = items[start : start + group.world_size]
        yield from group.gather(_attempt(work, turn[group.rank]) if group.rank < len(turn) else None)[: len(turn)]


def _attempt(work: Callable[[_Item], _Result], item: _Item) -> _Result | InputError:
    try:
        return work(item)
    except InputError as error:
        return error


def _check_same_files(log: Log, group: ReaderGroup) -> None:
    listed = [(path.name, path.stat().st_size if path.is_file() else None) for path in log.paths]
    found = group.gather((len(listed), zlib.crc32(ascii(listed).encode())))
    for rank, own in enumerate(found):
        if own != found[0]:
            raise InputError(
                f"the {own[0]:,} file(s) that rank {rank} finds at {log.path} differ in name or size from "
                f"rank 0's {found[0][0]:,}; give every node the same data"
            )


def _fingerprint(samples: Samples) -> int:
    crc = 0
    for array in samples.arrays():
        crc = zlib.crc32(array.data, crc)
    return crc

"""The ranks' one pass over a log before training: it checks every row, and finds where each block of rows lies.

Each file is cut into parts, which the ranks take in turn. A rank has to guess where the first row of its part starts,
since a line may begin inside quotes. The part before tells whether it was right, and if not, the part is read again.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from recplug.data.dataset import FileKey, file_key
from recplug.data.files.cells import Doubts
from recplug.data.files.reader import Notes, Reader
from recplug.data.files.table import END, check_doubts
from recplug.data.log import BLOCK, Log, StreamedLog, fingerprint
from recplug.data.samples import SampleStats
from recplug.errors import InputError

_COPIES = "copies of a file that is read under another name skipped"
_HELD_OUT = "files whose samples are at data.eval_path, left out of training"

Item = TypeVar("Item")
Result = TypeVar("Result")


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
        read = partial(_read, log, reader)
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


def _read(log: Log, reader: Reader, part: _Part) -> _ScannedPart:
    first = start = reader.file(part.file).row_near(part.start) if part.line is None else part.start
    first_line = line = part.line or 0
    blocks, stats, notes = [], SampleStats(), Counter[str]()
    doubts: Doubts = set()
    for rows in reader.blocks(part.file, start, part.stop, line):
        if len(rows):
            samples = log.mapping.samples(rows)
            blocks.append((part.file, start, rows.end, len(rows), fingerprint(samples)))
            stats += SampleStats.of(samples, every_column=log.config.source == "files")
        notes += rows.notes
        doubts |= rows.doubts
        start, line = rows.end, rows.next_line
    return _ScannedPart(first, start, line - first_line, np.array(blocks, BLOCK), stats, notes, doubts)


def _map_on_ranks(
    work: Callable[[Item], Result], items: Sequence[Item], group: ReaderGroup
) -> Iterator[Result | InputError]:
    """Runs `work` on the items round-robin, and yields every result on every rank.

    It gathers after each round, so that no rank waits long, and an error shows early.
    """
    for start in range(0, len(items), group.world_size):
        turn = items[start : start + group.world_size]
        yield from group.gather(_attempt(work, turn[group.rank]) if group.rank < len(turn) else None)[: len(turn)]


def _attempt(work: Callable[[Item], Result], item: Item) -> Result | InputError:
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

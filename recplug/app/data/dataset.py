"""What a job trains on: samples from oldest to newest, of which each rank reads its own batches."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from isal import isal_zlib

NO_GROUP = -(2**63)


class Dataset(ABC):
    """Checked samples. Each sparse feature has an embedding table of the same name, unless it is `shared`."""

    table_rows: dict[str, int]
    managed: tuple[str, ...]  # the tables whose ids are any int64, and not rows
    shared: dict[str, str]  # by feature, the table of another one that it reads
    means: tuple[str, ...]  # the features whose bags are averaged, and not summed
    description: str
    notes: tuple[str, ...]  # whatever the reader skipped or filled in
    stats: SampleStats
    no_samples: Samples  # every column, at length 0
    files: dict[FileKey, Path]  # those that have the samples
    vocabulary: Vocabulary | None = None  # of `ratings`
    validation: Dataset | None = None  # the rows at `data.eval_path`

    @abstractmethod
    def local_batches(self, spec: EpochSpec) -> Iterator[Samples]:
        """This rank's samples for each step. There is one batch fewer if a short last step leaves the rank none."""

    @abstractmethod
    def in_memory(self) -> InMemory: ...

    @property
    def feature_count(self) -> int:
        """Of the sparse features."""
        return len(self.table_rows) + len(self.shared)

    def split(self, eval_fraction: float) -> tuple[range, range]:
        """The rows to train on, and the newest rows, to evaluate on."""
        count = self.stats.count
        boundary = count - round(count * eval_fraction)
        return range(boundary), range(boundary, count)

    def held_out(self, eval_fraction: float) -> tuple[Dataset, range]:
        """The rows to evaluate on, which may be none, and the dataset that has them."""
        if self.validation:
            return self.validation, range(self.validation.stats.count)
        return self, self.split(eval_fraction)[1]


class EpochSpec(NamedTuple):
    """One rank's pass over a range of rows, with the arguments that a DistributedSampler would take.

    The rows of a global batch do not depend on `world_size`, so a job can resume on another number of ranks.
    """

    rows: range
    batch_size: int  # global: the samples of one step on all ranks
    rank: int = 0
    world_size: int = 1
    shuffle: tuple[int, int] | None = None  # a seed and an epoch
    first_step: int = 0  # earlier steps are skipped, as on a resume

    def generator(self, *keys: int) -> np.random.Generator | None:
        if self.shuffle is None:
            return None
        seed, epoch = self.shuffle
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch, *keys)))


@dataclass
class InMemory(Dataset):
    """Every rank holds all the samples, and an epoch shuffles them all."""

    samples: Samples
    table_rows: dict[str, int]
    description: str
    notes: tuple[str, ...] = ()
    managed: tuple[str, ...] = ()
    vocabulary: Vocabulary | None = None
    files: dict[FileKey, Path] = field(default_factory=dict)
    shared: dict[str, str] = field(default_factory=dict)
    means: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.stats, self.no_samples = SampleStats.of(self.samples), self.samples.take(np.arange(0))

    def local_batches(self, spec: EpochSpec) -> Iterator[Samples]:
        rows = np.arange(spec.rows.start, spec.rows.stop)
        if generator := spec.generator():
            rows = generator.permutation(rows)
        for start in range(spec.first_step * spec.batch_size, len(rows), spec.batch_size):
            if len(own := np.array_split(rows[start : start + spec.batch_size], spec.world_size)[spec.rank]):
                yield self.samples.take(own)

    def in_memory(self) -> InMemory:
        return self


@dataclass(frozen=True)
class SparseColumn:
    """One sparse feature: a JaggedTensor's values and lengths, in NumPy."""

    ids: np.ndarray
    lengths: np.ndarray | None = None  # None: every bag holds one id

    @cached_property
    def _starts(self) -> np.ndarray:
        assert self.lengths is not None
        return np.cumsum(self.lengths) - self.lengths

    def take(self, rows: np.ndarray | slice) -> SparseColumn:
        if self.lengths is None:
            return SparseColumn(self.ids[rows])
        lengths = self.lengths[rows]
        shift = self._starts[rows] - (np.cumsum(lengths) - lengths)
        return SparseColumn(self.ids[np.arange(lengths.sum()) + np.repeat(shift, lengths)], lengths)


@dataclass(frozen=True)
class Samples:
    labels: np.ndarray  # [samples, labels] float32: 0, 1, or NaN where a sample is left out of that task
    dense: np.ndarray  # [samples, dense features] float32
    sparse: dict[str, SparseColumn]
    weights: np.ndarray | None = None  # [samples] float32; None: every sample weighs 1
    twa: dict[str, np.ndarray] = field(default_factory=dict)  # [samples] float64, NaN where a value is missing
    groups: np.ndarray | None = None  # [samples] int64, for the grouped AUC; NO_GROUP where the cell is empty

    def __len__(self) -> int:
        return len(self.labels)

    def labels_and_ids(self) -> list[np.ndarray]:
        return [self.labels, *(bags.ids for bags in self.sparse.values())]

    def arrays(self) -> list[np.ndarray]:
        others = self.dense, self.weights, *(bags.lengths for bags in self.sparse.values()), *self.twa.values()
        return [*self.labels_and_ids(), *(array for array in others if array is not None)]

    def take(self, rows: np.ndarray | slice) -> Samples:
        return Samples(
            self.labels[rows],
            self.dense[rows],
            {name: bags.take(rows) for name, bags in self.sparse.items()},
            None if self.weights is None else self.weights[rows],
            {name: values[rows] for name, values in self.twa.items()},
            None if self.groups is None else self.groups[rows],
        )


def concatenate(parts: Sequence[Samples]) -> Samples:
    def joined(arrays: list[np.ndarray | None]) -> np.ndarray | None:
        return None if arrays[0] is None else np.concatenate([each for each in arrays if each is not None])

    def bags(each: list[SparseColumn]) -> SparseColumn:
        return SparseColumn(np.concatenate([part.ids for part in each]), joined([part.lengths for part in each]))

    return Samples(
        np.concatenate([part.labels for part in parts]),
        np.concatenate([part.dense for part in parts]),
        {name: bags([part.sparse[name] for part in parts]) for name in parts[0].sparse},
        joined([part.weights for part in parts]),
        {name: np.concatenate([part.twa[name] for part in parts]) for name in parts[0].twa},
        joined([part.groups for part in parts]),
    )


@dataclass(frozen=True)
class SampleStats:
    """The count, checksum and labels of some samples. `a + b` is that of a's samples followed by b's."""

    count: int = 0
    columns: tuple[tuple[int, int], ...] = ()  # the CRC-32 and the size in bytes of each array
    labels: tuple[tuple[int, ...], ...] = ()  # for each label, the first and last sample with weight that is 0, then 1

    @classmethod
    def of(cls, samples: Samples, every_column: bool = False) -> SampleStats:
        """By default the checksum covers only labels and ids, as it does in the folders of the presets' runs."""
        arrays = samples.arrays() if every_column else samples.labels_and_ids()
        columns = tuple((zlib.crc32(np.ascontiguousarray(array).data), array.nbytes) for array in arrays)
        counted = True if samples.weights is None else samples.weights > 0
        labels = tuple(_ends(np.flatnonzero((own == value) & counted)) for own in samples.labels.T for value in (0, 1))
        return cls(len(samples), columns, labels)

    def __add__(self, later: SampleStats) -> SampleStats:
        columns = tuple(_joined(*pair) for pair in zip_longest(self.columns, later.columns, fillvalue=(0, 0)))
        pairs = zip_longest(self.labels, later.labels, fillvalue=())
        labels = tuple(_ends([*own, *(self.count + row for row in rows)]) for own, rows in pairs)
        return SampleStats(self.count + later.count, columns, labels)

    @property
    def checksum(self) -> str:
        """Depends on the samples alone, not on their files' names or formats. A run's folder stores it."""
        return f"{self.count}, with checksum {reduce(_joined, self.columns, (0, 0))[0]:08x}"

    def values_in(self, rows: range, label: int) -> list[int]:
        """A label's values that occur, with weight, in `rows`, which has to be a prefix or a suffix of the samples."""
        both = self.labels[2 * label : 2 * label + 2]
        return [value for value, ends in enumerate(both) if any(row in rows for row in ends)]


def _ends(rows: list[int] | np.ndarray) -> tuple[int, ...]:
    return (int(rows[0]), int(rows[-1])) if len(rows) else ()


def _joined(first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int]:
    """The CRC-32 and size of two runs of bytes end to end."""
    return isal_zlib.crc32_combine(first[0], *second), first[1] + second[1]


FileKey = tuple[SampleStats, int]
_FEW_ROWS = 10


def file_key(path: Path, stats: SampleStats) -> FileKey:
    """Equal for copies of a file, in any format. A few samples may be equal by chance, so there the bytes count too."""
    return stats, zlib.crc32(path.read_bytes()) if stats.count < _FEW_ROWS else 0


class Movie(NamedTuple):
    year: int | None = None
    genres: tuple[str, ...] = ()


@dataclass(frozen=True)
class Vocabulary:
    """What a `ratings` run has taken from its data, and needs again to turn other ratings into samples."""

    ids: dict[str, list[str]] = field(default_factory=dict)  # the id of each row, for tables that do not hash
    movies: dict[str, Movie] = field(default_factory=dict)  # by id, rated or not
    positive_rating: float | None = None

    @property
    def table_rows(self) -> dict[str, int]:
        return {name: max(len(ids), 1) for name, ids in self.ids.items()}

    def content(self) -> dict[str, Any]:
        """For JSON."""
        return {"ids": self.ids, "movies": self.movies, "positive_rating": self.positive_rating}

    @classmethod
    def from_content(cls, content: dict[str, Any]) -> Self:
        movies = {name: Movie(year, tuple(genres)) for name, (year, genres) in content["movies"].items()}
        return cls(dict(content["ids"]), movies, content["positive_rating"])

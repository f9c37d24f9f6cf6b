"""What a job trains on: samples from oldest to newest, of which each rank reads its own batches."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recplug.data.samples import Samples, SampleStats
from recplug.data.vocabulary import Vocabulary

FileKey = tuple[SampleStats, int]
_FEW_ROWS = 10


def file_key(path: Path, stats: SampleStats) -> FileKey:
    """Equal for copies of a file, in any format. A few samples may be equal by chance, so there the bytes count too."""
    return stats, zlib.crc32(path.read_bytes()) if stats.count < _FEW_ROWS else 0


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


class Dataset(ABC):
    """Checked samples. Each sparse feature has an embedding table of the same name."""

    table_rows: dict[str, int]
    managed: tuple[str, ...]  # the tables whose ids are any int64, and not rows
    description: str
    notes: tuple[str, ...]  # whatever the reader skipped or filled in
    stats: SampleStats
    no_samples: Samples  # every column, at length 0
    files: dict[FileKey, Path]  # those that have the samples
    vocabulary: Vocabulary | None = None  # of `ratings`
    validation: "Dataset | None" = None  # the rows at `data.eval_path`

    @abstractmethod
    def local_batches(self, spec: EpochSpec) -> Iterator[Samples]:
        """This rank's samples for each step. There is one batch fewer if a short last step leaves the rank none."""

    @abstractmethod
    def in_memory(self) -> "InMemory": ...

    def split(self, eval_fraction: float) -> tuple[range, range]:
        """The rows to train on, and the newest rows, to evaluate on."""
        count = self.stats.count
        boundary = count - round(count * eval_fraction)
        return range(boundary), range(boundary, count)

    def held_out(self, eval_fraction: float) -> tuple["Dataset", range]:
        """The rows to evaluate on, which may be none, and the dataset that has them."""
        if self.validation:
            return self.validation, range(self.validation.stats.count)
        return self, self.split(eval_fraction)[1]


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

    def __post_init__(self) -> None:
        self.stats, self.no_samples = SampleStats.of(self.samples), self.samples.take(np.arange(0))

    def local_batches(self, spec: EpochSpec) -> Iterator[Samples]:
        rows = np.arange(spec.rows.start, spec.rows.stop)
        if generator := spec.generator():
            rows = generator.permutation(rows)
        for start in range(spec.first_step * spec.batch_size, len(rows), spec.batch_size):
            if len(own := np.array_split(rows[start : start + spec.batch_size], spec.world_size)[spec.rank]):
                yield self.samples.take(own)

    def in_memory(self) -> "InMemory":
        return self

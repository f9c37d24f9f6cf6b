"""What a job trains on: samples from oldest to newest, of which each rank reads its own batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from recplug.data.samples import Samples, Tally


class Deal(NamedTuple):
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
    description: str
    notes: tuple[str, ...]  # whatever the reader skipped or filled in
    tally: Tally
    no_samples: Samples  # every column, at length 0

    @abstractmethod
    def shares(self, deal: Deal) -> Iterator[Samples]:
        """This rank's samples for each step. There is one batch fewer if a short last step leaves the rank none."""

    @abstractmethod
    def in_memory(self) -> "InMemory": ...

    def split(self, eval_fraction: float) -> tuple[range, range]:
        """The rows to train on, and the newest rows, to evaluate on."""
        count = self.tally.count
        boundary = count - round(count * eval_fraction)
        return range(boundary), range(boundary, count)


@dataclass
class InMemory(Dataset):
    """Every rank holds all the samples, and an epoch shuffles them all."""

    samples: Samples
    table_rows: dict[str, int]
    description: str
    notes: tuple[str, ...] = ()

    @cached_property
    def tally(self) -> Tally:
        return Tally.of(self.samples)

    @cached_property
    def no_samples(self) -> Samples:
        return self.samples.take(np.arange(0))

    def shares(self, deal: Deal) -> Iterator[Samples]:
        rows = np.arange(deal.rows.start, deal.rows.stop)
        if generator := deal.generator():
            rows = generator.permutation(rows)
        for start in range(deal.first_step * deal.batch_size, len(rows), deal.batch_size):
            if len(share := np.array_split(rows[start : start + deal.batch_size], deal.world_size)[deal.rank]):
                yield self.samples.take(share)

    def in_memory(self) -> "InMemory":
        return self

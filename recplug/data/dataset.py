"""What a job trains on: samples from oldest to newest, dealt out to the ranks a step at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from recplug.data.samples import Samples, Tally


class Deal(NamedTuple):
    """One pass over some rows. Which of them make a step does not depend on the number of ranks."""

    rows: range
    batch_size: int
    rank: int = 0
    world_size: int = 1
    shuffle: tuple[int, int] | None = None  # a seed and an epoch
    first_step: int = 0

    def generator(self, *keys: int) -> np.random.Generator | None:
        if self.shuffle is None:
            return None
        seed, epoch = self.shuffle
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch, *keys)))


class Dataset(ABC):
    """Each sparse feature has a table of its name."""

    table_rows: dict[str, int]
    description: str
    notes: tuple[str, ...]  # whatever the reader skipped or filled in
    tally: Tally
    no_samples: Samples  # every column, at length 0

    @abstractmethod
    def shares(self, deal: Deal) -> Iterator[Samples]:
        """A rank's share of each step. It ends early if a short last step leaves the rank no share."""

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

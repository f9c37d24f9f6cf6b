"""Samples in memory, as columns of NumPy arrays."""

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Bags:
    """One feature's ids: a bag for each sample, laid end to end."""

    ids: np.ndarray
    lengths: np.ndarray | None = None  # None: every bag holds one id

    @cached_property
    def _starts(self) -> np.ndarray:
        assert self.lengths is not None
        return np.cumsum(self.lengths) - self.lengths

    def take(self, rows: np.ndarray) -> "Bags":
        if self.lengths is None:
            return Bags(self.ids[rows])
        lengths = self.lengths[rows]
        shift = self._starts[rows] - (np.cumsum(lengths) - lengths)
        return Bags(self.ids[np.arange(lengths.sum()) + np.repeat(shift, lengths)], lengths)


@dataclass(frozen=True)
class Samples:
    labels: np.ndarray  # [samples] float32, 0 or 1
    dense: np.ndarray  # [samples, dense features] float32
    sparse: dict[str, Bags]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Samples":
        return Samples(self.labels[rows], self.dense[rows], {name: b.take(rows) for name, b in self.sparse.items()})


@dataclass(frozen=True)
class Dataset:
    """Samples from oldest to newest. Each sparse feature has a table of its name."""

    samples: Samples
    table_rows: dict[str, int]
    description: str
    notes: tuple[str, ...] = ()  # whatever the reader skipped or filled in

    def checksum(self) -> str:
        """Tells these samples from others, wherever their file lies."""
        samples, value = self.samples, 0
        for array in (samples.labels, *(bags.ids for bags in samples.sparse.values())):
            value = zlib.crc32(np.ascontiguousarray(array).data, value)
        return f"{len(samples)}, with checksum {value:08x}"

    def split(self, eval_fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """The rows to train on, and the newest rows, to evaluate on."""
        count = len(self.samples)
        boundary = count - round(count * eval_fraction)
        return np.arange(boundary), np.arange(boundary, count)

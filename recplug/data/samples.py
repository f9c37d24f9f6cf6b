"""Samples in memory, as columns of NumPy arrays, and their count and checksum."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import zip_longest

import numpy as np
from isal import isal_zlib


@dataclass(frozen=True)
class SparseColumn:
    """One sparse feature: a JaggedTensor's values and lengths, in NumPy."""

    ids: np.ndarray
    lengths: np.ndarray | None = None  # None: every bag holds one id

    @cached_property
    def _starts(self) -> np.ndarray:
        assert self.lengths is not None
        return np.cumsum(self.lengths) - self.lengths

    def take(self, rows: np.ndarray | slice) -> "SparseColumn":
        if self.lengths is None:
            return SparseColumn(self.ids[rows])
        lengths = self.lengths[rows]
        shift = self._starts[rows] - (np.cumsum(lengths) - lengths)
        return SparseColumn(self.ids[np.arange(lengths.sum()) + np.repeat(shift, lengths)], lengths)


@dataclass(frozen=True)
class Samples:
    labels: np.ndarray  # [samples] float32, 0 or 1
    dense: np.ndarray  # [samples, dense features] float32
    sparse: dict[str, SparseColumn]
    weights: np.ndarray | None = None  # [samples] float32; None: every sample weighs 1
    twa: dict[str, np.ndarray] = field(default_factory=dict)  # [samples] float64, NaN where a value is missing

    def __len__(self) -> int:
        return len(self.labels)

    def labels_and_ids(self) -> list[np.ndarray]:
        return [self.labels, *(bags.ids for bags in self.sparse.values())]

    def arrays(self) -> list[np.ndarray]:
        others = self.dense, self.weights, *(bags.lengths for bags in self.sparse.values()), *self.twa.values()
        return [*self.labels_and_ids(), *(array for array in others if array is not None)]

    def take(self, rows: np.ndarray | slice) -> "Samples":
        return Samples(
            self.labels[rows],
            self.dense[rows],
            {name: bags.take(rows) for name, bags in self.sparse.items()},
            None if self.weights is None else self.weights[rows],
            {name: values[rows] for name, values in self.twa.items()},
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
    )


@dataclass(frozen=True)
class SampleStats:
    """The count, checksum and labels of some samples. `a + b` is that of a's samples followed by b's."""

    count: int = 0
    columns: tuple[tuple[int, int], ...] = ()  # the CRC-32 and the size in bytes of each array
    labels: tuple[tuple[int, ...], ...] = ((), ())  # the first and last sample with weight of label 0, and of label 1

    @classmethod
    def of(cls, samples: Samples, every_column: bool = False) -> "SampleStats":
        """By default the checksum covers only labels and ids, as it does in the folders of the presets' runs."""
        arrays = samples.arrays() if every_column else samples.labels_and_ids()
        columns = tuple((zlib.crc32(np.ascontiguousarray(array).data), array.nbytes) for array in arrays)
        counted = True if samples.weights is None else samples.weights > 0
        labels = tuple(_ends(np.flatnonzero((samples.labels == label) & counted)) for label in (0, 1))
        return cls(len(samples), columns, labels)

    def __add__(self, later: "SampleStats") -> "SampleStats":
        columns = tuple(_joined(*pair) for pair in zip_longest(self.columns, later.columns, fillvalue=(0, 0)))
        pairs = zip(self.labels, later.labels, strict=True)
        labels = tuple(_ends([*own, *(self.count + row for row in rows)]) for own, rows in pairs)
        return SampleStats(self.count + later.count, columns, labels)

    @property
    def checksum(self) -> str:
        """Depends on the samples alone, not on their files' names or formats. A run's folder stores it."""
        return f"{self.count}, with checksum {reduce(_joined, self.columns, (0, 0))[0]:08x}"

    def labels_in(self, rows: range) -> list[int]:
        """The labels that occur, with weight, in `rows`, which has to be a prefix or a suffix of the samples."""
        return [label for label, ends in enumerate(self.labels) if any(row in rows for row in ends)]


def _ends(rows: list[int] | np.ndarray) -> tuple[int, ...]:
    return (int(rows[0]), int(rows[-1])) if len(rows) else ()


def _joined(first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int]:
    """The CRC-32 and size of two runs of bytes end to end."""
    return isal_zlib.crc32_combine(first[0], *second), first[1] + second[1]

"""Samples in memory, as columns of NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class SparseColumn:
    """One feature's ids: a bag for each sample, laid end to end."""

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

"""A TBE on CPU whose lookup is recplug's. It gives a row for each bag, one feature's below another's.

FBGEMM's has the features side by side, with empty bags that bring all to one count. After dedup most of that matrix is
padding, and a table's gradient is strided across it. docs/performance.md has the measurement.
"""

from typing import Any

import numpy as np
import torch

from recplug.embedding.lookup.cpu.bag_sums import IndexedBags, store_sums
from recplug.embedding.lookup.cpu.transpose import transposed
from recplug.embedding.lookup.tbe import Tbe, TbeInput
from recplug.utils import compat
from recplug.utils.arrays import Ints, bounds_of, starts_of
from recplug.utils.buffers import BufferPool


class StackedTbe(Tbe):
    """All its tables have one width."""

    stacked = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._pool = BufferPool(capacity=8)
        self._table_bounds = np.searchsorted(self.table_of_feature, np.arange(len(self.tables) + 1))  # in features

    @property
    def weights(self) -> torch.Tensor:
        """Its tables laid end to end, [rows, padded width]."""
        return compat.tbe_storage(self.module).detach().view(-1, self.width)

    def as_sequence(self, ids: torch.Tensor, id_counts: Ints) -> TbeInput:
        return TbeInput(ids, torch.arange(len(ids) + 1, dtype=self.index_type), None, id_counts, id_counts)

    def forward(self, bags: TbeInput) -> torch.Tensor:
        """[bags, padded width]."""
        runs = np.stack([starts_of(bags.bag_counts), bags.bag_counts, self.row_bounds[self.table_of_feature]], axis=1)
        sums = self._pool.empty((len(bags.offsets) - 1, self.width), torch.float32, self.device)
        return store_sums(IndexedBags(bags.ids, bags.offsets, bags.weights, runs), self.weights, sums, self.mean)

    def readers(self, bags: TbeInput) -> tuple[torch.Tensor, IndexedBags]:
        """The distinct rows that a lookup read, and for each the rows of the lookup's gradient that it gets."""
        bag_bounds = bounds_of(bags.bag_counts)[self._table_bounds]
        return transposed(bags.ids, bags.offsets, bags.weights, self.mean, bag_bounds, self.row_bounds, self._pool)

    def sum_by_row(self, bags: TbeInput, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows, readers = self.readers(bags)
        return rows, store_sums(readers, gradient, gradient.new_empty(len(rows), self.width))

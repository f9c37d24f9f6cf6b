"""A TBE on CPU whose lookup is recplug's. It gives a row for each bag, one feature's below another's.

FBGEMM's has the features side by side, with empty bags that bring all to one count. After dedup most of that matrix is
padding, and a table's gradient is strided across it. docs/performance.md has the measurement.
"""

from typing import Any

import numpy as np
import torch

from recplug.embedding.input.ids_all_to_all import ReceivedBags
from recplug.embedding.lookup.cpu.bag_sums import IndexedBags, store_sums
from recplug.embedding.lookup.cpu.transpose import transposed
from recplug.embedding.lookup.tbe import Tbe, TbeInput
from recplug.utils import compat, segments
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

    def _bags(
        self, received: ReceivedBags, ids: torch.Tensor, weights: torch.Tensor | None, id_counts: Ints
    ) -> tuple[TbeInput, Ints]:
        bag_counts = received.bag_counts[self.links]
        if self.pooled:
            offsets = self.offsets_of(segments.gather(received.words, received.starts[self.links], bag_counts))
        else:
            offsets = torch.arange(len(ids) + 1, dtype=self.index_type)
        bounds = bounds_of(bag_counts)
        return TbeInput(ids, offsets, weights, id_counts, np.diff(bounds[self._feature_bounds])), bounds[:-1]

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

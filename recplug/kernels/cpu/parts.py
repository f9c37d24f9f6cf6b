"""Finds each id's bucket in one pass."""

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.kernels.bags import Bags
from recplug.kernels.cpu.native import native
from recplug.utils.arrays import Ints


def locate(bags: Bags, table_starts: torch.Tensor, edges: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    buckets, rows = np.empty((2, len(bags.ids)), np.int64)
    _locate(bags.ids.numpy(), bags.id_counts, table_starts.numpy(), edges.numpy(), buckets, rows)
    return torch.from_numpy(buckets), torch.from_numpy(rows)


@native
def _locate(ids: NDArray, id_counts: Ints, table_starts: Ints, edges: Ints, buckets: Ints, rows: Ints) -> None:
    at, first = np.uint64, 0
    for run in range(len(id_counts)):
        for index in range(first, first + id_counts[run]):
            row, bucket, left = ids[at(index)] + table_starts[run], 0, len(edges)
            while left > 1:  # a binary search whose only branch is the same for all ids
                bucket += (left >> 1) * (edges[at(bucket + (left >> 1))] <= row)
                left -= left >> 1
            buckets[at(index)], rows[at(index)] = bucket, row - edges[at(bucket)]
        first += id_counts[run]

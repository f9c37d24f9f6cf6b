"""Finds each id's bucket, and splits bags among a few buckets."""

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


def split_by_rows(bags: Bags, table_starts: torch.Tensor, edges: torch.Tensor) -> tuple[Bags, torch.Tensor]:
    """Each bucket passes over its table's ids and keeps its own. That takes no branch, and suits few buckets."""
    ids, (part_counts, id_counts) = bags.ids.numpy(), np.zeros((2, len(edges)), np.int64)
    # Each has one entry to spare, since a loop writes before it knows whether it keeps.
    rows, order = np.empty(len(ids) + 1, ids.dtype), np.empty((len(ids) + 1) * (bags.weights is not None), np.int64)
    lengths, bag_of_part = np.empty(len(ids) + 1, np.int32), np.empty(len(ids) + 1, np.int64)
    given = bags.lengths.numpy(), ids, bags.bag_counts, bags.id_counts, table_starts.numpy(), edges.numpy()
    count = _sift(*given, lengths, bag_of_part, rows, order, part_counts, id_counts)
    weights = None if bags.weights is None else bags.weights[torch.from_numpy(order[:-1])]  # which may need a gradient
    parts = Bags(torch.from_numpy(lengths[:count]), torch.from_numpy(rows[:-1]), weights, part_counts, id_counts)
    return parts, torch.from_numpy(bag_of_part[:count])


@native
def _sift(
    lengths: NDArray,
    ids: NDArray,
    bag_counts: Ints,
    id_counts: Ints,
    table_starts: Ints,
    edges: Ints,
    part_lengths: NDArray,
    bag_of_part: Ints,
    rows: NDArray,
    order: Ints,
    part_counts: Ints,
    kept_counts: Ints,
) -> int:
    at = np.uint64
    run = first_bag = first_id = parts = kept = 0
    for bucket in range(len(edges)):
        while run + 1 < len(table_starts) and table_starts[run + 1] <= edges[bucket]:
            run, first_bag, first_id = run + 1, first_bag + bag_counts[run], first_id + id_counts[run]
        height = at(edges[bucket + 1] - edges[bucket] if bucket + 1 < len(edges) else 2**63 - 1)
        first_row, start, first_part, first_kept = edges[bucket] - table_starts[run], first_id, parts, kept
        for bag in range(first_bag, first_bag + bag_counts[run] if height else 0):
            before, stop = kept, start + lengths[at(bag)]
            for index in range(start, stop):
                row = rows[at(kept)] = ids[at(index)] - first_row
                if len(order):
                    order[at(kept)] = index
                kept += int(at(row) < height)  # as unsigned, a row before the bucket is large
            part_lengths[at(parts)], bag_of_part[at(parts)] = kept - before, bag
            parts, start = parts + (kept > before), stop
        part_counts[bucket], kept_counts[bucket] = parts - first_part, kept - first_kept
    return parts

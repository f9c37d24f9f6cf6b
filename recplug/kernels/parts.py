"""Splits bags into their parts, one for each range of rows that they have an id in."""

from typing import NamedTuple

import torch

from recplug.kernels import segments
from recplug.kernels.bags import Bags
from recplug.kernels.cpu import parts as cpu
from recplug.utils import devices
from recplug.utils.arrays import on_device

FEW_BUCKETS = 16  # for a table. Up to this many, a pass over the ids for each is faster on CPU than a sort


class RowRanges(NamedTuple):
    """With the tables laid end to end, one search finds any id's bucket."""

    table_starts: torch.Tensor  # [runs of the bags] int64
    edges: torch.Tensor  # [buckets] int64: where each starts. Of equal edges, the last is that of a bucket with rows


def locate(bags: Bags, ranges: RowRanges) -> tuple[torch.Tensor, torch.Tensor]:
    """Each id's bucket, and its row there; both are [ids]."""
    if devices.kernels_for(bags.ids.device) == "triton":
        from recplug.kernels.cuda import parts

        return parts.locate(bags, *ranges)
    if devices.kernels_for(bags.ids.device) == "numba":
        return cpu.locate(bags, *ranges)
    rows = bags.ids + segments.repeated(ranges.table_starts, on_device(bags.id_counts, bags.ids.device), len(bags.ids))
    buckets = torch.searchsorted(ranges.edges, rows, right=True) - 1
    return buckets, rows - ranges.edges[buckets]


def split(bags: Bags, buckets: torch.Tensor, local_ids: torch.Tensor, bucket_count: int) -> tuple[Bags, torch.Tensor]:
    """A run of parts for each bucket, in the order of their bags and ids; and each part's bag, [parts] int64."""
    device, count = bags.ids.device, max(len(bags.lengths), 1)
    if devices.kernels_for(device) == "triton":
        from recplug.kernels.cuda import parts

        return parts.split(bags, buckets.int(), local_ids, bucket_count)
    id_bounds, order = segments.group(buckets, bucket_count)
    keys = buckets.long() * count + bags.per_id(torch.arange(len(bags.lengths), device=device))
    keys, lengths = keys[order].unique_consecutive(return_counts=True)
    bag_bounds = torch.searchsorted(keys, torch.arange(bucket_count + 1, device=device) * count)
    bag_counts, id_counts = torch.stack([bag_bounds, id_bounds]).diff().cpu().numpy()
    weights = None if bags.weights is None else bags.weights[order]
    return Bags(lengths.int(), local_ids[order], weights, bag_counts, id_counts), keys % count


def split_by_rows(bags: Bags, ranges: RowRanges) -> tuple[Bags, torch.Tensor]:
    """`locate` and then `split`. The parts' ids may keep the type of the bags'."""
    if devices.kernels_for(bags.ids.device) == "numba" and len(ranges.edges) <= FEW_BUCKETS * len(ranges.table_starts):
        return cpu.split_by_rows(bags, *ranges)
    return split(bags, *locate(bags, ranges), len(ranges.edges))

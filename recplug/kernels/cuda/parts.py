"""Bucketizing in three kernels and a sort."""

import torch
import triton.language as tl

from recplug.kernels.bags import Bags
from recplug.kernels.cuda.segments import before, first_of_tile, kernel, launch, search, tile


def locate(bags: Bags, table_starts: torch.Tensor, edges: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    ids, sizes = bags.ids, (len(bags.ids), len(table_starts), len(edges))
    buckets, local_ids = torch.empty_like(ids, dtype=torch.int32), torch.empty_like(ids)
    launch(_locate, len(ids), ids, bags.ends()[1], table_starts, edges, buckets, local_ids, *sizes)
    return buckets, local_ids


def split(bags: Bags, buckets: torch.Tensor, local_ids: torch.Tensor, bucket_count: int) -> tuple[Bags, torch.Tensor]:
    count, (buckets, order) = len(bags.ids), buckets.sort(stable=True)
    bag_of_id, opens, bag_of_part = (torch.empty_like(order) for _ in range(3))
    launch(_mark, count, buckets, order, bags.lengths.cumsum(0), bag_of_id, opens, count, len(bags.lengths))
    ends, lengths, ids = order.new_empty(2, bucket_count), torch.empty_like(buckets), torch.empty_like(local_ids)
    sources = buckets, order, local_ids, bag_of_id, opens.cumsum(0)
    launch(_emit, max(count, bucket_count), *sources, ids, lengths, bag_of_part, ends, count, bucket_count)
    parts = Bags.cut_to(ends, lengths, ids, None if bags.weights is None else bags.weights.index_select(0, order))
    return parts, bag_of_part[: len(parts.lengths)]


@kernel
def _locate(
    ids: tl.tensor,
    run_ends: tl.tensor,
    table_starts: tl.tensor,
    edges: tl.tensor,
    buckets: tl.tensor,
    local_ids: tl.tensor,
    count: tl.int64,
    runs: tl.int64,
    bucket_count: tl.int64,
) -> None:
    index, live = tile(count)
    row = tl.load(ids + index) + tl.load(table_starts + search(run_ends, runs, index))
    bucket = search(edges, bucket_count, row) - 1
    tl.store(buckets + index, bucket.to(tl.int32), live)
    tl.store(local_ids + index, (row - tl.load(edges + bucket)).to(local_ids.dtype.element_ty), live)


@kernel
def _mark(
    buckets: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    bag_of_id: tl.tensor,
    opens: tl.tensor,
    count: tl.int64,
    bag_count: tl.int64,
) -> None:
    """Of the ids in the order of their buckets, marks each that opens a part."""
    index, live = tile(count)
    bag = search(ends, bag_count, tl.load(order + index))
    goes_on = (before(buckets, index) == tl.load(buckets + index)) & (before(order, index) >= before(ends, bag))
    tl.store(bag_of_id + index, bag, live)
    tl.store(opens + index, ((index == 0) | ~goes_on).to(tl.int64), live)


@kernel
def _emit(
    buckets: tl.tensor,
    order: tl.tensor,
    local_ids: tl.tensor,
    bag_of_id: tl.tensor,
    opened: tl.tensor,
    ids: tl.tensor,
    lengths: tl.tensor,
    bag_of_part: tl.tensor,
    ends: tl.tensor,
    count: tl.int64,
    bucket_count: tl.int64,
) -> None:
    """`opened` has the number of parts that have begun, up to and with each id."""
    if first_of_tile() < count:
        index, live = tile(count)
        tl.store(ids + index, tl.load(local_ids + tl.load(order + index)), live)
        parts = tl.load(opened + index)
        opens = live & (parts != before(opened, index))
        tl.store(lengths + parts - 1, (search(opened, count, parts) - index).to(tl.int32), opens)
        tl.store(bag_of_part + parts - 1, tl.load(bag_of_id + index), opens)
    if first_of_tile() < bucket_count:
        bucket, is_bucket = tile(bucket_count)
        end = search(buckets, count, bucket)
        tl.store(ends + bucket, before(opened, end), is_bucket)
        tl.store(ends + bucket_count + bucket, end, is_bucket)

"""Checks a batch in two kernels, with one upload and one wait. Whatever its lengths are, they read inside it."""

import numpy as np
import torch
import triton.language as tl

from recplug.kernels import segments
from recplug.kernels.bags import Bags
from recplug.kernels.cuda.segments import TILE, before, first_of_tile, kernel, launch, search, tile
from recplug.utils.arrays import INT32_MAX, Ints, bounds_of, starts_of

_UNREAD = tl.constexpr(2**63 - 1)  # the rows of a key that no output reads
_BAD_LENGTH, _BAD_ID, _BAD_WEIGHT, _FLAGS = map(tl.constexpr, range(4))


def scan(
    lengths: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor | None, bag_counts: Ints, keys: Ints, rows: Ints
) -> tuple[Bags | None, bool, bool]:
    lengths, ids, flags = lengths.contiguous(), ids.contiguous(), _FLAGS.value
    limits = np.full_like(bag_counts, _UNREAD.value)
    np.minimum.at(limits, keys, rows)
    bag_runs = segments.Runs(starts_of(bag_counts)[keys], bag_counts[keys])
    arrays = np.zeros(flags + len(limits), np.int64), bounds_of(bag_counts), keys, limits
    found, bag_bounds, key_of_output, key_limits = segments.upload(ids.device, [bag_runs], *arrays)
    key_ends, id_table = found[flags:], found.new_empty(2, len(keys))

    launch(_id_runs, 1, lengths.cumsum(0), bag_bounds, key_of_output, key_ends, id_table, len(limits), len(keys))
    values = None if weights is None else weights.detach().contiguous()
    sizes = len(lengths), len(ids), len(limits), min(len(ids), INT32_MAX)
    launch(_check, max(sizes[:2]), lengths, ids, values, key_ends, key_limits, found, *sizes)
    answer = found.cpu().numpy()
    if answer[_BAD_LENGTH.value] or answer[-1] != len(ids):
        return None, False, False
    id_counts = np.diff(answer[flags:], prepend=0)
    id_runs = segments.Runs(starts_of(id_counts)[keys], id_counts[keys], table=id_table)
    bags = Bags(lengths, ids, weights, bag_counts, id_counts).gathered(bag_runs, id_runs)
    return bags, bool(answer[_BAD_ID.value]), bool(answer[_BAD_WEIGHT.value])


@kernel
def _id_runs(
    ends: tl.tensor,
    bag_bounds: tl.tensor,
    key_of_output: tl.tensor,
    key_ends: tl.tensor,
    table: tl.tensor,
    keys: tl.int64,
    outputs: tl.int64,
) -> None:
    """One program, with an element for each key: where its ids end, and the `Runs.table` that gathers them."""
    for first in range(0, keys, TILE):
        key = first + tl.arange(0, TILE)
        tl.store(key_ends + key, before(ends, tl.load(bag_bounds + key + 1, key < keys, other=0)), key < keys)
    total = tl.zeros((), tl.int64)
    for first in range(0, outputs, TILE):
        output = first + tl.arange(0, TILE)
        live = output < outputs
        bounds = bag_bounds + tl.load(key_of_output + output, live, other=0)
        end = before(ends, tl.load(bounds + 1))
        counts = tl.where(live, end - before(ends, tl.load(bounds)), 0)
        new_end = total + tl.cumsum(counts, 0)
        tl.store(table + output, new_end, live)
        tl.store(table + outputs + output, end - new_end, live)
        total += tl.sum(counts)


@kernel
def _check(
    lengths: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    key_ends: tl.tensor,
    limits: tl.tensor,
    flags: tl.tensor,
    bag_count: tl.int64,
    id_count: tl.int64,
    keys: tl.int64,
    longest: tl.int64,
) -> None:
    if first_of_tile() < bag_count:
        length = tl.load(lengths + tile(bag_count)[0])
        tl.store(flags + _BAD_LENGTH, 1, tl.max(((length < 0) | (length > longest)).to(tl.int32)) > 0)
    if first_of_tile() < id_count:
        index = tile(id_count)[0]
        limit = tl.load(limits + tl.minimum(search(key_ends, keys, index), keys - 1))
        value, is_read = tl.load(ids + index), limit != _UNREAD
        tl.store(flags + _BAD_ID, 1, tl.max((is_read & ((value < 0) | (value >= limit))).to(tl.int32)) > 0)
        if weights is not None:
            exponent = tl.load(weights + index).to(tl.int32, bitcast=True) & 0x7F800000
            tl.store(flags + _BAD_WEIGHT, 1, tl.max((is_read & (exponent == 0x7F800000)).to(tl.int32)) > 0)

"""Finds the distinct bags of each output. Bags with equal hashes are then compared id by id, and weight by weight.

Under `dedup: auto`, an output with few repeats keeps all its bags. That is decided by the exact count in the batch at
hand, so it is the same on every device and after a resume.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from recplug.kernels import segments
from recplug.kernels.bags import AUTO, FEWEST_REPEATS, ONE_IN, Bags, LocalBatch
from recplug.kernels.cpu import dedup as cpu
from recplug.utils import devices
from recplug.utils.arrays import HASH_FACTOR, bounds_of

_MIX = HASH_FACTOR


class Distinct(NamedTuple):
    """The first copy of each distinct bag, in the batch's order."""

    place: torch.Tensor  # [bags] int64: each bag's index among the distinct ones
    bags: Bags


def deduplicate(batch: LocalBatch, wanted: torch.Tensor, count_copies: bool = False) -> LocalBatch:
    """The same result rows from fewer bags. `wanted`, [outputs] int64, has NEVER, ALWAYS or AUTO."""
    bags = batch.bags
    if bags.weights is not None and bags.weights.requires_grad:  # equal weights may still need different gradients
        return batch
    if devices.kernels_for(bags.ids.device) == "numba":
        if (hopeful := cpu.screen(bags, wanted.numpy(), _MIX)) is None:
            return batch
        wanted = torch.from_numpy(hopeful)
    found = distinct(bags, wanted)
    shrunk = found.bags.bag_counts < bags.bag_counts
    if not shrunk.any():
        return batch
    copies = None
    if count_copies:
        copies = torch.zeros_like(found.bags.lengths).index_add_(0, found.place, torch.ones_like(bags.lengths))
    return batch.with_bags(replace(found.bags, copies=copies), found.place, shrunk)


def distinct(bags: Bags, wanted: torch.Tensor) -> Distinct:
    kernels = devices.kernels_for(bags.ids.device)
    if kernels == "triton":
        from recplug.kernels.cuda import dedup as cuda

        return Distinct(*cuda.distinct(bags, wanted))
    if kernels == "numba":
        return Distinct(*cpu.distinct(bags, wanted.numpy(), _MIX))
    return distinct_by_sorting(bags, wanted)


def distinct_by_sorting(bags: Bags, wanted: torch.Tensor) -> Distinct:
    """The reference. It compares each bag with the first of its hash, so after a collision a copy may stay."""
    device, lengths = bags.ids.device, bags.lengths
    each_bag, each_id = torch.arange(len(lengths), device=device), torch.arange(len(bags.ids), device=device)
    starts, bag_of_id = segments.offsets(lengths)[:-1], bags.per_id(each_bag)
    position = each_id - starts[bag_of_id]
    fields = [bags.ids.long()] + ([] if bags.weights is None else [bags.weights.view(torch.int32).long()])
    codes = _stirred(position + 1)
    for field in fields:
        codes = _stirred(codes ^ field)
    runs = segments.spread(np.arange(len(wanted)), bags.bag_counts, device)
    hashes, order = _stirred(runs).index_add_(0, bag_of_id, codes).sort(stable=True)
    first = torch.empty_like(order).scatter_(0, order, order[torch.searchsorted(hashes, hashes)])

    alike = wanted[runs].bool() & (runs[first] == runs) & (lengths[first] == lengths)
    first = torch.where(alike, first, each_bag)
    differences = torch.zeros_like(each_bag)
    for field in fields:
        differences.index_add_(0, bag_of_id, (field != field[starts[first][bag_of_id] + position]).long())
    first = torch.where(differences == 0, first, each_bag)
    repeats, sizes = (
        torch.zeros_like(wanted).index_add_(0, runs, each.long()) for each in (first != each_bag, runs >= 0)
    )
    too_few = (wanted == AUTO) & ((repeats < FEWEST_REPEATS) | (repeats * ONE_IN < sizes))
    first = torch.where(too_few[runs], each_bag, first)

    keep = first == each_bag
    kept_before, bounds = segments.offsets(keep), bounds_of(bags.bag_counts)
    ends = kept_before, segments.offsets(lengths * keep)
    bag_counts, id_counts = (np.diff(segments.read(each, bounds)) for each in ends)
    places = each_id[keep[bag_of_id]]
    weights = None if bags.weights is None else bags.weights[places]
    return Distinct(kept_before[first], Bags(lengths[keep], bags.ids[places], weights, bag_counts, id_counts))


def copy_rows(matrix: torch.Tensor, places: torch.Tensor, copies: torch.Tensor) -> torch.Tensor:
    """Fills `copies`, [n, width] fp32, with the rows `places`, [n] int64, of `matrix`. Both are contiguous."""
    if devices.kernels_for(matrix.device) == "numba":
        return cpu.copy_rows(matrix, places, copies)
    return torch.index_select(matrix, 0, places, out=copies)


def sum_copies(copies: Sequence[tuple[torch.Tensor, torch.Tensor]], sums: torch.Tensor) -> torch.Tensor:
    """Fills each row of `sums`, [rows, width] fp32, with the sum of its copies, which may be none.

    Each pair has a matrix, [n, width] fp32 with dense rows, and the row of `sums` for each of its own, [n] int64.
    """
    if devices.kernels_for(sums.device) == "numba":
        return cpu.sum_copies(copies, sums)
    sums.zero_()
    for matrix, places in copies:
        sums.index_put_((places,), matrix, accumulate=True)  # on CUDA it sorts, where index_add_ would use atomics
    return sums


def _stirred(values: torch.Tensor) -> torch.Tensor:
    product = values * _MIX
    return (product ^ (product >> 32)) * _MIX

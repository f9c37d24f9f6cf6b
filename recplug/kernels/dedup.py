"""Finds the distinct bags of each output. Bags with equal hashes are then compared id by id, and weight by weight."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from recplug.kernels import segments
from recplug.kernels.bags import Bags, LocalBatch
from recplug.kernels.cpu import dedup as cpu
from recplug.utils import devices
from recplug.utils.arrays import HASH_FACTOR, bounds_of

_MIX = HASH_FACTOR


class Distinct(NamedTuple):
    """The first copy of each distinct bag, in the batch's order."""

    place: torch.Tensor  # [bags] int64: each bag's index among the distinct ones
    bags: Bags


def deduplicate(batch: LocalBatch, wanted: torch.Tensor, count_copies: bool = False) -> LocalBatch:
    """The same result rows from fewer bags. `wanted`, [outputs] int64, is 1 for the outputs to deduplicate."""
    bags = batch.bags
    if bags.weights is not None and bags.weights.requires_grad:  # equal weights may still need different gradients
        return batch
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

    keep = first == each_bag
    kept_before, bounds = segments.offsets(keep), bounds_of(bags.bag_counts)
    ends = kept_before, segments.offsets(lengths * keep)
    bag_counts, id_counts = (np.diff(segments.read(each, bounds)) for each in ends)
    places = each_id[keep[bag_of_id]]
    weights = None if bags.weights is None else bags.weights[places]
    return Distinct(kept_before[first], Bags(lengths[keep], bags.ids[places], weights, bag_counts, id_counts))


def _stirred(values: torch.Tensor) -> torch.Tensor:
    product = values * _MIX
    return (product ^ (product >> 32)) * _MIX

"""Finds the distinct bags of each output. Bags with equal hashes are then compared id by id, and weight by weight."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.kernels import segments
from recplug.kernels.bags import Bags, LocalBatch
from recplug.kernels.cpu.native import native
from recplug.utils import devices
from recplug.utils.arrays import HASH_FACTOR, Ints, bounds_of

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
        from recplug.kernels.cuda import dedup

        return Distinct(*dedup.distinct(bags, wanted))
    return distinct_on_cpu(bags, wanted.numpy()) if kernels == "numba" else distinct_by_sorting(bags, wanted)


def distinct_on_cpu(bags: Bags, wanted: Ints) -> Distinct:
    lengths, ids = bags.lengths.numpy(), bags.ids.numpy()
    weight_bits = np.empty(0, np.int32) if bags.weights is None else bags.weights.numpy().view(np.int32)
    place, kept = np.empty(len(lengths), np.int64), tuple(map(np.empty_like, (lengths, ids, weight_bits)))
    bag_counts, id_counts = np.empty_like(bags.bag_counts), np.empty_like(bags.bag_counts)
    # Open addressing, at most a quarter full. A cell holds a kept bag's index, and those of earlier runs count as free.
    bits = int(4 * bags.bag_counts.max()).bit_length() | 1
    table = np.full(1 << bits, -1, np.int64), 64 - bits, np.empty_like(place), _MIX
    _distinct(lengths, ids, weight_bits, bags.bag_counts, wanted, *table, place, *kept, bag_counts, id_counts)
    kept_lengths, kept_ids, kept_weights = map(torch.from_numpy, kept)
    count = int(id_counts.sum())
    weights = None if bags.weights is None else kept_weights[:count].view(torch.float32)
    found = Bags(kept_lengths[: int(bag_counts.sum())], kept_ids[:count], weights, bag_counts, id_counts)
    return Distinct(torch.from_numpy(place), found)


@native
def _distinct(
    lengths: NDArray,
    ids: NDArray,
    weight_bits: NDArray,
    bag_counts: Ints,
    wanted: Ints,
    cells: Ints,
    shift: int,
    kept_starts: Ints,
    mix: int,
    place: Ints,
    kept_lengths: NDArray,
    kept_ids: NDArray,
    kept_weights: NDArray,
    kept_bag_counts: Ints,
    kept_id_counts: Ints,
) -> None:
    """Each bag is copied behind those kept so far while it is hashed, and stays there if it is new."""
    weighted, mask = len(weight_bits) > 0, len(cells) - 1
    bag = start = kept = copied = 0
    for run in range(len(bag_counts)):
        first_kept, first_copied = kept, copied
        for _ in range(bag_counts[run]):
            length, match = lengths[bag], kept
            code, factor = length, 1
            for index in range(length):
                source, target = np.uint64(start + index), np.uint64(copied + index)
                value = kept_ids[target] = ids[source]
                term = np.int64(value) * mix
                if weighted:
                    kept_weights[target] = weight_bits[source]
                    term = (term + weight_bits[source]) * mix
                # A sum of independent terms, where a chain of products would wait for each.
                code += (term ^ (term >> 32)) * factor
                factor += 2
            if wanted[run]:
                cell = ((code * mix) >> shift) & mask
                while cells[cell] >= first_kept:
                    other = cells[cell]
                    index = 0 if kept_lengths[other] == length else length + 1
                    while index < length:
                        own, theirs = np.uint64(copied + index), np.uint64(kept_starts[other] + index)
                        if kept_ids[own] != kept_ids[theirs] or (
                            weighted and kept_weights[own] != kept_weights[theirs]
                        ):
                            break
                        index += 1
                    if index == length:
                        match = other
                        break
                    cell = (cell + 1) & mask
                cells[cell] = match
            if match == kept:
                kept_lengths[kept], kept_starts[kept] = length, copied
                kept += 1
                copied += length
            place[bag] = match
            bag += 1
            start += length
        kept_bag_counts[run], kept_id_counts[run] = kept - first_kept, copied - first_copied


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

"""Finds the distinct bags of each output. Bags with equal hashes are then compared id by id, and weight by weight."""

from typing import NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from recplug.embedding.input.bags import Bags, LocalBatch
from recplug.utils import segments
from recplug.utils.arrays import Ints, bounds_of

# Odd, and near 2**64 over the golden ratio: the high bits of a product with it depend on all bits of the other factor.
_MIX = -0x61C8864680B583EB


class Distinct(NamedTuple):
    """The first copy of each distinct bag, in the batch's order."""

    place: torch.Tensor  # [bags] int64: each bag's index among the distinct ones
    lengths: torch.Tensor  # [distinct bags] int32
    id_places: torch.Tensor  # [their ids] int64: where each stands among the batch's ids
    bag_counts: Ints
    id_counts: Ints


def deduplicate(batch: LocalBatch, wanted: Ints) -> LocalBatch:
    """The same result rows from fewer bags. `wanted`, [outputs], is 1 for the outputs to deduplicate."""
    bags = batch.bags
    if bags.weights is not None and bags.weights.requires_grad:  # equal weights may still need different gradients
        return batch
    found = (distinct_on_cpu if bags.ids.is_cpu else distinct_on_any_device)(bags, wanted)
    shrunk = found.bag_counts < bags.bag_counts
    if not shrunk.any():
        return batch
    weights = None if bags.weights is None else bags.weights.index_select(0, found.id_places)
    ids = bags.ids.index_select(0, found.id_places)
    return batch.with_bags(Bags(found.lengths, ids, weights, found.bag_counts, found.id_counts), found.place, shrunk)


def distinct_on_cpu(bags: Bags, wanted: Ints) -> Distinct:
    weight_bits = np.empty(0, np.int32) if bags.weights is None else bags.weights.numpy().view(np.int32)
    place, lengths, id_places, bag_counts, id_counts = _distinct(
        bags.lengths.numpy(), bags.ids.numpy(), weight_bits, bags.bag_counts, wanted, _MIX
    )
    return Distinct(
        torch.from_numpy(place), torch.from_numpy(lengths), torch.from_numpy(id_places), bag_counts, id_counts
    )


@numba.njit(nogil=True, cache=True)
def _distinct(
    lengths: NDArray, ids: NDArray, weight_bits: NDArray, bag_counts: Ints, wanted: Ints, mix: int
) -> tuple[Ints, NDArray, Ints, Ints, Ints]:
    weighted = len(weight_bits) > 0
    place, id_places = np.empty(len(lengths), np.int64), np.empty(len(ids), np.int64)
    kept_lengths, kept_starts = np.empty_like(lengths), np.empty(len(lengths), np.int64)
    kept_bags, kept_ids = np.zeros_like(bag_counts), np.zeros_like(bag_counts)
    # Open addressing, at most a quarter full. A cell holds a kept bag's index, and those of earlier runs count as free.
    bits = 2
    while 1 << bits < 4 * bag_counts.max():
        bits += 1
    cells, mask = np.full(1 << bits, -1, np.int64), (1 << bits) - 1
    bag = start = kept = copied = 0
    for run in range(len(bag_counts)):
        first_kept, first_copied = kept, copied
        for _ in range(bag_counts[run]):
            length, match = lengths[bag], -1
            if wanted[run]:
                code = np.int64(length)
                for index in range(start, start + length):
                    code = (code ^ (code >> 32) ^ ids[index]) * mix
                    if weighted:
                        code = (code ^ (code >> 32) ^ weight_bits[index]) * mix
                cell = (code >> (64 - bits)) & mask
                while match < 0 and cells[cell] >= first_kept:
                    other = cells[cell]
                    same, shift = kept_lengths[other] == length, kept_starts[other] - start
                    index = start
                    while same and index < start + length:
                        same = ids[index] == ids[index + shift]
                        same = same and (not weighted or weight_bits[index] == weight_bits[index + shift])
                        index += 1
                    if same:
                        match = other
                    else:
                        cell = (cell + 1) & mask
                if match < 0:
                    cells[cell] = kept
            if match < 0:
                match, kept_lengths[kept], kept_starts[kept] = kept, length, start
                for index in range(length):
                    id_places[copied + index] = start + index
                kept += 1
                copied += length
            place[bag] = match
            bag += 1
            start += length
        kept_bags[run], kept_ids[run] = kept - first_kept, copied - first_copied
    return place, kept_lengths[:kept], id_places[:copied], kept_bags, kept_ids


def distinct_on_any_device(bags: Bags, wanted: Ints) -> Distinct:
    """Sorts the bags by hash, and compares each with the first of its hash. After a collision, a copy may stay."""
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

    alike = (
        segments.spread(wanted, bags.bag_counts, device).bool() & (runs[first] == runs) & (lengths[first] == lengths)
    )
    first = torch.where(alike, first, each_bag)
    differences = torch.zeros_like(each_bag)
    for field in fields:
        differences.index_add_(0, bag_of_id, (field != field[starts[first][bag_of_id] + position]).long())
    first = torch.where(differences == 0, first, each_bag)

    keep = first == each_bag
    kept_before, bounds = segments.offsets(keep), bounds_of(bags.bag_counts)
    counts = (np.diff(segments.read(each, bounds)) for each in (kept_before, segments.offsets(lengths * keep)))
    return Distinct(kept_before[first], lengths[keep], each_id[keep[bag_of_id]], *counts)


def _stirred(values: torch.Tensor) -> torch.Tensor:
    product = values * _MIX
    return (product ^ (product >> 32)) * _MIX

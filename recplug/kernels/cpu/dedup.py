"""Dedup in one pass over the ids, with a hash table of the bags that it has kept."""

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.kernels.bags import Bags
from recplug.kernels.cpu.native import native
from recplug.utils.arrays import Ints


def distinct(bags: Bags, wanted: Ints, mix: int) -> tuple[torch.Tensor, Bags]:
    """`mix` is the factor of the hash."""
    lengths, ids = bags.lengths.numpy(), bags.ids.numpy()
    weight_bits = np.empty(0, np.int32) if bags.weights is None else bags.weights.numpy().view(np.int32)
    place, kept = np.empty(len(lengths), np.int64), tuple(map(np.empty_like, (lengths, ids, weight_bits)))
    bag_counts, id_counts = np.empty_like(bags.bag_counts), np.empty_like(bags.bag_counts)
    # Open addressing, at most a quarter full. A cell holds a kept bag's index, and those of earlier runs count as free.
    bits = int(4 * bags.bag_counts.max()).bit_length() | 1
    table = np.full(1 << bits, -1, np.int64), 64 - bits, np.empty_like(place), mix
    _distinct(lengths, ids, weight_bits, bags.bag_counts, wanted, *table, place, *kept, bag_counts, id_counts)
    kept_lengths, kept_ids, kept_weights = map(torch.from_numpy, kept)
    count = int(id_counts.sum())
    weights = None if bags.weights is None else kept_weights[:count].view(torch.float32)
    found = Bags(kept_lengths[: int(bag_counts.sum())], kept_ids[:count], weights, bag_counts, id_counts)
    return torch.from_numpy(place), found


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

"""The scan of a batch in two loops, one over its lengths and one over its ids. Each checks what it copies."""

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.kernels import segments
from recplug.kernels.bags import Bags
from recplug.kernels.cpu.native import native
from recplug.utils.arrays import INT32_MAX, Ints


def scan(
    lengths: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor | None, bag_counts: Ints, keys: Ints, rows: Ints
) -> tuple[Bags | None, bool]:
    """The outputs' bags, unless the lengths do not describe the ids, and whether any id is outside its table."""
    values, bags = ids.contiguous().numpy(), bag_counts[keys]
    bounds, (first_ids, id_counts) = np.zeros((2, len(bag_counts) + 1), np.int64), np.empty((2, len(keys)), np.int64)
    own_lengths, found = np.empty(sum(bags.tolist()), np.int32), (first_ids, id_counts)
    total = _take_lengths(lengths.contiguous().numpy(), len(values), bag_counts, keys, bounds, own_lengths, *found)
    if total < 0:
        return None, False
    own_ids = np.empty(total, values.dtype)
    in_range = _take_ids(values, *found, rows, own_ids)
    weights = None if weights is None else segments.gather(weights, *found)
    return Bags(torch.from_numpy(own_lengths), torch.from_numpy(own_ids), weights, bags, id_counts), not in_range


@native
def _take_lengths(
    lengths: NDArray,
    id_count: int,
    bag_counts: Ints,
    keys: Ints,
    bounds: Ints,
    taken: NDArray,
    first_ids: Ints,
    id_counts: Ints,
) -> int:
    """Returns the outputs' number of ids, or -1. `bounds` comes as zeros, and gets those of each key's bags and ids."""
    at, longest, signs = np.uint64, id_count if id_count < INT32_MAX else INT32_MAX, np.int64(0)
    for key in range(len(bag_counts)):
        end = bounds[1, key]
        bounds[0, key + 1] = bounds[0, key] + bag_counts[key]
        if bag_counts[key] < 0 or bounds[0, key + 1] > len(lengths):
            return -1
        for bag in range(bounds[0, key], bounds[0, key + 1]):
            length = np.int64(lengths[at(bag)])
            signs |= length | (longest - length)  # no branch, so that the loop is vectorised
            end += length
        bounds[1, key + 1] = end
    if signs < 0 or bounds[1, len(bag_counts)] != id_count:
        return -1
    bags = total = 0
    for output in range(len(keys)):
        key = keys[output]
        first = bounds[0, key]
        for bag in range(bag_counts[key]):
            taken[at(bags + bag)] = lengths[at(first + bag)]
        first_ids[output], id_counts[output] = bounds[1, key], bounds[1, key + 1] - bounds[1, key]
        bags, total = bags + bag_counts[key], total + id_counts[output]
    return total


@native
def _take_ids(ids: NDArray, first_ids: Ints, id_counts: Ints, rows: Ints, taken: NDArray) -> bool:
    at, signs, done = np.uint64, np.int64(0), 0
    for output in range(len(rows)):
        first, last = first_ids[output], rows[output] - 1
        for index in range(id_counts[output]):
            value = taken[at(done + index)] = ids[at(first + index)]
            signs |= value | (last - value)
        done += id_counts[output]
    return bool(signs >= 0)

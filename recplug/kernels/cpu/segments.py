"""The Numba loops over runs of a 1-D array."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.kernels.cpu.native import native
from recplug.utils.arrays import Ints

_ONE_AFTER_ANOTHER = np.empty(0, np.int64)
_INTEGERS = {torch.int32: np.int32, torch.int64: np.int64}


def copy_runs(source: torch.Tensor, starts: Ints, counts: Ints, targets: Ints | None, size: int | None) -> torch.Tensor:
    """As words, so that one compiled loop serves every dtype."""
    values = source.numpy()
    result = (np.empty if targets is None else np.zeros)(size or sum(counts.tolist()), values.dtype)
    places = starts, _ONE_AFTER_ANOTHER if targets is None else targets, counts
    if not _copy_words(values.view(np.int32), result.view(np.int32), *places, values.itemsize // 4):
        raise IndexError("a run passes the end of its tensor")
    return torch.from_numpy(result)


@native
def _copy_words(source: NDArray, result: NDArray, starts: Ints, targets: Ints, counts: Ints, size: int) -> bool:
    target = count = 0
    for run in range(len(counts)):
        target = targets[run] * size if len(targets) else target + count
        start, count = starts[run] * size, counts[run] * size
        if (start | target | count) < 0 or start + count > len(source) or target + count > len(result):
            return False
        for index in range(count):
            result[np.uint64(target + index)] = source[np.uint64(start + index)]
    return True


def stack_runs(
    words: torch.Tensor,
    starts: Ints,
    bag_counts: Ints,
    id_counts: Ints,
    runs: Ints,
    groups: Ints,
    has_lengths: bool,
    id_type: torch.dtype,
    offset_type: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor, Ints, Ints]:
    """Joins some runs of int32 `words`, each of which has its bags' lengths, unless all are 1, and then their ids.

    `groups`, which ascend, has a number for each of `runs`. The other arrays have an entry for every run of the words.

    Returns:
        The ids, the bags' offsets, each run's first bag, and each group's numbers of ids and of bags, [2, groups].
    """
    table = np.array([starts, bag_counts, id_counts]).take(runs, axis=1)
    _, bags, count = map(sum, table.tolist())
    ids, offsets = np.empty(count, _INTEGERS[id_type]), np.empty(bags + 1, _INTEGERS[offset_type])
    first_bags, totals = np.empty_like(runs), np.zeros((2, groups[-1] + 1), np.int64)
    results = ids.view(np.int32), offsets, first_bags, totals
    _stack_runs(words.numpy(), table, groups, has_lengths, ids.itemsize // 4, *results)
    return torch.from_numpy(ids), torch.from_numpy(offsets), first_bags, totals


@native
def _stack_runs(
    words: NDArray,
    table: Ints,
    groups: Ints,
    has_lengths: bool,
    id_words: int,
    ids: NDArray,
    offsets: NDArray,
    first_bags: Ints,
    totals: Ints,
) -> None:
    at, bag, done = np.uint64, 0, 0
    offsets[0] = 0
    for run in range(len(groups)):
        start, bags, count, end = table[0, run], table[1, run], table[2, run], done
        for index in range(bags):
            end += words[at(start + index)] if has_lengths else 1
            offsets[at(bag + index + 1)] = end
        start += bags * has_lengths
        for index in range(count * id_words):
            ids[at(done * id_words + index)] = words[at(start + index)]
        first_bags[run], bag, done = bag, bag + bags, done + count
        totals[0, groups[run]] += count
        totals[1, groups[run]] += bags


@native
def sum_and_check(values: NDArray, counts: Ints, limits: Ints, totals: Ints) -> bool:
    """Writes each run's sum to `totals`, and returns whether all values are in [0, their run's limit)."""
    start = signs = 0
    for run in range(len(counts)):
        total, last, stop = 0, limits[run] - 1, start + counts[run]
        for index in range(start, stop if stop < len(values) else len(values)):
            value: Any = np.int64(values[np.uint64(index)])
            signs |= value | (last - value)  # no branch, so that the loop is vectorised
            total += value
        totals[run], start = total, stop
    return signs >= 0


@native
def counting_sort(keys: NDArray, count: int, runs: Ints, bounds: Ints, order: Ints) -> None:
    """`bounds` comes as `count + 2` zeros. All but the last then are the bounds of each key's run in `order`."""
    at, first = np.uint64, 0
    for key in keys:
        if not 0 <= key < count:
            raise IndexError("a key is outside its range")
        bounds[at(key + 2)] += 1
    for key in range(count):
        bounds[at(key + 2)] += bounds[at(key + 1)]
    for size in runs:
        if not 0 <= size <= len(keys) - first:
            raise IndexError("a run passes the end of its tensor")
        for index in range(size):
            cursor = at(keys[at(first + index)] + 1)  # starts at the key's first place, and ends at the next key's
            order[at(bounds[cursor])] = index
            bounds[cursor] += 1
        first += size

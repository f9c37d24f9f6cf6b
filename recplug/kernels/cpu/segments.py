"""The Numba loops over runs of a 1-D array."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.kernels.cpu.native import native
from recplug.utils.arrays import Ints


def copy_runs(source: torch.Tensor, result: torch.Tensor, starts: Ints, targets: Ints, counts: Ints) -> None:
    """As words, so that one compiled loop serves every dtype."""
    words = (each.numpy().view(np.int32) for each in (source, result))
    if not _copy_words(*words, starts, targets, counts, source.element_size() // 4):
        raise IndexError("a run passes the end of its tensor")


@native
def _copy_words(source: NDArray, result: NDArray, starts: Ints, targets: Ints, counts: Ints, size: int) -> bool:
    for run in range(len(counts)):
        start, target, count = starts[run] * size, targets[run] * size, counts[run] * size
        if (start | target | count) < 0 or start + count > len(source) or target + count > len(result):
            return False
        for index in range(count):
            result[np.uint64(target + index)] = source[np.uint64(start + index)]
    return True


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


@native(boundscheck=True)
def counting_sort(keys: NDArray, count: int, bounds: Ints, order: Ints) -> None:
    """`bounds` comes as `count + 2` zeros. All but the last then are the bounds of each key's run in `order`."""
    for key in keys:
        bounds[key + 2] += 1
    for key in range(count):
        bounds[key + 2] += bounds[key + 1]
    for index in range(len(keys)):
        cursor = keys[index] + 1  # starts at the run's first place, and ends at the next run's
        order[bounds[cursor]] = index
        bounds[cursor] += 1

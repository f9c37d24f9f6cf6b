"""Operations on runs of a 1-D tensor whose places the host knows. Numba serves the CPU, and torch any device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.utils.arrays import Ints, bounds_of, on_device, starts_of
from recplug.utils.native import native


def positions(starts: Ints, counts: Ints, device: torch.device) -> torch.Tensor:
    """The index of every element of the runs, in order."""
    total = int(counts.sum())
    return spread(starts - starts_of(counts), counts, device) + torch.arange(total, device=device)


def spread(values: Ints, counts: Ints, device: torch.device) -> torch.Tensor:
    """Each run's value, once for each of its elements."""
    if device.type == "cpu":
        return torch.from_numpy(values.repeat(counts))
    return on_device(values, device).repeat_interleave(on_device(counts, device), output_size=int(counts.sum()))


def gather(source: torch.Tensor, starts: Ints, counts: Ints) -> torch.Tensor:
    """The runs, one after another."""
    if not _numba_serves(source):
        return source[positions(starts, counts, source.device)]
    result = source.new_empty(int(counts.sum()))
    _copy_runs(source, result, starts, starts_of(counts), counts)
    return result


def place(source: torch.Tensor, starts: Ints, counts: Ints, targets: Ints, size: int) -> torch.Tensor:
    """`size` zeros, with each run copied to its target."""
    result = source.new_zeros(size)
    if _numba_serves(source):
        _copy_runs(source, result, starts, targets, counts)
    else:
        result[positions(targets, counts, source.device)] = gather(source, starts, counts)
    return result


def _numba_serves(source: torch.Tensor) -> bool:
    return source.is_cpu and source.is_contiguous() and not source.requires_grad and source.element_size() >= 4


def _copy_runs(source: torch.Tensor, result: torch.Tensor, starts: Ints, targets: Ints, counts: Ints) -> None:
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


def sums(values: torch.Tensor, counts: Ints) -> Ints:
    """The sum of each of the consecutive runs, on the host."""
    if not _numba_serves(values):
        return np.diff(read(offsets(values), bounds_of(counts)))
    totals = np.empty_like(counts)
    _sum_and_check(values.numpy(), counts, counts, totals)
    return totals


def all_below(values: torch.Tensor, counts: Ints, limits: Ints) -> bool:
    """Whether every value of each of the consecutive runs is in [0, the run's limit)."""
    if _numba_serves(values):
        return _sum_and_check(values.numpy(), counts, limits, np.empty_like(counts))
    return bool(((values >= 0) & (values < spread(limits, counts, values.device))).all())


@native
def _sum_and_check(values: NDArray, counts: Ints, limits: Ints, totals: Ints) -> bool:
    start = signs = 0
    for run in range(len(counts)):
        total, last, stop = 0, limits[run] - 1, start + counts[run]
        for index in range(start, stop if stop < len(values) else len(values)):
            value: Any = np.int64(values[np.uint64(index)])
            signs |= value | (last - value)  # no branch, so that the loop is vectorised
            total += value
        totals[run], start = total, stop
    return signs >= 0


def offsets(lengths: torch.Tensor) -> torch.Tensor:
    """Where each bag starts, then where the last one ends, as int64."""
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def read(values: torch.Tensor, places: Ints) -> Ints:
    """A few of the values, on the host."""
    if values.is_cpu:
        return values.numpy()[places]
    return values[on_device(places, values.device)].cpu().numpy()


def group(keys: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Sorts keys in [0, count) stably: the bounds of each key's run in that order, and the order."""
    if _numba_serves(keys):
        bounds, places = np.zeros(count + 2, np.int64), np.empty(len(keys), np.int64)
        _counting_sort(keys.numpy(), count, bounds, places)
        return torch.from_numpy(bounds[:-1]), torch.from_numpy(places)
    in_order, order = keys.sort(stable=True)
    return torch.searchsorted(in_order, torch.arange(count + 1, device=keys.device)), order


@native(boundscheck=True)
def _counting_sort(keys: NDArray, count: int, bounds: Ints, order: Ints) -> None:
    for key in keys:
        bounds[key + 2] += 1
    for key in range(count):
        bounds[key + 2] += bounds[key + 1]
    for index in range(len(keys)):
        cursor = keys[index] + 1  # starts at the run's first place, and ends at the next run's
        order[bounds[cursor]] = index
        bounds[cursor] += 1


def within_runs(order: torch.Tensor, counts: Ints) -> torch.Tensor:
    """For an order that keeps each of the consecutive runs in its place, indices from the start of their run."""
    return order - spread(starts_of(counts), counts, order.device)

"""Operations on runs of a 1-D tensor whose places the host knows. Numba serves the CPU, and torch any device."""

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from recplug.utils.arrays import Ints, bounds_of, on_device, starts_of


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
    return torch.from_numpy(_gather(source.numpy(), starts, counts))


def place(source: torch.Tensor, starts: Ints, counts: Ints, targets: Ints, size: int) -> torch.Tensor:
    """`size` zeros, with each run copied to its target."""
    result = source.new_zeros(size)
    if _numba_serves(source):
        _copy_runs(source.numpy(), result.numpy(), starts, targets, counts)
    else:
        result[positions(targets, counts, source.device)] = gather(source, starts, counts)
    return result


def _numba_serves(source: torch.Tensor) -> bool:
    return source.is_cpu and source.is_contiguous() and not source.requires_grad


@numba.njit(nogil=True, cache=True)
def _copy_runs(source: NDArray, result: NDArray, starts: Ints, targets: Ints, counts: Ints) -> None:
    for run in range(len(counts)):
        taken = source[starts[run] : starts[run] + counts[run]]
        filled = result[targets[run] : targets[run] + counts[run]]
        if len(taken) != counts[run] or len(filled) != counts[run]:
            raise IndexError("a run passes the end of its tensor")
        for index in range(len(taken)):
            filled[index] = taken[index]


@numba.njit(nogil=True, cache=True)
def _gather(source: NDArray, starts: Ints, counts: Ints) -> NDArray:
    result = np.empty(counts.sum(), source.dtype)
    _copy_runs(source, result, starts, counts.cumsum() - counts, counts)
    return result


def sums(values: torch.Tensor, counts: Ints) -> Ints:
    """The sum of each of the consecutive runs, on the host."""
    if _numba_serves(values):
        return _sums(values.numpy(), counts)
    return np.diff(read(offsets(values), bounds_of(counts)))


@numba.njit(nogil=True, cache=True)
def _sums(values: NDArray, counts: Ints) -> Ints:
    totals, start = np.zeros(len(counts), np.int64), 0
    for run in range(len(counts)):
        totals[run] = values[start : start + counts[run]].sum()
        start += counts[run]
    return totals


def all_below(values: torch.Tensor, counts: Ints, limits: Ints) -> bool:
    """Whether every value of each of the consecutive runs is in [0, the run's limit)."""
    if _numba_serves(values):
        return _all_below(values.numpy(), counts, limits)
    return bool(((values >= 0) & (values < spread(limits, counts, values.device))).all())


@numba.njit(nogil=True, cache=True)
def _all_below(values: NDArray, counts: Ints, limits: Ints) -> bool:
    start = 0
    signs = np.int64(0)
    for run in range(len(counts)):
        taken = values[start : start + counts[run]]
        last = limits[run] - 1
        for index in range(len(taken)):
            value = np.int64(taken[index])
            signs |= value | (last - value)  # no branch, so that the loop is vectorised
        start += counts[run]
    return bool(signs >= 0)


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
        bounds, order = _counting_sort(keys.numpy(), count)
        return torch.from_numpy(bounds), torch.from_numpy(order)
    in_order, order = keys.sort(stable=True)
    return torch.searchsorted(in_order, torch.arange(count + 1, device=keys.device)), order


@numba.njit(nogil=True, cache=True, boundscheck=True)
def _counting_sort(keys: NDArray, count: int) -> tuple[Ints, Ints]:
    bounds = np.zeros(count + 2, np.int64)
    for key in keys:
        bounds[key + 2] += 1
    for key in range(count):
        bounds[key + 2] += bounds[key + 1]
    order = np.empty(len(keys), np.int64)
    for index in range(len(keys)):
        cursor = keys[index] + 1  # starts at the run's first place, and ends at the next run's
        order[bounds[cursor]] = index
        bounds[cursor] += 1
    return bounds[:-1], order


def within_runs(order: torch.Tensor, counts: Ints) -> torch.Tensor:
    """For an order that keeps each of the consecutive runs in its place, indices from the start of their run."""
    return order - spread(starts_of(counts), counts, order.device)

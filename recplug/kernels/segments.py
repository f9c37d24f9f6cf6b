"""Operations on runs of a 1-D tensor whose places the host knows.

Numba serves the CPU, and the Triton kernels of cuda/segments.py a GPU. The plain-torch branches are their references.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.kernels.cpu.native import native
from recplug.utils import devices
from recplug.utils.arrays import Ints, bounds_of, on_device, on_device_together, starts_of


@dataclass(slots=True)
class Runs:
    """Runs of a tensor that are copied to another, one after another or else to their `targets`."""

    starts: Ints
    counts: Ints
    targets: Ints | None = None
    table: torch.Tensor | None = None  # what Triton reads, once it is on the device; see cuda/segments.py

    def as_table(self) -> Ints:
        ends = self.counts.cumsum()
        places = [self.starts] if self.targets is None else [self.starts, self.targets]
        return np.stack([ends, *(each + self.counts - ends for each in places)])

    def of(self, source: torch.Tensor, size: int | None = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The runs of `source`, as `dtype`. With `targets` they stand among zeros, `size` values in all."""
        total, device, dtype = int(self.counts.sum()), source.device, dtype or source.dtype
        new = source.new_empty if self.targets is None else source.new_zeros
        if _numba_serves(source):
            targets = starts_of(self.counts) if self.targets is None else self.targets
            _copy_runs(source, result := new(size or total), self.starts, targets, self.counts)
            return result.to(dtype)
        if (((self.starts < 0) | (self.starts + self.counts > len(source))) & (self.counts > 0)).any():
            raise IndexError("a run passes the end of its tensor")
        if cuda := _triton_kernels(device):
            table = on_device(self.as_table(), device) if self.table is None else self.table
            if not source.requires_grad:
                return cuda.copy_runs(source, new(size or total, dtype=dtype), table, total)
            places = cuda.spread(table[1], table[0], total, torch.arange(total, device=device))
        else:
            places = positions(self.starts, self.counts, device)
        values = source.index_select(0, places).to(dtype)
        if self.targets is None:
            return values
        return new(size or total, dtype=dtype).index_put_((positions(self.targets, self.counts, device),), values)


def upload(device: torch.device, runs: list[Runs], *arrays: Ints) -> list[torch.Tensor]:
    """Brings the tables of the runs to the device in one copy with the arrays, which it returns as tensors."""
    runs = runs if devices.kernels_for(device) == "triton" else []
    tensors = on_device_together([*arrays, *(each.as_table() for each in runs)], device)
    for each, table in zip(runs, tensors[len(arrays) :], strict=True):
        each.table = table
    return tensors[: len(arrays)]


def gather(source: torch.Tensor, starts: Ints, counts: Ints) -> torch.Tensor:
    """The runs, one after another."""
    return Runs(starts, counts).of(source)


def positions(starts: Ints, counts: Ints, device: torch.device) -> torch.Tensor:
    """The index of every element of the runs, in order."""
    return shifted(torch.arange(int(counts.sum()), device=device), starts - starts_of(counts), counts)


def shifted(values: torch.Tensor, shifts: Ints, counts: Ints) -> torch.Tensor:
    """The values of consecutive runs as int64, each plus its run's shift."""
    if cuda := _triton_kernels(values.device):
        shift, ends = on_device_together([shifts, counts.cumsum()], values.device)
        return cuda.spread(shift, ends, len(values), values.contiguous())
    return values + spread(shifts, counts, values.device)


def spread(values: Ints, counts: Ints, device: torch.device) -> torch.Tensor:
    """Each run's value, once for each of its elements."""
    if devices.kernels_for(device) == "numba":
        return torch.from_numpy(values.repeat(counts))
    each, repeats = on_device_together([values, counts], device)
    return repeated(each, repeats, int(counts.sum()))


def repeated(values: torch.Tensor, counts: torch.Tensor, total: int) -> torch.Tensor:
    """`repeat_interleave`, which on CUDA would leave each run to one warp."""
    if cuda := _triton_kernels(values.device):
        return cuda.spread(values, counts.cumsum(0), total)
    return values.repeat_interleave(counts, output_size=total)


def _triton_kernels(device: torch.device) -> ModuleType | None:
    if devices.kernels_for(device) != "triton":
        return None
    from recplug.kernels.cuda import segments

    return segments


def _numba_serves(source: torch.Tensor) -> bool:
    is_plain = source.is_contiguous() and not source.requires_grad and source.element_size() >= 4
    return is_plain and devices.kernels_for(source.device) == "numba"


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
    if devices.kernels_for(values.device) == "numba":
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
    return shifted(order, -starts_of(counts), counts)

"""Operations on runs of a 1-D tensor whose places the host knows.

The plain-torch branches are the references of the kernels in cpu/segments.py and cuda/segments.py.
"""

from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch

from recplug.kernels.cpu import segments as cpu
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
        if _numba_serves(source):
            result = cpu.copy_runs(source, self.starts, self.counts, self.targets, size)
            return result if dtype is None else result.to(dtype)
        total, device, dtype = int(self.counts.sum()), source.device, dtype or source.dtype
        new = source.new_empty if self.targets is None else source.new_zeros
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
    if (kernels := devices.kernels_for(device)) == "numba":
        return list(map(torch.from_numpy, arrays))
    runs = runs if kernels == "triton" else []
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


def sums(values: torch.Tensor, counts: Ints) -> Ints:
    """The sum of each of the consecutive runs, on the host."""
    if not _numba_serves(values):
        return np.diff(read(offsets(values), bounds_of(counts)))
    totals = np.empty_like(counts)
    cpu.sum_and_check(values.numpy(), counts, counts, totals)
    return totals


def all_below(values: torch.Tensor, counts: Ints, limits: Ints) -> bool:
    """Whether every value of each of the consecutive runs is in [0, the run's limit)."""
    if _numba_serves(values):
        return cpu.sum_and_check(values.numpy(), counts, limits, np.empty_like(counts))
    return bool(((values >= 0) & (values < spread(limits, counts, values.device))).all())


def offsets(lengths: torch.Tensor) -> torch.Tensor:
    """Where each bag starts, then where the last one ends, as int64."""
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def read(values: torch.Tensor, places: Ints) -> Ints:
    """A few of the values, on the host."""
    if devices.kernels_for(values.device) == "numba":
        return values.numpy()[places]
    return values[on_device(places, values.device)].cpu().numpy()


def group(keys: torch.Tensor, count: int, runs: Ints | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Sorts keys in [0, count) stably: the bounds of each key's run in that order, and the order.

    `runs` counts the keys in consecutive runs that the order leaves in their place. It then counts from their starts.
    """
    if _numba_serves(keys):
        bounds, places = np.zeros(count + 2, np.int64), np.empty(len(keys), np.int64)
        cpu.counting_sort(keys.numpy(), count, np.array([len(places)]) if runs is None else runs, bounds, places)
        return torch.from_numpy(bounds[:-1]), torch.from_numpy(places)
    in_order, order = keys.sort(stable=True)
    edges = torch.searchsorted(in_order, torch.arange(count + 1, device=keys.device))
    return edges, order if runs is None else shifted(order, -starts_of(runs), runs)


def _triton_kernels(device: torch.device) -> ModuleType | None:
    if devices.kernels_for(device) != "triton":
        return None
    from recplug.kernels.cuda import segments

    return segments


def _numba_serves(source: torch.Tensor) -> bool:
    is_plain = source.is_contiguous() and not source.requires_grad and source.element_size() >= 4
    return is_plain and devices.kernels_for(source.device) == "numba"

"""The Triton kernels of utils/segments.py. A `table` has a row of the runs' ends, and then rows of their values."""

import torch
import triton.language as tl

from recplug.utils.cuda.tiles import kernel, launch, search, tile


def copy_runs(source: torch.Tensor, result: torch.Tensor, table: torch.Tensor, total: int) -> torch.Tensor:
    """The table's second row has each run's shift in `source`, and a third, if it has one, that in `result`."""
    targets = table[2] if len(table) > 2 else None
    launch(_copy_runs, total, source.contiguous(), result, table[0], table[1], targets, table.size(1), total)
    return result


def spread(values: torch.Tensor, ends: torch.Tensor, total: int, added: torch.Tensor | None = None) -> torch.Tensor:
    """[total]: each run's value for each of its elements, plus that element of `added`."""
    result = values.new_empty(total)
    launch(_spread, total, values.contiguous(), ends, added, result, len(ends), total)
    return result


@kernel
def _copy_runs(
    source: tl.tensor,
    result: tl.tensor,
    ends: tl.tensor,
    shifts: tl.tensor,
    targets: tl.tensor,
    runs: tl.int64,
    total: tl.int64,
) -> None:
    index, live = tile(total)
    run = search(ends, runs, index)
    values = tl.load(source + index + tl.load(shifts + run))
    if targets is not None:
        index += tl.load(targets + run)
    tl.store(result + index, values.to(result.dtype.element_ty), live)


@kernel
def _spread(
    values: tl.tensor, ends: tl.tensor, added: tl.tensor, result: tl.tensor, runs: tl.int64, total: tl.int64
) -> None:
    index, live = tile(total)
    found = tl.load(values + search(ends, runs, index))
    if added is not None:
        found += tl.load(added + index)
    tl.store(result + index, found, live)

"""The Triton kernels on runs, and the tiling that dedup.py, parts.py and scan.py share with them.

They share out elements, and not runs or bags, so that no program gets more work than another. A program takes a tile of
consecutive elements, and finds each one's run by a search in the runs' ends. A `table` has a row of the runs' ends, and
then rows of their values.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl

TILE = tl.constexpr(1024)
_PROBES = tl.constexpr(128)


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, which would otherwise compile again whenever a size or an address becomes a multiple of 16."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(do_not_specialize=[each.name for each in parameters if not each.name.isupper()])(function)


def launch(program: Any, elements: int, first: torch.Tensor, *arguments: Any) -> None:
    """Runs a program for each tile of the elements, on the current stream of its first argument's device."""
    if elements:
        # CPU tensors come here only under Triton's interpreter.
        with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
            program[(-(-elements // TILE.value),)](first, *arguments)


@triton.jit
def first_of_tile() -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * TILE


@triton.jit
def tile(count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's indices among `count` elements, and which of them exist. The others repeat the last."""
    index = first_of_tile() + tl.arange(0, TILE)
    return tl.minimum(index, count - 1), index < count


@triton.jit
def before(ends: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Where a run starts, which is where the one before it ends."""
    return tl.load(ends + index - 1, index > 0, other=0)


@triton.jit
def search(values: tl.tensor, count: tl.tensor, targets: tl.tensor, RIGHT: tl.constexpr = True) -> tl.tensor:
    """`torch.searchsorted` in `count` ascending values. Among the ends of runs, that is each target's run.

    It first narrows the range to what the whole tile needs, which inside one long run leaves nothing to do.
    """
    low = _search_one(values, count, tl.min(targets), RIGHT)
    high = _search_one(values, count, tl.max(targets), RIGHT)
    found, span = low + tl.zeros(targets.shape, tl.int64), high - low
    while span > 0:
        half = (span + 1) // 2
        found = tl.where(_passes(values, found + half, high, targets, RIGHT), found + half, found)
        span -= half
    return found


@triton.jit
def _search_one(values: tl.tensor, count: tl.tensor, target: tl.tensor, RIGHT: tl.constexpr) -> tl.tensor:
    """Many probes at a time, since each round waits for memory."""
    high = count.to(tl.int64)
    low = high * 0
    while low < high:
        step = (high - low + _PROBES - 1) // _PROBES
        low += step * tl.sum(
            _passes(values, low + step * (1 + tl.arange(0, _PROBES)), high, target, RIGHT).to(tl.int32)
        )
        high = tl.minimum(low + step - 1, high)
    return low


@triton.jit
def _passes(
    values: tl.tensor, counts: tl.tensor, most: tl.tensor, targets: tl.tensor, RIGHT: tl.constexpr
) -> tl.tensor:
    """Whether that many of the values, and no more than `most`, stand before the target."""
    last = tl.load(values + counts - 1, counts <= most, other=0)
    return (counts <= most) & (last <= targets if RIGHT else last < targets)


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

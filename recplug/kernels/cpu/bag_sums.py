"""The one kernel of a lookup and of its backward: it sums each bag of a matrix's rows, in vector registers.

A lookup sums the table's rows for each bag of ids, and stores the sum. A backward sums the gradient's rows for each row
of the table that was read, and steps that row at once. Each sum is taken by one thread, in the order of its indices, so
the result does not depend on the threads. Nothing is checked: the sender has checked the ids.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from recplug.kernels.cpu.lanes import (
    F32,
    I32,
    I64,
    LINE_BYTES,
    Lanes,
    Variable,
    callable_from_numba,
    prefetch_bytes,
    prefetch_line,
    vectors,
)
from recplug.kernels.cpu.native import native
from recplug.kernels.cpu.optimizers import RULES, Row, Vector, value_bytes
from recplug.kernels.cpu.threads import run_shares
from recplug.kernels.optimizers import STATE, Settings
from recplug.utils.arrays import Ints

_COLUMNS_AT_ONCE = 128  # all of AVX2's registers
_INDICES_AHEAD = 64
_ROWS_AHEAD = 24
_DTYPES = {torch.float32: "fp32", torch.float16: "fp16"}


class IndexedBags(NamedTuple):
    """Bag `b` is the rows `indices[offsets[b] : offsets[b + 1]]` of a matrix, each times its factor."""

    indices: torch.Tensor  # int32 or int64
    offsets: torch.Tensor  # of the same type
    factors: torch.Tensor | None  # float32
    runs: Ints  # [runs, 3]: a run's first bag, its number of bags, and the row of the matrix that its index 0 means


class Variant(NamedTuple):
    """What a compiled kernel is specialised for."""

    ending: str  # "sum" or "mean", which are stored, or an optimizer
    dtype: str  # of the table
    wide: bool  # whether the indices are int64
    weighted: bool
    stochastic: bool  # how an FP16 table's steps are rounded


class _Job(NamedTuple):
    """A call's addresses and sizes, which reach the kernel as one int64 array."""

    runs: Any
    run_count: Any
    indices: Any
    index_count: Any
    offsets: Any
    factors: Any
    matrix: Any
    width: Any
    target: Any  # the sums, or the table
    rows: Any = 0
    first: Any = 0
    second: Any = 0
    settings: Any = 0
    seeds: Any = 0


def store_sums(bags: IndexedBags, matrix: torch.Tensor, sums: torch.Tensor, mean: bool = False) -> torch.Tensor:
    """Fills `sums`, [bags, width] fp32, from a contiguous [rows, width] matrix."""
    _run("mean" if mean else "sum", matrix.dtype, bags, matrix, [sums])
    return sums


def step_rows(
    optimizer: str,
    bags: IndexedBags,
    gradient: torch.Tensor,
    rows: torch.Tensor,
    table: torch.Tensor,
    state: Sequence[torch.Tensor],
    settings: Settings,
    seeds: torch.Tensor | None = None,
) -> None:
    """Steps row `rows[b]` of the table by the sum of bag `b` of the gradient's rows. The `rows` are distinct.

    An FP16 table is rounded stochastically if there are `seeds`, [rows] int64.
    """
    numbers = torch.from_numpy(np.array(settings, np.float32))
    _run(optimizer, table.dtype, bags, gradient, [table, rows, *[*state, numbers, numbers][:2], numbers], seeds)


def _run(
    ending: str,
    dtype: torch.dtype,
    bags: IndexedBags,
    matrix: torch.Tensor,
    rest: list[torch.Tensor],
    seeds: torch.Tensor | None = None,
) -> None:
    indices, offsets, factors, runs = bags
    rest = rest if seeds is None else [*rest, seeds]
    tensors = [indices, offsets, matrix, *rest, *([] if factors is None else [factors])]
    assert all(each.is_contiguous() for each in tensors) and offsets.dtype == indices.dtype
    kernel = compiled(
        Variant(ending, _DTYPES[dtype], indices.dtype == torch.int64, factors is not None, seeds is not None)
    )
    width = matrix.size(1)
    lists = indices.data_ptr(), indices.numel(), offsets.data_ptr(), 0 if factors is None else factors.data_ptr()
    job = np.array(_Job(runs.ctypes.data, len(runs), *lists, matrix.data_ptr(), width, *(e.data_ptr() for e in rest)))

    def share(part: int, parts: int) -> None:
        scratch = np.empty(4 * width + LINE_BYTES, np.uint8)
        kernel(job.ctypes.data, scratch.ctypes.data, part, parts)

    run_shares(share, indices.numel() * width, (tensors, runs))


@cache
def compiled(variant: Variant) -> Callable[[int, int, int, int], None]:
    body = callable_from_numba(partial(_emit, variant))

    def bag_sums(job: int, scratch: int, part: int, parts: int) -> None:
        body(job, scratch, part, parts)

    bag_sums.__qualname__ += "_{}_{}_{:d}{:d}{:d}".format(*variant)
    return native(bag_sums)


def _emit(variant: Variant, arguments: Lanes, scratch: Lanes, part: Lanes, parts: Lanes) -> None:
    job = _Job(*((arguments + 8 * place).load(I64) for place in range(len(_Job._fields))))
    steps = variant.ending in RULES
    dtype, scratch = "fp32" if steps else variant.dtype, (scratch + (LINE_BYTES - 1)) & -LINE_BYTES
    if steps:
        settings = Settings(*((job.settings + 4 * place).load(F32) for place in range(len(Settings._fields))))
    with job.run_count.times() as run:
        first, count, base = ((job.runs + run * 24 + 8 * place).load(I64) for place in range(3))
        matrix = job.matrix + base * job.width * value_bytes(dtype)
        begin, end = first + count * part // parts, first + count * (part + 1) // parts
        with (end - begin).times() as number:
            bag = begin + number
            start, stop = _index(variant, job.offsets, bag), _index(variant, job.offsets, bag + 1)
            if steps:
                later = _row(variant, job, scratch, (bag + _ROWS_AHEAD).at_most(end - 1))
                for address, size in zip(later[1:4], _row_bytes(variant, job.width), strict=False):
                    prefetch_bytes(address, size)
            sums = scratch if steps else job.target + bag * job.width * 4
            for column, lanes in vectors(job.width, _COLUMNS_AT_ONCE, smallest=4):
                total = _sum(variant, job, Vector(matrix + column * value_bytes(dtype), lanes, dtype), start, stop)
                if variant.ending == "mean":
                    total = total / (stop - start).at_least(1).as_float()
                Vector(sums + column * 4, lanes).store(total)
            if steps:
                RULES[variant.ending](_row(variant, job, scratch, bag), settings)


def _index(variant: Variant, array: Lanes, place: Lanes) -> Lanes:
    return (array + place * 8).load(I64) if variant.wide else (array + place * 4).load(I32).to(I64)


def _sum(variant: Variant, job: _Job, columns: Vector, start: Lanes, stop: Lanes) -> Lanes:
    """Of those columns of a bag's rows. `columns` is in the matrix's row 0."""
    size = value_bytes(columns.dtype)
    total, stride = Variable(start.zeros(F32, columns.lanes)), job.width * size
    with (stop - start).times() as number:
        place = start + number
        later = _index(variant, job.indices, (place + _INDICES_AHEAD).at_most(job.index_count - 1))
        for line in range(0, columns.lanes * size, LINE_BYTES):
            prefetch_line(columns.address + later * stride + line)
        values = columns._replace(address=columns.address + _index(variant, job.indices, place) * stride).load()
        total.set(total.get() + (values * (job.factors + place * 4).load(F32) if variant.weighted else values))
    return total.get()


def _row_bytes(variant: Variant, width: Lanes) -> list[Lanes]:
    """Of the weights, and of each state."""
    state = [width.like(4) if per_row else width * 4 for per_row in STATE[variant.ending].values()]
    return [width * value_bytes(variant.dtype), *state]


def _row(variant: Variant, job: _Job, gradient: Lanes, bag: Lanes) -> Row:
    row, sizes = (job.rows + bag * 8).load(I64), [*_row_bytes(variant, job.width), 0, 0]
    weights, first, second = (
        start + row * size for start, size in zip((job.target, job.first, job.second), sizes, strict=False)
    )
    seed = (job.seeds + bag * 8).load(I64) if variant.stochastic else None
    return Row(gradient, weights, first, second, job.width, variant.dtype, seed)

"""Turns a lookup round: for each row of a table that it read, the bags that read it.

The bags are counting-sorted by row. A small table has a counter for each row, and a large one a hash table of them.
That is stable, so a row's gradient is always summed in one order, and it takes no memory of a large table's size.
"""

from operator import sub

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.kernels.cpu.bag_sums import IndexedBags
from recplug.kernels.cpu.native import native
from recplug.kernels.cpu.threads import run_shares
from recplug.utils.arrays import HASH_FACTOR, Ints
from recplug.utils.buffers import BufferPool

_SMALL_TABLE = 2**18  # rows, whose counts fit in cache
_VALUES_PER_ID = 32  # sorting an id takes about as long as converting this many values
_NO_FACTORS = np.empty(0, np.float32)


def transposed(
    ids: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor | None,
    mean: bool,
    bag_bounds: Ints,
    row_bounds: Ints,
    pool: BufferPool,
) -> tuple[torch.Tensor, IndexedBags]:
    """The distinct rows, with the tables laid end to end, and for each a bag of the lookup's bags.

    `bag_bounds` and `row_bounds` have each table's first bag and first row, and then the totals.
    """
    values, bounds = ids.numpy(), offsets.numpy()
    count, firsts, row_list = len(values), bounds[bag_bounds].tolist(), row_bounds.tolist()
    most, largest = max(map(sub, firsts[1:], firsts)), max(map(sub, row_list[1:], row_list))
    # Table `t` writes its rows from `firsts[t] + t` on, which leaves it one entry to spare.
    rows, starts = pool.array(count + len(firsts), np.int64), pool.array(count + len(firsts), values.dtype)
    sources, runs = pool.array(count, values.dtype), np.zeros((len(firsts) - 1, 3), np.int64)
    factors = pool.array(count, np.float32) if mean or weights is not None else _NO_FACTORS
    lookup = values, bounds, _NO_FACTORS if weights is None else weights.numpy(), bag_bounds, row_bounds

    def share(part: int, parts: int) -> None:
        cells, cell_of_id = pool.array(4 * most + 2, values.dtype), pool.array(most, values.dtype)
        cursors = np.zeros(max(len(cells), min(largest, _SMALL_TABLE, 64 * most)), cells.dtype)
        _sort(*lookup, cells, cell_of_id, cursors, rows, starts, sources, factors, runs, part, parts)

    run_shares(share, count * _VALUES_PER_ID, None)
    found = _close_gaps(bounds, bag_bounds, rows, starts, runs)
    scaled = None if factors is _NO_FACTORS else torch.from_numpy(factors)
    readers = IndexedBags(torch.from_numpy(sources), torch.from_numpy(starts[: found + 1]), scaled, runs)
    return torch.from_numpy(rows[:found]), readers


@native
def _close_gaps(offsets: NDArray, bag_bounds: Ints, rows: Ints, starts: NDArray, runs: Ints) -> int:
    """Moves each table's entries up to those of the table before. Returns the number of all."""
    at, found = np.uint64, 0
    for table in range(len(runs)):
        first, runs[table, 0] = offsets[bag_bounds[table]] + table, found
        for entry in range(first, first + runs[table, 1]):
            rows[at(found)], starts[at(found)] = rows[at(entry)], starts[at(entry)]
            found += 1
    starts[found] = offsets[bag_bounds[len(runs)]]
    return found


@native
def _sort(
    ids: NDArray,
    offsets: NDArray,
    weights: NDArray,
    bag_bounds: Ints,
    row_bounds: Ints,
    cells: NDArray,
    cell_of_id: NDArray,
    cursors: NDArray,
    rows: Ints,
    starts: NDArray,
    sources: NDArray,
    factors: NDArray,
    runs: Ints,
    part: int,
    parts: int,
) -> None:
    at = np.uint64  # an unsigned index spares the test for a negative one
    table = part
    while table < len(row_bounds) - 1:
        first, stop, base = offsets[bag_bounds[table]], offsets[bag_bounds[table + 1]], row_bounds[table]
        hashed, bits = row_bounds[table + 1] - base > len(cursors), 1
        while 1 << bits < 2 * (stop - first):
            bits += 1
        # Counts each cell's ids. Each id writes its cell to the next free entry, and only a cell's first keeps that.
        free = own = first + table
        for place in range(first, stop):
            cell = value = ids[at(place)]
            if hashed:
                cell = (value * HASH_FACTOR >> 64 - bits) & ((1 << bits) - 1)
                while cursors[at(cell)] and cells[at(cell)] != value:
                    cell = (cell + 1) & ((1 << bits) - 1)
                cells[at(cell)], cell_of_id[at(place - first)] = value, cell
            readers = cursors[at(cell)]
            rows[at(free)], cursors[at(cell)] = cell, readers + 1
            free += readers == 0
        runs[table, 1], total = free - own, first + 0
        for entry in range(own, free):
            cell = rows[at(entry)]
            starts[at(entry)], cursors[at(cell)], total = total, total, total + cursors[at(cell)]

        for bag in range(bag_bounds[table], bag_bounds[table + 1]):
            begin, end = offsets[at(bag)], offsets[at(bag + 1)]
            for place in range(begin, end):
                cell = cell_of_id[at(place - first)] if hashed else ids[at(place)]
                target = cursors[at(cell)]
                cursors[at(cell)], sources[at(target)] = target + 1, bag
                if len(factors):
                    factors[at(target)] = weights[at(place)] if len(weights) else 1 / (end - begin)
        for entry in range(own, free):
            cell = rows[at(entry)]
            rows[at(entry)], cursors[at(cell)] = base + (cells[at(cell)] if hashed else cell), 0
        table += parts

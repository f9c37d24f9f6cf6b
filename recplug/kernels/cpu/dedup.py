"""Dedup in one pass over the ids, with a hash table of the bags that it has kept.

A much cheaper pass goes before it, and rules out the runs that cannot have enough repeats for `dedup: auto`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from numpy.typing import NDArray

from recplug.kernels.bags import ALWAYS, AUTO, FEWEST_REPEATS, NEVER, ONE_IN, Bags
from recplug.kernels.cpu.formats import add_row, clear, copy_row, prefetch
from recplug.kernels.cpu.native import native
from recplug.kernels.cpu.numba_compat import BARE
from recplug.kernels.cpu.threads import run_shares
from recplug.utils.arrays import Ints

_NO_WEIGHTS = np.empty(0, np.int32)
_BITS_PER_BAG = 16  # at least; the screen then takes no more than about 3% of distinct bags for repeats
_ROWS_AHEAD = 8


def _arrays(bags: Bags) -> tuple[NDArray, NDArray, NDArray]:
    weight_bits = _NO_WEIGHTS if bags.weights is None else bags.weights.numpy().view(np.int32)
    return bags.lengths.numpy(), bags.ids.numpy(), weight_bits


def screen(bags: Bags, wanted: Ints, mix: int) -> Ints | None:
    """`wanted`, with NEVER for the runs in which AUTO is sure to find too few repeats. None if no run is left."""
    hopeful = wanted.copy()
    return hopeful if _screen(*_arrays(bags), bags.bag_counts, bags.id_counts, hopeful, mix) else None


@native(allocates=True)
def _screen(
    lengths: NDArray, ids: NDArray, weight_bits: NDArray, bag_counts: Ints, id_counts: Ints, wanted: Ints, mix: int
) -> int:
    """Each bag sets a bit, chosen by its length and up to four of its ids. Returns the number of runs that are left.

    Equal bags choose the same bit, so a run has no more repeats than bags that find theirs set.
    """
    first_bag = first_id = left = 0
    for run in range(len(bag_counts)):
        count = bag_counts[run]
        if wanted[run] == AUTO:
            shift, missing = 58, max(FEWEST_REPEATS, (count + ONE_IN - 1) // ONE_IN)
            while 1 << 64 - shift < _BITS_PER_BAG * count:
                shift -= 1
            seen = np.zeros(1 << 58 - shift, np.int64)
            start: Any = first_id
            for bag in range(first_bag, first_bag + count):
                code = length = np.int64(lengths[np.uint64(bag)])
                if length:
                    code += np.int64(ids[np.uint64(start)]) * mix
                    if len(weight_bits):
                        code = (code + weight_bits[np.uint64(start)]) * mix
                    if length > 1:
                        for index in (length // 3, 2 * length // 3, length - 1):
                            code = ((code ^ code >> 32) + ids[np.uint64(start + index)]) * mix
                bit = np.uint64((code ^ code >> 32) * mix) >> np.uint64(shift)
                word, place = bit >> np.uint64(6), np.int64(bit) & 63
                missing -= seen[word] >> place & 1
                seen[word] |= 1 << place
                start += length
                if missing == 0:
                    break
            if missing:
                wanted[run] = NEVER
        left += wanted[run] != NEVER
        first_bag, first_id = first_bag + count, first_id + id_counts[run]
    return left


def distinct(bags: Bags, wanted: Ints, mix: int) -> tuple[torch.Tensor, Bags]:
    """`mix` is the factor of the hash."""
    lengths, ids, weight_bits = _arrays(bags)
    place, kept = np.empty(len(lengths), np.int64), tuple(map(np.empty_like, (lengths, ids, weight_bits)))
    bag_counts, id_counts = np.empty_like(bags.bag_counts), np.empty_like(bags.bag_counts)
    # Open addressing, at most half full. A cell holds a kept bag's index, and those of earlier runs count as free.
    bits = (2 * max(bags.bag_counts.tolist()) + 1).bit_length()
    table = np.full(1 << bits, -1, np.int64), 64 - bits, np.empty_like(place), mix
    runs = bags.bag_counts, bags.id_counts, wanted
    count, copied = _distinct(lengths, ids, weight_bits, *runs, *table, place, *kept, bag_counts, id_counts)
    weights = None if bags.weights is None else torch.from_numpy(kept[2][:copied].view(np.float32))
    found = Bags(torch.from_numpy(kept[0][:count]), torch.from_numpy(kept[1][:copied]), weights, bag_counts, id_counts)
    return torch.from_numpy(place), found


@register_jitable(forceinline=True, **BARE)
def _own(cell: int, first_kept: int, new: int) -> int:
    """The bag in a cell, or else the new one."""
    return cell if cell >= first_kept else new


@native
def _distinct(
    lengths: NDArray,
    ids: NDArray,
    weight_bits: NDArray,
    bag_counts: Ints,
    id_counts: Ints,
    wanted: Ints,
    cells: Ints,
    shift: int,
    kept_starts: Ints,
    mix: int,
    place: Ints,
    kept_lengths: NDArray,
    kept_ids: NDArray,
    kept_weights: NDArray,
    kept_bag_counts: Ints,
    kept_id_counts: Ints,
) -> tuple[int, int]:
    """Each bag is copied behind those kept so far while it is hashed, and stays there if it is new.

    Returns the numbers of bags and of ids that it has kept.
    """
    weighted, mask = len(weight_bits) > 0, len(cells) - 1
    first_bag = first_id = kept = copied = 0
    for run in range(len(bag_counts)):
        first_kept, first_copied, count, start = kept, copied, bag_counts[run], first_id
        bags = count * (wanted[run] != NEVER)
        single = not weighted and id_counts[run] == count
        for bag in range(first_bag, first_bag + bags):
            single &= lengths[np.uint64(bag)] == 1
        # Bags of one id, as all of a sequence's are, need no inner loop and no branch on whether they are new.
        for index in range(bags * single):
            value = kept_ids[np.uint64(copied)] = ids[np.uint64(first_id + index)]
            cell = np.uint64((np.int64(value) * mix >> shift) & mask)
            while kept_ids[np.uint64(_own(cells[cell], first_kept, kept) + copied - kept)] != value:
                cell = np.uint64((np.int64(cell) + 1) & mask)
            match = place[np.uint64(first_bag + index)] = cells[cell] = _own(cells[cell], first_kept, kept)
            kept_lengths[np.uint64(kept)], new = 1, match == kept
            kept, copied = kept + new, copied + new
        for bag in range(first_bag, first_bag + bags * (not single)):
            length, match = lengths[bag], kept
            code, factor = length, 1
            for index in range(length):
                source, target = np.uint64(start + index), np.uint64(copied + index)
                value = kept_ids[target] = ids[source]
                term = np.int64(value) * mix
                if weighted:
                    kept_weights[target] = weight_bits[source]
                    term = (term + weight_bits[source]) * mix
                # A sum of independent terms, where a chain of products would wait for each.
                code += (term ^ (term >> 32)) * factor
                factor += 2
            cell = ((code * mix) >> shift) & mask
            while cells[cell] >= first_kept:
                other = cells[cell]
                index = 0 if kept_lengths[other] == length else length + 1
                while index < length:
                    own, theirs = np.uint64(copied + index), np.uint64(kept_starts[other] + index)
                    if kept_ids[own] != kept_ids[theirs] or (weighted and kept_weights[own] != kept_weights[theirs]):
                        break
                    index += 1
                if index == length:
                    match = other
                    break
                cell = (cell + 1) & mask
            cells[cell] = match
            if match == kept:
                kept_lengths[kept], kept_starts[kept] = length, copied
                kept += 1
                copied += length
            place[bag] = match
            start += length
        repeats = 0 if wanted[run] == NEVER else count - (kept - first_kept)
        if wanted[run] != ALWAYS and (repeats < FEWEST_REPEATS or repeats * ONE_IN < count):  # the run stays whole
            for index in range(count):
                source, target = np.uint64(first_bag + index), np.uint64(first_kept + index)
                kept_lengths[target], place[source] = lengths[source], first_kept + index
            for index in range(id_counts[run]):
                kept_ids[np.uint64(first_copied + index)] = ids[np.uint64(first_id + index)]
            for index in range(id_counts[run] * weighted):
                kept_weights[np.uint64(first_copied + index)] = weight_bits[np.uint64(first_id + index)]
            kept, copied = first_kept + count, first_copied + id_counts[run]
        kept_bag_counts[run], kept_id_counts[run] = kept - first_kept, copied - first_copied
        first_bag, first_id = first_bag + count, first_id + id_counts[run]
    return kept, copied


def copy_rows(matrix: torch.Tensor, places: torch.Tensor, copies: torch.Tensor) -> torch.Tensor:
    loop = partial(_copy_rows, matrix.data_ptr(), places.numpy(), copies.data_ptr(), matrix.size(1))
    run_shares(loop, copies.numel(), (matrix, copies))
    return copies


@native
def _copy_rows(matrix: int, places: Ints, copies: int, width: int, part: int, parts: int) -> None:
    for row in range(len(places) * part // parts, len(places) * (part + 1) // parts):
        prefetch(matrix + 4 * width * places[min(row + _ROWS_AHEAD, len(places) - 1)], 4 * width)
        copy_row(matrix + 4 * width * places[row], copies + 4 * width * row, width, 4 * width * _ROWS_AHEAD)


def sum_copies(copies: Sequence[tuple[torch.Tensor, torch.Tensor]], sums: torch.Tensor) -> torch.Tensor:
    """Reads each matrix once, in order. A row's first copy overwrites it, so `sums` need not be cleared."""
    table = np.array([(m.data_ptr(), 4 * m.stride(0), len(m)) for m, _ in copies], np.int64).reshape(-1, 3)
    places = np.concatenate([np.empty(0, np.int64), *(each.numpy() for _, each in copies)])
    written, width = np.zeros(len(sums), np.uint8), sums.size(1)
    loop = partial(_sum_copies, table, places, sums.data_ptr(), width, written)
    run_shares(loop, len(places) * width, (copies, sums))
    return sums


@native
def _sum_copies(matrices: Ints, places: Ints, sums: int, width: int, written: NDArray, part: int, parts: int) -> None:
    """A share has some of the rows of `sums`. `matrices` has each one's address, row stride in bytes and height."""
    begin, end, index = len(written) * part // parts, len(written) * (part + 1) // parts, 0
    for matrix in range(len(matrices)):
        for row in range(matrices[matrix, 2]):
            place = places[index]
            prefetch(sums + 4 * width * places[min(index + _ROWS_AHEAD, len(places) - 1)], 4 * width)
            if begin <= place < end:
                source = matrices[matrix, 0] + row * matrices[matrix, 1]
                prefetch(source + _ROWS_AHEAD * matrices[matrix, 1], 4 * width)
                if written[place]:
                    add_row(source, sums + 4 * width * place, width)
                else:
                    copy_row(source, sums + 4 * width * place, width, 0)
                written[place] = 1
            index += 1
    for place in range(begin, end):
        if not written[place]:
            clear(sums + 4 * width * place, width)

"""Spreads the members of a long wire row over programs. The host cannot read a row map, so it does not know which are.

Each block with a MAP gets `slots` programs, which stand at equal steps along its members. A row is long if it has more
members than a step, so at least one slot falls among them. It is cut into a piece for each such slot, up to
`_MOST_PIECES`, and the programs of all other slots end at once.

Before pack, a program sums its piece into its slot of `partials`, and pack adds those up in order. After unpack, which
writes only a long row's first member, a program copies that one to its piece.
"""

import triton
import triton.language as tl

from recplug.formats import blocks
from recplug.kernels.cuda.formats import load_matrix, locate_matrix, multiple, store_matrix
from recplug.kernels.cuda.schedule import MappedBlocks

_ROWS, _WIDTH, _MAP, _NONE = map(tl.constexpr, (blocks.ROWS, blocks.WIDTH, blocks.MAP, blocks.NONE))
_LEAST_SHIFT = tl.constexpr(blocks.IN_ORDER.bit_length() - 1)
_MOST_PIECES, _PROBES = tl.constexpr(64), tl.constexpr(128)
_DOWN, _ACROSS = tl.constexpr(64), tl.constexpr(64)  # the members and columns that a program moves at once
# A block has slots for this many times the mean of members. One with more takes longer steps.
_UNEVENNESS, _FEWEST_SLOTS = 4, 8


def slots_for(mapped: MappedBlocks, member_count: int) -> int:
    """For each block, or 0 if no row can be long."""
    most = min(mapped.tallest, member_count)
    if most <= blocks.IN_ORDER:
        return 0
    return max(-(-min(most, _UNEVENNESS * member_count // mapped.blocks) // blocks.IN_ORDER), _FEWEST_SLOTS)


@triton.jit
def member_range(block: tl.tensor, starts: tl.tensor, member_count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the members of all a block's rows begin and end."""
    mapped = tl.load(block + _MAP)
    begin = tl.load(starts + mapped, mapped != _NONE, other=0)
    end = tl.load(starts + mapped + tl.load(block + _ROWS), mapped != _NONE, other=0)
    return tl.maximum(begin, 0), tl.minimum(end, member_count)


@triton.jit
def step_shift(member_count: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """The base-2 logarithm of the step between the slots of a block with so many members."""
    shift = tl.full((), _LEAST_SHIFT, tl.int64)
    while (slots.to(tl.int64) << shift) < member_count:
        shift += 1
    return shift


@triton.jit
def pieces_of(firsts: tl.tensor, counts: tl.tensor, shift: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A row's first slot, and its pieces: none unless it is long. `firsts` count from the block's first member."""
    first_slots, last_slots = ((firsts - 1) >> shift) + 1, (firsts + counts - 1) >> shift
    return first_slots, tl.where((counts - 1) >> shift > 0, tl.minimum(last_slots + 1 - first_slots, _MOST_PIECES), 0)


@triton.jit
def _row_of(entry: tl.tensor, row_starts: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The last row that starts at or before `entry`. Many probes at once wait for memory 3 times, and not 20."""
    row = tl.full((), 0, tl.int64)
    while rows > 1:
        gap = tl.cdiv(rows, _PROBES)
        probes = tl.arange(0, _PROBES) * gap
        passed = tl.load(row_starts + row + probes, probes < rows, other=entry + 1) <= entry
        skipped = tl.maximum(tl.sum(passed.to(tl.int32)) - 1, 0) * gap
        row += skipped
        rows = tl.minimum(gap, rows - skipped)
    return row


@triton.jit(do_not_specialize=["start", "starts", "members", "member_count", "slots", "widest"])
def move_pieces(
    table: tl.tensor,
    start: tl.int64,
    starts: tl.tensor,
    members: tl.tensor,
    member_count: tl.int64,
    slots: tl.int64,
    partials: tl.tensor,
    widest: tl.int64,
    ELEMENTS: tl.constexpr,
    VECTOR: tl.constexpr,
    SUMMING: tl.constexpr,
) -> None:
    """`partials` is fp32 of [programs, widest], and is used only in `SUMMING`."""
    program = tl.program_id(0).to(tl.int64)
    block, slot = table + tl.load(table + start + program // slots), program % slots
    begin, end = member_range(block, starts, member_count)
    shift = step_shift(end - begin, slots)
    if begin + (slot << shift) >= end:
        return
    row_starts = starts + tl.load(block + _MAP)
    row = _row_of(begin + (slot << shift), row_starts, tl.load(block + _ROWS))
    first = tl.maximum(tl.load(row_starts + row), begin)
    count = tl.minimum(tl.load(row_starts + row + 1), end) - first
    first_slot, pieces = pieces_of(first - begin, count, shift)
    piece = slot - first_slot
    if (piece < 0) | (piece >= pieces):
        return

    piece_begin, piece_end = first + count * piece // pieces, first + count * (piece + 1) // pieces
    address, stride, height, element = locate_matrix(table, block, 0, ELEMENTS, VECTOR)
    width = multiple(tl.load(block + _WIDTH), VECTOR)
    for tile in range(tl.cdiv(width, _ACROSS)):
        columns = tile * _ACROSS + tl.arange(0, _ACROSS)[None, :]
        if SUMMING:
            values = tl.zeros((_DOWN, _ACROSS), tl.float32)
        else:
            source = tl.load(members + first)
            readable = (columns < width) & (source >= 0) & (source < height)
            values = load_matrix(address, element, source * stride + columns, readable, ELEMENTS, VECTOR)
            values = tl.broadcast_to(values, (_DOWN, _ACROSS))
        for turn in range(tl.cdiv(piece_end - piece_begin, _DOWN)):
            entries = piece_begin + turn * _DOWN + tl.arange(0, _DOWN)[:, None]
            found = tl.load(members + entries, entries < piece_end, other=-1)
            mask = (found >= 0) & (found < height) & (columns < width)
            if SUMMING:
                values += load_matrix(address, element, found * stride + columns, mask, ELEMENTS, VECTOR)
            else:
                mask &= entries != first
                store_matrix(address, element, found * stride + columns, values, mask, ELEMENTS, VECTOR)
        if SUMMING:
            places = partials + program * multiple(widest, VECTOR) + columns
            tl.store(places, tl.sum(values, axis=0, keep_dims=True), columns < width)

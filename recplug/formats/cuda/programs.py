"""The pack and unpack kernels. They trust their tables, but not a row map's entries, which the host cannot read.

`table` is `Work.matrices` and then `Schedule.table`. The constants are:

    KIND, UNIT        the wire format, and the values in one of its units
    CODE_BYTES        the bytes of a group without its scale, or 0 for a float format
    ELEMENTS          a bit for the kind of each dtype among the matrices
    VECTOR, BYTEWISE  how accesses are aligned, as access.py explains
    MAPPED, DIVIDED   whether any block has a MAP, or a DIVISOR
"""

import triton
import triton.language as tl

from recplug.formats import blocks, checks
from recplug.formats.cuda import schedule
from recplug.formats.cuda.access import (
    load_matrix,
    load_wire_floats,
    load_wire_groups,
    multiple,
    store_matrix,
    store_wire_floats,
    store_wire_groups,
)
from recplug.formats.cuda.steps import FP32, as_floats

# A kernel may read only those globals that are marked as constants.
_ONLY_FP32 = tl.constexpr(1 << FP32.value)
_MATRIX, _ROW, _COLUMN = map(tl.constexpr, (blocks.MATRIX, blocks.ROW, blocks.COLUMN))
_ROWS, _WIDTH, _OFFSET, _ROW_BYTES = map(tl.constexpr, (blocks.ROWS, blocks.WIDTH, blocks.OFFSET, blocks.ROW_BYTES))
_ADD, _MAP, _DIVISOR, _NONE = map(tl.constexpr, (blocks.ADD, blocks.MAP, blocks.DIVISOR, blocks.NONE))
_FIRST_TILE, _TILES_ACROSS, _SHIFT = map(tl.constexpr, (schedule.FIRST_TILE, schedule.TILES_ACROSS, schedule.SHIFT))
_LINKS, _TILED_FIELDS, _TILE_VALUES = map(tl.constexpr, (schedule.LINKS, schedule.TILED_FIELDS, schedule.TILE_VALUES))
_ADDRESS, _STRIDE_BYTES, _ELEMENT = map(tl.constexpr, (checks.ADDRESS, checks.STRIDE_BYTES, checks.ELEMENT))
_HEIGHT, _MATRIX_FIELDS = map(tl.constexpr, (checks.HEIGHT, checks.MATRIX_FIELDS))

# Triton would otherwise compile again whenever one of these becomes 1 or a multiple of 16.
_VARYING = ["start", "wire", "starts", "members", "member_count", "divisors"]


@triton.jit
def _locate(part: tl.tensor, UNIT: tl.constexpr, VECTOR: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's block, and its tile's wire rows, units and columns, with the masks of units and of values."""
    UNITS: tl.constexpr = _TILE_VALUES // UNIT
    block = part + tl.load(part + tl.program_id(0))
    tile = tl.program_id(0) - tl.load(block + _FIRST_TILE).to(tl.int32)
    across, shift = tl.load(block + _TILES_ACROSS).to(tl.int32), tl.load(block + _SHIFT).to(tl.int32)
    first_row, first_unit = (tile // across).to(tl.int64) * (UNITS >> shift), (tile % across).to(tl.int64) << shift
    rows_left = tl.minimum(tl.load(block + _ROWS) - first_row, UNITS).to(tl.int32)
    columns_left = multiple(tl.minimum(tl.load(block + _WIDTH) - first_unit * UNIT, _TILE_VALUES).to(tl.int32), VECTOR)

    lanes = tl.arange(0, UNITS)[:, None]
    down = lanes >> shift
    units = lanes - (down << shift)
    columns = units * UNIT + tl.arange(0, UNIT)[None, :]
    live = (down < rows_left) & (units * UNIT < columns_left)
    return block, first_row + down, first_unit, units, columns, live, live & (columns < columns_left)


@triton.jit
def _matrix(
    table: tl.tensor, block: tl.tensor, first_column: tl.tensor, ELEMENTS: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The address of the tile's first column in the block's ROW, the stride in values, the rows left, and the dtype."""
    entry = table + tl.load(block + _MATRIX) * _MATRIX_FIELDS
    # A lone bit, 1, 2 or 4, halves to its kind. The masks of that dtype then fold away.
    element = tl.load(entry + _ELEMENT) if ELEMENTS & (ELEMENTS - 1) else ELEMENTS // 2
    size_shift = tl.where(element == FP32, 2, 1)
    row, stride_bytes = tl.load(block + _ROW), tl.load(entry + _STRIDE_BYTES)
    address = tl.load(entry + _ADDRESS) + row * stride_bytes + ((tl.load(block + _COLUMN) + first_column) << size_shift)
    return address, multiple(stride_bytes >> size_shift, VECTOR), tl.load(entry + _HEIGHT) - row, element


@triton.jit
def _spans(
    block: tl.tensor, rows: tl.tensor, live: tl.tensor, starts: tl.tensor, member_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where each wire row's members begin, and how many it has. Without a MAP it has one, itself."""
    mapped = tl.load(block + _MAP)
    firsts = tl.maximum(tl.load(starts + mapped + rows, live & (mapped != _NONE), other=0), 0)
    ends = tl.minimum(tl.load(starts + mapped + rows + 1, live & (mapped != _NONE), other=0), member_count)
    return firsts, tl.where(mapped != _NONE, ends - firsts, live.to(tl.int64))


@triton.jit
def _member(
    block: tl.tensor, rows: tl.tensor, entries: tl.tensor, wanted: tl.tensor, height: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The matrix rows at `entries`, and which of them are wanted and inside the matrix."""
    mapped = tl.load(block + _MAP) != _NONE
    found = tl.where(mapped, tl.load(entries, wanted & mapped, other=0), rows)
    return found, wanted & (found >= 0) & (found < height)


@triton.jit
def _divide(values: tl.tensor, block: tl.tensor, rows: tl.tensor, live: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    first = tl.load(block + _DIVISOR)
    if first != _NONE:
        values = tl.div_rn(values, tl.broadcast_to(tl.load(divisors + first + rows, live, other=1.0), values.shape))
    return values


@triton.jit(do_not_specialize=_VARYING)
def pack(
    table: tl.tensor,
    start: tl.int64,
    wire: tl.tensor,
    starts: tl.tensor,
    members: tl.tensor,
    member_count: tl.int64,
    divisors: tl.tensor,
    KIND: tl.constexpr,
    UNIT: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    ELEMENTS: tl.constexpr,
    VECTOR: tl.constexpr,
    BYTEWISE: tl.constexpr,
    MAPPED: tl.constexpr,
    DIVIDED: tl.constexpr,
) -> None:
    block, rows, first_unit, units, columns, live, mask = _locate(table + start, UNIT, VECTOR)
    address, stride, height, element = _matrix(table, block, first_unit * UNIT, ELEMENTS, VECTOR)

    if MAPPED:
        firsts, counts = _spans(block, rows, live, starts, member_count)
        values = tl.zeros(columns.shape, tl.float32)
        for turn in range(tl.max(counts)):
            found, wanted = _member(block, rows, members + firsts + turn, turn < counts, height)
            term = load_matrix(address, element, found * stride + columns, mask & wanted, ELEMENTS, VECTOR)
            # The first term replaces the zero, so that a lone -0 keeps its sign.
            values = tl.where(wanted, tl.where(turn == 0, term, values + term), values)
    else:
        values = load_matrix(address, element, rows * stride + columns, mask, ELEMENTS, VECTOR)
    if DIVIDED:
        # Padding stays +0, whatever the divisor.
        values = tl.where(mask, _divide(values, block, rows, live, divisors), 0.0)

    first_byte = wire + tl.load(block + _OFFSET)
    if CODE_BYTES:
        row_bytes = tl.load(block + _ROW_BYTES)
        store_wire_groups(first_byte, row_bytes, rows, first_unit, units, values, live, KIND, CODE_BYTES)
    else:
        offsets = rows * multiple(tl.load(block + _WIDTH), VECTOR) + first_unit * UNIT + columns
        store_wire_floats(first_byte, offsets, values, mask, KIND, VECTOR, BYTEWISE)


@triton.jit(do_not_specialize=[*_VARYING, "scale_bits"])
def unpack(
    table: tl.tensor,
    start: tl.int64,
    wire: tl.tensor,
    starts: tl.tensor,
    members: tl.tensor,
    member_count: tl.int64,
    divisors: tl.tensor,
    scale_bits: tl.int32,
    KIND: tl.constexpr,
    UNIT: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    ELEMENTS: tl.constexpr,
    VECTOR: tl.constexpr,
    BYTEWISE: tl.constexpr,
    MAPPED: tl.constexpr,
    DIVIDED: tl.constexpr,
    CHAINED: tl.constexpr,
    CONTINUED: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    """`scale_bits` are the fp32 bits of the call's divisor, or with `EXACT` of its reciprocal.

    `CHAINED` says that some chain has several blocks, and `CONTINUED` that some chain adds to what the matrix holds.
    They are constants because a loop or load that is merely skipped still takes its registers.
    """
    head, rows, first_unit, units, columns, live, mask = _locate(table + start, UNIT, VECTOR)
    address, stride, height, element = _matrix(table, head, first_unit * UNIT, ELEMENTS, VECTOR)
    links = tl.load(head + _LINKS) if CHAINED else 1
    scale = as_floats(scale_bits)

    turns = 1
    if MAPPED:
        firsts, counts = _spans(head, rows, live, starts, member_count)
        turns = tl.max(counts)
    # The members are the outer loop because each may hold a different value for the chain to add to.
    for turn in range(turns):
        found, written = rows, mask
        if MAPPED:
            found, wanted = _member(head, rows, members + firsts + turn, turn < counts, height)
            written = mask & wanted
        places = found * stride + columns
        # Adding to -0 changes nothing, not even the sign of a zero.
        total = as_floats(tl.full(columns.shape, -(2**31), tl.int32))
        if CONTINUED:
            adds = tl.load(head + _ADD) != 0
            total = tl.where(adds, load_matrix(address, FP32, places, written & adds, _ONLY_FP32, VECTOR), total)

        for link in range(links):
            block = head + link * _TILED_FIELDS
            first_byte = wire + tl.load(block + _OFFSET)
            if CODE_BYTES:
                row_bytes = tl.load(block + _ROW_BYTES)
                values = load_wire_groups(first_byte, row_bytes, rows, first_unit, units, live, KIND, CODE_BYTES)
            else:
                offsets = rows * multiple(tl.load(block + _WIDTH), VECTOR) + first_unit * UNIT + columns
                values = load_wire_floats(first_byte, offsets, mask, KIND, VECTOR, BYTEWISE)
            if DIVIDED:
                values = _divide(values, block, rows, live, divisors)
            total += values * scale if EXACT else tl.div_rn(values, tl.broadcast_to(scale, values.shape))

        store_matrix(address, element, places, total, written, ELEMENTS, VECTOR)

"""Pack and unpack in Triton. The kernels trust their tables, but not a row map's entries, which the host cannot read.

`table` is `Schedule.table`. The constants are:

    KIND, UNIT        the wire format, and the values in one of its units
    CODE_BYTES        the bytes of a group without its scale, or 0 for a float format
    ELEMENTS          a bit for the kind of each dtype among the matrices
    VECTOR, BYTEWISE  how accesses are aligned, as formats.py explains
    MAPPED, DIVIDED   whether any block has a MAP, or a DIVISOR
    SPLIT             whether a row may be long, as long_rows.py explains
"""

import math
import operator
from contextlib import nullcontext
from functools import reduce
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from recplug.formats import blocks
from recplug.formats.blocks import RowMap
from recplug.kernels.checks import Work
from recplug.kernels.cuda import schedule
from recplug.kernels.cuda.formats import (
    as_floats,
    load_matrix,
    load_wire_floats,
    load_wire_groups,
    locate_matrix,
    multiple,
    store_matrix,
    store_wire_floats,
    store_wire_groups,
)
from recplug.kernels.cuda.long_rows import member_range, move_pieces, pieces_of, slots_for, step_shift
from recplug.utils import arrays

# A kernel may read only those globals that are marked as constants.
_ROWS, _WIDTH, _OFFSET, _ROW_BYTES = map(tl.constexpr, (blocks.ROWS, blocks.WIDTH, blocks.OFFSET, blocks.ROW_BYTES))
_MAP, _DIVISOR, _NONE = map(tl.constexpr, (blocks.MAP, blocks.DIVISOR, blocks.NONE))
_FIRST_TILE, _TILES_ACROSS, _SHIFT = map(tl.constexpr, (schedule.FIRST_TILE, schedule.TILES_ACROSS, schedule.SHIFT))
_ORDINAL, _TILE_VALUES = map(tl.constexpr, (schedule.ORDINAL, schedule.TILE_VALUES))

# Triton would otherwise compile again whenever one of these becomes 1 or a multiple of 16.
_VARYING = ["start", "wire", "starts", "members", "member_count", "slots", "divisors"]
# A fused multiply-add rounds once where the reference rounds twice, and libdevice would flush subnormals to zero.
_OPTIONS = {"num_warps": schedule.WARPS, "enable_fp_fusion": False, "enable_reflect_ftz": False}


def run(work: Work, packing: bool, divisor: float, wire: Tensor, row_map: RowMap | None) -> None:
    """Uploads the table and launches the kernels on the current stream of the wire's device. It does not wait."""
    table, launches, mapped = schedule.schedule(work)
    if not launches:
        return
    # CPU tensors come here only under Triton's interpreter.
    with torch.cuda.device(wire.device) if wire.is_cuda else nullcontext():
        uploaded = arrays.on_device(table, wire.device)
        starts, members, divisors = (None,) * 3 if row_map is None else (tensor.contiguous() for tensor in row_map)
        member_count = 0 if members is None else members.numel()
        slots, widest = slots_for(mapped, member_count), mapped.widest + -mapped.widest % schedule.WIDEST_VECTOR
        partials = wire.new_empty((mapped.blocks * slots, widest), dtype=torch.float32) if packing and slots else None
        row_arguments = starts, members, member_count, slots
        program = pack if packing else unpack
        extra: dict[str, Any] = {"partials": partials, "widest": widest} if packing else _scale_arguments(divisor)

        def move_long_rows() -> None:
            elements = reduce(operator.or_, (launch.elements for launch in launches if launch.mapped))
            vector = min(launch.vector for launch in launches if launch.mapped)
            move_pieces[(mapped.blocks * slots,)](
                uploaded, mapped.start, *row_arguments, partials, widest, elements, vector, packing, **_OPTIONS
            )

        if slots and packing:
            move_long_rows()
        for launch in launches:
            keywords = _constants(launch, work.wire_address) | {"SPLIT": launch.mapped and slots > 0} | extra
            program[(launch.tiles,)](uploaded, launch.start, wire, *row_arguments, divisors, **keywords, **_OPTIONS)
        if slots and not packing:
            move_long_rows()


def _constants(launch: schedule.Launch, wire_address: int) -> dict[str, int]:
    """What a kernel is compiled for."""
    wire_format, vector = launch.wire_format, launch.vector
    unit = schedule.unit_values(wire_format)
    if not wire_format.grouped:
        vector = math.gcd(vector, wire_address // wire_format.alignment)
    return {
        "KIND": wire_format.kind,
        "UNIT": unit,
        "CODE_BYTES": wire_format.row_bytes(unit) - 1 if wire_format.grouped else 0,
        "ELEMENTS": launch.elements,
        "VECTOR": vector,
        "BYTEWISE": wire_address % wire_format.alignment != 0,
        "MAPPED": launch.mapped,
        "DIVIDED": launch.divided,
    }


def _scale_arguments(divisor: float) -> dict[str, Any]:
    """The reciprocal of a power of two is exact, and a product costs a fraction of a correctly rounded quotient."""
    mantissa, exponent = math.frexp(divisor)
    exact = mantissa == 0.5 and abs(exponent) < 126
    scale = np.float32(1 / divisor if exact else divisor)
    return {"scale_bits": int(scale.view(np.int32)), "EXACT": exact}


@triton.jit(do_not_specialize=[*_VARYING, "widest"])
def pack(
    table: tl.tensor,
    start: tl.int64,
    wire: tl.tensor,
    starts: tl.tensor,
    members: tl.tensor,
    member_count: tl.int64,
    slots: tl.int64,
    divisors: tl.tensor,
    partials: tl.tensor,
    widest: tl.int64,
    KIND: tl.constexpr,
    UNIT: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    ELEMENTS: tl.constexpr,
    VECTOR: tl.constexpr,
    BYTEWISE: tl.constexpr,
    MAPPED: tl.constexpr,
    DIVIDED: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    block, rows, first_unit, units, columns, live, mask = _locate(table, start, UNIT, VECTOR)
    address, stride, height, element = locate_matrix(table, block, first_unit * UNIT, ELEMENTS, VECTOR)

    if MAPPED:
        firsts, counts, first_slots, pieces = _spans(block, rows, live, starts, member_count, slots, SPLIT)
        counts = tl.where(pieces > 0, 0, counts)
        values = tl.zeros(columns.shape, tl.float32)
        for turn in range(tl.max(counts)):
            found, wanted = _member(block, rows, members + firsts + turn, turn < counts, height)
            term = load_matrix(address, element, found * stride + columns, mask & wanted, ELEMENTS, VECTOR)
            # The first term replaces the zero, so that a lone -0 keeps its sign.
            values = tl.where(wanted, tl.where(turn == 0, term, values + term), values)
        if SPLIT:
            first_sums = tl.load(block + _ORDINAL) * slots + first_slots
            for piece in range(tl.max(pieces)):
                sums = partials + (first_sums + piece) * multiple(widest, VECTOR) + first_unit * UNIT + columns
                values = tl.where(piece < pieces, values + tl.load(sums, mask & (piece < pieces), other=0.0), values)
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
    slots: tl.int64,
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
    SPLIT: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    """`scale_bits` are the fp32 bits of the call's divisor, or with `EXACT` of its reciprocal."""
    block, rows, first_unit, units, columns, live, mask = _locate(table, start, UNIT, VECTOR)
    address, stride, height, element = locate_matrix(table, block, first_unit * UNIT, ELEMENTS, VECTOR)

    first_byte = wire + tl.load(block + _OFFSET)
    if CODE_BYTES:
        row_bytes = tl.load(block + _ROW_BYTES)
        values = load_wire_groups(first_byte, row_bytes, rows, first_unit, units, live, KIND, CODE_BYTES)
    else:
        offsets = rows * multiple(tl.load(block + _WIDTH), VECTOR) + first_unit * UNIT + columns
        values = load_wire_floats(first_byte, offsets, mask, KIND, VECTOR, BYTEWISE)
    if DIVIDED:
        values = _divide(values, block, rows, live, divisors)
    scale = as_floats(scale_bits)
    values = values * scale if EXACT else tl.div_rn(values, tl.broadcast_to(scale, values.shape))

    if MAPPED:
        firsts, counts, _, pieces = _spans(block, rows, live, starts, member_count, slots, SPLIT)
        counts = tl.where(pieces > 0, 1, counts)
        for turn in range(tl.max(counts)):
            found, wanted = _member(block, rows, members + firsts + turn, turn < counts, height)
            store_matrix(address, element, found * stride + columns, values, mask & wanted, ELEMENTS, VECTOR)
    else:
        store_matrix(address, element, rows * stride + columns, values, mask, ELEMENTS, VECTOR)


@triton.jit
def _locate(table: tl.tensor, start: tl.tensor, UNIT: tl.constexpr, VECTOR: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's block, and its tile's wire rows, units and columns, with the masks of units and of values."""
    UNITS: tl.constexpr = _TILE_VALUES // UNIT
    block = table + tl.load(table + start + tl.program_id(0))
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
def _spans(
    block: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    starts: tl.tensor,
    member_count: tl.tensor,
    slots: tl.tensor,
    SPLIT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each wire row's first member, count of members, first slot and pieces. Without a MAP it is its member."""
    mapped = tl.load(block + _MAP)
    begin, end = member_range(block, starts, member_count)
    firsts = tl.maximum(tl.load(starts + mapped + rows, live & (mapped != _NONE), other=0), begin)
    ends = tl.minimum(tl.load(starts + mapped + rows + 1, live & (mapped != _NONE), other=0), end)
    counts = tl.where(mapped != _NONE, ends - firsts, live.to(tl.int64))
    first_slots, pieces = tl.zeros_like(counts), tl.zeros_like(counts)
    if SPLIT:
        first_slots, pieces = pieces_of(firsts - begin, counts, step_shift(end - begin, slots))
    return firsts, counts, first_slots, pieces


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

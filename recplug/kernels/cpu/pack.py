"""Pack and unpack in Numba. The loops trust their arguments, a checked `Work`'s fields.

Each call of a loop does share `part` of `parts` of the work, and shares never write the same memory. There are three
kinds of loop, with equal results:

- Plain. Every block goes straight between an fp32 matrix and the wire. It takes a fraction of the time to compile.
- Block after block, for any work. A block that is not plain passes row by row through a scratch row.
- In row order, for blocks that lie side by side in one fp32 matrix, as in a pooled collection's output. Block after
  block, such a matrix is read in short pieces from every page, at a third of the memory's speed. These loops walk it
  row after row instead, by a schedule that says what each block does with each row.
"""

from functools import cache, partial
from typing import Any

import numpy as np
from numba.extending import register_jitable

from recplug.formats.blocks import COLUMN, DIVISOR, GROUP, KIND, MAP, MATRIX, NONE, OFFSET, ROW, ROW_BYTES, ROWS, WIDTH
from recplug.formats.spec import FORMAT_NAMES, GROUP_SIZES, WireFormat
from recplug.kernels.checks import ADDRESS, ELEMENT, ELEMENT_BYTES, HEIGHT, LENGTH, STRIDE_BYTES, Work
from recplug.kernels.cpu.formats import (
    add_row,
    clear,
    copy_row,
    decode_rows,
    decoder,
    encode_rows,
    encoder,
    end_streams,
    prefetch,
    stream_row,
)
from recplug.kernels.cpu.lanes import LINE_BYTES
from recplug.kernels.cpu.native import native
from recplug.kernels.cpu.numba_compat import BARE
from recplug.kernels.cpu.threads import run_shares
from recplug.utils.arrays import Ints
from recplug.utils.buffers import BufferPool

_ENCODE, _DECODE = range(2)  # the rows of `codecs`, which has the addresses of the formats' functions
_CODECS = 3 * len(FORMAT_NAMES)
_FP32_CODEC = 3 * WireFormat("fp32").kind
_FITS_IN_CACHE = 2**18  # values; the order in which so few are read does not matter
_OUTGROWS_CACHES = 2**22  # values; the first of so many have left the caches before the last are written
_MEMBERS_AHEAD, _ROWS_AHEAD, _BYTES_AHEAD = 6, 4, 2048  # how far the loops prefetch

# An entry of the schedule has these two flags, then the wire row, and then where that row's sum is kept.
_FIRST, _LAST = 1, 2  # among the wire row's members
_ROW_SHIFT, _SUM_SHIFT = 2, 32
_ROW_MASK = (1 << _SUM_SHIFT - _ROW_SHIFT) - 1

_sums = BufferPool(capacity=1)
_inlined = register_jitable(forceinline=True, **BARE)


def run(work: Work, packing: bool, divisor: float, owners: object) -> None:
    """Packs or unpacks by the loop that suits the work. `owners` are the tensors behind its addresses."""
    matrices, blocks, wire = work[:3]
    values, widest, columns, on_wire, in_matrices, plain, side_by_side = _survey(matrices, blocks)
    if not values:
        return
    if len(matrices) > 1 and values > _FITS_IN_CACHE and not side_by_side:
        # Beside a matrix of partial sums, the blocks of the result can still go in row order.
        first = blocks[:, MATRIX] == 0
        if 1 < first.sum() < len(blocks) and not blocks[first, ROW].any():
            for part in (first, ~first):
                run(work._replace(blocks=blocks[part]), packing, divisor, owners)
            return
    codecs = _codecs(on_wire, in_matrices) if packing else _codecs(in_matrices, on_wire)
    height, length = matrices[0, HEIGHT:].tolist()
    kept = NONE
    # Blocks that share their columns would make a schedule that is mostly empty.
    gains = (not plain or (values > _FITS_IN_CACHE and widest < length)) and columns <= length
    if side_by_side and gains and height * len(blocks) * widest < _ROW_MASK:
        schedule = np.empty((height, len(blocks)), np.int64)
        kept = _fill_schedule(blocks, work.starts, work.members, schedule)
    if kept != NONE and packing:
        sums = _sums.array(kept, np.float32)
        loop = partial(_pack_in_row_order, matrices, blocks, wire, schedule, codecs, sums.ctypes.data)
        run_shares(loop, values, (owners, sums))
    elif kept == NONE and plain:
        direction = _ENCODE if packing else _DECODE
        run_shares(partial(_move_plain, matrices, blocks, wire, codecs, direction, divisor), values, owners)
    else:

        def share(part: int, parts: int) -> None:
            memory = np.empty(4 * widest + LINE_BYTES, np.uint8)
            scratch = (memory.ctypes.data + LINE_BYTES - 1) & -LINE_BYTES
            if kept != NONE:
                _unpack_in_row_order(matrices, blocks, wire, schedule, codecs, scratch, divisor, part, parts)
            elif packing:
                _pack_blocks(*work, codecs, scratch, part, parts)
            else:
                _unpack_blocks(*work, codecs, scratch, divisor, part, parts)

        run_shares(share, values, owners)


@cache
def _codecs(encoded: int, decoded: int) -> Ints:
    """The address of the encoder and of the decoder of each format whose bit is set. Sums need fp32's decoder."""
    table = np.zeros((2, _CODECS), np.int64)
    for name in FORMAT_NAMES:
        for size in GROUP_SIZES:
            wire_format = WireFormat(name, size)
            place, group = _codec_of(wire_format.kind, size), size * wire_format.grouped
            if encoded >> place & 1:
                table[_ENCODE, place] = encoder(name, group)
            if decoded >> place & 1 or place == _FP32_CODEC:
                table[_DECODE, place] = decoder(name, group)
    return table


@_inlined
def _codec_of(kind: int, group: int) -> int:
    """A format's column in `codecs`."""
    return 3 * kind + (group >> 4)


@_inlined
def _share(block: Any, part: int, parts: int) -> tuple[int, int]:
    """Where a share of a block's wire rows begins and ends. A block of no width was not checked, and has none."""
    rows = block[ROWS] if block[WIDTH] else 0
    return rows * part // parts, rows * (part + 1) // parts


@_inlined
def _locate(matrices: Any, block: Any) -> tuple[int, int, int, int]:
    """A block's first address in its matrix, the row stride, the elements' codec, and the bytes of one of its rows."""
    matrix = matrices[block[MATRIX]]
    stride, element_bytes = matrix[STRIDE_BYTES], matrix[ELEMENT_BYTES]
    corner = matrix[ADDRESS] + block[ROW] * stride + block[COLUMN] * element_bytes
    return corner, stride, 3 * matrix[ELEMENT], block[WIDTH] * element_bytes


@_inlined
def _visit(corner: int, stride: int, span: int, members: Any, mapped: int, entry: int) -> int:
    """The address of a block's row, or of its member if it has a map. Prefetches one that follows soon."""
    row, later = entry, entry + _MEMBERS_AHEAD
    if mapped != NONE:
        row, later = members[entry], members[later if later < len(members) else entry]
    prefetch(corner + later * stride, span)
    return corner + row * stride


@native
def _survey(matrices: Any, blocks: Any) -> tuple[int, int, int, int, int, bool, bool]:
    """What decides how a work list runs.

    Returns:
        The values on the wire, the widest block, the sum of the widths, a bit for each codec on the wire, the same for
        the matrices, whether all blocks are plain, and whether they only lie side by side in one fp32 matrix.
    """
    values = widest = columns = on_wire = in_matrices = mapped = divided = stacked = 0
    for index in range(len(blocks)):
        width = blocks[index, WIDTH]
        columns += width
        if blocks[index, ROWS] and width:
            values += blocks[index, ROWS] * width
            widest = width if width > widest else widest
            on_wire |= 1 << _codec_of(blocks[index, KIND], blocks[index, GROUP])
            in_matrices |= 1 << 3 * matrices[blocks[index, MATRIX], ELEMENT]
            mapped |= blocks[index, MAP] - NONE
            divided |= blocks[index, DIVISOR] - NONE
            stacked |= blocks[index, MATRIX] | blocks[index, ROW]
    direct = in_matrices == 1 << _FP32_CODEC and divided == 0
    return values, widest, columns, on_wire, in_matrices, direct and mapped == 0, direct and stacked == 0


@native
def _move_plain(
    matrices: Any, blocks: Any, wire: int, codecs: Any, direction: int, divisor: float, part: int, parts: int
) -> None:
    """Packs or unpacks, as `direction` is _ENCODE or _DECODE."""
    for index in range(len(blocks)):
        rows, width, row_bytes = blocks[index, ROWS], blocks[index, WIDTH], blocks[index, ROW_BYTES]
        begin, count = rows * part // parts, rows * (part + 1) // parts - rows * part // parts
        if count and width:
            stride = matrices[blocks[index, MATRIX], STRIDE_BYTES]
            corner = matrices[blocks[index, MATRIX], ADDRESS] + (blocks[index, ROW] + begin) * stride
            corner, first_byte = corner + 4 * blocks[index, COLUMN], wire + blocks[index, OFFSET] + begin * row_bytes
            codec = codecs[direction, _codec_of(blocks[index, KIND], blocks[index, GROUP])]
            if direction == _ENCODE:
                encode_rows(codec, corner, stride, first_byte, row_bytes, count, width)
            else:
                decode_rows(codec, first_byte, row_bytes, corner, stride, count, width, divisor, 0)


@native
def _pack_blocks(
    matrices: Any,
    blocks: Any,
    wire: int,
    starts: Any,
    members: Any,
    divisors: Any,
    codecs: Any,
    scratch: int,
    part: int,
    parts: int,
) -> None:
    for block in blocks:
        begin, end = _share(block, part, parts)
        if begin == end:
            continue
        width, row_bytes, codec = block[WIDTH], block[ROW_BYTES], codecs[_ENCODE, _codec_of(block[KIND], block[GROUP])]
        corner, stride, element, span = _locate(matrices, block)
        mapped, divided, first_byte = block[MAP], block[DIVISOR], wire + block[OFFSET]
        if element == _FP32_CODEC and mapped == divided == NONE:
            encode_rows(
                codec, corner + begin * stride, stride, first_byte + begin * row_bytes, row_bytes, end - begin, width
            )
            continue
        for row in range(begin, end):
            source = scratch
            first, stop = (row, row + 1) if mapped == NONE else (starts[mapped + row], starts[mapped + row + 1])
            if first == stop:
                clear(scratch, width)
            for entry in range(first, stop):
                address = _visit(corner, stride, span, members, mapped, entry)
                if element == _FP32_CODEC and stop - first == 1:
                    source = address
                else:
                    decode_rows(codecs[_DECODE, element], address, 0, scratch, 0, 1, width, 1, entry > first)
            if divided != NONE:
                decode_rows(codecs[_DECODE, _FP32_CODEC], source, 0, scratch, 0, 1, width, divisors[divided + row], 0)
                source = scratch
            encode_rows(codec, source, 0, first_byte + row * row_bytes, row_bytes, 1, width)


@native
def _unpack_blocks(
    matrices: Any,
    blocks: Any,
    wire: int,
    starts: Any,
    members: Any,
    divisors: Any,
    codecs: Any,
    scratch: int,
    divisor: float,
    part: int,
    parts: int,
) -> None:
    copy = codecs[_DECODE, _FP32_CODEC]
    for block in blocks:
        begin, end = _share(block, part, parts)
        if begin == end:
            continue
        width, row_bytes, codec = block[WIDTH], block[ROW_BYTES], codecs[_DECODE, _codec_of(block[KIND], block[GROUP])]
        corner, stride, element, span = _locate(matrices, block)
        mapped, divided, first_byte = block[MAP], block[DIVISOR], wire + block[OFFSET]
        if element == _FP32_CODEC and mapped == divided == NONE:
            source, target = first_byte + begin * row_bytes, corner + begin * stride
            decode_rows(codec, source, row_bytes, target, stride, end - begin, width, divisor, 0)
            continue
        for row in range(begin, end):
            first_divisor = divisor if divided == NONE else divisors[divided + row]
            decode_rows(codec, first_byte + row * row_bytes, row_bytes, scratch, 0, 1, width, first_divisor, 0)
            if divided != NONE and divisor != 1:
                decode_rows(copy, scratch, 0, scratch, 0, 1, width, divisor, 0)
            first, stop = (row, row + 1) if mapped == NONE else (starts[mapped + row], starts[mapped + row + 1])
            for entry in range(first, stop):
                address = _visit(corner, stride, span, members, mapped, entry)
                encode_rows(codecs[_ENCODE, element], scratch, 0, address, 0, 1, width)


@native
def _fill_schedule(blocks: Any, starts: Any, members: Any, schedule: Any) -> int:
    """Fills [matrix rows, blocks], with NONE where a block skips a row. Returns the number of values in all sums.

    It returns NONE if a wire row has no members, has them out of order, or shares one.
    """
    kept = 0
    for row in range(schedule.shape[0]):
        for index in range(schedule.shape[1]):
            schedule[np.uint64(row), np.uint64(index)] = NONE
    for index in range(len(blocks)):
        mapped = blocks[index, MAP]
        for row in range(blocks[index, ROWS] if blocks[index, WIDTH] else 0):
            first, stop = (row, row + 1) if mapped == NONE else (starts[mapped + row], starts[mapped + row + 1])
            before = NONE
            for entry in range(first, stop):
                member = entry if mapped == NONE else members[np.uint64(entry)]
                if member <= before or schedule[np.uint64(member), index] != NONE:
                    return NONE
                flags = _FIRST * (entry == first) + _LAST * (entry == stop - 1)
                schedule[np.uint64(member), index], before = kept << _SUM_SHIFT | row << _ROW_SHIFT | flags, member
            if first == stop:
                return NONE
            kept += blocks[index, WIDTH] * (stop - first > 1)
    return kept


@native
def _pack_in_row_order(
    matrices: Any, blocks: Any, wire: int, schedule: Any, codecs: Any, sums: int, part: int, parts: int
) -> None:
    """A share has some of the blocks. A wire row's members are summed as they come, and it is encoded at its last."""
    at = np.uint64  # an unsigned index spares the test for a negative one
    for row in range(len(schedule)):
        start = matrices[0, ADDRESS] + row * matrices[0, STRIDE_BYTES]
        for index in range(len(blocks) * part // parts, len(blocks) * (part + 1) // parts):
            entry, block = schedule[at(row), at(index)], blocks[at(index)]
            if entry == NONE:
                continue
            source, total, width = start + 4 * block[COLUMN], sums + 4 * (entry >> _SUM_SHIFT), block[WIDTH]
            prefetch(source + _BYTES_AHEAD, 4 * width)
            if not entry & _FIRST:
                add_row(source, total, width)
            elif entry & _LAST:
                total = source
            else:
                copy_row(source, total, width, 0)
            if entry & _LAST:
                row_bytes, codec = block[ROW_BYTES], codecs[_ENCODE, at(_codec_of(block[KIND], block[GROUP]))]
                target = wire + block[OFFSET] + (entry >> _ROW_SHIFT & _ROW_MASK) * row_bytes
                prefetch(target + _ROWS_AHEAD * row_bytes, row_bytes)
                encode_rows(codec, total, 0, target, row_bytes, 1, width)


@native
def _unpack_in_row_order(
    matrices: Any,
    blocks: Any,
    wire: int,
    schedule: Any,
    codecs: Any,
    scratch: int,
    divisor: float,
    part: int,
    parts: int,
) -> None:
    """A share has some of the matrix's rows. A wire row is decoded once for each of its members."""
    at, values = np.uint64, len(schedule) * matrices[0, LENGTH]
    for row in range(len(schedule) * part // parts, len(schedule) * (part + 1) // parts):
        start, later = matrices[0, ADDRESS] + row * matrices[0, STRIDE_BYTES], row + _ROWS_AHEAD
        for index in range(len(blocks)):
            entry, block = schedule[at(row), at(index)], blocks[at(index)]
            if entry == NONE:
                continue
            first_byte, width, row_bytes = wire + block[OFFSET], block[WIDTH], block[ROW_BYTES]
            if values > _FITS_IN_CACHE and later < len(schedule):
                prefetch(first_byte + (schedule[at(later), at(index)] >> _ROW_SHIFT & _ROW_MASK) * row_bytes, row_bytes)
            source, target = first_byte + (entry >> _ROW_SHIFT & _ROW_MASK) * row_bytes, start + 4 * block[COLUMN]
            codec = codecs[_DECODE, at(_codec_of(block[KIND], block[GROUP]))]
            as_it_is = block[KIND] == _FP32_CODEC // 3 and divisor == 1
            if values > _OUTGROWS_CACHES and (target | 4 * width) % LINE_BYTES == 0:
                if not as_it_is:
                    decode_rows(codec, source, row_bytes, scratch, 0, 1, width, divisor, 0)
                stream_row(source if as_it_is else scratch, target, width)
            elif as_it_is:
                copy_row(source, target, width, 64 * width)
            else:
                decode_rows(codec, source, row_bytes, target, 16 * width, 1, width, divisor, 0)
    end_streams(0)

"""The native loops of pack and unpack, block after block. They trust their arguments, a checked `Work`'s fields.

Each call does share `part` of `parts` of every block's wire rows. Shares never write the same memory.

A block is plain if it goes straight between an fp32 matrix and the wire. The others pass row by row through a scratch
row. The loops for work that is all plain stand apart, since they take a fraction of the time to compile.
"""

from typing import Any

from numba.extending import register_jitable

from recplug.formats.blocks import (
    COLUMN,
    DIVISOR,
    GROUP,
    KIND,
    MAP,
    MATRIX,
    NONE,
    OFFSET,
    ROW,
    ROW_BYTES,
    ROWS,
    WIDTH,
)
from recplug.formats.spec import FORMAT_NAMES, WireFormat
from recplug.kernels.checks import ADDRESS, ELEMENT, ELEMENT_BYTES, STRIDE_BYTES
from recplug.kernels.cpu.formats import clear, decode_rows, encode_rows, prefetch
from recplug.kernels.cpu.native import native
from recplug.kernels.cpu.numba_compat import BARE

ENCODE, DECODE = range(2)  # the rows of `codecs`, which has the addresses of the formats' functions
CODECS = 3 * len(FORMAT_NAMES)
_FP32 = WireFormat("fp32").kind
FP32_CODEC = 3 * _FP32
_ROWS_AHEAD = 6

_inlined = register_jitable(forceinline=True, **BARE)


@_inlined
def codec_of(kind: int, group: int) -> int:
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
    row, later = entry, entry + _ROWS_AHEAD
    if mapped != NONE:
        row, later = members[entry], members[later if later < len(members) else entry]
    prefetch(corner + later * stride, span)
    return corner + row * stride


@native
def survey(matrices: Any, blocks: Any) -> tuple[int, int, int, int, bool, bool]:
    """What decides how a work list runs.

    Returns:
        The values on the wire, the widest block, a bit for each codec on the wire, the same for the matrices, whether
        all blocks are plain, and whether they only lie side by side in one fp32 matrix.
    """
    values = widest = on_wire = in_matrices = mapped = divided = stacked = 0
    for index in range(len(blocks)):
        width = blocks[index, WIDTH]
        if blocks[index, ROWS] and width:
            values += blocks[index, ROWS] * width
            widest = width if width > widest else widest
            on_wire |= 1 << codec_of(blocks[index, KIND], blocks[index, GROUP])
            in_matrices |= 1 << 3 * matrices[blocks[index, MATRIX], ELEMENT]
            mapped |= blocks[index, MAP] - NONE
            divided |= blocks[index, DIVISOR] - NONE
            stacked |= blocks[index, MATRIX] | blocks[index, ROW]
    direct = in_matrices == 1 << FP32_CODEC and divided == 0
    return values, widest, on_wire, in_matrices, direct and mapped == 0, direct and stacked == 0


@native
def move_plain(
    matrices: Any, blocks: Any, wire: int, codecs: Any, direction: int, divisor: float, part: int, parts: int
) -> None:
    """Packs or unpacks, as `direction` is ENCODE or DECODE."""
    for index in range(len(blocks)):
        rows, width, row_bytes = blocks[index, ROWS], blocks[index, WIDTH], blocks[index, ROW_BYTES]
        begin, count = rows * part // parts, rows * (part + 1) // parts - rows * part // parts
        if count and width:
            stride = matrices[blocks[index, MATRIX], STRIDE_BYTES]
            corner = matrices[blocks[index, MATRIX], ADDRESS] + (blocks[index, ROW] + begin) * stride
            corner, first_byte = corner + 4 * blocks[index, COLUMN], wire + blocks[index, OFFSET] + begin * row_bytes
            codec = codecs[direction, codec_of(blocks[index, KIND], blocks[index, GROUP])]
            if direction == ENCODE:
                encode_rows(codec, corner, stride, first_byte, row_bytes, count, width)
            else:
                decode_rows(codec, first_byte, row_bytes, corner, stride, count, width, divisor, 0)


@native
def pack(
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
        width, row_bytes, codec = block[WIDTH], block[ROW_BYTES], codecs[ENCODE, codec_of(block[KIND], block[GROUP])]
        corner, stride, element, span = _locate(matrices, block)
        mapped, divided, first_byte = block[MAP], block[DIVISOR], wire + block[OFFSET]
        if element == FP32_CODEC and mapped == divided == NONE:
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
                if element == FP32_CODEC and stop - first == 1:
                    source = address
                else:
                    decode_rows(codecs[DECODE, element], address, 0, scratch, 0, 1, width, 1, entry > first)
            if divided != NONE:
                decode_rows(codecs[DECODE, FP32_CODEC], source, 0, scratch, 0, 1, width, divisors[divided + row], 0)
                source = scratch
            encode_rows(codec, source, 0, first_byte + row * row_bytes, row_bytes, 1, width)


@native
def unpack(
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
    copy = codecs[DECODE, FP32_CODEC]
    for block in blocks:
        begin, end = _share(block, part, parts)
        if begin == end:
            continue
        width, row_bytes, codec = block[WIDTH], block[ROW_BYTES], codecs[DECODE, codec_of(block[KIND], block[GROUP])]
        corner, stride, element, span = _locate(matrices, block)
        mapped, divided, first_byte = block[MAP], block[DIVISOR], wire + block[OFFSET]
        if element == FP32_CODEC and mapped == divided == NONE:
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
                encode_rows(codecs[ENCODE, element], scratch, 0, address, 0, 1, width)

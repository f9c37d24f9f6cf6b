"""The native loops of pack and unpack. They trust their arguments, which are the fields of a checked `Work`.

Each call does share `part` of `parts` of every block's wire rows. Blocks that add to one rectangle have the same rows,
so shares never write the same memory, and the order of additions does not depend on how many shares there are.

Blocks are taken one after another. With their next rows prefetched, that is as fast as walking the matrix in order.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from recplug.formats.blocks import (
    ADD,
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
from recplug.formats.checks import ADDRESS, ELEMENT, ELEMENT_BYTES, STRIDE_BYTES
from recplug.formats.cpu.intrinsics import LINE_BYTES, clear, decode_rows, encode_rows, prefetch
from recplug.formats.native import native
from recplug.formats.spec import WireFormat

_FP32 = WireFormat("fp32").kind
_ROWS_AHEAD = 6

_inlined = register_jitable(forceinline=True)


@_inlined
def _first_line(memory: Any) -> Any:
    """The address of the first whole cache line in an array."""
    return (np.int64(memory.ctypes.data) + LINE_BYTES - 1) & -LINE_BYTES


@_inlined
def _share(block: Any, part: int, parts: int) -> tuple[int, int]:
    """Where a share of a block's wire rows begins and ends. A block of no width was not checked, and has none."""
    rows = block[ROWS] if block[WIDTH] else 0
    return rows * part // parts, rows * (part + 1) // parts


@_inlined
def _is_plain(matrices: Any, block: Any) -> bool:
    """Whether a block goes straight between matrix and wire. The others pass row by row through the scratch row."""
    return bool(matrices[block[MATRIX], ELEMENT] == _FP32 and block[MAP] == NONE and block[DIVISOR] == NONE)


@_inlined
def _locate(matrices: Any, block: Any) -> tuple[int, int, int, int]:
    """A block's first address in its matrix, the row stride, the element's kind, and the bytes of one of its rows."""
    matrix = matrices[block[MATRIX]]
    stride, element_bytes = matrix[STRIDE_BYTES], matrix[ELEMENT_BYTES]
    corner = matrix[ADDRESS] + block[ROW] * stride + block[COLUMN] * element_bytes
    return corner, stride, matrix[ELEMENT], block[WIDTH] * element_bytes


@_inlined
def _visit(corner: int, stride: int, span: int, members: Any, mapped: int, entry: int) -> int:
    """The address of a block's row, or of its member if it has a map. Prefetches one that follows soon."""
    row, later = entry, entry + _ROWS_AHEAD
    if mapped != NONE:
        row, later = members[entry], members[min(later, len(members) - 1)]
    prefetch(corner + later * stride, span)
    return corner + row * stride


@native
def measure(matrices: Any, blocks: Any) -> tuple[int, int]:
    """The number of values on the wire, and the bytes of scratch memory that a share needs."""
    values = widest = 0
    for block in blocks:
        values += block[ROWS] * block[WIDTH]
        if block[ROWS] and block[WIDTH] and not _is_plain(matrices, block):
            widest = max(widest, block[WIDTH])
    return values, widest * 4 + LINE_BYTES


@native
def pack(
    matrices: Any, blocks: Any, wire: int, starts: Any, members: Any, divisors: Any, memory: Any, part: int, parts: int
) -> None:
    scratch = _first_line(memory)
    for block in blocks:
        width, kind, group, row_bytes = block[WIDTH], block[KIND], block[GROUP], block[ROW_BYTES]
        begin, end = _share(block, part, parts)
        if begin == end:
            continue
        corner, stride, element, span = _locate(matrices, block)
        mapped, divided, first_byte = block[MAP], block[DIVISOR], wire + block[OFFSET]
        if _is_plain(matrices, block):
            target = first_byte + begin * row_bytes
            encode_rows(kind, group, corner + begin * stride, stride, target, row_bytes, end - begin, width)
            continue
        for row in range(begin, end):
            source = scratch
            first, stop = (row, row + 1) if mapped == NONE else (starts[mapped + row], starts[mapped + row + 1])
            if first == stop:
                clear(scratch, width)
            for entry in range(first, stop):
                address = _visit(corner, stride, span, members, mapped, entry)
                if element == _FP32 and stop - first == 1:
                    source = address
                else:
                    decode_rows(element, group, address, 0, scratch, 0, 1, width, 1, entry > first)
            if divided != NONE:
                decode_rows(_FP32, group, source, 0, scratch, 0, 1, width, divisors[divided + row], False)
                source = scratch
            encode_rows(kind, group, source, 0, first_byte + row * row_bytes, row_bytes, 1, width)


@native
def unpack(
    matrices: Any,
    blocks: Any,
    wire: int,
    starts: Any,
    members: Any,
    divisors: Any,
    memory: Any,
    part: int,
    parts: int,
    divisor: float,
) -> None:
    scratch = _first_line(memory)
    for block in blocks:
        width, kind, group, row_bytes = block[WIDTH], block[KIND], block[GROUP], block[ROW_BYTES]
        begin, end = _share(block, part, parts)
        if begin == end:
            continue
        corner, stride, element, span = _locate(matrices, block)
        mapped, divided, first_byte, add = block[MAP], block[DIVISOR], wire + block[OFFSET], block[ADD] != 0
        if _is_plain(matrices, block):
            source, target = first_byte + begin * row_bytes, corner + begin * stride
            decode_rows(kind, group, source, row_bytes, target, stride, end - begin, width, divisor, add)
            continue
        for row in range(begin, end):
            first_divisor = divisor if divided == NONE else divisors[divided + row]
            decode_rows(
                kind, group, first_byte + row * row_bytes, row_bytes, scratch, 0, 1, width, first_divisor, False
            )
            if divided != NONE and divisor != 1:
                decode_rows(_FP32, group, scratch, 0, scratch, 0, 1, width, divisor, False)
            first, stop = (row, row + 1) if mapped == NONE else (starts[mapped + row], starts[mapped + row + 1])
            for entry in range(first, stop):
                address = _visit(corner, stride, span, members, mapped, entry)
                if add:
                    decode_rows(_FP32, group, scratch, 0, address, 0, 1, width, 1, True)
                else:
                    encode_rows(element, group, scratch, 0, address, 0, 1, width)

"""Pack and unpack for blocks that lie side by side in one fp32 matrix, as in a pooled collection's output.

Block after block, such a matrix is read in short pieces from every page, at a third of the memory's speed. These loops
walk it row after row instead, by a schedule that says what each block does with each row. Their results are those of
loops.py, which serves every other work list.
"""

from typing import Any

import numpy as np

from recplug.formats.blocks import COLUMN, GROUP, KIND, MAP, NONE, OFFSET, ROW_BYTES, ROWS, WIDTH
from recplug.kernels.checks import ADDRESS, STRIDE_BYTES
from recplug.kernels.cpu.formats import decode_rows, encode_rows, prefetch
from recplug.kernels.cpu.loops import DECODE, ENCODE, FP32_CODEC, codec_of
from recplug.kernels.cpu.native import native

# An entry of the schedule has these two flags, then the wire row, and then where that row's sum is kept.
_FIRST, _LAST = 1, 2  # among the wire row's members
_ROW_SHIFT, _SUM_SHIFT = 2, 32
_ROW_MASK = (1 << _SUM_SHIFT - _ROW_SHIFT) - 1
MOST_VALUES = _ROW_MASK
_ROWS_AHEAD, _BYTES_AHEAD = 4, 8192


@native
def fill_schedule(blocks: Any, starts: Any, members: Any, schedule: Any) -> int:
    """Fills [matrix rows, blocks], which comes filled with NONE. Returns the number of values in all sums.

    It returns NONE if a wire row has no members, has them out of order, or shares one.
    """
    kept = 0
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
def pack(matrices: Any, blocks: Any, wire: int, schedule: Any, codecs: Any, sums: int, part: int, parts: int) -> None:
    """A share has some of the blocks. A wire row's members are summed as they come, and it is encoded at its last."""
    for row in range(len(schedule)):
        start = matrices[0, ADDRESS] + row * matrices[0, STRIDE_BYTES]
        for index in range(len(blocks) * part // parts, len(blocks) * (part + 1) // parts):
            entry, width, row_bytes = schedule[row, index], blocks[index, WIDTH], blocks[index, ROW_BYTES]
            if entry == NONE:
                continue
            source = start + 4 * blocks[index, COLUMN]
            prefetch(source + _BYTES_AHEAD, 4 * width)
            if entry & (_FIRST | _LAST) != _FIRST | _LAST:
                total = sums + 4 * (entry >> _SUM_SHIFT)
                decode_rows(codecs[DECODE, FP32_CODEC], source, 0, total, 0, 1, width, 1, 1 - (entry & _FIRST))
                source = total
            if entry & _LAST:
                target = wire + blocks[index, OFFSET] + (entry >> _ROW_SHIFT & _ROW_MASK) * row_bytes
                codec = codecs[ENCODE, codec_of(blocks[index, KIND], blocks[index, GROUP])]
                prefetch(target + _ROWS_AHEAD * row_bytes, row_bytes)
                encode_rows(codec, source, 0, target, row_bytes, 1, width)


@native
def unpack(
    matrices: Any, blocks: Any, wire: int, schedule: Any, codecs: Any, divisor: float, part: int, parts: int
) -> None:
    """A share has some of the matrix's rows. A wire row is decoded once for each of its members."""
    for row in range(len(schedule) * part // parts, len(schedule) * (part + 1) // parts):
        start, later = matrices[0, ADDRESS] + row * matrices[0, STRIDE_BYTES], row + _ROWS_AHEAD
        for index in range(len(blocks)):
            entry, width, row_bytes = schedule[row, index], blocks[index, WIDTH], blocks[index, ROW_BYTES]
            if entry == NONE:
                continue
            first_byte = wire + blocks[index, OFFSET]
            if later < len(schedule):
                prefetch(first_byte + (schedule[later, index] >> _ROW_SHIFT & _ROW_MASK) * row_bytes, row_bytes)
            source, target = (
                first_byte + (entry >> _ROW_SHIFT & _ROW_MASK) * row_bytes,
                start + 4 * blocks[index, COLUMN],
            )
            codec = codecs[DECODE, codec_of(blocks[index, KIND], blocks[index, GROUP])]
            decode_rows(codec, source, row_bytes, target, 16 * width, 1, width, divisor, 0)

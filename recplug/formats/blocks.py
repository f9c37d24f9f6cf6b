"""The work list of a pack or unpack kernel.

A block is a rectangle of a matrix, and the consecutive rows that hold it in a byte buffer, the wire. Blocks are the
rows of an int64 NumPy array, whose columns are named here.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.formats.spec import WireFormat

Blocks = NDArray[np.int64]

MATRIX = 0  # which of the kernel's matrices
ROW = 1  # the first row in that matrix
COLUMN = 2  # the first column
ROWS = 3  # the number of rows on the wire
WIDTH = 4  # values in a row
KIND = 5  # WireFormat.kind
GROUP = 6  # WireFormat.group_size
OFFSET = 7  # the first byte on the wire
ROW_BYTES = 8  # WireFormat.row_bytes of the width, or of the padded width to keep the padding's zero codes
MAP = 9  # NONE, or where the block's entries start in RowMap.starts
DIVISOR = 10  # NONE, or where the block's entries start in RowMap.divisors
FIELDS = 11

NONE = -1
# The sum of a wire row with up to this many members is taken in their order, by every kernel. A power of two.
IN_ORDER = 64
# NCCL copies this many bytes at a time between addresses that are multiples of it, and single bytes between others.
ALIGNMENT = 16


def aligned(count: Any, item_bytes: int = 1) -> Any:
    """A count of items, or an array of counts, rounded up so that what follows starts at a multiple of `ALIGNMENT`."""
    return count + -count % (ALIGNMENT // math.gcd(ALIGNMENT, item_bytes))


def block(
    wire_format: WireFormat,
    rows: int,
    width: int,
    *,
    matrix: int = 0,
    row: int = 0,
    column: int = 0,
    offset: int = 0,
    padded: bool = False,
) -> list[int]:
    """The fields of a block that has no map and no divisor."""
    kind, group = wire_format.kind, wire_format.group_size
    row_bytes = wire_format.padded_row_bytes(width) if padded else wire_format.row_bytes(width)
    return [matrix, row, column, rows, width, kind, group, offset, row_bytes, NONE, NONE]


def work_list(blocks: Iterable[list[int]]) -> Blocks:
    return np.array(list(blocks), np.int64).reshape(-1, FIELDS)


class RowMap(NamedTuple):
    """What a block's wire rows stand for, where that is not one matrix row each, in order.

    Wire row `i` stands for the matrix rows `ROW + members[starts[MAP + i] : starts[MAP + i + 1]]`, of which there may
    be none. Pack sends their sum, taken in fp32, and unpack writes to each of them. Wire row `i` is divided by
    `divisors[DIVISOR + i]` in fp32, before it is encoded or after it is decoded.
    """

    starts: torch.Tensor  # int64
    members: torch.Tensor  # int64
    divisors: torch.Tensor  # float32

    @classmethod
    def empty(cls, device: torch.device) -> "RowMap":
        return cls(*(torch.empty(0, dtype=dtype, device=device) for dtype in (torch.int64, torch.int64, torch.float32)))

"""Where a DDP bucket's values lie on the wire: index arithmetic, with no process group.

Each parameter is cut into groups of `GROUP_SIZE` values, and its last group is padded with zeros. A group is one row of
the wire, so none spans two parameters. Each rank sums an equal run of those rows, its chunk, which
is padded to a multiple of 16 bytes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from recplug.formats import blocks as b
from recplug.formats.spec import WireFormat

GROUP_SIZE = 32


class Chunks(NamedTuple):
    """A bucket's work lists, which are the same on every rank.

    In `bucket_blocks`, matrix 0 is the bucket as one row. Matrix `1 + i` is the bucket from value `shifts[i]` on, as
    rows of `GROUP_SIZE`. The other two lists have one fp32 matrix of that width.
    """

    groups: int  # in a chunk
    chunk_bytes: int
    shifts: list[int]
    bucket_blocks: b.Blocks  # between the bucket and all chunks
    part_blocks: b.Blocks  # decodes every rank's part of one chunk, one below another
    chunk_blocks: b.Blocks  # encodes their sum


def plan_chunks(sizes: Sequence[int], format_name: str, world_size: int) -> Chunks:
    """`sizes` has the number of values in each parameter, in the bucket's order."""
    wire_format = WireFormat(format_name, GROUP_SIZE)
    group_bytes = wire_format.row_bytes(GROUP_SIZE)
    per_rank = max(-(-sum(-(-size // GROUP_SIZE) for size in sizes) // world_size), 1)
    chunk_bytes = b.aligned(per_rank * group_bytes)

    def offset_of(group: int) -> int:
        return group // per_rank * chunk_bytes + group % per_rank * group_bytes

    matrix_of_shift: dict[int, int] = {}
    blocks, start, group = [], 0, 0
    for size in sizes:
        end = start + size
        while whole := min((end - start) // GROUP_SIZE, per_rank - group % per_rank):  # up to the end of a chunk
            row, shift = divmod(start, GROUP_SIZE)
            matrix = matrix_of_shift.setdefault(shift, 1 + len(matrix_of_shift))
            blocks.append(b.block(wire_format, whole, GROUP_SIZE, matrix=matrix, row=row, offset=offset_of(group)))
            start, group = start + whole * GROUP_SIZE, group + whole
        if start < end:
            blocks.append(b.block(wire_format, 1, end - start, column=start, offset=offset_of(group), padded=True))
            start, group = end, group + 1
    parts = b.work_list(
        b.block(wire_format, per_rank, GROUP_SIZE, row=rank * per_rank, offset=rank * chunk_bytes)
        for rank in range(world_size)
    )
    return Chunks(per_rank, chunk_bytes, list(matrix_of_shift), b.work_list(blocks), parts, parts[:1])

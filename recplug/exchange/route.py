"""Which blocks of rows travel between which ranks: index arithmetic, with no process group."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from recplug.formats import blocks as b
from recplug.formats.spec import WireFormat
from recplug.kernels.cpu.native import native
from recplug.utils.arrays import Ints, ints

_SECTION_ALIGNMENT = 64
_NO_ENTRIES = np.empty(0, np.int64)
# The passes over a route, each with formats of its own. EVAL is the forward pass under model.eval().
FORWARD, BACKWARD, EVAL = range(3)


@dataclass(frozen=True)
class Block:
    """The columns of one shard of one feature that go to, or come from, one peer, and their place in a matrix."""

    peer: int
    matrix: int
    column: int
    width: int
    formats: Sequence[WireFormat]  # for each pass
    entry: int  # the entry of a step's BlockRows that has this block's rows
    label: str = ""  # under which its error is reported


class BlockRows(NamedTuple):
    """The rows of a route's blocks, which is all that changes from step to step. `Block.entry` indexes the arrays."""

    counts: Ints
    first: Ints  # in the block's matrix
    plain_counts: Ints  # what the counts would be without dedup
    # Where each block's entries start in the row map. blocks.py explains them.
    maps: Ints | None = None
    divisors: Ints | None = None
    row_map: b.RowMap | None = None

    @classmethod
    def of(cls, counts: Ints, first: Ints) -> "BlockRows":
        return cls(counts, first, counts)


class _LaidOut(NamedTuple):
    blocks: b.Blocks
    splits: list[int]  # the bytes of each peer's message
    messages: slice  # where they lie in the buffer
    payload_bytes: int  # of all messages, without their padding


class Endpoint:
    """The blocks that a rank sends in forward, or those that it receives, ordered by peer.

    Two ranks list the blocks that they share in the same order.
    """

    def __init__(self, blocks: Sequence[Block], rank: int, world_size: int) -> None:
        self._peers, self._rank, self._world_size = ints(block.peer for block in blocks), rank, world_size
        self._fp32_row_bytes = ints(4 * block.width * (block.peer != rank) for block in blocks)
        self._entries = ints(block.entry for block in blocks)
        self._labels = [block.label for block in blocks]
        self._tables = [_table(blocks, direction) for direction in (FORWARD, BACKWARD, EVAL)]

    def labels(self, counts: Ints) -> list[str]:
        """Those of the blocks that `lay_out` gives."""
        return list(compress(self._labels, counts[self._entries]))

    def fp32_bytes(self, counts: Ints) -> int:
        """What the blocks of other ranks would take in fp32."""
        return int(counts[self._entries] @ self._fp32_row_bytes)

    def lay_out(self, rows: BlockRows, direction: int, alignment: int, start: int) -> "_LaidOut":
        """Places the blocks that have rows.

        This rank's own blocks open the buffer, and those of other ranks follow from `start`, or from the end of the
        own blocks if that is later. Each peer's message is padded to a multiple of 16 bytes.
        """
        maps = (_NO_ENTRIES, _NO_ENTRIES) if rows.maps is None or rows.divisors is None else (rows.maps, rows.divisors)
        template, splits = self._tables[direction], np.zeros(self._world_size, np.int64)
        table, places = np.empty_like(template), (self._entries, self._peers, self._rank)
        sizes = splits, alignment, start
        count, begin, end, payload = _place(template, table, *places, rows.counts, rows.first, *maps, *sizes)
        return _LaidOut(table[:count], splits.tolist(), slice(begin, end), payload)


# Compiled, because this runs four times a step, over as many blocks as there are ranks times tables.
@native
def _place(
    template: b.Blocks,
    table: b.Blocks,
    entries: Ints,
    peers: Ints,
    rank: int,
    counts: Ints,
    first: Ints,
    maps: Ints,
    divisors: Ints,
    splits: Ints,
    alignment: int,
    start: int,
) -> tuple[int, int, int, int]:
    own_end = end = count = payload = 0
    for block in range(len(template)):
        if peers[block] == rank:
            end += (
                counts[entries[block]] * template[block, b.ROW_BYTES] + _SECTION_ALIGNMENT - 1
            ) & -_SECTION_ALIGNMENT
    if end < start:
        end = (start + _SECTION_ALIGNMENT - 1) & -_SECTION_ALIGNMENT
    begin = end
    for block in range(len(template)):
        entry = entries[block]
        if counts[entry] == 0:
            continue
        for field in range(b.FIELDS):
            table[count, field] = template[block, field]
        table[count, b.ROW], table[count, b.ROWS] = first[entry], counts[entry]
        if len(maps):
            table[count, b.MAP], table[count, b.DIVISOR] = maps[entry], divisors[entry]
        size = counts[entry] * template[block, b.ROW_BYTES]
        if peers[block] == rank:
            table[count, b.OFFSET] = own_end
            own_end += (size + _SECTION_ALIGNMENT - 1) & -_SECTION_ALIGNMENT
        else:
            size = (size + alignment - 1) & -alignment
            if splits[peers[block]] == 0:
                end += -end % b.ALIGNMENT
            table[count, b.OFFSET] = end
            splits[peers[block]] += size
            end, payload = end + size, payload + size
        count += 1
    for peer in range(len(splits)):
        splits[peer] += -splits[peer] % b.ALIGNMENT
    return count, begin, end + -end % b.ALIGNMENT, payload


def _table(blocks: Sequence[Block], direction: int) -> b.Blocks:
    """Each step fills in the rows and offsets."""
    return b.work_list(
        b.block(each.formats[direction], 0, each.width, matrix=each.matrix, column=each.column) for each in blocks
    )


class Transfer(NamedTuple):
    """One direction of one step, in a buffer of three sections: own blocks, bytes to send, bytes received.

    A rank's own blocks are encoded like any other, and unpacked from where they were packed.
    """

    pack: b.Blocks
    unpack: b.Blocks
    send: slice
    receive: slice
    send_splits: list[int]
    receive_splits: list[int]
    payload_bytes: int  # those sent, without the messages' padding


@dataclass(frozen=True)
class Route:
    """One rank's part in an exchange. Backward runs it from `target` to `source`."""

    source: Endpoint
    target: Endpoint
    # For each pass, what every block's size is rounded up to, so that formats can follow each other.
    # All ranks have the same.
    alignments: Sequence[int]

    def transfer(self, source_rows: BlockRows, target_rows: BlockRows, direction: int) -> Transfer:
        ends = [(self.source, source_rows), (self.target, target_rows)]
        (sender, sent_rows), (receiver, received_rows) = reversed(ends) if direction == BACKWARD else ends
        alignment = self.alignments[direction]
        sent = sender.lay_out(sent_rows, direction, alignment, 0)
        got = receiver.lay_out(received_rows, direction, alignment, sent.messages.stop)
        return Transfer(
            sent.blocks, got.blocks, sent.messages, got.messages, sent.splits, got.splits, sent.payload_bytes
        )

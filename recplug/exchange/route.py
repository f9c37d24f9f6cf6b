"""Where a route's blocks lie in the buffer of an all-to-all: index arithmetic, with no process group.

embedding/layout.py defines *block* and *route*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from operator import sub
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
    # Where each block's entries start in the row map. `RowMap` explains them.
    maps: Ints | None = None
    divisors: Ints | None = None
    row_map: b.RowMap | None = None


class WireLayout(NamedTuple):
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
    alignment: int

    def block_bytes(self, only_sent: bool = False) -> Ints:
        """Of each block in `pack`. With `only_sent`, this rank's own count as 0, and the sum is `payload_bytes`."""
        sizes = (self.pack[:, b.ROWS] * self.pack[:, b.ROW_BYTES] + self.alignment - 1) & -self.alignment
        return sizes * (self.pack[:, b.OFFSET] >= self.send.start * only_sent)

    def unpack_at(self, own_start: int, starts: Sequence[int]) -> b.Blocks:
        """The blocks to unpack if each peer's message stays where that peer has packed it, at its entry of `starts`."""
        bounds = list(accumulate(self.receive_splits, initial=self.receive.start))
        shifts, blocks = np.array([own_start, *map(sub, starts, bounds)]), self.unpack.copy()
        offsets = blocks[:, b.OFFSET]
        offsets += shifts[np.array(bounds).searchsorted(offsets, "right")]
        return blocks


class Route:
    """Forward sends the `sources` and receives the `targets`, and backward does the opposite.

    Both lists are ordered by peer, and two ranks list the blocks that they share in the same order. `alignments` has,
    for each pass, what every block's size is rounded up to, so that formats can follow each other. All ranks have the
    same, and the default suits fp32.
    """

    def __init__(
        self,
        sources: Sequence[Block],
        targets: Sequence[Block],
        rank: int,
        world_size: int,
        alignments: Sequence[int] = (4, 4, 4),
    ) -> None:
        self._blocks = _BlockList(sources, rank, world_size), _BlockList(targets, rank, world_size)
        self._alignments = alignments

    def lay_out(self, source_rows: BlockRows, target_rows: BlockRows, direction: int) -> WireLayout:
        """Places the blocks that have rows. Each peer's message is padded to a multiple of 16 bytes."""
        blocks, rows, alignment = self._blocks, (source_rows, target_rows), self._alignments[direction]
        sent, received = (1, 0) if direction == BACKWARD else (0, 1)
        pack, send, send_splits, payload_bytes = blocks[sent].place(rows[sent], direction, alignment, 0)
        unpack, receive, receive_splits, _ = blocks[received].place(rows[received], direction, alignment, send.stop)
        return WireLayout(pack, unpack, send, receive, send_splits, receive_splits, payload_bytes, alignment)

    def labels(self, sent_rows: BlockRows, direction: int) -> list[str]:
        """Those of the blocks in `WireLayout.pack`."""
        sent = self._blocks[direction == BACKWARD]
        return list(compress(sent.labels, sent_rows.counts[sent.entries]))


class _BlockList:
    """A route's sources or its targets as arrays, with a work list for each pass that lacks only rows and offsets."""

    def __init__(self, blocks: Sequence[Block], rank: int, world_size: int) -> None:
        self.entries, self.labels = ints(block.entry for block in blocks), [block.label for block in blocks]
        self._peers, self._rank, self._world_size = ints(block.peer for block in blocks), rank, world_size
        self._templates = [
            b.work_list(
                b.block(each.formats[direction], 0, each.width, matrix=each.matrix, column=each.column)
                for each in blocks
            )
            for direction in (FORWARD, BACKWARD, EVAL)
        ]

    def place(
        self, rows: BlockRows, direction: int, alignment: int, start: int
    ) -> tuple[b.Blocks, slice, list[int], int]:
        """This rank's own blocks open the buffer. The others follow from `start`, or after those if that is later.

        Returns:
            The work list, where the messages lie, the bytes of each peer's, and the bytes of all without their padding.
        """
        maps = (_NO_ENTRIES, _NO_ENTRIES) if rows.maps is None or rows.divisors is None else (rows.maps, rows.divisors)
        template, splits = self._templates[direction], np.zeros(self._world_size, np.int64)
        table, places = np.empty_like(template), (self.entries, self._peers, self._rank)
        sizes = splits, alignment, start
        count, begin, end, payload = _place(template, table, *places, rows.counts, rows.first, *maps, *sizes)
        return table[:count], slice(begin, end), splits.tolist(), payload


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

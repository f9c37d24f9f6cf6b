"""Adds up the partial sums of row-split tables: on the rank that asked for them, and inside a two-level table's host.

A shard, or the host of a two-level table, answers only the bags that have an id in it. The answers arrive in a matrix
of their own, one below another. One local pack and unpack in fp32 adds those of each bag, and puts the sum into the
result's columns.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from recplug.embedding.input.ids_all_to_all import ReceivedBags
from recplug.embedding.input.input_dist import PartialRows
from recplug.embedding.layout import Layout
from recplug.embedding.output.permute_indices import output_columns
from recplug.exchange.all_to_all import with_dense_rows
from recplug.exchange.route import BACKWARD, FORWARD, Block, BlockRows, Route
from recplug.formats.blocks import NONE, RowMap
from recplug.formats.spec import WireFormat
from recplug.kernels import segments
from recplug.kernels.pack import pack, unpack
from recplug.utils.arrays import ints, starts_of
from recplug.utils.buffers import BufferPool


class PartialSums:
    """The requesting rank's sum. Its route stays on this rank, and has a block for each row-split output."""

    def __init__(self, layout: Layout) -> None:
        slots, fp32 = zip(layout.slots, output_columns(layout), strict=True), 3 * [WireFormat()]
        columns = {slot.output: column - slot.shard.column for slot, column in slots if slot.table.sparse_replies}
        places = [(column, layout.dims[output]) for output, column in columns.items()]
        self.width = max(width for _, width in places)
        sources = [Block(0, 0, 0, width, fp32, entry) for entry, (_, width) in enumerate(places)]
        targets = [Block(0, 0, column, width, fp32, entry) for entry, (column, width) in enumerate(places)]
        self._route = Route(sources, targets, rank=0, world_size=1)
        self.pool = BufferPool(capacity=3)

    def add(self, result: torch.Tensor, partial: torch.Tensor, rows: PartialRows) -> torch.Tensor:
        """Fills the row-split tables' columns of `result`, in place."""
        return _Add.apply(result, partial, self, rows)

    def move(self, source: torch.Tensor, target: torch.Tensor, rows: PartialRows, direction: int) -> torch.Tensor:
        wire_layout = self._route.lay_out(rows.by_bag, rows.results, direction)
        maps = rows.by_bag.row_map, rows.results.row_map
        sums = self.pool.empty((wire_layout.receive.stop,), torch.uint8, source.device)
        pack([with_dense_rows(source)], wire_layout.pack, sums, maps[direction == BACKWARD])
        unpack(sums, wire_layout.unpack, [target], maps[direction != BACKWARD])
        return target


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, result: torch.Tensor, partial: torch.Tensor, owner: PartialSums, rows: PartialRows
    ) -> torch.Tensor:
        ctx.owner, ctx.rows = owner, rows
        ctx.mark_dirty(result)
        return owner.move(partial, result, rows, FORWARD)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        partial = ctx.owner.pool.empty((ctx.rows.height, ctx.owner.width), torch.float32, gradient.device)
        if torch.is_anomaly_enabled():  # it looks at the columns beside a narrow table's too
            partial.zero_()
        return gradient, ctx.owner.move(gradient, partial, ctx.rows, BACKWARD), None, None


class Reduction(NamedTuple):
    """One step's rows, for each incoming link."""

    shape: tuple[int, int]  # of the stacked partial sums
    stacked: BlockRows  # where they arrive
    answers: BlockRows  # what goes back to the requesting ranks, from them or from the TBEs' outputs


class Reducer:
    """The intra-host reducer of two-level tables: the rank that has the requesting rank's place in the table's host.

    The host's shards send it their partial sums, which it stacks in one matrix. The requesting rank has told it which
    of them belong to one bag, and from that it makes the row map by which `pack` adds them in fp32 as it encodes them.
    """

    def __init__(self, layout: Layout, rank: int, device: torch.device) -> None:
        incoming = layout.incoming(rank)
        self._is_mine = np.array([link.to_reducer for link in incoming], bool)
        self._answers = self._is_mine & np.array([layout.returns_rows(link, link.peer) for link in incoming], bool)
        # For each link, the one that returns the sums in which its rows end up.
        index = {link: place for place, link in enumerate(incoming)}
        self._answered_by = ints(
            index[link._replace(slot=layout.reducer(link.slot, link.peer)) if link.to_reducer else link]
            for link in incoming
        )
        self._width = max(slot.shard.width for slot in layout.slots if slot.table.two_level)
        self._no_map = RowMap.empty(device)

    def plan(self, received: ReceivedBags, looked_up: BlockRows) -> Reduction:
        parts, sums = received.id_counts * self._is_mine, received.bag_counts * self._answers
        first_sums = starts_of(sums)
        sum_of_part = segments.gather(received.words, received.starts, parts)
        sum_of_part = segments.shifted(sum_of_part, first_sums[self._answered_by], parts)
        answers = looked_up._replace(
            maps=np.where(self._answers, first_sums, NONE),
            divisors=np.full_like(sums, NONE),
            row_map=RowMap(*segments.group(sum_of_part, int(sums.sum())), self._no_map.divisors),
        )
        return Reduction((len(sum_of_part), self._width), BlockRows(parts, starts_of(parts)), answers)

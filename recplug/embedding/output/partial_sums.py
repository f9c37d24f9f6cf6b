"""Adds up the partial sums of row-split tables, on the rank that asked for them.

A shard, or the host of a two-level table, answers only the bags that have an id in it. The answers arrive in a matrix
of their own, one below another. One local pack and unpack in fp32 adds those of each bag, and puts the sum into the
result's columns.
"""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from recplug.embedding.input.input_dist import PartialRows
from recplug.embedding.layout import Layout
from recplug.embedding.output.permute_indices import output_columns
from recplug.exchange.all_to_all import with_dense_rows
from recplug.exchange.route import BACKWARD, FORWARD, Block, Endpoint, Route
from recplug.formats.kernels import pack, unpack
from recplug.formats.spec import WireFormat
from recplug.utils.buffers import BufferPool


class PartialSums:
    def __init__(self, layout: Layout) -> None:
        slots, fp32 = zip(layout.slots, output_columns(layout), strict=True), 3 * [WireFormat()]
        columns = {slot.output: column - slot.shard.column for slot, column in slots if slot.table.sparse_replies}
        places = [(column, layout.dims[output]) for output, column in columns.items()]
        self.width = max(width for _, width in places)
        sources = [Block(0, 0, 0, width, fp32, entry) for entry, (_, width) in enumerate(places)]
        targets = [Block(0, 0, column, width, fp32, entry) for entry, (column, width) in enumerate(places)]
        self._route = Route(Endpoint(sources, 0, 1), Endpoint(targets, 0, 1), [4, 4, 4])
        self.pool = BufferPool(capacity=3)

    def add(self, result: torch.Tensor, partial: torch.Tensor, rows: PartialRows) -> torch.Tensor:
        """Fills the row-split tables' columns of `result`, in place."""
        return _Add.apply(result, partial, self, rows)

    def move(self, source: torch.Tensor, target: torch.Tensor, rows: PartialRows, direction: int) -> torch.Tensor:
        transfer = self._route.transfer(rows.by_bag, rows.results, direction)
        maps = rows.by_bag.row_map, rows.results.row_map
        sums = self.pool.empty((transfer.receive.stop,), torch.uint8, source.device)
        pack([with_dense_rows(source)], transfer.pack, sums, maps[direction == BACKWARD])
        unpack(sums, transfer.unpack, [target], maps[direction != BACKWARD])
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

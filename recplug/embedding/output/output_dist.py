"""The output dist: returns looked-up rows to the requesting ranks, from the TBEs' outputs into the collection's.

The partial sums of a row-wise table go straight to the requesting rank, into a second matrix that partial_sums.py adds
up. Those of a two-level table (table-row-wise or grid) first go, in fp32, to the intra-host reducer. Only their sum
leaves the host.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist

from recplug.embedding.conventions import BareAwaitable, gradient_divisor, whenever_read, with_gradients
from recplug.embedding.input.input_dist import PartialRows, SharedRows
from recplug.embedding.layout import Layout, Link, alignments_of
from recplug.embedding.lookup.tbe import Tbe
from recplug.embedding.output.partial_sums import PartialSums, Reducer, Reduction
from recplug.embedding.output.permute_indices import output_columns
from recplug.embedding.output.shared_rows import hand_out
from recplug.exchange.all_to_all import AllToAllRequest, Exchange
from recplug.exchange.route import Block, BlockRows, Route
from recplug.exchange.shared_memory import SharedMemory
from recplug.formats.spec import WireFormat
from recplug.utils.arrays import Ints
from recplug.utils.buffers import BufferPool

_Place = tuple[int, int]  # a matrix, and a column in it


class OutputDist:
    """One exchange for all of a collection's tables, after an intra-host one if any table is two-level."""

    def __init__(
        self,
        layout: Layout,
        tbes: Sequence[Tbe],
        group: dist.ProcessGroup,
        device: torch.device,
        memory: SharedMemory | None,
    ) -> None:
        self._direct = [index for index, tbe in enumerate(tbes) if not tbe.settings.two_level]
        self._two_level = [index for index, tbe in enumerate(tbes) if tbe.settings.two_level]
        places = {
            slot: (matrix, column)
            for sources in (self._direct, self._two_level)
            for matrix, index in enumerate(sources)
            for slot, column in tbes[index].columns.items()
        }
        routes = _routes(layout, group.rank(), places, reducer_matrix=len(self._direct))
        self.reducer = Reducer(layout, group.rank(), device) if len(routes) > 1 else None
        self.exchanges = [Exchange(route, group, device, memory) for route in routes]
        self._partial_sums = PartialSums(layout) if any(table.sparse_replies for table in layout.tables) else None
        self._group = group
        self._shared_results = BufferPool(capacity=3 * len(layout.outputs))
        self._more_collectives = any(table.replicated or table.two_level for table in layout.tables)
        self._widths = [sum(layout.dims)] if layout.pooled else layout.dims
        dtypes = {table.output_dtype for table in layout.tables}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        # Partial sums are added in fp32, whatever the output's dtype.
        self._unpacked_dtype = torch.float32 if any(table.row_split for table in layout.tables) else self._dtype

    def start(
        self,
        outputs: Sequence[torch.Tensor],
        looked_up: BlockRows,
        reduction: Reduction | None,
        expected: BlockRows,
        partial: PartialRows | SharedRows | None,
        result_rows: Ints,
        anchor: torch.Tensor,
        learned_weights: torch.Tensor | None,
    ) -> "OutputAwaitable":
        """Packs the rows and starts their all-to-all.

        Args:
            outputs: Each TBE's output, [rows, columns].
            looked_up: For each incoming link, the rows of those outputs that answer it.
            reduction: What this rank adds up for its host, if any table is two-level.
            expected: For each outgoing link, the rows that come back, and the result rows that they fill.
            partial: How the rows of row-split pooled tables add up, or which rows the features of a sequence share.
            result_rows: For each output, its number of samples, or of ids in a sequence.
            anchor: The tensor that stands for the tables in the autograd graph.
            learned_weights: The per-sample weights that arrived, if their gradient has to travel back.
        """
        sources = [outputs[index] for index in self._direct]
        after = [anchor] if learned_weights is None else [anchor, learned_weights]
        if reduction:
            partial_sums, (shape, stacked, answers) = [outputs[index] for index in self._two_level], reduction
            inside_host = self.exchanges[1].start(partial_sums, looked_up, [shape], torch.float32, stacked, after=after)
            sources += inside_host.wait()
            looked_up = answers
        heights, dtype = result_rows, self._unpacked_dtype
        if isinstance(partial, SharedRows):  # the gradients of copies are added in fp32 too
            heights, dtype = partial.heights, torch.float32
        shapes = list(zip(heights.tolist(), self._widths, strict=False))
        if self._partial_sums and isinstance(partial, PartialRows):
            shapes.append((partial.height, self._partial_sums.width))

        def finish(matrices: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            if isinstance(partial, SharedRows):
                return hand_out(matrices, partial, result_rows, self._shared_results)
            if self._partial_sums and partial:
                return [self._partial_sums.add(matrices[0], matrices[1], partial)]
            return matrices

        request = self.exchanges[0].start(
            sources,
            looked_up,
            shapes,
            dtype,
            expected,
            gradient_divisor(self._group),
            after,
            self._more_collectives or learned_weights is not None,
        )
        return OutputAwaitable(request, self._dtype, finish)


class OutputAwaitable(BareAwaitable):
    """Gives one [samples, sum of dims] matrix for a pooled collection, or an [ids, dim] matrix for each sequence."""

    def __init__(
        self, request: AllToAllRequest, dtype: torch.dtype, finish: Callable[..., Sequence[torch.Tensor]]
    ) -> None:
        super().__init__()
        self._finish = finish
        self._request = request
        self._dtype = dtype
        self._matrices: list[torch.Tensor] | None = None

    def on_backward(self, callback: Callable[[], None]) -> None:
        """Calls back on every rank when a backward passes through this result, before it reaches the lookups."""
        self._request.all_to_all.on_backward.append(callback)

    def _wait_impl(self) -> list[torch.Tensor]:
        if self._matrices is None:
            with with_gradients():
                matrices = self._finish(self._request.wait())
                self._matrices = [whenever_read(matrix.to(self._dtype)) for matrix in matrices]
        return self._matrices


def _routes(layout: Layout, rank: int, places: Mapping[int, _Place], reducer_matrix: int) -> list[Route]:
    """The route to the requesting ranks, and then the intra-host one if any table is two-level.

    `places` says where each of this rank's slots stands among the TBEs' outputs. The first route's targets index the
    outgoing links, and all other blocks the incoming ones.
    """
    slots, columns = layout.slots, output_columns(layout)

    def block(peer: int, link: Link, place: _Place, index: int, in_fp32: bool = False) -> Block:
        _, table, shard = slots[link.slot]
        return Block(peer, *place, shard.width, 3 * [WireFormat()] if in_fp32 else table.formats, index, table.name)

    # Each block stands with its requesting rank and slot, by which both ends sort a message.
    sent, received, to_reducers, from_shards = [], [], [], []
    for index, link in enumerate(layout.incoming(rank)):
        place = (reducer_matrix, 0) if link.to_reducer else places[link.slot]
        if layout.returns_rows(link, link.peer):
            sent.append((link, block(link.peer, link, place, index)))
        if link.to_reducer:
            from_shards.append((link, block(layout.owner(link.slot, rank), link, (0, 0), index, in_fp32=True)))
        elif slots[link.slot].table.two_level:
            reducer = layout.owner(layout.reducer(link.slot, link.peer), rank)
            to_reducers.append((link, block(reducer, link, place, index, in_fp32=True)))
    for index, link in enumerate(layout.outgoing(rank)):
        if layout.returns_rows(link, rank):
            output, table, shard = slots[link.slot]
            place = (0, columns[link.slot]) if layout.pooled else (output, shard.column)
            place = (1, shard.column) if table.sparse_replies else place
            received.append((Link(rank, link.slot), block(link.peer, link, place, index)))

    def in_order(pairs: list[tuple[Link, Block]]) -> list[Block]:
        return [each for _, each in sorted(pairs, key=lambda pair: (pair[1].peer, pair[0]))]

    routes = [Route(in_order(sent), in_order(received), rank, layout.world_size, alignments_of(layout.tables))]
    if any(table.two_level for table in layout.tables):
        routes.append(Route(in_order(to_reducers), in_order(from_shards), rank, layout.world_size))
    return routes

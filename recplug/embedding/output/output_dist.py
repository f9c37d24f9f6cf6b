"""The output dist: returns looked-up rows to the requesting ranks, from the TBEs' outputs into the collection's."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from recplug.embedding.conventions import BareAwaitable, gradient_divisor, whenever_read, with_gradients
from recplug.embedding.input.input_dist import PartialRows
from recplug.embedding.layout import Layout
from recplug.embedding.lookup.tbe import Tbe
from recplug.embedding.output.partial_sums import PartialSums, Reducer, Reduction
from recplug.embedding.output.routes import build_routes
from recplug.exchange.all_to_all import AllToAllRequest, Exchange
from recplug.exchange.route import BlockRows
from recplug.utils.arrays import Ints


class OutputDist:
    """One exchange for all of a collection's tables, after an intra-host one if any table is two-level."""

    def __init__(self, layout: Layout, tbes: Sequence[Tbe], group: dist.ProcessGroup, device: torch.device) -> None:
        self._direct = [index for index, tbe in enumerate(tbes) if not tbe.tables[0].two_level]
        self._two_level = [index for index, tbe in enumerate(tbes) if tbe.tables[0].two_level]
        places = {
            slot: (matrix, column)
            for sources in (self._direct, self._two_level)
            for matrix, index in enumerate(sources)
            for slot, column in tbes[index].columns.items()
        }
        routes = build_routes(layout, group.rank(), places, reducer_matrix=len(self._direct))
        self.reducer = Reducer(layout, group.rank(), device) if routes.intra_host else None
        self.exchanges = [Exchange(route, group, device) for route in routes if route]
        self._partial_sums = PartialSums(layout) if any(table.sparse_replies for table in layout.tables) else None
        self._group = group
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
        partial: PartialRows | None,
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
            partial: How the rows of row-split tables add up.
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
        shapes = list(zip(result_rows.tolist(), self._widths, strict=False))
        add_up = None
        if self._partial_sums and partial:
            shapes.append((partial.height, self._partial_sums.width))
            add_up = functools.partial(self._partial_sums.add, rows=partial)
        request = self.exchanges[0].start(
            sources,
            looked_up,
            shapes,
            self._unpacked_dtype,
            expected,
            gradient_divisor(self._group),
            after,
            self._more_collectives or learned_weights is not None,
        )
        return OutputAwaitable(request, self._dtype, add_up)


class OutputAwaitable(BareAwaitable):
    """Gives one [samples, sum of dims] matrix for a pooled collection, or an [ids, dim] matrix for each sequence."""

    def __init__(
        self, request: AllToAllRequest, dtype: torch.dtype, add_up: Callable[..., torch.Tensor] | None
    ) -> None:
        super().__init__()
        self._add_up = add_up
        self._request = request
        self._dtype = dtype
        self._matrices: list[torch.Tensor] | None = None

    def on_backward(self, callback: Callable[[], None]) -> None:
        """Calls back on every rank when a backward passes through this result, before it reaches the lookups."""
        if self._request.token.requires_grad:
            self._request.token.register_hook(lambda _: callback())

    def _wait_impl(self) -> list[torch.Tensor]:
        if self._matrices is None:
            with with_gradients():
                matrices = self._request.wait()
                matrices = (self._add_up(*matrices),) if self._add_up else matrices
                self._matrices = [whenever_read(matrix.to(self._dtype)) for matrix in matrices]
        return self._matrices

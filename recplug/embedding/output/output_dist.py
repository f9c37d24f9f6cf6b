"""Returns looked-up rows to the ranks that asked, straight from the TBEs' outputs into the collection's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torchrec.distributed.types import Awaitable

from recplug.embedding.division import gradient_divisor
from recplug.embedding.layout import Layout
from recplug.embedding.lookup.tbe import Lookups, Tbe
from recplug.embedding.output.routes import build_routes
from recplug.embedding.stage import Stage
from recplug.exchange.all_to_all import Exchange, Flight, Matrix
from recplug.exchange.route import Rows
from recplug.utils.arrays import Ints, starts_of


@dataclass(frozen=True)
class Request:
    """What a rank has asked for."""

    rows: Rows  # for each outgoing link
    result_rows: Ints  # for each output


class OutputDist:
    def __init__(
        self, layout: Layout, tbes: Sequence[Tbe], dtype: torch.dtype, group: dist.ProcessGroup, device: torch.device
    ) -> None:
        self._direct = [index for index, tbe in enumerate(tbes) if not tbe.tables[0].two_level]
        self._via_relays = [index for index, tbe in enumerate(tbes) if tbe.tables[0].two_level]
        places = {
            slot: (matrix, column)
            for sources in (self._direct, self._via_relays)
            for matrix, index in enumerate(sources)
            for slot, column in tbes[index].columns.items()
        }
        self._routes = routes = build_routes(layout, group.rank(), places, relay_matrix=len(self._direct))
        self.exchanges = [Exchange(hop.route, group, device) for hop in (routes.main, routes.to_relays) if hop]
        self._layout = layout
        self._group = group
        self._dtype = dtype
        self._unpacked_dtype = torch.float32 if any(table.row_split for table in layout.tables) else dtype
        self._relay_width = max((slot.shard.width for slot in layout.slots if slot.table.two_level), default=0)

    def start(self, outputs: Sequence[torch.Tensor], lookups: Lookups, request: Request) -> Awaitable:
        """The result has one matrix for a pooled collection, and otherwise one for each output."""
        main, to_relays, relayed = self._routes
        sources, rows = [outputs[index] for index in self._direct], lookups.rows
        if to_relays:
            counts = rows.counts[relayed]
            sums = Rows(counts, starts_of(counts), rows.plain_counts[relayed])
            sources += (
                self.exchanges[1]
                .start(
                    [outputs[index] for index in self._via_relays],
                    rows.take(to_relays.sources),
                    [Matrix(int(counts.sum()), self._relay_width, torch.float32)],
                    sums.take(to_relays.targets),
                )
                .wait()
            )
            rows = Rows(
                np.concatenate([rows.counts, sums.counts]),
                np.concatenate([rows.first, sums.first]),
                np.concatenate([rows.plain_counts, sums.plain_counts]),
            )
        layout, heights = self._layout, request.result_rows.tolist()
        widths = [layout.width] if layout.pooled else layout.dims
        flight = self.exchanges[0].start(
            sources,
            rows.take(main.sources),
            [Matrix(height, width, self._unpacked_dtype) for height, width in zip(heights, widths, strict=False)],
            request.rows.take(main.targets),
            gradient_divisor(self._group),
            after=lookups.learned_weights,
        )
        return _Output(flight, self._dtype, layout.pooled)


class _Output(Stage):
    def __init__(self, flight: Flight, dtype: torch.dtype, pooled: bool) -> None:
        super().__init__()
        self._flight = flight
        self._dtype = dtype
        self._pooled = pooled
        self._matrices: list[torch.Tensor] | None = None

    def _wait_impl(self) -> torch.Tensor | list[torch.Tensor]:
        if self._matrices is None:
            self._matrices = [matrix.to(self._dtype) for matrix in self._flight.wait()]
        return self._matrices[0] if self._pooled else self._matrices

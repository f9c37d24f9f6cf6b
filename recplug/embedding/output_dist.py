"""Returns looked-up rows to the ranks that asked, straight from the TBEs' outputs into the collection's."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torchrec.distributed.types import Awaitable

from recplug.arrays import Ints
from recplug.embedding.division import gradient_divisor
from recplug.embedding.layout import Layout, Link
from recplug.embedding.tbe import Lookups
from recplug.exchange.all_to_all import Exchange, Flight, Matrix
from recplug.exchange.route import Block, End, Route, Rows

Place = tuple[int, int]  # a matrix, and a column in it


def build_route(layout: Layout, rank: int, tbe_places: Mapping[int, Place]) -> Route:
    """`tbe_places` says where each of the rank's slots stands in the outputs of its TBEs."""

    def block(link: Link, place: Place) -> Block:
        slot = layout.slots[link.slot]
        return Block(link.peer, *place, slot.shard.width, slot.table.forward, slot.table.backward)

    source = [block(link, tbe_places[link.slot]) for link in layout.incoming(rank)]
    target = [block(link, (0, layout.slots[link.slot].column)) for link in layout.outgoing(rank)]
    sent = [table for table in layout.tables if not table.replicated]
    alignments = (
        max((table.forward.alignment for table in sent), default=1),
        max((table.backward.alignment for table in sent), default=1),
    )
    return Route(End(source, rank, layout.world_size), End(target, rank, layout.world_size), alignments)


class OutputDist:
    def __init__(
        self,
        layout: Layout,
        tbe_places: Mapping[int, Place],
        dtype: torch.dtype,
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        self.exchange = Exchange(build_route(layout, group.rank(), tbe_places), group, device)
        self._width = layout.width
        self._dtype = dtype

    def start(self, outputs: Sequence[torch.Tensor], lookups: Lookups, samples: int, asked_rows: Ints) -> Awaitable:
        """`asked_rows` has the number of bags that went along each outgoing link."""
        flight = self.exchange.start(
            outputs,
            Rows(lookups.row_counts, lookups.first_rows),
            [Matrix(samples, self._width, self._dtype)],
            Rows(asked_rows),
            gradient_divisor(self.exchange.group),
            after=lookups.learned_weights,
        )
        return _Output(flight)


class _Output(Awaitable):
    def __init__(self, flight: Flight) -> None:
        super().__init__()
        self._flight = flight
        self._values: torch.Tensor | None = None

    def _wait_impl(self) -> torch.Tensor:
        if self._values is None:
            (self._values,) = self._flight.wait()
        return self._values

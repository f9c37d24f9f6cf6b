"""The one collective: pack, all_to_all_single, unpack, and the same in reverse for gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from recplug.exchange.buffers import BufferPool
from recplug.exchange.meter import ErrorMeter
from recplug.exchange.route import Route, Rows, Transfer
from recplug.formats.kernels import pack, unpack
from recplug.utils.profiling import phase


class Matrix(NamedTuple):
    """A matrix that an exchange will fill."""

    rows: int
    columns: int
    dtype: torch.dtype


class Exchange:
    """Runs a route over a process group, and counts the bytes that it sends to other ranks."""

    def __init__(self, route: Route, group: dist.ProcessGroup, device: torch.device) -> None:
        self.route = route
        self.group = group
        self.device = device
        self.wire_bytes = 0
        self.fp32_wire_bytes = 0
        self.meter: ErrorMeter | None = None
        self.wires = BufferPool(capacity=2)
        self.matrices = BufferPool(capacity=2)
        # Puts the exchange in the graph of a rank that owns no table, which still has gradients to send.
        self._anchor = torch.empty(0, device=device, requires_grad=True)

    def start(
        self,
        sources: Sequence[torch.Tensor],
        source_rows: Rows,
        targets: Sequence[Matrix],
        target_rows: Rows,
        gradient_divisor: float = 1.0,
        after: torch.Tensor | None = None,
    ) -> "Flight":
        """Sends the sources and returns at once. In backward, the node that made `after` runs on every rank."""
        flight = Flight(self, source_rows, targets, target_rows, gradient_divisor)
        self.matrices.hold(2 * (len(sources) + len(targets)))
        flight.token = _Send.apply(flight, self._anchor if after is None else after, *sources)
        return flight


class Flight:
    """One step's exchange, from `Exchange.start` to the end of backward."""

    def __init__(
        self, exchange: Exchange, source_rows: Rows, targets: Sequence[Matrix], target_rows: Rows, divisor: float
    ) -> None:
        self.token: torch.Tensor | None = None
        self.sources: Sequence[Matrix] = ()
        self._exchange = exchange
        self._targets = targets
        self._rows = source_rows, target_rows
        self._gradient_divisor = divisor
        self._pending: tuple[Transfer, torch.Tensor, dist.Work | None] | None = None

    def wait(self) -> tuple[torch.Tensor, ...]:
        """The target matrices. Call it once."""
        token, self.token = self.token, None  # the token's graph refers to this flight
        return _Receive.apply(self, token)

    def send(self, matrices: Sequence[torch.Tensor], backward: bool) -> None:
        exchange = self._exchange
        route = exchange.route
        transfer = route.transfer(*self._rows, backward)
        wire = exchange.wires.empty((transfer.receive.stop,), torch.uint8, exchange.device)
        sender, rows = route.target if backward else route.source, self._rows[backward]
        with phase("recplug.pack"):
            matrices = [_with_dense_rows(matrix) for matrix in matrices]
            pack(matrices, transfer.pack, wire, rows.row_map)
        if exchange.meter:
            exchange.meter.add(matrices, transfer.pack, sender.labels, wire, rows.row_map, backward)
        work = None
        if exchange.group.size() > 1:
            work = dist.all_to_all_single(
                wire[transfer.receive],
                wire[transfer.send],
                transfer.receive_splits,
                transfer.send_splits,
                group=exchange.group,
                async_op=True,
            )
        self._pending = transfer, wire, work
        exchange.wire_bytes += transfer.send.stop - transfer.send.start
        exchange.fp32_wire_bytes += sender.fp32_bytes(rows.plain_counts)

    def receive(self, backward: bool) -> tuple[torch.Tensor, ...]:
        assert self._pending is not None
        (transfer, wire, work), self._pending = self._pending, None
        exchange = self._exchange
        matrices = [
            exchange.matrices.empty((rows, columns), dtype, exchange.device)
            for rows, columns, dtype in (self.sources if backward else self._targets)
        ]
        if work is not None:
            with phase("recplug.wait"):
                work.wait()
        with phase("recplug.unpack"):
            divisor = self._gradient_divisor if backward else 1.0
            unpack(wire, transfer.unpack, matrices, self._rows[not backward].row_map, divisor)
        return tuple(matrices)


def _with_dense_rows(matrix: torch.Tensor) -> torch.Tensor:
    if matrix.stride(1) == 1:
        return matrix
    if matrix.stride(0) == 0:  # the gradient of a sum: all rows are one
        return matrix[:1].contiguous().expand_as(matrix)
    return matrix.contiguous()


# Two nodes, so that whatever the model computes between them overlaps with the collective, in backward too.
class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: Flight, anchor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.flight = flight
        flight.sources = [Matrix(source.size(0), source.size(1), source.dtype) for source in sources]
        flight.send(sources, backward=False)
        return anchor.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.flight.receive(backward=True)


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: Flight, token: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.flight = flight
        ctx.token_gradient = torch.empty_like(token)
        return flight.receive(backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, torch.Tensor]:
        ctx.flight.send(gradients, backward=True)
        return None, ctx.token_gradient

"""The one collective: pack, all_to_all_single, unpack, and the same in reverse for gradients."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from recplug.exchange.buffers import BufferPool
from recplug.exchange.meter import ErrorMeter
from recplug.exchange.route import BlockRows, Route, Transfer
from recplug.formats.kernels import pack, unpack
from recplug.utils.profiling import phase

Layouts = Sequence[tuple[Sequence[int], torch.dtype]]  # the shape and dtype of each matrix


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
        source_rows: BlockRows,
        shapes: Sequence[tuple[int, int]],
        dtype: torch.dtype,
        target_rows: BlockRows,
        gradient_divisor: float = 1.0,
        after: torch.Tensor | None = None,
    ) -> "AllToAllRequest":
        """Packs the sources into one uint8 buffer, starts its all-to-all, and returns at once.

        Args:
            sources: The matrices that the route's source blocks lie in, each [rows, columns] fp32, fp16 or bf16.
            source_rows: Which of their rows each block sends.
            shapes: The shapes of the matrices that the route's target blocks fill.
            dtype: The dtype of those matrices.
            target_rows: Which of their rows each block fills.
            gradient_divisor: What backward divides the gradients by, in fp32, after it has decoded them.
            after: A tensor whose autograd node has to run on every rank, even one whose sources do not depend on it.
        """
        layouts = [(source.shape, source.dtype) for source in sources], [(shape, dtype) for shape in shapes]
        request = AllToAllRequest(self, (source_rows, target_rows), layouts, gradient_divisor)
        self.matrices.hold(2 * (len(sources) + len(shapes)))
        request.token = _Send.apply(request, self._anchor if after is None else after, *sources)
        return request


class AllToAllRequest:
    """One step's exchange, from `Exchange.start` to the end of backward."""

    def __init__(
        self, exchange: Exchange, rows: tuple[BlockRows, BlockRows], layouts: tuple[Layouts, Layouts], divisor: float
    ) -> None:
        """`rows` and `layouts` have the source's first, and then the target's."""
        self.token: torch.Tensor | None = None
        self._exchange = exchange
        self._rows = rows
        self._layouts = layouts
        self._gradient_divisor = divisor
        self._pending: tuple[Transfer, torch.Tensor, dist.Work | None] | None = None

    def wait(self) -> tuple[torch.Tensor, ...]:
        """Waits for the all-to-all, and unpacks it into the target matrices. Call it once."""
        token, self.token = self.token, None  # the token's graph refers to this request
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
        matrices = [exchange.matrices.empty(*layout, exchange.device) for layout in self._layouts[not backward]]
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
    def forward(ctx: Any, request: AllToAllRequest, anchor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.request = request
        request.send(sources, backward=False)
        return anchor.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.request.receive(backward=True)


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: AllToAllRequest, token: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.request = request
        ctx.token_gradient = torch.empty_like(token)
        return request.receive(backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, torch.Tensor]:
        ctx.request.send(gradients, backward=True)
        return None, ctx.token_gradient

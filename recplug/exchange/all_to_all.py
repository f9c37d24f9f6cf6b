"""The all-to-all of embeddings: pack, send, unpack, and the same in reverse for gradients.

`Exchange.start` packs and sends, in the autograd node `_Send`. `AllToAllRequest.wait` unpacks, in `_Receive`. In
backward the two swap their work: `_Receive` sends the gradients, and `_Send` unpacks them. The bytes go through the
process group, or between the CPU ranks of one host they stay where they were packed, in shared_memory.py's buffers.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from recplug.exchange.meter import ErrorMeter
from recplug.exchange.route import BACKWARD, EVAL, FORWARD, BlockRows, Route, WireLayout
from recplug.exchange.shared_memory import SharedMemory, SharedMessage
from recplug.kernels.pack import pack, unpack
from recplug.utils import compat, devices, distributed
from recplug.utils.buffers import BufferPool
from recplug.utils.profiling import phase, recordings

# Below this many bytes between two ranks, a send and a receive for each peer take longer than they save.
SMALLEST_MESSAGE = 2**17
_TAG = 0x7EC9_1065  # apart from those that a program would choose for its own sends

_ShapesAndTypes = Sequence[tuple[Sequence[int], torch.dtype]]  # of each matrix


class Exchange:
    """Runs a route over a process group, and counts the bytes that it sends to other ranks."""

    def __init__(
        self, route: Route, group: dist.ProcessGroup, device: torch.device, memory: SharedMemory | None = None
    ) -> None:
        self.route = route
        self.group = group
        self.memory = memory
        self.device = device
        self.wire_bytes = 0
        self.training = True  # whether forward sends in the training formats, or else in those for evaluation
        self.message_bytes = 0.0  # about what two ranks will send each other; all ranks have to set the same
        self.may_go_pairwise = distributed.is_gloo(group, device)  # its send and receive take host pointers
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
        after: Sequence[torch.Tensor] = (),
        more_collectives: bool = False,
    ) -> "AllToAllRequest":
        """Packs the sources into one uint8 buffer, starts its all-to-all, and returns at once.

        Args:
            sources: The matrices that the route's source blocks lie in, each [rows, columns] fp32, fp16 or bf16.
            source_rows: Which of their rows each block sends.
            shapes: The shapes of the matrices that the route's target blocks fill.
            dtype: The dtype of those matrices.
            target_rows: Which of their rows each block fills.
            gradient_divisor: What backward divides the gradients by, in fp32, after it has decoded them.
            after: Tensors whose autograd nodes have to run on every rank, even one whose sources do not depend on them.
            more_collectives: Whether the backward of the sources takes collectives of its own.
        """
        both = [(source.shape, source.dtype) for source in sources], [(shape, dtype) for shape in shapes]
        all_to_all = _AllToAll(self, (source_rows, target_rows), both, gradient_divisor, more_collectives)
        self.matrices.hold(2 * (len(sources) + len(shapes)))
        return AllToAllRequest(all_to_all, _Send.apply(all_to_all, len(sources), *sources, *(after or [self._anchor])))


class AllToAllRequest(NamedTuple):
    all_to_all: "_AllToAll"
    token: torch.Tensor  # an empty tensor, by which the autograd node of `wait` follows that of `start`

    def wait(self) -> tuple[torch.Tensor, ...]:
        """Waits for the all-to-all, and unpacks it into the target matrices. Call it once.

        They carry gradients if the sources did, whatever the mode in which they are first read.
        """
        with torch.inference_mode(False), torch.set_grad_enabled(self.token.requires_grad):
            return _Receive.apply(self.all_to_all, self.token)


class _AllToAll:
    """One step's all-to-all and that of its gradients, from `Exchange.start` to the end of backward.

    All ranks have to start their collectives in one order, whenever each of them has read a result. That order is the
    reverse of the order of `start`, which is that in which autograd runs the `_Send` nodes. Gradients leave earlier,
    as soon as they are complete, only where that cannot change it.
    """

    _numbers = itertools.count()
    nodes: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()  # the `_Send` nodes that are alive

    def __init__(
        self,
        exchange: Exchange,
        rows: tuple[BlockRows, BlockRows],
        shapes: tuple[_ShapesAndTypes, _ShapesAndTypes],
        divisor: float,
        more_collectives: bool,
    ) -> None:
        """`rows` and `shapes` are pairs: that of the source matrices, and that of the target matrices."""
        self.exchange, self.number, self.more_collectives = exchange, next(self._numbers), more_collectives
        self.gradients: Sequence[torch.Tensor] | None = None  # that have yet to be sent
        self.gradients_stream: torch.Stream | None = None
        self.on_backward: list[Callable[[], None]] = []  # called before the gradients reach the sources
        self.sent_back_in = -1  # a call of backward
        self._rows, self._shapes, self._gradient_divisor = rows, shapes, divisor
        self._pairwise = exchange.may_go_pairwise and exchange.message_bytes >= SMALLEST_MESSAGE
        self._pending: tuple[WireLayout, torch.Tensor, int, Any, torch.Stream | None] | None = None

    def may_send_back(self) -> bool:
        backward = compat.current_backward()
        others = (node.all_to_all for node in self.nodes if node.all_to_all is not self and compat.will_run(node))
        return all(
            other.exchange is not self.exchange
            and (other.number < self.number or (other.sent_back_in == backward and not other.more_collectives))
            for other in others
        )

    def send_back(self) -> None:
        if self.gradients is not None:
            gradients, self.gradients, self.sent_back_in = self.gradients, None, compat.current_backward()
            devices.take_over(gradients, self.gradients_stream, self.exchange.device)
            self.send(gradients, BACKWARD)

    def send(self, matrices: Sequence[torch.Tensor], direction: int) -> None:
        exchange, backward = self.exchange, direction == BACKWARD
        rows, layout = self._rows[backward], exchange.route.lay_out(*self._rows, direction)
        memory, start = exchange.memory, 0
        if memory:
            buffer, start = memory.reserve(layout.send.stop)
            wire = memory.tensor[start : start + layout.send.stop]
        else:
            wire = exchange.wires.empty((layout.receive.stop,), torch.uint8, exchange.device)
        with phase("pack"):
            matrices = [with_dense_rows(matrix) for matrix in matrices]
            pack(matrices, layout.pack, wire, rows.row_map)
        if exchange.meter:
            labels = exchange.route.labels(rows, direction)
            exchange.meter.add(matrices, layout.pack, labels, wire, rows.row_map, backward)
        for recording in recordings:
            labels = exchange.route.labels(rows, direction)
            recording.count(exchange, "packed", labels, layout.block_bytes())
            recording.count(exchange, "wire_bytes", labels, layout.block_bytes(only_sent=True))
        work: Any = None
        if memory:
            work = memory.send(buffer, start + layout.send.start, layout.send_splits, kind=int(backward))
        elif exchange.group.size() > 1:
            messages = wire[layout.receive], wire[layout.send], layout.receive_splits, layout.send_splits
            if self._pairwise:
                work = _PairwiseAllToAll(*messages, exchange.group)
            else:
                work = dist.all_to_all_single(*messages, group=exchange.group, async_op=True)
        self._pending = layout, wire, start, work, devices.current_stream(exchange.device)
        exchange.wire_bytes += layout.payload_bytes

    def receive(self, backward: bool) -> tuple[torch.Tensor, ...]:
        assert self._pending is not None
        (layout, wire, start, work, packed_on), self._pending = self._pending, None
        exchange = self.exchange
        devices.take_over([wire], packed_on, exchange.device)
        matrices = [exchange.matrices.empty(*each, exchange.device) for each in self._shapes[not backward]]
        if backward and torch.is_anomaly_enabled():  # it looks at padding too, which no block writes
            matrices = [matrix.zero_() for matrix in matrices]
        blocks = layout.unpack
        with phase("wait"):
            if isinstance(work, SharedMessage):
                blocks, wire = layout.unpack_at(start, work.wait(layout.receive_splits)), work.memory.tensor
            elif work is not None:
                work.wait()
        with phase("unpack"):
            divisor = self._gradient_divisor if backward else 1.0
            unpack(wire, blocks, matrices, self._rows[not backward].row_map, divisor)
        return tuple(matrices)


def with_dense_rows(matrix: torch.Tensor) -> torch.Tensor:
    if matrix.stride(1) == 1:
        return matrix
    if matrix.stride(0) == 0:  # the gradient of a sum: all rows are one
        return matrix[:1].contiguous().expand_as(matrix)
    return matrix.contiguous()


# Two nodes, so that whatever the model computes between them overlaps with the collective, in backward too.
class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, all_to_all: _AllToAll, sources: int, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.all_to_all, ctx.others = all_to_all, len(tensors) - sources
        _AllToAll.nodes.add(ctx)
        all_to_all.send(tensors[:sources], FORWARD if all_to_all.exchange.training else EVAL)
        return torch.empty(0, device=all_to_all.exchange.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for callback in ctx.all_to_all.on_backward:
            callback()
        ctx.all_to_all.send_back()
        return None, None, *ctx.all_to_all.receive(backward=True), *[None] * ctx.others


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, all_to_all: _AllToAll, token: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.all_to_all = all_to_all
        ctx.token_gradient = torch.empty_like(token)
        compat.run_as_soon_as_ready(ctx, all_to_all.number)
        return all_to_all.receive(backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, torch.Tensor]:
        ctx.all_to_all.gradients = gradients
        ctx.all_to_all.gradients_stream = devices.current_stream(ctx.all_to_all.exchange.device)
        if ctx.all_to_all.may_send_back():
            ctx.all_to_all.send_back()
        return None, ctx.token_gradient


class _PairwiseAllToAll:
    """An all-to-all as a receive and a send for each peer, for CPU tensors on gloo. It starts at once.

    gloo's own often uses a connection one way at a time. With every receive posted before any send, both directions
    run at once. The splits count elements for each peer, and are 0 for this rank.
    """

    def __init__(
        self,
        received: torch.Tensor,
        sent: torch.Tensor,
        received_splits: list[int],
        splits: list[int],
        group: dist.ProcessGroup,
    ) -> None:
        rank, size = group.rank(), group.size()
        targets, sources = received.split(received_splits), sent.split(splits)
        peers = [(rank + step) % size for step in range(1, size)]  # so that not all start with the same one
        works = [group.recv([targets[peer]], peer, _TAG) for peer in peers if received_splits[peer]]
        works += [group.send([sources[peer]], peer, _TAG) for peer in peers if splits[peer]]
        # Unlike a collective, a send or receive that is dropped is cancelled, and its peer may still need it.
        self.wait = weakref.finalize(self, _wait_for, works)
        self.wait.atexit = False


def _wait_for(works: list[dist.Work]) -> None:
    for work in works:
        work.wait()

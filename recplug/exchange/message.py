"""A flat tensor sent between all ranks as it is."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from recplug.exchange.shared_memory import SharedMemory, SharedMessage
from recplug.formats.blocks import aligned
from recplug.kernels.segments import Runs
from recplug.utils.arrays import starts_of
from recplug.utils.profiling import phase


class Message:
    """An all-to-all that starts at once. The splits count elements, for each peer.

    Through the process group, each peer's part travels padded to a multiple of 16 bytes. That takes a copy, unless the
    splits are such already.
    """

    def __init__(
        self,
        sent: torch.Tensor,
        splits: list[int],
        received_splits: list[int],
        group: dist.ProcessGroup,
        memory: SharedMemory | None = None,
        waits_in: str = "wait_ids",
    ) -> None:
        self._waits_in = waits_in  # a phase
        self._sent = sent
        self._way_back = received_splits, splits, group, memory
        self._received = sent = sent.detach()
        self._work: Any = None
        self._unpadded: Runs | None = None
        if memory:
            self._work = memory.send_copy(sent.contiguous().numpy(), splits)
        elif group.size() > 1:
            both = np.array([splits, received_splits])
            padded = aligned(both, sent.element_size())
            wire_splits, wire_received_splits = padded.tolist()
            if wire_splits != list(splits):
                sent = Runs(starts_of(both[0]), both[0], starts_of(padded[0])).of(sent, sum(wire_splits))
            if wire_received_splits != list(received_splits):
                self._unpadded = Runs(starts_of(padded[1]), both[1])
            self._received = sent.new_empty(sum(wire_received_splits))
            self._work = dist.all_to_all_single(
                self._received, sent, wire_received_splits, wire_splits, group=group, async_op=True
            )

    def wait(self) -> torch.Tensor:
        with phase(self._waits_in):
            if isinstance(self._work, SharedMessage):
                received = self._work.read(self._way_back[0], self._received.numpy().dtype)
                self._received, self._work = torch.from_numpy(received), None
            elif self._work is not None:
                self._work.wait()
        if self._unpadded:
            self._received, self._unpadded = self._unpadded.of(self._received), None
        return self._received

    def wait_with_gradient(self, factor: float) -> torch.Tensor:
        """Backward returns the gradient to its senders, times `factor`. Every rank has to reach that node."""
        anchor = self._sent.new_empty(0).requires_grad_()  # for a rank whose own elements need no gradient
        return _ReturnGradient.apply(self._sent, anchor, self.wait(), self._way_back, factor)


class _ReturnGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sent: torch.Tensor, anchor: torch.Tensor, received: torch.Tensor, way_back: Any, factor: float
    ) -> torch.Tensor:
        ctx.way_back, ctx.factor = way_back, factor
        return received

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return Message(gradient * ctx.factor, *ctx.way_back).wait(), None, None, None, None

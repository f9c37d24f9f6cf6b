"""A flat tensor sent between all ranks as it is."""

from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from recplug.exchange.waits import waiting_for_ranks


class Message:
    """An all-to-all that starts at once. The splits count elements, for each peer."""

    def __init__(
        self, sent: torch.Tensor, splits: list[int], received_splits: list[int], group: dist.ProcessGroup
    ) -> None:
        self._sent = sent
        self._way_back = received_splits, splits, group
        self._received, self._work = sent.detach(), None
        if group.size() > 1:
            self._received = sent.new_empty(sum(received_splits))
            self._work = dist.all_to_all_single(
                self._received, sent.detach(), received_splits, splits, group=group, async_op=True
            )

    def wait(self) -> torch.Tensor:
        if self._work is not None:
            with waiting_for_ranks:
                self._work.wait()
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

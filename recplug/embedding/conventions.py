"""TorchRec's conventions that the input dist and the output dist both follow."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import saved_tensors_hooks
from torchrec.distributed import comm_ops
from torchrec.distributed.embedding_sharding import KJTListAwaitable, KJTListSplitsAwaitable
from torchrec.distributed.types import Awaitable, GetItemLazyAwaitable, LazyAwaitable

from recplug.utils import compat

_BEFORE_ANY_EXCHANGE = 2**61


class BareAwaitable(Awaitable):
    """An awaitable without callbacks. It skips TorchRec's `wait`, whose profiler record is slow even when unused."""

    def wait(self) -> Any:
        return self._wait_impl()


class InputAwaitable(BareAwaitable, KJTListSplitsAwaitable):
    """The first of an input dist's two stages, of the type that TorchRec's pipelines take apart."""

    def _wait_impl(self) -> Awaitable:
        return _SecondStage([each.wait() for each in self.awaitables], self.ctx)


class _SecondStage(BareAwaitable, KJTListAwaitable):
    pass


def gradient_divisor(group: dist.ProcessGroup) -> int:
    """What turns the sum of the ranks' gradients into the gradient of their mean loss, if TorchRec is set to."""
    return group.size() if comm_ops.get_gradient_division() else 1


def with_gradients() -> AbstractContextManager[object]:
    """For work that a result defers and then keeps. A first read under no_grad must not cut it from the graph."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(False)  # which also enables gradients


def outside_checkpoints() -> saved_tensors_hooks:
    """Keeps what autograd saves from an activation checkpoint. Ranks save different tensors in a lookup, so they would
    start to recompute, and with that their collectives, at different points of backward."""
    return saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def whenever_read(result: Any) -> Any:
    """Gives a cast or a slice of an exchange's result one place in backward, however early a rank has read it."""
    node = getattr(result, "grad_fn", None)
    while node is not None and not compat.runs_as_soon_as_ready(node):
        compat.run_as_soon_as_ready(node, _BEFORE_ANY_EXCHANGE)
        node = node.next_functions[0][0]
    return result


class LazyResult(LazyAwaitable):
    """Mixin for a collection's result. torch.compile does not look inside, and `result[key]` keeps its gradient."""

    @torch.compiler.disable
    def wait(self) -> Any:
        return self._wait_impl() if not self.callbacks else super().wait()

    def __getitem__(self, key: str) -> LazyAwaitable:
        return _LazyItem(self, key)


class _LazyItem(GetItemLazyAwaitable):
    @torch.compiler.disable
    def wait(self) -> Any:
        with with_gradients():
            return whenever_read(super().wait())

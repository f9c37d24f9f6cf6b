"""TorchRec's conventions that the input dist and the output dist both follow."""

from typing import Any

import torch.distributed as dist
from torchrec.distributed import comm_ops
from torchrec.distributed.types import Awaitable


class BareAwaitable(Awaitable):
    """An awaitable without callbacks. It skips TorchRec's `wait`, whose profiler record is slow even when unused."""

    def wait(self) -> Any:
        return self._wait_impl()


def gradient_divisor(group: dist.ProcessGroup) -> int:
    """What turns the sum of the ranks' gradients into the gradient of their mean loss, if TorchRec is set to."""
    return group.size() if comm_ops.get_gradient_division() else 1

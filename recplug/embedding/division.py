"""TorchRec's gradient division."""

import torch.distributed as dist
from torchrec.distributed import comm_ops


def gradient_divisor(group: dist.ProcessGroup) -> int:
    """What turns the sum of the ranks' gradients into the gradient of their mean loss, if TorchRec is set to."""
    return group.size() if comm_ops.get_gradient_division() else 1

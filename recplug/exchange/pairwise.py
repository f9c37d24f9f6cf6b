"""An all-to-all as a receive and a send for each peer, for CPU tensors on gloo.

gloo's own often uses a link one way at a time. With every receive posted before any send, both directions run at once.
"""

import weakref

import torch
import torch.distributed as dist

# Below this many bytes between two ranks, the calls for each peer take longer than they save.
SMALLEST_MESSAGE = 2**17
_TAG = 0x7EC9_1065  # apart from those that a program would choose for its own sends


def is_available(group: dist.ProcessGroup, device: torch.device) -> bool:
    """gloo's send and receive take host pointers."""
    return device.type == "cpu" and "cpu:gloo" in dist.get_backend_config(group).split(",")


class PairwiseAllToAll:
    """It starts at once. The splits count elements for each peer, and are 0 for this rank."""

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

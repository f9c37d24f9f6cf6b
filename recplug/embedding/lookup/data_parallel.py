"""Data-parallel tables. Each rank looks up its own replica, and all take one step in the rows that any has read."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn

from recplug.embedding.lookup.gradients import RowGradient
from recplug.embedding.lookup.tbe import Tbe


def sum_over_ranks(tbe: Tbe, gradient: RowGradient, group: dist.ProcessGroup) -> RowGradient:
    """The same bits on every rank. It is a sum, since the exchange has divided by the world size already."""
    if group.size() == 1:
        return gradient
    dense = gradient.values.new_zeros(int(tbe.row_bounds[-1]), tbe.width + 1)  # the last column marks the rows read
    dense[gradient.rows, :-1], dense[gradient.rows, -1] = gradient.values, 1
    dist.all_reduce(dense, group=group)
    rows = dense[:, -1].nonzero().squeeze(1)
    return RowGradient(rows, dense[rows, :-1])


class ReplicatedLookup(nn.Module):
    """Replaces the DistributedDataParallel around TorchRec's dense lookup, whose all-reduce would end too late."""

    def __init__(self, lookup: Any) -> None:
        super().__init__()
        self.module = lookup

    def named_parameters_by_table(self) -> Iterator[tuple[str, nn.Parameter]]:
        """TorchRec 1.8 looks inside any wrapper for these, and 1.9 only inside its own."""
        return self.module.named_parameters_by_table()

    def flush(self) -> None:
        """TorchRec calls this before it saves. A replica has no cache to flush."""

    def purge(self) -> None:
        """TorchRec calls this before it loads."""

"""Data-parallel tables. Each rank looks up its own replica, and all take one step in the rows that any has read."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from recplug.embedding.lookup import gradients
from recplug.embedding.lookup.gradients import RowGradient
from recplug.embedding.lookup.tbe import Tbe
from recplug.exchange.message import Message
from recplug.utils import segments

# Tables of up to this many values together are all-reduced whole, since three more collectives would take longer.
SMALL_VALUES = 2**14


def sum_over_ranks(tbe: Tbe, gradient: RowGradient, group: dist.ProcessGroup) -> RowGradient:
    """The same bits on every rank. It is a sum, since the exchange has divided by the world size already.

    Each row goes to one rank, which sums it and sends the sum to all. That is an all-reduce without the rows that no
    rank has read, so it never sends more than one would, but for the rows' numbers.
    """
    ranks, rows = group.size(), int(tbe.row_bounds[-1])
    if ranks == 1:
        return gradient
    if rows * tbe.width <= SMALL_VALUES:
        return _all_reduced(gradient, rows, group)
    bounds, order = segments.group(gradient.rows % ranks, ranks)
    received = _sent(_as_words(gradient, tbe.index_type)[order], bounds.diff(), group)
    sums = _as_words(gradients.summed(*_from_words(received, tbe)), tbe.index_type)
    found, values = _from_words(_sent(sums.repeat(ranks, 1), bounds.new_full((ranks,), len(sums)), group), tbe)
    found, order = found.sort()
    return RowGradient(found, values[order])


def _as_words(gradient: RowGradient, index_type: torch.dtype) -> torch.Tensor:
    """[rows, words] int32: each row's values, and then its number."""
    numbers = gradient.rows.to(index_type).view(-1, 1).view(torch.int32)
    return torch.cat([gradient.values.view(torch.int32), numbers], dim=1)


def _from_words(words: torch.Tensor, tbe: Tbe) -> tuple[torch.Tensor, torch.Tensor]:
    numbers = words[:, tbe.width :].clone(memory_format=torch.contiguous_format).view(tbe.index_type)
    return numbers.flatten().long(), words[:, : tbe.width].view(torch.float32)


def _sent(words: torch.Tensor, counts: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Sends each rank its count of the rows, and returns those that arrive."""
    each, width = [1] * group.size(), words.size(1)
    arriving = Message(counts, each, each, group).wait()
    return (
        Message(words.flatten(), (counts * width).tolist(), (arriving * width).tolist(), group).wait().view(-1, width)
    )


def _all_reduced(gradient: RowGradient, rows: int, group: dist.ProcessGroup) -> RowGradient:
    dense = gradient.values.new_zeros(rows, gradient.values.size(1) + 1)  # the last column marks the rows read
    dense[gradient.rows, :-1], dense[gradient.rows, -1] = gradient.values, 1
    dist.all_reduce(dense, group=group)
    read = dense[:, -1].nonzero().squeeze(1)
    return RowGradient(read, dense[read, :-1])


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

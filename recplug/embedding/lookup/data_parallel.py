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
from recplug.exchange.waits import waiting_for_ranks
from recplug.utils import segments
from recplug.utils.arrays import Ints

# Tables of up to this many values together are all-reduced whole, since more collectives would take longer.
SMALL_VALUES = 2**14


def sum_over_ranks(tbe: Tbe, gradient: RowGradient, group: dist.ProcessGroup) -> RowGradient:
    """The same bits on every rank. It is a sum, since the exchange has divided by the world size already.

    Each row goes with its number to one rank, which sums it and sends the sum to all. Where so many rows were read that
    this could send more than an all-reduce of the whole tables, the ranks take that all-reduce.
    """
    ranks, rows, width = group.size(), int(tbe.row_bounds[-1]), sent_width(tbe)
    if ranks == 1:
        return gradient
    gradient, total = RowGradient(gradient.rows, gradient.values[:, :width]), None
    if rows * width > SMALL_VALUES:
        bounds, order = segments.group(gradient.rows % ranks, ranks)
        counts, arriving, read = _counts(bounds.diff(), group)
        if (read / ranks + min(read, rows)) * (4 * width + tbe.index_type.itemsize) < 2 * rows * (4 * width + 1):
            received = _sent(_as_words(gradient, tbe.index_type)[order], counts, arriving, group)
            sums = _as_words(gradients.summed(*_from_words(received, tbe)), tbe.index_type)
            counts, arriving, _ = _counts(bounds.new_full((ranks,), len(sums)), group)
            found, values = _from_words(_sent(sums.repeat(ranks, 1), counts, arriving, group), tbe)
            found, order = found.sort()
            total = RowGradient(found, values[order])
    found, values = total or _all_reduced(gradient, rows, group)
    return RowGradient(found, values if width == tbe.width else nn.functional.pad(values, (0, tbe.width - width)))


def sent_width(tbe: Tbe) -> int:
    """The columns without the TBE's padding."""
    return max(table.width for table in tbe.tables)


def _as_words(gradient: RowGradient, index_type: torch.dtype) -> torch.Tensor:
    """[rows, words] int32: each row's values, and then its number."""
    numbers = gradient.rows.to(index_type).view(-1, 1).view(torch.int32)
    return torch.cat([gradient.values.view(torch.int32), numbers], dim=1)


def _from_words(words: torch.Tensor, tbe: Tbe) -> tuple[torch.Tensor, torch.Tensor]:
    numbers = words[:, sent_width(tbe) :].clone(memory_format=torch.contiguous_format).view(tbe.index_type)
    return numbers.flatten().long(), words[:, : sent_width(tbe)].view(torch.float32)


def _counts(counts: torch.Tensor, group: dist.ProcessGroup) -> tuple[Ints, Ints, int]:
    """The rows that go to each rank, those that will come from each, and those that all ranks send together."""
    sent, each = torch.stack([counts, counts.sum().expand_as(counts)], dim=1), [2] * group.size()
    both = torch.cat([sent, Message(sent.flatten(), each, each, group).wait().view(-1, 2)], dim=1).cpu().numpy()
    return both[:, 0], both[:, 2], int(both[:, 3].sum())


def _sent(words: torch.Tensor, counts: Ints, arriving: Ints, group: dist.ProcessGroup) -> torch.Tensor:
    width = words.size(1)
    message = Message(words.flatten(), (counts * width).tolist(), (arriving * width).tolist(), group)
    return message.wait().view(-1, width)


def _all_reduced(gradient: RowGradient, rows: int, group: dist.ProcessGroup) -> RowGradient:
    dense = gradient.values.new_zeros(rows, gradient.values.size(1)).index_copy_(0, gradient.rows, gradient.values)
    is_read = dense.new_zeros(rows, dtype=torch.uint8).index_fill_(0, gradient.rows, 1)
    marking = dist.all_reduce(is_read, dist.ReduceOp.MAX, group, async_op=True)
    with waiting_for_ranks:
        dist.all_reduce(dense, group=group)
        marking.wait()
    read = is_read.nonzero().squeeze(1)
    return RowGradient(read, dense[read])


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

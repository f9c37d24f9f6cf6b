"""A TBE's gradient: the arithmetic on it in plain torch, its accumulation, and its sum over replicas.

It has two forms, `BagGradient` and `RowGradient`, whose memory grows with the rows read and not with the tables.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import nn

from recplug.embedding.lookup.tbe import BagGradient, NumbaTbe, Tbe, TbeInput
from recplug.exchange.dense_gradients import ring_bytes
from recplug.exchange.message import Message
from recplug.kernels import segments
from recplug.utils import compat, devices
from recplug.utils.arrays import Ints, on_device, starts_of
from recplug.utils.profiling import phase

_SHORTEST_PIECE = 64
# Replicas of up to this many values together are all-reduced whole, since more collectives would take longer.
SMALL_VALUES = 2**14


class RowGradient(NamedTuple):
    """The summed gradient of each row that was read, in a TBE whose tables have one width."""

    rows: torch.Tensor  # [n] int64, with the TBE's tables laid end to end; ascending, unless it is stacked
    values: torch.Tensor  # [n, padded width] fp32

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in self:
            tensor.record_stream(stream)


Gradient = TypeVar("Gradient", BagGradient, RowGradient)


def by_row(tbe: Tbe, gradients: Sequence[BagGradient | RowGradient]) -> RowGradient:
    """The sum of the gradients."""
    parts = [each if isinstance(each, RowGradient) else _rows_of(tbe, each) for each in gradients]
    if len(parts) == 1:
        return parts[0]
    rows, values = (torch.cat(each) for each in zip(*parts, strict=True))
    return _summed_by_row(rows, values)


def _rows_of(tbe: Tbe, gradient: BagGradient) -> RowGradient:
    bags = gradient.bags
    if isinstance(tbe, NumbaTbe):
        return RowGradient(*tbe.sum_by_row(bags, gradient.values))
    sources, factors = None, bags.weights
    if tbe.pooled:
        sources, lengths = _sources(tbe, bags)
        factors = lengths.reciprocal() if tbe.mean else factors
    return _summed_by_row(_rows(tbe, bags), gradient.values.view(-1, tbe.width), sources, factors)


def _rows(tbe: Tbe, bags: TbeInput) -> torch.Tensor:
    return segments.shifted(bags.ids, tbe.row_bounds[tbe.table_of_feature], bags.id_counts)


def _sources(tbe: Tbe, bags: TbeInput) -> tuple[torch.Tensor, torch.Tensor]:
    """For each id, its bag's row in the pooled gradient seen as [rows * features, width], and that bag's length."""
    features, lengths = len(tbe.columns), bags.offsets.diff().long()
    bag = segments.repeated(torch.arange(len(lengths), device=tbe.device), lengths, len(bags.ids))
    rows = len(lengths) // features
    return bag % rows * features + bag // rows if tbe.side_by_side else bag, lengths[bag]


def _summed_by_row(
    rows: torch.Tensor, values: torch.Tensor, sources: torch.Tensor | None = None, factors: torch.Tensor | None = None
) -> RowGradient:
    """Adds `factors[i] * values[sources[i]]` to row `rows[i]`, in a fixed order, without a copy for each `i`."""
    in_order, order = rows.sort(stable=True)
    distinct, counts = in_order.unique_consecutive(return_counts=True)
    starts = cuts = segments.offsets(counts)[:-1]
    if devices.kernels_for(rows.device) != "numba":  # a warp sums a whole bag, so a hot row's is cut into pieces
        piece = max(math.isqrt(len(rows)), _SHORTEST_PIECE)
        cuts = torch.cat([starts, torch.arange(0, len(rows), piece, device=rows.device)]).sort().values
    sums = torch.nn.functional.embedding_bag(
        order if sources is None else sources[order],
        values,
        cuts,
        mode="sum",
        per_sample_weights=None if factors is None else factors.detach()[order],
    )
    if cuts is not starts:
        pieces = torch.arange(len(cuts), device=rows.device)
        sums = torch.nn.functional.embedding_bag(pieces, sums, torch.searchsorted(cuts, starts), mode="sum")
    return RowGradient(distinct, sums)


def of_weights(tbe: Tbe, gradient: BagGradient) -> torch.Tensor:
    """The gradient of the per-sample weights, [ids]: each id's row, dotted with the gradient of its bag."""
    rows = _rows(tbe, gradient.bags)
    tbe.kernel.flush()
    table = compat.tbe_storage(tbe.module).detach().view(-1, tbe.width)
    if table.dtype != torch.float32:
        distinct, rows = rows.unique(return_inverse=True)
        table = table[distinct].float()
    return compat.row_dots(gradient.values.view(-1, tbe.width), _sources(tbe, gradient.bags)[0], table, rows)


def without_empty_bags(tbe: Tbe, gradient: BagGradient) -> torch.Tensor:
    """The gradient's values, in which those of empty bags become 0."""
    if tbe.pooled:
        empty = gradient.bags.offsets.diff()[:, None] == 0
        if tbe.side_by_side:
            empty = empty.view(len(tbe.columns), -1).T[:, tbe.feature_of_column]
        gradient.values.masked_fill_(empty, 0)
    return gradient.values


def without_rows(tbe: Tbe, gradient: Gradient, rows: torch.Tensor) -> Gradient:
    """The gradient of a TBE that sums, as if it had never read these rows of its tables laid end to end."""
    if isinstance(gradient, RowGradient):
        keep = ~torch.isin(gradient.rows, rows)
        return RowGradient(gradient.rows[keep], gradient.values[keep])
    bags, keep = gradient.bags, ~torch.isin(_rows(tbe, gradient.bags), rows)
    ids, id_counts = bags.ids[keep], segments.sums(keep.int(), bags.id_counts)
    if not tbe.pooled and not tbe.stacked:
        return BagGradient(tbe.as_sequence(ids, id_counts), gradient.values[keep])
    offsets = segments.offsets(keep)[bags.offsets].to(tbe.index_type)
    weights = None if bags.weights is None else bags.weights[keep]
    return BagGradient(TbeInput(ids, offsets, weights, id_counts, bags.bag_counts), gradient.values)


def of_tables(tbe: Tbe, gradient: Gradient, tables: NDArray[np.bool_]) -> Gradient:
    """The part of the gradient that belongs to the marked ones of the TBE's tables."""
    if isinstance(gradient, BagGradient):
        return joined(tbe, [gradient], tables[tbe.table_of_feature])
    table_of_row = torch.bucketize(gradient.rows, on_device(tbe.row_bounds[1:], tbe.device), right=True)
    keep = on_device(tables.astype(np.int64), tbe.device)[table_of_row] > 0
    return RowGradient(gradient.rows[keep], gradient.values[keep])


def joined(tbe: Tbe, gradients: Sequence[BagGradient], features: NDArray[np.bool_]) -> BagGradient:
    """Several lookups as one, which has only the ids of the marked features."""
    if len(gradients) == 1 and False not in features:
        return gradients[0]
    lookups, values = [each.bags for each in gradients], torch.cat([each.values for each in gradients])
    order, id_counts = _by_feature([each.id_counts for each in lookups], features, tbe.device)
    ids, weights = torch.cat([each.ids for each in lookups])[order], None
    if lookups[0].weights is not None:
        weights = torch.cat([each.weights.detach() for each in lookups if each.weights is not None])[order]
    if not tbe.pooled and not tbe.stacked:
        return BagGradient(tbe.as_sequence(ids, id_counts), values[order])
    # Side by side, a feature that is left out keeps its bags, which become empty.
    bags, bag_counts = _by_feature([each.bag_counts for each in lookups], features | tbe.side_by_side, tbe.device)
    lengths = torch.cat([each.offsets.diff() for each in lookups])[bags]
    offsets = tbe.offsets_of(lengths * segments.spread(features.astype(np.int64), bag_counts, tbe.device))
    return BagGradient(
        TbeInput(ids, offsets, weights, id_counts, bag_counts), values if tbe.side_by_side else values[bags]
    )


def _by_feature(counts: Sequence[Ints], features: NDArray[np.bool_], device: torch.device) -> tuple[torch.Tensor, Ints]:
    """The order that brings together each marked feature's elements from all lookups, and each feature's number."""
    table = np.stack(counts)  # [lookups, features]
    starts, kept = starts_of(table.ravel()).reshape(table.shape).T, (table * features).T
    return segments.positions(starts.ravel(), kept.ravel(), device), kept.sum(axis=1)


class Accumulator:
    """Holds a TBE's gradient between backward and the step.

    One backward's gradient is kept as it came, which costs no pass. From the second on, they are summed by row.
    """

    def __init__(self, tbe: Tbe, group: dist.ProcessGroup) -> None:
        self._tbe, self._group = tbe, group
        self.replica_bytes = 0  # sent to other ranks
        self._own: BagGradient | RowGradient | None = None
        self._summed: RowGradient | None = None  # what `by_row` gave out, which for a replica is over all ranks
        self._stream: torch.Stream | None = None  # on which they were last used

    def add(self, gradient: BagGradient) -> None:
        tbe = self._tbe
        self._take_over()
        if self._own is None:
            self._own = gradient
        elif tbe.settings.row_width:
            self._own = by_row(tbe, [self._own, gradient])
        else:  # tables of several widths, which wait only for the end of a backward
            assert isinstance(self._own, BagGradient)
            self._own = joined(tbe, [self._own, gradient], np.ones(len(tbe.columns), bool))

    def by_row(self) -> RowGradient | None:
        """The whole gradient, which the caller may scale in place. For data-parallel tables it is a collective."""
        self._take_over()
        if self._own is not None:
            new, self._own = by_row(self._tbe, [self._own]), None
            if self._tbe.settings.replicated:
                new, sent_bytes = sum_over_ranks(self._tbe, new, self._group)
                self.replica_bytes += sent_bytes
            self._summed = new if self._summed is None else by_row(self._tbe, [self._summed, new])
        return self._summed

    def take(self) -> BagGradient | RowGradient | None:
        """The whole gradient in the cheapest form that a step can use. It is forgotten here."""
        settings = self._tbe.settings
        self._take_over()
        as_it_came = self._summed is None and not settings.replicated and settings.max_gradient is None
        gradient = self._own if as_it_came else self.by_row()
        self.clear()
        return gradient

    def _take_over(self) -> None:
        """A pipeline may run backward on another stream than the optimizer's step."""
        devices.take_over(filter(None, (self._own, self._summed)), self._stream, self._tbe.device)
        self._stream = devices.current_stream(self._tbe.device)

    def clear(self) -> None:
        self._own = self._summed = None

    def forget(self, rows: torch.Tensor) -> None:
        """Forgets the gradient of these rows of the TBE's tables, laid end to end."""
        own: Any = self._own
        self._own = own and without_rows(self._tbe, own, rows)
        self._summed = self._summed and without_rows(self._tbe, self._summed, rows)

    def keep_only(self, tables: NDArray[np.bool_]) -> None:
        """Forgets the gradient of all but the marked ones of the TBE's tables."""
        self._take_over()
        own: Any = self._own
        self._own = own and of_tables(self._tbe, own, tables)
        self._summed = self._summed and of_tables(self._tbe, self._summed, tables)


def sum_over_ranks(tbe: Tbe, gradient: RowGradient, group: dist.ProcessGroup) -> tuple[RowGradient, int]:
    """The gradient of data-parallel tables, with the same bits on every rank, and the bytes that this rank sent.

    The exchange has divided it already. Each row goes with its number to one rank, which sums it and sends the sum to
    all. Where that could send more than an all-reduce of the whole tables, the ranks take that all-reduce.
    """
    ranks, rows, width = group.size(), int(tbe.row_bounds[-1]), sent_width(tbe)
    if ranks == 1:
        return gradient, 0
    sent_bytes = ring_bytes(rows * (4 * width + 1), ranks)
    gradient, total = RowGradient(gradient.rows, gradient.values[:, :width]), None
    if rows * width > SMALL_VALUES:
        bounds, order = segments.group(gradient.rows % ranks, ranks)
        counts, arriving, read = _counts(bounds.diff(), group)
        if (read / ranks + min(read, rows)) * (4 * width + tbe.index_type.itemsize) < 2 * rows * (4 * width + 1):
            received = _sent(_as_words(gradient, tbe.index_type)[order], counts, arriving, group)
            sums = _as_words(_summed_by_row(*_from_words(received, tbe)), tbe.index_type)
            sent_bytes = 4 * sums.size(1) * int(counts.sum() - counts[group.rank()] + len(sums) * (ranks - 1))
            counts, arriving, _ = _counts(bounds.new_full((ranks,), len(sums)), group)
            found, values = _from_words(_sent(sums.repeat(ranks, 1), counts, arriving, group), tbe)
            found, order = found.sort()
            total = RowGradient(found, values[order])
    found, values = total or _all_reduced(gradient, rows, group)
    values = values if width == tbe.width else nn.functional.pad(values, (0, tbe.width - width))
    return RowGradient(found, values), sent_bytes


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
    arriving = Message(sent.flatten(), each, each, group, waits_in="wait_replicas").wait()
    both = torch.cat([sent, arriving.view(-1, 2)], dim=1).cpu().numpy()
    return both[:, 0], both[:, 2], int(both[:, 3].sum())


def _sent(words: torch.Tensor, counts: Ints, arriving: Ints, group: dist.ProcessGroup) -> torch.Tensor:
    width = words.size(1)
    message = Message(
        words.flatten(), (counts * width).tolist(), (arriving * width).tolist(), group, waits_in="wait_replicas"
    )
    return message.wait().view(-1, width)


def _all_reduced(gradient: RowGradient, rows: int, group: dist.ProcessGroup) -> RowGradient:
    dense = gradient.values.new_zeros(rows, gradient.values.size(1)).index_copy_(0, gradient.rows, gradient.values)
    is_read = dense.new_zeros(rows, dtype=torch.uint8).index_fill_(0, gradient.rows, 1)
    marking = dist.all_reduce(is_read, dist.ReduceOp.MAX, group, async_op=True)
    with phase("wait_replicas"):
        dist.all_reduce(dense, group=group)
        marking.wait()
    read = is_read.nonzero().squeeze(1)
    return RowGradient(read, dense[read])

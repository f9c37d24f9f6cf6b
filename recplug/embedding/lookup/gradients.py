"""The two forms of a TBE's gradient, and the arithmetic on them in plain torch. Neither is as large as the tables."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.embedding.lookup.cpu.stacked_tbe import StackedTbe
from recplug.embedding.lookup.tbe import Tbe, TbeInput
from recplug.utils import compat, devices, segments
from recplug.utils.arrays import Ints, on_device, starts_of

_SHORTEST_PIECE = 64


class BagGradient(NamedTuple):
    """The gradient of one lookup's output. Where a bag is empty, its values may be anything."""

    bags: TbeInput
    values: torch.Tensor  # fp32, in the shape of the TBE's output
    graph: Any = None  # what the updater kept of that lookup

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in (self.bags.ids, self.bags.offsets, self.bags.weights, self.values):
            if tensor is not None:
                tensor.record_stream(stream)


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
    return summed(rows, values)


def _rows_of(tbe: Tbe, gradient: BagGradient) -> RowGradient:
    bags = gradient.bags
    if isinstance(tbe, StackedTbe):
        return RowGradient(*tbe.sum_by_row(bags, gradient.values))
    sources, factors = None, bags.weights
    if tbe.pooled:
        sources, lengths = _sources(tbe, bags)
        factors = lengths.reciprocal() if tbe.mean else factors
    return summed(_rows(tbe, bags), gradient.values.view(-1, tbe.width), sources, factors)


def _rows(tbe: Tbe, bags: TbeInput) -> torch.Tensor:
    return segments.shifted(bags.ids, tbe.row_bounds[tbe.table_of_feature], bags.id_counts)


def _sources(tbe: Tbe, bags: TbeInput) -> tuple[torch.Tensor, torch.Tensor]:
    """For each id, its bag's row in the pooled gradient seen as [rows * features, width], and that bag's length."""
    features, lengths = len(tbe.columns), bags.offsets.diff().long()
    bag = segments.repeated(torch.arange(len(lengths), device=tbe.device), lengths, len(bags.ids))
    rows = len(lengths) // features
    return bag % rows * features + bag // rows if tbe.side_by_side else bag, lengths[bag]


def summed(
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
    if len(gradients) == 1 and features.all():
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

"""The two forms of a TBE's gradient, and the arithmetic on them in plain torch. Neither is as large as the tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.embedding.lookup.tbe import Tbe, TbeInput
from recplug.utils import compat, segments
from recplug.utils.arrays import starts_of


class BagGradient(NamedTuple):
    """The gradient of one lookup's output. Where a bag is empty, its values may be anything."""

    bags: TbeInput
    values: torch.Tensor  # fp32, in the shape of the TBE's output
    graph: Any = None  # what the updater kept of that lookup


class RowGradient(NamedTuple):
    """The summed gradient of each row that was read, in a TBE whose tables have one width."""

    rows: torch.Tensor  # [n] int64, ascending, with the TBE's tables laid end to end
    values: torch.Tensor  # [n, padded width] fp32


def by_row(tbe: Tbe, gradients: Sequence[BagGradient | RowGradient]) -> RowGradient:
    """The sum of the gradients."""
    parts = [each if isinstance(each, RowGradient) else _rows_of(tbe, each) for each in gradients]
    if len(parts) == 1:
        return parts[0]
    rows, values = (torch.cat(each) for each in zip(*parts, strict=True))
    return _summed(rows, values, None, None)


def _rows_of(tbe: Tbe, gradient: BagGradient) -> RowGradient:
    bags = gradient.bags
    sources, factors = None, bags.weights
    if tbe.pooled:
        sources, lengths = _sources(tbe, bags)
        factors = lengths.reciprocal() if tbe.mean else factors
    return _summed(_rows(tbe, bags), gradient.values.view(-1, tbe.width), sources, factors)


def _rows(tbe: Tbe, bags: TbeInput) -> torch.Tensor:
    return bags.ids + segments.spread(tbe.row_bounds[tbe.table_of_feature], bags.id_counts, tbe.device)


def _sources(tbe: Tbe, bags: TbeInput) -> tuple[torch.Tensor, torch.Tensor]:
    """For each id, its bag's row in the pooled gradient seen as [rows * features, width], and that bag's length."""
    features, lengths = len(tbe.columns), bags.offsets.diff().long()
    bag = torch.repeat_interleave(lengths, output_size=len(bags.ids))
    rows = len(lengths) // features
    return bag % rows * features + bag // rows, lengths[bag]


def _summed(
    rows: torch.Tensor, values: torch.Tensor, sources: torch.Tensor | None, factors: torch.Tensor | None
) -> RowGradient:
    """Adds `factors[i] * values[sources[i]]` to row `rows[i]`, in the order of `i`, without a copy for each `i`."""
    in_order, order = rows.sort(stable=True)
    distinct, counts = in_order.unique_consecutive(return_counts=True)
    sums = torch.nn.functional.embedding_bag(
        order if sources is None else sources[order],
        values,
        segments.offsets(counts)[:-1],
        mode="sum",
        per_sample_weights=None if factors is None else factors.detach()[order],
    )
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
        empty = gradient.bags.offsets.diff().view(len(tbe.columns), -1).T == 0
        gradient.values.masked_fill_(empty[:, tbe.feature_of_column], 0)
    return gradient.values


def joined(tbe: Tbe, gradients: Sequence[BagGradient], features: NDArray[np.bool_]) -> BagGradient:
    """Several lookups as one, which has only the ids of the marked features."""
    if len(gradients) == 1 and features.all():
        return gradients[0]
    counts = np.stack([each.bags.id_counts for each in gradients])  # [lookups, features]
    starts, counts = starts_of(counts.ravel()).reshape(counts.shape).T, (counts * features).T
    order = segments.positions(starts.ravel(), counts.ravel(), tbe.device)
    ids, values = torch.cat([each.bags.ids for each in gradients])[order], torch.cat([e.values for e in gradients])
    if not tbe.pooled:
        return BagGradient(tbe.as_sequence(ids, counts.sum(axis=1)), values[order])
    lengths = torch.cat([each.bags.offsets.diff().view(len(features), -1) for each in gradients], dim=1)
    offsets = tbe.offsets_of((lengths * torch.from_numpy(features).to(tbe.device)[:, None]).flatten())
    weights = [each.bags.weights.detach() for each in gradients if each.bags.weights is not None]
    return BagGradient(
        TbeInput(ids, offsets, torch.cat(weights)[order] if weights else None, counts.sum(axis=1)), values
    )

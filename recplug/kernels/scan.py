"""One pass over a batch, which says whether anything in it is wrong, and puts its features in the outputs' order."""

from typing import NamedTuple

import torch

from recplug.kernels import segments
from recplug.kernels.bags import Bags
from recplug.kernels.cpu import scan as cpu
from recplug.utils import devices
from recplug.utils.arrays import INT32_MAX, Ints, ints


class Scan(NamedTuple):
    bags: Bags | None  # a run for each output; None if the lengths do not describe the ids
    bad_ids: bool  # whether any of their ids is outside its table
    bad_weights: bool  # whether any of their weights is not finite


def scan(
    lengths: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor | None, bag_counts: Ints, keys: Ints, rows: Ints
) -> Scan:
    """It counts the ids itself, since a batch's cached offsets could be stale.

    Args:
        lengths: [bags] int32 or int64, key by key.
        ids: [ids] int32 or int64.
        weights: [ids] float32.
        bag_counts: Each key's number of bags.
        keys: Each output's key.
        rows: The rows of each output's table.
    """
    kernels = devices.kernels_for(ids.device)
    if kernels == "triton":
        from recplug.kernels.cuda import scan as cuda

        return Scan(*cuda.scan(lengths, ids, weights, bag_counts, keys, rows))
    bags, bad_ids = (cpu.scan if kernels == "numba" else _in_torch)(lengths, ids, weights, bag_counts, keys, rows)
    weights = bags.weights if bags else None
    # The sum is the quick test, but it can also overflow.
    return Scan(bags, bad_ids, not (weights is None or weights.sum().isfinite() or weights.isfinite().all()))


def _in_torch(
    lengths: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor | None, bag_counts: Ints, keys: Ints, rows: Ints
) -> tuple[Bags | None, bool]:
    if not segments.all_below(lengths, ints([len(lengths)]), ints([min(len(ids), INT32_MAX) + 1])):
        return None, False
    id_counts = segments.sums(lengths, bag_counts)
    if id_counts.sum() != len(ids):
        return None, False
    bags = Bags(lengths, ids, weights, bag_counts, id_counts).of_runs(keys)
    return bags, not segments.all_below(bags.ids, bags.id_counts, rows)

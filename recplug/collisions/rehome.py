"""Moves a managed table's ids, with their rows, to the ranks that own them now.

It starts from a table that was cut by position: each rank has some of the slots and its own range of the old rows.
"""

import logging
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recplug.collisions.owners import owners
from recplug.collisions.slots import EMPTY, Slots
from recplug.utils import compat, distributed

logger = logging.getLogger("recplug")

BLOCK_VALUES = 1 << 24  # about the most that a rank sends at once, unless one column has more


class _Peers:
    """The ranks of a table's shards. Without a group, that is this process alone."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank: int = 0 if group is None else group.rank()
        self.count: int = 1 if group is None else group.size()

    def gather(self, value: Any) -> list[Any]:
        return [value] if self.count == 1 else distributed.gather(value, self.group)

    def each(self, work: Any) -> Any:
        return work() if self.count == 1 else distributed.all_or_none(work, self.group)

    def route(self, ranks: Tensor) -> tuple[Tensor, list[int], list[int]]:
        """The order in which to send items to `ranks`, and how many go to each rank and come from it."""
        sent, ones = ranks.bincount(minlength=self.count), [1] * self.count
        return ranks.argsort(stable=True), sent.tolist(), self.exchange(sent, ones, ones).tolist()

    def exchange(self, items: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self.count == 1:
            return items
        outgoing = items.to(distributed.collective_device(self.group)).contiguous()
        incoming = outgoing.new_empty(sum(received), *items.shape[1:])
        dist.all_to_all_single(incoming, outgoing, received, sent, self.group)
        return incoming.to(items.device)


@torch.no_grad()
def rehome(module: MCHManagedCollisionModule, slots: Slots, tensors: Sequence[Tensor], group: Any) -> int:
    """Rewrites `slots` and `tensors`, and returns how many ids of the whole table found no room. It is a collective.

    `tensors` are this rank's [rows, columns] of the weights and of each optimizer state. Nothing moves if the slots
    were made for these shards.
    """
    peers, size = _Peers(group), len(slots.ids)
    bounds = torch.tensor([0, *peers.gather(size)]).cumsum(0).tolist()
    first, last = bounds[peers.rank], bounds[peers.rank + 1] - 1
    old_bounds = _saved_bounds(slots, first, bounds[-1], peers)
    slots.set_segments(bounds)

    entries = torch.stack(slots.columns(), 1)[slots.ids != EMPTY].cpu()  # id, row, metadata
    homes = owners(entries[:, 0], module.input_size(), module.buckets(), peers.count)
    at_home = (homes == peers.rank) & (entries[:, 1] >= first) & (entries[:, 1] < last)
    if all(peers.gather(old_bounds == bounds and bool(at_home.all()))):
        return 0

    order, sent, received = peers.route(homes)
    entries = _distinct(peers.exchange(entries[order], sent, received))
    unknown_row = _row_for_unknown_ids(entries[:, 1], old_bounds, peers)
    kept = entries[peers.each(lambda: _best(module, slots, entries[:, 2:]))]

    old_rows = torch.cat([kept[:, 1], torch.tensor([unknown_row])])
    rows = _rows_of_slots(kept[:, 1] - first, size)
    new_rows = torch.cat([rows[: len(kept)], rows[-1:]]) + first
    moved = old_rows != new_rows
    _fetch(tensors, old_rows[moved], new_rows[moved], bounds, peers)

    for column, values in zip(slots.columns(), kept.unbind(1), strict=True):
        column.zero_()[: len(kept)] = values
    slots.ids[len(kept) :] = EMPTY
    slots.rows.copy_(rows + first)
    return sum(peers.gather(len(entries) - len(kept)))


def warn_of_evictions(evicted: Mapping[str, int]) -> None:
    if counts := ", ".join(f"{count} from {table}" for table, count in evicted.items() if count):
        logger.warning(
            "Some ranks now own more ids than they have rows for, so the eviction policy has evicted ids: %s. All "
            "others keep their values. To keep every id, use as many ranks as before, or one.",
            counts,
        )


def _saved_bounds(slots: Slots, first: int, total: int, peers: _Peers) -> list[int]:
    """The row bounds of the shards that the slots were made for.

    TorchRec's own load onto fewer ranks keeps the old segments, so a segment counts only if it ends in a last slot.
    """
    ends = [end for end in slots.segments.tolist() if first < end <= first + len(slots.ids)]
    real = [end for end in ends if slots.ids[end - 1 - first] == EMPTY and slots.rows[end - 1 - first] == end - 1]
    return sorted({0, total}.union(*peers.gather(real)))


def _distinct(entries: Tensor) -> Tensor:
    """Sorted by id. An id comes twice only from unsharded modules that have seen other batches on each rank."""
    entries = entries[entries[:, 0].argsort(stable=True)]
    counts = entries[:, 0].unique_consecutive(return_counts=True)[1]
    return entries[counts.cumsum(0) - counts]


def _row_for_unknown_ids(old_rows: Tensor, old_bounds: list[int], peers: _Peers) -> int:
    """The last row of the old shard which had most of this rank's ids, or else most of its range of ids."""
    old_count, rank, count = len(old_bounds) - 1, peers.rank, peers.count
    ids = _shard_of(old_rows, old_bounds).bincount(minlength=old_count).tolist()
    ranges = pairwise(range(0, (old_count + 1) * count, count))
    overlaps = [min(stop, (rank + 1) * old_count) - max(start, rank * old_count) for start, stop in ranges]
    return max(zip(ids, overlaps, old_bounds[1:], strict=True))[2] - 1


def _shard_of(rows: Tensor, bounds: list[int]) -> Tensor:
    return torch.bucketize(rows.contiguous(), torch.tensor(bounds[1:]), right=True)


def _best(module: MCHManagedCollisionModule, slots: Slots, metadata: Tensor) -> Tensor:
    """The entries that stay, in order. The first fill the shard, and the policy weighs the others as new ids."""
    capacity, kept = len(slots.ids) - 1, torch.arange(min(len(metadata), len(slots.ids)))
    if len(metadata) <= capacity:
        return kept
    policy, columns = compat.eviction_policy(module), dict(zip(slots.metadata, metadata.unbind(1), strict=True))
    order = torch.arange(len(metadata) - capacity)
    present = {name: torch.cat([values[:capacity], values.new_zeros(1)]) for name, values in columns.items()}
    new = {each.metadata_name: torch.zeros_like(order) for each in policy.metadata_info}
    new |= {name: values[capacity:].clone() for name, values in columns.items()}
    counts, matches = new.get("counts", torch.ones_like(order)), torch.zeros_like(order, dtype=torch.bool)
    evicted, admitted = policy.update_metadata_and_generate_eviction_scores(
        int(slots.steps), capacity + 1, order, counts, matches, order[:0], present, new
    )
    kept[evicted] = admitted + capacity
    return kept[:capacity].sort().values


def _rows_of_slots(old_rows: Tensor, size: int) -> Tensor:
    """All of a shard's rows, counted from its first: the ids', then the free ones. An id stays in its row if it can."""
    rows = torch.cat([old_rows, old_rows.new_full([size - len(old_rows)], -1)])
    stays, free = (rows >= 0) & (rows < size - 1), torch.ones(size, dtype=torch.bool)
    free[rows[stays]] = False
    rows[~stays] = free.nonzero()[:, 0]
    return rows


def _fetch(tensors: Sequence[Tensor], old_rows: Tensor, new_rows: Tensor, bounds: list[int], peers: _Peers) -> None:
    """A few columns at a time: all their old values are read before any is written, and the copies stay small."""
    order, asked, asking = peers.route(_shard_of(old_rows, bounds))
    sources = peers.exchange(old_rows[order], asked, asking) - bounds[peers.rank]
    targets = new_rows[order] - bounds[peers.rank]
    width = max(BLOCK_VALUES // bounds[1], 1)
    for tensor in tensors:
        for block in tensor.detach().split(width, 1):
            block[targets] = peers.exchange(block[sources], asking, asked)

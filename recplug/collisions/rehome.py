"""Moves a managed table's ids, with their rows, to the ranks that own them now.

It starts from a table that was cut by position: each rank has some of the slots and its own range of the old rows.
This is also the migration of tables that stock TorchRec or an earlier recplug has trained. Their ids lie by TorchRec's
rule, and each of their shards has trained a row for unknown ids of its own. `keep_ids` does the same for a
model that admitted ids before it was sharded.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recplug.collisions.dynamic import BaseDynamicIds
from recplug.collisions.id_map import COUNT, ID, STEP
from recplug.collisions.slots import EMPTY, CollisionTable, Slots, held, managed_tables, owners_by, signed, spread
from recplug.errors import ConfigError, InputError
from recplug.utils import compat, distributed

BLOCK_VALUES = 1 << 24  # about the most that a rank sends at once, unless one column has more
_DEFAULT_INPUT_SIZE = 2**63 - 1


class TooFewRows(InputError):
    rows: Mapping[str, int]  # that each table needs, by its name

    @classmethod
    def of(cls, rows: Mapping[str, int], ranks: int) -> "TooFewRows":
        needs = ", and ".join(f"managed table {name!r} needs {count} rows" for name, count in rows.items())
        error = cls(
            f"on {ranks} ranks, some would own more ids than they have rows for. To keep every id, {needs}. Use as "
            "many ranks as trained the model, or give it those rows, and load it with recplug.load_checkpoint(..., "
            "grow_tables=True) or `recplug train --init-from`"
        )
        error.rows = rows
        return error


class Peers:
    """The ranks of a table's shards. Without a group, that is this process alone."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank: int = 0 if group is None else group.rank()
        self.count: int = 1 if group is None else group.size()

    def gather(self, value: Any) -> list[Any]:
        return [value] if self.count == 1 else distributed.gather(value, self.group)

    def sum(self, counts: Tensor) -> Tensor:
        return torch.stack(self.gather(counts)).sum(0)

    def bounds(self, size: int) -> list[int]:
        """Those of all ranks' parts, laid end to end."""
        return torch.tensor([0, *self.gather(size)]).cumsum(0).tolist()

    def route(self, ranks: Tensor) -> tuple[Tensor, list[int], list[int]]:
        """The order in which to send items to `ranks`, and how many go to each rank and come from it."""
        sent, ones = ranks.bincount(minlength=self.count), [1] * self.count
        return ranks.argsort(stable=True), sent.tolist(), self.exchange(sent, ones, ones).tolist()

    def send(self, items: Tensor, ranks: Tensor) -> Tensor:
        """Sends each item to its rank, and returns those that came."""
        order, sent, received = self.route(ranks)
        return self.exchange(items[order], sent, received)

    def exchange(self, items: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self.count == 1:
            return items
        outgoing = items.to(distributed.collective_device(self.group)).contiguous()
        incoming = outgoing.new_empty(sum(received), *items.shape[1:])
        dist.all_to_all_single(incoming, outgoing, received, sent, self.group)
        return incoming.to(items.device)


def choose_rule(table: CollisionTable, ids: Tensor, segments: Tensor) -> tuple[bool, int]:
    """Whether the table spreads these ids, and 0 if they fit, or else the rows that they need. It is a collective.

    `ids` are the saved ones that fall to this shard's slots by position, and `segments` were saved with them.
    """
    peers, module = Peers(table.group), table.module
    bounds, ids = peers.bounds(len(ids)), ids[ids != EMPTY].cpu()
    counts = {
        spreads: peers.sum(owners_by(module, ids, peers.count, spreads).bincount(minlength=peers.count))
        for spreads in ([True, False] if table.may_spread else [False])
    }
    fitting = [spreads for spreads, each in counts.items() if (each < torch.tensor(bounds).diff()).all()]
    if not fitting:
        return False, max(int(counts[table.may_spread].max()) + 1, bounds[1]) * peers.count
    # A table trains on as it did if it was given a range of ids that shares them out well.
    was_given = module.input_size() != _DEFAULT_INPUT_SIZE and segments[: len(bounds)].tolist() == bounds
    is_even = 2 * peers.count * counts[False].min() > counts[False].sum()
    return fitting[-1] if was_given and is_even else fitting[0], 0


@torch.no_grad()
def rehome(table: CollisionTable, slots: Slots, tensors: Sequence[Tensor]) -> None:
    """Rewrites `slots` and `tensors`, or leaves them alone and refuses to lose an id. It is a collective.

    `tensors` are this rank's [rows, columns] of the weights and of each optimizer state. They may have more rows than
    the slots were made for. Nothing moves if the ids lie where they belong.
    """
    peers, size = Peers(table.group), len(slots.ids)
    bounds = peers.bounds(size)
    first, last = bounds[peers.rank], bounds[peers.rank + 1] - 1
    old_bounds = _saved_bounds(slots, first, peers)
    entries = torch.stack(slots.columns(), 1).cpu()  # id, row, metadata
    entries[max(old_bounds[-1] - first, 0) :, 0] = EMPTY
    spreads, needed = choose_rule(table, entries[:, 0], slots.segments)
    if needed:  # no InputError, which a script would take for one bad batch
        raise ConfigError(str(TooFewRows.of({table.name: needed}, peers.count)))
    slots.set_segments(signed(bounds, spreads))

    entries = entries[entries[:, 0] != EMPTY]
    homes = owners_by(table.module, entries[:, 0], peers.count, spreads)
    at_home = (homes == peers.rank) & (entries[:, 1] >= first) & (entries[:, 1] < last)
    if all(peers.gather(old_bounds == bounds and bool(at_home.all()))):
        return

    unknown = _rows_for_unknown_ids(tensors, entries[:, 1], old_bounds, first, peers)
    entries, rows = _move(entries, homes, tensors, bounds, peers)
    for tensor, values in zip(tensors, unknown, strict=True):
        tensor.detach()[-1].copy_(values)

    for column, values in zip(slots.columns(), entries.unbind(1), strict=True):
        column.zero_()[: len(entries)] = values
    slots.ids[len(entries) :] = EMPTY
    slots.rows.copy_(rows)


class SavedIds(NamedTuple):
    """This rank's part of the ids that a DynamicIds is to take, whoever owns them. All are on the host."""

    entries: Tensor  # [ids, 3]
    rows: Tensor  # [ids]: where their values lie in the whole table
    waiting: Tensor  # [ids, 3]

    @classmethod
    def of(cls, entries: Tensor, waiting: Tensor, first: int) -> "SavedIds":
        """From the buffers of a module, or a run of their rows that starts at `first`."""
        rows, waiting = entries[:, COUNT].nonzero()[:, 0], waiting.view(-1, 3)
        return cls(entries[rows], rows + first, waiting[waiting[:, COUNT] > 0])

    def rows_needed(self, table: CollisionTable) -> int:
        """0 if they fit. It is a collective."""
        peers = Peers(table.group)
        counts = peers.sum(spread(self.entries[:, ID], peers.count).bincount(minlength=peers.count))
        sizes = torch.tensor(peers.gather(table.module.rows))
        return 0 if (counts < sizes).all() else max(int(counts.max()) + 1, int(sizes[0])) * peers.count


@torch.no_grad()
def rehome_dynamic(table: CollisionTable, saved: SavedIds, tensors: Sequence[Tensor]) -> None:
    """As `rehome`, for a DynamicIds. Of more waiting ids than a rank has room for, it keeps those seen last."""
    peers, module = Peers(table.group), table.module
    if needed := saved.rows_needed(table):
        raise ConfigError(str(TooFewRows.of({table.name: needed}, peers.count)))
    bounds, entries = peers.bounds(module.rows), torch.cat([saved.entries, saved.rows[:, None]], 1)[:, [0, 3, 1, 2]]
    entries, rows = _move(entries, spread(entries[:, 0], peers.count), tensors, bounds, peers)
    module.entries.zero_()[rows[: len(entries)] - bounds[peers.rank]] = entries[:, [0, 2, 3]]
    for tensor in tensors:
        tensor.detach()[-1] = 0
    waiting = peers.send(saved.waiting, spread(saved.waiting[:, ID], peers.count))
    order = np.lexsort([waiting[:, column].numpy() for column in (ID, COUNT, STEP)])
    kept = waiting[torch.from_numpy(order).flip(0)[: len(module.waiting)]]
    module.waiting.zero_()[: len(kept)] = kept
    module.set_segments(signed(bounds, True))


def _move(
    entries: Tensor, homes: Tensor, tensors: Sequence[Tensor], bounds: list[int], peers: Peers
) -> tuple[Tensor, Tensor]:
    """Sends each entry, which starts with an id and its row, to its home, and moves that row's values.

    Returns this rank's entries, sorted by id, and all its rows: first theirs, and then the free ones.
    """
    first, end = bounds[peers.rank : peers.rank + 2]
    entries = peers.send(entries, homes)
    entries = entries[entries[:, 0].argsort(stable=True)]
    rows = _rows_of_slots(entries[:, 1] - first, end - first) + first
    moved = entries[:, 1] != rows[: len(entries)]
    _fetch(tensors, entries[moved, 1], rows[: len(entries)][moved], bounds, peers)
    return entries, rows


def weighed(row: Tensor, ids: Tensor) -> Tensor:
    """A shard's row for unknown ids times the [1] number of ids that the shard holds, followed by that number.

    The table's one row for unknown ids is the `mean_of` their sum. In float64, that of equal rows is the same row.
    """
    weight = ids.to(row.device, torch.float64).clamp(min=1e-30)  # shards count alike while all are empty
    return torch.cat([row.double() * weight, weight])


def mean_of(total: Tensor) -> Tensor:
    return total[:-1] / total[-1]


def _rows_for_unknown_ids(
    tensors: Sequence[Tensor], old_rows: Tensor, old_bounds: list[int], first: int, peers: Peers
) -> list[Tensor]:
    """For each of `tensors`, the mean of the old shards' last rows."""
    ids = peers.sum(_shard_of(old_rows, old_bounds).bincount(minlength=len(old_bounds) - 1))
    own = [
        [weighed(tensor.detach()[end - 1 - first].cpu(), count) for tensor in tensors]
        for end, count in zip(old_bounds[1:], ids.split(1), strict=True)
        if first < end <= first + len(tensors[0])
    ]
    shards = [shard for part in peers.gather(own) for shard in part]
    return [mean_of(torch.stack(rows).sum(0)) for rows in zip(*shards, strict=True)]


def _saved_bounds(slots: Slots, first: int, peers: Peers) -> list[int]:
    """The row bounds of the shards that the slots were made for.

    TorchRec's own load onto fewer ranks keeps the old segments, so a segment counts only if it ends in a last slot.
    """
    segments = [abs(end) for end in slots.segments.tolist() if end != -1]
    ends = [end for end in segments if first < end <= first + len(slots.ids)]
    real = [end for end in ends if slots.ids[end - 1 - first] == EMPTY and slots.rows[end - 1 - first] == end - 1]
    return sorted({0, max(segments)}.union(*peers.gather(real)))


def _shard_of(rows: Tensor, bounds: list[int]) -> Tensor:
    return torch.bucketize(rows.contiguous(), torch.tensor(bounds[1:]), right=True)


def _rows_of_slots(old_rows: Tensor, size: int) -> Tensor:
    """All of a shard's rows, counted from its first: the ids', then the free ones. An id stays in its row if it can."""
    rows = torch.cat([old_rows, old_rows.new_full([size - len(old_rows)], -1)])
    stays, free = (rows >= 0) & (rows < size - 1), torch.ones(size, dtype=torch.bool)
    free[rows[stays]] = False
    rows[~stays] = free.nonzero()[:, 0]
    return rows


def _fetch(tensors: Sequence[Tensor], old_rows: Tensor, new_rows: Tensor, bounds: list[int], peers: Peers) -> None:
    """A few columns at a time: all their old values are read before any is written, and the copies stay small."""
    order, asked, asking = peers.route(_shard_of(old_rows, bounds))
    sources = peers.exchange(old_rows[order], asked, asking) - bounds[peers.rank]
    targets = new_rows[order] - bounds[peers.rank]
    width = max(BLOCK_VALUES // bounds[1], 1)
    for tensor in tensors:
        for block in tensor.detach().split(width, 1):
            block[targets] = peers.exchange(block[sources], asking, asked)


@torch.no_grad()
def keep_ids(unsharded: Mapping[str, Any], sharded: nn.Module, group: Any) -> None:
    """Keeps the ids that an unsharded module has admitted, since TorchRec builds each shard of it empty.

    `unsharded` has the collision modules by table, and `sharded` the tables' weights by now. It is a collective.
    """
    shards = compat.collision_modules(sharded)
    used = {
        name: _checksum_of_ids(each) for name, each in unsharded.items() if _is_held(each) and _is_held(shards[name])
    }
    by_rank = distributed.gather(used, group)
    common = [name for name in used if all(name in each for each in by_rank)]
    if differing := [name for name in common if len({each[name] for each in by_rank}) > 1]:
        raise ConfigError(
            f"the ranks have admitted different ids to managed table {differing[0]!r}, and sharding would lose some; "
            "shard the model before it sees a batch, or run those batches under eval()"
        )
    waited = {name: max(distributed.gather(compat.steps_since_eviction(unsharded[name]), group)) for name in common}
    names = [name for name in common if used[name] or waited[name]]
    if not names:
        return
    state, peers = sharded.state_dict(keep_vars=True), Peers(group)
    tables = {table.name: table for table in managed_tables(sharded, state)}
    for name in names:
        whole, shard = unsharded[name], shards[name]
        first = peers.bounds(shard.output_size())[peers.rank]
        if name not in tables:
            _take_buckets(whole, shard, first)
            continue
        weights = [each.tensor for each in state[tables[name].weight_key].local_shards()]
        if isinstance(whole, BaseDynamicIds):
            waiting = whole.waiting.tensor_split(peers.count)[peers.rank]
            rehome_dynamic(tables[name], SavedIds.of(whole.entries[first:][: shard.rows], waiting, first), weights)
            shard.steps.copy_(whole.steps)
            continue
        rehome(tables[name], slots := _take_slots(whole, shard, first, group), weights)
        if waited[name]:
            waiting, room = compat.history(whole)
            own = owners_by(shard, waiting[:, 0], peers.count, slots.spreads) == peers.rank
            compat.set_history(shard, waiting[own], room, waited[name])


def _is_held(module: nn.Module) -> bool:
    return not any(each.is_meta for each in module.state_dict().values() if isinstance(each, torch.Tensor))


def _checksum_of_ids(module: nn.Module) -> int:
    """The CRC-32 of the ids and their rows, or of a HashZch module's taken rows. It is 0 if there are none."""
    if isinstance(module, BaseDynamicIds):  # whose counts and ages are kept too
        saved = SavedIds.of(module.entries, module.waiting, 0)
        found = torch.cat([*(each.flatten() for each in saved), module.steps[module.steps > 0]])
    elif isinstance(module, MCHManagedCollisionModule):
        found = torch.stack(held(module), 1)
    else:
        found = torch.empty(0) if (taken := compat.taken_identities(module)) is None else taken.nonzero()
    return zlib.crc32(found.cpu().numpy().tobytes())


def _take_slots(whole: nn.Module, shard: nn.Module, first: int, group: Any) -> Slots:
    """Gives the shard the slots of its rows, whose weights this rank has kept."""
    source, slots = Slots.of(whole), Slots.of(shard)
    own = (source.rows >= first) & (source.rows < first + len(slots.ids))
    for column, values in zip(slots.columns(), source.columns(), strict=True):
        column.copy_(values[own])
    slots.set_segments([0, len(source.ids)])
    slots.steps.fill_(max(distributed.gather(int(source.steps), group)))
    return slots


def _take_buckets(whole: Any, shard: Any, first: int) -> None:
    """A HashZch shard is a run of whole buckets, in which each id has the place that it had."""
    source = whole.state_dict()
    for key, values in shard.state_dict().items():
        if values.shape[:1] == (shard.output_size(),) and len(source[key]) == whole.output_size():
            values.copy_(source[key][first : first + len(values)])

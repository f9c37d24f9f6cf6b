"""Keeps the ids that an unsharded module has admitted. TorchRec builds each shard of it empty."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recplug.collisions.rehome import Peers, rehome
from recplug.collisions.slots import EMPTY, Slots, mch_tables, owners_by
from recplug.errors import ConfigError
from recplug.utils import compat, distributed


@torch.no_grad()
def keep_ids(unsharded: Mapping[str, Any], sharded: nn.Module, group: Any) -> None:
    """`unsharded` has the collision modules by table, and `sharded` the tables' weights by now. It is a collective."""
    shards = compat.collision_modules(sharded)
    held = {name: _is_held(module) and _is_held(shards[name]) for name, module in unsharded.items()}
    used = {name: _checksum_of_ids(unsharded[name]) for name in held if held[name]}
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
    tables = {table.name: table for table in mch_tables(sharded, state)}
    for name in names:
        whole, shard = unsharded[name], shards[name]
        first = peers.bounds(shard.output_size())[peers.rank]
        if name not in tables:
            _take_buckets(whole, shard, first)
            continue
        slots, weights = _take_slots(whole, shard, first, group), state[tables[name].weight_key].local_shards()
        rehome(tables[name], slots, [each.tensor for each in weights])
        if waited[name]:
            waiting, room = compat.history(whole)
            own = owners_by(shard, waiting[:, 0], peers.count, slots.spreads) == peers.rank
            compat.set_history(shard, waiting[own], room, waited[name])


def _is_held(module: nn.Module) -> bool:
    return not any(each.is_meta for each in module.state_dict().values() if isinstance(each, torch.Tensor))


def _checksum_of_ids(module: nn.Module) -> int:
    """The CRC-32 of the ids and their rows, or of a HashZch module's taken rows. It is 0 if there are none."""
    if isinstance(module, MCHManagedCollisionModule):
        slots = Slots.of(module)
        found = torch.stack([slots.ids, slots.rows], 1)[slots.ids != EMPTY]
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

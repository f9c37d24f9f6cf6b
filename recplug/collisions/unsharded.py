"""Keeps the ids that an unsharded module has admitted. TorchRec builds each shard of it empty."""

import logging
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recplug.collisions.rehome import rehome, warn_of_evictions
from recplug.collisions.slots import EMPTY, Slots, mch_tables
from recplug.utils import compat, distributed

logger = logging.getLogger("recplug")


@torch.no_grad()
def keep_ids(unsharded: Mapping[str, Any], sharded: nn.Module, group: Any) -> None:
    """`unsharded` has the collision modules by table, and `sharded` the tables' weights by now. It is a collective."""
    shards = compat.collision_modules(sharded)
    held = {name: _is_held(module) and _is_held(shards[name]) for name, module in unsharded.items()}
    used = {name: _checksum_of_ids(unsharded[name]) for name in held if held[name]}
    by_rank = distributed.gather(used, group)
    names = [name for name in used if all(name in each for each in by_rank) and any(each[name] for each in by_rank)]
    if not names:
        return
    state, evicted = sharded.state_dict(keep_vars=True), {}
    weight_keys = {table.module: table.weight_key for table in mch_tables(sharded, state)}
    for name in names:
        whole, shard = unsharded[name], shards[name]
        if len({each[name] for each in by_rank}) > 1:
            logger.warning(
                "The ranks have admitted other ids to table %r before it was sharded. Each keeps those in its own "
                "range of rows, and the rest are lost. To keep all, shard the model before it sees a batch.",
                name,
            )
        first = sum(distributed.gather(shard.output_size(), group)[: group.rank()])
        if isinstance(shard, MCHManagedCollisionModule):
            weights = [each.tensor for each in state[weight_keys[shard]].local_shards()]
            evicted[name] = rehome(shard, _take_slots(whole, shard, first, group), weights, group)
        else:
            _take_buckets(whole, shard, first)
    warn_of_evictions(evicted)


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

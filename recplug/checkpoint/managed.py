"""Managed-collision tables, whose ids have other owners on another number of ranks."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recplug.checkpoint.contents import ModelState
from recplug.collisions.rehome import rehome, warn_of_evictions
from recplug.collisions.slots import Slots, mch_tables
from recplug.utils import compat


def rehome_loaded_ids(contents: ModelState) -> None:
    """Moves loaded ids to their owners. Call it before the load hooks, which refuse another shard's slots."""
    evicted = {}
    for module, group, _, key in mch_tables(contents.module, contents.state_dict):
        state = contents.tables[key].state if key in contents.tables else {}
        entries = [contents.weights[key], *(state[name] for name in sorted(state))]
        tensors = [shard for entry in entries for shard in entry.local.values()]
        evicted[key.removesuffix(".weight")] = rehome(module, Slots.of(module), tensors, group)
    for each in contents.module.modules():
        if isinstance(each, MCHManagedCollisionModule):
            compat.forget_history(each)
    warn_of_evictions(evicted)


def merge_gathered_ids(model: nn.Module, sharded: Mapping[str, Any], whole: Mapping[str, Any]) -> None:
    """Makes the shards that lie end to end in `whole` one shard, which has room for all their ids."""
    for module, _, prefix, key in mch_tables(model, sharded):
        rehome(module, Slots.of(module, whole, prefix), [whole[key]], None)

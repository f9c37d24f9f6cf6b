"""Managed-collision tables: the ids that wait for an eviction, and their other owners on another number of ranks."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recplug.checkpoint.contents import ModelState
from recplug.checkpoint.local_shards import LocalShards, ShardsByOffset
from recplug.checkpoint.ranks import Participants
from recplug.collisions.rehome import Peers, TooFewRows, choose_rule, rehome
from recplug.collisions.slots import EMPTY, Slots, mch_modules, mch_tables, owners_by
from recplug.utils import compat


def waiting_ids(contents: ModelState, ranks: Participants) -> tuple[dict[str, Any], dict[str, LocalShards]]:
    """The manifest's entries and the tensors for the ids that each table has seen since its last eviction.

    They are no part of a state dict. Of an unsharded module that several ranks have, rank 0's are saved.
    """
    entries = {}
    tensors: dict[str, LocalShards] = {}
    for table in mch_modules(contents.module, contents.state_dict):
        writes, steps = table.group is not None or ranks.rank == 0, compat.steps_since_eviction(table.module)
        own = compat.history(table.module) if writes and steps else None
        if parts := ranks.merge({ranks.rank: (own[0].shape, own[1], steps)} if own else {}):
            shapes, rooms, all_steps = zip(*parts.values(), strict=True)
            shape = sum(count for count, _ in shapes), shapes[0][1]
            entries[table.prefix] = {"shape": shape, "room": rooms, "steps": max(all_steps)}
            first = sum(count for rank, ((count, _), _, _) in parts.items() if rank < ranks.rank)
            local: ShardsByOffset = {(first, 0): own[0]} if own and len(own[0]) else {}
            tensors |= {f"waiting/{table.prefix}": LocalShards(shape, torch.int64, local)} if shape[0] else {}
    return entries, tensors


class ManagedLoad:
    """A load's part for the tables that have an MCH module."""

    def __init__(
        self, contents: ModelState, manifest: Mapping[str, Any], read: Callable[[Mapping[str, LocalShards]], None]
    ) -> None:
        """Reads the saved ids aside, and refuses them if any would find no row. It is a collective, as `read` is."""
        self._contents, self._saved = contents, manifest.get("waiting", {})
        self._tables = list(mch_modules(contents.module, contents.state_dict))
        self._waiting: dict[str, torch.Tensor] = {}  # an even share of them, whoever owns them
        tensors, previews = {}, {}

        def aside(key: Any) -> torch.Tensor:
            ((offsets, shard),) = (own := contents.weights[key]).local.items()
            copy = torch.full(shard.shape, EMPTY, device="cpu")
            tensors[f"model/{key}"] = LocalShards(own.shape, own.dtype, {offsets: copy})
            return copy

        for table in self._tables:
            peers = Peers(table.group)
            if table.prefix in self._saved:
                count, columns = self._saved[table.prefix]["shape"]
                first, end = (count * rank // peers.count for rank in (peers.rank, peers.rank + 1))
                self._waiting[table.prefix] = share = torch.empty(end - first, columns, dtype=torch.int64, device="cpu")
                if count:
                    local: ShardsByOffset = {(first, 0): share} if len(share) else {}
                    tensors[f"waiting/{table.prefix}"] = LocalShards((count, columns), torch.int64, local)
            if table.weight_key and peers.count > 1:  # one rank has room for all
                keys = Slots.of(table.module, {key: key for key in contents.weights}, table.prefix)
                previews[table] = aside(keys.ids), aside(keys.segments)
        if tensors:
            read(tensors)
        if needed := {table: rows for table, saved in previews.items() if (rows := choose_rule(table, *saved)[1])}:
            raise TooFewRows.of({table.name: rows for table, rows in needed.items()}, next(iter(needed)).group.size())

    def move_ids(self) -> None:
        """Call it once the tensors are read, and before the load hooks, which refuse another shard's slots."""
        for module in self._contents.module.modules():
            if isinstance(module, MCHManagedCollisionModule):
                compat.forget_history(module)
        for table in self._tables:
            slots, peers = Slots.of(table.module), Peers(table.group)
            if key := table.weight_key:
                state = self._contents.tables[key].state if key in self._contents.tables else {}
                entries = [self._contents.weights[key], *(state[name] for name in sorted(state))]
                rehome(table, slots, [shard for entry in entries for shard in entry.local.values()])
            if saved := self._saved.get(table.prefix):
                waiting, rooms = self._waiting[table.prefix], saved["room"]
                order, sent, received = peers.route(owners_by(table.module, waiting[:, 0], peers.count, slots.spreads))
                room = rooms[peers.rank] if len(rooms) == peers.count else sum(rooms) // peers.count
                compat.set_history(table.module, peers.exchange(waiting[order], sent, received), room, saved["steps"])


def merge_gathered_ids(model: nn.Module, sharded: Mapping[str, Any], whole: Mapping[str, Any]) -> None:
    """Makes the shards that lie end to end in `whole` one shard, which has room for all their ids."""
    for table in mch_tables(model, sharded):
        rehome(table._replace(group=None), Slots.of(table.module, whole, table.prefix), [whole[table.weight_key]])

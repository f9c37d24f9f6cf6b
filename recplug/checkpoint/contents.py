"""A model's state: what a checkpoint holds of it, whether a saved one fits it, and `full_state_dict`.

A managed-collision table also has ids that wait for an eviction, and its ids have other owners on another number of
ranks.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torchrec.distributed.model_parallel import get_unwrapped_module
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recplug.checkpoint.optimizers import DenseState, FusedTable, fused_tables
from recplug.checkpoint.ranks import LocalShards, Participants, ShardsByOffset, in_small_chunks
from recplug.checkpoint.store import Location
from recplug.collisions.dynamic import HELD, WAITING, WAITING_PER_ROW, BaseDynamicIds, entries_of_mch
from recplug.collisions.rehome import Peers, SavedIds, TooFewRows, choose_rule, rehome, rehome_dynamic
from recplug.collisions.slots import (
    EMPTY,
    CollisionTable,
    Slots,
    find_modules,
    managed_tables,
    mch_modules,
    owners_by,
    signed,
)
from recplug.errors import InputError
from recplug.utils import compat
from recplug.utils.compat import ShardedTensor, is_fused, uncompiled

_TABLE_KEY = re.compile(r"(?:^|\.)(?:embedding_bags|embeddings)\.([^.]+)\.weight$")


def table_name(key: str) -> str | None:
    """None unless the key is that of a table's weight."""
    found = _TABLE_KEY.search(key)
    return found and found[1]


@dataclass(frozen=True)
class ModelState:
    module: nn.Module
    state_dict: dict[str, Any]
    weights: dict[str, LocalShards]  # they alias the state dict, and have its keys
    tables: dict[str, FusedTable]  # those of which this rank has a part
    dense: DenseState | None

    @classmethod
    def of(cls, model: nn.Module, optimizer: Optimizer | None, with_fused: bool = True) -> "ModelState":
        module = get_unwrapped_module(model)
        state = module.state_dict(keep_vars=True)  # which spares a padded table its contiguous copy
        weights = {key: LocalShards.of(key, tensor) for key, tensor in state.items()}
        sharded = {key for key, tensor in state.items() if isinstance(tensor, ShardedTensor)}
        tables = dict(fused_tables(module)) if with_fused else {}
        dense = None if optimizer is None else DenseState(module, optimizer, sharded)
        return cls(module, state, weights, tables, dense)

    def tensors(self) -> dict[str, LocalShards]:
        """What all ranks write."""
        return self.model_tensors() | (self.dense.tensors() if self.dense else {})

    def model_tensors(self) -> dict[str, LocalShards]:
        """The weights and the tables' state, which a load reads in place."""
        state = {name: shards for table in self.tables.values() for name, shards in table.state.items()}
        return {f"model/{key}": shards for key, shards in self.weights.items()} | state

    def describe_weights(self) -> dict[str, list[int]]:
        return {key: list(shards.shape) for key, shards in self.weights.items()}

    def describe_tables(self) -> dict[str, Any]:
        return {
            key: {
                "state": sorted(table.state),
                "columns": table.column_bounds,
                "lr": float(table.param_group["lr"]) * table.trained,
                "schedule": table.schedule,
                "steps": table.steps,
                "trained": table.trained,
            }
            for key, table in self.tables.items()
        }

    def frozen(self) -> list[str]:
        """The keys of the tables that take no gradient."""
        entries = self.module.state_dict(keep_vars=True).items()
        return [
            key
            for key, each in entries
            if table_name(key) and isinstance(each, nn.Parameter) and not each.requires_grad
        ]

    def without_tables(self, names: Collection[str]) -> "ModelState":
        """Leaves out these tables, with their optimizers and their collision modules."""
        if not names:
            return self
        modules = tuple(each.prefix for each in managed_tables(self.module, self.state_dict) if each.name in names)

        def kept(entries: Mapping[str, Any]) -> dict[str, Any]:
            return {
                key: each for key, each in entries.items() if not (table_name(key) in names or key.startswith(modules))
            }

        return replace(self, state_dict=kept(self.state_dict), weights=kept(self.weights), tables=kept(self.tables))

    def without_untrained(self, manifest: Mapping[str, Any]) -> "ModelState":
        """Leaves out the optimizers of the tables that were frozen in the saved model, which has no state for them.

        If such a table was data-parallel, it has no entry under `tables`. Nor has any table of an unsharded model.
        """
        saved, frozen = manifest["tables"], manifest["frozen"]
        kept = {
            key: table
            for key, table in self.tables.items()
            if (key in saved and saved[key]["trained"] if saved else key not in frozen)
        }
        return replace(self, tables=kept)

    def check_fits(self, manifest: dict[str, Any], folder: Location) -> None:
        if problem := self._misfit(manifest):
            raise InputError(f"checkpoint {folder} does not fit this model: {problem}")

    def _tables_left_to_dense_optimizer(self, manifest: dict[str, Any]) -> list[str]:
        """Those that the saved dense optimizer stepped, and that have a fused one in this model."""
        if not self.dense or not manifest["dense"]:
            return []
        saved, own = (
            {name for _, groups in outline for group in groups for name in group}
            for outline in (manifest["dense"], self.dense.outline())
        )
        fused = {name for name, parameter in self.module.named_parameters() if is_fused(parameter)}
        keys = sorted((saved - own) & fused - manifest["tables"].keys())
        return [name for key in keys if (name := table_name(key))]

    def _misfit(self, manifest: dict[str, Any]) -> str | None:
        saved, own = manifest["weights"], self.describe_weights()
        for key in {**own, **saved}:
            if key not in saved or key not in own:
                return f"only the {'model' if key in own else 'checkpoint'} has {key}"
            if saved[key] != own[key]:
                return f"{key} has shape {saved[key]} in it, and {own[key]} in the model"
        if left := self._tables_left_to_dense_optimizer(manifest):
            return (
                f"its dense optimizer has the tables {left}, as TorchRec's sharder leaves it the data-parallel ones, "
                "and this one does not. Give each `{sharding: data_parallel, optimizer: {name: external}}` under "
                "`tables` in the sharding config, or load without the optimizer"
            )
        way_out = "pass weights_only=True to load the weights alone"
        for key, table in self.describe_tables().items():
            state = manifest["tables"].get(key, {}).get("state", [])
            if state != table["state"]:
                found, needed = ([name.rpartition("/")[2] for name in each] for each in (state, table["state"]))
                return f"the optimizer state of {key} is {found} in it, and {needed} in the model; {way_out}"
        if self.dense and manifest["dense"] is None:
            return "it has no dense optimizer; load it without one"
        if self.dense and not self.dense.fits(manifest["dense"]):
            kinds = [[kind for kind, _ in each] for each in (manifest["dense"], self.dense.outline())]
            return f"its dense optimizer, {kinds[0]}, has another kind or other parameters than this one, {kinds[1]}"
        return None


def full_state_dict(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's state dict as plain, whole tensors on the CPU of rank 0. Every rank has to call it.

    The tensors are copies, and the unsharded model loads them. Rank 0 needs the memory for all of them; every other
    rank needs little.

    Args:
        model: A model sharded by recplug or by TorchRec, or an unsharded one.

    Returns:
        The state dict on rank 0 of the model's group, and an empty dict on the other ranks.

    Raises:
        ConfigError: If a table is on the meta device.

    Example:
        if state := recplug.full_state_dict(model):
            torch.save(state, "model.pt")
    """
    ranks, module, state = Participants(model), get_unwrapped_module(uncompiled(model)), {}
    sharded = module.state_dict(keep_vars=True)
    for key, entry in sharded.items():
        if isinstance(entry, ShardedTensor | DTensor):
            entry = _gathered(ranks.each(lambda: LocalShards.of(key, entry)), ranks)  # noqa: B023
        elif isinstance(entry, torch.Tensor) and ranks.rank == 0:
            entry = entry.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        state[key] = entry
    ranks.first(lambda: _merge_gathered_ids(module, sharded, state))
    return state if ranks.rank == 0 else {}


def _gathered(shards: LocalShards, ranks: Participants) -> torch.Tensor:
    """The ranks send one chunk at a time, so that rank 0's device needs room for one."""
    chunks = in_small_chunks(shards).local
    whole = ranks.each(lambda: torch.empty(shards.shape if ranks.rank == 0 else 0, dtype=shards.dtype, device="cpu"))
    places = ranks.merge({offsets: (ranks.rank, chunk.shape) for offsets, chunk in chunks.items()})
    for offsets, (owner, shape) in places.items():
        if ranks.rank == 0:
            chunk = chunks[offsets] if owner == 0 else torch.empty(shape, dtype=shards.dtype, device=ranks.device)
            if owner != 0:
                dist.recv(chunk, group=ranks.group, group_src=owner)
            whole[tuple(slice(start, start + size) for start, size in zip(offsets, shape, strict=True))] = chunk
        elif ranks.rank == owner:
            dist.send(chunks[offsets].to(ranks.device).contiguous(), group=ranks.group, group_dst=0)
    return whole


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


def with_ids_aside(contents: ModelState, saved: Mapping[str, list[int]]) -> ModelState:
    """Puts new tensors in the place of each DynamicIds' own, to read whatever its table's module has saved.

    That may have been an MCH module, or one with fewer rows or another `min_count`. `saved` has the saved shapes.
    """
    weights = dict(contents.weights)
    for table in find_modules(contents.module, contents.state_dict, BaseDynamicIds):
        module, prefix = table.module, table.prefix
        rows, size = weights[prefix + HELD].shape[0], saved.get(prefix + HELD) or saved.get(prefix + compat.MCH_IDS)
        if not size or size[0] > rows or (size[0] < rows and not table.weight_key):
            continue  # and the load refuses it
        shapes = {HELD: [size[0], 3], WAITING: [size[0], WAITING_PER_ROW, 3]}
        if prefix + HELD not in saved:
            shapes = {key.removeprefix(prefix): size for key in saved if key.startswith(prefix + compat.MCH_PREFIX)}
        for key in (HELD, WAITING):
            weights.pop(prefix + key, None)
        for key, shape in shapes.items():
            if prefix + key in saved:
                part = torch.full([module.rows, *shape[1:]], EMPTY if key == compat.MCH_IDS else 0, device="cpu")
                offsets = (module.first_row, *[0] * len(shape[1:]))
                weights[prefix + key] = LocalShards(tuple(shape), torch.int64, {offsets: part})
        for key in (prefix + compat.SEGMENTS, prefix + compat.STEPS):
            weights[key] = LocalShards.of(key, contents.state_dict[key].clone())
    return replace(contents, weights=weights)


class ManagedLoad:
    """A load's part for the tables that have an MCH module, or a DynamicIds that `with_ids_aside` has stood in for."""

    def __init__(
        self, contents: ModelState, manifest: Mapping[str, Any], read: Callable[[Mapping[str, LocalShards]], None]
    ) -> None:
        """Reads the saved ids aside, and refuses them if any would find no row. It is a collective, as `read` is."""
        self._contents, self._saved = contents, manifest["waiting"]
        self._tables = list(mch_modules(contents.module, contents.state_dict))
        self._waiting: dict[str, torch.Tensor] = {}  # an even share of them, whoever owns them
        self._dynamic = list(find_modules(contents.module, contents.state_dict, BaseDynamicIds))
        tensors = {f"model/{key}": contents.weights[key] for table in self._dynamic for key in self._keys_of(table)}
        previews = {}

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
        needs = {table: choose_rule(table, *saved)[1] for table, saved in previews.items()}
        needs |= {table: self._saved_ids(table).rows_needed(table) for table in self._dynamic}
        if needed := {table: rows for table, rows in needs.items() if rows}:
            raise TooFewRows.of(
                {table.name: rows for table, rows in needed.items()}, Peers(next(iter(needed)).group).count
            )

    def _keys_of(self, table: CollisionTable) -> list[str]:
        return [key for key in self._contents.weights if key.startswith(table.prefix)]

    def _aside(self, table: CollisionTable) -> dict[str, torch.Tensor]:
        weights = self._contents.weights
        return {
            key.removeprefix(table.prefix): own for key in self._keys_of(table) for own in weights[key].local.values()
        }

    def _saved_ids(self, table: CollisionTable) -> SavedIds:
        saved, none = self._aside(table), table.module.entries[:0]
        if HELD in saved:
            return SavedIds.of(saved[HELD], saved.get(WAITING, none), table.module.first_row)
        return SavedIds(*entries_of_mch(saved), none)

    def _row_tensors(self, table: CollisionTable) -> list[torch.Tensor]:
        """This rank's part of the table's weights, and of each state of its fused optimizer."""
        if not (key := table.weight_key):
            return []
        state = self._contents.tables[key].state if key in self._contents.tables else {}
        entries = [self._contents.weights[key], *(state[name] for name in sorted(state))]
        return [shard for entry in entries for shard in entry.local.values()]

    def _fill_dynamic(self, table: CollisionTable) -> None:
        """Onto the shards that saved it, it comes back as it was, down to the order in which free rows are taken."""
        module, saved = table.module, self._aside(table)
        segments = signed(Peers(table.group).bounds(module.rows), True)
        if HELD in saved and saved[compat.SEGMENTS][: len(segments)].tolist() == segments:
            for key, buffer in module.named_buffers():
                buffer.copy_(saved.get(key, 0))
        else:
            rehome_dynamic(table, self._saved_ids(table), self._row_tensors(table))
            module.steps.copy_(saved[compat.STEPS])

    def move_ids(self) -> None:
        """Call it once the tensors are read, and before the load hooks, which refuse another shard's slots."""
        for module in self._contents.module.modules():
            if isinstance(module, MCHManagedCollisionModule):
                compat.forget_history(module)
        for table in self._dynamic:
            self._fill_dynamic(table)
        for table in self._tables:
            slots, peers = Slots.of(table.module), Peers(table.group)
            if table.weight_key:
                rehome(table, slots, self._row_tensors(table))
            if saved := self._saved.get(table.prefix):
                waiting, rooms = self._waiting[table.prefix], saved["room"]
                homes = owners_by(table.module, waiting[:, 0], peers.count, slots.spreads)
                room = rooms[peers.rank] if len(rooms) == peers.count else sum(rooms) // peers.count
                compat.set_history(table.module, peers.send(waiting, homes), room, saved["steps"])


def _merge_gathered_ids(model: nn.Module, sharded: Mapping[str, Any], whole: Mapping[str, Any]) -> None:
    """Makes the shards that lie end to end in `whole` one shard, which has room for all their ids."""
    for table in managed_tables(model, sharded):
        weight = whole[table.weight_key]
        if isinstance(table.module, BaseDynamicIds):  # one shard can leave every id in its row
            whole[table.prefix + compat.SEGMENTS].fill_(-1)[:2] = torch.tensor([0, len(weight)])
        else:
            rehome(table._replace(group=None), Slots.of(table.module, whole, table.prefix), [weight])

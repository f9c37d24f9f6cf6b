"""A plan as people read it, and as a config that gives it again."""

import glob
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from recplug.config import ShardingConfig
from recplug.embedding.lookup.int32 import IndexType
from recplug.embedding.resolve import resolve
from recplug.embedding.sharder import all_sharders
from recplug.embedding.tables import ON_EVERY_RANK, TableSpec
from recplug.planning.costs import lookups, wire_bytes
from recplug.planning.memory import stored_by_rank
from recplug.planning.modules import shardable_modules, tables_to_measure
from recplug.planning.planner import plan_for
from recplug.planning.traffic import Traffic, measure
from recplug.planning.world import ranks_for
from recplug.utils.arrays import Ints


@dataclass(frozen=True)
class PlannedTable:
    table: TableSpec
    compute_kernel: str
    index_type: IndexType
    placed_by: str  # "config", "planner", or "both" where the config gives the sharding but not the ranks
    memory_bytes: Ints  # by rank: weights and optimizer state
    wire_bytes: Ints  # by rank, in a training step
    lookups: Ints  # by rank: the ids of a step, before dedup
    traffic: Traffic | None

    @property
    def ranks(self) -> list[int]:
        return [shard.rank for shard in self.table.shards if shard.rank is not None]


@dataclass(frozen=True)
class PlanReport:
    config: ShardingConfig
    hosts: int
    tables: list[PlannedTable]

    @property
    def memory_bytes(self) -> Ints:
        return np.sum([each.memory_bytes for each in self.tables], axis=0)

    @property
    def wire_bytes(self) -> Ints:
        return np.sum([each.wire_bytes for each in self.tables], axis=0)

    @property
    def lookups(self) -> Ints:
        return np.sum([each.lookups for each in self.tables], axis=0)

    def as_config(self) -> dict[str, Any]:
        """The config, with an entry that places each table."""
        block = self.config.model_dump(mode="json", exclude_defaults=True)
        if (optimizer := self.config.optimizer) is not None:  # in which a default that is given has a meaning
            block["optimizer"] = optimizer.model_dump(mode="json", exclude_unset=True)
        block["cluster"] = block.get("cluster", {}) | {"hosts": self.hosts}
        block["tables"] = {}
        for each in self.tables:
            name, sharding = each.table.name, each.table.sharding
            entry = each.table.placement | self.config.table(name).model_dump(mode="json", exclude_defaults=True)
            if each.traffic and each.traffic.ids_per_bag:  # on which the kernel depends
                entry.setdefault("pooling_factor", each.traffic.ids_per_bag)
            if sharding != "data_parallel" and each.compute_kernel != "fused":
                entry["compute_kernel"] = each.compute_kernel
            block["tables"][glob.escape(name)] = entry
        return block


def report_plan(
    model: nn.Module, config: ShardingConfig, samples: Ints, device_type: str, batches: Any = None
) -> PlanReport:
    """Plans for a rank for each entry of `samples`, and covers the tables that recplug shards."""
    measured = measure(batches, tables_to_measure(model, all_sharders(config)), config, len(samples))
    plan = plan_for(model, config, len(samples), torch.device(device_type), measured=measured)
    planned = []
    for module in shardable_modules(model, all_sharders(config)):
        if not module.ours:
            continue
        placements = plan.plan[module.path]
        resolved = resolve(module.module, placements, config, None, device_type)
        loads = {name: module.load(name, config, measured) for name in resolved.tables}
        sent = wire_bytes(list(resolved.tables.values()), loads, samples)
        for name, table in resolved.tables.items():
            memory = stored_by_rank(loads[name], (table.rows, table.dim), placements[name], len(samples))
            entry = config.table(name)
            whole = entry.placed_ranks or entry.sharding in ON_EVERY_RANK
            placed_by = "config" if whole else "both" if entry.sharding else "planner"
            kernel, index_type = placements[name].compute_kernel, resolved.index_types[name]
            step = sent[name], lookups(table, loads[name], samples), loads[name].traffic
            planned.append(PlannedTable(table, kernel, index_type, placed_by, memory, *step))
    return PlanReport(config, ranks_for(config.cluster, len(samples)).hosts, planned)

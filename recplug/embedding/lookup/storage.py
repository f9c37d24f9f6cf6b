"""What TorchRec is asked to build for a collection, and how its tables get their parameters and first weights."""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.types import EnumerableShardingSpec, ParameterSharding
from torchrec.optim.fused import EmptyFusedOptimizer

from recplug.embedding.lookup import initial_weights
from recplug.embedding.lookup.padding import Padding, resized
from recplug.embedding.lookup.parameters import PartParameter, TableHolder, TableParameter
from recplug.embedding.lookup.table_optimizer import TableOptimizer
from recplug.embedding.lookup.tbe import Tbe
from recplug.embedding.resolve import Module, holder_name, table_configs
from recplug.embedding.tables import TableSpec
from recplug.utils import compat, distributed
from recplug.utils.compat import ShardMetadata

_META = torch.device("meta")


def stand_in(module: Module, tables: Mapping[str, TableSpec]) -> Module:
    """A copy of the collection on the meta device, with the padded dims and the pooling that its TBEs have to have."""
    configs = [copy.copy(config) for config in table_configs(module)]
    for config in configs:
        config.init_fn, config.data_type = None, tables[config.name].data_type
    if isinstance(module, EmbeddingBagCollection):
        built = EmbeddingBagCollection(configs, module.is_weighted(), _META)
    else:
        built = EmbeddingCollection(configs, _META, module.need_indices())
    # Changed afterwards, because an EmbeddingCollection refuses tables of different dims.
    for config in configs:
        table = tables[config.name]
        config.embedding_dim = table.dim // table.width * table.padded_width if table.padded else table.dim
        config.pooling = table.tbe_pooling
        holder = built.get_submodule(holder_name(module))[config.name]
        holder.weight = nn.Parameter(holder.weight.new_empty(table.rows, config.embedding_dim))
    return built


def real_placement(placement: ParameterSharding, table: TableSpec, devices: Sequence[str]) -> ParameterSharding:
    """The table's placement with padded shards. `devices` has each rank's global rank and device, as `rank:3/cpu`."""
    if table.replicated:
        return placement
    shards = [
        ShardMetadata(shard.shard_offsets, shard.shard_sizes, devices[rank])
        for rank, shard in zip(placement.ranks, placement.sharding_spec.shards, strict=True)
    ]
    if table.padded:
        shards = [resized(shard, table.width, table.padded_width) for shard in shards]
    return replace(placement, sharding_spec=EnumerableShardingSpec(shards))


def take_over_parameters(
    sharded: Any, prefix: str, padding: Padding, on_requires_grad: Callable[[str, bool], None], group: dist.ProcessGroup
) -> list[TableOptimizer]:
    """Replaces TorchRec's parameters by recplug's, hides their padding, and returns an optimizer for each TBE."""
    holders, weights = sharded.get_submodule(prefix), {}
    for table in sharded.layout.tables:
        memory = holders[table.name].weight.detach()
        if memory.dim() != 2:  # this rank has no shard
            memory = torch.empty(0, dtype=table.dtype, device=sharded.device)
        is_whole = table.replicated or len(table.shards) == group.size() == 1
        weights[table.name] = weight = (TableParameter if is_whole else PartParameter)(memory.data, not table.frozen)
        weight.table, weight.on_requires_grad = table.name, on_requires_grad
        weight.refuse_other_gradients()
        if not table.external:
            compat.mark_stepped_in_backward(weight, EmptyFusedOptimizer())
        if table.padded and memory.dim() == 2:
            weight.aliases = weakref.WeakValueDictionary()
            padding.track(weight, memory, table.width)
        if table.padded and not table.replicated:
            compat.map_state_entry(sharded, table.name, partial(padding.narrowed, table=table, group=group))
        holders[table.name] = TableHolder(weight)
    optimizers = [TableOptimizer(tbe, weights, prefix, padding, group) for tbe in sharded.tbes]
    for optimizer in optimizers:
        for table in optimizer.tbe.tables:
            if not table.external:
                compat.mark_stepped_in_backward(weights[table.name], optimizer)
    return optimizers


@torch.no_grad()
def fill_tables(
    tables: Sequence[TableSpec], tbes: Sequence[Tbe], sources: Mapping[str, Any], group: dist.ProcessGroup
) -> None:
    """Gives each table its first weights. Its source is its unsharded weights, or else its `init_fn`."""
    shards: dict[str, list[Any]] = {table.name: [] for table in tables}
    for tbe in tbes:
        tbe.empty_cache()
        for table, shard, padded in zip(tbe.tables, tbe.shards, tbe.module.split_embedding_weights(), strict=True):
            padded[:, shard.width :] = 0
            shards[table.name].append((shard, padded[:, : shard.width]))
    seed = 0
    if not all(isinstance(source, torch.Tensor) for source in sources.values()):
        seed = distributed.from_rank_0(int(torch.randint(2**31, (), device="cpu")), group)

    def fill() -> None:
        first_seed = seed
        for table in tables:
            if isinstance(source := sources[table.name], torch.Tensor):
                for shard, weights in shards[table.name]:
                    weights.copy_(source[shard.row : shard.row + shard.rows, shard.column : shard.column + shard.width])
            else:
                initial_weights.fill(table, source, shards[table.name], first_seed)
            first_seed += initial_weights.block_count(table)

    distributed.all_or_none(fill, group)
    for tbe in tbes:
        if tbe.tables[0].replicated:
            dist.broadcast(compat.tbe_storage(tbe.module).data, group=group, group_src=0)

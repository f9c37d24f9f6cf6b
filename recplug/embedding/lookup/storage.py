"""What TorchRec is asked to build for a collection, and what is changed in it afterwards."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.optim.keyed import CombinedOptimizer

from recplug.embedding.lookup import padding
from recplug.embedding.lookup.data_parallel import ReplicaOptimizer
from recplug.embedding.lookup.tbe import Tbe
from recplug.embedding.resolve import Module, table_configs
from recplug.embedding.tables import TableSpec
from recplug.utils import compat

_META = torch.device("meta")


def holder_name(module: Module) -> str:
    """The child that has a module for each table, in the unsharded collection and the sharded one alike."""
    return "embedding_bags" if isinstance(module, EmbeddingBagCollection) else "embeddings"


def stand_in(module: Module, tables: Mapping[str, TableSpec]) -> Module:
    """A copy of the collection on the meta device, with the padded dims and the pooling that its TBEs have to have."""
    configs = [copy.copy(config) for config in table_configs(module)]
    for config in configs:
        config.init_fn = None
    if isinstance(module, EmbeddingBagCollection):
        built = EmbeddingBagCollection(configs, module.is_weighted(), _META)
    else:
        built = EmbeddingCollection(configs, _META, module.need_indices())
    # Changed afterwards, because an EmbeddingCollection refuses tables of different dims.
    for config, original in zip(configs, table_configs(module), strict=True):
        table = tables[config.name]
        config.embedding_dim = padding.padded_dim(table)
        config.pooling = table.tbe_pooling
        config.init_fn = padding.padded_init(original.init_fn, table)
        holder = built.get_submodule(holder_name(module))[config.name]
        holder.weight = nn.Parameter(holder.weight.new_empty(table.rows, config.embedding_dim))
    return built


def finish(
    sharded: Any, module: Module, tables: Mapping[str, TableSpec], tbes: Sequence[Tbe], group: dist.ProcessGroup
) -> None:
    """Hides the padding, gives data-parallel tables their optimizer, and takes over the module's weights."""
    prefix = holder_name(module)
    holders = sharded.get_submodule(prefix)
    optimizers = list(sharded.fused_optimizer.optimizers)
    for table in tables.values():
        if table.padded:
            padding.hide_in_module(sharded, holders[table.name], table, group)
            for _, optimizer in optimizers:
                if (key := f"{prefix}.{table.name}.weight") in optimizer.params:
                    padding.hide_in_optimizer(optimizer, key, table, group)
    for tbe in tbes:
        if tbe.tables[0].replicated and not tbe.tables[0].frozen:
            parameters = [holders[table.name].weight for table in tbe.tables]
            optimizers.append(("", ReplicaOptimizer(tbe, parameters, prefix, group)))
    compat.set_fused_optimizer(sharded, CombinedOptimizer(optimizers))

    weights = module.state_dict()
    if not any(weight.is_meta for weight in (*weights.values(), *sharded.parameters())):
        sharded.load_state_dict(weights)
        for table in tables.values():
            if table.replicated:
                _take_from_rank_0(holders[table.name].weight.data, group)


def _take_from_rank_0(weight: torch.Tensor, group: dist.ProcessGroup) -> None:
    dense = weight.contiguous()
    dist.broadcast(dense, group=group, group_src=0)
    weight.copy_(dense)

"""Finds the parts of a sharded model, for the functions that take the whole of it."""

from collections.abc import Iterable

import torch
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardedModule
from torchrec.optim.fused import FusedOptimizerModule

from recplug.embedding.lookup.parameters import TableParameter
from recplug.embedding.sharded_tables import ShardedTables
from recplug.errors import ConfigError
from recplug.utils import compat


def collections_of(model: nn.Module) -> list[ShardedTables]:
    collections = [module for module in model.modules() if isinstance(module, ShardedTables)]
    if not collections:
        if stock := next((type(each).__name__ for each in model.modules() if isinstance(each, ShardedModule)), None):
            raise ConfigError(
                f"recplug has sharded no collection in this model: it has TorchRec's own {stock}. recplug.register "
                "changes only the default sharders, so remove `sharders=`, or pass recplug.sharders(config)"
            )
        raise ConfigError("recplug has sharded no collection in this model; pass the model that recplug.shard returned")
    return collections


def trained_collections(model: nn.Module, caller: str) -> list[ShardedTables]:
    """recplug's collections, in a model of which nothing else steps in backward."""
    found = collections_of(model)
    inside = {id(inner) for each in found for inner in each.modules()}
    others = [
        name
        for name, module in model.named_modules()
        if isinstance(module, FusedOptimizerModule)
        and not isinstance(module, DistributedModelParallel)
        and id(module) not in inside
    ]
    others += [
        name
        for name, each in model.named_parameters()
        if compat.is_fused(each) and not isinstance(each, TableParameter)
    ]
    if others:
        raise ConfigError(
            f"{others[0]} is not sharded by recplug, and steps in backward, where {caller} cannot reach it"
        )
    if any(each.group is not found[0].group for each in found):
        raise ConfigError(f"{caller} needs all of the model's collections on one process group")
    return found


def dense_gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The values of every `.grad`, which tables have only if they are `external`."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            gradients.append(parameter.grad.values())
        elif parameter.grad is not None:
            gradients.append(parameter.grad)
    return gradients

"""From a model and a sharding config to TorchRec's ShardingPlan."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan

from recplug.config import ConfigSource, ShardingConfig, load_config
from recplug.embedding.optimizers import optimizer_params
from recplug.embedding.sharder import sharders
from recplug.errors import ConfigError
from recplug.noise import quiet_torchrec
from recplug.planning import world
from recplug.planning.modules import Shardable, shardable_modules
from recplug.planning.options import Enumerator, constraints_for
from recplug.planning.partition import Partitioner

logger = logging.getLogger("recplug")

_BATCH_SIZE = 512  # the planner's own default
_RESERVED_MEMORY = 0.15  # for the dense model, its activations and the batches


def plan(model: nn.Module, config: ConfigSource = None, *, world_size: int | None = None) -> ShardingPlan:
    """Places the tables that the config places, and has TorchRec's planner place the rest. It allocates no table.

    In a process group every rank has to call this, and all get rank 0's plan. With `world_size` it plans for that
    many ranks, alone.
    """
    config = load_config(config)
    device = world.device_for(model)
    if world_size is not None or not dist.is_initialized():
        return _plan(model, config, 1 if world_size is None else world_size, device)
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [_plan(model, config, dist.get_world_size(), device)]
        except ConfigError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, src=0, device=device)
    if isinstance(outcome[0], ConfigError):
        raise outcome[0]
    return outcome[0]


def _plan(model: nn.Module, config: ShardingConfig, world_size: int, device: torch.device) -> ShardingPlan:
    if world_size < 1:
        raise ConfigError(f"the world size must be at least 1, not {world_size}")
    all_sharders = sharders(config)
    modules = list(shardable_modules(model, all_sharders))
    if not modules:
        raise ConfigError("the model has no EmbeddingBagCollection or other TorchRec module that is yet to be sharded")
    if config.optimizer:
        optimizer_params(config.optimizer, device.type)  # refuses one that the device lacks
    constraints = {
        name: constraints_for(name, module, config, world_size)
        for module in sorted(modules, key=lambda module: not module.ours)  # of two with one name, the stricter wins
        for name in module.features_per_table
    }
    config.check_patterns(constraints)
    topology = Topology(
        world_size=world_size,
        local_world_size=world.ranks_per_host(world_size),
        compute_device=device.type,
        hbm_cap=torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None,
        created_by_factory=True,  # or it logs that the job will fail
    )
    planner = EmbeddingShardingPlanner(
        topology=topology,
        batch_size=_BATCH_SIZE,
        constraints=constraints,
        enumerator=Enumerator(topology, _BATCH_SIZE, constraints, config),
        storage_reservation=FixedPercentageStorageReservation(_RESERVED_MEMORY),
        proposer=[GreedyProposer(), GreedyProposer(use_depth=False), UniformProposer()],
        partitioner=Partitioner(config),
        stats=[],
    )
    try:
        with quiet_torchrec():
            found = planner.plan(model, all_sharders)
    except PlannerError as error:
        raise ConfigError(f"no plan fits: {error}") from None
    _say_what_the_config_misses(modules, found, config)
    return found


def _say_what_the_config_misses(modules: Sequence[Shardable], plan: ShardingPlan, config: ShardingConfig) -> None:
    if others := [f"{each.path or 'the model'} ({type(each.module).__name__})" for each in modules if not each.ours]:
        logger.warning(
            "recplug has no sharder for %s. TorchRec's takes over, with the config's placement and optimizer, but with "
            "fp32 on the wire and no input checks.",
            ", ".join(others),
        )
    shardings = {table.sharding_type for each in modules if each.ours for table in plan.plan[each.path].values()}
    if shardings == {"data_parallel"} and {config.comm.forward, config.comm.backward} != {"fp32"}:
        logger.warning("Every table is data_parallel in this plan, so `comm` has no effect. Place some under `tables`.")

"""From a model and a sharding config to TorchRec's ShardingPlan."""

import logging
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.constants import DDR_CAP, HBM_CAP
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan

from recplug import together
from recplug.config import Cluster, ConfigSource, ShardingConfig, load_config
from recplug.embedding.optimizers import optimizer_params
from recplug.embedding.sharder import sharders
from recplug.errors import ConfigError
from recplug.noise import quiet_torchrec
from recplug.planning import world
from recplug.planning.costs import Costs, device_bytes
from recplug.planning.cuts import Ranks
from recplug.planning.modules import Shardable, shardable_modules
from recplug.planning.options import Enumerator
from recplug.planning.partition import Partitioner
from recplug.planning.proposals import CappedProposer

logger = logging.getLogger("recplug")

_FOR_TABLES = 0.85  # of a rank's memory; the rest is for the dense model, its activations and the batches


def plan(model: nn.Module, config: ConfigSource = None, *, world_size: int | None = None) -> ShardingPlan:
    """Places the tables that the config places, and has TorchRec's planner place the rest. It allocates no table.

    In a process group every rank has to call this, and all get rank 0's plan. With `world_size` it plans for that
    many ranks, alone.
    """
    device = world.device_for(model)
    if world_size is not None or not dist.is_initialized():
        return plan_for(model, load_config(config), 1 if world_size is None else world_size, device)
    loaded = together.all_or_none(lambda: load_config(config))
    modules = shardable_modules(model, together.all_or_none(lambda: sharders(loaded)))
    together.agree({f"the tables of {each.path or 'the model'}": list(each.weights) for each in modules})
    on_rank_0 = dist.get_rank() == 0
    found = together.all_or_none(lambda: plan_for(model, loaded, dist.get_world_size(), device) if on_rank_0 else None)
    return together.from_rank_0(found)


def plan_for(model: nn.Module, config: ShardingConfig, world_size: int, device: torch.device) -> ShardingPlan:
    ranks = ranks_for(config.cluster, world_size)
    all_sharders = sharders(config)
    modules = list(shardable_modules(model, all_sharders))
    if not modules:
        raise ConfigError("the model has no EmbeddingBagCollection or other TorchRec module that is yet to be sharded")
    if config.optimizer:
        optimizer_params(config.optimizer, device.type)  # refuses one that the device lacks
    config.check_patterns(dict.fromkeys(name for module in modules for name in module.weights))
    topology = _topology(config.cluster, ranks, device)
    partitioner = Partitioner(config)
    planner = EmbeddingShardingPlanner(
        topology=topology,
        batch_size=config.cluster.batch_size_per_rank,
        enumerator=Enumerator(modules, config, Costs(topology, config.cluster, ranks)),
        storage_reservation=FixedPercentageStorageReservation(0),
        proposer=CappedProposer(topology),
        partitioner=partitioner,
        stats=[],
    )
    try:
        with quiet_torchrec():
            found = planner.plan(model, all_sharders)
    except PlannerError:
        limit = device_bytes(topology.devices[0].storage, topology)
        raise ConfigError(
            f"no plan fits {world_size} ranks with {limit / 1e9:,.3g} GB each for tables: {partitioner.last_problem}; "
            "add ranks, place fewer tables by hand, or raise cluster.memory_per_rank_gb"
        ) from None
    _say_what_the_config_misses(modules, found, config)
    return found


def ranks_for(cluster: Cluster, world_size: int) -> Ranks:
    if world_size < 1:
        raise ConfigError(f"the world size must be at least 1, not {world_size}")
    if cluster.hosts is None:
        return Ranks(world_size, world.ranks_per_host(world_size))
    if world_size % cluster.hosts:
        raise ConfigError(f"cluster.hosts is {cluster.hosts}, which does not divide the world size of {world_size}")
    return Ranks(world_size, world_size // cluster.hosts)


def _topology(cluster: Cluster, ranks: Ranks, device: torch.device) -> Topology:
    on_gpu = device.type == "cuda"
    if cluster.memory_per_rank_gb:
        memory = cluster.memory_per_rank_gb * 1e9
    elif on_gpu:
        memory = torch.cuda.get_device_properties(device).total_memory if torch.cuda.is_available() else HBM_CAP
    else:
        memory = DDR_CAP
    return Topology(
        world_size=ranks.total,
        local_world_size=ranks.per_host,
        compute_device=device.type,
        **{"hbm_cap" if on_gpu else "ddr_cap": int(_FOR_TABLES * memory)},
        created_by_factory=True,  # or it logs that the job will fail
    )


def _say_what_the_config_misses(modules: Sequence[Shardable], plan: ShardingPlan, config: ShardingConfig) -> None:
    if others := [f"{each.path or 'the model'} ({type(each.module).__name__})" for each in modules if not each.ours]:
        logger.warning(
            "recplug has no sharder for %s. TorchRec's takes over, with the config's placement and optimizer, but with "
            "fp32 on the wire and no input checks.",
            ", ".join(others),
        )
    shardings = {table.sharding_type for each in modules if each.ours for table in plan.plan[each.path].values()}
    if shardings == {"data_parallel"} and config.comm.lossy:
        logger.warning("Every table is data_parallel in this plan, so `comm` has no effect. Place some under `tables`.")

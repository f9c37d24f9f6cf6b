"""From a model and a sharding config to TorchRec's ShardingPlan."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torchrec.distributed.planner.constants import DDR_CAP, HBM_CAP
from torchrec.distributed.types import ModuleSharder, ShardingPlan

from recplug.config import ConfigSource, ShardingConfig, load_config
from recplug.embedding.sharder import TOO_LARGE, all_sharders
from recplug.embedding.tables import IDS_PER_BAG
from recplug.errors import ConfigError
from recplug.planning import memory, world
from recplug.planning.memory import RanksByLimit, gather_limits
from recplug.planning.modules import Shardable, check_model, shardable_modules, tables_to_measure, warn_of_subclasses
from recplug.planning.search import Search
from recplug.planning.traffic import Measured, measure, measure_together
from recplug.utils import distributed
from recplug.utils.distributed import Group

logger = logging.getLogger("recplug")

_FOR_TABLES = 0.85  # of a rank's memory; the rest is for the dense model, its activations and the batches


def plan(
    model: nn.Module,
    config: ConfigSource = None,
    *,
    batches: Any = None,
    world_size: int | None = None,
    process_group: Group = None,
) -> ShardingPlan:
    """Places the tables that the config places, and has TorchRec's planner place the rest. It allocates no table.

    In a process group every rank has to call it, and all get rank 0's plan. If their memory cannot hold that plan, it
    warns, and recplug's sharders then take the plan on the meta device only.

    Args:
        model: The unsharded model.
        config: The sharding config.
        batches: A few of this rank's batches to plan from, as for `shard`. With `world_size`, they stand for every
            rank's.
        world_size: Plans alone, for this many ranks of the config's `cluster`.
        process_group: The ranks to plan for; by default all.

    Returns:
        TorchRec's `ShardingPlan`.

    Raises:
        ConfigError: If no plan meets the config.
        InputError: If `batches` has no sample, or a batch is bad or lacks a feature.

    Example:
        print(recplug.plan(model, "balanced", world_size=128))
    """
    if world_size is not None:
        loaded = load_config(config)
        measured = measure(batches, tables_to_measure(model, all_sharders(loaded)), loaded, world_size)
        return plan_for(model, loaded, world_size, world.device_for(model), measured=measured)
    loaded = distributed.all_or_none(lambda: load_config(config), process_group)
    chosen = distributed.all_or_none(lambda: all_sharders(loaded), process_group)
    return collective_plan(model, loaded, chosen, process_group, batches, must_fit=False)


def collective_plan(
    model: nn.Module,
    config: ShardingConfig,
    sharders: Sequence[ModuleSharder],
    group: Group,
    batches: Any,
    must_fit: bool,
) -> ShardingPlan:
    device, world_size = world.device_for(model, group), distributed.world_size(group)
    modules = shardable_modules(model, sharders)
    distributed.agree({f"the tables of {each.path or 'the model'}": list(each.weights) for each in modules}, group)
    limits = gather_limits(device, group)
    measured = measure_together(batches, tables_to_measure(model, sharders), config, group)

    def find() -> ShardingPlan:
        try:
            return plan_for(model, config, world_size, device, limits, sharders, measured)
        except memory.TooLarge as refusal:
            if must_fit:
                raise
            found = plan_for(model, config, world_size, device, None, sharders, measured)
            logger.warning("This plan serves only the meta device: %s", refusal)
            for placements in found.plan.values():
                for placement in placements.values():
                    setattr(placement, TOO_LARGE, str(refusal))
            return found

    return _on_devices(distributed.on_rank_0(find, group), distributed.gather(str(device), group))


def _on_devices(plan: ShardingPlan, devices: Sequence[str]) -> ShardingPlan:
    """TorchRec's planner numbers the GPUs by `cluster.hosts`, and a ShardedTensor refuses any but its rank's own."""
    for placements in plan.plan.values():
        for placement in placements.values():
            if spec := placement.sharding_spec:
                spec.shards = [
                    replace(shard, placement=f"rank:{rank}/{devices[rank]}")
                    for rank, shard in zip(placement.ranks, spec.shards, strict=True)
                ]
    return plan


def plan_for(
    model: nn.Module,
    config: ShardingConfig,
    world_size: int,
    device: torch.device,
    limits: RanksByLimit | None = None,
    chosen: Sequence[ModuleSharder] | None = None,
    measured: Measured | None = None,
) -> ShardingPlan:
    """`limits` is the memory of the ranks that will run the plan, where they exist already."""
    chosen = chosen or all_sharders(config)
    check_model(model, chosen)
    warn_of_subclasses(model, chosen)
    search = Search(model, config, world_size, device.type, chosen, measured or {})
    if config.cluster.memory_per_rank_gb:
        stated = config.cluster.memory_per_rank_gb * 1e9
    elif device.type == "cuda":
        stated = torch.cuda.get_device_properties(device).total_memory if torch.cuda.is_available() else HBM_CAP
    else:
        stated = max([DDR_CAP, *(limit.size_bytes / _FOR_TABLES for limit in limits or ())])
    cap = _FOR_TABLES * stated
    found = _plan_within_limits(search, cap, limits) if limits else search.within(cap)
    for module in search.modules:
        for name, placement in found.plan[module.path].items():
            if traffic := search.measured.get(module.wanted(name)):
                setattr(placement, IDS_PER_BAG, traffic.ids_per_bag or None)
    _say_what_the_config_misses(search.modules, found, config)
    return found


def _plan_within_limits(search: Search, cap_bytes: float, limits: RanksByLimit) -> ShardingPlan:
    """The plan under the cap if it leaves room to spare, else one that shares the memory evenly, else any that fits.

    TorchRec's planner knows no memory that ranks share. An even share alone would refuse plans that fit.
    """
    memory.check_total(search, limits)
    first = search.within(cap_bytes)
    needed = memory.plan_storage(first, search)
    if memory.overflow(needed, limits, _FOR_TABLES):
        even_share = memory.even_share_bytes(limits, on_gpu=search.device_type == "cuda")
        for share in (_FOR_TABLES, 1):
            with suppress(ConfigError):  # no plan under this cap
                other = search.within(min(cap_bytes, share * even_share))
                if not memory.overflow(memory.plan_storage(other, search), limits):
                    return other
        memory.check_plan(needed, limits)
    return first


def _say_what_the_config_misses(modules: Sequence[Shardable], plan: ShardingPlan, config: ShardingConfig) -> None:
    if others := [f"{each.path or 'the model'} ({each.kind})" for each in modules if not each.ours]:
        logger.warning(
            "recplug has no sharder for %s. TorchRec's takes over, with the config's placement and optimizer, but with "
            "fp32 on the wire and no input checks.",
            ", ".join(others),
        )
    shardings = {table.sharding_type for each in modules if each.ours for table in plan.plan[each.path].values()}
    if shardings == {"data_parallel"} and config.comm.lossy:
        logger.warning("Every table is data_parallel in this plan, so `comm` has no effect. Place some under `tables`.")

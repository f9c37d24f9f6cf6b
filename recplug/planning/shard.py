"""The one line that shards a model."""

import re

from torch import Tensor, nn
from torchrec.distributed import DistributedModelParallel

from recplug.config import ConfigSource
from recplug.embedding.sharder import sharders
from recplug.planning import world
from recplug.planning.modules import shardable_modules
from recplug.planning.planner import collective_plan
from recplug.utils.log_filters import quiet_torchrec


def shard(model: nn.Module, config: ConfigSource = None) -> DistributedModelParallel:
    """Shards the model's embedding collections over all ranks, in place, and replicates the rest of it.

    Use it in place of `DistributedModelParallel(model)`. Every rank has to call it.

    Args:
        model: Any module with TorchRec collections inside. It may be on the meta device, or hold weights, which are
            kept.
        config: The sharding config: a file, a shipped config's name, a dict or a `ShardingConfig`.

    Returns:
        TorchRec's `DistributedModelParallel`.

    Raises:
        ConfigError: On every rank, if the config is wrong, the ranks differ, or the tables do not fit in memory.

    Example:
        model = recplug.shard(model, "balanced")
    """
    device = world.device_for(model)
    world.join(device)
    # First, since it raises a mistake in any rank's config on all of them.
    placed = collective_plan(model, config, must_fit=True)
    all_sharders = sharders(config)
    # TorchRec's sharders discard the tables of a module on the CPU.
    tables = {
        each.path: {key: weight for key, weight in each.module.state_dict().items() if _is_held_table(key, weight)}
        for each in shardable_modules(model, all_sharders)
        if not each.ours
    }
    sharded = DistributedModelParallel(
        model, device=device, plan=placed, sharders=all_sharders, init_data_parallel=False
    )
    with quiet_torchrec():
        sharded.init_data_parallel()
    for path, weights in tables.items():
        if weights:
            sharded.module.get_submodule(path).load_state_dict(weights, strict=False)
    return sharded


def _is_held_table(key: str, weight: Tensor) -> bool:
    return weight.is_cpu and re.search(r"(^|\.)(embedding_bags|embeddings)\.[^.]+\.weight$", key) is not None

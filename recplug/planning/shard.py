"""The one line that shards a model."""

from torch import nn
from torchrec.distributed import DistributedModelParallel

from recplug.config import ConfigSource, load_config
from recplug.embedding.sharder import sharders
from recplug.planning import world
from recplug.planning.planner import plan


def shard(model: nn.Module, config: ConfigSource = None) -> DistributedModelParallel:
    """Shards the model's embedding collections over all ranks, in place, and replicates the rest of it.

    The model may be on the meta device, or hold weights, which are kept. Every rank has to call this.
    """
    config = load_config(config)
    device = world.device_for(model)
    world.join(device)
    return DistributedModelParallel(model, device=device, plan=plan(model, config), sharders=sharders(config))

"""The ways of sharding each table that the config leaves to TorchRec's planner."""

from collections.abc import Mapping

from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import Shard, ShardingOption
from torchrec.distributed.types import ShardingType

from recplug.config import ShardingConfig
from recplug.embedding.tables import SHARDING_TYPES
from recplug.errors import ConfigError
from recplug.planning.modules import Shardable


def constraints_for(name: str, module: Shardable, config: ShardingConfig, world_size: int) -> ParameterConstraints:
    entry = config.table(name)
    for rank in entry.placed_ranks or ():
        if rank >= world_size:
            raise ConfigError(f"table {name!r} is placed on rank {rank}, but the world size is {world_size}")
    # TorchRec's sharders leave a data-parallel table to the dense optimizer.
    may_replicate = not entry.comm.lossy and (module.ours or config.optimizer is None)
    if not module.ours and (entry.comm.lossy or (entry.sharding == "data_parallel" and not may_replicate)):
        asked = "a `comm` of its own" if entry.comm.lossy else "the config's optimizer while it is data_parallel"
        raise ConfigError(
            f"table {name!r} cannot have {asked}: recplug does not shard a {type(module.module).__name__}"
        )
    if entry.sharding:
        types: list[str] = [entry.sharding]
    elif not module.ours:
        types = [each.value for each in ShardingType if each.value != "grid_shard"]
        types = [each for each in types if may_replicate or each != "data_parallel"]
    elif world_size == 1:  # so that one rank shows what a lossy format does to every table
        types = ["table_wise"]
    else:
        types = [each for each in SHARDING_TYPES if may_replicate or each != "data_parallel"]
    features = module.features_per_table[name]
    return ParameterConstraints(sharding_types=types, pooling_factors=[entry.pooling_factor or 1.0] * features)


class Enumerator(EmbeddingEnumerator):
    """Cuts the tables that the config splits, before TorchRec prices them."""

    def __init__(
        self,
        topology: Topology,
        batch_size: int,
        constraints: Mapping[str, ParameterConstraints],
        config: ShardingConfig,
    ) -> None:
        super().__init__(topology, batch_size, constraints)
        self._config = config
        self._ranks = topology.world_size

    def populate_estimates(self, sharding_options: list[ShardingOption]) -> None:
        for option in sharding_options:
            entry = self._config.table(option.name)
            if entry.sharding == "column_wise":
                option.shards = _column_shards(option, len(entry.ranks) if entry.ranks else None, self._ranks)
        # A column-wise table of one shard is a table-wise table.
        sharding_options[:] = [
            option
            for option in sharding_options
            if option.sharding_type != "column_wise"
            or len(option.shards) > 1
            or self._config.table(option.name).sharding
        ]
        super().populate_estimates(sharding_options)


def _column_shards(option: ShardingOption, count: int | None, world_size: int) -> list[Shard]:
    """Equal shards: as many as asked for, or else as many as there are ranks, if the width allows."""
    rows, dim = option.tensor.shape
    if count is None:
        count = max((each for each in range(1, world_size + 1) if dim % (4 * each) == 0), default=1)
    if dim % (4 * count):
        raise ConfigError(
            f"table {option.name!r} cannot be split column-wise in {count}: its {dim} columns do not give equal shards "
            "whose width is a multiple of 4; change `ranks`"
        )
    width = dim // count
    return [Shard(size=[rows, width], offset=[0, column]) for column in range(0, dim, width)]

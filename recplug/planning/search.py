"""TorchRec's planner, fitted with the enumerator, costs, proposer and partitioner that follow the config."""

from collections.abc import Sequence

from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ModuleSharder, ShardingPlan
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from recplug.config import ShardingConfig
from recplug.embedding.lookup.optimizers import optimizer_params
from recplug.embedding.resolve import table_configs
from recplug.errors import ConfigError, did_you_mean, quote
from recplug.planning.costs import Costs, gigabytes
from recplug.planning.modules import shardable_modules
from recplug.planning.options import Enumerator
from recplug.planning.partition import Partitioner
from recplug.planning.proposals import CappedProposer
from recplug.planning.world import ranks_for
from recplug.utils.log_filters import quiet_torchrec


class Search:
    def __init__(
        self,
        model: nn.Module,
        config: ShardingConfig,
        world_size: int,
        device_type: str,
        sharders: Sequence[ModuleSharder],
    ) -> None:
        self.config, self.device_type = config, device_type
        self.ranks = ranks_for(config.cluster, world_size)
        self._model, self._sharders = model, list(sharders)
        self.modules = list(shardable_modules(model, self._sharders))
        if not self.modules:
            raise ConfigError(
                "the model has no EmbeddingBagCollection or other TorchRec module that is yet to be sharded"
            )
        optimizer_params(config.optimizer, device_type)  # refuses one that the device lacks
        config.check_patterns(dict.fromkeys(name for module in self.modules for name in module.weights))
        pooled = [table_configs(each.module) for each in self.modules if each.ours and each.pooled]
        keys = [key for tables in pooled for names in get_embedding_names_by_table(tables) for key in names]
        if unknown := [key for key in config.output_order if key not in keys]:
            hint = did_you_mean(unknown[0], keys) if keys else "recplug shards no pooled collection here, so remove it"
            raise ConfigError(f"output_order: no pooled output has {quote(unknown[0])}; {hint}")

    def within(self, cap_bytes: float) -> ShardingPlan:
        """The fastest plan in which no rank's tables and lookups take more than this of its device's memory."""
        config, ranks = self.config, self.ranks
        topology = Topology(
            world_size=ranks.total,
            local_world_size=ranks.per_host,
            compute_device=self.device_type,
            **{"hbm_cap" if self.device_type == "cuda" else "ddr_cap": max(int(cap_bytes), 1)},  # 0 means its default
            created_by_factory=True,  # or it logs that the job will fail
        )
        partitioner = Partitioner(config)
        planner = EmbeddingShardingPlanner(
            topology=topology,
            batch_size=config.cluster.batch_size_per_rank,
            enumerator=Enumerator(self.modules, config, Costs(topology, config.cluster, ranks)),
            storage_reservation=FixedPercentageStorageReservation(0),
            proposer=CappedProposer(topology),
            partitioner=partitioner,
            stats=[],
        )
        try:
            with quiet_torchrec():
                return planner.plan(self._model, self._sharders)
        except PlannerError:
            raise ConfigError(
                f"no plan fits {ranks.total} ranks with {gigabytes(cap_bytes)} each for tables: "
                f"{partitioner.last_problem}; add ranks, "
                "place fewer tables by hand, or raise cluster.memory_per_rank_gb"
            ) from None

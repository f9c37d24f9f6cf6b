"""Settles how each table of a collection runs, from the module, the plan and the config."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any, TypeAlias

from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ParameterSharding

from recplug.config import ShardingConfig
from recplug.embedding.lookup.int32 import IndexType, choose_index_types
from recplug.embedding.tables import TableSpec, describe_table
from recplug.utils import compat
from recplug.utils.log_filters import quiet_torchrec

Module: TypeAlias = EmbeddingBagCollection | EmbeddingCollection


@dataclass(frozen=True)
class Resolved:
    tables: dict[str, TableSpec]  # in the module's order
    index_types: dict[str, IndexType]
    checked: bool

    def facts(self) -> dict[str, str]:
        """The settings that all ranks must have alike, by the name under which a difference is reported."""
        facts = {"the tables": str(list(self.tables)), "check_inputs": str(self.checked)}
        for name, table in self.tables.items():
            found = {
                "the shape": (table.rows, table.dim),
                "the features": table.features,
                "the pooling": ("weighted " * table.weighted)
                + ("mean" if table.mean else table.tbe_pooling.value.lower()),
                "the placement": (table.sharding, *(astuple(shard) for shard in table.shards)),
                "the formats": [
                    f"{each.name}/{each.group_size}" if each.grouped else each.name for each in table.formats
                ],
                "the index type": self.index_types[name].name,
                "the optimizer": {key: table.fused_params.get(key) for key in ("optimizer", "learning_rate")},
            }
            facts |= {f"{what} of table {name!r}": str(value) for what, value in found.items()}
        return facts

    def tbe_params(self, name: str, rank: int) -> dict[str, Any]:
        """The fused parameters from which TorchRec builds the table's TBE on a rank."""
        # FBGEMM's CPU backward takes a table without rows for a part of the next one.
        has_rows = self.tables[name].rows_on(rank) > 0
        return {
            # Where the sender has not checked the ids, FBGEMM's own check keeps them inside the table's memory.
            "bounds_check_mode": BoundsCheckMode.NONE if self.checked else BoundsCheckMode.WARNING,
            **self.tables[name].fused_params,
            compat.TBE_GROUP_KEY: (self.tables[name].tbe_key, has_rows),
            "embedding_table_index_type": self.index_types[name].dtype,
            "embedding_table_offset_type": self.index_types[name].dtype,
        }


def table_configs(module: Module) -> list[Any]:
    return module.embedding_bag_configs() if isinstance(module, EmbeddingBagCollection) else module.embedding_configs()


def resolve(
    module: Module,
    plan: Mapping[str, ParameterSharding],
    config: ShardingConfig,
    fused_params: dict[str, Any] | None,
    device_type: str,
) -> Resolved:
    """Merges the module, the plan, the config and the sharder's fused parameters, or raises a ConfigError."""
    with quiet_torchrec():
        if isinstance(module, EmbeddingBagCollection):
            infos = ShardedEmbeddingBagCollection.create_grouped_sharding_infos(
                module, plan, "embedding_bags.", fused_params
            )
        else:
            infos = ShardedEmbeddingCollection.create_grouped_sharding_infos(module, plan, fused_params)
    info_of = {info.embedding_config.name: info for group in infos.values() for info in group}
    tables = {each.name: describe_table(info_of[each.name], config, device_type) for each in table_configs(module)}
    return Resolved(tables, choose_index_types(list(tables.values()), config.indices), config.check_inputs)

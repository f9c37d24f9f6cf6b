"""Settles how each table of a collection runs, from the module, the plan and the config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo

from recplug import upstream
from recplug.config import ShardingConfig
from recplug.embedding.index_types import IndexType, choose_index_types
from recplug.embedding.tables import Table, describe_table

InfosBySharding = Mapping[str, Sequence[EmbeddingShardingInfo]]


@dataclass(frozen=True)
class Resolved:
    tables: list[Table]  # in the module's order
    index_types: dict[str, IndexType]
    infos: dict[str, list[EmbeddingShardingInfo]]  # from which TorchRec builds the TBEs


def resolve(names: Sequence[str], infos: InfosBySharding, config: ShardingConfig, device_type: str) -> Resolved:
    """`infos` is TorchRec's own reading of the module and the plan."""
    info_of = {info.embedding_config.name: info for group in infos.values() for info in group}
    tables = {name: describe_table(info_of[name], config, device_type) for name in names}
    index_types = choose_index_types(list(tables.values()), config.indices)

    def adapted(info: EmbeddingShardingInfo) -> EmbeddingShardingInfo:
        name = info.embedding_config.name
        params = {
            "bounds_check_mode": BoundsCheckMode.NONE,  # the ids were checked before they were sent
            **tables[name].fused_params,
            upstream.TBE_GROUP_KEY: tables[name].tbe_key,
            "embedding_table_index_type": index_types[name].dtype,
            "embedding_table_offset_type": index_types[name].dtype,
        }
        table = replace(info.embedding_config, pooling=tables[name].tbe_pooling)
        return replace(info, embedding_config=table, fused_params=params)

    adapted_infos = {sharding: [adapted(info) for info in group] for sharding, group in infos.items()}
    return Resolved(list(tables.values()), index_types, adapted_infos)

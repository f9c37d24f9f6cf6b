"""The sharded EmbeddingBagCollection."""

from typing import Any

import torch
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionAwaitable, ShardedEmbeddingBagCollection
from torchrec.distributed.types import Awaitable, ShardingEnv

from recplug.embedding.base import Collection, Context
from recplug.embedding.tables import TWO_LEVEL
from recplug.utils import compat


class RecplugEmbeddingBagCollection(Collection, ShardedEmbeddingBagCollection):
    @classmethod
    def create_embedding_bag_sharding(
        cls, sharding_infos: list[EmbeddingShardingInfo], env: ShardingEnv, device: torch.device, **options: Any
    ) -> Any:
        if sharding_infos[0].param_sharding.sharding_type in TWO_LEVEL:
            return compat.PlacedSharding(sharding_infos, env, device)
        return super().create_embedding_bag_sharding(sharding_infos, env, device, **options)

    def _result(self, ctx: Context, rows: Awaitable) -> EmbeddingBagCollectionAwaitable:
        return EmbeddingBagCollectionAwaitable([rows], self.layout.dims, self.layout.names)

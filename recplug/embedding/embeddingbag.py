"""The sharded EmbeddingBagCollection. Its step is in base.py, and this file adds what is particular to pooling."""

from functools import cached_property
from typing import Any

import torch
from torchrec import KeyedTensor
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionAwaitable, ShardedEmbeddingBagCollection
from torchrec.distributed.sharding.cw_sharding import CwPooledEmbeddingSharding
from torchrec.distributed.types import Awaitable, ShardingEnv

from recplug.embedding.base import ShardedCollection, StepContext
from recplug.embedding.conventions import LazyResult
from recplug.embedding.output.output_dist import OutputDist
from recplug.embedding.tables import TWO_LEVEL


class RecplugEmbeddingBagCollection(ShardedCollection, ShardedEmbeddingBagCollection):
    """Takes a KeyedJaggedTensor, and returns a KeyedTensor of [samples, sum of dims] in the unsharded order."""

    @classmethod
    def create_embedding_bag_sharding(
        cls, sharding_infos: list[EmbeddingShardingInfo], env: ShardingEnv, device: torch.device, **options: Any
    ) -> Any:
        if sharding_infos[0].param_sharding.sharding_type in TWO_LEVEL:
            return _PlacedSharding(sharding_infos, env, device)
        return super().create_embedding_bag_sharding(sharding_infos, env, device, **options)

    def set_output_order(self, order: list[str]) -> None:
        """Every rank has to set the same. A result that is under way keeps its order, and its routes."""
        self.layout.output_order = order
        self.__dict__.pop("_dims", None)
        self._output_dist = OutputDist(self.layout, self.tbes, self.group, self.device)
        for new, old in zip(self._output_dist.exchanges, self.exchanges, strict=True):
            new.wire_bytes, new.fp32_wire_bytes = old.wire_bytes, old.fp32_wire_bytes
        self.exchanges = self._output_dist.exchanges

    @cached_property
    def _dims(self) -> list[int]:
        dims = dict(zip(self.layout.names, self.layout.dims, strict=True))
        return [dims[name] for name in self.layout.output_order]

    def _result(self, ctx: StepContext, rows: Awaitable) -> EmbeddingBagCollectionAwaitable:
        return _PooledAwaitable([rows], self._dims, self.layout.output_order)


class _PooledAwaitable(LazyResult, EmbeddingBagCollectionAwaitable):
    def _wait_impl(self) -> KeyedTensor:
        (values,) = self._awaitables[0].wait()
        return KeyedTensor(self._embedding_names, self._embedding_dims, values)


class _PlacedSharding(CwPooledEmbeddingSharding):
    """Builds each shard where the plan puts it, whatever its rows.

    TorchRec's two-level shardings take their hosts from the environment, and make process groups that recplug would
    never use.
    """

    def _shard(self, sharding_infos: Any) -> Any:
        tables_per_rank = super()._shard(sharding_infos)
        for tables in tables_per_rank:
            for table in tables:
                table.local_rows = table.local_metadata.shard_sizes[0]
        return tables_per_rank

"""The sharded EmbeddingBagCollection and EmbeddingCollection: what each adds to the step of step.py."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torchrec import EmbeddingCollection, JaggedTensor, KeyedTensor
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionAwaitable, ShardedEmbeddingBagCollection
from torchrec.distributed.sharding.cw_sharding import CwPooledEmbeddingSharding
from torchrec.distributed.types import Awaitable, LazyAwaitable, ShardingEnv

from recplug.config import ShardingConfig
from recplug.embedding.conventions import LazyResult
from recplug.embedding.output.output_dist import OutputDist
from recplug.embedding.step import ShardedCollection, StepContext
from recplug.embedding.tables import TWO_LEVEL
from recplug.kernels import segments
from recplug.kernels.bags import Bags, LocalBatch
from recplug.utils import compat
from recplug.utils.arrays import bounds_of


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
        self._output_dist = OutputDist(self.layout, self.tbes, self.group, self.device, self.memory)
        for new, old in zip(self._output_dist.exchanges, self.exchanges, strict=True):
            new.wire_bytes = old.wire_bytes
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


@dataclass
class SequenceContext(StepContext):
    kept: tuple[torch.Tensor, ...] = ()  # the lengths and the ids that the result repeats
    samples: Sequence[int] = ()  # each output's number of lengths

    def record_stream(self, stream: torch.Stream) -> None:
        super().record_stream(stream)
        for tensor in self.kept:
            tensor.record_stream(stream)


class RecplugEmbeddingCollection(ShardedCollection, ShardedEmbeddingCollection):
    """Takes a KeyedJaggedTensor, and returns for each feature a JaggedTensor whose values are [ids, dim].

    In the step, each id is a bag of its own.
    """

    context_type: type[StepContext] = SequenceContext

    def __init__(self, config: ShardingConfig, module: EmbeddingCollection, *args: Any, **options: Any) -> None:
        super().__init__(config, module, *args, **options)
        self.returns_ids = compat.wrapped_collection(module).need_indices()

    def _one_row_a_bag(self, ctx: StepContext, batch: LocalBatch) -> LocalBatch:
        assert isinstance(ctx, SequenceContext)
        bags = batch.bags
        ctx.samples = batch.result_rows.tolist()
        singles = Bags.of_one(bags.ids, bags.id_counts)
        if batch.inverse is None:
            ctx.kept = bags.lengths, bags.ids
            return LocalBatch.plain(singles)
        # Each sample gets the rows of the bag that it points to.
        lengths = bags.lengths[batch.inverse]
        offsets = segments.offsets(lengths)
        bounds = segments.read(offsets, bounds_of(batch.result_rows))
        shifts = segments.offsets(bags.lengths)[batch.inverse] - offsets[:-1]
        total = int(bounds[-1])
        inverse = segments.repeated(shifts, lengths, total) + torch.arange(total, device=lengths.device)
        ctx.kept = lengths, bags.ids[inverse]
        return LocalBatch(singles, np.diff(bounds), inverse, batch.mapped)

    def _result(self, ctx: StepContext, rows: Awaitable) -> LazyAwaitable:
        assert isinstance(ctx, SequenceContext)
        lengths, ids = ctx.kept
        return _SequenceAwaitable(
            rows, self.layout.names, lengths.split(ctx.samples), ids if self.returns_ids else None
        )


class _SequenceAwaitable(LazyResult):
    def __init__(
        self, rows: Awaitable, names: Sequence[str], lengths: Sequence[torch.Tensor], ids: torch.Tensor | None
    ) -> None:
        super().__init__()
        self._rows = rows
        self._names = names
        self._lengths = lengths
        self._ids = ids

    def _wait_impl(self) -> dict[str, JaggedTensor]:
        matrices = self._rows.wait()
        ids = [None] * len(matrices) if self._ids is None else self._ids.split([len(matrix) for matrix in matrices])
        return {
            name: JaggedTensor(values=matrix, weights=own_ids, lengths=lengths)
            for name, matrix, own_ids, lengths in zip(self._names, matrices, ids, self._lengths, strict=True)
        }

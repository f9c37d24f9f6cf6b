"""The sharded EmbeddingCollection. It runs the step in base.py, with each id as a bag of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchrec import EmbeddingCollection, JaggedTensor
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.types import Awaitable, LazyAwaitable

from recplug.config import ShardingConfig
from recplug.embedding.base import ShardedCollection, StepContext
from recplug.embedding.conventions import LazyResult
from recplug.embedding.input.bags import Bags, LocalBatch
from recplug.utils import compat, segments
from recplug.utils.arrays import bounds_of


class RecplugEmbeddingCollection(ShardedCollection, ShardedEmbeddingCollection):
    """Takes a KeyedJaggedTensor, and returns for each feature a JaggedTensor whose values are [ids, dim]."""

    def __init__(self, config: ShardingConfig, module: EmbeddingCollection, *args: Any, **options: Any) -> None:
        super().__init__(config, module, *args, **options)
        self.returns_ids = compat.wrapped_collection(module).need_indices()

    def _one_row_a_bag(self, ctx: StepContext, batch: LocalBatch) -> LocalBatch:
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

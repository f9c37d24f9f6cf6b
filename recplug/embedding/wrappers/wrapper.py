"""What the sharded wrappers share: TorchRec's class holds their state, and the collection inside runs their step."""

from typing import Any

import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_types import KJTList, ShardedEmbeddingModule
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

from recplug.embedding import pipelines
from recplug.embedding.step import ShardedCollection, StepContext
from recplug.errors import ConfigError
from recplug.utils import compat


class ShardedWrapper(ShardedEmbeddingModule):
    """Mixin that hands each stage of a step to `collection`. List it before TorchRec's class."""

    @property
    def collection(self) -> ShardedCollection:
        return next(child for child in self.children() if isinstance(child, ShardedCollection))

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def create_context(self) -> StepContext:
        return self.collection.create_context()

    def input_dist(self, ctx: StepContext, features: KeyedJaggedTensor) -> Any:
        return self.collection.input_dist(ctx, features)

    def prefetch(self, dist_input: KJTList, forward_stream: torch.Stream | None = None, ctx: Any = None) -> None:
        self.collection.prefetch(dist_input, forward_stream, ctx)

    def compute(self, ctx: StepContext, dist_input: KJTList) -> list[torch.Tensor]:
        return self.collection.compute(ctx, dist_input)

    def output_dist(self, ctx: StepContext, output: list[torch.Tensor]) -> Any:
        return self.collection.output_dist(ctx, output)

    def compute_and_output_dist(self, ctx: StepContext, input: KJTList) -> Any:
        if compat.has_hooks(self.collection):
            raise ConfigError(
                "a hook on the collection inside a sharded wrapper would never run; put it on the wrapper"
            )
        return pipelines.compute_and_output_dist(self, ctx, input)

    def extra_repr(self) -> str:
        return ""


def sharder_that_gives(collection: ShardedCollection) -> Any:
    """TorchRec's wrappers ask a sharder for their collection, and recplug's is built already."""
    sharder = EmbeddingBagCollectionSharder() if collection.layout.pooled else EmbeddingCollectionSharder()
    sharder.shard = lambda *_, **__: collection
    return sharder

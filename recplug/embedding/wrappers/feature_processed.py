"""The sharded FeatureProcessedEmbeddingBagCollection.

A pipeline runs the input dist a step early, before the optimizer has stepped the processor, so no weight may be
computed there. For TorchRec's position weights, each id travels with its position, and its owner looks the weight up.
Any other processor runs in `compute`, on the requesting rank's whole batch, and the input dist follows it there.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.fp_embeddingbag import ShardedFeatureProcessedEmbeddingBagCollection
from torchrec.distributed.types import NoWait, ParameterSharding, ShardingEnv
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from recplug.embedding.conventions import gradient_divisor
from recplug.embedding.input.ids_all_to_all import ReceivedBags
from recplug.embedding.input.validate import BatchValidator
from recplug.embedding.step import ShardedCollection, StepContext, StepHooks
from recplug.embedding.wrappers.wrapper import ShardedWrapper, sharder_that_gives
from recplug.errors import ConfigError, InputError, clip
from recplug.kernels import segments
from recplug.kernels.bags import Bags, LocalBatch
from recplug.utils import compat, devices
from recplug.utils.arrays import INT32_MAX, ints, starts_of

logger = logging.getLogger("recplug")

_MOST_POSITIONS = 2**24  # they travel in place of fp32 weights


class RecplugFeatureProcessedCollection(ShardedWrapper, ShardedFeatureProcessedEmbeddingBagCollection):
    """The processors are dense parameters, whose gradients DDP averages."""

    def __init__(
        self,
        module: FeatureProcessedEmbeddingBagCollection,
        collection: ShardedCollection,
        plan: dict[str, ParameterSharding],
        env: ShardingEnv,
    ) -> None:
        processors, outputs = compat.feature_processors(module), collection.layout.outputs
        if not any(parameter.is_meta for parameter in processors.parameters()):
            processors.to(collection.device)  # TorchRec would also reset them
        super().__init__(module, plan, sharder_that_gives(collection), env, collection.device)
        self.train(module.training)
        features = list(dict.fromkeys(output.feature for output in outputs))
        reason = _why_not_by_position(self._feature_processors, features, collection)
        self._runs_in_compute = reason is not None
        collection.hooks = (_AnyProcessor if reason else _PositionWeights)(collection, self._feature_processors)
        if reason and collection.group.rank() == 0:
            dedup = ", and their bags are not deduplicated while its weights train, as each needs its own gradient"
            logger.warning(
                "The feature processor of table %r %s. So it runs on the whole batch just before the lookup: a "
                "pipeline cannot send this collection's ids ahead%s.",
                outputs[0].table.name,
                reason,
                dedup * any(table.dedup is True for table in collection.layout.tables),
            )
        if reason and any(table.fused_params.get("prefetch_pipeline") for table in collection.layout.tables):
            raise ConfigError(f"the feature processor of table {outputs[0].table.name!r} rules out prefetch_pipeline")

    def preprocess_input(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """TorchRec's own would write positions into the user's batch."""
        return args, kwargs

    def input_dist(self, ctx: StepContext, features: KeyedJaggedTensor) -> KJTListSplitsAwaitable:
        if not self._runs_in_compute:
            return super().input_dist(ctx, features)
        ctx.input_stream = devices.current_stream(self.collection.device)
        return KJTListSplitsAwaitable([NoWait(NoWait(features))], ctx)

    def prefetch(self, *args: Any, **kwargs: Any) -> None:
        if not self._runs_in_compute:
            super().prefetch(*args, **kwargs)

    def compute(self, ctx: StepContext, dist_input: KJTList) -> list[torch.Tensor]:
        if self._runs_in_compute:
            devices.take_over([dist_input], ctx.input_stream, self.collection.device)
            dist_input = super().input_dist(ctx, dist_input[0]).wait().wait()
        return super().compute(ctx, dist_input)


def _why_not_by_position(processors: nn.Module, features: Sequence[str], collection: ShardedCollection) -> str | None:
    parts = list(processors.values()) if isinstance(processors, nn.ModuleDict) else [processors]
    for part in parts:
        if type(part) not in (PositionWeightedModule, PositionWeightedModuleCollection):
            return f"is a {type(part).__name__}, whose weights may depend on more than a position"
        if compat.has_hooks(part):
            return "has hooks"
    if any(table.mean for table in collection.layout.tables):
        return "feeds a weighted mean"
    if sum(map(len, _position_weights(processors, features).values())) >= _MOST_POSITIONS:
        return f"has {_MOST_POSITIONS:,} positions or more"
    return None


def _position_weights(processors: Any, features: Sequence[str]) -> Mapping[str, torch.Tensor]:
    if isinstance(processors, nn.ModuleDict):
        return {feature: processors[feature].get_parameter("position_weight") for feature in features}
    weights = processors.position_weights
    return {feature: weights[feature] for feature in features if feature in weights}


class _PositionWeights(StepHooks):
    """In place of its weight, an id carries an index into all features' position weights, laid end to end.

    A 1 is appended to those, for the features that have no processor.
    """

    def __init__(self, collection: ShardedCollection, processors: nn.Module) -> None:
        self._processors, self._group, self._device = processors, collection.group, collection.device
        self._features = [output.feature for output in collection.layout.outputs]
        sizes = {feature: len(weights) for feature, weights in _position_weights(processors, self._features).items()}
        starts = dict(zip(sizes, starts_of(ints(sizes.values())).tolist(), strict=True))
        self._unweighted = sum(sizes.values())
        self._starts = ints(starts.get(feature, self._unweighted) for feature in self._features)
        self._longest = ints(sizes.get(feature, INT32_MAX) for feature in self._features)

    def read(self, validator: BatchValidator, features: KeyedJaggedTensor) -> LocalBatch:
        if any(map(compat.has_hooks, self._processors.modules())):
            raise InputError("a feature processor got a hook after sharding, which would never run; register it before")
        return validator.read(features, weights_from=self._indices)

    def _indices(self, validator: BatchValidator, bags: Bags) -> torch.Tensor:
        validator.check_lengths(bags, self._longest, "position weights")
        positions = torch.arange(len(bags.ids), device=self._device) - bags.per_id(segments.offsets(bags.lengths)[:-1])
        return segments.shifted(positions, self._starts, bags.id_counts).clamp_(max=self._unweighted).float()

    def on_arrival(self, ctx: StepContext, received: ReceivedBags) -> ReceivedBags:
        assert received.weights is not None
        parts = [each.float() for each in _position_weights(self._processors, self._features).values()]
        weights = _Undivided.apply(torch.cat([*parts, received.weights.new_ones(1)]), gradient_divisor(self._group))
        return replace(received, weights=weights.index_select(0, received.weights.int()))


class _Undivided(torch.autograd.Function):
    """Undoes the exchange's division of a gradient by the world size, since DDP will divide it too."""

    @staticmethod
    def forward(ctx: Any, weights: torch.Tensor, divisor: int) -> torch.Tensor:
        ctx.divisor = divisor
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient * ctx.divisor, None


class _AnyProcessor(StepHooks):
    def __init__(self, collection: ShardedCollection, processors: nn.Module) -> None:
        self._processors, self._rank = processors, collection.group.rank()

    def read(self, validator: BatchValidator, features: KeyedJaggedTensor) -> LocalBatch:
        try:
            processed = self._processed(features)
        except Exception as error:  # whatever it is, the other ranks have to hear of it
            problem = f"its feature processor failed: {clip(repr(error))}"
            raise InputError(f"the batch on rank {self._rank}: {problem}") from error
        return validator.read(processed)

    def _processed(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        if isinstance(self._processors, nn.ModuleDict):
            done = KeyedJaggedTensor.from_jt_dict({key: each(features[key]) for key, each in self._processors.items()})
        else:
            done = self._processors(features)
        if (inverse := features.inverse_indices_or_none()) is None or done.inverse_indices_or_none():
            return done
        # TorchRec's processors drop what makes a batch a variable one.
        bags = dict(zip(features.keys(), features.stride_per_key(), strict=True))
        keys, tensors = done.keys(), (done.values(), done.weights_or_none(), done.lengths())
        strides = [[bags[key]] for key in keys]
        return KeyedJaggedTensor(keys, *tensors, stride_per_key_per_rank=strides, inverse_indices=inverse)

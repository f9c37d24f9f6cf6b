"""The sharders that TorchRec calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_types import BaseEmbeddingSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.pec_embedding import PECEmbeddingCollectionSharder
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ModuleSharder, ParameterSharding, ShardingEnv

from recplug.config import ConfigSource, ShardingConfig, load_embedding_config
from recplug.embedding.base import ShardedCollection
from recplug.embedding.embeddingbag import RecplugEmbeddingBagCollection
from recplug.embedding.lookup.optimizers import optimizer_params
from recplug.embedding.resolve import Module
from recplug.embedding.sequence import RecplugEmbeddingCollection
from recplug.embedding.tables import FUSED_KERNELS, POOLED_SHARDINGS, SEQUENCE_SHARDINGS
from recplug.errors import ConfigError

# The planner sets this attribute on the placements of a plan that the ranks' memory cannot hold, with the reason. Such
# a plan still shards onto the meta device.
TOO_LARGE = "recplug_too_large"


class _Sharder(BaseEmbeddingSharder):
    """Mixin that builds recplug's sharded module. List it before TorchRec's sharder."""

    def __init__(self, config: ConfigSource, fused_params: dict[str, Any] | None, **options: Any) -> None:
        super().__init__(fused_params)
        self.config = load_embedding_config(config, type(self).__name__)
        self._options = options

    def shard(
        self,
        module: Module,
        params: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedCollection:
        device = torch.empty(0, device=device or "cpu").device  # with the index of a GPU
        for placement in params.values():
            if device.type != "meta" and (reason := getattr(placement, TOO_LARGE, None)):
                raise ConfigError(reason)
        return self.sharded_module_type(
            self.config, module, params, env, device, self.fused_params, module_fqn=module_fqn, **self._options
        )

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        offered = super().compute_kernels(sharding_type, compute_device_type)
        return [kernel for kernel in offered if kernel in (*FUSED_KERNELS, "dense")]


class RecplugSharder(_Sharder, EmbeddingBagCollectionSharder):
    """The sharder for `EmbeddingBagCollection`.

    Args:
        config: The sharding config.
        fused_params: Arguments for FBGEMM's TBE, as for TorchRec's sharder.
        sharded_module_order_overwrite: As for TorchRec's sharder.

    Raises:
        ConfigError: If the config is wrong or has `dense_comm`, or when it shards by a plan that contradicts it.

    Example:
        sharder = recplug.RecplugSharder(config, fused_params={"learning_rate": 0.1})
        model = DistributedModelParallel(model, sharders=[sharder], plan=recplug.plan(model, config))
    """

    sharded_module_type = RecplugEmbeddingBagCollection

    def __init__(
        self,
        config: ConfigSource = None,
        fused_params: dict[str, Any] | None = None,
        *,
        sharded_module_order_overwrite: list[str] | None = None,
    ) -> None:
        super().__init__(config, fused_params, sharded_module_order_overwrite=sharded_module_order_overwrite)

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return list(POOLED_SHARDINGS)


class RecplugSequenceSharder(_Sharder, EmbeddingCollectionSharder):
    """The sharder for `EmbeddingCollection`.

    Args:
        config: The sharding config.
        fused_params: Arguments for FBGEMM's TBE, as for TorchRec's sharder.

    Raises:
        ConfigError: If the config is wrong or has `dense_comm`, or when it shards by a plan that contradicts it.

    Example:
        sharders = [recplug.RecplugSharder(config), recplug.RecplugSequenceSharder(config)]
    """

    sharded_module_type = RecplugEmbeddingCollection

    def __init__(self, config: ConfigSource = None, fused_params: dict[str, Any] | None = None) -> None:
        super().__init__(config, fused_params)

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return list(SEQUENCE_SHARDINGS)


class _RowWiseOnCpu(EmbeddingBagCollectionSharder):
    """A managed-collision table has to be row-wise, which TorchRec runs on CPU but does not offer there."""

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return list(dict.fromkeys([*super().sharding_types(compute_device_type), "row_wise"]))


def sharders(config: ConfigSource = None) -> list[ModuleSharder]:
    """TorchRec's default sharders, with recplug's in place of those for the same modules.

    Args:
        config: The sharding config.

    Returns:
        The list that `DistributedModelParallel` takes as `sharders`.

    Raises:
        ConfigError: If the config is wrong, or has `dense_comm`, which needs `recplug.shard`.

    Example:
        model = DistributedModelParallel(model, sharders=recplug.sharders(config), plan=recplug.plan(model, config))
    """
    return all_sharders(load_embedding_config(config, "recplug.sharders"))


def all_sharders(
    config: ShardingConfig, fused_params: dict[str, Any] | None = None, given: Sequence[ModuleSharder] = ()
) -> list[ModuleSharder]:
    """The sharders of `recplug.shard`. Those that the user has `given` come first for their modules."""
    config = config.model_copy(update={"dense_comm": "fp32"})  # `shard` applies that itself
    params = (fused_params or {}) | optimizer_params(
        config.optimizer, "cuda"
    ) or None  # other modules get the config's optimizer too
    chosen = [
        RecplugSharder(config, fused_params),
        RecplugSequenceSharder(config, fused_params),
        FeatureProcessedEmbeddingBagCollectionSharder(EmbeddingBagCollectionSharder(params)),
        ManagedCollisionEmbeddingBagCollectionSharder(_RowWiseOnCpu(params)),
        ManagedCollisionEmbeddingCollectionSharder(EmbeddingCollectionSharder(params)),
        PECEmbeddingCollectionSharder(EmbeddingCollectionSharder(params)),  # a default from TorchRec 1.9 on
    ]
    by_type = {sharder.module_type: sharder for sharder in chosen}
    defaults = {sharder.module_type: by_type.get(sharder.module_type, sharder) for sharder in get_default_sharders()}
    return list((defaults | {each.module_type: _as_recplugs(each, config, fused_params) for each in given}).values())


def _as_recplugs(sharder: ModuleSharder, config: ShardingConfig, fused_params: dict[str, Any] | None) -> ModuleSharder:
    """A script that names TorchRec's sharder for a plain collection does so for its fused parameters."""
    name = type(sharder).__name__
    if isinstance(sharder, _Sharder) and sharder.config not in (config, ShardingConfig()):
        raise ConfigError(f"sharders has a {name} with another config; give the config to recplug.shard alone")
    pooled = type(sharder) in (EmbeddingBagCollectionSharder, RecplugSharder)
    if not pooled and type(sharder) not in (EmbeddingCollectionSharder, RecplugSequenceSharder):
        return sharder
    if sharder.qcomm_codecs_registry:
        raise ConfigError(f"sharders has a {name} with codecs; leave them out, and set `comm` in the config")
    params = (fused_params or {}) | (sharder.fused_params or {})
    return (RecplugSharder if pooled else RecplugSequenceSharder)(config, params)

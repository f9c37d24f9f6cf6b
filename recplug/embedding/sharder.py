"""The sharders that TorchRec calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_types import BaseEmbeddingSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.pec_embedding import PECEmbeddingCollectionSharder
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ModuleSharder, ParameterSharding, ShardedModule, ShardingEnv

from recplug.config import ConfigSource, ShardingConfig, load_embedding_config
from recplug.embedding.collections import RecplugEmbeddingBagCollection, RecplugEmbeddingCollection
from recplug.embedding.optim.arguments import optimizer_params
from recplug.embedding.resolve import Module, holder_name, refuse_tied_tables
from recplug.embedding.step import ShardedCollection
from recplug.embedding.tables import FUSED_KERNELS, POOLED_SHARDINGS, SEQUENCE_SHARDINGS
from recplug.embedding.wrappers.feature_processed import RecplugFeatureProcessedCollection
from recplug.embedding.wrappers.managed import RecplugManagedBagCollection, RecplugManagedSequenceCollection
from recplug.errors import ConfigError
from recplug.utils import compat

# The planner sets this attribute on the placements of a plan that the ranks' memory cannot hold, with the reason. Such
# a plan still shards onto the meta device.
TOO_LARGE = "recplug_too_large"
# TorchRec's sharders for wrapped collections, and what recplug builds in their place.
_WRAPPERS = {
    FeatureProcessedEmbeddingBagCollectionSharder: RecplugFeatureProcessedCollection,
    ManagedCollisionEmbeddingBagCollectionSharder: RecplugManagedBagCollection,
    ManagedCollisionEmbeddingCollectionSharder: RecplugManagedSequenceCollection,
}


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
        _refuse_ties(module)
        return self.sharded_module_type(
            self.config, module, params, env, device, self.fused_params, module_fqn=module_fqn, **self._options
        )

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        offered = super().compute_kernels(sharding_type, compute_device_type)
        return [kernel for kernel in offered if kernel in (*FUSED_KERNELS, "dense")]


def _refuse_ties(module: Module) -> None:
    """What `recplug.plan` checks, for a model that was planned without it, as under `register`."""
    model, shards_once = compat.model_being_sharded()
    if model is None or model is module:
        return
    paths = [path for path, each in model.named_modules(remove_duplicate=False) if each is module]
    places = {(id(model.get_submodule(parent)), name) for parent, _, name in (path.rpartition(".") for path in paths)}
    # TorchRec replaces only the first of a parent's names for one child.
    if len(places) > (len({parent for parent, _ in places}) if shards_once else 1):
        raise ConfigError(
            f"{' and '.join(paths)} are the same module, which TorchRec would part; give it one name, or use "
            "recplug.shard, which keeps them tied"
        )
    collection = compat.wrapped_collection(module)
    tables = [(name, holder.weight) for name, holder in collection.get_submodule(holder_name(collection)).items()]
    refuse_tied_tables(model, tables, skip=tuple(f"{path}." for path in paths[1:]))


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


class WrapperSharder(BaseEmbeddingSharder):
    """The sharder for a feature-processed or managed-collision collection, around that for the collection inside."""

    def __init__(self, stock_type: type, config: ShardingConfig, fused_params: dict[str, Any] | None) -> None:
        super().__init__(fused_params)
        self._managed = stock_type is not FeatureProcessedEmbeddingBagCollectionSharder
        pooled = stock_type is not ManagedCollisionEmbeddingCollectionSharder
        self._inner = (RecplugSharder if pooled else RecplugSequenceSharder)(config, fused_params)
        stock_inner = EmbeddingBagCollectionSharder if pooled else EmbeddingCollectionSharder
        self._stock = stock_type(stock_inner(_stock_params(config, fused_params)))

    @property
    def module_type(self) -> type[nn.Module]:
        return self._stock.module_type

    @property
    def sharded_module_type(self) -> type:
        return _WRAPPERS[type(self._stock)]

    def with_config(self, config: ShardingConfig, fused_params: dict[str, Any] | None) -> "WrapperSharder":
        return WrapperSharder(type(self._stock), config, _as_recplugs(self._inner, config, fused_params).fused_params)

    def left_to_stock(self, module: nn.Module) -> str | None:
        """The option, if any, for whose sake TorchRec's own sharder takes this module."""
        return next(
            filter(None, map(compat.unsupported_collision_option, compat.collision_modules(module).values())), None
        )

    def shard(
        self,
        module: nn.Module,
        params: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedModule:
        if self.left_to_stock(module):
            return self._stock.shard(module, params, env, device, module_fqn)
        return self.sharded_module_type(module, self._inner.shard(module, params, env, device, module_fqn), params, env)

    def shardable_parameters(self, module: nn.Module) -> dict[str, nn.Parameter]:
        return self._inner.shardable_parameters(compat.wrapped_collection(module))

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return ["row_wise"] if self._managed else self._inner.sharding_types(compute_device_type)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return self._inner.compute_kernels(sharding_type, compute_device_type)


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
    chosen: list[ModuleSharder] = [
        RecplugSharder(config, fused_params),
        RecplugSequenceSharder(config, fused_params),
        *(WrapperSharder(stock_type, config, fused_params) for stock_type in _WRAPPERS),
        # A default from TorchRec 1.9 on.
        PECEmbeddingCollectionSharder(EmbeddingCollectionSharder(_stock_params(config, fused_params))),
    ]
    by_type = {sharder.module_type: sharder for sharder in chosen}
    defaults = {sharder.module_type: by_type.get(sharder.module_type, sharder) for sharder in get_default_sharders()}
    return list((defaults | {each.module_type: _as_recplugs(each, config, fused_params) for each in given}).values())


def _as_recplugs(sharder: ModuleSharder, config: ShardingConfig, fused_params: dict[str, Any] | None) -> ModuleSharder:
    """A script that names TorchRec's sharder for one of recplug's modules does so for its fused parameters."""
    name = type(sharder).__name__
    if isinstance(sharder, _Sharder) and sharder.config not in (config, ShardingConfig()):
        raise ConfigError(f"sharders has a {name} with another config; give the config to recplug.shard alone")
    if isinstance(sharder, WrapperSharder):
        return sharder.with_config(config, fused_params)
    if type(sharder) in _WRAPPERS:
        inner = _as_recplugs(compat.wrapped_sharder(sharder), config, fused_params)
        return WrapperSharder(type(sharder), config, inner.fused_params) if isinstance(inner, _Sharder) else sharder
    pooled = type(sharder) in (EmbeddingBagCollectionSharder, RecplugSharder)
    if not pooled and type(sharder) not in (EmbeddingCollectionSharder, RecplugSequenceSharder):
        return sharder
    if sharder.qcomm_codecs_registry:
        raise ConfigError(f"sharders has a {name} with codecs; leave them out, and set `comm` in the config")
    params = (fused_params or {}) | (sharder.fused_params or {})
    return (RecplugSharder if pooled else RecplugSequenceSharder)(config, params)


def _stock_params(config: ShardingConfig, fused_params: dict[str, Any] | None) -> dict[str, Any] | None:
    """The modules that TorchRec shards get the config's optimizer too."""
    return (fused_params or {}) | optimizer_params(config.optimizer, "cuda") or None

"""Making recplug TorchRec's default, on request. Importing recplug changes nothing in TorchRec."""

import importlib
from functools import partial
from typing import Any

from torchrec.metrics.metric_module import REC_METRICS_MAPPING

from recplug.config import ConfigSource, load_embedding_config
from recplug.embedding.sharder import sharders
from recplug.metrics.twa import TWA, TWAMetric
from recplug.utils import compat

_replaced: dict[Any, Any] = {}


def register(config: ConfigSource = None) -> None:
    """Makes `sharders(config)` TorchRec's default sharders, and adds `TWA` to TorchRec's metrics.

    It is for a framework that builds the `DistributedModelParallel` for you. A later call replaces the config.

    Args:
        config: The sharding config.

    Raises:
        ConfigError: If the config is wrong, or has `dense_comm`, which needs `recplug.shard`.

    Example:
        recplug.register({"dedup": True})
        model = DistributedModelParallel(model)
    """
    default_sharders = partial(sharders, load_embedding_config(config, "recplug.register"))
    # All before any is changed, or one would import the replacement from another and keep it for the original.
    modules: list[Any] = [importlib.import_module(name) for name in compat.DEFAULT_SHARDER_MODULES]
    for module in modules:
        _replaced.setdefault(module, module.get_default_sharders)
        module.get_default_sharders = default_sharders
    REC_METRICS_MAPPING[TWA] = TWAMetric


def unregister() -> None:
    """Undoes `register`. Models that are sharded already stay as they are.

    Example:
        recplug.unregister()
    """
    REC_METRICS_MAPPING.pop(TWA, None)
    while _replaced:
        module, default_sharders = _replaced.popitem()
        module.get_default_sharders = default_sharders

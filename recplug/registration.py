"""Making recplug TorchRec's default, on request. Importing recplug changes nothing in TorchRec."""

import importlib
from functools import partial
from typing import Any

from recplug import upstream
from recplug.config import ConfigSource, load_config
from recplug.embedding.sharder import sharders

_replaced: dict[Any, Any] = {}


def register(config: ConfigSource = None) -> None:
    """Makes `sharders(config)` TorchRec's default sharders. A later call replaces the config."""
    default_sharders = partial(sharders, load_config(config))
    for name in upstream.DEFAULT_SHARDER_MODULES:
        module: Any = importlib.import_module(name)
        _replaced.setdefault(module, module.get_default_sharders)
        module.get_default_sharders = default_sharders


def unregister() -> None:
    """Undoes `register`. Models that are sharded already stay as they are."""
    while _replaced:
        module, default_sharders = _replaced.popitem()
        module.get_default_sharders = default_sharders

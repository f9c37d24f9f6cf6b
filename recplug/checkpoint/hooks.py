"""Tells a model of a load, which has written straight into the tensors of its state dict."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection

from recplug.checkpoint.store import Location
from recplug.errors import InputError, clip
from recplug.utils import compat


def run_load_hooks(module: nn.Module, state: Mapping[str, Any], folder: Location) -> None:
    """Empties the tables' caches, and lets the other modules take back copied entries."""
    collections = dict(_collections(module))
    for collection in collections.values():
        for kernel in compat.kernels(collection):
            kernel.purge()
    if "" in collections:
        return
    # A collection's own load would hold a second copy of its padded and column-wise tables, so they stand aside.
    try:
        for path in collections:
            module.set_submodule(path, nn.Module())
        module.load_state_dict(state, strict=False)
    except (RuntimeError, AssertionError, InputError) as error:  # TorchRec's hooks assert
        raise InputError(
            f"checkpoint {folder} does not fit this model, which is now partly loaded: {clip(str(error), 400)}"
        ) from error
    finally:
        for path, collection in collections.items():
            module.set_submodule(path, collection)


def _collections(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, ShardedEmbeddingBagCollection | ShardedEmbeddingCollection):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _collections(child, f"{path}.{name}" if path else name)

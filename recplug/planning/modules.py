"""The modules of a model that some sharder takes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn
from torchrec.distributed.types import ModuleSharder

from recplug.embedding.sharder import RecplugSharder


class Shardable(NamedTuple):
    path: str
    module: nn.Module
    ours: bool  # whether recplug shards it, and not one of TorchRec's sharders
    features_per_table: dict[str, int]


def shardable_modules(module: nn.Module, sharders: Sequence[ModuleSharder], path: str = "") -> Iterator[Shardable]:
    sharder = next((each for each in sharders if each.module_type is type(module)), None)
    if sharder is None:
        for name, child in module.named_children():
            yield from shardable_modules(child, sharders, f"{path}.{name}" if path else name)
        return
    features = {
        table.name: len(table.feature_names)
        for inner in module.modules()
        for method in ("embedding_bag_configs", "embedding_configs")
        for table in getattr(inner, method, list)()
    }
    tables = {name: features.get(name, 1) for name in sharder.shardable_parameters(module)}
    yield Shardable(path, module, isinstance(sharder, RecplugSharder), tables)

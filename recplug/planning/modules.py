"""The modules of a model that some sharder takes, and their tables."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torchrec.distributed.types import ModuleSharder

from recplug.config import Comm, ShardingConfig
from recplug.embedding.lookup.optimizers import optimizer_name
from recplug.embedding.sharder import RecplugSequenceSharder, RecplugSharder, WrapperSharder
from recplug.planning.costs import Load
from recplug.utils import compat


class Shardable(NamedTuple):
    path: str
    module: nn.Module
    ours: bool  # whether recplug shards it, and not one of TorchRec's sharders
    pooled: bool
    weights: dict[str, torch.Tensor]  # by table
    features: dict[str, int]
    fused_params: dict[str, Any] | None  # its sharder's
    kind: str  # as a message names it

    @property
    def managed(self) -> bool:
        return bool(compat.collision_modules(self.module))

    def is_frozen(self, table: str) -> bool:
        """Some sharders show a table by its state dict entry, which never requires a gradient."""
        return isinstance(weight := self.weights[table], nn.Parameter) and not weight.requires_grad

    def load(self, table: str, config: ShardingConfig) -> Load:
        comm, weight = config.comm_of(table) if self.ours else Comm(), self.weights[table]
        remappers = compat.collision_modules(self.module)
        buffers = remappers[table].buffers() if table in remappers else ()
        return Load(
            features=self.features.get(table, 1),
            pooled=self.pooled,
            pooling_factor=config.table(table).pooling_factor,
            value_bytes=weight.element_size(),
            optimizer=optimizer_name(table, weight, self.fused_params, config),
            frozen=self.is_frozen(table),
            forward=comm.forward_format,
            backward=comm.backward_format,
            collision_bytes=sum(each.nbytes // len(each) for each in buffers if each.shape[:1] == weight.shape[:1]),
        )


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
    option = sharder.left_to_stock(module) if isinstance(sharder, WrapperSharder) else None
    ours = isinstance(sharder, RecplugSharder | RecplugSequenceSharder | WrapperSharder) and not option
    pooled = any(hasattr(inner, "embedding_bag_configs") for inner in module.modules())
    yield Shardable(
        path,
        module,
        ours,
        pooled,
        sharder.shardable_parameters(module),
        features,
        getattr(sharder, "fused_params", None),
        type(module).__name__ + (f" with {option}" if option else ""),
    )

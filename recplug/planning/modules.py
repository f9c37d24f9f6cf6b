"""The modules of a model that some sharder takes, and the ties and subclasses that sharding would lose silently."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torchrec.distributed.types import ModuleSharder

from recplug.collisions.slots import bytes_per_row
from recplug.config import Comm, ShardingConfig
from recplug.embedding.optim.arguments import optimizer_name
from recplug.embedding.resolve import refuse_tied_tables
from recplug.embedding.sharder import RecplugSequenceSharder, RecplugSharder, WrapperSharder
from recplug.errors import ConfigError
from recplug.planning.costs import Load
from recplug.planning.traffic import Measured, Wanted
from recplug.utils import compat

logger = logging.getLogger("recplug")


class Shardable(NamedTuple):
    path: str
    module: nn.Module
    ours: bool  # whether recplug shards it, and not one of TorchRec's sharders
    pooled: bool
    weights: dict[str, torch.Tensor]  # by table
    features: dict[str, tuple[str, ...]]
    fused_params: dict[str, Any] | None  # its sharder's
    kind: str  # as a message names it

    @property
    def managed(self) -> bool:
        return bool(compat.collision_modules(self.module))

    def is_frozen(self, table: str) -> bool:
        """Some sharders show a table by its state dict entry, which never requires a gradient."""
        return isinstance(weight := self.weights[table], nn.Parameter) and not weight.requires_grad

    def wanted(self, table: str) -> Wanted:
        return Wanted(table, self.weights[table].size(0), self.features.get(table, ()), self.pooled, self.managed)

    def load(self, table: str, config: ShardingConfig, measured: Measured | None = None) -> Load:
        comm, weight = config.comm_of(table) if self.ours else Comm(), self.weights[table]
        remappers = compat.collision_modules(self.module)
        return Load(
            features=len(self.features[table]) if table in self.features else 1,
            pooled=self.pooled,
            pooling_factor=config.table(table).pooling_factor,
            value_bytes=weight.element_size(),
            optimizer=optimizer_name(table, weight, self.fused_params, config),
            frozen=self.is_frozen(table),
            forward=comm.forward_format,
            backward=comm.backward_format,
            collision_bytes=bytes_per_row(remappers[table]) if table in remappers else 0,
            traffic=measured.get(self.wanted(table)) if measured else None,
            dedup=self.ours and config.dedup_of(table),
        )


def tables_to_measure(model: nn.Module, sharders: Sequence[ModuleSharder]) -> list[Wanted]:
    tables = (module.wanted(name) for module in shardable_modules(model, sharders) for name in module.weights)
    return [table for table in dict.fromkeys(tables) if table.features]


def shardable_modules(module: nn.Module, sharders: Sequence[ModuleSharder], path: str = "") -> Iterator[Shardable]:
    sharder = next((each for each in sharders if each.module_type is type(module)), None)
    if sharder is None:
        for name, child in module.named_children():
            yield from shardable_modules(child, sharders, f"{path}.{name}" if path else name)
        return
    features = {
        table.name: tuple(table.feature_names)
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


def check_model(model: nn.Module, sharders: Sequence[ModuleSharder]) -> None:
    if aliases := _aliases(model, sharders):
        path, first = aliases[0]
        raise ConfigError(
            f"{path} and {first} are the same module, which DistributedModelParallel may shard under one name only; "
            "use recplug.shard, which keeps them tied"
        )
    refuse_tied_tables(model, [pair for each in shardable_modules(model, sharders) for pair in each.weights.items()])


def warn_of_subclasses(model: nn.Module, sharders: Sequence[ModuleSharder]) -> None:
    kinds = tuple(sharder.module_type for sharder in sharders)
    sharded = {id(inner) for each in shardable_modules(model, sharders) for inner in each.module.modules()}
    for path, module in model.named_modules():
        if isinstance(module, kinds) and id(module) not in sharded:
            logger.warning(
                "%s is a %s. TorchRec's sharders go by a module's exact class, so it is not sharded: every rank gets "
                "all of it, as a dense layer.",
                path or "The model",
                type(module).__name__,
            )


@contextmanager
def one_name_each(model: nn.Module, sharders: Sequence[ModuleSharder]) -> Iterator[None]:
    """Inside, a collection has only its first name. Afterwards its others point to whatever that name then holds."""
    aliases = _aliases(model, sharders)
    for path, _ in aliases:
        model.set_submodule(path, nn.Module())
    try:
        yield
    finally:
        for path, first in aliases:
            model.set_submodule(path, model.get_submodule(first))


def _aliases(model: nn.Module, sharders: Sequence[ModuleSharder]) -> list[tuple[str, str]]:
    """Each further path to a module that holds a collection, or is one, with the first path to it."""
    kinds = {sharder.module_type for sharder in sharders}
    first_paths: dict[int, str] = {}
    found: list[tuple[str, str]] = []
    for path, module in model.named_modules(remove_duplicate=False):
        first = first_paths.setdefault(id(module), path)
        is_inside_alias = found and path.startswith(f"{found[-1][0]}.")
        if first != path and not is_inside_alias and any(type(inner) in kinds for inner in module.modules()):
            found.append((path, first))
    return found


@contextmanager
def ties_kept(model: nn.Module) -> Iterator[None]:
    """TorchRec gives each name of a dense parameter on the meta device a tensor of its own. This ties them again."""
    first_names: dict[int, str] = {}
    names = [
        (name, first_names.setdefault(id(parameter), name))
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.is_meta
    ]
    yield
    for name, first in names:
        if name != first:
            path, _, key = name.rpartition(".")
            setattr(model.get_submodule(path), key, model.get_parameter(first))

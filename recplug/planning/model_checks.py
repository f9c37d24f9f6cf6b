"""Finds what a model does to its tables that sharding would lose without a word."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn
from torchrec.distributed.types import ModuleSharder

from recplug.embedding.resolve import refuse_tied_tables
from recplug.errors import ConfigError
from recplug.planning.modules import shardable_modules

logger = logging.getLogger("recplug")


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

"""A folder of updates, and what an update holds of a model. docs/serving.md gives the format.

Each update is a numbered folder, which checkpoint/folder.py commits. One without a manifest does not exist yet.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torchrec.distributed.model_parallel import get_unwrapped_module

from recplug.checkpoint import folder as disk
from recplug.checkpoint.contents import table_name
from recplug.checkpoint.ranks import LocalShards
from recplug.checkpoint.store import Location, children
from recplug.collisions.dynamic import BaseDynamicIds
from recplug.collisions.slots import find_modules
from recplug.errors import ConfigError
from recplug.utils import compat

UPDATE = disk.FolderFormat("update", "update.json", version=1)


def update_folder(folder: Location, number: int) -> Location:
    return folder / f"{number:08d}"


def numbers_in(folder: Location) -> list[int]:
    """Those of its updates, in order. A last folder that a publish has not finished is left out."""
    names = [path.name for path in children(folder)]
    numbers = sorted(int(name) for name in names if name.isdecimal() and name == f"{int(name):08d}")
    while numbers and not (update_folder(folder, numbers[-1]) / UPDATE.manifest).exists():
        numbers.pop()
    return numbers


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"`model` has to be an nn.Module, not a {type(model).__name__}; the folder comes first")
    return get_unwrapped_module(compat.uncompiled(model))


@dataclass(frozen=True)
class ServedState:
    """The part of a model's state dict that serving needs, by its keys. The shards alias the model."""

    tables: dict[str, LocalShards]
    id_maps: dict[str, BaseDynamicIds]  # the DynamicIds of those tables that have one
    dense: dict[str, LocalShards]  # all other parameters and buffers

    @classmethod
    def of(cls, module: nn.Module) -> "ServedState":
        for owner in module.modules():
            for name, each in compat.collision_modules(owner).items():
                if not isinstance(each, BaseDynamicIds):
                    raise ConfigError(
                        f"table {name!r} has a {type(each).__name__}, whose ids updates cannot carry; give it "
                        "recplug.DynamicIds, into which a checkpoint of an MCH table loads"
                    )
        state = module.state_dict(keep_vars=True)
        managed = list(find_modules(module, state, BaseDynamicIds))
        if loose := next((each.name for each in managed if not each.weight_key), None):
            raise ConfigError(f"the DynamicIds of {loose!r} is in no managed-collision collection with its table")
        id_maps, prefixes = {each.weight_key: each.module for each in managed}, tuple(each.prefix for each in managed)
        shards = {key: LocalShards.of(key, tensor) for key, tensor in state.items() if not key.startswith(prefixes)}
        tables = {key: each for key, each in shards.items() if table_name(key) and len(each.shape) == 2}
        return cls(tables, id_maps, {key: each for key, each in shards.items() if key not in tables})

    def describe(self) -> dict[str, dict[str, Any]]:
        """For the manifest: each key's kind and shape."""
        kinds = dict.fromkeys(self.tables, "rows") | dict.fromkeys(self.id_maps, "ids")
        return {
            key: {"kind": kinds.get(key, "dense"), "shape": list(each.shape)}
            for key, each in (self.tables | self.dense).items()
        }

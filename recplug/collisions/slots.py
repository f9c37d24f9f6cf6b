"""The state of TorchRec's MCH module: a slot for each row, sorted by raw id, with the empty slots last."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recplug.utils import compat

EMPTY = torch.iinfo(torch.int64).max  # in place of an id


class Slots(NamedTuple):
    """One shard's tensors. The last slot is always empty, and has the shard's last row, which serves unknown ids."""

    ids: Tensor
    rows: Tensor  # of the whole table
    metadata: dict[str, Tensor]  # the eviction policy's
    segments: Tensor  # the bounds of all shards' rows, padded with -1
    steps: Tensor

    @classmethod
    def of(cls, module: nn.Module, state: Mapping[str, Any] | None = None, prefix: str = "") -> "Slots":
        """They alias the module's buffers, or else their entries in `state`."""
        return cls(*compat.mch_state(module, state, prefix))

    def columns(self) -> list[Tensor]:
        return [self.ids, self.rows, *self.metadata.values()]

    def set_segments(self, bounds: list[int]) -> None:
        """In place, because the copy from which TorchRec restores them after a load is the same tensor."""
        self.segments.fill_(-1)[: len(bounds)] = torch.tensor(bounds)


class MchTable(NamedTuple):
    module: MCHManagedCollisionModule
    group: Any  # None if it is not sharded
    prefix: str  # of the module's keys
    weight_key: str


def mch_tables(model: nn.Module, state: Mapping[str, Any]) -> Iterator[MchTable]:
    """The tables that have an MCH module. `state` is the model's `state_dict(keep_vars=True)`."""
    # Wrappers such as DistributedModelParallel rename keys, so a module's are found by one of its tensors.
    found = {
        id(Slots.of(module).steps): (module, compat.group_of_model(owner))
        for owner in model.modules()
        for module in compat.collision_modules(owner).values()
        if isinstance(module, MCHManagedCollisionModule)
    }
    for key, entry in state.items():
        prefix = key[: key.rfind(".") + 1]
        if id(entry) in found and (weight_key := compat.managed_weight_key(state, prefix)):
            yield MchTable(*found[id(entry)], prefix, weight_key)

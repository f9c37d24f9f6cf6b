"""The state of TorchRec's MCH module: a slot for each row, sorted by raw id, with the empty slots last."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recplug.collisions.owners import owners, spread
from recplug.utils import compat

EMPTY = torch.iinfo(torch.int64).max  # in place of an id


class Slots(NamedTuple):
    """One shard's tensors. The last slot is always empty, and has the shard's last row, which serves unknown ids."""

    ids: Tensor
    rows: Tensor  # of the whole table
    metadata: dict[str, Tensor]  # the eviction policy's
    segments: Tensor  # the bounds of all shards' rows, padded with -1; see `signed`
    steps: Tensor

    @classmethod
    def of(cls, module: nn.Module, state: Mapping[str, Any] | None = None, prefix: str = "") -> "Slots":
        """They alias the module's buffers, or else their entries in `state`."""
        return cls(*compat.mch_state(module, state, prefix))

    @property
    def spreads(self) -> bool:
        return bool(self.segments[1] < 0)

    def columns(self) -> list[Tensor]:
        return [self.ids, self.rows, *self.metadata.values()]

    def set_segments(self, bounds: list[int]) -> None:
        """In place, because the copy from which TorchRec restores them after a load is the same tensor."""
        self.segments.fill_(-1)[: len(bounds)] = torch.tensor(bounds)


def signed(bounds: list[int], spreads: bool) -> list[int]:
    """The segments of a table. The bounds between its shards are negative if its ids lie as `spread` says.

    So a state dict tells its rule. TorchRec's shards would look for those ids on other ranks, and refuse such bounds.
    """
    return [0, *(-each if spreads else each for each in bounds[1:-1]), bounds[-1]]


def owners_by(module: Any, ids: Tensor, ranks: int, spreads: bool) -> Tensor:
    return spread(ids, ranks) if spreads else owners(ids, module.input_size(), module.buckets(), ranks)


class MchTable(NamedTuple):
    name: str
    module: MCHManagedCollisionModule
    group: Any  # None if it is not sharded
    may_spread: bool  # whether recplug sends its ids, and not TorchRec
    prefix: str = ""  # of the module's keys
    weight_key: str = ""  # none in a ManagedCollisionCollection that stands alone


def mch_modules(model: nn.Module, state: Mapping[str, Any]) -> Iterator[MchTable]:
    """Those of the model's collections, with a table or without. `state` is its `state_dict(keep_vars=True)`."""
    # Wrappers such as DistributedModelParallel rename keys, so a module's are found by one of its tensors.
    found = {
        id(Slots.of(module).steps): (name, module, compat.group_of_model(owner), hasattr(owner, "managed_tables"))
        for owner in reversed(list(model.modules()))  # so that the outermost owner counts
        for name, module in compat.collision_modules(owner).items()
        if isinstance(module, MCHManagedCollisionModule)
    }
    for key, entry in state.items():
        if id(entry) in found:
            prefix = key[: key.rfind(".") + 1]
            yield MchTable(*found[id(entry)], prefix, compat.managed_weight_key(state, prefix) or "")


def mch_tables(model: nn.Module, state: Mapping[str, Any]) -> list[MchTable]:
    return [each for each in mch_modules(model, state) if each.weight_key]

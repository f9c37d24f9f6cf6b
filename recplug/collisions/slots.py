"""A model's managed tables, the state of TorchRec's MCH module, and the rank that gives a raw id its row.

That module has a slot for each row, sorted by raw id, with the empty slots last. An id's rank follows recplug's rule,
`spread`, or stock TorchRec's, `owners`.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recplug.collisions.dynamic import BaseDynamicIds
from recplug.collisions.id_map import INDEX_BYTES
from recplug.utils import compat

EMPTY = compat.MCH_EMPTY  # in place of an id
# Checkpoints depend on it. It was chosen to share out even a few ids well if they are consecutive, or a power of 2 or
# of 10 apart. The golden ratio, the usual choice, gives long runs of some such ids to one rank.
_MULTIPLIER = 0x5C6326A63151B311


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


def spread(ids: torch.Tensor, ranks: int) -> torch.Tensor:
    """The owner of each of `ids`, [ids] int64: a multiplicative hash of 32 bits, cut into a range for each rank."""
    return (ids * _MULTIPLIER >> 32 & 0xFFFFFFFF) * ranks >> 32


def owners(ids: torch.Tensor, input_size: int, buckets: int, ranks: int) -> torch.Tensor:
    """The owner of each of `ids`, [ids] int64.

    The ids below `input_size` fall into equal, consecutive ranges, one for each bucket. All others, read as unsigned,
    go by their remainder. Each rank has as many consecutive buckets as any other.
    """
    if ranks == 1:
        return torch.zeros_like(ids)
    per_rank, block = buckets // ranks, -(-input_size // buckets)
    end = block * buckets  # of the ranges, which may pass int64
    by_remainder = (ids % buckets + (ids < 0) * (2**64 % buckets)) % buckets // per_rank
    if block == 0:
        return by_remainder
    by_range = torch.where(ids < 0, ranks - 1, ids // (block * per_rank))
    in_range = (ids >= 0) & (ids < end) if end < 2**63 else (ids >= 0) | (ids < end - 2**64)
    return torch.where(in_range, by_range, by_remainder)


def owners_by(module: Any, ids: Tensor, ranks: int, spreads: bool) -> Tensor:
    return spread(ids, ranks) if spreads else owners(ids, module.input_size(), module.buckets(), ranks)


class CollisionTable(NamedTuple):
    name: str
    module: Any  # an MCH module or a DynamicIds, or this rank's shard of one
    group: Any  # None if it is not sharded
    may_spread: bool  # whether recplug sends its ids, and not TorchRec
    prefix: str = ""  # of the module's keys
    weight_key: str = ""  # none in a ManagedCollisionCollection that stands alone


def find_modules(model: nn.Module, state: Mapping[str, Any], kind: Any) -> Iterator[CollisionTable]:
    """The collision modules of this class, with a table or without. `state` is the `state_dict(keep_vars=True)`."""
    # Wrappers such as DistributedModelParallel rename keys, so a module's are found by one of its tensors.
    found = {
        id(module.get_buffer(compat.STEPS)): (
            name,
            module,
            compat.group_of_model(owner),
            hasattr(owner, "managed_tables"),
        )
        for owner in reversed(list(model.modules()))  # so that the outermost owner counts
        for name, module in compat.collision_modules(owner).items()
        if isinstance(module, kind)
    }
    for key, entry in state.items():
        if id(entry) in found:
            prefix = key[: key.rfind(".") + 1]
            yield CollisionTable(*found[id(entry)], prefix, compat.managed_weight_key(state, prefix) or "")


def mch_modules(model: nn.Module, state: Mapping[str, Any]) -> Iterator[CollisionTable]:
    return find_modules(model, state, MCHManagedCollisionModule)


def managed_tables(model: nn.Module, state: Mapping[str, Any] | None = None) -> list[CollisionTable]:
    """The tables of any model, sharded or not, that have an MCH module or a DynamicIds."""
    state = model.state_dict(keep_vars=True) if state is None else state
    return [each for each in find_modules(model, state, MCHManagedCollisionModule | BaseDynamicIds) if each.weight_key]


def bytes_per_row(module: Any) -> int:
    """What any collision module keeps for each row of its table."""
    rows = module.output_size()
    indexed = 1 + len(module.waiting) // rows if isinstance(module, BaseDynamicIds) else 0
    return sum(each.nbytes // rows for each in module.buffers() if each.shape[:1] == (rows,)) + indexed * INDEX_BYTES


def held(module: nn.Module, start: int = 0, stop: int | None = None) -> tuple[Tensor, Tensor]:
    """Every id in these slots of a module or shard, and its row in the whole table: [ids] int64, on the host."""
    if isinstance(module, BaseDynamicIds):
        return module.held(start, stop)
    slots = Slots.of(module)
    ids, rows = slots.ids[start:stop], slots.rows[start:stop]
    taken = ids != EMPTY
    return ids[taken].cpu(), rows[taken].cpu()

"""One rank's shard of a managed table: TorchRec's module gives raw ids their rows, and this resets those it evicts."""

import logging
import zlib
from typing import Any

import torch
from torchrec import JaggedTensor
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import ManagedCollisionModule, MCHManagedCollisionModule

from recplug.collisions.owners import owners
from recplug.collisions.slots import EMPTY
from recplug.embedding.base import ShardedCollection
from recplug.embedding.lookup import initial_weights
from recplug.embedding.lookup.table_optimizer import TableOptimizer
from recplug.utils import compat, segments
from recplug.utils.arrays import Ints, ints

logger = logging.getLogger("recplug")

_ENOUGH_IDS = 32  # so many ids do not all have one owner by chance


class ManagedTable:
    def __init__(self, collection: ShardedCollection, name: str, module: ManagedCollisionModule) -> None:
        self.spec, self.module, self._collection = collection.layout.table(name), module, collection
        self._shard = self.spec.shards[collection.group.rank()]
        # TorchRec's MCH module counts ids in `profile`, and its `remap` only reads. Any other may do either in both.
        self._only_profile_counts = type(module).remap is MCHManagedCollisionModule.remap
        self.preprocesses = compat.preprocesses_ids(module)
        self.evictions: Any = 0

    def facts(self) -> str:
        return f"a {type(self.module).__name__} of {self.module.buckets()} buckets for {self.module.input_size()} ids"

    def owners(self, ids: torch.Tensor) -> torch.Tensor:
        if isinstance(self.module, HashZchManagedCollisionModule) and self.module.input_size() == 0:
            # It finds a negative id's bucket by the signed remainder, and on another rank would name a row outside.
            ids = ids % self.module.buckets()
        return owners(ids, self.module.input_size(), self.module.buckets(), len(self.spec.shards))

    def warn_of_one_owner(self, ids: torch.Tensor) -> bool:
        """Warns if one rank owns all of `ids`. Returns False if there are too few to tell."""
        if len(ids := ids.unique()) < _ENOUGH_IDS:
            return False
        if len(found := self.owners(ids).unique()) == 1:
            logger.warning(
                "All %d ids of managed table %r in this batch belong to rank %d, so only its share of the rows is in "
                "use. TorchRec gives each rank one range of the input_hash_size of %d: set that to the ids' real "
                "range, or spread them with an input_hash_func.",
                len(ids),
                self.spec.name,
                int(found),
                self.module.input_size(),
            )
        return True

    def remap(
        self, ids: torch.Tensor, copies: torch.Tensor | None, id_counts: Ints, optimizer: TableOptimizer, index: int
    ) -> torch.Tensor:
        """The rows of `ids` in this shard, which is table `index` of the optimizer's TBE. Both are [ids] int64.

        Each id stands for as many as `copies` says, which dedup has removed. `id_counts` has each feature's number.
        """
        module, name, per_feature = self.module, self.spec.name, torch.from_numpy(id_counts)
        was_training = module.training
        # In a backward, an activation checkpoint repeats a forward whose ids have been counted.
        if not was_training or name in self._collection.frozen or compat.current_backward() >= 0:
            try:
                return self._rows(ids, module.eval().remap(self._features(ids, per_feature)))
            finally:
                module.train(was_training)
        every, open_slots = ids, module.open_slots()
        if copies is not None:
            every = ids.repeat_interleave(copies)
            if not self._only_profile_counts:
                per_feature = torch.stack([each.sum() for each in copies.split(id_counts.tolist())]).cpu()
        compat.make_room_in_history(module, len(every))
        profiled = module.profile(self._features(every, per_feature))
        if copies is None:
            rows = self._rows(ids, module.remap(profiled))
        elif self._only_profile_counts:
            rows = self._rows(ids, module.remap(self._features(ids, per_feature)))
        else:
            rows = self._rows(every, module.remap(profiled))[copies.cumsum(0) - copies]
        if (evicted := module.evict()) is not None and len(evicted):
            # A module that has open slots also names those that it has filled.
            self.evictions += len(evicted) - (open_slots - module.open_slots()).sum()
            self._reset(evicted - self._shard.row, optimizer, index)
        return rows

    def _features(self, ids: torch.Tensor, per_feature: torch.Tensor) -> dict[str, JaggedTensor]:
        """TorchRec passes each feature's number of ids as the weights."""
        return {
            self.spec.name: JaggedTensor(
                ids, per_feature, offsets=torch.arange(len(ids) + 1, device=ids.device), lengths=torch.ones_like(ids)
            )
        }

    def _rows(self, ids: torch.Tensor, remapped: dict[str, JaggedTensor]) -> torch.Tensor:
        rows = remapped[self.spec.name].values() - self._shard.row
        if not self._only_profile_counts and not segments.all_below(rows, ints([len(rows)]), ints([self._shard.rows])):
            raise RuntimeError(f"the collision module of table {self.spec.name!r} gave an id a row outside its shard")
        if isinstance(self.module, MCHManagedCollisionModule):  # this id is its mark for an open slot
            rows.masked_fill_(ids == EMPTY, self._shard.rows - 1)
        return rows

    def _reset(self, rows: torch.Tensor, optimizer: TableOptimizer, index: int) -> None:
        """Gives evicted rows new weights. The seed follows from torch's initial seed and what a checkpoint restores."""
        seed = zlib.crc32(
            repr((torch.initial_seed(), self.spec.name, self._shard.row, optimizer.steps, int(rows.sum()))).encode()
        )
        like = torch.empty(0, dtype=self.spec.dtype, device=rows.device)
        values = initial_weights.fresh_rows(self.spec, self._collection.init_fn(self.spec.name), len(rows), like, seed)
        optimizer.reset_rows(index, rows, values)

    def occupancy(self) -> tuple[int, int]:
        """The ids that have a row in this shard, and the most that can."""
        if (taken := compat.taken_identities(self.module)) is not None:
            return int(taken.sum()), len(taken)
        capacity = self._shard.rows - isinstance(self.module, MCHManagedCollisionModule)  # the row of unknown ids
        return capacity - int(self.module.open_slots()), capacity

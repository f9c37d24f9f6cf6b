"""One rank's shard of a managed table: its collision module gives raw ids rows, and this resets those it evicts."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torchrec import JaggedTensor
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import ManagedCollisionModule, MCHManagedCollisionModule

from recplug.collisions.dynamic import BaseDynamicIds
from recplug.collisions.rehome import SavedIds, mean_of, rehome, rehome_dynamic, weighed
from recplug.collisions.slots import EMPTY, CollisionTable, Slots, owners_by, signed
from recplug.embedding.lookup import initial_weights
from recplug.embedding.lookup.tbe import Tbe
from recplug.embedding.optim.table_optimizer import TableOptimizer
from recplug.embedding.step import ShardedCollection
from recplug.embedding.wrappers.dynamic_ids import FirstVectors
from recplug.kernels import segments
from recplug.utils import compat
from recplug.utils.arrays import Ints, ints


class ManagedTable:
    def __init__(self, collection: ShardedCollection, name: str, module: ManagedCollisionModule) -> None:
        self.spec, self.module, self._collection = collection.layout.table(name), module, collection
        self._shard = self.spec.shards[collection.group.rank()]
        # TorchRec's MCH module counts ids in `profile`, and its `remap` only reads. Any other may do either in both.
        self._only_profile_counts = type(module).remap is MCHManagedCollisionModule.remap
        self.preprocesses = compat.preprocesses_ids(module) and type(module).preprocess is not BaseDynamicIds.preprocess
        self.evictions: Any = 0
        self.is_mch, self.is_dynamic = isinstance(module, MCHManagedCollisionModule), isinstance(module, BaseDynamicIds)
        self._spreads = self.is_mch or self.is_dynamic  # others may need TorchRec's rule
        self._segments = signed([*(shard.row for shard in self.spec.shards), self.spec.rows], True)
        if self.is_mch:
            Slots.of(module).set_segments(self._segments)
            # TorchRec's check after a load refuses the slots of other shards, which `settle` takes.
            module.validate_state = partial(_after_load, module)
        elif self.is_dynamic:
            module.set_segments(self._segments)
            self._first = FirstVectors(name, self.spec.rows, self.spec.dim, collection.init_fn(name))

    def owners(self, ids: torch.Tensor) -> torch.Tensor:
        if isinstance(self.module, HashZchManagedCollisionModule) and self.module.input_size() == 0:
            # It finds a negative id's bucket by the signed remainder, and on another rank would name a row outside.
            ids = ids % self.module.buckets()
        return owners_by(self.module, ids, len(self.spec.shards), self._spreads)

    def settle(self) -> None:
        """Before a batch: if a load has brought other segments, moves the ids and takes their rule, as a collective.

        `load_state_dict` cannot do that itself, since the optimizer's state may be loaded after it, by the old rows.
        """
        name, count, module = self.spec.name, len(self._segments), self.module
        if not (self.is_mch or self.is_dynamic) or getattr(module, compat.SEGMENTS)[:count].tolist() == self._segments:
            return
        table = CollisionTable(name, module, self._collection.group, True)
        optimizer = next(each for each in self._collection.optimizers if name in (t.name for t in each.tbe.tables))
        state = {key: each for own in optimizer.state.values() for key, each in own.items()}
        keys = sorted(key for key in state if key.startswith(f"{name}.") and key != f"{name}.{compat.STEP_COUNT}")
        with torch.inference_mode(False), optimizer.tbe.edited_weights() as weights:
            shards = [shard.tensor.data for key in keys for shard in state[key].local_shards()]
            tensors = [weights[name], *(each if each.dim() == 2 else each[:, None] for each in shards)]
            if self.is_dynamic:
                return rehome_dynamic(table, SavedIds.of(module.entries, module.waiting, self._shard.row), tensors)
            rehome(table, slots := Slots.of(module), tensors)
        self._segments, self._spreads = slots.segments[:count].tolist(), slots.spreads

    def remap(
        self, ids: torch.Tensor, copies: torch.Tensor | None, id_counts: Ints, optimizer: TableOptimizer, index: int
    ) -> torch.Tensor:
        """The rows of `ids` in this shard, which is table `index` of the optimizer's TBE. Both are [ids] int64.

        Each id stands for as many as `copies` says, which dedup has removed. `id_counts` has each feature's number.
        """
        if self.is_dynamic:
            return self._remap_dynamic(ids, copies, optimizer, index)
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

    def _remap_dynamic(
        self, ids: torch.Tensor, copies: torch.Tensor | None, optimizer: TableOptimizer, index: int
    ) -> torch.Tensor:
        module, tbe, evictions = self.module, optimizer.tbe, self.module.evictions
        rows = module.rows_of(ids.cpu(), module.is_counting() and self.spec.name not in self._collection.frozen, copies)
        self.evictions += module.evictions - evictions
        new_ids, new_rows = module.take_admitted()
        if len(new_ids):
            optimizer.reset_rows(
                index, new_rows.to(ids.device), self._first.of(new_ids).to(ids.device, self.spec.dtype)
            )
        if len(rows) and rows.numpy().max() == module.rows - 1:
            with tbe.edited_weights() as weights:  # any load may have written this row
                weights[self.spec.name][-1] = 0
            tbe.untrained_rows.append(ids.new_tensor([tbe.row_bounds[index + 1] - 1]))
        return rows.to(ids.device)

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
        if self.is_mch:  # this id is its mark for an open slot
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
        capacity = self._shard.rows - (self.is_mch or self.is_dynamic)  # the row of unknown ids
        return capacity - int(self.module.open_slots()), capacity


def facts_of(module: ManagedCollisionModule) -> str:
    """What all ranks must have alike."""
    if isinstance(module, BaseDynamicIds):
        return f"a DynamicIds with min_count={module.min_count} and ttl={module.ttl}"
    return f"a {type(module).__name__} of {module.buckets()} buckets for {module.input_size()} ids"


@contextmanager
def sharing_unknown_rows(
    tables: Mapping[str, ManagedTable], tbe: Tbe, group: Any, source: int | None = None
) -> Iterator[None]:
    """Gives all shards of the TBE's tables the same row for unknown ids: their mean, or else that of rank `source`.

    Each rank has stepped its own, and a prediction must not depend on an id's owner. The all-reduce runs meanwhile.
    """
    shared = [tables[each.name] for each in tbe.tables if tables[each.name].is_mch]
    if group.size() == 1 or not shared:
        yield
        return
    with tbe.edited_weights() as weights:
        rows, parts = [weights[table.spec.name][-1] for table in shared], []
        for table, row in zip(shared, rows, strict=True):
            ids = table.module.output_size() - 1 - table.module.open_slots()
            parts.append(weighed(row, ids if source is None else torch.full_like(ids, group.rank() == source)))
        total = torch.cat(parts)
        work: Any = dist.all_reduce(total, group=group, async_op=True)
        yield
        work.wait()
        for row, part in zip(rows, total.split([len(each) for each in parts]), strict=True):
            row.copy_(mean_of(part))


def _after_load(module: MCHManagedCollisionModule) -> None:
    if compat.has_loaded_other_step(module):
        compat.forget_history(module)

"""The sharded managed-collision collections. Raw ids travel to their owner, whose shard of the module remaps them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.distributed.mc_embedding import ShardedManagedCollisionEmbeddingCollection
from torchrec.distributed.mc_embeddingbag import ShardedManagedCollisionEmbeddingBagCollection
from torchrec.distributed.mc_modules import ManagedCollisionCollectionSharder
from torchrec.distributed.types import NoWait, ParameterSharding, ShardingEnv
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

from recplug.collisions.dynamic import sharded_by_recplug
from recplug.collisions.rehome import keep_ids
from recplug.embedding.collections import SequenceContext
from recplug.embedding.conventions import LazyResult
from recplug.embedding.input.ids_all_to_all import ReceivedBags
from recplug.embedding.input.validate import BatchValidator
from recplug.embedding.lookup.tbe import TbeInput
from recplug.embedding.lookup.tracking import refuse_raw_id_tracker
from recplug.embedding.optim.table_optimizer import TableOptimizer
from recplug.embedding.step import ShardedCollection, StepContext, StepHooks
from recplug.embedding.wrappers.managed_table import ManagedTable, facts_of, sharing_unknown_rows
from recplug.embedding.wrappers.wrapper import ShardedWrapper, sharder_that_gives
from recplug.errors import ConfigError, InputError, clip
from recplug.exchange.message import Message
from recplug.kernels import segments
from recplug.kernels.bags import Bags, LocalBatch
from recplug.utils import compat, distributed
from recplug.utils.arrays import Ints, bounds_of, starts_of, sums_between
from recplug.utils.profiling import phase


class ShardedManagedCollection(ShardedWrapper):
    """Its result is a pair, as TorchRec's is: the collection's, and the remapped ids if the module returns them."""

    def __init__(
        self,
        module: BaseManagedCollisionEmbeddingCollection,
        collection: ShardedCollection,
        plan: dict[str, ParameterSharding],
        env: ShardingEnv,
    ) -> None:
        for table in collection.layout.tables:
            if min(shard.rows for shard in table.shards) < 2:  # one of them is for unknown ids
                raise ConfigError(f"managed table {table.name!r} has too few rows to give two to every rank")
            if table.fused_params.get("prefetch_pipeline"):
                raise ConfigError(f"managed table {table.name!r} is remapped too late for prefetch_pipeline")
        # First, since TorchRec takes a collective for each buffer that a module has.
        facts = {f"the collision module of {n!r}": facts_of(m) for n, m in compat.collision_modules(module).items()}
        distributed.agree(facts, collection.group)
        sharders = sharder_that_gives(collection), ManagedCollisionCollectionSharder()
        with sharded_by_recplug():
            super().__init__(module, plan, *sharders, env, collection.device)
        collisions = self._managed_collision_collection
        compat.mark_input_dist_ready(collisions)
        collisions.register_post_lookup_tracker_fn = refuse_raw_id_tracker
        self.train(module.training)
        modules = compat.collision_modules(collisions)
        self.managed_tables = {
            name: ManagedTable(collection, name, modules[name]) for name in collection.resolved.tables
        }
        keep_ids(compat.collision_modules(module), self, collection.group)
        for tbe in collection.tbes if collection.device.type != "meta" else ():
            # As in the unsharded module, unknown ids start with the table's last row.
            with sharing_unknown_rows(self.managed_tables, tbe, collection.group, collection.group.size() - 1):
                pass
            with tbe.edited_weights() as weights:
                for name in (each.name for each in tbe.tables if self.managed_tables[each.name].is_dynamic):
                    weights[name][-1] = 0
        self._returns_ids = self._return_remapped_features or getattr(collection, "returns_ids", False)
        collection.context_type = _ManagedContext if collection.layout.pooled else _ManagedSequenceContext
        collection.hooks = _RawIds(collection, self.managed_tables, collisions.need_preprocess, self._returns_ids)
        collection.route_raw_ids(
            [self.managed_tables[each.table.name].owners for each in collection.layout.outputs], self._returns_ids
        )

    def output_dist(self, ctx: StepContext, output: list[torch.Tensor]) -> tuple[Any, Any]:
        result = super().output_dist(ctx, output)
        if not self._returns_ids:
            return result, NoWait(None)
        remapped = _RemappedIds(self.collection, ctx)
        if getattr(self.collection, "returns_ids", False):
            result.callbacks.append(remapped.in_sequences)
        return result, remapped if self._return_remapped_features else NoWait(None)


class RecplugManagedBagCollection(ShardedManagedCollection, ShardedManagedCollisionEmbeddingBagCollection):
    pass


class RecplugManagedSequenceCollection(ShardedManagedCollection, ShardedManagedCollisionEmbeddingCollection):
    pass


@dataclass
class _ManagedContext(StepContext):
    """What it takes to return the remapped ids. The pairs have each link's number of ids."""

    batch: LocalBatch | None = None
    sent_ids: tuple[torch.Tensor, Ints] | None = None  # the raw ids that were sent
    remapped: tuple[torch.Tensor, Ints] | None = None  # the rows of those that were received

    def record_stream(self, stream: torch.Stream) -> None:
        super().record_stream(stream)
        if self.batch and self.sent_ids:
            bags = self.batch.bags
            for each in (self.sent_ids[0], self.batch.inverse, bags.lengths, bags.ids, bags.weights):
                if each is not None:
                    each.record_stream(stream)


@dataclass
class _ManagedSequenceContext(_ManagedContext, SequenceContext):
    pass


class _RawIds(StepHooks):
    def __init__(
        self, collection: ShardedCollection, tables: dict[str, ManagedTable], preprocesses: bool, returns_ids: bool
    ) -> None:
        self._tables, self._returns_ids, self._rank = tables, returns_ids, collection.group.rank()
        self._pooled, self._group = collection.layout.pooled, collection.group
        self._feature_bounds = bounds_of(np.array([len(table.spec.features) for table in tables.values()]))
        self._preprocesses = preprocesses and any(table.preprocesses for table in tables.values())

    def read(self, validator: BatchValidator, features: KeyedJaggedTensor) -> LocalBatch:
        for table in self._tables.values():
            table.settle()
        batch = validator.read(features)
        bags = replace(batch.bags, ids=batch.bags.ids.long())
        if self._preprocesses:
            bags = replace(bags, ids=self._preprocessed(bags))
        return replace(batch, bags=bags)

    def on_sent(self, ctx: StepContext, batch: LocalBatch, sent_ids: tuple[torch.Tensor, Ints]) -> None:
        assert isinstance(ctx, _ManagedContext)
        ctx.batch, ctx.sent_ids = batch, sent_ids

    def _by_table(self, values: torch.Tensor, counts: Ints) -> tuple[torch.Tensor, ...]:
        return values.split(sums_between(counts, self._feature_bounds).tolist())

    def _preprocessed(self, bags: Bags) -> torch.Tensor:
        parts = []
        ids, lengths = self._by_table(bags.ids, bags.id_counts), self._by_table(bags.lengths, bags.bag_counts)
        for (name, table), own_ids, own_lengths in zip(self._tables.items(), ids, lengths, strict=True):
            try:
                hashed = table.module.preprocess({name: JaggedTensor(own_ids, lengths=own_lengths)})[name].values()
                parts.append(hashed.long().reshape(own_ids.shape))
            except Exception as error:  # whatever it is, the other ranks have to hear of it
                problem = f"the collision module of table {name!r} could not preprocess it: {clip(repr(error))}"
                raise InputError(f"the batch on rank {self._rank}: {problem}") from error
        return torch.cat(parts)

    def before_lookup(
        self, ctx: StepContext, received: ReceivedBags, optimizer: TableOptimizer, bags: TbeInput
    ) -> TbeInput:
        tbe, links = optimizer.tbe, optimizer.tbe.links
        bounds = np.searchsorted(tbe.table_of_feature, np.arange(len(tbe.tables) + 1))
        ends = bounds_of(bags.id_counts)[bounds[1:]]
        copies = received.copies_of_ids(links, self._pooled)
        tbe.untrained_rows = []
        rows, id_counts = [], np.split(bags.id_counts, bounds[1:-1])
        sharing = sharing_unknown_rows(self._tables, tbe, self._group)
        with phase("remap"), torch.inference_mode(False), torch.no_grad(), sharing:
            for index, (table, end) in enumerate(zip(tbe.tables, ends, strict=True)):
                own = slice(end - id_counts[index].sum(), end)
                own_copies = None if copies is None else copies[own]
                rows.append(
                    self._tables[table.name].remap(bags.ids[own], own_copies, id_counts[index], optimizer, index)
                )
        if self._returns_ids:
            assert isinstance(ctx, _ManagedContext)
            counts = received.id_counts[links]
            whole = torch.cat([each + shard.row for each, shard in zip(rows, tbe.shards, strict=True)])
            runs = segments.Runs(starts_of(counts), counts, starts_of(received.id_counts)[links])
            placed = runs.of(whole, int(received.id_counts.sum()))
            ctx.remapped = (placed if ctx.remapped is None else placed + ctx.remapped[0]), received.id_counts
        return bags._replace(ids=torch.cat(rows).to(tbe.index_type))


class _RemappedIds(LazyResult):
    """Brings the rows that owners have given to raw ids back to the rank that sent those ids.

    Its all-to-all starts at once. Waiting gives the batch as the unsharded module returns it, with rows for ids.
    """

    def __init__(self, collection: ShardedCollection, ctx: StepContext) -> None:
        super().__init__()
        assert isinstance(ctx, _ManagedContext) and ctx.remapped and ctx.sent_ids and ctx.batch
        (rows, counts), (self._sent, self._sent_counts), self._batch = ctx.remapped, ctx.sent_ids, ctx.batch
        links, self._layout = collection.ids_all_to_all, collection.layout
        self._message = Message(
            rows, links.incoming.splits(counts), links.outgoing.splits(self._sent_counts), links.group, links.memory
        )
        self._carrier_of_link = self._layout.carriers[
            [self._layout.slots[slot].output for slot in links.outgoing.slots]
        ]
        collection.byte_counter.count_returned_ids(
            links.incoming.tables, rows.element_size() * counts * links.incoming.remote
        )

    @cached_property
    def _answers(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each of `Layout.carriers`, the raw ids that were sent, in ascending order, and their rows."""
        order = np.argsort(self._carrier_of_link, kind="stable")
        runs = segments.Runs(starts_of(self._sent_counts)[order], self._sent_counts[order])
        sizes = np.bincount(self._carrier_of_link, self._sent_counts).astype(np.int64).tolist()
        sent, rows = (runs.of(each).split(sizes) for each in (self._sent, self._message.wait()))
        return [(ids, own[places]) for (ids, places), own in zip(map(torch.sort, sent), rows, strict=True)]

    def _rows_of(self, output: int, ids: torch.Tensor) -> torch.Tensor:
        known, rows = self._answers[self._layout.carriers[output]]
        return rows[torch.searchsorted(known, ids)]

    def in_sequences(self, result: dict[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        """With `need_indices`, a sequence's weights are its rows' numbers."""
        return {
            name: JaggedTensor(each.values(), self._rows_of(output, each.weights()), each.lengths())
            for output, (name, each) in enumerate(result.items())
        }

    def _wait_impl(self) -> KeyedJaggedTensor:
        bags, inverse, keys = self._batch.bags, self._batch.inverse, [each.feature for each in self._layout.outputs]
        rows = torch.cat([self._rows_of(*each) for each in enumerate(bags.ids.split(bags.id_counts.tolist()))])
        if inverse is not None:
            inverse = segments.shifted(inverse, -starts_of(bags.bag_counts), self._batch.result_rows)
        variable = inverse is not None or (bags.bag_counts != bags.bag_counts[0]).any()
        return KeyedJaggedTensor(
            keys,
            rows,
            bags.weights,
            bags.lengths,
            stride=None if variable else int(bags.bag_counts[0]),
            stride_per_key_per_rank=bags.bag_counts[:, None].tolist() if variable else None,
            length_per_key=bags.id_counts.tolist(),
            inverse_indices=None if inverse is None else (keys, inverse.view(len(keys), -1)),
        )

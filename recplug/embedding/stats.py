"""What a sharded model has sent, what that cost in precision, the bad ids that it met, and how full its tables are."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch.distributed as dist
from torch import nn

from recplug.embedding.whole_model import collections_of
from recplug.embedding.wrappers.managed import ShardedManagedCollection
from recplug.exchange.meter import ErrorMeter
from recplug.utils import distributed


@dataclass(frozen=True)
class WireStats:
    """The bytes that one rank has sent to the others since its model was sharded."""

    wire_bytes: int  # embeddings and their gradients
    fp32_wire_bytes: int  # what they would have taken in fp32, without dedup, and with a row from every row-wise shard
    id_bytes: int  # ids and bag lengths
    int64_id_bytes: int  # what they would have taken with int64 ids, without dedup
    weight_bytes: int  # per-sample weights and their gradients
    replica_bytes: int  # the gradients of data-parallel tables
    dense_bytes: int  # the gradients of the dense layers
    fp32_dense_bytes: int  # what they would have taken in an fp32 all-reduce

    @property
    def total_bytes(self) -> int:
        return self.wire_bytes + self.id_bytes + self.weight_bytes + self.replica_bytes + self.dense_bytes


def wire_stats(model: nn.Module) -> WireStats:
    """The bytes that this rank has sent to other ranks since the model was sharded. It needs no collective.

    An all-reduce counts as what a ring sends, 2(n - 1)/n of its size. Dense gradients count only under DDP, and as if
    it had no comm hook of yours. Headers, padding, single numbers and DDP's broadcast of buffers are left out.

    Args:
        model: A model that recplug has sharded.

    Returns:
        `wire_bytes` for embeddings and their gradients, `id_bytes` for ids and bag lengths, `weight_bytes` for
        per-sample weights and their gradients, `replica_bytes` for the gradients of data-parallel tables, `dense_bytes`
        for those of the dense layers, and their sum, `total_bytes`. `fp32_wire_bytes`, `int64_id_bytes` and
        `fp32_dense_bytes` are what three of those would have taken in fp32 and int64, without dedup.

    Raises:
        ConfigError: If recplug has sharded no collection in the model.

    Example:
        train_step(batch)
        stats = recplug.wire_stats(model)
        print(f"{stats.wire_bytes} bytes in place of {stats.fp32_wire_bytes}")
    """
    collections = collections_of(model)
    dense = {each.byte_counter.dense for each in collections} - {None}
    return WireStats(
        wire_bytes=sum(exchange.wire_bytes for each in collections for exchange in each.exchanges),
        fp32_wire_bytes=sum(each.byte_counter.fp32_wire_bytes for each in collections),
        id_bytes=sum(each.byte_counter.id_bytes for each in collections),
        int64_id_bytes=sum(each.byte_counter.int64_id_bytes for each in collections),
        weight_bytes=sum(each.byte_counter.weight_bytes for each in collections),
        replica_bytes=sum(optimizer.accumulated.replica_bytes for each in collections for optimizer in each.optimizers),
        dense_bytes=sum(each.sent_bytes for each in dense),
        fp32_dense_bytes=sum(each.fp32_bytes for each in dense),
    )


@dataclass(frozen=True)
class WireError:
    """The norm of what a format changed, over the norm of what was sent. NaN if nothing, or only zeros, was sent."""

    forward: float
    backward: float


@contextmanager
def wire_errors(model: nn.Module) -> Iterator[dict[str, WireError]]:
    """Measures what the wire formats do to each table, in the steps that run inside the `with` block.

    It slows those steps, and does not change their results. Every rank has to enter the block.

    Args:
        model: A model that recplug has sharded.

    Returns:
        A dict that is filled as the block ends. For each table it has the `forward` and the `backward` error: the norm
        of what the format changed over the norm of what was sent, across all ranks.

    Raises:
        ConfigError: If recplug has sharded no collection in the model.

    Example:
        with recplug.wire_errors(model) as errors:
            train_step(batch)
        print(errors["user"].forward, errors["user"].backward)
    """
    collections = collections_of(model)
    names = list(dict.fromkeys(table.name for each in collections for table in each.layout.tables))
    exchanges = [each.exchanges[0] for each in collections]  # the intra-host exchange is lossless
    meter, errors = ErrorMeter(names, exchanges[0].device), dict[str, WireError]()
    for exchange in exchanges:
        exchange.meter = meter
    try:
        yield errors
    finally:
        for exchange in exchanges:
            exchange.meter = None
    dist.all_reduce(meter.sums, group=exchanges[0].group)
    ratios = (meter.sums[..., 0] / meter.sums[..., 1]).sqrt().tolist()
    errors.update({name: WireError(*pair) for name, pair in zip(names, ratios, strict=True)})


def bad_id_counts(model: nn.Module) -> dict[str, int]:
    """Counts the ids in this rank's batches that `bad_ids: modulo` has wrapped, or `bad_ids: drop` has dropped.

    Args:
        model: A model that recplug has sharded.

    Returns:
        The count for each key of the collections' outputs.

    Raises:
        ConfigError: If recplug has sharded no collection in the model.

    Example:
        assert recplug.bad_id_counts(model)["user"] == 0
    """
    counts: dict[str, int] = {}
    for each in collections_of(model):
        for name, count in zip(each.layout.names, each.validator.bad_id_counts.tolist(), strict=True):
            counts[name] = counts.get(name, 0) + count
    return counts


@dataclass(frozen=True)
class CollisionStats:
    """A managed table, over all ranks."""

    ids: int  # the raw ids that have a row
    capacity: int  # the most that can
    fullest_shard: float  # the largest share of its capacity that any rank uses; a full shard evicts
    evictions: int  # the ids that have lost their row since the model was sharded


def collision_stats(model: nn.Module) -> dict[str, CollisionStats]:
    """The occupancy and the evictions of each managed-collision table that recplug shards. Every rank has to call it.

    Args:
        model: A model that recplug has sharded.

    Returns:
        For each table: the `ids` that have a row, its `capacity`, the share of the `fullest_shard` that is in use, and
        the `evictions` since the model was sharded. A name that occurs again has its module's path before it.

    Raises:
        ConfigError: If recplug has sharded no collection in the model.

    Example:
        for table, stats in recplug.collision_stats(model).items():
            print(f"{table}: {stats.ids} of {stats.capacity} rows, {stats.evictions} evictions")
    """
    collections_of(model)
    found = {}
    for path, module in model.named_modules():
        if isinstance(module, ShardedManagedCollection):
            own = [(*table.occupancy(), int(table.evictions)) for table in module.managed_tables.values()]
            by_table = zip(*distributed.gather(own, module.collection.group), strict=True)
            for name, shards in zip(module.managed_tables, by_table, strict=True):
                ids, capacity, evictions = map(sum, zip(*shards, strict=True))
                found[f"{path}.{name}" if name in found else name] = CollisionStats(
                    ids, capacity, max(n / max(most, 1) for n, most, _ in shards), evictions
                )
    return found

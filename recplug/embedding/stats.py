"""What a sharded model has sent, what that cost in precision, and the bad ids that it met."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch.distributed as dist
from torch import nn

from recplug.embedding.base import Collection
from recplug.errors import ConfigError
from recplug.exchange.meter import ErrorMeter


@dataclass(frozen=True)
class WireStats:
    """The bytes that one rank has sent to the others since its model was sharded."""

    wire_bytes: int  # embeddings and their gradients
    fp32_wire_bytes: int  # what they would have taken in fp32, without dedup
    id_bytes: int  # ids and bag lengths
    int64_id_bytes: int  # what they would have taken with int64 ids, without dedup


def wire_stats(model: nn.Module) -> WireStats:
    """This rank's totals over the model's collections. It needs no collective."""
    collections = _collections(model)
    exchanges = [exchange for each in collections for exchange in each.rows.exchanges]
    return WireStats(
        wire_bytes=sum(each.wire_bytes for each in exchanges),
        fp32_wire_bytes=sum(each.fp32_wire_bytes for each in exchanges),
        id_bytes=sum(each.ids.id_bytes for each in collections),
        int64_id_bytes=sum(each.ids.int64_id_bytes for each in collections),
    )


@dataclass(frozen=True)
class WireError:
    """The norm of what a format changed, over the norm of what was sent. NaN if nothing, or only zeros, was sent."""

    forward: float
    backward: float


@contextmanager
def wire_errors(model: nn.Module) -> Iterator[dict[str, WireError]]:
    """Measures each table's relative error in the steps that run inside the block, which it slows.

    The dict is filled as the block ends, with the errors over all ranks. Every rank has to enter it.
    """
    collections = _collections(model)
    names = list(dict.fromkeys(table.name for each in collections for table in each.layout.tables))
    exchanges = [each.rows.exchanges[0] for each in collections]  # a hop to relays is lossless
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
    """For each output, the ids in this rank's batches that `bad_ids` has wrapped or dropped."""
    counts: dict[str, int] = {}
    for each in _collections(model):
        for name, count in zip(each.layout.names, each.reader.bad_id_counts.tolist(), strict=True):
            counts[name] = counts.get(name, 0) + count
    return counts


def _collections(model: nn.Module) -> list[Collection]:
    collections = [module for module in model.modules() if isinstance(module, Collection)]
    if not collections:
        raise ConfigError("recplug has sharded no collection in this model; pass the model that recplug.shard returned")
    return collections

"""What a sharded model has sent."""

from dataclasses import dataclass

from torch import nn

from recplug.embedding.collection import Collection
from recplug.errors import ConfigError


@dataclass(frozen=True)
class WireStats:
    """The bytes that one rank has sent to the others since its model was sharded."""

    wire_bytes: int  # embeddings and their gradients
    fp32_wire_bytes: int  # what they would have taken in fp32, without dedup
    id_bytes: int  # ids and bag lengths
    int64_id_bytes: int  # what they would have taken with int64 ids, without dedup


def wire_stats(model: nn.Module) -> WireStats:
    """This rank's totals over the model's collections. It needs no collective."""
    collections = [module for module in model.modules() if isinstance(module, Collection)]
    if not collections:
        raise ConfigError("recplug has sharded no collection in this model; pass the model that recplug.shard returned")
    exchanges = [exchange for each in collections for exchange in each.rows.exchanges]
    return WireStats(
        wire_bytes=sum(each.wire_bytes for each in exchanges),
        fp32_wire_bytes=sum(each.fp32_wire_bytes for each in exchanges),
        id_bytes=sum(each.ids.id_bytes for each in collections),
        int64_id_bytes=sum(each.ids.int64_id_bytes for each in collections),
    )

"""Opens checkpoints of format version 1, which release 0.1.0 wrote. No other module knows that they differ."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from recplug.checkpoint.column_order import PooledCollection, SavedOrders
from recplug.checkpoint.reader import DataReader
from recplug.checkpoint.stock_order import SavedPlacement
from recplug.utils import compat


def upgraded_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """A frozen table shows only by its rate of 0 and its lack of state. The counts of steps were not saved."""
    tables = {
        key: {"trained": bool(entry["lr"] or entry["state"]), **entry} for key, entry in manifest["tables"].items()
    }
    frozen = [key for key in manifest["weights"] if tables and key not in tables]  # a data-parallel one has no entry
    return {"frozen": frozen, **manifest, "tables": tables}


def module_as_saved(model: nn.Module, manifest: Mapping[str, Any]) -> nn.Module:
    """The keys of a compiled model kept the prefix that `torch.compile` gives them."""
    return (
        model
        if all(key.startswith(compat.COMPILED_PREFIX) for key in manifest["weights"])
        else compat.uncompiled(model)
    )


def saved_orders(collection: PooledCollection, manifest: Mapping[str, Any], reader: DataReader) -> SavedOrders:
    """No order was recorded. TorchRec sharded the wrapped collections, so theirs follows from where the shards lay.

    Nothing tells whether recplug or TorchRec sharded a plain one, which keeps the order that it has.
    """
    if not collection.wrapped:
        return SavedOrders({}, is_open=False)
    names = {key: f"model/{key}" for key in manifest["weights"]}
    orders = SavedPlacement(reader, names, manifest["tables"], replicas_on_rank_0=True).orders_of(collection)
    return SavedOrders(orders, is_open=len(orders) > 1)

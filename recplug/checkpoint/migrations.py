"""Opens checkpoints of format versions 1 and 2, which 0.1.0 and 0.2.0 wrote. No other module knows how they differ."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from recplug.checkpoint.column_order import PooledCollection, SavedOrders, SavedPlacement, recorded_orders
from recplug.checkpoint.reader import DataReader
from recplug.utils import compat


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """With all that the current version has, except for version 1's orders. `format_version` stays as it was."""
    if manifest["format_version"] == 1:
        manifest = _as_version_2(manifest)
    return _as_version_3(manifest) if manifest["format_version"] <= 2 else manifest


def _as_version_2(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """A frozen table shows only by its rate of 0 and its lack of state. The counts of steps were not saved."""
    tables = {
        key: {"trained": bool(entry["lr"] or entry["state"]), "steps": 0, **entry}
        for key, entry in manifest["tables"].items()
    }
    frozen = [key for key in manifest["weights"] if tables and key not in tables]  # a data-parallel one has no entry
    return {"frozen": frozen, **manifest, "tables": tables}


def _as_version_3(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Of a table's schedule only the rate was saved, and not even that if the table was frozen."""
    tables = {
        key: entry | {"schedule": {"lr": entry["lr"]} if entry["trained"] else {}}
        for key, entry in manifest["tables"].items()
    }
    return {"waiting": {}, **manifest, "tables": tables}


def upgraded_state(state: dict[str, Any], manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1's dense optimizers have no state in shards, and show a warm-up only by its state."""
    if manifest["format_version"] > 1 or not state["dense"]:
        return state
    dense = [
        {"sharded": [], "base_rates": [None for each in part["state"].values() if "warmup" in each], **part}
        for part in state["dense"]
    ]
    return state | {"dense": dense}


def module_as_saved(model: nn.Module, manifest: Mapping[str, Any]) -> nn.Module:
    """In version 1, the keys of a compiled model kept the prefix that `torch.compile` gives them."""
    if manifest["format_version"] == 1 and all(key.startswith(compat.COMPILED_PREFIX) for key in manifest["weights"]):
        return model
    return compat.uncompiled(model)


def saved_orders(collection: PooledCollection, manifest: Mapping[str, Any], reader: DataReader) -> SavedOrders:
    """Version 1 has no orders. TorchRec sharded the wrapped collections, so theirs follows from where the shards lay.

    Nothing tells whether recplug or TorchRec sharded a plain one, which keeps the order that it has.
    """
    if manifest["format_version"] > 1:
        return recorded_orders(collection, manifest)
    if not (collection.wrapped and any(key.startswith(collection.path) for key in manifest["weights"])):
        return SavedOrders({}, is_open=False)
    names = {key: f"model/{key}" for key in manifest["weights"]}
    orders = SavedPlacement(reader, names, manifest["tables"], replicas_on_rank_0=True).orders_of(collection)
    return SavedOrders(orders, is_open=len(orders) > 1)

"""The order of the keys in each pooled collection's result, which the dense layers that read it have learnt."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import yaml
from torch import nn
from torchrec import EmbeddingBagCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ShardedModule
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from recplug.checkpoint.stock_order import SavedPlacement
from recplug.checkpoint.store import Location
from recplug.utils import compat

logger = logging.getLogger("recplug")

_NOT_OURS = " recplug has not sharded it, so `output_order` does not reach it; read its result by key."


class _PooledCollection(NamedTuple):
    path: str  # what comes before its keys in the state dict
    module: Any
    parent: nn.Module | None

    @property
    def label(self) -> str:
        """As it starts a sentence in a warning."""
        return repr(self.path[:-1]) if self.path else "The model"

    @property
    def ours(self) -> bool:
        return hasattr(self.module, "layout")

    @property
    def order(self) -> list[str]:
        return self.module.layout.output_order if self.ours else compat.output_keys(self.module)

    @property
    def wrapped(self) -> bool:
        """Whether a wrapper's sharder took it. One that is sharded inside an unsharded wrapper counts as plain."""
        if self.parent is None or compat.wrapped_collection(self.parent) is not self.module:
            return False
        return isinstance(self.parent, ShardedModule) == isinstance(self.module, ShardedModule)


def _pooled(module: nn.Module, path: str = "", parent: nn.Module | None = None) -> Iterator[_PooledCollection]:
    if isinstance(module, EmbeddingBagCollection | FusedEmbeddingBagCollection | ShardedEmbeddingBagCollection):
        yield _PooledCollection(path, module, parent)
        return
    for name, child in module.named_children():
        yield from _pooled(child, f"{path}{name}.", module)


def output_orders(module: nn.Module) -> dict[str, list[str]]:
    """Each pooled collection's order of keys, by its prefix in the state dict. It goes into the manifest."""
    return {each.path: each.order for each in _pooled(module)}


def _saved_orders(
    collections: Sequence[_PooledCollection], manifest: Mapping[str, Any], folder: Location
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The orders that are known or likely, and for each that is only likely, what else it may have been."""
    if manifest["format_version"] > 1:
        return manifest["output_orders"], {}
    # Either recplug or TorchRec may have sharded a plain collection, so nothing tells its order.
    orders, doubts, placement = {}, {}, SavedPlacement(manifest, folder)
    for each in (each for each in collections if each.wrapped):
        order, doubt = placement.order_of(each.path, each.module, managed=bool(compat.collision_modules(each.parent)))
        if doubt and each.ours and each.module.resolved.output_order:
            continue  # the user has settled it
        orders[each.path] = order
        if doubt:
            doubts[each.path] = doubt
    return orders, doubts


def warn_of_another_order(module: nn.Module, manifest: Mapping[str, Any], folder: Location) -> None:
    """One warning for the whole model. If `output_order` can restore the order, that is its last line."""
    collections = list(_pooled(module))
    saved, doubts = _saved_orders(collections, manifest, folder)
    # No order brings back the columns of features that have been renamed since.
    wanted = {each.path: each.order for each in collections}
    wanted |= {path: order for path, order in saved.items() if sorted(order) == sorted(wanted.get(path, ()))}
    changed = [each for each in collections if wanted[each.path] != each.order or each.path in doubts]
    if not changed:
        return
    certain = any(each.path not in doubts for each in changed)
    lines = [
        f"Checkpoint {folder} {'was' if certain else 'may have been'} saved with another order of pooled columns. "
        "Layers that read a result's .values() then get the wrong columns; reading by key is not affected."
    ]
    for each in changed:
        name, order = each.label, json.dumps(wanted[each.path])
        lines.append(f"{name} {'most likely ' * (each.path in doubts)}had {order}, and has {json.dumps(each.order)}.")
        if each.path in doubts:
            lines[-1] += (
                f" The checkpoint cannot tell its plan from another: {doubts[each.path]}. To be sure, print the "
                "result's .keys() under the program that saved it."
            )
        if not each.ours:
            lines[-1] += _NOT_OURS
    if any(each.ours for each in changed):
        lines.append(_remedy([each for each in collections if each.ours], wanted, doubts))
    logger.warning("%s", "\n".join(lines))


def warn_of_unknown_order(module: nn.Module, folder: Location) -> None:
    """For a plain folder, whose shards do not tell a data-parallel table from a table-wise one, nor who sharded it."""
    unsettled = [
        each
        for each in _pooled(module)
        if len(each.order) > 1 and not (each.ours and each.module.resolved.output_order)
    ]
    if not unsettled:
        return
    lines = [
        f"Checkpoint {folder} does not record the order of its pooled columns, which under stock TorchRec follows the "
        "plan. If it was another, layers that read a result's .values() get the wrong columns; reading by key is not "
        "affected."
    ]
    for each in unsettled:
        lines.append(f"{each.label} now has {json.dumps(each.order)}.")
        if not each.ours:
            lines[-1] += _NOT_OURS
    if any(each.ours for each in unsettled):
        lines.append(
            "Print the result's .keys() under the program that saved it, and give them as `output_order` in the "
            "sharding config, which ends this warning."
        )
    logger.warning("%s", "\n".join(lines))


def _remedy(
    collections: Sequence[_PooledCollection], wanted: Mapping[str, list[str]], doubts: Mapping[str, str]
) -> str:
    """Advice with an `output_order` line. That replaces the config's, so it repeats the orders that are right."""
    orders = [
        wanted[each.path]
        for each in collections
        if each.path in doubts or not wanted[each.path] == each.order == each.module.layout.names
    ]
    for order in orders:  # it grows, since `output_order` has all the keys of a collection or none
        sharing = (wanted[each.path] for each in collections if not set(order).isdisjoint(each.order))
        orders.extend(other for other in sharing if other not in orders)
    sorter: TopologicalSorter[str] = TopologicalSorter()
    for order in orders:
        for index, key in enumerate(order):
            sorter.add(key, *order[max(index - 1, 0) : index])
    try:
        keys = list(sorter.static_order())
    except CycleError:
        return "Collections need the same keys in different orders, which no `output_order` gives; read them by key."
    if len(keys) == sum(map(len, orders)):  # none is shared, so each collection's can stay together
        keys = [key for order in orders for key in order]
    line = yaml.safe_dump(keys, default_flow_style=True, default_style='"', width=float("inf")).strip()
    return f"To restore the order, put this in the sharding config:\noutput_order: {line}"

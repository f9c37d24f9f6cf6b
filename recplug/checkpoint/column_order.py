"""The order of the keys in each pooled collection's result, which the dense layers that read it have learnt.

A save records it, and a load gives it to the model's collections, whoever has sharded them. For a checkpoint with no
such record, `SavedPlacement` works out the order that stock TorchRec had from where the shards lay.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedTensor, PoolingType
from torchrec.distributed.embedding_sharding import group_tables
from torchrec.distributed.embedding_types import EmbeddingComputeKernel, ShardedEmbeddingTable
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import Awaitable, ShardedModule
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from recplug.checkpoint.reader import DataReader
from recplug.checkpoint.store import Location
from recplug.errors import ConfigError, InputError, quote
from recplug.utils import compat

_SHOWN_ORDERS = 4


class SavedOrders(NamedTuple):
    """What a checkpoint tells of one collection's order."""

    orders: Mapping[tuple[str, ...], str]  # the likeliest first, each with the words for a model that had it
    is_open: bool  # whether only the user can know


class PooledCollection(NamedTuple):
    path: str  # what comes before its keys in the state dict
    module: Any
    parent: nn.Module | None

    @property
    def label(self) -> str:
        return repr(self.path[:-1]) if self.path else "the model"

    @property
    def ours(self) -> bool:
        return hasattr(self.module, "layout")

    @property
    def order(self) -> list[str]:
        if self.ours:
            return self.module.layout.output_order
        hook = getattr(self.module, "reordering_hook", None)
        return hook.order if hook else compat.output_keys(self.module)

    @property
    def wrapped(self) -> bool:
        """Whether a wrapper's sharder took it. One that is sharded inside an unsharded wrapper counts as plain."""
        if self.parent is None or compat.wrapped_collection(self.parent) is not self.module:
            return False
        return isinstance(self.parent, ShardedModule) == isinstance(self.module, ShardedModule)


def _pooled(module: nn.Module, path: str = "", parent: nn.Module | None = None) -> Iterator[PooledCollection]:
    if isinstance(module, EmbeddingBagCollection | FusedEmbeddingBagCollection | ShardedEmbeddingBagCollection):
        yield PooledCollection(path, module, parent)
        return
    for name, child in module.named_children():
        yield from _pooled(child, f"{path}{name}.", module)


def output_orders(module: nn.Module) -> dict[str, list[str]]:
    """Each pooled collection's order of keys, by its prefix in the state dict. It goes into the manifest."""
    return {each.path: each.order for each in _pooled(module)}


def recorded_orders(collection: PooledCollection, manifest: Mapping[str, Any]) -> SavedOrders:
    """Features may have been renamed since the save. One new name can only stand for the one that has gone."""
    saved = manifest["output_orders"].get(collection.path, [])
    new = [key for key in collection.order if key not in saved]
    if len(saved) != len(collection.order):  # no dense layer that read all the columns would fit
        return SavedOrders({}, is_open=False)
    renamed = iter(new)
    order = tuple(key if key in collection.order else next(renamed) for key in saved)
    return SavedOrders({order: f"if these keys were called {json.dumps(saved)}"}, is_open=len(new) > 1)


def choose_orders(
    module: nn.Module, saved_orders: Callable[[PooledCollection], SavedOrders], given: Sequence[str], folder: Location
) -> dict[str, list[str]]:
    """The order that each collection needs, where it has another. `given` is the `output_order` of the call."""
    collections, chosen, choices = list(_pooled(module)), {}, list[str]()
    if unknown := [key for key in given if not any(key in each.order for each in collections)]:
        raise ConfigError(f"output_order: no pooled output has {quote(unknown[0])}")
    for each in collections:
        stated = [key for key in given if key in each.order]
        if stated and sorted(stated) != sorted(each.order):
            raise ConfigError(f"output_order needs each of the keys {json.dumps(each.order)} once, or none of them")
        configured = each.module.resolved.output_order if each.ours else None
        if stated and configured and stated != configured:
            raise ConfigError(f"the call and the sharding config differ in the output_order of {each.label}; drop one")
        stated = stated or configured or []
        orders, is_open = saved_orders(each) if len(each.order) > 1 else SavedOrders({}, is_open=False)
        known = [] if is_open else list(next(iter(orders), ()))
        if known and stated and stated != known:
            raise InputError(
                f"checkpoint {folder} does not fit this model: {each.label} had the order {json.dumps(known)}, which "
                f"its dense layers have learnt, and output_order says {json.dumps(stated)}; leave that out"
            )
        if is_open and not stated:
            choices.append(f"For {each.label}:")
            choices += [f"  {json.dumps(order)} {words}" for order, words in list(orders.items())[:_SHOWN_ORDERS]]
        if (order := known or stated) and order != each.order:
            chosen[each.path] = order
    if choices:
        raise InputError(
            f"checkpoint {folder} does not tell the order of its pooled columns, which dense layers that read a "
            "result's .values() have learnt. Give it as `output_order`, in the sharding config or to load_checkpoint, "
            "in one list for all collections. To be sure, print the result's .keys() under the program that saved it. "
            "A model that reads by key can take any order.\n" + "\n".join(choices)
        )
    return chosen


def take_orders(module: nn.Module, orders: Mapping[str, list[str]]) -> None:
    for each in _pooled(module):
        if each.path not in orders:
            continue
        if each.ours:
            each.module.set_output_order(orders[each.path])
        elif hasattr(each.module, "reordering_hook"):
            each.module.reordering_hook.order = orders[each.path]
        elif not _reorder_tables(each.module, orders[each.path]):
            each.module.reordering_hook = _ReorderingHook(orders[each.path])
            # A sharded wrapper runs its collection's stages, and never calls it.
            called = each.parent if each.wrapped and isinstance(each.parent, ShardedModule) else each.module
            called.register_forward_hook(each.module.reordering_hook)
    if orders:
        compat.forget_regroupings(module)


def _reorder_tables(collection: Any, order: list[str]) -> bool:
    """Makes an unsharded collection the one that has this order, so that it keeps it when it is scripted or sharded.

    Returns false if there is none, as when the order puts a key between two of another table's.
    """
    if type(collection) is not EmbeddingBagCollection:
        return False
    configs, by_place = [copy(each) for each in collection.embedding_bag_configs()], {}
    for config, keys in zip(configs, get_embedding_names_by_table(configs), strict=True):
        places = [order.index(key) for key in keys]
        config.feature_names = [name for _, name in sorted(zip(places, config.feature_names, strict=True))]
        by_place[min(places)] = config
    configs = [by_place[place] for place in sorted(by_place)]
    template = EmbeddingBagCollection(configs, collection.is_weighted(), torch.device("meta"))
    if compat.output_keys(template) != order:
        return False
    vars(collection).update({name: each for name, each in vars(template).items() if isinstance(each, list)})
    for config in configs:
        collection.embedding_bags[config.name] = collection.embedding_bags.pop(config.name)
    return True


class _ReorderingHook:
    """A forward hook, for a collection that cannot produce the order itself."""

    def __init__(self, order: list[str]) -> None:
        self.order = order

    def __call__(self, module: nn.Module, inputs: Any, result: Any) -> Any:
        return self._reordered(result)

    def _reordered(self, result: Any) -> Any:
        if isinstance(result, Awaitable):
            result.callbacks.append(self._reordered)
            return result
        if isinstance(result, tuple):  # with the remapped ids of managed tables
            return self._reordered(result[0]), *result[1:]
        columns = [result[key] for key in self.order]
        return KeyedTensor(self.order, [each.size(1) for each in columns], torch.cat(columns, dim=1))


class _SavedTable(NamedTuple):
    config: EmbeddingBagConfig
    keys: list[str]
    shardings: list[str]  # those that leave such shards, the likeliest first
    ranks: list[int]  # for each column shard, the rank with its first rows
    optimizer: str  # what the checkpoint shows of it
    fused_params: str  # this model's, since the checkpoint has only the rate


class SavedPlacement:
    """`names` has the folder's name for each key of the model, and `optimizers` the manifest's entry for each table."""

    def __init__(
        self, reader: DataReader, names: Mapping[str, str], optimizers: Mapping[str, Any], replicas_on_rank_0: bool
    ) -> None:
        self._entries, self._names, self._optimizers = reader.entries, names, optimizers
        self._world_size = reader.world_size
        self._replicas_on_rank_0 = replicas_on_rank_0

    def orders_of(self, collection: PooledCollection, maybe_unsharded: bool = False) -> dict[tuple[str, ...], str]:
        """The orders of the models that would have left this checkpoint, the likeliest first, with words for each."""
        configs, params = _tables_of(collection.module)
        managed = collection.wrapped and bool(compat.collision_modules(collection.parent))
        tables = [
            self._table(f"{collection.path}embedding_bags.{config.name}.weight", config, keys, params, managed)
            for config, keys in zip(configs, get_embedding_names_by_table(configs), strict=True)
        ]
        found = [(f"under stock TorchRec, {words}", order) for words, order in _possible_orders(tables)]
        unsharded = "unsharded, or under recplug", [key for table in tables for key in table.keys]
        if all(table.shardings[0] == "data_parallel" for table in tables) and (managed or not self._optimizers):
            plan = "row_wise tables on one rank" if managed else "data_parallel tables"
            found = [unsharded, (f"under stock TorchRec, with {plan}", _order(tables, {}))]
        elif maybe_unsharded:
            found.insert(1, unsharded)
        orders: dict[tuple[str, ...], str] = {}
        for words, order in found:
            orders.setdefault(tuple(order), words)
        return orders

    def _table(
        self, key: str, config: EmbeddingBagConfig, keys: list[str], params: Mapping[str, str], managed: bool
    ) -> _SavedTable:
        chunks = {chunk.offsets: chunk.place.writer for chunk in self._entries[self._names[key]].chunks}
        saved = self._optimizers.get(key)
        ranks = [rank for (row, _), rank in sorted(chunks.items()) if row == 0]
        row_shards = len({rank for (_, column), rank in chunks.items() if column == 0})
        shardings = ["row_wise"] if managed else self._shardings(config.num_embeddings, row_shards, ranks)
        # A table with the dense kernel has no fused optimizer, and one rank writes what all ranks have.
        if saved is None and len(ranks) == row_shards == 1:
            if not self._replicas_on_rank_0:  # a plain folder, which may have no optimizer's state at all
                shardings.insert(0 if self._optimizers else 1, "data_parallel")
            elif ranks == [0]:
                shardings.insert(0, "data_parallel")
        optimizer = str(saved and (saved["lr"], [name.rpartition("/")[2] for name in saved["state"]]))
        return _SavedTable(config, keys, shardings, ranks, optimizer, params.get(config.name, ""))

    def _shardings(self, rows: int, row_shards: int, ranks: Sequence[int]) -> list[str]:
        """A split into one part, as over a host with one rank, leaves no trace. Nor does a shard without rows."""
        by_columns = ["column_wise", "table_column_wise"]
        if len(ranks) > 1:
            return [*by_columns * (row_shards == 1), "grid_shard"]
        rows_per_rank = -(-rows // self._world_size)
        over_all_ranks = ranks == [0] and row_shards == -(-rows // rows_per_rank)
        whole = ["table_wise", *by_columns] * (row_shards == 1)
        return [*whole, *["row_wise"] * over_all_ranks, "table_row_wise", "grid_shard"]


def _tables_of(collection: Any) -> tuple[list[EmbeddingBagConfig], dict[str, str]]:
    """The configs as the user gave them, and each table's fused parameters where recplug has them."""
    if not hasattr(collection, "layout"):
        return compat.bag_configs(collection), {}
    tables = collection.layout.tables
    configs = [
        EmbeddingBagConfig(
            table.rows,
            table.dim,
            table.name,
            data_type=table.data_type,
            feature_names=list(table.features),
            pooling=PoolingType.MEAN if table.mean else PoolingType.SUM,
        )
        for table in tables
    ]
    kernel = {"use_experimental_tbe": None}  # which recplug chooses by a shard's width
    return configs, {table.name: str(sorted((dict(table.fused_params) | kernel).items())) for table in tables}


def _possible_orders(tables: Sequence[_SavedTable]) -> Iterator[tuple[str, list[str]]]:
    """The order under the likeliest plan, and then under others, each with the words for it."""
    yield "with the simplest plan that writes these shards", _order(tables, {})
    for table in tables:
        for sharding in table.shardings[1:]:
            yield f"with {table.config.name!r} {sharding}", _order(tables, {table.config.name: sharding})
    for sharding in dict.fromkeys(sharding for table in tables for sharding in table.shardings[1:]):
        changes = {table.config.name: sharding for table in tables if sharding in table.shardings}
        yield f"with {', '.join(map(repr, changes))} {sharding}", _order(tables, changes)
    yield "with other optimizers than this model's", _order([table._replace(fused_params="") for table in tables], {})


def _order(tables: Sequence[_SavedTable], shardings: Mapping[str, str]) -> list[str]:
    """Stock goes by sharding type, then by rank, then by TBE, and a key stands where its first shard does.

    This calls the function behind TorchRec's sharding classes, since the two-level ones need the saved world's hosts.
    """
    by_sharding: dict[str, dict[int, list[ShardedEmbeddingTable]]] = {}
    for table in tables:
        config = table.config
        shard = ShardedEmbeddingTable(
            num_embeddings=config.num_embeddings,
            embedding_dim=config.embedding_dim,
            name=config.name,
            data_type=config.data_type,
            feature_names=config.feature_names,
            pooling=config.pooling,
            embedding_names=table.keys,
            compute_kernel=EmbeddingComputeKernel.FUSED,
            local_rows=config.num_embeddings,
            local_cols=config.embedding_dim,
            fused_params={compat.TBE_GROUP_KEY: (table.optimizer, table.fused_params)},
        )
        by_rank = by_sharding.setdefault(shardings.get(config.name, table.shardings[0]), {})
        for rank in table.ranks:
            by_rank.setdefault(rank, []).append(shard)
    shards = [by_rank[rank] for by_rank in by_sharding.values() for rank in sorted(by_rank)]
    return list(dict.fromkeys(key for tbes in group_tables(shards) for tbe in tbes for key in tbe.embedding_names()))

"""Works out the order that stock TorchRec gave a collection's keys, from where a checkpoint's shards lay."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torchrec import EmbeddingBagConfig, PoolingType
from torchrec.distributed.embedding_sharding import group_tables
from torchrec.distributed.embedding_types import EmbeddingComputeKernel, ShardedEmbeddingTable
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from recplug.checkpoint.column_order import PooledCollection
from recplug.checkpoint.reader import DataReader
from recplug.utils import compat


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

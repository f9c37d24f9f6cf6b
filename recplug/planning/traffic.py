"""The bytes of embeddings and gradients that a plan will send, by arithmetic alone."""

from collections import defaultdict
from typing import Any

import numpy as np

from recplug.config import ShardingConfig
from recplug.embedding.layout import alignments_of
from recplug.embedding.tables import TableSpec
from recplug.utils.arrays import Ints


def share_hit(share: Any, ids: float) -> Any:
    """The chance that a bag has an id in that share of a table's rows, if bags have `ids` ids, drawn evenly.

    A mean that is no whole number stands for a mix of the two lengths next to it.
    """
    return 1 - (1 - share) ** (ids // 1) * (1 - share * (ids % 1))


def wire_bytes(tables: list[TableSpec], config: ShardingConfig, samples: Ints) -> dict[str, Ints]:
    """For each table of a collection, what each rank sends to others in a training step. `samples` is by rank.

    For sequences and row-split tables it expects `pooling_factor` ids a sample, spread evenly over the rows. For all
    others it is exact.
    """
    everyone, alignments = np.arange(len(samples)), alignments_of(tables)
    sent_by_table = {}
    for table in tables:
        sent = np.zeros_like(samples)
        reduce_groups = defaultdict(list)
        for shard in () if table.replicated else table.shards:
            reduce_groups[shard.column].append(shard)
        for shards in reduce_groups.values():
            owners, width = np.array([shard.rank for shard in shards]), shards[0].width
            rows = np.tile(samples, (len(shards), 1))  # by shard and requesting rank
            ids = config.table(table.name).pooling_factor or 1
            if not table.pooled or table.sparse_replies:
                shares = np.array([shard.rows / table.rows for shard in shards])[:, None]
                rows = np.rint(rows * (share_hit(shares, ids) if table.pooled else shares * ids)).astype(np.int64)
            senders = np.tile(owners[:, None], len(samples))
            if table.two_level:
                reducers = owners[everyone % len(owners)]
                _add(sent, senders, reducers, 4 * width * rows, 4 * width * rows)
                senders, rows = reducers[None], np.rint(samples[None] * share_hit(1, ids)).astype(np.int64)
            forward, backward = (
                -(-rows * wire.row_bytes(width) // alignment) * alignment
                for wire, alignment in zip(table.formats[:2], alignments, strict=False)
            )
            _add(sent, senders, everyone, forward, backward)
        sent_by_table[table.name] = len(table.features) * sent
    return sent_by_table


def _add(sent: Ints, senders: Ints, receivers: Ints, forward: Ints, backward: Ints) -> None:
    remote = senders != receivers
    np.add.at(sent, senders[remote], forward[remote])
    np.add.at(sent, np.broadcast_to(receivers, remote.shape)[remote], backward[remote])

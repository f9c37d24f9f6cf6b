"""A table's shards under each sharding: their sizes, their cost in memory and time, and the bytes that they send.

It is all arithmetic, on the bytes that recplug really sends. A GPU's times come from bandwidths, and a CPU's from
timings.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.constants import UVM_CACHING_RATIO, kernel_bw_lookup
from torchrec.distributed.planner.types import Perf, Storage

from recplug.config import Cluster, Dedup, Table
from recplug.embedding.layout import alignments_of
from recplug.embedding.tables import TWO_LEVEL, TableSpec, even_heights, tbe_width
from recplug.errors import ConfigError
from recplug.formats.spec import WireFormat
from recplug.kernels.bags import ONE_IN
from recplug.kernels.parts import FEW_BUCKETS
from recplug.planning.traffic import Traffic
from recplug.planning.world import World
from recplug.utils.arrays import Ints

# The planner splits columns no finer than a GPU warp reads them.
_PLANNED_WIDTH = 128
# An optimizer's float32 values for each weight, and for each row.
_STATE = {
    "sgd": (0, 0),
    "adagrad": (1, 0),
    "rowwise_adagrad": (0, 1),
    "lars_sgd": (1, 0),
    "partial_rowwise_adam": (1, 1),
    "partial_rowwise_lamb": (1, 1),
}
_MOST_STATE = (2, 0)
_BYTES_PER_MS_IN_A_GBPS = 1e9 / 8 / 1000
_ID_BYTES = 4
_LONG_BAG = 1e12
# A CPU rank's time in a training step, for each column. They are fitted to the thread time of 2 ranks with one thread
# each, for tables of 128 columns under row-wise Adagrad, with 100 to 100,000 rows and bags of 1 to 100.
_CPU_MS_PER_ID = 30e-6 / 128
_CPU_MS_PER_ROW = 190e-6 / 128  # for each distinct one, which is fetched and updated once
_CPU_MS_PER_BAG = 150e-6 / 128
_CPU_MS_PER_PARTIAL_SUM = 250e-6 / 128
_CPU_MS_PER_REPLICA_ROW = 1000e-6 / 128  # for each that a rank has read, and again for each that any rank has
# Whatever the columns, the sender of an id finds its shard: by a pass for each of a few shards, or else by a sort.
_CPU_MS_TO_SIFT_AN_ID, _CPU_MS_TO_SORT_AN_ID = 0.5e-6, 22e-6
_CPU_MS_FOR_REPLICAS = 1.0  # the exchange of their gradients, even if it is nearly empty
_SHARED_MEMORY_GBPS, _LOOPBACK_GBPS = 40, 10


class ShardSizes(NamedTuple):
    """Equal blocks of columns, each split into the same ranges of rows. Shards go block by block."""

    rows: list[int]
    blocks: int
    width: int


def shard_sizes(name: str, rows: int, dim: int, sharding: str, entry: Table, ranks: World) -> ShardSizes:
    parts = {"row_wise": ranks.total, "table_row_wise": ranks.per_host, "grid_shard": ranks.per_host}.get(sharding, 1)
    most = {"column_wise": ranks.total, "table_column_wise": ranks.per_host, "grid_shard": ranks.hosts}.get(sharding, 1)
    if entry.ranks:
        blocks = len(entry.ranks) // parts
        if dim % blocks:
            raise ConfigError(
                f"table {name!r} cannot be split column-wise in {blocks}: its {dim} columns do not give equal shards; "
                "change `ranks`"
            )
    else:
        even = [count for count in range(1, most + 1) if dim % count == 0]
        unpadded = [count for count in even if dim % (4 * count) == 0]
        if entry.sharding:
            blocks = max(unpadded) if max(unpadded, default=1) > 1 else max(even)
        else:
            blocks = max((count for count in unpadded if dim // count >= _PLANNED_WIDTH), default=1)
    if entry.shard_rows and (len(entry.shard_rows), sum(entry.shard_rows)) != (parts, rows):
        raise ConfigError(
            f"table {name!r} has {rows:,} rows for {parts} rank(s), but its `shard_rows` give "
            f"{sum(entry.shard_rows):,} to {len(entry.shard_rows)}; change or remove them"
        )
    return ShardSizes(list(entry.shard_rows or even_heights(rows, parts)), blocks, dim // blocks)


@dataclass(frozen=True)
class Load:
    """A table, and what a step asks of it."""

    features: int
    pooled: bool
    pooling_factor: float | None
    value_bytes: int
    optimizer: str
    frozen: bool
    forward: WireFormat
    backward: WireFormat
    collision_bytes: int = 0  # for each row of a managed table: its raw id, and what the eviction policy keeps
    traffic: Traffic | None = None
    dedup: Dedup = False

    @property
    def ids_per_bag(self) -> float | None:
        """None if it is neither declared nor measured. Bags that were all empty still cost a little."""
        return self.pooling_factor or (max(self.traffic.ids_per_bag, 1e-3) if self.traffic else None)

    @property
    def after_dedup(self) -> tuple[float, float]:
        """The shares of the bags, and of the ids, that are sent and looked up."""
        traffic = self.traffic
        if not (traffic and self.dedup) or (self.dedup == "auto" and traffic.distinct_bags > 1 - 1 / ONE_IN):
            return 1, 1
        return traffic.distinct_bags, traffic.kept_ids

    def shares(self, heights: Sequence[int]) -> list[float]:
        """Of the ids, for each range of rows."""
        return (self.traffic.shares(heights) if self.traffic else np.divide(heights, sum(heights))).tolist()

    def rows_read(self, rows: int, ids: float) -> float:
        """The distinct rows among that many ids, of which there are most if the ids are drawn evenly."""
        most = rows * _share_hit(1 / rows, ids)
        return min(most, self.traffic.rows_read(ids)) if self.traffic else most

    def stored_bytes(self, rows: int, width: int, replicated: bool) -> int:
        """Weights and optimizer state, a managed table's ids, and the dense gradient of a replicated table."""
        if self.frozen:
            return rows * (tbe_width(width) * self.value_bytes + self.collision_bytes)
        per_weight, per_row = _STATE.get(self.optimizer, _MOST_STATE)
        row_bytes = tbe_width(width) * (self.value_bytes + 4 * per_weight + 4 * replicated) + 4 * per_row
        return rows * (row_bytes + self.collision_bytes)


@dataclass(frozen=True)
class Costs:
    topology: Topology
    cluster: Cluster
    ranks: World
    shared_memory: bool = True  # whether the CPU ranks of one host use it

    def of_shard(
        self, load: Load, sharding: str, kernel: str, sizes: ShardSizes, rows: int, share: float | None = None
    ) -> tuple[Storage, Perf]:
        """`share` is the part of the table's ids that falls in the shard's `rows`; by default an equal one."""
        replicated, parts, width = sharding == "data_parallel", len(sizes.rows), sizes.width
        share = 1 / parts if share is None else share
        bags = self.cluster.batch_size_per_rank * load.features * (1 if replicated else self.ranks.total)
        table_ids = bags * (load.ids_per_bag or 1)
        ids = table_ids * share
        # Bags of unknown length may reach every shard and every row, so they earn no discount.
        length = load.ids_per_bag or _LONG_BAG
        returned: float = bags if load.pooled else ids
        is_split = load.pooled and (parts > 1 or sharding in TWO_LEVEL)
        if is_split:  # a shard answers the bags that have an id in it
            returned *= _share_hit(share, length)
        stored = load.stored_bytes(rows, width, replicated)
        in_flight = int(2 * 4 * returned * width + _ID_BYTES * ids)  # the lookup's output, and its gradient
        kept_bags, kept_ids = load.after_dedup  # which saves time, but no batch can count on it for memory
        ids, returned = ids * kept_ids, returned * kept_bags

        topology = self.topology
        speed = kernel_bw_lookup(
            topology.compute_device, kernel, topology.hbm_mem_bw, topology.ddr_mem_bw, topology.hbm_to_ddr_mem_bw
        )
        if topology.compute_device == "cpu":
            lookup_ms = _CPU_MS_PER_ID * ids * width
            updated = load.rows_read(sum(sizes.rows), table_ids) / parts * (not load.frozen)
            rest_ms = width * (_CPU_MS_PER_ROW * updated + _CPU_MS_PER_BAG * returned)
            rest_ms += _CPU_MS_PER_PARTIAL_SUM * width * returned * is_split
            split_ms = _CPU_MS_TO_SIFT_AN_ID * parts if parts <= FEW_BUCKETS else _CPU_MS_TO_SORT_AN_ID
            rest_ms += split_ms * table_ids * kept_ids / parts * (parts > 1)
        else:
            lookup_ms = width * (ids * load.value_bytes + 4 * returned) / (speed or topology.hbm_to_ddr_mem_bw)
            rest_ms = 2 * lookup_ms
        if replicated:
            forward_ms, backward_ms = 0.0, self._replica_ms(load, rows, width, bags * length, stored / speed)
        else:
            sums = bags * kept_bags * _share_hit(1, length) / parts if sharding in TWO_LEVEL else None
            forward_ms, backward_ms = (
                self._exchange_ms(returned, sums, width, wire) for wire in (load.forward, load.backward)
            )
            forward_ms += self._all_to_all_ms(_ID_BYTES * (ids + returned * (load.pooled + (sums is not None))))
        storage = storage_for(topology.compute_device, kernel, stored, in_flight)
        return storage, Perf(lookup_ms, forward_ms, rest_ms, backward_ms)

    def fixed_ms(self, shardings: set[str]) -> float:
        """What every rank pays once, however many tables have these shardings."""
        return _CPU_MS_FOR_REPLICAS * (self.topology.compute_device == "cpu" and "data_parallel" in shardings)

    def _replica_ms(self, load: Load, rows: int, width: int, ids: float, whole_step_ms: float) -> float:
        """A rank sends the rows that it has read, then the sums of its share of all that were read, and steps those."""
        own, of_any = (load.rows_read(rows, ids * ranks) for ranks in (1, self.ranks.total))
        sent = min((4 * width + _ID_BYTES) * (own + of_any), 2 * 4 * width * rows)
        on_cpu = self.topology.compute_device == "cpu"
        step_ms = _CPU_MS_PER_REPLICA_ROW * width * (own + of_any) if on_cpu else of_any / rows * whole_step_ms
        return sent * (1 - 1 / self.ranks.total) / self._bandwidth(self.ranks.hosts > 1) + step_ms

    def _exchange_ms(self, rows: float, sums: float | None, width: int, wire: WireFormat) -> float:
        """The shard of a two-level table sends its `rows` to the host's reducers, and `sums` as one of them."""
        if sums is None:
            return self._all_to_all_ms(rows * wire.row_bytes(width))
        per_host = self.ranks.per_host
        to_reducers = 4 * rows * width * (1 - 1 / per_host) / self._bandwidth(between_hosts=False)
        return to_reducers + self._all_to_all_ms(sums * wire.row_bytes(width))

    def _all_to_all_ms(self, size: float) -> float:
        """The time to send `size` bytes that are spread evenly over all ranks."""
        count, per_host = self.ranks
        inside, outside = (per_host - 1) / self._bandwidth(False), (count - per_host) / self._bandwidth(True)
        return size / count * (inside + outside)

    def _bandwidth(self, between_hosts: bool) -> float:
        gbps = self.cluster.inter_host_gbps if between_hosts else self.cluster.intra_host_gbps
        is_stated = between_hosts or "intra_host_gbps" in self.cluster.model_fields_set
        if self.topology.compute_device == "cpu" and not is_stated:  # the default is that of a link between GPUs
            gbps = _SHARED_MEMORY_GBPS if self.shared_memory else _LOOPBACK_GBPS
        return _BYTES_PER_MS_IN_A_GBPS * gbps


def wire_bytes(tables: list[TableSpec], loads: Mapping[str, Load], samples: Ints) -> dict[str, Ints]:
    """For each table of a collection, what each rank sends to others in a training step. `samples` is by rank.

    For sequences and row-split tables it is an estimate from the length of the bags and the spread of the ids. For all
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
            ids = loads[table.name].ids_per_bag or 1
            if not table.pooled or table.sparse_replies:
                shares = np.array(loads[table.name].shares([shard.rows for shard in shards]))[:, None]
                rows = np.rint(rows * (_share_hit(shares, ids) if table.pooled else shares * ids)).astype(np.int64)
            senders = np.tile(owners[:, None], len(samples))
            if table.two_level:
                reducers = owners[everyone % len(owners)]
                _add(sent, senders, reducers, 4 * width * rows, 4 * width * rows)
                senders, rows = reducers[None], np.rint(samples[None] * _share_hit(1, ids)).astype(np.int64)
            forward, backward = (
                -(-rows * wire.row_bytes(width) // alignment) * alignment
                for wire, alignment in zip(table.formats[:2], alignments, strict=False)
            )
            _add(sent, senders, everyone, forward, backward)
        sent_by_table[table.name] = len(table.features) * sent
    return sent_by_table


def lookups(table: TableSpec, load: Load, samples: Ints) -> Ints:
    """The ids of a step that each rank looks up, before dedup. Every block of columns looks each id up."""
    ids = load.features * (load.ids_per_bag or 1) * samples
    if table.replicated:
        return np.rint(ids).astype(np.int64)
    block = [shard.rows for shard in table.shards if shard.column == 0]
    shares = load.shares(block) * (len(table.shards) // len(block))
    by_rank = np.bincount([shard.owner(0) for shard in table.shards], shares, len(samples))
    return np.rint(by_rank * ids.sum()).astype(np.int64)


def _add(sent: Ints, senders: Ints, receivers: Ints, forward: Ints, backward: Ints) -> None:
    remote = senders != receivers
    np.add.at(sent, senders[remote], forward[remote])
    np.add.at(sent, np.broadcast_to(receivers, remote.shape)[remote], backward[remote])


def _share_hit(share: Any, ids: float) -> Any:
    """The chance that a bag has an id in that share of a table's rows, if bags have `ids` ids, drawn evenly.

    A mean that is no whole number stands for a mix of the two lengths next to it.
    """
    return 1 - (1 - share) ** (ids // 1) * (1 - share * (ids % 1))


def storage_for(device_type: str, kernel: str, stored: int, in_flight: int = 0) -> Storage:
    """Which bytes lie on the GPU, and which in the host's memory."""
    if device_type == "cpu":
        return Storage(hbm=0, ddr=stored + in_flight)
    if kernel in ("fused", "dense"):
        return Storage(hbm=stored + in_flight, ddr=0)
    return Storage(hbm=in_flight + int(UVM_CACHING_RATIO * stored) * (kernel != "fused_uvm"), ddr=stored)


def device_bytes(storage: Storage, topology: Topology) -> int:
    """The part that lies in the memory of the rank's own device."""
    return storage.ddr if topology.compute_device == "cpu" else storage.hbm


def gigabytes(size_bytes: float) -> str:
    size = size_bytes / 1e9
    return f"{size:,.0f} GB" if size >= 100 else f"{size:.3g} GB"

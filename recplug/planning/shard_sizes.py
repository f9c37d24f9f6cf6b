"""The sizes of a table's shards under each sharding, and a check of the ranks that the config names for them."""

from typing import NamedTuple

from recplug.config import Table
from recplug.errors import ConfigError

# The planner splits columns no finer than a GPU warp reads them.
_PLANNED_WIDTH = 128


class World(NamedTuple):
    """The number of ranks, in all and on each host."""

    total: int
    per_host: int

    @property
    def hosts(self) -> int:
        return self.total // self.per_host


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
    height = -(-rows // parts)
    return ShardSizes([max(0, min(height, rows - part * height)) for part in range(parts)], blocks, dim // blocks)


def check_ranks(name: str, entry: Table, ranks: World) -> None:
    placed = entry.placed_ranks or ()
    if outside := [rank for rank in placed if rank >= ranks.total]:
        raise ConfigError(f"table {name!r} is placed on rank {outside[0]}, but the world size is {ranks.total}")
    hosts = [rank // ranks.per_host for rank in placed]
    whole_hosts = tuple(host * ranks.per_host + i for host in hosts[:: ranks.per_host] for i in range(ranks.per_host))
    need = None
    if entry.sharding == "table_column_wise" and len(set(hosts)) > 1:
        need = "ranks of one host"
    elif entry.sharding == "table_row_wise" and (placed != whole_hosts or len(placed) > ranks.per_host):
        need = "all the ranks of one host, in order"
    elif entry.sharding == "grid_shard" and placed != whole_hosts:
        need = "all the ranks of each of its hosts, in order"
    if need:
        raise ConfigError(
            f"table {name!r} is {entry.sharding}, so `ranks` must be {need}, not {list(placed)}; "
            f"a host has {ranks.per_host} ranks, unless cluster.hosts says otherwise"
        )

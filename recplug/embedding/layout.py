"""Which rank looks up which shard of which feature. It is computed once from the plan, without a process group.

The step uses four words beside TorchRec's:

- A *slot* is one feature's share of one shard, and one feature of the TBE that holds the shard. A table that two
  features read, cut into three shards, has six slots.
- A *link* is a slot and the rank at its other end. Bags go along it from the requesting rank to the slot's owner, and
  rows come back. A rank's *outgoing* links carry its own batch, and its *incoming* links the bags that it looks up.
- A *block* is a rectangle of a matrix that is encoded in one format, such as the rows that answer one link. The pack
  and unpack kernels take a list of blocks.
- A *route* is the blocks that one rank sends and receives in one all-to-all. Their peers, columns and formats are
  fixed, and only their rows change from step to step.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from recplug.embedding.tables import TableShard, TableSpec
from recplug.utils.arrays import ints


class Output(NamedTuple):
    """A feature that is looked up in a table, which gives one key of the collection's output."""

    name: str
    feature: str
    table: TableSpec


class Slot(NamedTuple):
    output: int  # an index into Layout.outputs
    table: TableSpec
    shard: TableShard


class Link(NamedTuple):
    """A slot of a two-level table has a second link, to the intra-host reducer.

    The reducer adds the slot's rows to those of the host's other shards. In place of ids, its link carries the number
    of the sum to which each of those rows belongs.
    """

    peer: int
    slot: int  # an index into Layout.slots
    to_reducer: bool = False


def alignments_of(tables: Sequence[TableSpec]) -> list[int]:
    """For each pass of the exchange, the bytes to which blocks are rounded up, so that every format starts aligned."""
    sent = [table.formats for table in tables if not table.replicated]
    return [max((formats[direction].alignment for formats in sent), default=1) for direction in range(3)]


class Layout:
    """A collection's outputs and slots, in the unsharded module's order. Every rank has the same layout."""

    def __init__(self, tables: Sequence[TableSpec], world_size: int, output_order: Sequence[str] | None = None) -> None:
        self.tables = tables
        self.world_size = world_size
        self.pooled = tables[0].pooled
        self.outputs = [
            Output(name, feature, table)
            for table in tables
            for name, feature in zip(table.outputs, table.features, strict=True)
        ]
        self.names = [output.name for output in self.outputs]
        self.dims = [output.table.dim for output in self.outputs]
        # For each output, the one whose links carry its ids after dedup: its table's first, if they share their ids.
        first = {output.table.name: index for index, output in reversed(list(enumerate(self.outputs)))}
        self.carriers = ints(
            first[output.table.name] if output.table.shares_ids else index for index, output in enumerate(self.outputs)
        )
        self.output_order = list(output_order or self.names)  # the keys as they stand in a pooled result
        self.slots = [
            Slot(index, output.table, shard)
            for index, output in enumerate(self.outputs)
            for shard in output.table.shards
        ]
        self._table_by_name = {table.name: table for table in tables}
        self._slots_by_shard: dict[tuple[str, TableShard], list[int]] = {}
        self._reduce_groups: dict[tuple[int, int], list[int]] = {}  # the slots whose rows add up
        for index, slot in enumerate(self.slots):
            self._slots_by_shard.setdefault((slot.table.name, slot.shard), []).append(index)
            self._reduce_groups.setdefault((slot.output, slot.shard.column), []).append(index)

    def table(self, name: str) -> TableSpec:
        return self._table_by_name[name]

    def slots_of(self, table: TableSpec, shard: TableShard) -> list[int]:
        """The shard's slots, one for each of the table's features."""
        return self._slots_by_shard[table.name, shard]

    def reducer(self, slot: int, requester: int) -> int:
        """The slot whose owner sums this slot's reduce group for `requester`: the one with the same local rank."""
        group = self._reduce_groups[self.slots[slot].output, self.slots[slot].shard.column]
        return group[requester % len(group)]

    def owner(self, slot: int, requester: int) -> int:
        return self.slots[slot].shard.owner(requester)

    def returns_rows(self, link: Link, requester: int) -> bool:
        """Of a two-level table's links, only one in each host does: the one that stands for the reducer's sums."""
        if not self.slots[link.slot].table.two_level:
            return True
        return link.to_reducer and self.reducer(link.slot, requester) == link.slot

    def outgoing(self, rank: int) -> list[Link]:
        """The links along which this rank sends its batch, sorted by peer."""
        links = [Link(slot.shard.owner(rank), index) for index, slot in enumerate(self.slots)]
        two_level = (index for index, slot in enumerate(self.slots) if slot.table.two_level)
        return self._sorted(
            links + [Link(self.owner(self.reducer(each, rank), rank), each, True) for each in two_level]
        )

    def incoming(self, rank: int) -> list[Link]:
        """The links that end at this rank, sorted by peer. A replica serves its own rank alone."""
        links = []
        for index, slot in enumerate(self.slots):
            if slot.shard.rank == rank:
                links += [Link(peer, index) for peer in range(self.world_size)]
                if slot.table.two_level:
                    served = [peer for peer in range(self.world_size) if self.reducer(index, peer) == index]
                    group = self._reduce_groups[slot.output, slot.shard.column]
                    links += [Link(peer, each, True) for peer in served for each in group]
            elif slot.shard.rank is None:
                links.append(Link(rank, index))
        return self._sorted(links)

    def _sorted(self, links: Iterable[Link]) -> list[Link]:
        """Links that fewer peers have come later, so that any peer's message is like the start of a rank's own.

        A simulated world makes up the others' ids in that way.
        """
        return sorted(
            links, key=lambda link: (link.peer, self.slots[link.slot].table.replicated, link.to_reducer, link)
        )

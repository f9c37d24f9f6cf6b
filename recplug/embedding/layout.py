"""Where each feature's shards are looked up, and where they land in the output. No process group is involved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recplug.embedding.tables import Shard, Table
from recplug.exchange.route import permute_indices
from recplug.utils.arrays import bounds_of, ints


class Output(NamedTuple):
    """A feature looked up in a table."""

    name: str
    feature: str
    table: Table


@dataclass(frozen=True)
class Slot:
    """One output's shard."""

    output: int
    table: Table
    shard: Shard
    column: int  # in the pooled output


class Link(NamedTuple):
    """A slot and the rank at its other end. Bags go from the rank with the batch to the slot's owner; rows return."""

    peer: int
    slot: int


def alignments_of(tables: Sequence[Table]) -> tuple[int, int]:
    """What a collection's blocks are rounded up to in forward and in backward, so that each format is aligned."""
    sent = [table for table in tables if not table.replicated]
    return (
        max((table.forward.alignment for table in sent), default=1),
        max((table.backward.alignment for table in sent), default=1),
    )


class Layout:
    """`tables` come in the unsharded module's order, and so do the outputs."""

    def __init__(self, tables: Sequence[Table], world_size: int) -> None:
        self.tables = tables
        self.world_size = world_size
        self.outputs = [
            Output(name, feature, table)
            for table in tables
            for name, feature in zip(table.outputs, table.features, strict=True)
        ]
        self.pooled = tables[0].pooled
        self.names = [output.name for output in self.outputs]
        self.dims = [output.table.dim for output in self.outputs]
        self.alignments = alignments_of(tables)
        pieces = [(index, shard) for index, output in enumerate(self.outputs) for shard in output.table.shards]
        order = permute_indices([index for index, _ in pieces], [shard.column for _, shard in pieces])
        first_columns = bounds_of(ints(self.dims)).tolist()
        self.width = first_columns[-1]
        self.slots = [
            Slot(index, self.outputs[index].table, shard, first_columns[index] + shard.column)
            for index, shard in (pieces[piece] for piece in order)
        ]
        self._table_by_name = {table.name: table for table in tables}
        self._slots_by_shard: dict[tuple[str, Shard], list[int]] = {}
        for index, slot in enumerate(self.slots):
            self._slots_by_shard.setdefault((slot.table.name, slot.shard), []).append(index)

    def table(self, name: str) -> Table:
        return self._table_by_name[name]

    def slots_of(self, table: Table, shard: Shard) -> list[int]:
        """One for each of the table's features."""
        return self._slots_by_shard[table.name, shard]

    def outgoing(self, rank: int) -> list[Link]:
        """The links that serve this rank's batch, by peer."""
        return sorted(Link(slot.shard.owner(rank), index) for index, slot in enumerate(self.slots))

    def incoming(self, rank: int) -> list[Link]:
        """The links to the slots that this rank owns, by peer."""
        links = []
        for index, slot in enumerate(self.slots):
            if slot.shard.rank == rank:
                links += [Link(peer, index) for peer in range(self.world_size)]
            elif slot.shard.rank is None:
                links.append(Link(rank, index))
        return sorted(links)

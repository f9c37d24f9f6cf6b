"""Builds a collection's routes from its layout, once and without a process group.

The partial sums of a row-wise table go straight to the requesting rank, into a second matrix that partial_sums.py adds
up. Those of a two-level table (table-row-wise or grid) first go, in fp32, to the intra-host reducer of reducer.py. Only
their sum leaves the host.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from recplug.embedding.layout import Layout, Link, alignments_of
from recplug.embedding.output.permute_indices import output_columns
from recplug.exchange.route import Block, Endpoint, Route
from recplug.formats.spec import WireFormat

Place = tuple[int, int]  # a matrix, and a column in it


class Routes(NamedTuple):
    main: Route  # its sources index the incoming links, and its targets the outgoing ones
    intra_host: Route | None  # both ends index the incoming links; None if the collection has no two-level table


class _Entry(NamedTuple):
    block: Block
    order: Link  # the requesting rank and the slot, by which both ends sort a message


def build_routes(layout: Layout, rank: int, places: Mapping[int, Place], reducer_matrix: int) -> Routes:
    """`places` says where each of this rank's slots stands among the TBEs' outputs."""
    slots, columns = layout.slots, output_columns(layout)

    def block(peer: int, link: Link, place: Place, index: int) -> Block:
        _, table, shard = slots[link.slot]
        return Block(peer, *place, shard.width, table.formats, index, label=table.name)

    def in_host(peer_slot: int, link: Link, place: Place, index: int) -> _Entry:
        return _Entry(
            replace(block(layout.owner(peer_slot, rank), link, place, index), formats=3 * [WireFormat()]), link
        )

    sent, received, to_reducers, from_shards = [], [], [], []
    for index, link in enumerate(layout.incoming(rank)):
        place = (reducer_matrix, 0) if link.to_reducer else places[link.slot]
        if layout.returns_rows(link, link.peer):
            sent.append(_Entry(block(link.peer, link, place, index), link))
        if link.to_reducer:
            from_shards.append(in_host(link.slot, link, (0, 0), index))
        elif slots[link.slot].table.two_level:
            to_reducers.append(in_host(layout.reducer(link.slot, link.peer), link, place, index))
    for index, link in enumerate(layout.outgoing(rank)):
        if layout.returns_rows(link, rank):
            output, table, shard = slots[link.slot]
            place = (0, columns[link.slot]) if layout.pooled else (output, shard.column)
            place = (1, shard.column) if table.sparse_replies else place
            received.append(_Entry(block(link.peer, link, place, index), Link(rank, link.slot)))

    def endpoint(entries: list[_Entry]) -> Endpoint:
        entries.sort(key=lambda entry: (entry.block.peer, entry.order))
        return Endpoint([entry.block for entry in entries], rank, layout.world_size)

    main = Route(endpoint(sent), endpoint(received), alignments_of(layout.tables))
    if not any(table.two_level for table in layout.tables):
        return Routes(main, None)
    return Routes(main, Route(endpoint(to_reducers), endpoint(from_shards), [4, 4, 4]))

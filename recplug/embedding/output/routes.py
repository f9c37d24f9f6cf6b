"""Builds a collection's routes from its layout, once and without a process group.

The partial sums of a row-wise table go straight to the requesting rank, into a second matrix that partial_sums.py adds
up. Those of a two-level table (table-row-wise or grid) are first added inside their host, in fp32, by an intra-host
reducer: the rank that has the requesting rank's place in that host. Only their sum leaves the host.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from recplug.embedding.layout import Layout, Link, alignments_of
from recplug.embedding.output.permute_indices import output_columns
from recplug.exchange.route import Block, Endpoint, Route
from recplug.formats.spec import WireFormat
from recplug.utils.arrays import Ints, ints

Place = tuple[int, int]  # a matrix, and a column in it


class Routes(NamedTuple):
    # Its sources index the incoming links, followed by `reduced`. Its targets index the outgoing links.
    main: Route
    # Its sources index the incoming links, and its targets `reduced`. None if the collection has no two-level table.
    intra_host: Route | None
    # The incoming links for which this rank is the reducer. Their sums are stacked in the main route's last matrix.
    reduced: Ints


class _Entry(NamedTuple):
    block: Block
    order: Link  # the requesting rank and the slot, by which both ends sort a message
    sum_of: int | None = None  # blocks with the same value add up in the same rectangle


def build_routes(layout: Layout, rank: int, places: Mapping[int, Place], sums_matrix: int) -> Routes:
    """`places` says where each of this rank's slots stands among the TBEs' outputs."""
    slots, columns = layout.slots, output_columns(layout)
    reduce_groups: dict[tuple[int, int], list[int]] = defaultdict(list)  # the slots whose rows add up
    for index, slot in enumerate(slots):
        reduce_groups[slot.output, slot.shard.column].append(index)

    def reduce_group(slot: int) -> list[int]:
        return reduce_groups[slots[slot].output, slots[slot].shard.column]

    def reducer(slot: int, requester: int) -> int:
        return reduce_group(slot)[requester % len(reduce_group(slot))]

    def block(peer: int, slot: int, place: Place, rows: int) -> Block:
        table = slots[slot].table
        return Block(peer, *place, slots[slot].shard.width, table.formats, rows, label=table.name)

    def in_host(peer_slot: int, slot: int, place: Place, rows: int) -> Block:
        peer = slots[peer_slot].shard.owner(rank)
        return replace(block(peer, slot, place, rows), formats=3 * [WireFormat()])

    sent, received, to_reducers, from_group = [], [], [], []
    incoming, reduced = layout.incoming(rank), list[int]()
    for index, link in enumerate(incoming):
        if not slots[link.slot].table.two_level:
            sent.append(_Entry(block(*link, places[link.slot], index), link))
            continue
        chosen = reducer(link.slot, link.peer)
        to_reducers.append(_Entry(in_host(chosen, link.slot, places[link.slot], index), link))
        if chosen == link.slot:
            row = len(reduced)
            from_group += [_Entry(in_host(s, s, (0, 0), row), Link(link.peer, s), row) for s in reduce_group(link.slot)]
            sent.append(_Entry(block(*link, (sums_matrix, 0), len(incoming) + row), link))
            reduced.append(index)
    for index, link in enumerate(layout.outgoing(rank)):
        slot = slots[link.slot]
        if slot.table.sparse_replies:
            received.append(_Entry(block(*link, (1, 0), index), Link(rank, link.slot)))
        elif not slot.table.two_level or reducer(link.slot, rank) == link.slot:
            place = (0, columns[link.slot]) if layout.pooled else (slot.output, slot.shard.column)
            received.append(_Entry(block(*link, place, index), Link(rank, link.slot)))

    def route(sources: list[_Entry], targets: list[_Entry], alignments: list[int]) -> Route:
        source, target = (Endpoint(_in_order(each), rank, layout.world_size) for each in (sources, targets))
        return Route(source, target, alignments)

    intra_host = route(to_reducers, from_group, [4, 4, 4]) if any(table.two_level for table in layout.tables) else None
    return Routes(route(sent, received, alignments_of(layout.tables)), intra_host, ints(reduced))


def _in_order(entries: Iterable[_Entry]) -> list[Block]:
    """The blocks as they stand on the wire. Of those that add up, the first writes and the others add."""
    blocks, started = [], set()
    for entry in sorted(entries, key=lambda entry: (entry.block.peer, entry.order)):
        blocks.append(replace(entry.block, add=True) if entry.sum_of in started else entry.block)
        if entry.sum_of is not None:
            started.add(entry.sum_of)
    return blocks

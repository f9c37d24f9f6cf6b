"""A collection's routes, from its layout. No process group is involved.

A row-wise table's partial sums go straight to the rank that asked, which adds them. Those of a two-level table first
meet inside their host, in fp32, at a relay: the rank with the asker's place in that host. Only their sum leaves it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from recplug.embedding.layout import Layout, Link
from recplug.exchange.route import Block, End, Route
from recplug.formats.spec import WireFormat
from recplug.utils.arrays import Ints, ints

Place = tuple[int, int]  # a matrix, and a column in it


class Hop(NamedTuple):
    """A route, and where each of its blocks finds its rows in a step."""

    route: Route
    sources: Ints
    targets: Ints


class Routes(NamedTuple):
    # Its sources index the incoming links, followed by `relayed`. Its targets index the outgoing links.
    main: Hop
    # Its sources index the incoming links, and its targets `relayed`. None if the collection has no two-level table.
    to_relays: Hop | None
    # The incoming links whose rows this rank sums. The sums stand below each other, in the main hop's last matrix.
    relayed: Ints


def build_routes(layout: Layout, rank: int, places: Mapping[int, Place], relay_matrix: int) -> Routes:
    """`places` says where each of the rank's slots stands among the sources of its first hop."""
    slots = layout.slots
    teams: dict[tuple[int, int], list[int]] = defaultdict(list)  # the slots whose rows add up
    for index, slot in enumerate(slots):
        teams[slot.output, slot.shard.column].append(index)

    def team(link: Link) -> list[int]:
        return teams[slots[link.slot].output, slots[link.slot].shard.column]

    def owner(slot: int) -> int:
        return slots[slot].shard.owner(rank)

    def relay(link: Link, asker: int) -> int:
        return team(link)[asker % len(team(link))]

    def block(peer: int, slot: int, place: Place) -> Block:
        table = slots[slot].table
        return Block(peer, *place, slots[slot].shard.width, table.forward, table.backward, label=table.name)

    def in_fp32(peer: int, slot: int, place: Place) -> Block:
        return replace(block(peer, slot, place), forward=WireFormat(), backward=WireFormat())

    # An entry is a block, its place in its message, what it adds up with, and where it finds its rows.
    sent, received, to_relays, from_team = [], [], [], []
    incoming, relayed = layout.incoming(rank), list[int]()
    for index, link in enumerate(incoming):
        if not slots[link.slot].table.two_level:
            sent.append(_Entry(block(link.peer, link.slot, places[link.slot]), link, None, index))
            continue
        chosen = relay(link, link.peer)
        to_relays.append(_Entry(in_fp32(owner(chosen), link.slot, places[link.slot]), link, None, index))
        if chosen == link.slot:
            row = len(relayed)
            from_team += [_Entry(in_fp32(owner(s), s, (0, 0)), Link(link.peer, s), row, row) for s in team(link)]
            sent.append(_Entry(block(link.peer, link.slot, (relay_matrix, 0)), link, None, len(incoming) + row))
            relayed.append(index)
    for index, link in enumerate(layout.outgoing(rank)):
        slot = slots[link.slot]
        if not slot.table.two_level or relay(link, rank) == link.slot:
            place = (0, slot.column) if layout.pooled else (slot.output, slot.shard.column)
            sum_of = team(link)[0] if layout.pooled else None
            received.append(_Entry(block(link.peer, link.slot, place), Link(rank, link.slot), sum_of, index))

    def hop(sources: list[_Entry], targets: list[_Entry], alignments: tuple[int, int]) -> Hop:
        (source, source_rows), (target, target_rows) = (
            _end(each, rank, layout.world_size) for each in (sources, targets)
        )
        return Hop(Route(source, target, alignments), source_rows, target_rows)

    first_hop = hop(to_relays, from_team, (4, 4)) if any(table.two_level for table in layout.tables) else None
    return Routes(hop(sent, received, layout.alignments), first_hop, ints(relayed))


class _Entry(NamedTuple):
    block: Block
    order: Link  # the asker and the slot, by which both ends sort a message
    sum_of: int | None  # blocks with the same value fill the same rectangle
    rows: int


def _end(entries: Iterable[_Entry], rank: int, world_size: int) -> tuple[End, Ints]:
    in_order = sorted(entries, key=lambda entry: (entry.block.peer, entry.order))
    blocks, started = [], set()
    for entry in in_order:
        blocks.append(replace(entry.block, add=True) if entry.sum_of in started else entry.block)
        if entry.sum_of is not None:
            started.add(entry.sum_of)
    return End(blocks, rank, world_size), ints(entry.rows for entry in in_order)

"""The intra-host reducer of two-level tables: the rank that has the requesting rank's place in the table's host.

The host's shards send it their partial sums, which it stacks in one matrix. The requesting rank has told it which of
them belong to one bag, and from that it makes the row map by which `pack` adds them in fp32 as it encodes them.
"""

from typing import NamedTuple

import numpy as np
import torch

from recplug.embedding.input.ids_all_to_all import ReceivedBags
from recplug.embedding.layout import Layout
from recplug.exchange.route import BlockRows
from recplug.formats.blocks import NONE, RowMap
from recplug.utils import segments
from recplug.utils.arrays import ints, starts_of


class Reduction(NamedTuple):
    """One step's rows, for each incoming link."""

    shape: tuple[int, int]  # of the stacked partial sums
    stacked: BlockRows  # where they arrive
    answers: BlockRows  # what goes back to the requesting ranks, from them or from the TBEs' outputs


class Reducer:
    def __init__(self, layout: Layout, rank: int, device: torch.device) -> None:
        incoming = layout.incoming(rank)
        self._is_mine = np.array([link.to_reducer for link in incoming], bool)
        self._answers = self._is_mine & np.array([layout.returns_rows(link, link.peer) for link in incoming], bool)
        # For each link, the one that returns the sums in which its rows end up.
        index = {link: place for place, link in enumerate(incoming)}
        self._answered_by = ints(
            index[link._replace(slot=layout.reducer(link.slot, link.peer)) if link.to_reducer else link]
            for link in incoming
        )
        self._width = max(slot.shard.width for slot in layout.slots if slot.table.two_level)
        self._no_map = RowMap.empty(device)

    def plan(self, received: ReceivedBags, looked_up: BlockRows) -> Reduction:
        parts, sums = received.id_counts * self._is_mine, received.bag_counts * self._answers
        first_sums = starts_of(sums)
        sum_of_part = segments.gather(received.words, received.starts, parts)
        sum_of_part = segments.shifted(sum_of_part, first_sums[self._answered_by], parts)
        answers = looked_up._replace(
            maps=np.where(self._answers, first_sums, NONE),
            divisors=np.full_like(sums, NONE),
            row_map=RowMap(*segments.group(sum_of_part, int(sums.sum())), self._no_map.divisors),
        )
        stacked = BlockRows(parts, starts_of(parts), looked_up.plain_counts)
        return Reduction((len(sum_of_part), self._width), stacked, answers)

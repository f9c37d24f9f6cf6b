"""Turns a checked batch into the bags to send, and the rows to expect back."""

import numpy as np
import torch

from recplug.embedding.input.bags import Batch
from recplug.embedding.input.bucketize import RowSplitter
from recplug.embedding.input.dedup import deduplicate
from recplug.embedding.input.input_dist import Outgoing
from recplug.embedding.layout import Layout
from recplug.embedding.means import divide_weights
from recplug.embedding.output.output_dist import Request
from recplug.exchange.route import Rows
from recplug.formats.blocks import NONE, RowMap
from recplug.utils import segments
from recplug.utils.arrays import Ints, ints, starts_of
from recplug.utils.profiling import phase


class Requester:
    def __init__(self, layout: Layout, rank: int, weighted: bool, device: torch.device) -> None:
        self._pooled = layout.pooled
        self._splitter = RowSplitter(layout.outputs, device)
        slots = [layout.slots[link.slot] for link in layout.outgoing(rank)]
        self._run_of_link = ints(self._splitter.run_of(slot) for slot in slots)
        self._output_of_link = ints(slot.output for slot in slots)
        self._no_map = RowMap.empty(device)
        self._dedup = ints(output.table.dedup for output in layout.outputs)
        self._weighted_means = ints(output.table.mean and weighted for output in layout.outputs)
        # A shard sees only its part of a bag, so it sums, and the asker divides.
        self._divided = np.array([slot.table.mean and slot.table.row_split and not weighted for slot in slots])

    def prepare(self, batch: Batch) -> tuple[Outgoing, Request]:
        whole = batch.bags
        if self._dedup.any():
            with phase("recplug.dedup"):
                batch = deduplicate(batch, self._dedup)
        distinct = batch.bags
        if self._splitter.needed and not self._pooled:
            batch = self._splitter.split_ids(batch)
        bags = batch.bags
        # Every shard of a pooled table answers each bag, and a shard of a sequence table only its own.
        rows = self._rows(batch, self._output_of_link if self._pooled else self._run_of_link)
        if self._weighted_means.any():
            bags = divide_weights(bags, self._weighted_means)
        if self._splitter.needed and self._pooled:
            bags = self._splitter.split_bags(bags)

        plain_bags, plain_ids = rows.counts, bags.id_counts[self._run_of_link]
        if distinct is not whole:  # exact, except that the copies of ids count as spread evenly over row-wise shards
            outputs = self._output_of_link
            plain_bags = plain_bags * whole.bag_counts[outputs] // np.maximum(distinct.bag_counts[outputs], 1)
            plain_ids = plain_ids * whole.id_counts[outputs] // np.maximum(distinct.id_counts[outputs], 1)
        outgoing = Outgoing(bags, self._run_of_link, plain_bags, plain_ids)
        return outgoing, Request(rows._replace(plain_counts=plain_bags), batch.result_rows)

    def _rows(self, batch: Batch, runs: Ints) -> Rows:
        bags = batch.bags
        rows = Rows.of(bags.bag_counts[runs], np.zeros_like(runs))
        mapped, divided = batch.mapped[self._output_of_link], self._divided
        if not (mapped.any() or divided.any()):
            return rows
        starts, members, divisors = self._no_map
        if batch.inverse is not None:
            starts, order = segments.group(batch.inverse, bags.lengths.numel())
            members = segments.within_runs(order, batch.result_rows)
        if divided.any():
            divisors = bags.lengths.clamp(min=1).float()
        first_bags = starts_of(bags.bag_counts)[runs]
        return rows._replace(
            maps=np.where(mapped, first_bags, NONE),
            divisors=np.where(divided, first_bags, NONE),
            row_map=RowMap(starts, members, divisors),
        )

"""The input dist: dedups and bucketizes a checked batch, sends it, and notes which rows will come back."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.distributed as dist
from torchrec.distributed.types import Awaitable

from recplug.embedding.input.bags import LocalBatch
from recplug.embedding.input.bucketize import Bucketizer
from recplug.embedding.input.dedup import deduplicate
from recplug.embedding.input.ids_all_to_all import IdsAllToAll
from recplug.embedding.layout import Layout
from recplug.errors import InputError
from recplug.exchange.route import BlockRows
from recplug.formats.blocks import NONE, RowMap
from recplug.utils import segments
from recplug.utils.arrays import Ints, ints, starts_of
from recplug.utils.profiling import phase


class InputDist:
    def __init__(
        self, layout: Layout, index_types: Mapping[str, torch.dtype], group: dist.ProcessGroup, device: torch.device
    ) -> None:
        self.all_to_all = IdsAllToAll(layout, index_types, group, device)
        self._pooled = layout.pooled
        self._bucketizer = Bucketizer(layout.outputs, device)
        slots = [layout.slots[link.slot] for link in layout.outgoing(group.rank())]
        self._run_of_link = ints(self._bucketizer.run_of(slot) for slot in slots)
        self._output_of_link = ints(slot.output for slot in slots)
        self._no_map = RowMap.empty(device)
        self._dedup = ints(output.table.dedup for output in layout.outputs)
        self._weighted_means = ints(output.table.mean and output.table.weighted for output in layout.outputs)
        # A row-wise shard sees only its part of a bag, so it sums, and the requesting rank divides by the length.
        self._divided = np.array([table.mean and table.row_split and not table.weighted for _, table, _ in slots])

    def start(self, batch: LocalBatch, problem: InputError | None) -> tuple[Awaitable, BlockRows]:
        """Starts to send the batch. If any rank has a `problem` with its own, all ranks raise it.

        Returns:
            TorchRec's two-stage awaitable, which ends in the `ReceivedBags` that this rank has to look up, and the
            rows that this rank expects back along each outgoing link.
        """
        whole = batch.bags
        if self._dedup.any():
            with phase("recplug.dedup"):
                batch = deduplicate(batch, self._dedup)
        distinct = batch.bags
        if self._bucketizer.needed and not self._pooled:
            batch = self._bucketizer.split_ids(batch)
        # Every shard of a pooled table answers each bag, and a shard of a sequence table only its own.
        expected = self._expected_rows(batch, self._output_of_link if self._pooled else self._run_of_link)
        bags = batch.bags
        if self._weighted_means.any():
            bags = bags.with_mean_weights(self._weighted_means)
        if self._bucketizer.needed and self._pooled:
            bags = self._bucketizer.split_bags(bags)

        # What each link would carry without dedup, for wire_stats.
        plain_bags, plain_ids = expected.counts, bags.id_counts[self._run_of_link]
        if distinct is not whole:  # exact, except that the copies of ids count as spread evenly over row-wise shards
            outputs = self._output_of_link
            plain_bags = plain_bags * whole.bag_counts[outputs] // np.maximum(distinct.bag_counts[outputs], 1)
            plain_ids = plain_ids * whole.id_counts[outputs] // np.maximum(distinct.id_counts[outputs], 1)
        awaitable = self.all_to_all.start(bags, self._run_of_link, plain_bags, plain_ids, problem)
        return awaitable, expected._replace(plain_counts=plain_bags)

    def _expected_rows(self, batch: LocalBatch, runs: Ints) -> BlockRows:
        """One row comes back for each bag of a link's run. The row map says which result rows that row fills."""
        bags = batch.bags
        rows = BlockRows.of(bags.bag_counts[runs], np.zeros_like(runs))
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

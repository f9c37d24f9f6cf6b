"""The input dist: dedups and bucketizes a checked batch, sends it, and notes which rows will come back."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from recplug.embedding.input.bags import Bags, LocalBatch
from recplug.embedding.input.bucketize import Bucketizer, Buckets
from recplug.embedding.input.dedup import deduplicate
from recplug.embedding.input.ids_all_to_all import HeaderAwaitable, IdsAllToAll
from recplug.embedding.layout import Layout, Link
from recplug.errors import InputError
from recplug.exchange.route import BlockRows
from recplug.formats.blocks import NONE, RowMap
from recplug.utils import segments
from recplug.utils.arrays import Ints, ints, on_device, starts_of
from recplug.utils.profiling import phase


class PartialRows(NamedTuple):
    """How the partial sums of row-split tables add up. There is a block for each of their outputs."""

    height: int  # of their matrix
    by_bag: BlockRows  # for each distinct bag, its partial sums
    results: BlockRows  # and the result rows that it fills


class InputDist:
    def __init__(
        self, layout: Layout, index_types: Mapping[str, torch.dtype], group: dist.ProcessGroup, device: torch.device
    ) -> None:
        self.all_to_all = IdsAllToAll(layout, index_types, group, device)
        self._pooled, outputs = layout.pooled, layout.outputs
        tables = [output.table for output in outputs]
        chosen = [index for index, table in enumerate(tables) if table.sparse_replies or not layout.pooled]
        self._bucketizer = Bucketizer(outputs, chosen, device) if chosen else None
        # The buckets' runs follow those of all outputs, unless they replace all.
        self._first_bucket = len(outputs) * (len(chosen) < len(outputs))
        links = layout.outgoing(group.rank())
        slots = [layout.slots[link.slot] for link in links]
        self._run_of_link = ints(self._run_of(layout, link) for link in links)
        self._output_of_link = ints(slot.output for slot in slots)
        self._sparse_links = np.array([slot.table.sparse_replies for slot in slots])
        self._no_map = RowMap.empty(device)
        dedup = ints(table.dedup for table in tables)
        self._dedup = on_device(dedup, device) if dedup.any() else None
        self._weighted_means = ints(table.mean and table.weighted for table in tables)
        # A row-wise shard sees only its part of a bag, so it sums, and the requesting rank divides by the length.
        self._divided = np.array([table.mean and table.row_split and not table.weighted for table in tables])

    def route_raw_ids(self, owners: Sequence[Callable[[torch.Tensor], torch.Tensor]]) -> None:
        if self._bucketizer:  # a single rank needs none
            self._bucketizer.owners = owners

    def _run_of(self, layout: Layout, link: Link) -> int:
        slot = layout.slots[link.slot]
        if self._bucketizer and (slot.table.sparse_replies or not layout.pooled):
            return self._first_bucket + self._bucketizer.run_of(slot, link.to_reducer)
        return slot.output

    def start(
        self, batch: LocalBatch, problem: InputError | None
    ) -> tuple[HeaderAwaitable, BlockRows, PartialRows | None]:
        """Starts to send the batch. If any rank has a `problem` with its own, all ranks raise it.

        Returns:
            TorchRec's two-stage awaitable, which ends in the `ReceivedBags` that this rank has to look up; the rows
            that this rank expects back along each outgoing link; and how those of row-split tables add up.
        """
        whole, outputs = batch.bags, self._output_of_link
        if self._dedup is not None:
            with phase("recplug.dedup"):
                batch = deduplicate(batch, self._dedup, self.all_to_all.sends_copies)
        distinct, partial, bucketizer = batch.bags, None, self._bucketizer
        if not self._pooled and bucketizer and bucketizer.split.any():
            batch = bucketizer.split_ids(batch)
        bags, row_map = batch.bags, self._row_map(batch)
        expected = self._result_rows(batch, row_map, outputs if self._pooled else self._run_of_link, outputs)
        plain_bags = expected.counts
        if self._weighted_means.any():
            bags = bags.with_mean_weights(self._weighted_means)
        if self._pooled and bucketizer:
            buckets = bucketizer.split_bags(bags.of_runs(bucketizer.outputs) if self._first_bucket else bags)
            partial = self._partial_rows(batch, row_map, bucketizer.outputs, buckets.bag_of_row)
            expected = self._as_partial_sums(expected, buckets)
            bags = Bags.joined([bags, buckets.bags]) if self._first_bucket else buckets.bags

        # What each link would carry with every bag and without dedup, for wire_stats.
        plain_ids = bags.id_counts[self._run_of_link]
        if distinct is not whole:  # exact, except that the copies of ids count as spread evenly over row-wise shards
            plain_bags = plain_bags * whole.bag_counts[outputs] // np.maximum(distinct.bag_counts[outputs], 1)
            plain_ids = plain_ids * whole.id_counts[outputs] // np.maximum(distinct.id_counts[outputs], 1)
        expected = expected._replace(plain_counts=plain_bags)
        return self.all_to_all.start(bags, self._run_of_link, expected, plain_ids, problem), expected, partial

    def _row_map(self, batch: LocalBatch) -> RowMap:
        """Which result rows each bag fills, and what a mean is divided by."""
        starts, members, divisors = self._no_map
        if batch.inverse is not None:
            starts, order = segments.group(batch.inverse, batch.bags.lengths.numel())
            members = segments.within_runs(order, batch.result_rows)
        if self._divided.any():
            divisors = batch.bags.lengths.clamp(min=1).float()
        return RowMap(starts, members, divisors)

    def _result_rows(self, batch: LocalBatch, row_map: RowMap, runs: Ints, outputs: Ints) -> BlockRows:
        """A block for each of the runs, which belong to these outputs, with a row for each of its bags."""
        bag_counts, mapped, divided = batch.bags.bag_counts, batch.mapped[outputs], self._divided[outputs]
        rows = BlockRows.of(bag_counts[runs], np.zeros_like(runs))
        if not (mapped.any() or divided.any()):
            return rows
        first_bags = starts_of(bag_counts)[runs]
        maps, divisors = np.where(mapped, first_bags, NONE), np.where(divided, first_bags, NONE)
        return rows._replace(maps=maps, divisors=divisors, row_map=row_map)

    def _partial_rows(self, batch: LocalBatch, row_map: RowMap, outputs: Ints, bag_of_row: torch.Tensor) -> PartialRows:
        results = self._result_rows(batch, row_map, outputs, outputs)
        counts = results.counts
        parts = RowMap(*segments.group(bag_of_row, int(counts.sum())), self._no_map.divisors)
        by_bag = BlockRows(counts, 0 * counts, counts, starts_of(counts), np.full_like(counts, NONE), parts)
        return PartialRows(len(bag_of_row), by_bag, results)

    def _as_partial_sums(self, expected: BlockRows, buckets: Buckets) -> BlockRows:
        """The rows of a row-split table go as they are into the matrix of partial sums."""
        sparse, runs = self._sparse_links, np.maximum(self._run_of_link - self._first_bucket, 0)
        expected = expected._replace(
            counts=np.where(sparse, buckets.row_counts[runs], expected.counts), first=sparse * buckets.first_rows[runs]
        )
        if expected.maps is None or expected.divisors is None:
            return expected
        return expected._replace(
            maps=np.where(sparse, NONE, expected.maps), divisors=np.where(sparse, NONE, expected.divisors)
        )

"""Bucketizes ids: sorts those of a row-wise table by the shard that holds their row."""

from collections.abc import Sequence

import numpy as np
import torch

from recplug.embedding.input.bags import Bags, LocalBatch
from recplug.embedding.layout import Output, Slot
from recplug.utils import segments
from recplug.utils.arrays import bounds_of, ints, on_device, starts_of


class Bucketizer:
    """Turns a run of bags for each output into a run for each of its buckets, with ids that start at 0 in each.

    A bucket is a range of a table's rows. A table that is not split by rows has one.
    """

    def __init__(self, outputs: Sequence[Output], device: torch.device) -> None:
        ranges = sorted(
            {(i, shard.row, shard.rows) for i, output in enumerate(outputs) for shard in output.table.shards}
        )
        self._run_of = {each: run for run, each in enumerate(ranges)}
        self._output_of_run = ints(output for output, _, _ in ranges)
        self._split = np.bincount(self._output_of_run) > 1
        # With the tables laid end to end, one search finds any id's bucket.
        self._table_starts = starts_of(ints(output.table.rows for output in outputs))
        self._edges = on_device(self._table_starts[self._output_of_run] + ints(row for _, row, _ in ranges), device)
        self.needed = bool(self._split.any())

    def run_of(self, slot: Slot) -> int:
        return self._run_of[slot.output, slot.shard.row, slot.shard.rows]

    def split_bags(self, bags: Bags) -> Bags:
        """For pooled tables: every bucket gets every bag, with the ids that fall in it."""
        runs, local_ids = self._locate(bags)
        bag_counts = bags.bag_counts[self._output_of_run]
        bounds = bounds_of(bag_counts)
        shifts = on_device(bounds[:-1] - starts_of(bags.bag_counts)[self._output_of_run], runs.device)
        new_bags = bags.per_id(torch.arange(bags.lengths.numel(), device=runs.device)) + shifts[runs]
        offsets, order = segments.group(new_bags, int(bounds[-1]))
        weights = None if bags.weights is None else bags.weights[order]
        return Bags(
            offsets.diff().int(), local_ids[order], weights, bag_counts, np.diff(segments.read(offsets, bounds))
        )

    def split_ids(self, batch: LocalBatch) -> LocalBatch:
        """For sequences, whose bags have one id: each goes to its own bucket alone."""
        runs, local_ids = self._locate(batch.bags)
        offsets, order = segments.group(runs, len(self._output_of_run))
        place = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return batch.with_bags(Bags.of_one(local_ids[order], offsets.diff().cpu().numpy()), place, self._split)

    def _locate(self, bags: Bags) -> tuple[torch.Tensor, torch.Tensor]:
        """Each id's bucket, and its row there; both are [ids] int64."""
        rows = bags.ids + segments.spread(self._table_starts, bags.id_counts, bags.ids.device)
        runs = torch.searchsorted(self._edges, rows, right=True) - 1  # of equal edges the last, which has rows
        return runs, rows - self._edges[runs]

"""Bucketizes ids: sorts those of a table that is split by rows by the shard that holds their row."""

from collections.abc import Sequence

import numpy as np
import torch

from recplug.embedding.input.bags import Bags, LocalBatch
from recplug.embedding.layout import Output, Slot
from recplug.utils import segments
from recplug.utils.arrays import bounds_of, ints, on_device, starts_of


class Bucketizer:
    """Turns an output's run of bags into a run for each of its buckets, with ids that start at 0 in each.

    A bucket is a range of a table's rows. A table that is not split by rows has one.
    """

    def __init__(self, outputs: Sequence[Output], chosen: Sequence[int], device: torch.device) -> None:
        """`chosen` are the outputs whose runs it is given."""
        self.outputs, tables = ints(chosen), [outputs[index].table for index in chosen]
        ranges = sorted({(i, shard.row, shard.rows) for i, table in enumerate(tables) for shard in table.shards})
        self._run_of = {(chosen[i], row, rows): run for run, (i, row, rows) in enumerate(ranges)}
        self.run_count = len(ranges)
        self._output_of_run = ints(output for output, _, _ in ranges)
        self.split = np.bincount(self._output_of_run) > 1
        # With the tables laid end to end, one search finds any id's bucket.
        self._table_starts = starts_of(ints(table.rows for table in tables))
        self._edges = on_device(self._table_starts[self._output_of_run] + ints(row for _, row, _ in ranges), device)

    def run_of(self, slot: Slot) -> int:
        return self._run_of[slot.output, slot.shard.row, slot.shard.rows]

    def split_bags(self, bags: Bags) -> Bags:
        """For two-level tables: every bucket gets every bag, with the ids that fall in it."""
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

    def split_into_parts(self, bags: Bags) -> tuple[Bags, torch.Tensor]:
        """For row-wise tables: a bucket gets only the bags that have an id in it. Also gives each part's bag."""
        (runs, local_ids), count = self._locate(bags), max(bags.lengths.numel(), 1)
        id_bounds, order = segments.group(runs, self.run_count)
        keys = runs * count + bags.per_id(torch.arange(bags.lengths.numel(), device=runs.device))
        parts, lengths = keys[order].unique_consecutive(return_counts=True)
        bag_bounds = torch.searchsorted(parts, torch.arange(self.run_count + 1, device=runs.device) * count)
        bag_counts, id_counts = torch.stack([bag_bounds, id_bounds]).diff().cpu().numpy()
        weights = None if bags.weights is None else bags.weights[order]
        return Bags(lengths.int(), local_ids[order], weights, bag_counts, id_counts), parts % count

    def split_ids(self, batch: LocalBatch) -> LocalBatch:
        """For sequences, whose bags have one id: each goes to its own bucket alone."""
        runs, local_ids = self._locate(batch.bags)
        offsets, order = segments.group(runs, self.run_count)
        place = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return batch.with_bags(Bags.of_one(local_ids[order], offsets.diff().cpu().numpy()), place, self.split)

    def _locate(self, bags: Bags) -> tuple[torch.Tensor, torch.Tensor]:
        """Each id's bucket, and its row there; both are [ids] int64."""
        rows = bags.ids + segments.spread(self._table_starts, bags.id_counts, bags.ids.device)
        runs = torch.searchsorted(self._edges, rows, right=True) - 1  # of equal edges the last, which has rows
        return runs, rows - self._edges[runs]

"""Bucketizes ids: sorts those of a table that is split by rows by the shard that holds their row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from recplug.embedding.input.bags import Bags, LocalBatch
from recplug.embedding.input.parts import RowRanges, locate, split
from recplug.embedding.layout import Output, Slot
from recplug.utils import segments
from recplug.utils.arrays import Ints, bounds_of, ints, on_device, starts_of


class Buckets(NamedTuple):
    """The runs that a pooled collection's row-split tables send, and the partial sums that will come back."""

    bags: Bags
    row_counts: Ints  # [runs]: the rows that answer each
    first_rows: Ints  # [runs]: where those will stand in the matrix of partial sums
    bag_of_row: torch.Tensor  # [rows of that matrix] int64


class Bucketizer:
    """Turns an output's run of bags into a run for each of its buckets, with ids that start at 0 in each.

    A bucket is a range of a table's rows. A table that is not split by rows has one.
    """

    def __init__(self, outputs: Sequence[Output], chosen: Sequence[int], device: torch.device) -> None:
        """`chosen` are the outputs whose runs it is given."""
        self.outputs, tables = ints(chosen), [outputs[index].table for index in chosen]
        ranges = sorted({(i, shard.row, shard.rows) for i, table in enumerate(tables) for shard in table.shards})
        self._run_of = {(chosen[i], row, rows): run for run, (i, row, rows) in enumerate(ranges)}
        self._run_count = len(ranges)
        self._output_of_run = ints(output for output, _, _ in ranges)
        self._two_level = np.array([table.two_level for table in tables])
        self.split = np.bincount(self._output_of_run) > 1
        table_starts = starts_of(ints(table.rows for table in tables))
        edges = table_starts[self._output_of_run] + ints(row for _, row, _ in ranges)
        self._ranges = RowRanges(on_device(table_starts, device), on_device(edges, device))
        self.owners: Sequence[Callable[[torch.Tensor], torch.Tensor]] = ()  # of each output's raw ids

    def run_of(self, slot: Slot, to_reducer: bool) -> int:
        return self._run_of[slot.output, slot.shard.row, slot.shard.rows] + self._run_count * to_reducer

    def split_bags(self, bags: Bags) -> Buckets:
        """For pooled tables: a bucket gets only its parts of the bags that have an id in it."""
        parts, bag_of_part = split(bags, *self._locate(bags), self._run_count)
        if bags.copies is not None:
            parts = replace(parts, copies=bags.copies[bag_of_part])
        buckets = Buckets(parts, parts.bag_counts, starts_of(parts.bag_counts), bag_of_part)
        return self._with_reducers(bags, buckets) if self._two_level.any() else buckets

    def _with_reducers(self, bags: Bags, buckets: Buckets) -> Buckets:
        """A two-level table returns a sum for each bag that is not empty. Its reducer is told each part's sum."""
        parts, part_counts, first_parts, bag_of_part = buckets
        filled, outputs = bags.lengths > 0, self._output_of_run
        number = segments.offsets(filled)
        bounds = segments.read(number, bounds_of(bags.bag_counts))
        sum_of_part = segments.shifted(number[bag_of_part], -bounds[outputs], part_counts)
        weights = None if bags.weights is None else bags.weights.new_zeros(len(sum_of_part))
        for_reducers = Bags(parts.lengths[:0], sum_of_part, weights, 0 * part_counts, part_counts)

        direct, sums = part_counts * ~self._two_level[outputs], np.diff(bounds) * self._two_level
        bag_of_row = [
            segments.gather(bag_of_part, first_parts, direct),
            segments.gather(filled.nonzero().flatten(), bounds[:-1], sums),
        ]
        return Buckets(
            Bags.joined([parts, for_reducers]),
            np.concatenate([part_counts, sums[outputs]]),
            np.concatenate([starts_of(direct), direct.sum() + starts_of(sums)[outputs]]),
            torch.cat(bag_of_row),
        )

    def split_ids(self, batch: LocalBatch) -> LocalBatch:
        """For sequences, whose bags have one id: each goes to its own bucket alone."""
        runs, local_ids = self._locate(batch.bags)
        offsets, order = segments.group(runs, self._run_count)
        place = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        bags, copies = Bags.of_one(local_ids[order], offsets.diff().cpu().numpy()), batch.bags.copies
        return batch.with_bags(bags if copies is None else replace(bags, copies=copies[order]), place, self.split)

    def _locate(self, bags: Bags) -> tuple[torch.Tensor, torch.Tensor]:
        """Each id's bucket, and what is sent there. A managed table has a bucket on each rank, and its ids stay raw."""
        if not self.owners:
            return locate(bags, self._ranges)
        found = [of(ids) for of, ids in zip(self.owners, bags.ids.split(bags.id_counts.tolist()), strict=True)]
        first_buckets = np.searchsorted(self._output_of_run, np.arange(len(found)))
        return segments.shifted(torch.cat(found), first_buckets, bags.id_counts), bags.ids

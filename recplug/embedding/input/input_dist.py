"""The input dist: dedups and bucketizes a checked batch, sends it, and notes which rows will come back.

To bucketize is to sort the ids of a table that is split by rows by the shard that holds their row.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from recplug.embedding.input.ids_all_to_all import HeaderAwaitable, IdsAllToAll
from recplug.embedding.layout import Layout, Link, Output, Slot
from recplug.errors import InputError
from recplug.exchange.route import BlockRows
from recplug.exchange.shared_memory import SharedMemory
from recplug.formats.blocks import NONE, RowMap
from recplug.kernels import segments
from recplug.kernels.bags import ALWAYS, AUTO, NEVER, Bags, LocalBatch
from recplug.kernels.dedup import deduplicate
from recplug.kernels.parts import RowRanges, locate, split, split_by_rows
from recplug.utils.arrays import Ints, bounds_of, ints, on_device, starts_of
from recplug.utils.profiling import phase


class PartialRows(NamedTuple):
    """How the partial sums of row-split tables add up. There is a block for each of their outputs."""

    height: int  # of their matrix
    by_bag: BlockRows  # for each distinct bag, its partial sums
    results: BlockRows  # and the result rows that it fills

    def tensors(self) -> tuple[torch.Tensor, ...]:
        return *(self.by_bag.row_map or ()), *(self.results.row_map or ())


class SharedRows(NamedTuple):
    """How the features of a sequence table get their rows, when each distinct id was sent once for all of them.

    Those rows arrive in the matrix of the table's first output, their carrier, and the others' matrices stay empty.
    """

    heights: Ints  # [outputs]: of the matrices that arrive
    carriers: Ints  # [outputs]: NONE where the output's own matrix is its result
    places: torch.Tensor  # [sum of result_rows] int64: each result row's place in its carrier's matrix

    def tensors(self) -> tuple[torch.Tensor, ...]:
        return (self.places,)


class InputDist:
    """The requesting rank's side of a step. Links that carry the same bags, as column-wise shards do, share a run."""

    def __init__(
        self,
        layout: Layout,
        index_types: Mapping[str, torch.dtype],
        group: dist.ProcessGroup,
        device: torch.device,
        memory: SharedMemory | None,
    ) -> None:
        self.all_to_all = IdsAllToAll(layout, index_types, group, device, memory)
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
        dedup = ints({False: NEVER, True: ALWAYS, "auto": AUTO}[table.dedup] for table in tables)
        self._carriers, self._shares_ids = layout.carriers, np.array([table.shares_ids for table in tables])
        self._may_share = bool(self._shares_ids.any())
        self._dedup = on_device(dedup, device) if dedup.any() else None
        self._weighted_means = ints(table.mean and table.weighted for table in tables)
        # A row-wise shard sees only its part of a bag, so it sums, and the requesting rank divides by the length.
        self._divided = np.array([table.mean and table.row_split and not table.weighted for table in tables])
        self._has_weighted_means, self._divides = bool(self._weighted_means.any()), bool(self._divided.any())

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
    ) -> tuple[HeaderAwaitable, BlockRows, PartialRows | SharedRows | None]:
        """Starts to send the batch. If any rank has a `problem` with its own, all ranks raise it.

        Returns:
            TorchRec's two-stage awaitable, which ends in the `ReceivedBags` that this rank has to look up; the rows
            that this rank expects back along each outgoing link; and how the result is made from them where
            they do not go straight into it: those of row-split pooled tables, or those that sequences share.
        """
        whole, result_rows, outputs, carriers = batch.bags, batch.result_rows, self._output_of_link, None
        if self._dedup is not None:
            with phase("dedup"):
                if self._may_share:
                    whole, batch, carriers = self._deduplicate_tables(batch, self._dedup)
                else:
                    batch = deduplicate(batch, self._dedup, self.all_to_all.sends_copies)
        distinct, bucketizer = batch.bags, self._bucketizer
        partial: PartialRows | SharedRows | None = None
        if not self._pooled and bucketizer and bucketizer.split.any():
            batch = bucketizer.split_ids(batch)
        if carriers is not None:
            batch = replace(batch, mapped=batch.mapped & (carriers == NONE))
        bags, row_map = batch.bags, self._row_map(batch)
        expected = self._result_rows(batch, row_map, outputs if self._pooled else self._run_of_link, outputs)
        if carriers is not None:
            expected, partial = self._shared_rows(batch, expected, distinct.bag_counts, carriers, result_rows)
        if self._has_weighted_means:
            bags = bags.with_mean_weights(self._weighted_means)
        if self._pooled and bucketizer:
            buckets = bucketizer.split_bags(bags.of_runs(bucketizer.outputs) if self._first_bucket else bags)
            partial = self._partial_rows(batch, row_map, bucketizer.outputs, buckets.bag_of_row)
            expected = self._as_partial_sums(expected, buckets)
            bags = Bags.joined([bags, buckets.bags]) if self._first_bucket else buckets.bags
        fp32_bytes = self.all_to_all.byte_counter.count_batch(whole, distinct, bags.id_counts[self._run_of_link])
        return self.all_to_all.start(bags, self._run_of_link, expected.counts, fp32_bytes, problem), expected, partial

    def _deduplicate_tables(self, batch: LocalBatch, wanted: torch.Tensor) -> tuple[Bags, LocalBatch, Ints | None]:
        """Dedups the ids of a sequence table's features as one run, which stands in the place of the first feature's.

        Returns:
            The bags before dedup and the batch after it, both in these runs; and `SharedRows.carriers`, unless all are
            NONE. A table that dedup leaves as it is keeps a run for each feature.
        """
        joined = batch.joining(self._carriers)
        found = deduplicate(joined, wanted, self.all_to_all.sends_copies)
        if found is joined:
            return batch.bags, batch, None
        shared = self._shares_ids & (found.bags.bag_counts < joined.bags.bag_counts)[self._carriers]
        whole = batch.joining(np.where(shared, self._carriers, np.arange(len(shared))))
        counts = np.where(self._shares_ids & ~shared, whole.bags.bag_counts, found.bags.bag_counts)
        bags = replace(found.bags, bag_counts=counts, id_counts=counts, known_ends=None)
        carriers = np.where(shared, self._carriers, NONE) if shared.any() else None
        return whole.bags, LocalBatch(bags, whole.result_rows, found.inverse, found.mapped), carriers

    def _shared_rows(
        self, batch: LocalBatch, expected: BlockRows, distinct: Ints, carriers: Ints, result_rows: Ints
    ) -> tuple[BlockRows, SharedRows]:
        """Shared rows arrive in the order of their ids' runs. `distinct` counts each output's ids in all buckets."""
        assert batch.inverse is not None
        shared, first_ids, outputs = carriers != NONE, starts_of(distinct), self._output_of_link
        first = shared[outputs] * (starts_of(batch.bags.bag_counts)[self._run_of_link] - first_ids[outputs])
        places = segments.shifted(batch.inverse, -first_ids[self._carriers], result_rows)
        return expected._replace(first=first), SharedRows(np.where(shared, distinct, result_rows), carriers, places)

    def _row_map(self, batch: LocalBatch) -> RowMap:
        """Which result rows each bag fills, and what a mean is divided by."""
        row_map = self._no_map
        if batch.inverse is not None and batch.mapped.any():
            starts, members = segments.group(batch.inverse, batch.bags.lengths.numel(), batch.result_rows)
            row_map = RowMap(starts, members, row_map.divisors)
        return row_map._replace(divisors=batch.bags.lengths.clamp(min=1).float()) if self._divides else row_map

    def _result_rows(self, batch: LocalBatch, row_map: RowMap, runs: Ints, outputs: Ints) -> BlockRows:
        """A block for each of the runs, which belong to these outputs, with a row for each of its bags."""
        rows = batch.bags.bag_counts[runs], 0 * runs
        if row_map is self._no_map:
            return BlockRows(*rows)
        first_bags = starts_of(batch.bags.bag_counts)[runs]
        maps, divisors = (np.where(each[outputs], first_bags, NONE) for each in (batch.mapped, self._divided))
        return BlockRows(*rows, maps, divisors, row_map)

    def _partial_rows(self, batch: LocalBatch, row_map: RowMap, outputs: Ints, bag_of_row: torch.Tensor) -> PartialRows:
        results = self._result_rows(batch, row_map, outputs, outputs)
        counts = results.counts
        parts = RowMap(*segments.group(bag_of_row, int(counts.sum())), self._no_map.divisors)
        by_bag = BlockRows(counts, 0 * counts, starts_of(counts), np.full_like(counts, NONE), parts)
        return PartialRows(len(bag_of_row), by_bag, results)

    def _as_partial_sums(self, expected: BlockRows, buckets: "_Buckets") -> BlockRows:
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


class _Buckets(NamedTuple):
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

    def split_bags(self, bags: Bags) -> _Buckets:
        """For pooled tables: a bucket gets only its parts of the bags that have an id in it."""
        if self.owners:
            parts, bag_of_part = split(bags, *self._locate(bags), self._run_count)
        else:
            parts, bag_of_part = split_by_rows(bags, self._ranges)
        if bags.copies is not None:
            parts = replace(parts, copies=bags.copies[bag_of_part])
        buckets = _Buckets(parts, parts.bag_counts, starts_of(parts.bag_counts), bag_of_part)
        return self._with_reducers(bags, buckets) if self._two_level.any() else buckets

    def _with_reducers(self, bags: Bags, buckets: _Buckets) -> _Buckets:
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
        return _Buckets(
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
        bags, copies = Bags.of_one(local_ids.index_select(0, order), offsets.diff().cpu().numpy()), batch.bags.copies
        return batch.with_bags(bags if copies is None else replace(bags, copies=copies[order]), place, self.split)

    def _locate(self, bags: Bags) -> tuple[torch.Tensor, torch.Tensor]:
        """Each id's bucket, and what is sent there. A managed table has a bucket on each rank, and its ids stay raw."""
        if not self.owners:
            return locate(bags, self._ranges)
        found = [of(ids) for of, ids in zip(self.owners, bags.ids.split(bags.id_counts.tolist()), strict=True)]
        first_buckets = np.searchsorted(self._output_of_run, np.arange(len(found)))
        return segments.shifted(torch.cat(found), first_buckets, bags.id_counts), bags.ids

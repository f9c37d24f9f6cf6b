"""The two forms in which a rank's batch passes through the input dist."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.kernels import segments
from recplug.utils.arrays import Ints, on_device, starts_of

# What dedup does with a run. Under AUTO it goes ahead if FEWEST_REPEATS of the bags, and one in ONE_IN, are repeats.
NEVER, ALWAYS, AUTO = range(3)
FEWEST_REPEATS, ONE_IN = 16, 8


@dataclass(frozen=True)
class Bags:
    """Jagged ids, like a KeyedJaggedTensor whose counts the host knows.

    The bags stand in consecutive runs, at first one for each output. Run `i` has `bag_counts[i]` of the lengths and
    `id_counts[i]` of the ids.
    """

    lengths: torch.Tensor  # [bags] int32
    ids: torch.Tensor  # [ids] int32 or int64
    weights: torch.Tensor | None  # [ids] float32
    bag_counts: Ints  # [runs]
    id_counts: Ints  # [runs]
    known_ends: tuple[torch.Tensor, torch.Tensor] | None = None  # see `ends`
    copies: torch.Tensor | None = None  # [bags] int32: for managed tables, how many bags dedup has merged into each

    def ends(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Where each run's bags and ids end, on their device. A kernel that has made the bags spares the upload."""
        if self.known_ends:
            return self.known_ends
        ends = on_device(np.stack([self.bag_counts, self.id_counts]).cumsum(axis=1), self.ids.device)
        return ends[0], ends[1]

    @classmethod
    def cut_to(
        cls, ends: torch.Tensor, lengths: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor | None
    ) -> "Bags":
        """The bags that a kernel has written to the start of these tensors. It waits for their `ends`, [2, runs]."""
        bag_counts, id_counts = np.diff(ends.cpu().numpy(), prepend=0)
        count = int(id_counts.sum())
        weights = None if weights is None else weights[:count]
        return cls(lengths[: int(bag_counts.sum())], ids[:count], weights, bag_counts, id_counts, (ends[0], ends[1]))

    @classmethod
    def of_one(cls, ids: torch.Tensor, counts: Ints) -> "Bags":
        """Puts each id in a bag of its own."""
        return cls(torch.ones_like(ids, dtype=torch.int32), ids, None, counts, counts)

    @classmethod
    def joined(cls, parts: Sequence["Bags"]) -> "Bags":
        """The runs of all, one after another."""
        weights = [each.weights for each in parts if each.weights is not None]
        return cls(
            torch.cat([each.lengths for each in parts]),
            torch.cat([each.ids for each in parts]),
            torch.cat(weights) if weights else None,
            np.concatenate([each.bag_counts for each in parts]),
            np.concatenate([each.id_counts for each in parts]),
        )

    def of_runs(self, runs: Ints) -> "Bags":
        bags, ids = (segments.Runs(starts_of(each)[runs], each[runs]) for each in (self.bag_counts, self.id_counts))
        segments.upload(self.ids.device, [bags, ids])
        return self.gathered(bags, ids)

    def gathered(self, bags: segments.Runs, ids: segments.Runs) -> "Bags":
        weights = None if self.weights is None else ids.of(self.weights)
        ends = None if bags.table is None or ids.table is None else (bags.table[0], ids.table[0])
        return Bags(bags.of(self.lengths, dtype=torch.int32), ids.of(self.ids), weights, bags.counts, ids.counts, ends)

    def per_id(self, values: torch.Tensor) -> torch.Tensor:
        """[bags] to [ids]: each bag's value, once for each of its ids."""
        return segments.repeated(values, self.lengths, self.ids.numel())

    def keeping(self, keep: torch.Tensor) -> "Bags":
        """The same bags, with only those ids for which `keep`, [ids] bool, is true."""
        lengths = segments.offsets(keep)[segments.offsets(self.lengths)].diff().int()
        weights = None if self.weights is None else self.weights[keep]
        return Bags(lengths, self.ids[keep], weights, self.bag_counts, segments.sums(lengths, self.bag_counts))

    def with_mean_weights(self, is_mean: Ints) -> "Bags":
        """Divides the weights of the marked runs by their bag's length, which turns a weighted mean into a sum.

        FBGEMM's own weighted MEAN would be wrong: on CPU, its backward leaves out the division.
        """
        assert self.weights is not None
        marked = segments.spread(is_mean, self.bag_counts, self.lengths.device).bool()
        return replace(self, weights=self.weights / self.per_id(torch.where(marked, self.lengths, 1)))


@dataclass(frozen=True)
class LocalBatch:
    """This rank's bags, and the rows of its result that each of them fills."""

    bags: Bags
    result_rows: Ints  # [outputs]
    # [sum of result_rows] int64: each result row's bag, like inverse_indices. None if each row has a bag of its own.
    inverse: torch.Tensor | None
    mapped: NDArray[np.bool_]  # [outputs]: false where the result rows are simply the output's bags, in order

    @classmethod
    def plain(cls, bags: Bags) -> "LocalBatch":
        return cls(bags, bags.bag_counts, None, np.zeros(len(bags.bag_counts), bool))

    @classmethod
    def empty(cls, outputs: int, weighted: bool, device: torch.device) -> "LocalBatch":
        nothing = torch.empty(0, dtype=torch.int32, device=device)
        counts = np.zeros(outputs, np.int64)
        return cls.plain(Bags(nothing, nothing, nothing.float() if weighted else None, counts, counts))

    def joining(self, carriers: Ints) -> "LocalBatch":
        """The same tensors, in which each output's bags and result rows count as those of the output in `carriers`.

        Outputs that have the same carrier have to stand together.
        """
        counts = self.bags.bag_counts, self.bags.id_counts, self.result_rows
        bag_counts, id_counts, rows = (np.bincount(carriers, each, len(each)).astype(np.int64) for each in counts)
        bags = replace(self.bags, bag_counts=bag_counts, id_counts=id_counts, known_ends=None)
        return LocalBatch(bags, rows, self.inverse, self.mapped)

    def with_bags(self, bags: Bags, place: torch.Tensor, moved: NDArray[np.bool_]) -> "LocalBatch":
        """The same result rows, filled from other bags.

        `place`, [old bags] int64, has each old bag's index among the new ones. `moved`, [outputs], marks the outputs
        whose bags have changed.
        """
        inverse = place if self.inverse is None else place.index_select(0, self.inverse)
        return LocalBatch(bags, self.result_rows, inverse, self.mapped | moved)

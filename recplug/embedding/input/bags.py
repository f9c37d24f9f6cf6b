"""A batch on its way to the tables."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.utils.arrays import Ints


@dataclass(frozen=True)
class Bags:
    """Consecutive runs of bags. Run `i` has `bag_counts[i]` of the lengths and `id_counts[i]` of the ids."""

    lengths: torch.Tensor  # int32
    ids: torch.Tensor  # int32 or int64
    weights: torch.Tensor | None  # float32, one for each id
    bag_counts: Ints
    id_counts: Ints

    @classmethod
    def of_one(cls, ids: torch.Tensor, counts: Ints) -> "Bags":
        """Each id in a bag of its own."""
        return cls(torch.ones_like(ids, dtype=torch.int32), ids, None, counts, counts)

    def per_id(self, values: torch.Tensor) -> torch.Tensor:
        """Each bag's value, once for each of its ids."""
        return values.repeat_interleave(self.lengths, output_size=self.ids.numel())


@dataclass(frozen=True)
class Batch:
    """A run of bags for each output, and the rows of the result that each bag fills."""

    bags: Bags
    result_rows: Ints  # for each output
    # For each result row, output by output, the index of its bag among all the bags. None: a bag for each row.
    inverse: torch.Tensor | None
    mapped: NDArray[np.bool_]  # the outputs whose rows are not simply their bags, in order

    @classmethod
    def plain(cls, bags: Bags) -> "Batch":
        return cls(bags, bags.bag_counts, None, np.zeros(len(bags.bag_counts), bool))

    @classmethod
    def empty(cls, outputs: int, weighted: bool, device: torch.device) -> "Batch":
        nothing = torch.empty(0, dtype=torch.int32, device=device)
        counts = np.zeros(outputs, np.int64)
        return cls.plain(Bags(nothing, nothing, nothing.float() if weighted else None, counts, counts))

    def with_bags(self, bags: Bags, place: torch.Tensor, moved: NDArray[np.bool_]) -> "Batch":
        """`place` has each old bag's index among the new ones, and `moved` the outputs whose order that changes."""
        return Batch(
            bags, self.result_rows, place if self.inverse is None else place[self.inverse], self.mapped | moved
        )

"""A batch on its way to the tables."""

from dataclasses import dataclass

import numpy as np
import torch

from recplug.arrays import Ints


@dataclass(frozen=True)
class Bags:
    """Consecutive runs of bags. Run `i` has `bag_counts[i]` of the lengths and `id_counts[i]` of the ids."""

    lengths: torch.Tensor  # int32
    ids: torch.Tensor  # int32 or int64
    weights: torch.Tensor | None  # float32, one for each id
    bag_counts: Ints
    id_counts: Ints

    @classmethod
    def empty(cls, runs: int, weighted: bool, device: torch.device) -> "Bags":
        nothing = torch.empty(0, dtype=torch.int32, device=device)
        counts = np.zeros(runs, np.int64)
        return cls(nothing, nothing, nothing.float() if weighted else None, counts, counts)

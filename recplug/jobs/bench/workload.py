"""The tables and batches that every contender gets."""

from dataclasses import dataclass

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

_ZIPF_EXPONENT = 1.1
_BATCHES = 4


@dataclass(frozen=True)
class Workload:
    """The defaults are the reference workload."""

    tables: int = 26
    rows: int = 100_000
    dim: int = 128
    batch_size: int = 2048
    bag: int = 1
    weighted: bool = False

    @property
    def names(self) -> list[str]:
        return [f"t{index}" for index in range(self.tables)]

    def collection(self) -> EmbeddingBagCollection:
        configs = [EmbeddingBagConfig(self.rows, self.dim, name, feature_names=[name]) for name in self.names]
        return EmbeddingBagCollection(configs, self.weighted, device=torch.device("meta"))

    def batches(self, rank: int, device: torch.device) -> list[KeyedJaggedTensor]:
        generator = np.random.default_rng(rank)
        odds = np.arange(1, self.rows + 1) ** -_ZIPF_EXPONENT
        row_of = np.random.default_rng(0).permutation(self.rows)  # popular rows are not neighbours
        bags = self.tables * self.batch_size
        ids = row_of[generator.choice(self.rows, (_BATCHES, bags * self.bag), p=odds / odds.sum())]
        lengths = torch.full((bags,), self.bag, dtype=torch.int32)
        weights = torch.from_numpy(generator.random(ids.shape[1], np.float32)) if self.weighted else None
        return [KeyedJaggedTensor(self.names, torch.from_numpy(each), weights, lengths).to(device) for each in ids]


def fresh(batch: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """The batch without the offsets that it has cached, as a data loader would give it."""
    return KeyedJaggedTensor(batch.keys(), batch.values(), batch.weights_or_none(), batch.lengths())

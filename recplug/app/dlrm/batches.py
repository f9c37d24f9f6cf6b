"""Samples as one rank's TorchRec batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from recplug.app.data.dataset import Dataset, EpochSpec, Samples


@dataclass
class Batch(Pipelineable):
    dense: torch.Tensor
    sparse: KeyedJaggedTensor
    labels: torch.Tensor  # [samples, labels], with NaN where a sample is left out of a task
    weights: torch.Tensor  # [samples]
    twa: dict[str, torch.Tensor]
    loss_scale: float  # multiplies the sum of this rank's losses
    groups: np.ndarray | None = None  # which only the host reads

    @property
    def label_weights(self) -> torch.Tensor:
        """[samples, labels], with 0 where a sample is left out of a task."""
        return self.weights[:, None] * ~self.labels.isnan()

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        # A copy from memory that is not pinned holds the host up, whatever `non_blocking` says.
        parts = (part.pin_memory() if device.type == "cuda" else part for part in self._parts())
        dense, sparse, labels, weights, *twa = (part.to(device, non_blocking=non_blocking) for part in parts)
        return Batch(
            dense, sparse, labels, weights, dict(zip(self.twa, twa, strict=True)), self.loss_scale, self.groups
        )

    def record_stream(self, stream: torch.Stream) -> None:
        for part in self._parts():
            part.record_stream(stream)

    def _parts(self) -> tuple[Any, ...]:
        return self.dense, self.sparse, self.labels, self.weights, *self.twa.values()


def batches(dataset: Dataset, spec: EpochSpec, micro_batches: int = 1) -> Iterator[Batch]:
    """This rank's share of each step, in that many parts."""
    # Ranks average their gradients, so this weighs every sample alike, however unevenly the ranks share a step.
    # A mean over a short last step would let a few samples move the model as far as a whole batch does.
    loss_scale = spec.world_size / min(spec.batch_size, len(spec.rows))
    for share in dataset.local_batches(spec):
        parts = np.array_split(np.arange(len(share)), micro_batches)
        yield from (as_batch(share if micro_batches == 1 else share.take(rows), loss_scale) for rows in parts)


def as_batch(share: Samples, loss_scale: float) -> Batch:
    ones = np.ones(len(share), np.int32)
    features = share.sparse.values()
    sparse = KeyedJaggedTensor(
        keys=list(share.sparse),
        values=torch.from_numpy(np.concatenate([bags.ids for bags in features], dtype=np.int64)),
        lengths=torch.from_numpy(np.concatenate([ones if b.lengths is None else b.lengths for b in features])),
        stride=len(share),
    )
    dense, labels = torch.from_numpy(share.dense), torch.from_numpy(share.labels)
    weights = torch.ones(len(share)) if share.weights is None else torch.from_numpy(share.weights)
    twa = {name: torch.from_numpy(values) for name, values in share.twa.items()}
    return Batch(dense, sparse, labels, weights, twa, loss_scale, share.groups)

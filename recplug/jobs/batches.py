"""Samples as one rank's TorchRec batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from recplug.jobs.data.samples import Samples


@dataclass
class Batch(Pipelineable):
    dense: torch.Tensor
    sparse: KeyedJaggedTensor
    labels: torch.Tensor
    loss_scale: float  # multiplies the sum of this rank's losses

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return Batch(
            self.dense.to(device, non_blocking=non_blocking),
            self.sparse.to(device, non_blocking=non_blocking),
            self.labels.to(device, non_blocking=non_blocking),
            self.loss_scale,
        )

    def record_stream(self, stream: torch.Stream) -> None:
        for part in (self.dense, self.sparse, self.labels):
            part.record_stream(stream)


def batches(
    samples: Samples, rows: np.ndarray, batch_size: int, rank: int, world_size: int, first_step: int = 0
) -> Iterator[Batch]:
    """This rank's share of each step of `batch_size` rows. It ends early if a short last step leaves it no share."""
    # Ranks average their gradients, so this weighs every sample alike, however unevenly the ranks share a step.
    # A mean over a short last step would let a few samples move the model as far as a whole batch does.
    loss_scale = world_size / min(batch_size, len(rows))
    for start in range(first_step * batch_size, len(rows), batch_size):
        if len(share := np.array_split(rows[start : start + batch_size], world_size)[rank]):
            yield _batch(samples.take(share), loss_scale)


def empty_batch(samples: Samples) -> Batch:
    return _batch(samples.take(np.arange(0)), 0.0)


def _batch(share: Samples, loss_scale: float) -> Batch:
    ones = np.ones(len(share), np.int32)
    features = share.sparse.values()
    sparse = KeyedJaggedTensor(
        keys=list(share.sparse),
        values=torch.from_numpy(np.concatenate([bags.ids for bags in features], dtype=np.int64)),
        lengths=torch.from_numpy(np.concatenate([ones if b.lengths is None else b.lengths for b in features])),
        stride=len(share),
    )
    return Batch(torch.from_numpy(share.dense), sparse, torch.from_numpy(share.labels), loss_scale)

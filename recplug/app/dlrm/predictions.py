"""A trained model's prediction for each row of a log, in the rows' order."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch import nn

from recplug.app.data.dataset import Samples
from recplug.app.data.log import StreamedLog
from recplug.app.dlrm.batches import as_batch
from recplug.app.dlrm.prediction_file import PREDICTION
from recplug.app.runner.environment import rank_device
from recplug.utils import distributed


def predictions(model: nn.Module, log: StreamedLog, batch_size: int) -> Iterator[list[pa.Table]]:
    """A collective. The ranks take the log's blocks in turn, and rank 0 gets each round's, in order."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    rows_per_forward, block_rows = -(-batch_size // world_size), log.block_rows
    model.eval()
    reads = (log.read_block(index) for index in range(rank, len(block_rows), world_size))
    pending = next(reads, None)
    for first in range(0, len(block_rows), world_size):
        kept, samples = distributed.all_or_none(pending.result if pending else lambda: (None, log.no_samples))
        pending = next(reads, None)  # read while this one is scored
        # Every rank runs as many forwards as the longest block needs, so its last ones may be empty.
        starts = range(0, max(block_rows[first : first + world_size]), rows_per_forward)
        scores = _scores(model, (samples.take(slice(start, start + rows_per_forward)) for start in starts))
        own = None if kept is None else pa.table(kept | {PREDICTION: scores})
        tables: list[pa.Table | None] = [None] * world_size if rank == 0 else []
        dist.gather_object(own, tables or None)
        yield [table for table in tables if table is not None]


@torch.no_grad()
def _scores(model: nn.Module, parts: Iterator[Samples]) -> np.ndarray:
    """In float64, so that different logits stay different: in float32, the sigmoid of any over 17 is exactly 1."""
    outputs = (model(as_batch(samples, 0.0).to(rank_device()))[1] for samples in parts)
    return torch.cat([logits for _, logits, _ in outputs]).double().sigmoid().cpu().numpy()

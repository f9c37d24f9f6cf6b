"""TorchRec's NE and AUC over a whole evaluation, with every sample counted once."""

import torch
import torch.distributed as dist
from torchrec.metrics.auc import AUCMetric
from torchrec.metrics.ne import NEMetric
from torchrec.metrics.rec_metric import RecTaskInfo

_TASK = "label"


class Scores:
    """The metrics of at most `max_samples` samples, spread over the ranks in any way."""

    def __init__(self, max_samples: int, device: torch.device) -> None:
        world_size = dist.get_world_size()
        arguments = {
            "world_size": world_size,
            "my_rank": dist.get_rank(),
            "batch_size": 1,
            "tasks": [RecTaskInfo(name=_TASK)],
            # TorchRec's AUC exists only over a window, of which each rank gets an equal share. Each share has room
            # for all the samples, and for as many stand-ins for empty batches.
            "window_size": 2 * max_samples * world_size,
            "compute_on_all_ranks": True,
        }
        self._ne = NEMetric(**arguments).to(device)
        self._auc = AUCMetric(**arguments).to(device)

    def update(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        weights = torch.ones_like(labels, dtype=torch.float64)
        if not len(labels):  # TorchRec's metrics cannot take an empty batch, so a sample of weight 0 stands in
            logits, labels, weights = logits.new_zeros(1), labels.new_zeros(1), weights.new_zeros(1)
        # In float32, the sigmoid of a logit over 17 is exactly 1. AUC works in float32, but needs only the order.
        for metric, predictions in ((self._ne, logits.double().sigmoid()), (self._auc, logits)):
            metric.update(predictions={_TASK: predictions}, labels={_TASK: labels}, weights={_TASK: weights})

    def compute(self) -> dict[str, float]:
        """A collective, which gives every rank the values over all ranks."""
        return {
            "ne": self._ne.compute()[f"ne-{_TASK}|lifetime_ne"].item(),
            "auc": self._auc.compute()[f"auc-{_TASK}|window_auc"].item(),
        }

"""NE and AUC over a whole evaluation, with every sample counted once, by its weight."""

import torch
import torch.distributed as dist
from torchrec.metrics.ne import NEMetric
from torchrec.metrics.rec_metric import RecTaskInfo

from recplug.dlrm.auc import Auc

_TASK = "label"
# AUC is counted on the host. Reading waits for the device, so it is done for several batches at once.
_BATCHES_PER_READ = 32


class Scores:
    """The metrics of samples that are spread over the ranks in any way, in batches of at most `batch_size`."""

    def __init__(self, batch_size: int, device: torch.device) -> None:
        world_size = dist.get_world_size()
        tasks = [RecTaskInfo(name=_TASK)]
        window = batch_size * world_size  # unused, but TorchRec wants room for a batch on each rank
        self._ne = NEMetric(world_size, dist.get_rank(), 1, tasks, window_size=window, compute_on_all_ranks=True)
        self._ne.to(device)
        self._auc = Auc()
        self._unread: list[torch.Tensor] = []  # each [3, samples]: logits, labels and weights

    def update(self, logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor) -> None:
        weights = weights.double()
        if not len(labels):  # TorchRec's metrics cannot take an empty batch, so a sample of weight 0 stands in
            logits, labels, weights = logits.new_zeros(1), labels.new_zeros(1), weights.new_zeros(1)
        # In float32, the sigmoid of a logit over 17 is exactly 1. AUC needs only the order.
        predictions = logits.double().sigmoid()
        self._ne.update(predictions={_TASK: predictions}, labels={_TASK: labels}, weights={_TASK: weights})
        self._unread.append(torch.stack([logits.double(), labels.double(), weights]))
        if len(self._unread) == _BATCHES_PER_READ:
            self._read()

    def _read(self) -> None:
        if self._unread:
            self._auc.update(*torch.cat(self._unread, dim=1).cpu().numpy())
            self._unread = []

    def compute(self) -> dict[str, float]:
        """A collective, which gives every rank the values over all ranks."""
        self._read()
        auc = Auc()
        for rank in range(dist.get_world_size()):  # one at a time, so that memory does not grow with the ranks
            theirs = [self._auc]
            dist.broadcast_object_list(theirs, rank)
            auc.merge(theirs[0])
        return {"ne": self._ne.compute()[f"ne-{_TASK}|lifetime_ne"].item(), "auc": auc.compute()}

"""The scores of a whole evaluation, with every sample counted once, by its weight."""

import math

import torch
import torch.distributed as dist
from torch.nn.functional import binary_cross_entropy_with_logits

from recplug.dlrm.auc import Auc

# Scores are counted on the host. Reading waits for the device, so it is done for several batches at once.
_BATCHES_PER_READ = 32


class Scores:
    """The metrics of samples that are spread over the ranks in any way.

    TorchRec's NE takes probabilities, and clamps them. Here it comes from the logits, so it agrees with the loss.
    """

    def __init__(self) -> None:
        self._auc = Auc()
        self._sums = torch.zeros(5, dtype=torch.float64)  # by weight: loss, prediction, label and 1; then the count
        self._unread: list[torch.Tensor] = []  # each [3, samples]: logits, labels and weights

    def update(self, logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor) -> None:
        self._unread.append(torch.stack([logits, labels, weights]))
        if len(self._unread) == _BATCHES_PER_READ:
            self._read()

    def _read(self) -> None:
        if self._unread:
            logits, labels, weights = columns = torch.cat(self._unread, dim=1).cpu().double()
            losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
            self._sums[:4] += torch.stack([losses, logits.sigmoid(), labels, torch.ones_like(labels)]) @ weights
            self._sums[4] += len(labels)
            self._auc.update(*columns.numpy())
            self._unread = []

    def compute(self) -> dict[str, float]:
        """A collective, which gives every rank the values over all ranks. Both labels have to have weight."""
        self._read()
        auc, sums = Auc(), torch.zeros_like(self._sums)
        for rank in range(dist.get_world_size()):  # one at a time, so that memory does not grow with the ranks
            theirs = [(self._auc, self._sums.tolist())]
            dist.broadcast_object_list(theirs, rank)
            auc.merge(theirs[0][0])
            sums += sums.new_tensor(theirs[0][1])
        loss, predicted, positive, weight, count = sums.tolist()
        entropy = -sum(each * math.log(each / weight) for each in (positive, weight - positive) if each > 0)
        return {
            "loss": loss / weight,
            "ne": loss / entropy,
            "auc": auc.compute(),
            "calibration": predicted / positive,
            "eval_samples": count,
        }

"""Each label's NE, AUC and grouped AUC, over samples that are spread over the ranks in any way."""

import math

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import binary_cross_entropy_with_logits

from recplug.app.data.dataset import NO_GROUP
from recplug.app.dlrm.batches import Batch
from recplug.app.dlrm.config import Job
from recplug.app.dlrm.outputs import LabelScores
from recplug.app.runner.environment import rank_device
from recplug.errors import ConfigError
from recplug.planning.costs import gigabytes
from recplug.planning.memory import even_share_bytes, gather_limits

_MAX_BINS = 1 << 18
# Scores are counted on the host. Reading waits for the device, so it is done for several batches at once.
_BATCHES_PER_READ = 32
_GROUPED_BYTES, _GROUPED_BYTES_A_LABEL = 120, 40  # that a sample takes at the peak, for the grouped AUC


class Scores:
    """Each sample counts once, by its weight.

    TorchRec's NE takes probabilities, and clamps them. Here it comes from the logits, so it agrees with the loss.
    """

    def __init__(self, labels: int = 1, grouped: bool = False) -> None:
        self._aucs = [Auc() for _ in range(labels)]
        self._grouped = GroupedAuc(labels) if grouped else None
        self._sums = torch.zeros(5, labels, dtype=torch.float64)  # by weight: loss, prediction, label and 1; the count
        self._unread: list[torch.Tensor] = []  # each [3, samples, labels]: logits, labels and weights
        self._unread_groups: list[np.ndarray] = []

    def update(self, logits: torch.Tensor, batch: Batch) -> None:
        self._unread.append(torch.stack([logits, batch.labels, batch.label_weights]))
        self._unread_groups += [] if batch.groups is None else [batch.groups]
        if len(self._unread) == _BATCHES_PER_READ:
            self._read()

    def _read(self) -> None:
        if not self._unread:
            return
        columns = torch.cat(self._unread, dim=1).cpu()
        self._sums[4] += (~columns[1].isnan()).sum(0)
        columns[1].nan_to_num_()
        logits, labels, weights = columns.double()
        losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
        self._sums[:4] += (torch.stack([losses, logits.sigmoid(), labels, torch.ones_like(labels)]) * weights).sum(1)
        for auc, own in zip(self._aucs, columns.double().unbind(2), strict=True):
            auc.update(*own.numpy())
        if self._grouped:
            self._grouped.update(np.concatenate(self._unread_groups), columns.transpose(0, 1).numpy())
        self._unread, self._unread_groups = [], []

    def compute(self) -> list[LabelScores]:
        """A collective, which gives every rank the values over all ranks. Each label needs weight on 0 and on 1."""
        self._read()
        aucs, sums = [Auc() for _ in self._aucs], torch.zeros_like(self._sums)
        for rank in range(dist.get_world_size()):  # one at a time, so that memory does not grow with the ranks
            theirs = [(self._aucs, self._sums.tolist())]
            dist.broadcast_object_list(theirs, rank)
            for auc, part in zip(aucs, theirs[0][0], strict=True):
                auc.merge(part)
            sums += sums.new_tensor(theirs[0][1])
        grouped = self._grouped.compute() if self._grouped else [None] * len(aucs)
        found = []
        for (loss, predicted, positive, weight, count), auc, gauc in zip(sums.T.tolist(), aucs, grouped, strict=True):
            entropy = -sum(each * math.log(each / weight) for each in (positive, weight - positive) if each > 0)
            found.append(
                LabelScores(loss / weight, loss / entropy, auc.compute(), gauc, predicted / positive, int(count))
            )
        return found


class Auc:
    """The area under the ROC curve, in bounded memory. TorchRec's AUC keeps every prediction, on every rank.

    It holds the weight of each label at each distinct score. Past `_MAX_BINS` distinct scores, it drops as few of
    their last bits as bring them back under it. Samples that share a score count as half in order.
    """

    def __init__(self) -> None:
        self._keys, self._weights, self._dropped_bits = np.empty(0, np.int32), np.empty((2, 0)), 0
        self._pending: list[tuple[np.ndarray, np.ndarray]] = []
        self._pending_count = 0

    def update(self, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        bits = (scores.astype(np.float32) + np.float32(0)).view(np.int32)  # adding 0 turns -0.0 into 0.0
        keys = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits)  # integers in the order of the floats
        self._add(keys >> self._dropped_bits, np.stack([weights * (1 - labels), weights * labels]))

    def merge(self, other: "Auc") -> None:
        keys, weights, dropped_bits = other.bins()
        self._settle(at_least=dropped_bits)
        self._add(keys >> (self._dropped_bits - dropped_bits), weights)

    def bins(self) -> tuple[np.ndarray, np.ndarray, int]:
        """The distinct scores' keys in order, each label's weight at them, and how many bits the keys have lost."""
        self._settle()
        return self._keys, self._weights, self._dropped_bits

    def compute(self) -> float:
        _, (negative, positive), _ = self.bins()
        return float(positive @ (np.cumsum(negative) - negative / 2) / (positive.sum() * negative.sum()))

    def _add(self, keys: np.ndarray, weights: np.ndarray) -> None:
        self._pending.append((keys, weights))
        self._pending_count += len(keys)
        if self._pending_count >= _MAX_BINS // 4:
            self._settle()

    def _settle(self, at_least: int = 0) -> None:
        keys = np.concatenate([self._keys, *(keys for keys, _ in self._pending)])
        weights = np.concatenate([self._weights, *(weights for _, weights in self._pending)], axis=1)
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        while self._dropped_bits < at_least or np.count_nonzero(keys[1:] != keys[:-1]) >= _MAX_BINS:
            keys >>= 1
            self._dropped_bits += 1
        self._keys, firsts = np.unique(keys, return_index=True)
        self._weights = np.add.reduceat(weights[:, order], firsts, axis=1) if len(keys) else weights
        self._pending, self._pending_count = [], 0


class GroupedAuc:
    """The mean of the groups' exact AUCs, by their weight, over the groups that have both a 0 and a 1.

    It keeps every sample. At the end, each group's samples meet on the rank that its hash picks.
    """

    def __init__(self, labels: int) -> None:
        self._groups, self._columns = [np.empty(0, np.int64)], [np.empty((0, 3, labels), np.float32)]

    def update(self, groups: np.ndarray, columns: np.ndarray) -> None:
        """`columns` is [samples, 3, labels]: logits, labels and weights."""
        self._groups.append(groups[groups != NO_GROUP])
        self._columns.append(columns[groups != NO_GROUP])

    def compute(self) -> list[float | None]:
        """A collective, which takes the samples. A label has None if none of its groups has both values."""
        groups, columns = self._own_groups()
        sums = torch.tensor(
            [_sum_of_aucs(groups, *own) for own in columns.T], dtype=torch.float64, device=rank_device()
        )
        dist.all_reduce(sums)
        return [total / weight if weight else None for total, weight in sums.tolist()]

    def _own_groups(self) -> list[np.ndarray]:
        arrays: list[np.ndarray] = [np.concatenate(self._groups), np.concatenate(self._columns)]
        del self._groups, self._columns
        owners, device = arrays[0] % dist.get_world_size(), rank_device()
        order, to_each = (
            np.argsort(owners),
            torch.tensor(np.bincount(owners, minlength=dist.get_world_size()), device=device),
        )
        dist.all_to_all_single(from_each := torch.empty_like(to_each), to_each)
        for index in range(len(arrays)):
            sent = torch.from_numpy(arrays[index][order]).to(device)
            arrived = sent.new_empty(int(from_each.sum()), *sent.shape[1:])
            dist.all_to_all_single(arrived, sent, from_each.tolist(), to_each.tolist())
            arrays[index] = arrived.cpu().numpy()
        return arrays


def _sum_of_aucs(
    groups: np.ndarray, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """The sum of the groups' AUCs times their weights, and that of their weights. Equal scores are half in order."""
    if not len(groups):
        return 0.0, 0.0
    order = np.lexsort((scores, groups))
    groups, scores, labels, weights = groups[order], scores[order], labels[order], weights[order]
    starts_group = np.append(True, groups[1:] != groups[:-1])
    ties = np.flatnonzero(starts_group | np.append(True, scores[1:] != scores[:-1]))
    negative, positive = (np.add.reduceat(weights * each, ties, dtype=np.float64) for each in (1 - labels, labels))
    firsts, below = np.flatnonzero(starts_group[ties]), np.cumsum(negative) - negative
    below -= np.repeat(below[firsts], np.diff(firsts, append=len(below)))
    in_order, negative, positive = (
        np.add.reduceat(each, firsts) for each in (positive * (below + negative / 2), negative, positive)
    )
    in_order, negative, positive = (each[negative * positive > 0] for each in (in_order, negative, positive))
    return float(in_order / (negative * positive) @ (negative + positive)), float((negative + positive).sum())


def check_groups_fit(job: Job, samples: int) -> None:
    """A collective, which refuses more held-out samples than the grouped AUC can keep in half of the ranks' memory."""
    if job.metrics.group_by:
        needed = samples * (_GROUPED_BYTES + _GROUPED_BYTES_A_LABEL * len(job.data.labels))
        room = even_share_bytes(gather_limits(rank_device()), on_gpu=False) * dist.get_world_size() // 2
        if needed > room:
            raise ConfigError(
                f"metrics.group_by keeps all {samples:,} held-out samples, in {gigabytes(needed)}, and the ranks can "
                f"spare {gigabytes(room)}; hold fewer out, or add hosts"
            )

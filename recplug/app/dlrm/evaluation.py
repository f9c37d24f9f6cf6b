"""A model on rows that it does not train on: its scores on labelled ones, and its prediction for each."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchrec.metrics.rec_metric import RecComputeMode, RecTaskInfo

from recplug.app.data.dataset import Dataset, EpochSpec, Samples
from recplug.app.data.log import StreamedLog
from recplug.app.dlrm.batches import Batch, as_batch, batches
from recplug.app.dlrm.config import Job
from recplug.app.dlrm.outputs import Evaluation
from recplug.app.dlrm.prediction_file import PREDICTION
from recplug.app.dlrm.step import STEPS_PER_CHECK, Stepper
from recplug.app.runner.environment import rank_device
from recplug.app.runner.errors import JobError
from recplug.metrics.twa import TWAMetric
from recplug.utils import distributed

_MAX_BINS = 1 << 18
# Scores are counted on the host. Reading waits for the device, so it is done for several batches at once.
_BATCHES_PER_READ = 32
_MODES = {"fused": RecComputeMode.FUSED_TASKS_COMPUTATION, "per_task": RecComputeMode.UNFUSED_TASKS_COMPUTATION}


@torch.no_grad()
def evaluate_rows(
    stepper: Stepper,
    job: Job,
    dataset: Dataset,
    rows: range,
    check: Callable[[], object] = lambda: None,
    if_diverged: str = "",
) -> Evaluation:
    """A collective, which calls `check` every few steps. `if_diverged` ends the error for a loss that is not finite."""
    stepper.model.eval()
    scores, averages = Scores(), Averages(job, stepper.device)
    spec = EpochSpec(rows, job.train.batch_size, dist.get_rank(), dist.get_world_size())
    steps = stepper.steps(batches(dataset, spec, job.train.micro_batches), dataset.no_samples)
    for step, (_, logits, batch) in enumerate(itertools.chain.from_iterable(steps), 1):
        if step % STEPS_PER_CHECK == 0:
            check()
        scores.update(logits, batch.labels, batch.weights)
        averages.update(logits, batch)
    values = scores.compute()
    if not math.isfinite(values["loss"]):
        raise JobError(f"the evaluation loss is {values['loss']}{if_diverged}")
    means = averages.compute("lifetime")
    # JSON has no NaN, which is the mean of a task whose weights are all 0.
    twa = {name: None if math.isnan(mean := means[f"twa/{name}"]) else mean for name in job.twa_tasks}
    count = int(values.pop("eval_samples"))
    return Evaluation(**values, twa=twa, eval_samples=count)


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
        scores = _probabilities(model, (samples.take(slice(start, start + rows_per_forward)) for start in starts))
        own = None if kept is None else pa.table(kept | {PREDICTION: scores})
        tables: list[pa.Table | None] = [None] * world_size if rank == 0 else []
        dist.gather_object(own, tables or None)
        yield [table for table in tables if table is not None]


@torch.no_grad()
def _probabilities(model: nn.Module, parts: Iterator[Samples]) -> np.ndarray:
    """In float64, so that different logits stay different: in float32, the sigmoid of any over 17 is exactly 1."""
    outputs = (model(as_batch(samples, 0.0).to(rank_device()))[1] for samples in parts)
    return torch.cat([logits for _, logits, _ in outputs]).double().sigmoid().cpu().numpy()


class Scores:
    """The metrics of samples that are spread over the ranks in any way. Each counts once, by its weight.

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


class Averages:
    """The TWA tasks of a job."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self._tasks = job.twa_tasks
        # A sample that lacks a column's value is left out, by a weight of 0.
        self._weighted = {name for name, task in self._tasks.items() if task.weight or task.tensor in job.data.twa}
        self._metric = None
        if self._tasks:
            tasks = [
                RecTaskInfo(name=name, tensor_name=task.tensor, weighted=name in self._weighted)
                for name, task in self._tasks.items()
            ]
            self._metric = TWAMetric(
                dist.get_world_size(),
                dist.get_rank(),
                1,
                tasks,
                _MODES[job.metrics.mode],
                job.metrics.window,
                compute_on_all_ranks=True,
            ).to(device)

    def update(self, logits: torch.Tensor, batch: Batch) -> None:
        if self._metric is None:
            return
        tensors = {
            **batch.twa,
            "label": batch.labels,
            "weight": batch.weights,
            "prediction": logits.sigmoid(),
            "loss": binary_cross_entropy_with_logits(logits, batch.labels, reduction="none"),
        }
        weights = {}
        for name in self._weighted:
            task = self._tasks[name]
            weights[name] = tensors[task.weight] if task.weight else torch.ones_like(logits)
            for column in batch.twa.keys() & {task.tensor, task.weight}:
                weights[name] = weights[name].masked_fill(batch.twa[column].isnan(), 0)
        self._metric.update(predictions=None, labels=None, weights=weights, required_inputs=tensors)

    def compute(self, span: str) -> dict[str, float]:
        """A collective. `span` is "lifetime" or "window"."""
        values = {} if self._metric is None else self._metric.compute()
        return {f"twa/{name}": values[f"twa-{name}|{span}_twa"].item() for name in self._tasks}

    def state(self) -> dict[str, torch.Tensor]:
        """A collective. The state is over all ranks, so it loads at any world size."""
        if self._metric is None:
            return {}
        self._metric.sync()
        state = dict(self._metric.state_dict())
        self._metric.unsync()
        return state

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        if self._metric is not None:
            self._metric.load_state_dict(state)

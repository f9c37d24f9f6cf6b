"""A model on rows that it does not train on: its scores on labelled ones, and its prediction for each."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchrec.metrics.rec_metric import RecComputeMode, RecTaskInfo

from recplug.app.data.config import LABEL_TENSORS
from recplug.app.data.dataset import Dataset, EpochSpec, Samples
from recplug.app.data.log import StreamedLog
from recplug.app.dlrm.batches import Batch, as_batch, batches
from recplug.app.dlrm.config import Job
from recplug.app.dlrm.outputs import Evaluation
from recplug.app.dlrm.scores import Scores
from recplug.app.dlrm.step import STEPS_PER_CHECK, Stepper
from recplug.app.runner.environment import rank_device
from recplug.app.runner.errors import JobError
from recplug.metrics.twa import TWAMetric
from recplug.utils import distributed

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
    scores, averages = Scores(len(job.data.labels), bool(job.metrics.group_by)), Averages(job, stepper.device)
    spec = EpochSpec(rows, job.train.batch_size, dist.get_rank(), dist.get_world_size())
    steps = stepper.steps(batches(dataset, spec, job.train.micro_batches), dataset.no_samples)
    for step, (_, logits, batch) in enumerate(itertools.chain.from_iterable(steps), 1):
        if step % STEPS_PER_CHECK == 0:
            check()
        scores.update(logits, batch)
        averages.update(logits, batch)
    tasks = dict(zip(job.data.labels, scores.compute(), strict=True))
    if not math.isfinite(loss := sum(each.loss for each in tasks.values())):
        raise JobError(f"the evaluation loss is {loss}{if_diverged}")
    means = averages.compute("lifetime")
    # JSON has no NaN, which is the mean of a task whose weights are all 0.
    twa = {name: None if math.isnan(mean := means[f"twa/{name}"]) else mean for name in job.twa_tasks}
    return Evaluation(tasks, twa, len(rows))


def predictions(model: nn.Module, log: StreamedLog, batch_size: int, names: Sequence[str]) -> Iterator[list[pa.Table]]:
    """A collective. The ranks take the log's blocks in turn, and rank 0 gets each round's, in order.

    `names` are those of the columns with each label's prediction.
    """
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
        own = None if kept is None else pa.table(kept | dict(zip(names, scores.T.copy(), strict=True)))
        tables: list[pa.Table | None] = [None] * world_size if rank == 0 else []
        dist.gather_object(own, tables or None)
        yield [table for table in tables if table is not None]


@torch.no_grad()
def _probabilities(model: nn.Module, parts: Iterator[Samples]) -> np.ndarray:
    """In float64, so that different logits stay different: in float32, the sigmoid of any over 17 is exactly 1."""
    outputs = (model(as_batch(samples, 0.0).to(rank_device()))[1] for samples in parts)
    return torch.cat([logits for _, logits, _ in outputs]).double().sigmoid().cpu().numpy()


class Averages:
    """The TWA tasks of a job."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self._tasks, self._data = job.twa_tasks, job.data
        # A sample that lacks a column's value, or one of several labels, is left out by a weight of 0.
        self._may_lack = {*job.data.twa, *job.data.sample_tensors} - {*LABEL_TENSORS, "weight"}
        self._weighted = {name for name, task in self._tasks.items() if task.weight or task.tensor in self._may_lack}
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
        tensors = {**batch.twa, "weight": batch.weights}
        losses = binary_cross_entropy_with_logits(logits, batch.labels, reduction="none")
        predicted = logits.sigmoid().masked_fill(batch.labels.isnan(), math.nan)
        for kind, columns in {"label": batch.labels, "prediction": predicted, "loss": losses}.items():
            tensors |= zip(self._data.for_each_label(kind), columns.unbind(1), strict=True)
        weights = {}
        for name in self._weighted:
            task = self._tasks[name]
            weights[name] = tensors[task.weight] if task.weight else torch.ones_like(batch.weights)
            for column in self._may_lack & {task.tensor, task.weight}:
                weights[name] = weights[name].masked_fill(tensors[column].isnan(), 0)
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

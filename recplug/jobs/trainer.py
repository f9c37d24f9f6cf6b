"""Passes over the data, through TorchRec's sparse-dist pipeline. Every method is a collective."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recplug.jobs.averages import Averages
from recplug.jobs.batches import batches
from recplug.jobs.config import Job
from recplug.jobs.data.samples import Dataset
from recplug.jobs.errors import JobError
from recplug.jobs.model import build_model
from recplug.jobs.ranks import rank_device
from recplug.jobs.scores import Scores

# Reading a loss waits for the device and for the other ranks, so it is done for several steps at once.
_STEPS_PER_CHECK = 10
_DENSE_OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.Adam}
_LOWER_THE_RATE = "try a lower train.optimizer.lr or sharding.optimizer.lr"


class Trainer:
    def __init__(self, job: Job, dataset: Dataset) -> None:
        self.device = rank_device()
        self.model = build_model(job, dataset)
        self.step = 0
        train_rows, _ = dataset.split(job.data.eval_fraction)
        self.total_steps = job.train.epochs * math.ceil(len(train_rows) / job.train.batch_size)
        self.trained_samples = 0
        self._samples = dataset.samples
        self._metrics = job.metrics
        self._averages = Averages(job.metrics, self.device)
        self._batch_size = job.train.batch_size
        dense = [parameter for _, parameter in in_backward_optimizer_filter(self.model.named_parameters())]
        optimizer = _DENSE_OPTIMIZERS[job.train.optimizer.name](dense, lr=job.train.optimizer.lr)
        if job.train.lr_schedule == "linear":
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / self.total_steps)
            optimizer.register_step_post_hook(lambda *_: schedule.step())
        self._pipeline = TrainPipelineSparseDist(self.model, optimizer, self.device)

    def train(self, rows: np.ndarray) -> Iterator[dict[str, float]]:
        """Trains on the rows in order, and every few steps yields their mean loss, and TWA over its window."""
        self.model.train()
        outputs = self._outputs(rows)
        while steps := list(itertools.islice(outputs, _STEPS_PER_CHECK)):
            losses = torch.stack([loss_sum for loss_sum, _, _ in steps]).tolist()
            *losses, count = self.sum_over_ranks([*losses, sum(len(labels) for _, _, labels in steps)])
            if not (finite := np.isfinite(losses)).all():
                bad = int(np.argmin(finite))
                raise JobError(f"the loss is {losses[bad]} at step {self.step + bad + 1}; {_LOWER_THE_RATE}")
            self.step += len(steps)
            self.trained_samples += int(count)
            for _, logits, labels in steps:
                self._averages.update(logits, labels)
            yield {"loss": sum(losses) / count, **self._averages.compute("window")}

    @torch.no_grad()
    def evaluate(self, rows: np.ndarray) -> tuple[dict[str, float], int]:
        """The metrics on the rows, and the number of samples that the ranks scored."""
        self.model.eval()
        scores, averages = Scores(len(rows), self.device), Averages(self._metrics, self.device)
        loss, count = torch.zeros((), dtype=torch.float64, device=self.device), 0
        for loss_sum, logits, labels in self._outputs(rows):
            scores.update(logits, labels)
            averages.update(logits, labels)
            loss += loss_sum
            count += len(labels)
        total_loss, total_count = self.sum_over_ranks([loss.item(), count])
        if not np.isfinite(total_loss):
            raise JobError(f"the evaluation loss is {total_loss} after step {self.step}; {_LOWER_THE_RATE}")
        return {"loss": total_loss / total_count, **scores.compute(), **averages.compute("lifetime")}, int(total_count)

    def sum_over_ranks(self, values: list[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def _outputs(self, rows: np.ndarray) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        source = batches(self._samples, rows, self._batch_size, dist.get_rank(), dist.get_world_size())
        while True:
            try:
                yield self._pipeline.progress(source)
            except StopIteration:
                return

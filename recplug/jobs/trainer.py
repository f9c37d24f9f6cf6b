"""Passes over the data, through TorchRec's sparse-dist pipeline. Every method is a collective."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, fields
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.optim.optimizers import in_backward_optimizer_filter

import recplug
from recplug.embedding.stats import WireStats
from recplug.jobs.averages import Averages
from recplug.jobs.batches import batches, empty_batch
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
_STATE_VERSION = 1


class Trainer:
    def __init__(self, job: Job, dataset: Dataset) -> None:
        self.device = rank_device()
        self.model = build_model(job, dataset)
        self.step = 0
        train_rows, _ = dataset.split(job.data.eval_fraction)
        self.steps_per_epoch = math.ceil(len(train_rows) / job.train.batch_size)
        self.total_steps = job.train.epochs * self.steps_per_epoch
        self.trained_samples = 0
        self.train_seconds = 0.0
        self._sent_before = [0] * len(fields(WireStats))  # by the starts before this one
        self._job = job
        self._samples = dataset.samples
        self._averages = Averages(job.metrics, self.device)
        dense = [parameter for _, parameter in in_backward_optimizer_filter(self.model.named_parameters())]
        self._optimizer = _DENSE_OPTIMIZERS[job.train.optimizer.name](dense, lr=job.train.optimizer.lr)
        self._pipeline = TrainPipelineSparseDist(self.model, self._optimizer, self.device)

    def train(self, rows: np.ndarray) -> Iterator[dict[str, float]]:
        """Trains on what is left of the epoch with these rows, and every few steps yields their mean loss and TWA."""
        self.model.train()
        outputs = self._outputs(rows, first_step=self.step % self.steps_per_epoch)
        started = time.perf_counter()
        while steps := list(itertools.islice(outputs, _STEPS_PER_CHECK)):
            losses = torch.stack([loss_sum for loss_sum, _, _ in steps]).tolist()
            *losses, count = self.sum_over_ranks([*losses, sum(len(labels) for _, _, labels in steps)])
            if not (finite := np.isfinite(losses)).all():
                bad = int(np.argmin(finite))
                step = self.step - len(steps) + bad + 1
                raise JobError(f"the loss is {losses[bad]} at step {step}; {_LOWER_THE_RATE}")
            self.trained_samples += int(count)
            for _, logits, labels in steps:
                self._averages.update(logits, labels)
            self.train_seconds += time.perf_counter() - started
            yield {"loss": sum(losses) / count, **self._averages.compute("window")}
            started = time.perf_counter()

    @torch.no_grad()
    def evaluate(self, rows: np.ndarray, check: Callable[[], object]) -> tuple[dict[str, float], int]:
        """The metrics on the rows, and the number of samples that the ranks scored. Calls `check` every few steps."""
        self.model.eval()
        scores, averages = Scores(len(rows), self.device), Averages(self._job.metrics, self.device)
        loss, count = torch.zeros((), dtype=torch.float64, device=self.device), 0
        for step, (loss_sum, logits, labels) in enumerate(self._outputs(rows), 1):
            if step % _STEPS_PER_CHECK == 0:
                check()
            scores.update(logits, labels)
            averages.update(logits, labels)
            loss += loss_sum
            count += len(labels)
        total_loss, total_count = self.sum_over_ranks([loss.item(), count])
        if not np.isfinite(total_loss):
            raise JobError(f"the evaluation loss is {total_loss} after step {self.step}; {_LOWER_THE_RATE}")
        return {"loss": total_loss / total_count, **scores.compute(), **averages.compute("lifetime")}, int(total_count)

    def save(self, folder: Path) -> None:
        # The losses so far were finite, but the last update may not have been.
        weights = [each.detach() for each in self.model.parameters() if each.numel()]
        if not all(
            np.isfinite(self.sum_over_ranks([sum(float(bound) for each in weights for bound in each.aminmax())]))
        ):
            raise JobError(f"the weights are not finite after step {self.step}; {_LOWER_THE_RATE}")
        extra: dict[str, object] = {"version": _STATE_VERSION, "step": self.step, "samples": self.trained_samples}
        extra |= {"seconds": self.train_seconds, "sent": astuple(self.sent())}
        try:
            recplug.save_checkpoint(folder, self.model, self._optimizer, extra=extra | {"twa": self._averages.state()})
        except OSError as error:
            raise JobError(str(error)) from None

    def load(self, folder: Path) -> None:
        extra = recplug.load_checkpoint(folder, self.model, self._optimizer)
        if extra.get("version") != _STATE_VERSION:
            raise JobError(f"{folder} has job state of version {extra.get('version')}, not {_STATE_VERSION}")
        self.step, self.trained_samples = extra["step"], extra["samples"]
        self.train_seconds, self._sent_before = extra["seconds"], extra["sent"]
        self._averages.restore(extra["twa"])

    def sent(self) -> WireStats:
        """Over all ranks, and the whole run."""
        own = self.sum_over_ranks(list(astuple(recplug.wire_stats(self.model))))
        return WireStats(*(int(now) + before for now, before in zip(own, self._sent_before, strict=True)))

    def sum_over_ranks(self, values: list[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def _outputs(
        self, rows: np.ndarray, first_step: int = 0
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        train = self._job.train
        own = batches(self._samples, rows, train.batch_size, dist.get_rank(), dist.get_world_size(), first_step)
        source = recplug.in_step(own, lambda: empty_batch(self._samples), look_ahead=_STEPS_PER_CHECK)
        while True:
            if train.lr_schedule == "linear":
                self._optimizer.param_groups[0]["lr"] = train.optimizer.lr * (1 - self.step / self.total_steps)
            try:
                output = self._pipeline.progress(source)
            except StopIteration:
                return
            self.step += self.model.training
            yield output

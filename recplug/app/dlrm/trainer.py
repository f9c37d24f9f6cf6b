"""Passes over the data, through TorchRec's sparse-dist pipeline, and the figures that it reports on the way."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import astuple, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torchrec.optim.optimizers import in_backward_optimizer_filter

import recplug
from recplug.app.data.dataset import Dataset, EpochSpec
from recplug.app.dlrm.batches import Batch, batches
from recplug.app.dlrm.config import Job
from recplug.app.dlrm.evaluation import Averages, evaluate_rows
from recplug.app.dlrm.growth import load_grown
from recplug.app.dlrm.migrations import STATE_VERSION, job_state, lacks_counts_of_steps
from recplug.app.dlrm.model import Output, build_model
from recplug.app.dlrm.outputs import Evaluation, Report
from recplug.app.dlrm.step import STEPS_PER_CHECK, Stepper
from recplug.app.dlrm.trained import TrainedRun
from recplug.app.runner.environment import rank_device
from recplug.app.runner.errors import JobError
from recplug.checkpoint.load import load
from recplug.checkpoint.save import save, snapshot_bytes
from recplug.checkpoint.store import Location
from recplug.collisions.slots import managed_tables
from recplug.embedding.stats import CollisionStats, WireStats
from recplug.embedding.whole_model import collections_of
from recplug.planning.memory import fits_in_free_memory
from recplug.utils import distributed
from recplug.utils.profiling import WAITS_FOR_RANKS, waited

_DENSE_OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.Adam}
_RECENT_REPORTS = 5
_LOWER_THE_RATE = "try a lower train.optimizer.lr or sharding.optimizer.lr"


class Trainer:
    """A job's model, optimizers and place in the data. Every method is a collective."""

    def __init__(self, job: Job, dataset: Dataset) -> None:
        self.device = rank_device()
        self.model = build_model(job, dataset)
        self.step = 0
        self._train_rows, _ = dataset.split(job.data.eval_fraction)
        self.steps_per_epoch = math.ceil(len(self._train_rows) / job.train.batch_size)
        self.total_steps = job.train.epochs * self.steps_per_epoch
        self._stretches = self.steps_per_epoch, job.train.eval_every or self.steps_per_epoch
        self._batches: Iterator[Batch] | None = None  # what is left of the epoch
        self.trained_samples = 0
        self.train_seconds = 0.0
        self.recent: list[tuple[float, float]] = []  # the loss and the calibration of the latest reports
        self._sent_before = [0] * len(fields(WireStats))  # by the starts before this one
        self._evicted_before = dict.fromkeys(dataset.managed, 0)  # likewise
        self._job = job
        self._dataset = dataset
        self.held_out = dataset.held_out(job.data.eval_fraction)[0].stats.checksum
        self._averages = Averages(job, self.device)
        dense = [parameter for _, parameter in in_backward_optimizer_filter(self.model.named_parameters())]
        self._optimizer = _DENSE_OPTIMIZERS[job.train.optimizer.name](dense, lr=job.train.optimizer.lr)
        self._last_rate = job.train.optimizer.lr  # that of the latest step
        self._stepper = Stepper(self.model, job.train, self.model.fused_optimizer, self._optimizer)
        self.sum_over_ranks = self._stepper.sum_over_ranks
        self.watch = Watch(self._stepper)
        # A checkpoint stores this. A run that resumes there sends all the rest again, such as an evaluation.
        self._sent_by_steps = recplug.wire_stats(self.model)

    def train(self) -> Iterator[Report]:
        """Trains up to the next evaluation, and reports every few steps."""
        self.model.train()
        outputs = self._steps()
        self.watch.resume()
        while steps := list(itertools.islice(outputs, STEPS_PER_CHECK)):
            parts = [part for step in steps for part in step]
            losses = torch.stack([loss_sum for loss_sum, _, _ in parts]).view(len(steps), -1).sum(dim=1).tolist()
            weights = torch.cat([batch.label_weights for _, _, batch in parts]).double()
            own = [*losses, len(weights), weights.sum().item()]
            sums = self.sum_over_ranks([*own, *self.watch.own_figures(parts)])
            *losses, count, weight = sums[: len(own)]
            if not (finite := np.isfinite(losses)).all():
                bad = int(np.argmin(finite))
                step = self.step - len(steps) + bad + 1
                raise JobError(f"the loss is {losses[bad]} at step {step}; {_LOWER_THE_RATE}")
            self.trained_samples += int(count)
            self._sent_by_steps = self._stepper.sent_by_steps()
            for _, logits, batch in parts:
                self._averages.update(logits, batch)
            self.train_seconds += (seconds := self.watch.pause())
            values = {"loss": sum(losses) / weight if weight else math.nan, **self._averages.compute("window")}
            watched = self.watch.of_steps(sums[len(own) :], len(steps), self._last_rate)
            self.recent = [*self.recent, (values["loss"], watched["calibration"])][-_RECENT_REPORTS:]
            yield Report(
                "train", self.step, self.total_steps, values, {"samples_per_second": count / seconds} | watched
            )
            self.watch.resume()

    @property
    def is_between_stretches(self) -> bool:
        """Whether this step is one that `train` ends at."""
        return any(self.step and self.step % every == 0 for every in self._stretches)

    def evaluations_since(self, step: int) -> int:
        """Those after `step`, up to and with this one."""
        first, second = self._stretches
        multiples = [self.step // every - step // every for every in (first, second, math.lcm(first, second))]
        return multiples[0] + multiples[1] - multiples[2]

    def evaluate(self, check: Callable[[], object]) -> Evaluation | None:
        """The scores on the held-out rows, if there are any. Calls `check` every few steps."""
        dataset, rows = self._dataset.held_out(self._job.data.eval_fraction)
        if_diverged = f" after step {self.step}; {_LOWER_THE_RATE}"
        return evaluate_rows(self._stepper, self._job, dataset, rows, check, if_diverged) if rows else None

    def save(self, folder: Location, may_overlap: bool = False) -> Future[None] | None:
        """Gives a future if the write goes on in the background, as it does if it `may_overlap` and there is room."""
        # The losses so far were finite, but the last update may not have been.
        weights = [each.detach() for each in self.model.parameters() if each.numel()]
        if not all(
            np.isfinite(self.sum_over_ranks([sum(float(bound) for each in weights for bound in each.aminmax())]))
        ):
            raise JobError(f"the weights are not finite after step {self.step}; {_LOWER_THE_RATE}")
        extra: dict[str, object] = {"version": STATE_VERSION, "step": self.step, "samples": self.trained_samples}
        extra |= {"seconds": self.train_seconds, "sent": astuple(self._in_all(self._sent_by_steps))}
        extra["evictions"] = {name: stats.evictions for name, stats in self.managed_tables().items()}
        extra["micro_batches"] = self._job.train.micro_batches
        extra["twa"], extra["recent"] = self._averages.state(), self.recent
        asynchronous = may_overlap and fits_in_free_memory(snapshot_bytes(self.model, self._optimizer))
        try:
            return save(folder, self.model, self._optimizer, extra, asynchronous)
        except OSError as error:
            raise JobError(str(error)) from None

    def load(self, folder: Location) -> None:
        extra = self._migrated(load(folder, self.model, self._optimizer), folder)
        self.step, self.trained_samples = extra["step"], extra["samples"]
        self.train_seconds, sent = extra["seconds"], extra["sent"]
        self._evicted_before, self.recent = extra["evictions"], extra["recent"]
        self._averages.restore(extra["twa"])
        self._stepper.settle_ddp(self._optimizer.param_groups[0]["params"], self._dataset.no_samples, self.step)
        self._sent_by_steps = recplug.wire_stats(self.model)  # in settling DDP, which an unbroken run does not
        settling = self.sum_over_ranks(list(astuple(self._sent_by_steps)))
        self._sent_before = [saved - int(since) for saved, since in zip(sent, settling, strict=True)]

    def start_from(self, run: TrainedRun) -> None:
        """Takes another run's weights and optimizer state, and keeps this job's rates and place in the data."""
        self._migrated(
            load_grown(run, self._job, list(self._dataset.table_rows), self.model, self._optimizer), run.checkpoint
        )

    def _migrated(self, saved: dict[str, Any], folder: Location) -> dict[str, Any]:
        """The job's state from a checkpoint's `extra`, once the model has been given what depends on that."""
        extra = job_state(saved, folder)
        if distributed.on_rank_0(lambda: lacks_counts_of_steps(folder)):
            self.model.fused_optimizer.set_optimizer_step(extra["step"])
        if extra["micro_batches"] not in (None, parts := self._job.train.micro_batches):
            for table in managed_tables(self.model):
                table.module.rescale_ages(extra["micro_batches"], parts)
        return extra

    def sent(self) -> WireStats:
        """Over all ranks, and the whole run."""
        return self._in_all(recplug.wire_stats(self.model))

    def _in_all(self, own: WireStats) -> WireStats:
        sums = self.sum_over_ranks(list(astuple(own)))
        return WireStats(*(int(now) + before for now, before in zip(sums, self._sent_before, strict=True)))

    def managed_tables(self) -> dict[str, CollisionStats]:
        """With the evictions of the whole run."""
        return {
            name: replace(stats, evictions=stats.evictions + self._evicted_before[name])
            for name, stats in recplug.collision_stats(self.model).items()
        }

    def _steps(self) -> Iterator[list[Output]]:
        """Those up to the next evaluation. The pipeline is empty after them, but the epoch's reader keeps its place."""
        train, (epoch, first_step) = self._job.train, divmod(self.step, self.steps_per_epoch)
        if self._batches is None or not first_step:
            ranks = dist.get_rank(), dist.get_world_size()
            spec = EpochSpec(self._train_rows, train.batch_size, *ranks, (train.seed, epoch), first_step)
            self._batches = batches(self._dataset, spec, train.micro_batches)
        count = min(every - self.step % every for every in self._stretches)
        self._set_rate()
        own = itertools.islice(self._batches, count * train.micro_batches)
        for outputs in self._stepper.steps(own, self._dataset.no_samples):
            self.step += 1
            self._last_rate = self._optimizer.param_groups[0]["lr"]
            self._set_rate()
            yield outputs

    def _set_rate(self) -> None:
        if self._job.train.lr_schedule == "linear":
            self._optimizer.param_groups[0]["lr"] = self._job.train.optimizer.lr * (1 - self.step / self.total_steps)


class Watch:
    """What a job reports beside its scores: speed, waits, traffic, rates and calibration. docs/jobs.md defines each.

    Its clocks run from `resume` to `pause`, so that evaluations and checkpoints are in none of the times.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._resumed_at = self._clocks()
        self._unreported = np.zeros(3)  # seconds, in the order of `_clocks`
        self._counted = np.zeros(2)  # wire bytes and bad ids

    def resume(self) -> None:
        self._resumed_at = self._clocks()

    def pause(self) -> float:
        """Returns the seconds since `resume`."""
        passed = self._clocks() - self._resumed_at
        self._unreported += passed
        return float(passed[0])

    def own_figures(self, outputs: list[Output]) -> list[float]:
        """This rank's part of the figures since the last call. `of_steps` takes their sums over the ranks."""
        weights = torch.cat([batch.label_weights for _, _, batch in outputs]).double().flatten()
        labels = torch.cat([batch.labels for _, _, batch in outputs]).double().nan_to_num().flatten()
        predictions = torch.cat([logits for _, logits, _ in outputs]).double().sigmoid().flatten()
        predicted, positive = torch.stack([weights @ predictions, weights @ labels]).tolist()
        passed = self._clocks() - self._resumed_at
        # What the clocks add from here on, such as the wait for these sums, is left for the next report.
        (seconds, *waits), self._unreported = self._unreported + passed, -passed
        shares = np.zeros((dist.get_world_size(), 2))  # a row for each rank, so that the sum gathers them
        shares[dist.get_rank()] = np.divide(waits, seconds)
        return [predicted, positive, *self._new_counts(), *shares.ravel().tolist()]

    def of_steps(self, sums: list[float], steps: int, dense_rate: float) -> dict[str, float]:
        """The first call is a collective."""
        predicted, positive, wire_bytes, bad_ids, *shares = sums
        for_data, for_ranks = shares[::2], shares[1::2]
        figures = {"waiting/data": sum(for_data) / len(for_data), "waiting/data_max": max(for_data)}
        if self._stepper.device.type == "cpu":  # a GPU's host does not block in a collective
            figures |= {"waiting/ranks": sum(for_ranks) / len(for_ranks), "waiting/ranks_min": min(for_ranks)}
        return figures | {
            "wire_bytes_per_step": wire_bytes / steps,
            "bad_ids": bad_ids,
            "calibration": predicted / positive if positive else math.nan,
            "lr/dense": dense_rate,
            **self._table_rates,
        }

    def of_evaluation(self) -> dict[str, float]:
        """A collective, for the evaluation that has just ended."""
        return dict(zip(("wire_bytes", "bad_ids"), self._stepper.sum_over_ranks(self._new_counts()), strict=True))

    def _clocks(self) -> np.ndarray:
        return np.array([time.perf_counter(), waited["wait_data"], sum(waited[name] for name in WAITS_FOR_RANKS)])

    def _new_counts(self) -> list[float]:
        model, before = self._stepper.model, self._counted
        self._counted = np.array([recplug.wire_stats(model).wire_bytes, sum(recplug.bad_id_counts(model).values())])
        return (self._counted - before).tolist()

    @cached_property
    def _table_rates(self) -> dict[str, float]:
        """A rank has the optimizers of its own shards only. A job never changes their rates, so they are read once."""
        own = {
            table.name: float(optimizer.param_groups[0]["lr"])
            for collection in collections_of(self._stepper.model)
            for optimizer in collection.optimizers
            for table in optimizer.tbe.tables
            if optimizer.has_state  # or else it is frozen, or `external`, and steps with the dense layers
        }
        rates = {name: rate for each in distributed.gather(own) for name, rate in each.items()}
        if len(distinct := set(rates.values())) == 1:
            return {"lr/tables": distinct.pop()}
        return {f"lr/tables/{name}": rate for name, rate in sorted(rates.items())}

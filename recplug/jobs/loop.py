"""A whole job on one rank: train and evaluate each epoch, log, and write the summary."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch.distributed as dist
from torch.utils.tensorboard import SummaryWriter

import recplug
from recplug.jobs.config import Job
from recplug.jobs.data.samples import Dataset
from recplug.jobs.outputs import SUMMARY_FILE, Report, Summary, write_summary
from recplug.jobs.trainer import Trainer


def run_job(job: Job, dataset: Dataset, out: Path, show: Callable[[Report], None] | None = None) -> Summary:
    """Runs on every rank of the current process group. Only rank 0 writes to `out` and calls `show`."""
    trainer = Trainer(job, dataset)
    train_rows, eval_rows = dataset.split(job.data.eval_fraction)
    train_seconds = 0.0
    with _reporter(out, show) as report:
        for epoch in range(job.train.epochs):
            started = time.perf_counter()
            for values in trainer.train(epoch_order(train_rows, job.train.seed, epoch)):
                report(Report("train", trainer.step, trainer.total_steps, values))
            train_seconds += time.perf_counter() - started
            metrics, eval_samples = trainer.evaluate(eval_rows)
            report(Report("eval", trainer.step, trainer.total_steps, metrics))

    stats = recplug.wire_stats(trainer.model)
    sent = trainer.sum_over_ranks([stats.wire_bytes, stats.fp32_wire_bytes, stats.id_bytes, stats.int64_id_bytes])
    wire_bytes, fp32_wire_bytes, id_bytes, int64_id_bytes = map(int, sent)
    summary = Summary(
        ne=metrics["ne"],
        auc=metrics["auc"],
        # JSON has no NaN, which is the mean of a task whose weights are all 0.
        twa={name: None if math.isnan(mean := metrics[f"twa/{name}"]) else mean for name in job.metrics.twa},
        train_samples=trainer.trained_samples,
        eval_samples=eval_samples,
        samples_per_second=trainer.trained_samples / train_seconds,
        wire_bytes=wire_bytes,
        fp32_wire_bytes=fp32_wire_bytes,
        id_bytes=id_bytes,
        int64_id_bytes=int64_id_bytes,
        world_size=dist.get_world_size(),
        device=trainer.device.type,
        data=dataset.description,
        job=job.model_dump(mode="json"),
    )
    if dist.get_rank() == 0:
        write_summary(asdict(summary), out)
    return summary


def epoch_order(rows: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch,))).permutation(rows)


@contextmanager
def _reporter(out: Path, show: Callable[[Report], None] | None) -> Iterator[Callable[[Report], None]]:
    if dist.get_rank() != 0:
        yield lambda report: None
        return
    # An earlier run in this folder must not pass for this one: its summary goes, and `purge_step` hides its curves.
    (out / SUMMARY_FILE).unlink(missing_ok=True)
    with SummaryWriter(str(out.absolute() / "tensorboard"), purge_step=0) as writer:

        def publish(report: Report) -> None:
            for name, value in report.values.items():
                writer.add_scalar(f"{report.phase}/{name}", value, report.step)
            if show:
                show(report)

        yield publish

"""A whole job on one rank: resume, train and evaluate, save, log to TensorBoard, and write the summary."""

import gc
import logging
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Self

import torch.distributed as dist
from tensorboard.compat.proto import summary_pb2  # type: ignore[import-untyped]
from torch.utils.tensorboard import SummaryWriter

from recplug.app.data.dataset import Dataset
from recplug.app.dlrm import run_folder
from recplug.app.dlrm.advice import notes_on
from recplug.app.dlrm.config import Job
from recplug.app.dlrm.evaluation import evaluate_rows
from recplug.app.dlrm.model import load_model
from recplug.app.dlrm.outputs import SUMMARY_FILE, Best, Evaluation, Report, Summary, write_json
from recplug.app.dlrm.step import Stepper
from recplug.app.dlrm.trained import TrainedRun
from recplug.app.dlrm.trainer import Trainer
from recplug.app.runner.errors import JobError, Stopped, stop_requests
from recplug.checkpoint.lock import WriterLock
from recplug.checkpoint.store import Location, Url, write_whole
from recplug.utils import distributed

logger = logging.getLogger("recplug")

_SECONDS_BETWEEN_UPLOADS = 30


def run_job(
    job: Job,
    dataset: Dataset,
    out: Location,
    show: Callable[[Report], None] | None = None,
    lock: WriterLock | None = None,
    init_from: TrainedRun | None = None,
) -> Summary:
    """Runs on every rank of the current process group. Only rank 0 calls `show`, and holds the `lock` on `out`."""
    best = _stored_best(job, dataset, out)
    trainer = Trainer(job, dataset)
    if saved := distributed.on_rank_0(lambda: run_folder.checkpoints(out)):
        trainer.load(saved[-1])
    elif init_from:
        trainer.start_from(init_from)
    with (
        _reporter(out, show, trainer.step) as report,
        stop_requests() as signals,
        _Checkpoints(job, trainer, out, signals, lock, best) as checkpoints,
    ):
        if saved:
            report(Report("resumed", trainer.step, trainer.total_steps, {}))
        last = None
        while True:
            # A run that stopped at the end of a stretch has yet to evaluate it.
            if trainer.is_between_stretches and (scores := trainer.evaluate(checkpoints.check)):
                last = Report("eval", trainer.step, trainer.total_steps, scores.values(), trainer.watch.of_evaluation())
                report(last)
                checkpoints.check(scores)
            if trainer.step >= trainer.total_steps or (last and checkpoints.is_out_of_patience):
                break
            for progress in trainer.train():
                report(progress)
                checkpoints.check()

    best, sent, recent = checkpoints.best, trainer.sent(), trainer.recent
    summary = Summary(
        step=best.step if best else trainer.step,
        last_step=trainer.step,
        scores=best.scores if best else Evaluation({}, dict.fromkeys(job.twa_tasks), 0),
        notes=distributed.on_rank_0(lambda: notes_on(job, dataset, best, last, recent)) if best and last else [],
        train_samples=trainer.trained_samples,
        samples_per_second=trainer.trained_samples / trainer.train_seconds,
        **asdict(sent),
        total_bytes=sent.total_bytes,
        world_size=dist.get_world_size(),
        device=trainer.device.type,
        data=dataset.description,
        job=job.model_dump(mode="json"),
        managed_tables={name: asdict(stats) for name, stats in trainer.managed_tables().items()},
    )
    distributed.on_rank_0(lambda: write_json(summary.content(), out / SUMMARY_FILE))
    return summary


def _stored_best(job: Job, dataset: Dataset, out: Location) -> Best | None:
    """If the held-out rows have changed since, that checkpoint is evaluated on the new ones."""
    best = distributed.on_rank_0(lambda: run_folder.read_best(out))
    held_out, rows = dataset.held_out(job.data.eval_fraction)
    if best is None or best.held_out == held_out.stats.checksum:
        return best
    if not rows:
        return None
    stepper = Stepper(load_model(job, dataset, run_folder.checkpoint_at(out, best.step)), job.train)
    scores = evaluate_rows(stepper, job, held_out, rows)
    del stepper
    gc.collect()  # its tables, before the trainer has its own
    return Best(best.step, scores, held_out.stats.checksum)


class _Checkpoints:
    """Saves the checkpoints that are due and that of the best evaluation, and removes the others."""

    def __init__(
        self, job: Job, trainer: Trainer, out: Location, signals: list[int], lock: WriterLock | None, best: Best | None
    ) -> None:
        self._train, self._trainer, self._out, self._signals, self._lock = job.train, trainer, out, signals, lock
        self._saved_step = trainer.step
        self._writing: futures.Future[None] | None = None
        self.best = best

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, JobError):  # which every rank raises, so they can still wait together
            self._wait()

    @property
    def is_out_of_patience(self) -> bool:
        """Right after an evaluation. It goes by the steps, so a resumed run stops where an unbroken one does."""
        patience = self._train.patience
        return bool(patience and self.best and self._trainer.evaluations_since(self.best.step) >= patience)

    def check(self, scores: Evaluation | None = None) -> None:
        """Saves if a checkpoint is due or this step's `scores` are the best, and stops if any rank has had a signal."""
        trainer, every, best = self._trainer, self._train.checkpoint_every, self.best
        if scores and (not best or best.step == trainer.step or scores.ne < best.scores.ne):
            best = Best(trainer.step, scores, trainer.held_out)
        stopping, still_writing = trainer.sum_over_ranks([len(self._signals), self._is_writing()])
        if not still_writing:
            self._wait()
        path = run_folder.checkpoint_at(self._out, trainer.step)
        is_better = best is not self.best
        ends = stopping or trainer.step == trainer.total_steps or (scores and self.is_out_of_patience)
        due = every and (ends or is_better or trainer.step // every > self._saved_step // every)
        if saves := due and trainer.step != self._saved_step:
            self._wait()
            distributed.on_rank_0(self._check_lock)
            self._writing = trainer.save(path, may_overlap=not stopping)
            self._saved_step = trainer.step
        self.best = best  # only now, since the wait for an earlier save records the best
        if every and (saves or scores) and not self._writing:
            self._drop_old()
        if stopping:
            name = signal.Signals(max(each for own in distributed.gather(self._signals) for each in own)).name
            saved = f", which is saved in {path}; run it again with --out {self._out} to resume" if every else ""
            raise Stopped(f"stopped by {name} at step {trainer.step}{saved}")

    def _is_writing(self, after_seconds: float = 0) -> bool:
        return bool(self._writing and futures.wait([self._writing], after_seconds).not_done)

    def _wait(self) -> None:
        """Sees the background save through. The ranks meet in short turns, so that a dead or frozen one is noticed."""
        if not self._writing:
            return
        while any(self._trainer.sum_over_ranks([self._is_writing(after_seconds=0.25)])):
            pass
        written, self._writing = self._writing, None
        try:
            distributed.all_or_none(written.result)
        except OSError as error:
            raise JobError(str(error)) from None
        self._drop_old()

    def _drop_old(self) -> None:
        def drop() -> None:
            self._check_lock()
            run_folder.drop_old_checkpoints(self._out, self._train.keep_checkpoints, self.best)

        distributed.on_rank_0(drop)

    def _check_lock(self) -> None:
        if self._lock:
            self._lock.check()


@contextmanager
def _reporter(out: Location, show: Callable[[Report], None] | None, step: int) -> Iterator[Callable[[Report], None]]:
    if dist.get_rank() != 0:
        yield lambda report: None
        return
    (out / SUMMARY_FILE).unlink(missing_ok=True)  # an earlier attempt must not pass for this one
    with _curves(out / run_folder.CURVES, step + 1) as log:

        def publish(report: Report) -> None:
            log(report)
            if show:
                show(report)

        yield publish


@contextmanager
def _curves(folder: Location, first_step: int) -> Iterator[Callable[[Report], None]]:
    """Gives a function that logs a report. What an earlier attempt logged from `first_step` on is hidden."""
    if isinstance(folder, Path):
        with SummaryWriter(str(folder.absolute()), purge_step=first_step) as writer:
            yield lambda report: _log(writer, report)
        return
    # An object cannot be appended to, so the log is written locally, and uploaded whole from time to time.
    with tempfile.TemporaryDirectory(prefix="recplug-") as local, SummaryWriter(local, purge_step=first_step) as writer:
        uploaded_at = time.monotonic()

        def log(report: Report) -> None:
            nonlocal uploaded_at
            _log(writer, report)
            if time.monotonic() - uploaded_at > _SECONDS_BETWEEN_UPLOADS:
                _upload(writer, folder)
                uploaded_at = time.monotonic()

        try:
            yield log
        finally:
            _upload(writer, folder)


def _log(writer: SummaryWriter, report: Report) -> None:
    """As one event, since `add_scalar` for each value would slow a small model's steps."""
    summary = summary_pb2.Summary()
    for name, value in (report.values | report.watched).items():
        summary.value.add(tag=f"{report.phase}/{name}", simple_value=value)
    assert writer.file_writer is not None
    writer.file_writer.add_summary(summary, report.step)


def _upload(writer: SummaryWriter, folder: Url) -> None:
    """A failure does not end the job, whose next upload has all that this one had."""
    writer.flush()
    try:
        folder.mkdir()
        for file in Path(writer.get_logdir()).iterdir():
            write_whole(folder / file.name, file.read_bytes())
    except OSError as error:
        logger.warning("The TensorBoard log in %s is out of date: %s", folder, error)

"""Runs a job on the test ranks."""

import math
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recplug.app.data.sources import load_dataset, open_source, open_validation
from recplug.app.dlrm.batches import Batch
from recplug.app.dlrm.config import DEFAULT_JOB, load_job
from recplug.app.dlrm.loop import run_job
from recplug.app.runner.errors import Stopped
from tests.ranks import on_ranks


def run(job, out):
    source, group_by = open_source(job.data, group_by=job.metrics.group_by), job.metrics.group_by
    return run_job(job, load_dataset(source, validation=open_validation(job.data, source, group_by)), out)


def train(out, world_size, *overrides, config=DEFAULT_JOB, data=None):
    return on_ranks(world_size, run, load_job(config, overrides, data), out)[0]


def stopped_at(job, out, phase="train", step=30):
    """Runs the job on this rank, which gets a SIGTERM at that report."""

    def show(report):
        if (report.phase, report.step) == (phase, step):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Stopped, match=f"stopped by SIGTERM at step {step},"):
        run_job(job, load_dataset(job.data), out, show)


def logged(out, tag):
    """TensorBoard orders files by their names, which fails for attempts that start within one second, as these do."""
    files = sorted((out / "tensorboard").iterdir(), key=lambda file: file.stat().st_mtime_ns)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "events.out.tfevents").write_bytes(b"".join(map(Path.read_bytes, files)))
        return {event.step: event.value for event in EventAccumulator(folder).Reload().Scalars(tag)}


def labelled(labels, weights=None, groups=None):
    """A batch with only what scores read."""
    return Batch(None, None, labels, labels.new_ones(len(labels)) if weights is None else weights, {}, 1.0, groups)


def numpy_scores(logits, labels, weights=None):
    """NE from its definition, and AUC as the share of (positive, negative) pairs that are in order."""
    logits, labels = np.asarray(logits, np.float64), np.asarray(labels, bool)
    weights = np.ones(len(labels)) if weights is None else np.asarray(weights, np.float64)
    rate = np.average(labels, weights=weights)
    entropy = -rate * math.log(rate) - (1 - rate) * math.log(1 - rate)
    return {
        "ne": np.average(np.logaddexp(0, np.where(labels, -logits, logits)), weights=weights) / entropy,
        "auc": np.average(
            np.sign(logits[labels, None] - logits[~labels]) / 2 + 0.5,
            weights=np.outer(weights[labels], weights[~labels]),
        ),
    }


def epoch_order(rows, seed, epoch):
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch,))).permutation(rows)

"""A small job in a process of its own, for tests that act on it while it runs."""

import time
from pathlib import Path

from recplug.app.dlrm import run_folder
from tests.app.cli.forked import command, forked, under_torchrun

JOB = [
    "data.samples=6400",
    "train={epochs: 3, batch_size: 64, lr_schedule: linear, checkpoint_every: 20, keep_checkpoints: 2}",
    "metrics.twa.rate.tensor=label",
]


def started(out, *overrides, torchrun=None):
    """`torchrun` has the options of that launcher, in place of the built-in one."""
    arguments = "train", f"--out={out}", *(f"--set={each}" for each in (*JOB, *overrides))
    return forked(under_torchrun, torchrun, *arguments) if torchrun else forked(command, *arguments)


def after_a_new_checkpoint(job, out):
    """The job's ranks, once it has saved."""
    before = run_folder.checkpoints(out)
    while run_folder.checkpoints(out) == before:
        assert job.process.is_alive(), job.wait()
        time.sleep(0.02)
    return job.ranks()


def failure_of(job, ranks):
    done = job.wait()
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert not any(Path(f"/proc/{pid}").exists() for pid in ranks)
    return done.stdout + done.stderr

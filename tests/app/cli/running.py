"""A small job in a process of its own, for tests that act on it while it runs."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from recplug.app.dlrm import run_folder

JOB = [
    "data.samples=6400",
    "train={epochs: 3, batch_size: 64, lr_schedule: linear, checkpoint_every: 20, keep_checkpoints: 2}",
    "metrics.twa.rate.tensor=label",
]


@contextmanager
def started(out, *overrides, launcher=()):
    command = [sys.executable, *launcher, "-m", "recplug", "train", f"--out={out}"]
    command += [f"--set={each}" for each in (*JOB, *overrides)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment)
    try:
        yield job
    finally:
        if job.poll() is None:
            for pid in (*ranks_of(job), job.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            job.communicate()


def ranks_of(job):
    tasks = Path(f"/proc/{job.pid}/task").glob("*/children")
    children = [int(pid) for task in tasks for pid in task.read_text().split()]
    return sorted(pid for pid in children if b"resource_tracker" not in Path(f"/proc/{pid}/cmdline").read_bytes())


def after_a_new_checkpoint(job, out):
    """The job's ranks, once it has saved."""
    before = run_folder.checkpoints(out)
    while run_folder.checkpoints(out) == before:
        assert job.poll() is None, job.communicate()
        time.sleep(0.02)
    return ranks_of(job)


def failure_of(job, ranks):
    output, errors = job.communicate(timeout=120)
    assert job.returncode == 1 and "Traceback" not in errors, errors
    assert not any(Path(f"/proc/{pid}").exists() for pid in ranks)
    return output + errors

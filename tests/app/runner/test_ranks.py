import os
import signal

import pytest
import torch
import torch.distributed as dist

from recplug import ConfigError, InputError
from recplug.app.runner.errors import JobError
from recplug.app.runner.run import run_on_ranks
from tests.app.cli.forked import forked


def gather(text):
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    return dist.get_rank(), total, text, torch.get_num_threads()


def fail_on_rank_one(how):
    if dist.get_rank() == 1:
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise how("the cause")
    dist.barrier()


def expect_failure(how, error, message):
    with pytest.raises(error, match=message):
        run_on_ranks(fail_on_rank_one, (how,), 2)


@pytest.fixture(autouse=True)
def _on_cpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("these tests start two CPU ranks")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def test_rank_zero_answers():
    handler = signal.getsignal(signal.SIGINT)
    rank, total, text, threads = run_on_ranks(gather, ("$$ ${local_rank}",), 2)
    assert (rank, total.item(), text) == (0, 3, "$$ ${local_rank}")
    assert threads <= max(1, os.cpu_count() // 2)
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        (InputError, InputError, "^the cause$"),
        (KeyError, JobError, r"(?s)^rank 1 failed:\nTraceback.*KeyError: 'the cause'"),
        ("kill", JobError, "^rank 1 was killed by SIGKILL$"),
    ],
)
def test_the_first_failure_is_reported_once(how, error, message):
    with forked(expect_failure, how, error, message) as job:
        done = job.wait()
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


def test_nproc_must_agree_with_a_launcher(monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match="--nproc is 2, but the launcher started 4"):
        run_on_ranks(gather, ("",), 2)

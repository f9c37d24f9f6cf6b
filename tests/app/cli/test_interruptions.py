"""Jobs that are stopped, killed or frozen, and then resumed."""

import os
import re
import signal

import pytest
import torch

import recplug
from recplug.app.data.sources import load_dataset
from recplug.app.dlrm import run_folder
from recplug.app.dlrm.config import load_job
from recplug.app.dlrm.model import ClickModel
from recplug.app.runner.errors import JobError
from tests.app.cli.running import JOB, after_a_new_checkpoint, failure_of, started
from tests.app.dlrm.runs import run, stopped_at
from tests.ranks import on_ranks


def final_weights(out):
    job = load_job(overrides=JOB)
    model = ClickModel(job.model, load_dataset(job.data), table_device="cpu")
    extra = recplug.load_checkpoint(run_folder.checkpoints(out)[-1], model)
    return model.state_dict(), extra["step"], extra["samples"], extra["twa"]["task:rate"][:2]


def test_an_interrupted_run_ends_like_an_unbroken_one(tmp_path):
    out = tmp_path / "broken"
    with started(out) as job:
        ranks = after_a_new_checkpoint(job, out)
        os.kill(ranks[1], signal.SIGKILL)
        assert "rank 1 was killed by SIGKILL" in failure_of(job, ranks)

    with started(out) as job:
        ranks = after_a_new_checkpoint(job, out)
        os.kill(job.process.pid, signal.SIGINT)
        text = failure_of(job, ranks)
        step = int(re.search(r"stopped by SIGINT at step (\d+)", text)[1])
        assert "resumed" in text and run_folder.checkpoints(out)[-1] == run_folder.checkpoint_at(out, step)

    torchrun = "--nproc-per-node=2 --max-restarts=1 --local-addr=127.0.0.1 --rdzv-backend=c10d"
    with started(out, torchrun=[*torchrun.split(), "--rdzv-endpoint=127.0.0.1:0"]) as job:
        os.kill(after_a_new_checkpoint(job, out)[0], signal.SIGKILL)
        done = job.wait()
        assert (done.returncode, done.stdout.count("resumed")) == (0, 2), done.stderr

    on_ranks(2, run, load_job(overrides=JOB), tmp_path / "unbroken")
    torch.testing.assert_close(final_weights(out), final_weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert list(map(run_folder.step_of, run_folder.checkpoints(out))) == [80, 220, 240]  # the best, and the latest
    assert run_folder.read_best(out) == run_folder.read_best(tmp_path / "unbroken")


def test_a_frozen_rank_ends_the_job(tmp_path):
    with started(tmp_path, "train.timeout_seconds=12") as job:
        ranks = after_a_new_checkpoint(job, tmp_path)
        os.kill(ranks[1], signal.SIGSTOP)
        assert "rank 0 waited 9 s for another rank, which seems frozen" in failure_of(job, ranks)


def _diverging(job, out):
    with pytest.raises(JobError, match="the loss is nan at step 32"):
        run(job, out)


def test_sigterm_on_one_rank_saves_and_a_diverged_run_spares_that(tmp_path):
    on_ranks(2, stopped_at, load_job(overrides=JOB), tmp_path)
    on_ranks(3, _diverging, load_job(overrides=[*JOB, "train.optimizer.lr=1e30"]), tmp_path)
    weights, step, _, _ = final_weights(tmp_path)
    assert step == 30 and all(each.isfinite().all() for each in weights.values())


def test_a_signal_after_the_last_step_still_stops_the_job(tmp_path):
    on_ranks(1, stopped_at, load_job(overrides=[*JOB, "train.epochs=1"]), tmp_path, "eval", 80)


def test_a_finished_run_that_is_started_again_keeps_its_summary(tmp_path):
    job = load_job(overrides=["data.samples=3000"])
    first, again = (on_ranks(2, run, job, tmp_path)[0] for _ in range(2))
    assert again == first


def test_another_jobs_folder_is_refused(tmp_path):
    def identity(*overrides):
        job = load_job(overrides=[*JOB, *overrides])
        return run_folder.identity(job, load_dataset(job.data), "train")

    out, archive = tmp_path / "out", tmp_path / "archive"
    out.mkdir()
    run_folder.claim(out, identity())
    run_folder.claim(out, identity("train.timeout_seconds=5", "sharding.tables.user.sharding=row_wise"))
    with pytest.raises(recplug.ConfigError, match=r"another job, whose train\.seed is the default, not 1.*--overwrite"):
        run_folder.claim(out, identity("train.seed=1"))
    with pytest.raises(recplug.ConfigError, match=r"sharding\.output_order is the default, not \['item'\]"):
        run_folder.claim(out, identity("sharding.output_order=[item]"))

    for folder in (run_folder.checkpoint_at(out, 1), archive):
        folder.mkdir(parents=True)
        (folder / "checkpoint.json").touch()
    run_folder.checkpoint_at(out, 2).symlink_to(archive)
    (out / "checkpoints" / "mine.pt").touch()
    run_folder.claim(out, identity("train.seed=1"), overwrite=True)
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == ["checkpoint.json", "job.json", "mine.pt"]

    (out / "job.json").unlink()
    with pytest.raises(recplug.ConfigError, match="no recplug job has claimed"):
        run_folder.claim(out, identity(), overwrite=True)

"""A job's --out: in object storage, in use by another job, or not shared by the ranks."""

import json
import os
import signal
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recplug.checkpoint.lock import FolderBusy, WriterLock
from recplug.checkpoint.store import children, locate
from recplug.data.sources import load_dataset
from recplug.dlrm import run_folder
from recplug.dlrm.job_file import load_job
from recplug.dlrm.loop import run_job
from tests.checkpoint.s3 import s3_server
from tests.cli.commands import run_command
from tests.cli.running import JOB, after_a_new_checkpoint, failure_of, started
from tests.dlrm.runs import run
from tests.ranks import on_ranks


@pytest.fixture
def bucket():
    with s3_server() as (url, environment), mock.patch.dict(os.environ, environment):
        yield url


def test_a_job_on_s3_is_alone_there_and_resumes_after_a_kill(bucket, tmp_path):
    url = f"{bucket}/my run"
    out = locate(url)
    with started(url, "train.epochs=2") as job:
        ranks = after_a_new_checkpoint(job, out)
        with pytest.raises(FolderBusy, match=rf"another save or job \(process {ranks[0]} on"):
            WriterLock(out).acquire()
        os.kill(ranks[0], signal.SIGKILL)
        failure_of(job, ranks)
    with started(url, "train.epochs=2") as job:
        output, errors = job.communicate(timeout=200)
        assert job.returncode == 0 and "resumed" in output and url in output, errors

    unbroken = on_ranks(2, run, load_job(overrides=[*JOB, "train.epochs=2"]), tmp_path / "unbroken")[0]
    assert json.loads((out / "summary.json").read_bytes())["ne"] == unbroken.ne
    assert [path.name for path in children(out)] == ["checkpoints", "job.json", "summary.json", "tensorboard"]
    assert [path.name for path in children(out / "checkpoints")] == ["step-000000140", "step-000000160"]
    for path in children(out / "tensorboard"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    assert EventAccumulator(str(tmp_path)).Reload().Scalars("eval/ne")[-1].value == pytest.approx(unbroken.ne)

    run_folder.claim(out, {"command": "another"}, overwrite=True)
    assert [path.name for path in children(out)] == ["job.json"]


def test_a_comparison_writes_its_files_to_s3(bucket, tmp_path):
    arguments = "--seeds=2", "--set=data.samples=2000", f"--out={bucket}/c", "--sharding=balanced"
    result = run_command("recplug", "compare", *arguments, cwd=tmp_path)
    assert result.returncode in (0, 3, 4), result.stderr
    out = locate(f"{bucket}/c")
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert len(json.loads((out / "summary.json").read_bytes())["seeds"]) == 2


def test_a_missing_bucket_is_named_before_any_rank_starts(bucket, tmp_path):
    result = run_command("recplug", "train", f"--out={bucket}-misspelt/run", cwd=tmp_path)
    assert result.returncode == 1 and f"{bucket}-misspelt/run: its bucket does not exist" in result.stderr


def test_a_store_that_the_ranks_do_not_share_is_refused_before_training(tmp_path):
    result = run_command("recplug", "train", "--set=data.samples=2000", "--out=memory://bucket/run", cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "the ranks do not share memory://bucket/run" in line
    assert not list(tmp_path.glob("memory*"))


def test_a_second_job_is_refused_and_removes_nothing(tmp_path):
    with started(tmp_path, "train.epochs=10000") as first:
        ranks = after_a_new_checkpoint(first, tmp_path)
        os.kill(ranks[0], signal.SIGSTOP)  # which keeps its lock, and leaves the cores to the second
        before = run_folder.checkpoints(tmp_path)
        second = run_command("recplug", "train", f"--out={tmp_path}", "--overwrite", "--nproc=1", cwd=tmp_path)
        (line,) = second.stderr.splitlines()
        assert second.returncode == 1 and f"another save or job (process {ranks[0]} on" in line
        assert before and run_folder.checkpoints(tmp_path) == before


class _LostLease:
    def check(self):
        raise FolderBusy("another save or job is writing here")


def _run_without_the_lease(job, out):
    with pytest.raises(OSError, match="another save or job is writing here"):
        run_job(job, load_dataset(job.data), out, lock=_LostLease())


def test_a_job_whose_folder_was_taken_over_saves_no_more(tmp_path):
    on_ranks(2, _run_without_the_lease, load_job(overrides=JOB), tmp_path)
    assert not run_folder.checkpoints(tmp_path)

"""A job's --out: in object storage, in use by another job, or not shared by the ranks."""

import json
import os
from dataclasses import replace
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recplug.app.cli.start import prepare
from recplug.app.data.sources import load_dataset
from recplug.app.dlrm import run_folder
from recplug.app.dlrm.config import load_job
from recplug.app.dlrm.loop import run_job
from recplug.checkpoint.lock import FolderBusy
from recplug.checkpoint.store import children, locate
from recplug.errors import ConfigError
from tests.app.cli.commands import refusal
from tests.app.cli.running import JOB
from tests.checkpoint.s3 import s3_server
from tests.ranks import on_ranks


@pytest.fixture
def bucket():
    with s3_server() as (url, environment), mock.patch.dict(os.environ, environment):
        yield url


def test_a_job_on_s3_resumes_and_leaves_all_its_outputs_there(run, bucket, tmp_path):
    out = locate(url := f"{bucket}/my run")
    arguments = "train", f"--out={url}", *(f"--set={each}" for each in (*JOB, "train.epochs=1", "data.samples=4000"))
    run(tmp_path, *arguments)
    unbroken = json.loads((out / "summary.json").read_bytes())
    older, latest = run_folder.checkpoints(out)
    kept = (older / "checkpoint.json").read_bytes()
    (latest / "checkpoint.json").unlink()  # as after a kill in the last save
    run(tmp_path, *arguments)

    assert (older / "checkpoint.json").read_bytes() == kept  # which a job that started over would save anew
    assert json.loads((out / "summary.json").read_bytes())["ne"] == unbroken["ne"]
    assert [path.name for path in children(out)] == [
        "best.json",
        "checkpoints",
        "job.json",
        "summary.json",
        "tensorboard",
    ]
    assert [path.name for path in children(out / "checkpoints")] == ["step-000000040", "step-000000050"]
    for path in children(out / "tensorboard"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    assert EventAccumulator(str(tmp_path)).Reload().Scalars("eval/ne")[-1].value == pytest.approx(unbroken["ne"])
    run(tmp_path, "eval", url, "--out=scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["ne"] == pytest.approx(unbroken["ne"], abs=0.01)

    run_folder.claim(out, {"command": "another"}, overwrite=True)
    assert [path.name for path in children(out)] == ["job.json"]


def test_a_comparison_writes_its_files_to_s3(run, bucket, tmp_path):
    arguments = "--seeds=2", "--budget=50", "--set=data.samples=2000", f"--out={bucket}/c"
    run(tmp_path, "compare", *arguments)
    out = locate(f"{bucket}/c")
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert len(json.loads((out / "summary.json").read_bytes())["seeds"]) == 2


def test_a_missing_bucket_is_named_before_any_rank_starts(bucket, capsys):
    line = refusal(capsys, "train", "--set=data.samples=2000", f"--out={bucket}-misspelt/run")
    assert f"{bucket}-misspelt/run: its bucket does not exist" in line


def test_a_store_that_the_ranks_do_not_share_is_refused_before_training(run, tmp_path):
    errors = run(tmp_path, "train", "--set=data.samples=2000", "--out=memory://bucket/run", status=1)
    assert all("the ranks do not share memory://bucket/run" in each for each in errors)
    assert not list(tmp_path.iterdir())


def test_a_second_job_is_refused_and_removes_nothing(run, tmp_path):
    first = prepare("train", None, None, None, JOB, str(tmp_path), overwrite=False)
    with first.on_rank():
        claimed = (tmp_path / "job.json").read_bytes()
        errors = run(tmp_path, "train", "--set=data.samples=2000", f"--out={tmp_path}", status=1)
        assert all(f"another save or job (process {os.getpid()} on" in each for each in errors)
        with pytest.raises(ConfigError, match="another save or job"), replace(first, overwrite=True).on_rank():
            pass
        assert (tmp_path / "job.json").read_bytes() == claimed


class _LostLease:
    def check(self):
        raise FolderBusy("another save or job is writing here")


def _run_without_the_lease(job, out):
    with pytest.raises(OSError, match="another save or job is writing here"):
        run_job(job, load_dataset(job.data), out, lock=_LostLease())


def test_a_job_whose_folder_was_taken_over_saves_no_more(tmp_path):
    on_ranks(2, _run_without_the_lease, load_job(overrides=JOB), tmp_path)
    assert not run_folder.checkpoints(tmp_path)

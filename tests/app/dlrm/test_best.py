"""The model that a run offers, early stopping, and what a job says of a bad model."""

import shutil
from unittest import mock

import numpy as np
import pytest

from recplug import ConfigError, InputError
from recplug.app.cli.score import export
from recplug.app.data.sources import load_dataset
from recplug.app.dlrm import run_folder
from recplug.app.dlrm.advice import notes_on
from recplug.app.dlrm.config import load_job
from recplug.app.dlrm.loop import run_job
from recplug.app.dlrm.outputs import Best, Evaluation, LabelScores, Report
from recplug.app.dlrm.trained import open_run
from tests.app.cli.commands import refusal
from tests.app.data.files import write_rows
from tests.app.dlrm.runs import logged, stopped_at, train
from tests.ranks import on_ranks
from tests.release.records import read_json

# Each user has a few samples, whose noise the later epochs learn by heart. An epoch has 10 steps.
JOB = [
    "data={source: files, label: y, ids: [user, item], hash_rows: 999}",
    "train={epochs: 5, batch_size: 64, keep_checkpoints: 1}",
    "model={embedding_dim: 8, over_layers: [16]}",
    "metrics={}",
    "sharding={}",
]


def write_log(path, signal=0.7, seed=0, **more):
    rng = np.random.default_rng(seed)
    item = rng.integers(6, size=800)
    columns = {"y": 1 * (rng.random(800) < 0.5 + signal * (item % 2 - 0.5)), "user": rng.integers(300, size=800)}
    columns |= {"item": item, **more}
    return write_rows(path, [columns, *zip(*columns.values(), strict=True)], ",")


@pytest.fixture(scope="module")
def folder(run, tmp_path_factory):
    write_log((folder := tmp_path_factory.mktemp("best")) / "log.csv")
    run(folder, "train", "--data=log.csv", "--out=run", *(f"--set={each}" for each in JOB))
    return folder


def steps_in(out):
    return list(map(run_folder.step_of, run_folder.checkpoints(out)))


def test_a_run_that_overfits_offers_its_best_step(run, folder):
    curve, summary = logged(folder / "run", "eval/ne"), read_json(folder / "run/summary.json")
    best = min(curve, key=curve.get)
    assert curve[best] + 0.05 < curve[50] and steps_in(folder / "run") == [best, 50]
    assert (summary["step"], summary["last_step"], summary["ne"]) == (best, 50, pytest.approx(curve[best]))
    (note,) = summary["notes"]
    assert f"at step 50, has NE {curve[50]:.4f}. The best has {curve[best]:.4f}, at step {best}" in note
    for step, flags in ((best, []), (50, ["--step=50"])):
        run(folder, "eval", "run", "--out=scores.json", *flags)
        scores = read_json(folder / "scores.json")
        assert (scores["step"], scores["ne"]) == (step, pytest.approx(curve[step]))
        frozen = *(f"--set={each}" for each in (*JOB, "train={epochs: 1, optimizer: {lr: 0}}")), "--data=log.csv"
        run(folder, "train", *frozen, "--init-from=run", f"--out=from-{step}", *flags)
        assert read_json(folder / f"from-{step}/summary.json")["ne"] == pytest.approx(curve[step])
    export(str(folder / "run"), str(folder / "export"))
    assert read_json(folder / "export/features.json")["checkpoint"] == f"step-{best:09}"
    (errors, _) = run(folder, "train", *frozen, "--init-from=run", f"--out=from-{best}", "--step=50", status=1)
    assert "holds another job, whose --init-from is" in errors


def test_a_step_without_a_checkpoint_is_refused(folder, capsys):
    assert "has checkpoints of the steps" in refusal(capsys, "export", folder / "run", "--out=x", "--step=7")
    assert "give that too" in refusal(capsys, "train", "--step=7")
    with pytest.raises(ConfigError, match="patience needs rows to evaluate"):
        load_job(overrides=["train.patience=1", "data.eval_fraction=0"])


def test_without_its_best_checkpoint_a_run_offers_its_latest(folder, tmp_path):
    out = shutil.copytree(folder / "run", tmp_path / "run")
    shutil.rmtree(open_run(out).checkpoint)
    assert open_run(out).step == 50
    (out / "best.json").write_text('{"format_version": 1}')
    with pytest.raises(InputError, match=r"best\.json is damaged"):
        open_run(out)


def test_patience_stops_a_resumed_run_where_it_stops_an_unbroken_one(folder, tmp_path):
    job, data = [*JOB, "train.patience=3", "train.eval_every=4"], folder / "log.csv"
    whole = train(tmp_path / "whole", 2, *job, data=data)
    steps = list(logged(tmp_path / "whole", "eval/ne"))
    assert steps[-4] == whole.step and steps[-1] == whole.last_step < 50
    assert f"train.patience stopped the job at step {steps[-1]} of 50" in whole.notes[0]
    for phase, step in (("train", whole.step), ("eval", steps[-2])):
        on_ranks(2, stopped_at, load_job(overrides=job, data=data), tmp_path / "broken", phase, step)
    for _ in range(2):  # and once it has ended, it stays so
        resumed = train(tmp_path / "broken", 2, *job, data=data)
        assert (resumed.step, resumed.last_step, resumed.scores) == (whole.step, whole.last_step, whole.scores)
        assert steps_in(tmp_path / "broken") == [whole.step, whole.last_step]


def _best_always_has_its_checkpoint(job, out):
    drop, seen = run_folder.drop_old_checkpoints, set()

    def checked(folder, keep, best):
        assert best is None or best.step in steps_in(folder)
        drop(folder, keep, best)
        assert run_folder.read_best(folder) == best
        seen.add(best and best.step)

    with mock.patch.object(run_folder, "drop_old_checkpoints", checked):
        run_job(job, load_dataset(job.data), out)
    return len(seen)


@pytest.mark.parametrize("every", [2, 3])
def test_the_best_is_recorded_only_once_its_background_save_has_ended(folder, tmp_path, every):
    changes = ["train.epochs=1", "train.eval_every=2", f"train.checkpoint_every={every}"]
    job = load_job(overrides=[*JOB, *changes], data=folder / "log.csv")
    assert on_ranks(2, _best_always_has_its_checkpoint, job, tmp_path)[0] > 2


def test_on_other_held_out_rows_the_best_is_evaluated_again(folder, tmp_path):
    first, second = (f"data.eval_path={write_log(tmp_path / f'{seed}.csv', seed=seed)}" for seed in (1, 2))
    job, data = [*JOB, "train.epochs=4"], folder / "log.csv"
    before = train(tmp_path / "run", 2, *job, first, data=data)
    after = train(tmp_path / "run", 2, *job, second, data=data)
    assert after.step == before.step < after.last_step and steps_in(tmp_path / "run") == [after.step, 52]
    train(tmp_path / "other", 2, *job, second, data=data)
    assert before.ne != after.ne == pytest.approx(logged(tmp_path / "other", "eval/ne")[after.step])
    assert run_folder.read_best(tmp_path / "run").scores == after.scores


@pytest.mark.parametrize(
    ("log", "changes", "cause"),
    [
        ({"seen": ["|".join(map(str, range(360)))] * 800}, ["data.multi_hot.seen.separator=|"], "'seen' sums 360 ids"),
        ({"y": np.arange(800) % 10 < np.repeat([1, 9], [640, 160])}, [], "those rows differ"),
        ({}, ["train.epochs=8"], "overfitting"),
        ({}, ["train.optimizer.lr=0"], "no better on the training rows"),
    ],
    ids=["a summed history", "sorted", "overfitting", "no learning"],
)
def test_a_job_that_is_worse_than_the_base_rate_names_the_likely_cause(tmp_path, log, changes, cause):
    data = write_log(tmp_path / "log.csv", signal=0, **log)
    summary = train(tmp_path / "run", 1, *JOB, "train.epochs=2", "train.checkpoint_every=0", *changes, data=data)
    assert summary.ne > 1 and "worse than predicting the base rate" in summary.notes[-1] and cause in summary.notes[-1]


def test_a_job_says_why_it_has_no_grouped_auc(tmp_path):
    data = write_log(tmp_path / "log.csv", request=range(800))
    summary = train(tmp_path / "run", 1, *JOB, "train.epochs=1", "metrics.group_by=request", data=data)
    assert "The grouped AUC is missing, since no 'request' has both a held-out 0 and a 1." in summary.notes


@pytest.mark.parametrize(("pooling", "ne", "notes"), [("sum", 0.99, 1), ("sum", 0.9, 0), ("mean", 0.99, 0)])
def test_a_long_sum_is_also_named_where_the_model_is_barely_better(tmp_path, pooling, ne, notes):
    data = write_log(tmp_path / "log.csv", seen=["|".join("x" * 30)] * 800)
    job = load_job(overrides=[*JOB, f"data.multi_hot.seen={{separator: '|', pooling: {pooling}}}"], data=data)
    best = Best(50, Evaluation({"y": LabelScores(0.69 * ne, ne, 0.5, None, 1, 160)}, {}, 160), "")
    found = notes_on(job, load_dataset(job.data), best, Report("eval", 50, 50, {}), [])
    assert len(found) == notes and all("barely better" in each and "'seen' sums 30 ids" in each for each in found)

"""A `ratings` run's vocabulary, and a run that starts from another."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import recplug
from recplug.app.data.sources import open_log
from recplug.app.dlrm import run_folder
from recplug.app.dlrm.model import ClickModel
from recplug.app.dlrm.trained import open_run
from tests.app.cli.commands import refusal
from tests.app.data.files import real_data
from tests.release.records import RELEASES, read_json

JOB = "movies", "--set=model={embedding_dim: 4, over_layers: [4]}", "--set=train.batch_size=32"
FROZEN = "--set=train.optimizer.lr=0", "--set=sharding.optimizer.lr=0"


def write_day(folder, users, movies, most_stars=10):
    rng = np.random.default_rng(users[0])
    folder.mkdir()
    rows = zip(rng.choice(users, 400), rng.choice(movies, 400), rng.integers(most_stars + 1, size=400), strict=True)
    (folder / "ratings.dat").write_text("".join(f"{u}::{m}::{r}::{time}\n" for time, (u, m, r) in enumerate(rows)))
    (folder / "movies.dat").write_text("".join(f"{m}::Film ({1990 + m})::Drama|G{9 - m // 5}\n" for m in movies))


@pytest.fixture(scope="module")
def folder(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    write_day(folder / "monday", range(20), range(10))
    write_day(folder / "tuesday", range(10, 35), range(5, 15))
    run(folder, "train", *JOB, "--data=monday", "--out=first")
    return folder


def files_in(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def state_of(folder, data):
    run = open_run(str(folder))
    model = ClickModel(run.job.model, open_log(data, run.job.data, run.vocabulary).head(1), table_device="cpu")
    recplug.load_checkpoint(run.checkpoint, model, weights_only=True)
    return run.vocabulary, model.state_dict()


def dense_steps(folder):
    (path,) = run_folder.checkpoints(folder)[-1].glob("*/state.pt")
    return {int(state["step"]) for state in torch.load(path)["dense"][0]["state"].values()}


def test_known_ids_keep_their_rows_and_the_new_jobs_rates_hold(run, folder):
    before = files_in(folder / "first")
    run(folder, "train", *JOB, *FROZEN, "--data=tuesday", "--out=second", "--init-from=first", world_size=3)
    assert files_in(folder / "first") == before
    (old_words, old), (new_words, new) = (state_of(folder / name, folder / "tuesday") for name in ("first", "second"))
    for name, count in {"user": 35, "movie": 15, "genres": 4}.items():
        assert len(set(new_words.ids[name])) == count > len(old_words.ids[name])
        assert new_words.ids[name][: len(old_words.ids[name])] == old_words.ids[name]
    assert len(new_words.movies) == 15
    for key, weights in old.items():  # which any rate but the new job's 0 would have moved
        torch.testing.assert_close(new[key][: len(weights)], weights, rtol=0, atol=0)
    assert (dense_steps(folder / "first"), dense_steps(folder / "second")) == ({10}, {20})


def test_a_run_that_started_from_another_resumes_from_its_own_checkpoint(run, folder):
    arguments = "train", *JOB, "--data=tuesday", "--out=resumed", "--init-from=first", "--set=train.epochs=2"
    run(folder, *arguments, "--set=train.checkpoint_every=10")
    expected = read_json(folder / "resumed/summary.json")["ne"]
    shutil.rmtree(run_folder.checkpoint_at(folder / "resumed", 20))
    run(folder, *arguments, "--init-from=since-deleted")
    assert read_json(folder / "resumed/summary.json")["ne"] == expected
    run(folder, "eval", "resumed", "--out=scores.json")
    assert read_json(folder / "scores.json")["ne"] == pytest.approx(expected, abs=0.01)  # which had an MX4 wire


def test_an_unseen_id_is_left_out_and_the_run_knows_its_movies(run, folder):
    (folder / "pairs.csv").write_text("userId,movieId\n3,4\nnobody,4\nsomeone,4\n3,99\n")
    log = open_log(
        folder / "pairs.csv", (trained := open_run(str(folder / "first"))).job.data, trained.vocabulary, False
    )
    samples = log.head(4).samples
    assert {name: bags.lengths.tolist() for name, bags in samples.sparse.items()} == {
        "user": [1, 0, 0, 1],
        "movie": [1, 1, 1, 0],
        "genres": [2, 2, 2, 0],
    }
    np.testing.assert_allclose(samples.dense, [[-0.3, 0]] * 3 + [[0, 1]])

    run(folder, "predict", "first", "--data=pairs.csv", "--out=pairs.parquet", "--keep=userId")
    known, nobody, someone, _ = pq.read_table(folder / "pairs.parquet")["prediction"].to_pylist()
    assert known != nobody == pytest.approx(someone, abs=1e-7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out=first --overwrite", "leaves first as it is"),
        ("--out=monday/../first", "leaves first as it is"),
        ("--set=model.embedding_dim=8", "model.embedding_dim is 4 in first, and 8 in this job"),
        ("--set=data.ids.user.rows=99", "table user is absent in first, and hashed into 99 rows in this job"),
        ("--set=sharding.optimizer.name=adam", "the optimizer of table user is rowwise_adagrad in first, and adam"),
        ("--set=train.optimizer.name=sgd", "train.optimizer.name is adagrad in first, and sgd"),
    ],
)
def test_a_job_that_cannot_go_on_from_a_run_is_refused(folder, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(folder)
    assert message in refusal(capsys, "train", *JOB, "--data=tuesday", "--init-from=first", *arguments.split())


def test_the_refusal_of_a_used_folder_points_to_it(folder):
    other = read_json(folder / "first/job.json")["run"] | {"samples": "another day's"}
    with pytest.raises(recplug.ConfigError, match=r"with --init-from \S*first to go on from its weights"):
        run_folder.claim(folder / "first", other)


@pytest.mark.parametrize("release", RELEASES[:1], ids=lambda path: path.name)
@pytest.mark.parametrize(("job", "more"), [("files", ()), ("ratings", ("--trained-on=movies",))])
def test_a_run_starts_from_a_released_one(run, release, tmp_path, job, more):
    folder = shutil.copytree(release / job, tmp_path / job)
    run(folder, "train", "job.yaml", *FROZEN, "--init-from=run", "--out=next", *more)
    old, new = (read_json(folder / name / "summary.json")["ne"] for name in ("run", "next"))
    assert new == pytest.approx(old, abs=1e-4)


def test_two_days_beat_the_second_alone(run, tmp_path):
    published = real_data("movietweetings-100k")
    lines = sorted((published / "ratings.dat").read_text().splitlines(True), key=lambda line: int(line.split("::")[3]))
    for name, part in {"first": lines[:50_000], "second": lines[50_000:]}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "ratings.dat").write_text("".join(part))
        shutil.copy(published / "movies.dat", tmp_path / name)
    run(tmp_path, "train", "movies", "--data=first", "--out=one", "--set=data.eval_fraction=0")
    run(tmp_path, "train", "movies", "--data=second", "--out=both", "--init-from=one")
    run(tmp_path, "train", "movies", "--data=second", "--out=alone")
    both, alone = (read_json(tmp_path / name / "summary.json") for name in ("both", "alone"))
    assert both["ne"] < alone["ne"] and both["auc"] > alone["auc"]

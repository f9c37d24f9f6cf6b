"""`recplug eval` and `recplug predict`, on new runs and on a release's."""

import csv
import errno
import json
import multiprocessing
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import recplug
from recplug.app.cli import score
from recplug.app.cli.console import write_out_file
from recplug.app.cli.score import export
from recplug.app.data.sources import load_dataset, open_log
from recplug.app.dlrm import run_folder
from recplug.app.dlrm.batches import as_batch
from recplug.app.dlrm.config import load_job
from recplug.app.dlrm.model import ClickModel
from recplug.app.dlrm.prediction_file import PredictionFile
from recplug.app.dlrm.trained import open_run
from recplug.app.runner.errors import JobError, explaining_shortages
from tests.app.cli.commands import refusal
from tests.ranks import TIMEOUT_SECONDS
from tests.release.records import FOLDER, RELEASES, read_json

DAYS = {1: 700, 2: 1, 3: 90, 4: 333}  # the rows of each: one block, so that the last round leaves ranks without any
JOB = """
data:
  source: files
  path: train.csv
  label: clicked
  dense: [price]
  ids: {user: {rows: 400, managed: MANAGED}, item: {rows: 30}}
  multi_hot: {tags: {separator: "|", rows: 11}}
model: {embedding_dim: 4, dense_layers: [], over_layers: [8]}
train: {batch_size: 64, micro_batches: 2}
sharding:
  comm: {forward: mx4, backward: mx4}
  tables: {item: {sharding: table_wise, rank: 1}}
"""


def clicks(count, seed, users=50):
    rng = np.random.default_rng(seed)
    user, item = rng.integers(users, size=count), rng.integers(20, size=count)
    return {
        "clicked": (rng.random(count) < 0.2 + 0.6 * (item % 2)).astype(int).tolist(),
        "price": rng.integers(100, size=count).tolist(),
        "user": [f"u{each}" for each in user],
        "item": item.tolist(),
        "tags": ["|".join(f"t{tag}" for tag in range(each % 3)) for each in user],
        "request": [f"{seed}-{index}" for index in range(count)],
    }


def write_csv(path, columns):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def trained(run, folder, managed):
    (folder / "job.yaml").write_text(JOB.replace("MANAGED", str(managed)))
    write_csv(folder / "train.csv", clicks(1500, 0))
    write_csv(folder / "scored.csv", clicks(1, 0) | {"prediction": [0.5]})
    (folder / "new").mkdir()
    for seed, count in DAYS.items():
        write_csv(folder / f"new/day_{seed}.csv", clicks(count, seed, users=60))
    run(folder, "train", "job.yaml", "--out=run")
    return folder


@pytest.fixture(scope="module")
def folder(run, tmp_path_factory):
    return trained(run, tmp_path_factory.mktemp("score"), managed=False)


def auc_of(predictions, labels):
    predictions, labels = np.asarray(predictions), np.asarray(labels)
    return (np.sign(predictions[labels == 1, None] - predictions[labels == 0]).mean() + 1) / 2


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_predictions_are_the_unsharded_models_in_the_rows_order(run, folder, world_size):
    job = load_job(folder / "job.yaml", data=folder / "new")
    dataset = load_dataset(job.data).in_memory()
    model = ClickModel(job.model, dataset, table_device="cpu")
    recplug.load_checkpoint(run_folder.checkpoints(folder / "run")[-1], model, weights_only=True)
    expected = model(as_batch(dataset.samples, 1.0))[1][1][:, 0].sigmoid()

    run(folder, "predict", "run", "--data=new", "--out=p.parquet", "--keep=request", world_size=world_size)
    found = pq.read_table(folder / "p.parquet").to_pydict()
    assert list(found) == ["request", "prediction"]
    assert found["request"] == [f"{day}-{row}" for day, count in DAYS.items() for row in range(count)]
    torch.testing.assert_close(torch.tensor(found["prediction"]), expected, rtol=0, atol=1e-6)

    run(folder, "eval", "run", "--data=new", "--out=scores.json", world_size=world_size)
    scores, labels = read_json(folder / "scores.json"), dataset.samples.labels[:, 0]
    assert scores["eval_samples"] == 1124
    assert scores["auc"] == pytest.approx(auc_of(found["prediction"], labels), abs=1e-5)
    assert scores["calibration"] == pytest.approx(sum(found["prediction"]) / labels.sum())


@pytest.mark.parametrize(("job", "trained_on"), [("managed", "clicks.csv"), ("ratings", "movies/ratings.dat")])
def test_a_released_run_is_not_scored_on_an_eval_path_that_it_trained_on(run, tmp_path, job, trained_on):
    folder = shutil.copytree(FOLDER / "0.2.0" / job, tmp_path / job)
    logs = folder / "movies"
    logs.mkdir(exist_ok=True)
    trained_on = (folder / trained_on).rename(logs / os.path.basename(trained_on))

    def evaluate(eval_path, status=0):
        stored = read_json(folder / "run/job.json")
        stored["job"]["data"] |= {"path": str(logs), "eval_path": str(eval_path), "eval_fraction": 0}
        (folder / "run/job.json").write_text(json.dumps(stored))
        return run(folder, "eval", "run", "--out=now.json", status=status)

    for leaked in (trained_on, shutil.copy(trained_on, folder / "copy")):
        assert all(f"also trained on {trained_on}" in error for error in evaluate(leaked, status=1))
    assert not (folder / "now.json").exists()
    # Of a folder of ratings, no other file was trained on.
    evaluate(shutil.copy(folder / "new.csv", logs) if job == "ratings" else folder / "new.csv")
    assert read_json(folder / "now.json")["ne"] == pytest.approx(read_json(folder / "eval.json")["ne"], abs=1e-4)


def test_one_row_needs_no_label(run, folder):
    rows = clicks(1, 2, users=60)
    pq.write_table(pa.table({name: rows[name] for name in ("price", "user", "item", "tags")}), folder / "one.parquet")
    run(folder, "predict", "run", "--data=one.parquet", "--out=one.csv")
    run(folder, "predict", "run", "--data=new/day_2.csv", "--out=labelled.csv")
    assert (folder / "one.csv").read_text() == (folder / "labelled.csv").read_text()
    assert len((folder / "one.csv").read_text().splitlines()) == 2


def test_a_copy_of_a_file_gets_predictions_too(run, folder, tmp_path):
    for name in ("a.csv", "b.csv"):
        shutil.copy(folder / "new/day_3.csv", tmp_path / name)
    run(folder, "predict", "run", f"--data={tmp_path}", "--out=twice.parquet")
    assert len(pq.read_table(folder / "twice.parquet")) == 2 * DAYS[3]


def test_kept_parquet_columns_are_copied_unchanged(run, folder):
    rows = clicks(2, 5)
    odd = {"uuid": pa.array([b"\xff" * 15 + b" ", None], pa.binary(16)), "bag": [None, [" a "]], "note": [" x ", ""]}
    table = pa.table({name: rows[name] for name in ("price", "item", "tags")} | {"User": [" u1", "u2"], **odd})
    pq.write_table(table, folder / "odd.parquet")
    for name in ("odd-p.parquet", "odd-p.csv"):
        run(folder, "predict", "run", "--data=odd.parquet", f"--out={name}", *(f"--keep={c}" for c in ("User", *odd)))
    assert (
        pq.read_table(folder / "odd-p.parquet").drop("prediction").to_pydict()
        == table.select(["User", *odd]).to_pydict()
    )
    assert (folder / "odd-p.csv").read_text().splitlines()[1].startswith(f'" u1","{"ff" * 15}20",," x ",0.')


def test_a_job_with_other_dense_columns_or_other_ids_cannot_start_from_the_run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    arguments = "train", "job.yaml", "--init-from=run"
    assert "data.verbatim is False in run, and True" in refusal(capsys, *arguments, "--set=data.verbatim=true")
    parent, job = (load_job("job.yaml", [f"data.dense={names}"]) for names in ("[price, item]", "[item]"))
    with pytest.raises(recplug.ConfigError, match=r"data\.dense\.price is log1p in run, and absent"):
        replace(open_run("run"), job=parent).check_can_start(job, None)


def test_an_id_that_a_managed_table_lacks_means_the_same_on_any_ranks(run, tmp_path):
    trained(run, tmp_path, managed=True)
    results = []
    for world_size in (1, 2, 3):
        run(tmp_path, "predict", "run", "--data=new", "--out=p.parquet", world_size=world_size)
        results.append(pq.read_table(tmp_path / "p.parquet")["prediction"].to_numpy())
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-6)


def test_kept_text_stays_text_in_a_spreadsheet(tmp_path):
    cells = ["=1+2", "@SUM(A1)", "+cmd|x", "-2+3", "\t=1", "-3.5", "007", 'a,"b"\nc', None]
    table = pa.table({"=name": cells, "bag": [["=a"]] * 9, "number": [-1] * 9, "prediction": [0.5] * 9})
    for name in ("p.csv", "p.parquet"):
        file = PredictionFile(tmp_path / name)
        file.add([table])
        file.finish()
    with open(tmp_path / "p.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "bag", "number", "prediction"]
    assert [row[0] for row in rows] == [f"'{cell}" for cell in cells[:5]] + cells[5:8] + [""]
    assert rows[0][1:] == ['["=a"]', "-1", "0.5"]
    assert pq.read_table(tmp_path / "p.parquet").to_pydict() == table.to_pydict()


def test_text_is_not_cast_to_an_earlier_files_numbers_and_the_old_output_stays(tmp_path):
    (tmp_path / "p.parquet").write_text("old")
    file = PredictionFile(tmp_path / "p.parquet")
    file.add([pa.table({"id": ids, "prediction": [0.5]}) for ids in ([7], ["007"])])
    with pytest.raises(recplug.InputError, match="int64 in the first file, and string in a later one"):
        file.finish()
    file.discard()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["e.json", "p.csv", "p.parquet"])
def test_a_full_disk_is_one_line_and_the_old_output_stays(tmp_path, name):
    (out := tmp_path / name).write_text("old")
    (file := PredictionFile(out)).add([pa.table({"prediction": [0.5]})])
    with pytest.raises(recplug.InputError, match=f"cannot write {out}: .*File too large"), full_disk():
        try:
            write_out_file(out, "scores" * 9) if name == "e.json" else file.finish()
        finally:
            file.discard()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("command", ["eval run", "predict run --data new", "plan"])
def test_a_read_only_folder_is_refused_before_the_work(folder, monkeypatch, capsys, command):
    monkeypatch.chdir(folder)
    # No permission would stop root.
    monkeypatch.setattr("tempfile.TemporaryFile", mock.Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
    assert "cannot write to its folder: Read-only file system" in refusal(capsys, *command.split(), "--out=p.csv")


def _terminated(command, folder, out):
    """Sends itself SIGTERM once the command's draft exists."""

    def terminate(*_):
        assert [path.name[0] for path in out.parent.iterdir()] == ["."]
        os.kill(os.getpid(), signal.SIGTERM)

    if command == "export":
        with mock.patch("recplug.app.dlrm.export._load_serving_model", terminate):
            export(str(folder / "run"), str(out))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    trained = open_run(str(folder / "run"))
    with (
        mock.patch("recplug.app.dlrm.prediction_file._ROWS_PER_WRITE", 1),
        mock.patch.object(PredictionFile, "finish", terminate),
    ):
        score._predict_on_rank(trained, open_log(folder / "new", trained.job.data, labelled=False), out)


@pytest.mark.parametrize("command", ["predict", "export"])
def test_sigterm_leaves_no_draft(folder, tmp_path, command):
    process = multiprocessing.get_context("forkserver").Process(
        target=_terminated, args=(command, folder, tmp_path / "p.parquet"), daemon=True
    )
    process.start()
    process.join(TIMEOUT_SECONDS)
    assert (process.exitcode, list(tmp_path.iterdir())) == (-signal.SIGTERM, [])


def test_dense_layers_too_large_for_memory_are_refused_before_the_folder_is_claimed(run, folder, tmp_path):
    layers = f"--set=model.over_layers={[65536] * 200}"
    errors = run(folder, "train", "job.yaml", layers, f"--out={tmp_path}", status=1)
    weights = (1 + 1) * 4 + (4 + 6 + 1) * 65536 + 199 * 65537 * 65536 + 65537
    assert all(each.startswith(f"error: the dense layers have {weights:,} weights") for each in errors)
    assert not list(tmp_path.iterdir())


def test_no_room_to_start_the_ranks_is_one_line(folder, capsys):
    with full_disk():
        line = refusal(capsys, "eval", folder / "run")
    assert "File too large; make room" in line


def test_an_allocation_that_fails_is_one_line():
    with pytest.raises(JobError, match=r"out of memory \(.*\); lower train\.batch_size"), explaining_shortages():
        torch.empty(2**58)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval new", "new is not a run's folder"),
        ("eval run --set model.embedding_dim=8", "cannot change 'model.embedding_dim'"),
        ("eval run --trained-on new", "leave --trained-on out"),
        ("predict run --data new --out p.txt", "has to be .parquet or .csv"),
        ("predict run --data new --out new/day_1.csv", "would replace a file of the data or of the run"),
        ("eval run --data new/day_1.csv --out new/day_1.csv", "would replace a file"),
        ("eval run --out run/job.json", "would replace a file"),
        ("predict run --data new --out absent/p.csv", "a folder that exists"),
        ("predict run --data new --out p.csv --keep reqest", "no column named 'reqest'; did you mean 'request'?"),
        ("predict run --data scored.csv --out p.csv --keep prediction", "has a column of that name already"),
    ],
)
def test_a_mistake_is_one_line(folder, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(folder)
    assert message in refusal(capsys, *arguments.split())


def test_a_run_of_a_later_version_or_without_a_checkpoint_is_named(folder, tmp_path, capsys):
    stored = read_json(folder / "run/job.json")
    for version, message in ((1, "has no checkpoint"), (9, "has format version 9")):
        (tmp_path / "job.json").write_text(json.dumps(stored | {"format_version": version}))
        assert message in refusal(capsys, "eval", tmp_path)


each_release = pytest.mark.parametrize("release", RELEASES[:1], ids=lambda path: path.name)


@each_release
@pytest.mark.parametrize("finished", [True, False])
def test_a_released_run_scores_as_it_did(run, release, tmp_path, finished):
    folder = shutil.copytree(release / "files", tmp_path / "files")
    expected = read_json(folder / "run/summary.json")
    header, *rows = (folder / "clicks.csv").read_text().splitlines(keepends=True)
    (folder / "newest.csv").write_text(header + "".join(rows[-expected["eval_samples"] :]))
    if not finished:
        (folder / "run/summary.json").unlink()
    run(folder, "eval", "run", "--out=scores.json", *([] if finished else ["--data=newest.csv"]))
    scores = read_json(folder / "scores.json")
    assert (scores["ne"], scores["auc"]) == pytest.approx((expected["ne"], expected["auc"]), abs=1e-5)


@each_release
def test_a_released_ratings_run_asks_for_its_data_and_checks_it(run, release, tmp_path, capsys):
    folder = shutil.copytree(release / "ratings", tmp_path / "ratings")
    assert "pass --trained-on" in refusal(capsys, "eval", folder / "run")
    other = shutil.copytree(folder / "movies", tmp_path / "other") / "ratings.dat"
    other.write_text("".join(other.read_text().splitlines(keepends=True)[1:]))
    assert "is not the data that" in refusal(capsys, "eval", folder / "run", "--trained-on", other.parent)
    run(folder, "eval", "run", "--trained-on=movies", "--out=scores.json")
    expected = read_json(folder / "run/summary.json")["ne"]
    assert read_json(folder / "scores.json")["ne"] == pytest.approx(expected, abs=1e-3)  # which had an fp16 wire

"""A release's runs and exports open whole, and give what the release gave."""

import csv
import math
import shutil

import pytest
import torch

import recplug
from tests.release.launcher import launcher
from tests.release.records import FOLDER, curves, read_json, recorded


def each_job_with(name):
    jobs = [path.parent for path in recorded(f"*/{name}")]
    return pytest.mark.parametrize("folder", jobs, ids=lambda job: f"{job.parent.name}-{job.name}", indirect=True)


@pytest.fixture
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / request.param.name)


@pytest.fixture(scope="module")
def run():
    with launcher() as run:

        def with_encoding(folder, *arguments, world_size=1):
            """0.2.0 took a log for cp1252 unasked. CHANGELOG.md has this step for such a run."""
            step = ["--set=data.encoding=cp1252"] if folder.name == "cp1252" else []
            run(folder, *arguments, *step, world_size=world_size)

        yield with_encoding


def assert_same_scores(found, expected, *counts):
    assert found.keys() >= expected.keys()
    for key in ("ne", "auc", "twa", "eval_samples", *counts):
        assert found[key] == pytest.approx(expected[key], abs=1e-4), key


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_same_predictions(found, folder):
    assert found == pytest.approx([float(row["prediction"]) for row in read_rows(folder / "predictions.csv")], abs=1e-6)


@each_job_with("job.yaml")
def test_a_job_that_stopped_inside_an_epoch_ends_as_the_unbroken_one_did(run, folder):
    expected = read_json(folder / "run/summary.json")
    if not (out := folder / "stopped").exists():  # 0.1.0's run keeps the checkpoint of step 10
        shutil.copytree(folder / "run", out, ignore=shutil.ignore_patterns("summary.json", "step-000000024"))
    run(folder, "train", "job.yaml", "--out=stopped", world_size=2)
    summary, found = read_json(out / "summary.json"), curves(out)
    if summary["step"] == summary["last_step"]:
        assert_same_scores(summary, expected, "train_samples")
    else:  # a release's summary had the last evaluation, and not the best
        released = read_json(folder / "curves.json")["eval/ne"]
        assert summary["ne"] == pytest.approx(released[str(summary["step"])], abs=1e-4)
        assert summary["ne"] < expected["ne"] and summary["train_samples"] == expected["train_samples"]
    assert min(map(int, found["train/loss"])) > 10  # a job that started over would reach the same scores
    # This also checks the stored TWA state, since the training window reaches back to before the stop.
    for tag, values in read_json(folder / "curves.json").items():
        last = max(values, key=int)
        assert last in found[tag], tag
        if tag.endswith(("loss", "ne", "auc", "calibration")) or "/twa/" in tag or "/lr/" in tag:
            assert found[tag][last] == pytest.approx(values[last], abs=1e-4), tag


@each_job_with("job.yaml")
def test_a_finished_run_trains_no_further_and_scores_the_same_on_one_rank(run, folder):
    expected = read_json(folder / "run/summary.json")
    (folder / "run/summary.json").unlink()
    run(folder, "train", "job.yaml", "--out=run")
    summary = read_json(folder / "run/summary.json")
    assert_same_scores(summary, expected, "train_samples")
    # No step is left, so the speed is the stored one. One rank sends nothing, so the bytes are the stored ones, which
    # lack those of the last evaluation.
    assert summary["samples_per_second"] == pytest.approx(expected["samples_per_second"])
    for key in ("wire_bytes", "fp32_wire_bytes", "id_bytes", "int64_id_bytes"):
        assert 0.8 * expected[key] < summary[key] <= expected[key], key


@each_job_with("predictions.csv")
def test_a_run_evaluates_and_predicts_as_it_did(run, folder):
    run(folder, "eval", "run", "--data=new.csv", "--out=now.json", world_size=2)
    assert_same_scores(read_json(folder / "now.json"), read_json(folder / "eval.json"), "loss", "calibration")
    run(folder, "predict", "run", "--data=new.csv", "--out=now.csv")
    assert_same_predictions([float(row["prediction"]) for row in read_rows(folder / "now.csv")], folder)


def serve(export, samples):
    """As the released docs/export.md has it."""
    features = read_json(export / "features.json")
    if features["source"] == "ratings":
        movies = read_json(export / "vocabulary.json")["movies"]
        samples = [each | movies.get(each["movieId"], {"year": None, "genres": []}) for each in samples]
    dense = [[float(each[entry["column"]] or math.nan) for entry in features["dense"]] for each in samples]
    rows, lengths = [], []
    for name, table in features["tables"].items():
        ids = [each[table["column"]] for each in samples]
        if table["multi_hot"]:
            bags = [[*filter(None, bag.split(table["separator"]) if isinstance(bag, str) else bag)] for bag in ids]
            ids = [text for bag in bags for text in bag]
            lengths.append(torch.tensor([len(bag) for bag in bags]))
        rows.append(torch.from_numpy(recplug.row_lookup(export, name)(ids)))
    program = torch.export.load(export / "model.pt2").module()
    return program(torch.tensor(dense, dtype=torch.float64), rows, lengths).tolist()


@each_job_with("export")
def test_an_export_serves_the_same_and_so_does_a_new_one_in_its_place(run, folder):
    samples, export = read_rows(folder / "new.csv"), folder / "export"
    assert_same_predictions(serve(export, samples), folder)
    files, features = {path.name for path in export.iterdir()}, read_json(export / "features.json")
    (export / "model.pt2").write_bytes(b"")
    run(folder, "export", "run", "--out=export")
    assert {path.name for path in export.iterdir()} == files - {"weights.safetensors"}  # as CHANGELOG.md says
    assert read_json(export / "features.json").keys() >= features.keys()
    assert_same_predictions(serve(export, samples), folder)


@each_job_with("export")
def test_a_run_starts_from_a_released_one(run, folder):
    frozen = ["--set=train.epochs=1", "--set=train.optimizer.lr=0", "--set=sharding.optimizer.lr=0"]
    run(folder, "train", "job.yaml", "--init-from=run", "--out=next", *frozen)
    assert_same_scores(read_json(folder / "next/summary.json"), read_json(folder / "run/summary.json"))


def test_compare_writes_its_summary(run, tmp_path):
    folder = shutil.copytree(FOLDER / "0.1.0/ratings", tmp_path / "ratings")
    run(folder, "compare", "job.yaml", "--out=compared", "--seeds=2", "--budget=5", "--set=train.epochs=1")
    summary, expected = read_json(folder / "compared/summary.json"), read_json(FOLDER / "0.1.0/compare.json")
    assert summary.keys() >= expected.keys()
    assert (summary["verdict"], summary["budget_percent"]) == (expected["verdict"], expected["budget_percent"])
    assert [each["seed"] for each in summary["seeds"]] == [1, 2]
    gaps = [100 * (each["ne"] / each["fp32_ne"] - 1) for each in summary["seeds"]]
    assert summary["ne_gap_percent"] == pytest.approx(sum(gaps) / 2)
    assert (folder / "compared/curves.png").is_file()

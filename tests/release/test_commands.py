"""A release's run folders resume, and the commands still write all that the release wrote."""

import shutil

import pytest

from tests.release import outputs
from tests.release.launcher import launcher
from tests.release.records import RELEASES, read_json

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
each_job = pytest.mark.parametrize("job", outputs.JOBS)


@pytest.fixture(scope="module")
def run():
    with launcher() as run:
        yield run


def lost_keys(old, new, path=""):
    """The keys of `old` that `new` lacks, or has with another type. A null says nothing of the type."""
    if old is None or new is None:
        return []
    if type(old) is not type(new) and {type(old), type(new)} != {int, float}:
        return [path]
    if isinstance(old, list):
        return [key for pair in zip(old, new, strict=False) for key in lost_keys(*pair, f"{path}[]")]
    if not isinstance(old, dict):
        return []
    missing = [f"{path}.{key}" for key in old if key not in new]
    return missing + [lost for key in old if key in new for lost in lost_keys(old[key], new[key], f"{path}.{key}")]


def pick(content, *keys):
    return {key: content[key] for key in keys}


def run_again(run, folder, world_size):
    """Starts the job on its folder, and checks that it ends as the release's unbroken run did."""
    expected = read_json(folder / "run/summary.json")
    (folder / "run/summary.json").unlink()
    manifests = {path: path.read_bytes() for path in folder.glob("run/checkpoints/*/checkpoint.json")}
    run(folder, *outputs.TRAIN, world_size=world_size)
    # A job that started over would reach the same NE, but would save these checkpoints anew.
    assert {path: path.read_bytes() for path in manifests} == manifests
    summary = read_json(folder / "run/summary.json")
    assert lost_keys(expected, summary) == []
    assert pick(summary, "ne", "auc") == pytest.approx(pick(expected, "ne", "auc"), abs=1e-4)
    assert summary["twa"] == pytest.approx(expected["twa"], abs=1e-4)
    assert pick(summary, "train_samples", "eval_samples") == pick(expected, "train_samples", "eval_samples")
    return summary, expected


@each_job
def test_a_run_that_stopped_inside_an_epoch_resumes(release, job, run, tmp_path):
    folder = shutil.copytree(release / job, tmp_path / job)
    shutil.rmtree(folder / "run/checkpoints/step-000000024")  # which leaves step 10 of the first epoch's 12
    run_again(run, folder, world_size=2)
    # This also checks the stored TWA state, since the training window reaches back to before the stop.
    curves = outputs.curves(folder / "run")
    for tag, values in read_json(folder / "curves.json").items():
        last = max(values, key=int)
        assert curves[tag][last] == pytest.approx(values[last], abs=1e-4), tag


@each_job
def test_a_finished_run_scores_the_same_on_one_rank(release, job, run, tmp_path):
    summary, expected = run_again(run, shutil.copytree(release / job, tmp_path / job), world_size=1)
    # No step is left, so the speed is the stored one. One rank sends nothing, so the bytes are the stored ones, which
    # lack those of the last evaluation.
    assert summary["samples_per_second"] == pytest.approx(expected["samples_per_second"])
    for key in ("wire_bytes", "fp32_wire_bytes", "id_bytes", "int64_id_bytes"):
        assert 0.8 * expected[key] < summary[key] <= expected[key], key


def test_compare_writes_its_summary(release, run, tmp_path):
    folder = shutil.copytree(release / "ratings", tmp_path / "ratings")
    run(folder, *outputs.COMPARE)
    summary, expected = read_json(folder / "compared/summary.json"), read_json(release / "compare.json")
    assert lost_keys(expected, summary) == []
    assert pick(summary, "verdict", "budget_percent") == pick(expected, "verdict", "budget_percent")
    assert [each["seed"] for each in summary["seeds"]] == [1, 2]
    gaps = [100 * (each["ne"] / each["fp32_ne"] - 1) for each in summary["seeds"]]
    assert summary["ne_gap_percent"] == pytest.approx(sum(gaps) / 2)
    assert (folder / "compared/curves.png").is_file()


def test_bench_writes_its_report(release, run, tmp_path):
    run(tmp_path, *outputs.BENCH)
    report, expected = read_json(tmp_path / "bench.json"), read_json(release / "bench.json")
    assert lost_keys(expected, report) == []
    assert report["workload"].items() >= expected["workload"].items()
    results = [pick(each, "section", "name", "baseline", "wire_bytes") for each in report["results"]]
    for each in expected["results"]:
        assert pick(each, "section", "name", "baseline", "wire_bytes") in results

import subprocess
import sys

import pytest
import yaml

from recplug import ConfigError
from recplug.app.data.sources import load_dataset
from recplug.app.dlrm.config import load_job
from recplug.app.dlrm.model import build_model, plan_job
from tests.app.data.files import CONFIGS
from tests.app.dlrm.runs import train
from tests.ranks import on_ranks

TERABYTE = CONFIGS / "criteo_1tb.yaml"


def placements(report):
    return [(each.table, each.compute_kernel, each.index_type) for each in report.tables]


@pytest.mark.parametrize(("world_size", "device", "memory"), [(16, "cuda", 16), (4, "cuda", 8), (12, "cpu", 12)])
def test_the_written_config_gives_the_same_plan(world_size, device, memory):
    cluster = f"sharding.cluster={{hosts: 2, memory_per_rank_gb: {memory}}}"
    first = plan_job(load_job(TERABYTE, [cluster, "sharding.tables.C2.pooling_factor=100"]), world_size, device)
    assert len({each.table.sharding for each in first.tables}) > 1
    again = plan_job(load_job(TERABYTE, [f"sharding={yaml.safe_dump(first.as_config())}"]), world_size, device)
    assert placements(again) == placements(first)
    assert {each.placed_by for each in again.tables} == {"config"}


def test_memory_is_weights_and_optimizer_state():
    report = plan_job(load_job(TERABYTE, ["sharding.tables.*.sharding=row_wise"]), 8, "cpu")
    assert report.memory_bytes.sum() == 187_767_399 * (128 + 1) * 4


def test_a_job_sends_what_its_plan_predicts(tmp_path):
    overrides = ["data.samples=1002", "data.eval_fraction=0.5", "train.batch_size=501", "sharding.comm.forward=mx4"]
    overrides.append("sharding.tables={user: {sharding: row_wise}, tags: {sharding: column_wise}}")
    overrides.append("sharding.dedup=false")  # a plan counts the bytes before dedup
    predicted = plan_job(load_job(overrides=overrides), 2, "cpu").wire_bytes.sum()
    # One step, and a forward pass to evaluate. Which half of the row-wise table an id falls in is left to chance.
    assert 2 * train(tmp_path, 2, *overrides).wire_bytes == pytest.approx(3 * predicted, rel=0.02)


def test_the_command_plans_tables_of_ones_own(tmp_path):
    tables = "model.tables={'[b]ig': {rows: 5000000000, dim: 4}, tags: {rows: 1000}}"
    settings = ["--set", tables, "--set", "sharding.tables.tags={sharding: table_wise, pooling_factor: 20}"]
    command = [sys.executable, "-m", "recplug", "plan", "--world-size=8", "--device=cuda", *settings]
    done = subprocess.run([*command, "--out", tmp_path / "plan.yaml"], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    assert "[b]ig" in done.stdout and "int64: its 5,000,000,000 rows pass int32" in done.stdout
    assert "fused v2: a last chunk of 32 columns, and bags of 20" in done.stdout
    assert yaml.safe_load((tmp_path / "plan.yaml").read_text())["tables"]["[[]b]ig"] == {"sharding": "row_wise"}
    with pytest.raises(ConfigError, match="for `recplug plan` only"):
        load_job(overrides=[tables]).check_trainable()


def _placements_in_training(overrides):
    job = load_job(overrides=overrides)
    plan = build_model(job, load_dataset(job.data)).plan.plan
    return {name: (each.sharding_type, each.ranks) for tables in plan.values() for name, each in tables.items()}


def test_a_job_trains_under_the_measured_plan_that_the_command_shows():
    report = plan_job(load_job(overrides=["data.samples=4000"]), 3, "cpu")
    assert all(each.traffic for each in report.tables)
    shown = {each.table.name: (each.table.sharding, each.ranks or [0, 1, 2]) for each in report.tables}
    assert on_ranks(3, _placements_in_training, ["data.samples=4000", "train.seed=5"]) == [shown] * 3

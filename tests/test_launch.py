import json

import pytest

from recplug.launch import dlrm
from tests.app.cli.commands import run_command
from tests.app.data.files import CONFIGS, write_ratings_folder
from tests.awkward import AWKWARD


def test_torchx_lists_the_component_beside_its_builtins(tmp_path):
    listed = run_command("torchx", "builtins", cwd=tmp_path).stdout.split()
    assert {"recplug.dlrm", "dist.ddp", "utils.echo"} <= set(listed)


def test_torchx_runs_a_job_and_passes_text_unchanged(tmp_path):
    write_ratings_folder(tmp_path / f"data {AWKWARD}")
    (tmp_path / f"{AWKWARD}.yaml").write_bytes((CONFIGS / "movies.yaml").read_bytes())
    result = run_command(
        *("torchx", "run", "-s", "local_cwd", "recplug.dlrm"),
        *("--config", f"{AWKWARD}.yaml", "--out", f"out {AWKWARD}", "--nproc", "2"),
        *(f"data.path=data {AWKWARD}", "model.over_layers=[8, 4]"),
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    summary = json.loads((tmp_path / f"out {AWKWARD}" / "summary.json").read_text())
    assert (summary["world_size"], summary["eval_samples"]) == (2, 40)
    assert summary["job"]["model"]["over_layers"] == [8, 4]
    assert f"200 ratings from data {AWKWARD}," in result.stdout + result.stderr


def test_torchrun_runs_a_job_and_one_rank_speaks(tmp_path):
    result = run_command(
        *("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"),
        *("-m", "recplug", "train", "--set", "data.samples=2000"),
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    (path,) = tmp_path.glob("runs/*/summary.json")
    summary = json.loads(path.read_text())
    assert (summary["world_size"], summary["eval_samples"]) == (2, 400)
    assert result.stdout.count("Data:") == result.stdout.count("Wrote") == 1


def test_nodes_and_gpus_reach_the_scheduler():
    (role,) = dlrm(nodes=3, nproc=4, gpus=4, cpus=16, memory_mb=9000, data="/data").roles
    assert (role.num_replicas, role.resource.gpu, role.resource.cpu, role.resource.memMB) == (3, 4, 16, 9000)
    assert "--nnodes 3 --nproc_per_node 4" in role.args[-1]
    assert role.args[-1].endswith("-m recplug train --data=/data")
    assert "CUDA_VISIBLE_DEVICES" not in role.env


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"nproc": 4, "gpus": 2}, "a GPU each"),
        ({"nodes": 0}, "at least 1"),
        ({"devices": {"rdma/hca": 0}}, "0 of rdma/hca"),
    ],
)
def test_an_impossible_shape_is_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        dlrm(**keys)


def test_init_from_reaches_the_job():
    assert dlrm(init_from="s3://runs/a b").roles[0].args[-1].endswith(" '--init-from=s3://runs/a b'")

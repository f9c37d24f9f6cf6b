"""torchx's dry runs for Slurm and Kubernetes. What they generate runs in bash, up to a torchrun that only records."""

import os
import re
import shutil
import subprocess

import pytest
import yaml
from torch.distributed.elastic.utils import macros
from torch.distributed.run import get_args_parser
from torchx.runner import get_runner

from tests.awkward import AWKWARD

TEXT = f"{AWKWARD} $(LOGLEVEL) `id` \\x24 ; é\n: #SBATCH $"
JOB = ["--config", TEXT, "--data", TEXT, "--sharding", "balanced", "--out", "/shared/run", f"data.path={TEXT}"]
TRAIN = ["train", f"--data={TEXT}", "--sharding=balanced", "--out=/shared/run", f"--set=data.path={TEXT}", "--", TEXT]
SHAPE = ["--nodes", "2", "--nproc", "4", "--gpus", "4", "--cpus", "16", "--memory_mb", "9000", "--port", "29600"]

# Starts each group of a heterogeneous job, less srun's own options.
SRUN = """
group=()
for word in "$@" :; do
  if [ "$word" = : ]; then "${group[@]}"; group=()
  elif [ ${#group[@]} != 0 ] || [[ $word != --* ]]; then group+=("$word"); fi
done
"""
TORCHRUN = r"""printf '%s\0' "$@"; printf '\1'"""


@pytest.fixture(autouse=True)
def _no_cluster(tmp_path, monkeypatch):
    """Even a dry run asks a Slurm that it finds on PATH."""
    bash = shutil.which("bash")
    (tmp_path / "bash").symlink_to(bash)
    for name, source in {"srun": SRUN, "torchrun": TORCHRUN}.items():
        (tmp_path / name).write_text(f"#!{bash}\n{source}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    monkeypatch.chdir(tmp_path)


def dry_run(scheduler, cfg, *arguments):
    with get_runner() as runner:
        return runner.dryrun_component("recplug.dlrm", [*SHAPE, *arguments, *JOB], scheduler, cfg=cfg).request


def meeting_points(command, environment):
    """Checks each torchrun that the command starts, and returns where and under which name it meets the others."""
    output = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, check=True)
    points = []
    for call in output.stdout.split("\1")[:-1]:
        flags = get_args_parser().parse_args(call.split("\0")[:-1])
        assert (flags.nnodes, flags.nproc_per_node, flags.module, flags.training_script) == ("2", "4", True, "recplug")
        assert macros.substitute(flags.training_script_args, "0") == TRAIN
        points.append((flags.rdzv_endpoint, flags.rdzv_id))
    return points


def test_slurm_gets_a_script_that_starts_both_nodes():
    script = dry_run("slurm", {"partition": "gpu", "time": "60"}, "--retries", "3", "--env", "A=b").materialize()
    groups = re.findall(r"^#SBATCH --job-name.*", script, re.MULTILINE)
    assert len(groups) == 2
    for group in groups:
        assert {"--partition=gpu", "--time=60", "--cpus-per-task=16", "--mem=9000", "--gpus-per-node=4"} <= set(
            group.split()
        )
    assert "--gpus-per-task" not in script
    assert "TORCHX_MAX_RETRIES=3" in script
    assert script.count("--export=ALL,A=b,") == 2
    slurm = {"SLURM_JOB_ID": "77", "SLURM_JOB_NODELIST_HET_GROUP_0": "node5"}
    assert meeting_points(["bash", "-c", script], slurm) == [("node5:29600", "77")] * 2


def test_kubernetes_gets_a_pod_for_each_node():
    mounts = "type=volume,src=logs,dst=/data,readonly,type=volume,src=runs,dst=/shared"
    flags = "--image", "mine:1", "--mounts", mounts, "--devices", "rdma/hca=2"
    job = yaml.safe_load(str(dry_run("kubernetes", {"queue": "ml"}, *flags)))
    assert job["spec"]["queue"] == "ml"
    points = []
    for task in job["spec"]["tasks"]:
        pod = task["template"]["spec"]
        (container,) = pod["containers"]
        assert container["image"] == "mine:1"
        limits = {"cpu": "16000m", "memory": "9000M", "nvidia.com/gpu": "4", "rdma/hca": "2"}
        assert container["resources"]["limits"] == limits
        assert [port["containerPort"] for port in container["ports"]] == [29600]
        claims = {each["name"]: each.get("persistentVolumeClaim", {}).get("claimName") for each in pod["volumes"]}
        mounted = {
            (claims[each["name"]], each["mountPath"], each.get("readOnly")) for each in container["volumeMounts"]
        }
        assert {("logs", "/data", True), ("runs", "/shared", False)} <= mounted
        # Kubernetes rewrites both in a command.
        assert not re.search(r"\$[$(]", " ".join(container["command"]))
        # Volcano names the first task's pod in this variable.
        environment = {"VC_RECPLUG_0_HOSTS": "first-pod"} | {each["name"]: each["value"] for each in container["env"]}
        points += meeting_points(container["command"], environment)
    name = job["metadata"]["name"]
    assert job["spec"]["tasks"][0]["name"] == "recplug-0"
    assert points == [("localhost:29600", name), ("first-pod:29600", name)]

"""The torchx component, `recplug.dlrm`.

torchx reads this file's source to check the component. It understands neither `X | None`, `list[X]` nor postponed
annotations, and takes every function in the module for a component.
"""

import shlex
from typing import Dict, List, Optional  # noqa: UP035

from torchx import IMAGE, specs
from torchx.components import dist


class _Role(specs.Role):
    def pre_proc(self, scheduler: str, dryrun_info: specs.AppDryRunInfo) -> specs.AppDryRunInfo:
        """torchx 0.7 asks Slurm for `--gpus-per-task`, which 23.11 refuses without `--ntasks`. A node has one task."""
        for replica in dryrun_info.request.replicas.values() if scheduler == "slurm" else ():
            if gpus := replica.sbatch_opts.pop("gpus-per-task", None):
                replica.sbatch_opts["gpus-per-node"] = gpus
        return dryrun_info


def dlrm(
    *overrides: str,
    config: str = "",
    data: str = "",
    sharding: str = "",
    out: str = "",
    nodes: int = 1,
    nproc: int = 2,
    gpus: int = 0,
    cpus: int = 2,
    memory_mb: int = 4096,
    retries: int = 0,
    image: str = IMAGE,
    mounts: Optional[List[str]] = None,  # noqa: UP006, UP045
    env: Optional[Dict[str, str]] = None,  # noqa: UP006, UP045
    port: int = 29500,
    devices: Optional[Dict[str, int]] = None,  # noqa: UP006, UP045
    init_from: str = "",
    step: int = 0,
) -> specs.AppDef:
    """Trains and evaluates a DLRM with `recplug train`, on one node or several.

    Args:
        overrides: changes to the job, each as key=value, after all the flags
        config: a job config, or the name of a shipped one; without one, a job on synthetic clicks runs
        data: the file or folder to read, on every node
        sharding: a sharding config, or the name of a shipped one
        out: a folder or a URL that all nodes share, for checkpoints, summary.json and TensorBoard logs
        nodes: the number of nodes
        nproc: ranks per node
        gpus: GPUs per node, at least one per rank; 0 trains on CPU
        cpus: CPU cores per node
        memory_mb: memory per node, in MB
        retries: how often the scheduler restarts a failed job, which then resumes from its last checkpoint
        image: a container image with recplug installed, for schedulers that use one
        mounts: a container's volumes for the data and the outputs, as type=volume,src=CLAIM,dst=PATH
        env: the job's environment variables, as NAME=VALUE,NAME=VALUE
        port: where the nodes meet on the first one; jobs that may share a host need one each
        devices: other devices per node, such as RDMA adapters, by their Kubernetes names, as NAME=COUNT,NAME=COUNT
        init_from: the folder or URL of another run, from whose weights and optimizer state this one starts
        step: the step of that run's checkpoint, in place of its best
    """
    if nodes < 1 or nproc < 1:
        raise ValueError(f"--nodes and --nproc must be at least 1, not {nodes} and {nproc}")
    if gpus != 0 and gpus < nproc:
        raise ValueError(f"{nproc} ranks per node need a GPU each, and --gpus is {gpus}")
    for name, count in (devices or {}).items():
        if count < 1:
            raise ValueError(f"--devices asks for {count} of {name}, and a count must be at least 1")
    # The `--flag=value` form, and the `--` before the config, protect values that start with a dash.
    paths = {"data": data, "sharding": sharding, "out": out, "init-from": init_from, "step": step}
    arguments = [f"--{flag}={value}" for flag, value in paths.items() if value]
    arguments += [f"--set={override}" for override in overrides]
    if config:
        arguments += ["--", config]
    app = dist.ddp(
        "train",
        m="recplug",
        name="recplug/dlrm",
        image=image,
        j=f"{nodes}x{nproc}",
        cpu=cpus,
        gpu=gpus,
        memMB=memory_mb,
        max_retries=retries,
        mounts=mounts,
        rdzv_port=port,
        # A local scheduler leaves the machine's GPUs visible, and the job would take them.
        env={**(env or {}), **({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})},
    )
    app.roles[0] = _Role(**vars(app.roles[0]))
    app.roles[0].resource.devices = dict(devices or {})
    # torchx, its Slurm script and Kubernetes each rewrite `$` in their own way, so the command spells it as a code
    # that only bash reads. It is doubled for torchrun, which halves `$$`.
    for argument in arguments:
        app.roles[0].args[-1] += " " + shlex.quote(argument).replace("$", r"'$'\x24\x24''")
    return app

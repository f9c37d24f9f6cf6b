"""The torchx component, `recplug.dlrm`.

torchx reads this file's source to check the component. It understands neither `X | None` nor postponed annotations,
and takes every function in the module for a component.
"""

from torchx import IMAGE, specs
from torchx.components import dist


def dlrm(
    *overrides: str,
    config: str = "",
    data: str = "",
    out: str = "",
    nodes: int = 1,
    nproc: int = 2,
    gpus: int = 0,
    cpus: int = 2,
    memory_mb: int = 4096,
    retries: int = 0,
    image: str = IMAGE,
) -> specs.AppDef:
    """Trains and evaluates a DLRM with `recplug train`, on one node or several.

    Args:
        overrides: changes to the job, each as key=value, after all the flags
        config: the job config; without one, a job on synthetic clicks runs
        data: the file or folder to read, on every node
        out: where rank 0 writes summary.json and TensorBoard logs
        nodes: the number of nodes
        nproc: ranks per node
        gpus: GPUs per node, at least one per rank; 0 trains on CPU
        cpus: CPU cores per node
        memory_mb: memory per node, in MB
        retries: how often the scheduler restarts a failed job, which then resumes from its last checkpoint
        image: a container image with recplug installed, for schedulers that use one
    """
    if nodes < 1 or nproc < 1:
        raise ValueError(f"--nodes and --nproc must be at least 1, not {nodes} and {nproc}")
    if gpus != 0 and gpus < nproc:
        raise ValueError(f"{nproc} ranks per node need a GPU each, and --gpus is {gpus}")
    # The `--flag=value` form, and the `--` before the config, protect values that start with a dash.
    arguments = [f"--{flag}={value}" for flag, value in (("data", data), ("out", out)) if value]
    arguments += [f"--set={override}" for override in overrides]
    if config:
        arguments += ["--", config]
    return dist.ddp(
        "train",
        # torchx and then torchrun each expand `$name`, and halve `$$`.
        *(argument.replace("$", "$$$$") for argument in arguments),
        m="recplug",
        name="recplug/dlrm",
        image=image,
        j=f"{nodes}x{nproc}",
        cpu=cpus,
        gpu=gpus,
        memMB=memory_mb,
        max_retries=retries,
        # A local scheduler leaves the machine's GPUs visible, and the job would take them.
        env=None if gpus else {"CUDA_VISIBLE_DEVICES": ""},
    )

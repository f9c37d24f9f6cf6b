"""Where this process stands among a job's ranks."""

import os

import torch
import torch.distributed as dist


def is_main_process() -> bool:
    """Whether this process speaks for the job: it is rank 0, or it will start the ranks."""
    return not under_launcher() or os.environ["RANK"] == "0"


def launch_id() -> str | None:
    """Under a launcher, a name that all ranks have alike, and that its restarts keep."""
    return os.environ.get("TORCHELASTIC_RUN_ID", "none") if under_launcher() else None


def rank_device() -> torch.device:
    """The device of this rank of the current process group, or the CPU outside one."""
    on_gpu = dist.is_initialized() and dist.get_backend() == "nccl"
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def under_launcher() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))

"""A rank's device: which kernels serve it, which GPU it is, and how tensors pass between its streams."""

import os
import shutil
import sysconfig
import warnings
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch

from recplug.errors import ConfigError


def kernels_for(device: torch.device) -> Literal["numba", "triton", "torch"]:
    """Every branch between the host's code and a GPU's asks here, so tests can force it.

    The plain-torch references serve any device that has no kernels of its own, and CUDA where Triton cannot run.
    """
    if device.type == "cpu":
        return "numba"
    return _cuda_kernels() if device.type == "cuda" else "torch"


def triton_problem() -> str | None:
    """Why Triton cannot launch a kernel here, and the remedy. It builds its launcher from C on first use."""
    if find_spec("triton") is None:
        version = torch.__version__.partition("+")[0]
        return f"Triton is not installed. `pip install torch=={version} triton` adds the version that fits"
    chosen = os.environ.get("CC")
    if chosen is not None and not shutil.which(chosen):
        return f"Triton needs a C compiler, and CC is {chosen!r}, which is no program. Correct CC, or unset it"
    if chosen is None and not (shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and neither gcc nor clang is on the PATH. Install one, or name it in CC"
    # Debian's default scheme points to /usr/local, and Triton looks under /usr instead.
    include = sysconfig.get_path("include", sysconfig.get_default_scheme().replace("posix_local", "posix_prefix"))
    if not Path(include, "Python.h").is_file():
        return f"Triton needs Python.h, which is not in {include}. Install Python's headers, as in python3-dev"
    return None


@cache
def _cuda_kernels() -> Literal["triton", "torch"]:
    if problem := triton_problem():
        warnings.warn(f"recplug runs plain torch on CUDA, far more slowly than its kernels. {problem}.", stacklevel=1)
        return "torch"
    return "triton"


def own_gpu() -> torch.device:
    """The GPU that the program has made current, or the only one that it sees, or else that of its local rank."""
    current, visible = torch.cuda.current_device(), torch.cuda.device_count()
    if current != 0 or visible == 1:
        return torch.device("cuda", current)
    if (local_rank := int(os.environ.get("LOCAL_RANK", 0))) >= visible:
        raise ConfigError(
            f"LOCAL_RANK is {local_rank}, and this process sees {visible} GPUs; "
            "let each rank see only its own GPU, or all of its node's"
        )
    return torch.device("cuda", local_rank)


def current_stream(device: torch.device) -> torch.Stream | None:
    """None on the host, where work is done when its call returns."""
    return None if kernels_for(device) == "numba" else torch.get_device_module(device).current_stream()


def take_over(holders: Iterable[Any], made_on: torch.Stream | None, device: torch.device) -> None:
    """Makes tensors, or holders with a `record_stream`, safe to use on the current stream.

    It waits for the stream that they were made on, and the allocator will not reuse their memory before it is done.
    TorchRec's pipelines run the stages of a step on up to three streams.
    """
    stream = current_stream(device)
    if stream is not None and made_on is not None and stream != made_on:
        stream.wait_stream(made_on)
        for holder in holders:
            holder.record_stream(stream)

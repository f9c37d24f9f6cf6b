"""Which kernels serve a device. Every branch between the host's code and a GPU's asks here, so tests can force it."""

import os
import shutil
import sysconfig
import warnings
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch


def kernels_for(device: torch.device) -> Literal["numba", "triton", "torch"]:
    """The plain-torch references serve any device that has no kernels of its own, and CUDA where Triton cannot run."""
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

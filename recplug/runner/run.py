"""Runs a function on every rank: on local ranks started here, or as one of those that torchrun started."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from recplug.errors import ConfigError
from recplug.runner.environment import is_main_process, under_launcher
from recplug.runner.local_ranks import start_ranks
from recplug.runner.process_group import process_group
from recplug.utils.log_filters import hide_routine_warnings

Result = TypeVar("Result")

_DEFAULT_CPU_RANKS = 2


def run_on_ranks(
    function: Callable[..., Result], args: Sequence[Any] = (), nproc: int | None = None, timeout_seconds: float = 1800
) -> Result | None:
    """Calls `function(*args)` on each rank of a new process group, and returns rank 0's result.

    Starts `nproc` local ranks: by default one per GPU, or two on CPU. The call and its result must pickle. A rank's
    ConfigError, InputError or JobError is raised here as it is, and any other failure as a JobError.
    Under torchrun this process is one of the ranks, and all but rank 0 get None.
    If a rank dies or freezes, the others give up within `timeout_seconds`.
    """
    if not under_launcher():
        if nproc is None:
            nproc = torch.cuda.device_count() if torch.cuda.is_available() else _DEFAULT_CPU_RANKS
        _check_gpus(nproc)
        return start_ranks(function, args, nproc, timeout_seconds)
    started = int(os.environ["LOCAL_WORLD_SIZE"])
    if nproc not in (None, started):
        raise ConfigError(f"--nproc is {nproc}, but the launcher started {started} on this node; leave --nproc out")
    if torch.cuda.device_count() != 1:  # a scheduler may show each rank only its own; see process_group.py
        _check_gpus(started)
    hide_routine_warnings()
    with process_group(timeout_seconds):
        result = function(*args)
    return result if is_main_process() else None


def _check_gpus(nproc: int) -> None:
    if torch.cuda.is_available() and nproc > (gpus := torch.cuda.device_count()):
        raise ConfigError(
            f"{nproc} ranks need a GPU each, and this node has {gpus}; "
            "use fewer ranks, or set CUDA_VISIBLE_DEVICES='' to run on CPU"
        )

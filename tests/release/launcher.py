"""Runs `recplug` commands on ranks that live across commands, in the environment that torchrun would give them.

A command makes its own process group, so it cannot run under `on_ranks`. These ranks come from the same fork server,
which has imported TorchRec already.
"""

import io
import itertools
import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import cache

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.ranks import TIMEOUT_SECONDS


@contextmanager
def launcher():
    """Gives `run(folder, *arguments, world_size=2, status=0)`, which checks the status and gives each stderr.

    With `stop_at=N`, each rank gets a SIGTERM after N steps of a `torch.optim.Adam`.
    """
    context = multiprocessing.get_context("forkserver")
    with ExitStack() as started:

        @cache
        def pools(world_size):
            """No process serves two sizes, since TorchRec takes a collective only for a process's first model."""
            return [started.enter_context(context.Pool(1)) for _ in range(world_size)]

        def run(folder, *arguments, world_size=2, status=0, stop_at=None):
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            shared = world_size, store.port, folder, arguments, dict(os.environ), stop_at
            calls = [pool.apply_async(_rank_main, (rank, *shared)) for rank, pool in enumerate(pools(world_size))]
            for rank, call in enumerate(calls):
                found, errors = call.get(TIMEOUT_SECONDS)
                assert found == status, f"rank {rank} of `recplug {' '.join(arguments)}` ended with {found}: {errors}"
            return [call.get()[1] for call in calls]

        yield run


def _rank_main(rank, world_size, port, folder, arguments, environment, stop_at):
    torch.set_num_threads(1)
    os.environ.clear()
    os.environ.update(environment)
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size)
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.update(CUDA_VISIBLE_DEVICES="")
    os.chdir(folder)
    sys.argv = ["recplug", *arguments]
    steps = itertools.count(1)

    def stop_when_due(optimizer, *_):
        if isinstance(optimizer, torch.optim.Adam) and next(steps) == stop_at:
            signal.raise_signal(signal.SIGTERM)

    try:
        with redirect_stderr(errors := io.StringIO()), register_optimizer_step_post_hook(stop_when_due):
            runpy.run_module("recplug", run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0, errors.getvalue()
    finally:
        if dist.is_initialized():  # a command that fails leaves its group, which would fail the next one too
            dist.destroy_process_group()
    return 0, errors.getvalue()

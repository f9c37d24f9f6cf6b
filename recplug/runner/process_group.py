"""A rank's process group, from the launcher's environment, and what its failures mean."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from recplug.errors import ConfigError
from recplug.gpus import own_gpu
from recplug.runner.attempts import fresh_store
from recplug.runner.errors import JobError, RankDied, RankFroze, explaining_shortages

# Of the timeout, the share for which a rank waits on the others. The rest is for ending them all.
_WAITING_SHARE = 0.75
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Read error|(?P<late>[Tt]imed out|Application timeout)"
)


@contextmanager
def process_group(timeout_seconds: float) -> Iterator[None]:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["LOCAL_WORLD_SIZE"])))
    timeout = timedelta(seconds=_WAITING_SHARE * timeout_seconds)
    try:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
        store = fresh_store(store, rank, world_size, timeout)
        device = own_gpu() if torch.cuda.is_available() else None
        if device:
            torch.cuda.set_device(device)
            _refuse_shared_gpus(store, rank, world_size, device)
        backend = "nccl" if device else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=device
        )
        with explaining_shortages():
            yield
        # Skipped after a failure, when the other ranks may never arrive. The launcher ends them.
        dist.barrier()
    except RuntimeError as error:
        if isinstance(error, JobError) or not (lost := _LOST_PEER.search(str(error))):
            raise
        who = f"rank {os.environ['RANK']}"
        if lost["late"]:
            raise RankFroze(
                f"{who} waited {timeout.total_seconds():g} s for another rank, which seems frozen; "
                "if it is only slow, raise train.timeout_seconds"
            ) from None
        raise RankDied(f"{who} lost its connection to another rank, which has died") from None
    dist.destroy_process_group()


def _refuse_shared_gpus(store: dist.Store, rank: int, world_size: int, device: torch.device) -> None:
    """Ranks that each see one GPU all call it cuda:0, whether or not it is the same one."""
    store.set(f"recplug/gpu/{rank}", str(torch.cuda.get_device_properties(device).uuid))
    owners: dict[bytes, int] = {}
    for peer, gpu in enumerate(store.multi_get([f"recplug/gpu/{peer}" for peer in range(world_size)])):
        if owners.setdefault(gpu, peer) != peer:
            raise ConfigError(
                f"ranks {owners[gpu]} and {peer} need a GPU each, and have the same one; "
                "use fewer ranks, or set CUDA_VISIBLE_DEVICES='' to run on CPU"
            )

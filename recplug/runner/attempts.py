"""Keeps a restart's ranks from the addresses that the last attempt left in torchrun's store."""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist

_POLL_SECONDS = 0.02


def fresh_store(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    """A part of the store that only this attempt's ranks use.

    Each node counts its own restarts, so that count cannot name the attempt. Rank 0 makes a name up, and gives it to
    whoever asks. What a rank of an earlier attempt asked is answered too, and harms nothing.
    """
    own = uuid.uuid4().hex
    if rank > 0:
        store.set(f"recplug/asks/{rank}", own)
        name = store.get(f"recplug/answers/{own}").decode()
        store.set(f"recplug/joined/{name}/{rank}", "")
        return dist.PrefixStore(name, store)
    deadline = time.monotonic() + timeout.total_seconds()
    for peer in range(1, world_size):
        while not store.check([f"recplug/joined/{own}/{peer}"]):
            if time.monotonic() > deadline:
                raise RuntimeError(f"timed out waiting for rank {peer}")
            store.set(f"recplug/answers/{store.get(f'recplug/asks/{peer}').decode()}", own)
            time.sleep(_POLL_SECONDS)
    return dist.PrefixStore(own, store)

"""Runs a native loop on as many threads as torch uses."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

# Waking a thread takes about as long as converting this many values.
VALUES_PER_THREAD = 2**18


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="recplug")


# A forked child has none of the pool's threads, and would wait for them for ever.
os.register_at_fork(after_in_child=_pool.cache_clear)


def run_shares(share: Callable[[int, int], None], values: int, owners: object) -> None:
    """Calls `share(part, parts)` for each part of work on that many values.

    Each call holds on to `owners`, the tensors behind the addresses that it uses, in case the caller is interrupted.
    """
    parts = min(torch.get_num_threads(), values // VALUES_PER_THREAD)
    if parts <= 1:
        return share(0, 1)
    others = [_pool().submit(lambda part, _: share(part, parts), part, owners) for part in range(1, parts)]
    share(0, parts)
    for other in others:
        other.result()

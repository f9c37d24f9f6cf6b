"""Runs a native loop on as many threads as torch uses."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch

from recplug.formats.checks import Work
from recplug.formats.cpu.loops import measure

# Waking a thread takes about as long as converting this many values.
VALUES_PER_THREAD = 2**18


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="recplug")


# A forked child has none of the pool's threads, and would wait for them for ever.
os.register_at_fork(after_in_child=_pool.cache_clear)


def run_shares(loop: Callable[..., None], work: Work, *extra: float, owners: object) -> None:
    """Each share holds on to `owners`, the tensors behind the work's addresses, in case the caller is interrupted."""
    values, scratch_bytes = measure(work.matrices, work.blocks)
    parts = max(1, min(torch.get_num_threads(), values // VALUES_PER_THREAD))

    def share(part: int, owners: object = owners) -> None:
        loop(*work, np.empty(scratch_bytes, np.uint8), part, parts, *extra)

    others = [_pool().submit(share, part) for part in range(1, parts)]
    share(0)
    for other in others:
        other.result()

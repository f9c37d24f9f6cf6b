"""Copies of the shards that an asynchronous save writes, in host memory that the next save uses again.

Faulting fresh pages in costs several times as much as filling them. So the memory stays mapped between saves, and is
marked as free: the system takes it back only when it runs short.
"""

import itertools
import mmap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from recplug.checkpoint.local_shards import LocalShards

_CACHE_LINE = 64

_memory: list[mmap.mmap] = []


def take(tensors: Mapping[str, LocalShards]) -> dict[str, LocalShards]:
    """Copies the shards to host memory, over the last snapshot."""
    shards = [shard for entry in tensors.values() for shard in entry.local.values()]
    starts = [0, *itertools.accumulate(shard.nbytes + -shard.nbytes % _CACHE_LINE for shard in shards)]
    memory = _reserve(starts.pop())
    copies = (_like(shard, memory, start).copy_(shard) for shard, start in zip(shards, starts, strict=True))
    return {name: replace(entry, local={at: next(copies) for at in entry.local}) for name, entry in tensors.items()}


def release() -> None:
    """The snapshot's values are undefined from here on."""
    for memory in _memory:
        _advise(memory, mmap.MADV_FREE)


def _reserve(size_bytes: int) -> mmap.mmap:
    if not _memory or len(_memory[0]) < size_bytes:
        _memory.clear()
        try:
            memory = mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise OSError(f"no memory for a snapshot of {size_bytes:,} bytes; leave out asynchronous=True") from error
        _advise(memory, mmap.MADV_HUGEPAGE)
        _memory.append(memory)
    return _memory[0]


def _advise(memory: mmap.mmap, advice: int) -> None:
    with suppress(OSError):  # a kernel may refuse advice
        memory.madvise(advice)


def _like(shard: torch.Tensor, memory: mmap.mmap, start: int) -> torch.Tensor:
    """Has a storage of exactly its size, or torch's writer would copy it again."""
    if not shard.numel():
        return torch.empty_like(shard, device="cpu")
    return torch.frombuffer(memory, dtype=shard.dtype, count=shard.numel(), offset=start).view(shard.shape)

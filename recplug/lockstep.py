"""Lets ranks with different numbers of batches finish together."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

import torch
import torch.distributed as dist

from recplug.errors import ConfigError
from recplug.utils.distributed import Group, world_size

Batch = TypeVar("Batch")


def in_step(
    batches: Iterable[Batch], empty: Callable[[], Batch], *, look_ahead: int = 8, group: Group = None
) -> Iterator[Batch]:
    """Yields this rank's batches, and then empty ones until every rank has run out. Every rank has to call it.

    Args:
        batches: This rank's batches, of which there may be none.
        empty: Makes a batch of no samples.
        look_ahead: How many batches a rank reads ahead. The ranks take one all-reduce for that many steps.
        group: The ranks that train together; by default all.

    Raises:
        ConfigError: If `look_ahead` is below 1.

    Example:
        for batch in recplug.in_step(loader, empty=make_batch_of_no_samples):
            train_step(batch)
    """
    if look_ahead < 1:
        raise ConfigError(f"look_ahead must be at least 1, not {look_ahead}")
    source = iter(batches)
    while True:
        own = list(islice(source, look_ahead))
        steps = _most(len(own), group)
        yield from own
        yield from (empty() for _ in range(steps - len(own)))
        if steps < look_ahead:
            return


def _most(count: int, group: Group) -> int:
    if world_size(group) == 1:
        return count
    counts = torch.tensor(count, device="cpu" if "cpu" in dist.get_backend_config(group) else "cuda")
    dist.all_reduce(counts, dist.ReduceOp.MAX, group)
    return int(counts)

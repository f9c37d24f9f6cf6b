"""Lets ranks with different numbers of batches finish together."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import torch.distributed as dist

from recplug.errors import ConfigError
from recplug.utils.distributed import Group, model_group, own_rank, world_size

Batch = TypeVar("Batch")


def in_step(
    batches: Iterable[Batch], empty: Callable[[], Batch], *, look_ahead: int = 8, group: Group = None
) -> Iterator[Batch]:
    """Yields this rank's batches, and then empty ones until every rank has run out. Every rank has to call it.

    The ranks agree through the group's store and take no collective, so a pipeline may read it on another thread.

    Args:
        batches: This rank's batches, of which there may be none.
        empty: Makes a batch of no samples.
        look_ahead: How many batches a rank reads ahead. The ranks compare their counts once for that many steps.
        group: The ranks that train together; by default those of the model that recplug has sharded last, or all.

    Raises:
        ConfigError: If `look_ahead` is below 1.

    Example:
        for batch in recplug.in_step(loader, empty=make_batch_of_no_samples):
            train_step(batch)
    """
    if look_ahead < 1:
        raise ConfigError(f"look_ahead must be at least 1, not {look_ahead}")
    group = model_group() if group is None else group
    return _padded(iter(batches), empty, look_ahead, _Maximum(group) if world_size(group) > 1 else lambda count: count)


def _padded(
    source: Iterator[Batch], empty: Callable[[], Batch], look_ahead: int, most: Callable[[int], int]
) -> Iterator[Batch]:
    while True:
        own = list(islice(source, look_ahead))
        steps = most(len(own))
        yield from own
        yield from (empty() for _ in range(steps - len(own)))
        if steps < look_ahead:
            return


class _Maximum:
    """Each call gives the largest of the ranks' counts. The last rank to arrive works it out."""

    def __init__(self, group: Group) -> None:
        store: Any = (group or dist.group.WORLD).get_group_store()  # type: ignore[union-attr]
        number = store.add(f"recplug/in_step/calls/{own_rank(group)}", 1)
        # A connection of its own, or other users of the store would have to wait while this one does.
        self._store: Any = dist.PrefixStore(f"recplug/in_step/{number}", store.clone())
        self._ranks, self._turn = world_size(group), 0

    def __call__(self, count: int) -> int:
        store, self._turn = self._store, self._turn + 1
        store.append(f"{self._turn}/counts", f"{count} ")
        if store.add(f"{self._turn}/arrived", 1) == self._ranks:
            for key in ("counts", "arrived", "most"):
                store.delete_key(f"{self._turn - 1}/{key}")
            store.set(f"{self._turn}/most", str(max(map(int, store.get(f"{self._turn}/counts").split()))))
        return int(store.get(f"{self._turn}/most"))

"""Collectives on Python objects, by which an error or a difference on one rank is raised on all of them."""

import os
import socket
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from recplug.errors import ConfigError, InputError

Result = TypeVar("Result")
Group = dist.ProcessGroup | None

SIMULATED_BACKEND = "simulated"

_model_group: list[tuple[Group, Group]] = []  # with the world that it was a part of


def own_rank(group: Group = None) -> int:
    return dist.get_rank(group) if dist.is_initialized() else 0


def world_size(group: Group = None) -> int:
    return dist.get_world_size(group) if dist.is_initialized() else 1


def _is_alone(group: Group) -> bool:
    """torch's fake backend and the benchmark's simulated one have one real rank, which stands for all."""
    return world_size(group) == 1 or dist.get_backend(group) in ("fake", SIMULATED_BACKEND)


def is_simulated(group: Group = None) -> bool:
    return dist.is_initialized() and dist.get_backend(group) == SIMULATED_BACKEND


def is_gloo(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether the group sends this device's tensors by gloo, from host memory."""
    return device.type == "cpu" and "cpu:gloo" in dist.get_backend_config(group).split(",")


def collective_device(group: Group = None) -> torch.device:
    """Where a tensor has to be for the group to send it."""
    return torch.device("cpu" if not dist.is_initialized() or "cpu" in dist.get_backend_config(group) else "cuda")


def remember_model_group(group: dist.ProcessGroup) -> None:
    _model_group[:] = [(dist.group.WORLD, group)]


def model_group() -> Group:
    """The group of the model that recplug has sharded last in this process, or None, which means all ranks."""
    return next((group for world, group in _model_group if world is dist.group.WORLD), None)


def gather(value: Result, group: Group = None) -> list[Result]:
    if _is_alone(group):
        return [value] * world_size(group)
    values: list[Any] = [None] * world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def spans_hosts(group: Group = None) -> bool:
    """Whether the ranks have different host names, or a launcher has started them as different nodes."""
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE") or world_size())
    node = os.environ.get("GROUP_RANK") or str(own_rank() // per_node)
    return len(set(gather((socket.gethostname(), node), group))) > 1


def from_rank_0(value: Result, group: Group = None) -> Result:
    values = [value]
    if not _is_alone(group):
        dist.broadcast_object_list(values, group=group, group_src=0)
    return values[0]


def all_or_none(work: Callable[[], Result], group: Group = None) -> Result:
    """Calls `work`, which takes no collective. If it raises on any rank, all ranks raise."""
    try:
        result = work()
    except Exception as error:
        known = next((kind for kind in (ConfigError, InputError, OSError) if isinstance(error, kind)), None)
        gather((known, str(error)) if known else (RuntimeError, repr(error)), group)
        raise
    for rank, failure in enumerate(gather(None, group)):
        if failure:
            kind, message = failure
            raise kind(f"{message} (on rank {rank})")
    return result


def on_rank_0(work: Callable[[], Result], group: Group = None) -> Result:
    """Rank 0 alone calls `work`, which takes no collective. All ranks get its result, or its error."""
    result: Any = all_or_none(lambda: None if own_rank(group) else work(), group)
    return from_rank_0(result, group)


def agree(facts: Mapping[str, Any], group: Group = None) -> None:
    """Raises a ConfigError on every rank unless all have the same facts."""
    first = from_rank_0(facts, group)
    differences = (
        f"ranks disagree on {name}: rank 0 has {first.get(name, 'none')}, and rank {own_rank(group)} "
        f"{facts.get(name, 'none')}; give every rank the same model, config and plan"
        for name in {**first, **facts}
        if first.get(name) != facts.get(name)
    )
    for difference in gather(next(differences, None), group):
        if difference:
            raise ConfigError(difference)

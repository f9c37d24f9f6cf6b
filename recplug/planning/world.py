"""The ranks that a model is sharded over, and this rank's device."""

import atexit
import logging
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from recplug.config import Cluster, Table
from recplug.errors import ConfigError
from recplug.utils.devices import own_gpu

logger = logging.getLogger("recplug")


class World(NamedTuple):
    """The number of ranks, in all and on each host."""

    total: int
    per_host: int

    @property
    def hosts(self) -> int:
        return self.total // self.per_host


def device_for(model: nn.Module, group: dist.ProcessGroup | None = None) -> torch.device:
    """The model's GPU if it is on one; else a GPU if the process group serves only those; else the CPU."""
    for parameter in model.parameters():
        if parameter.is_cuda:
            return parameter.device
    if not torch.cuda.is_available() or (dist.is_initialized() and "nccl" not in dist.get_backend_config(group)):
        return torch.device("cpu")
    bound = (group or dist.group.WORLD).bound_device_id if dist.is_initialized() else None  # type: ignore[union-attr]
    return bound or own_gpu()


def ranks_for(cluster: Cluster, world_size: int) -> World:
    if world_size < 1:
        raise ConfigError(f"the world size must be at least 1, not {world_size}")
    if cluster.hosts is None:
        local = int(os.environ.get("LOCAL_WORLD_SIZE", torch.cuda.device_count() or world_size))
        return World(world_size, local if world_size % local == 0 else world_size)
    if world_size % cluster.hosts:
        raise ConfigError(f"cluster.hosts is {cluster.hosts}, which does not divide the world size of {world_size}")
    return World(world_size, world_size // cluster.hosts)


def check_ranks(name: str, entry: Table, ranks: World) -> None:
    """Refuses a table whose entry names ranks that its sharding cannot have in this world."""
    placed = entry.placed_ranks or ()
    if outside := [rank for rank in placed if rank >= ranks.total]:
        raise ConfigError(f"table {name!r} is placed on rank {outside[0]}, but the world size is {ranks.total}")
    hosts = [rank // ranks.per_host for rank in placed]
    whole_hosts = tuple(host * ranks.per_host + i for host in hosts[:: ranks.per_host] for i in range(ranks.per_host))
    need = None
    if entry.sharding == "table_column_wise" and len(set(hosts)) > 1:
        need = "ranks of one host"
    elif entry.sharding == "table_row_wise" and (placed != whole_hosts or len(placed) > ranks.per_host):
        need = "all the ranks of one host, in order"
    elif entry.sharding == "grid_shard" and placed != whole_hosts:
        need = "all the ranks of each of its hosts, in order"
    if need:
        raise ConfigError(
            f"table {name!r} is {entry.sharding}, so `ranks` must be {need}, not {list(placed)}; "
            f"a host has {ranks.per_host} ranks, unless cluster.hosts says otherwise"
        )


def join(device: torch.device) -> None:
    """Makes sure of a default process group: the existing one, the launcher's, or a new one of a single rank."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise ConfigError(
                f"this looks like one rank of a launch, but {missing[0]} is not set; start it by torchrun"
            )
        dist.init_process_group(backend)
    else:
        logger.warning("recplug found no process group, and made one of a single rank. Start more with torchrun.")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()

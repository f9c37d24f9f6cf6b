"""What tables keep in memory, and whether the ranks have that much: on their host, in their cgroups and on their GPU.

The limits of a plan are totals and not what is free just now, so that it is the same from run to run.
"""

import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import torch
from torchrec.distributed.planner.types import Storage
from torchrec.distributed.types import ParameterSharding, ShardingPlan

from recplug.errors import ConfigError, quote
from recplug.planning.costs import Load, gigabytes, storage_for
from recplug.planning.search import Search
from recplug.utils import distributed
from recplug.utils.arrays import Ints

_FIX = "add hosts, or give the tables fewer rows, fewer columns or an optimizer with less state"


class TooLarge(ConfigError):
    """Tables that the ranks' real memory cannot hold."""


class MemoryLimit(NamedTuple):
    """The memory of one host, cgroup or GPU. Ranks that report the same one share it."""

    name: str
    size_bytes: int
    identity: str
    on_gpu: bool = False


RanksByLimit = dict[MemoryLimit, list[int]]


def stored_by_rank(load: Load, shape: Sequence[int], placement: ParameterSharding, world_size: int) -> Ints:
    if placement.sharding_type == "data_parallel":
        return np.full(world_size, load.stored_bytes(shape[0], shape[1], replicated=True))
    stored = np.zeros(world_size, np.int64)
    for rank, shard in zip(placement.ranks, placement.sharding_spec.shards, strict=True):
        stored[rank] += load.stored_bytes(shard.shard_sizes[0], shard.shard_sizes[1], replicated=False)
    return stored


def plan_storage(plan: ShardingPlan, search: Search) -> list[Storage]:
    """By rank: weights and optimizer state."""
    config, world_size, device_type = search.config, search.ranks.total, search.device_type
    by_rank = [Storage(hbm=0, ddr=0) for _ in range(world_size)]
    for module in search.modules:
        for name, placement in plan.plan[module.path].items():
            stored = stored_by_rank(module.load(name, config), module.weights[name].shape, placement, world_size)
            for rank in np.flatnonzero(stored):
                by_rank[rank] += storage_for(device_type, placement.compute_kernel, int(stored[rank]))
    return by_rank


def overflow(by_rank: Sequence[Storage], limits: RanksByLimit, share: float = 1) -> str | None:
    """If the ranks of some limit need more than `share` of it, a phrase that says so."""
    for limit, ranks in limits.items():
        needed = sum(by_rank[rank].hbm if limit.on_gpu else by_rank[rank].ddr for rank in ranks)
        if needed > share * limit.size_bytes:
            sharers = f"rank {ranks[0]}" + (f" and {len(ranks) - 1} more" if ranks[1:] else "")
            return f"needs {gigabytes(needed)} on {sharers}, and {limit.name} has {gigabytes(limit.size_bytes)}"
    return None


def check_plan(by_rank: Sequence[Storage], limits: RanksByLimit) -> None:
    if problem := overflow(by_rank, limits):
        raise TooLarge(f"the plan {problem}; place or replicate fewer tables by hand, {_FIX}")


def check_total(search: Search, limits: RanksByLimit) -> None:
    """Refuses tables that no plan could fit."""
    sizes = [
        (module.load(name, search.config).stored_bytes(weight.size(0), weight.size(1), replicated=False), name)
        for module in search.modules
        for name, weight in module.weights.items()
    ]
    needed, held = sum(size for size, _ in sizes), _most_bytes(limits, on_gpu=False) + _most_bytes(limits, on_gpu=True)
    if needed > held:
        size, name = max(sizes)
        raise TooLarge(
            f"the tables and their optimizer state need {gigabytes(needed)}, of which {quote(name)} takes "
            f"{gigabytes(size)}, and the ranks have {gigabytes(held)} of memory in all; {_FIX}"
        )


def even_share_bytes(limits: RanksByLimit, on_gpu: bool) -> int:
    """The most that each rank can take, if all that share a limit take as much."""
    return min(limit.size_bytes // len(ranks) for limit, ranks in limits.items() if limit.on_gpu == on_gpu)


def _most_bytes(limits: RanksByLimit, on_gpu: bool) -> int:
    """Limits lie inside one another, so each holds the lesser of its own size and the sum of those inside it."""
    outermost: list[tuple[set[int], int]] = []
    for limit, ranks in sorted(limits.items(), key=lambda pair: len(pair[1])):
        if limit.on_gpu == on_gpu:
            members = set(ranks)
            inside = [each for each in outermost if each[0] <= members]
            covered = sum(len(each[0]) for each in inside) == len(members)
            size = min(limit.size_bytes, sum(each[1] for each in inside)) if covered else limit.size_bytes
            outermost = [*(each for each in outermost if not each[0] <= members), (members, size)]
    return sum(size for _, size in outermost)


def gather_limits(device: torch.device, group: distributed.Group = None) -> RanksByLimit:
    """Every rank has to call this."""
    own = host_limits()
    if device.type == "cuda":
        size = torch.cuda.get_device_properties(device).total_memory
        own.append(MemoryLimit(f"the GPU of rank {distributed.own_rank(group)}", size, "", on_gpu=True))
    if distributed.is_simulated(group):  # each rank stands for one with a machine like this to itself
        ranks_in_world = range(distributed.world_size(group))
        return {limit._replace(identity=f"{limit.identity} {rank}"): [rank] for rank in ranks_in_world for limit in own}
    ranks = defaultdict(list)
    for rank, limits in enumerate(distributed.gather(own, group)):
        for limit in limits:
            ranks[limit].append(rank)
    return dict(ranks)


def host_limits(root: Path = Path("/")) -> list[MemoryLimit]:
    """The host's memory and swap, and each lower limit of a cgroup that this process is in."""
    sizes = dict(re.findall(r"(MemTotal|SwapTotal):\s*(\d+) kB", _read(root / "proc/meminfo")))
    memory = 1024 * int(sizes.get("MemTotal", 0)) or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    swap = 1024 * int(sizes.get("SwapTotal", 0))
    # Containers on different hosts may have one name.
    host, boot = platform.node(), _read(root / "proc/sys/kernel/random/boot_id")
    limits = [MemoryLimit(f"host {host}", memory + swap, boot)]
    for folder in _memory_cgroups(root):
        version_2 = _limit(folder / "memory.max") + min(swap, _limit(folder / "memory.swap.max"))
        version_1 = min(_limit(folder / "memory.limit_in_bytes") + swap, _limit(folder / "memory.memsw.limit_in_bytes"))
        if (limit := min(version_1, version_2)) < memory + swap:
            limits.append(MemoryLimit(f"the cgroup on host {host}", limit, f"{boot} {folder.stat().st_ino}"))
    return limits


def fits_in_free_memory(own_bytes: int) -> bool:
    """Whether, on every host, what its ranks ask for is at most half of what is free now. Every rank has to call it."""
    reports = distributed.gather((host_limits()[0], own_bytes, free_host_bytes()))
    asked: dict[MemoryLimit, int] = defaultdict(int)
    for host, size_bytes, _ in reports:
        asked[host] += size_bytes
    return all(2 * asked[host] <= free_bytes for host, _, free_bytes in reports)


def free_host_bytes(root: Path = Path("/")) -> int:
    """What this process can still take without swapping, with the caches that the system would give up."""
    free = [1024 * _field(root / "proc/meminfo", "MemAvailable:")]
    for folder in _memory_cgroups(root):
        for limit, usage, cache in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            free.append(_limit(folder / limit) - _field(folder / usage, "") + _field(folder / "memory.stat", cache))
    return min(free)


def _field(path: Path, name: str) -> int:
    found = re.search(rf"^{name}\s*(\d+)", _read(path), re.M)
    return int(found[1]) if found else 0


def _memory_cgroups(root: Path) -> Iterator[Path]:
    """This process's own, and those above it as far as they are mounted."""
    own = _read(root / "proc/self/cgroup")
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) /(\S+) .* - (cgroup2?) \S+ (\S+)", _read(root / "proc/self/mountinfo"), re.M
    )
    seen = set()
    for top, mount, kind, options in mounts:
        found = re.search(r"^0::(.*)" if kind == "cgroup2" else r"^\d+:[^:]*\bmemory\b[^:]*:(.*)", own, re.M)
        if found and (kind == "cgroup2" or "memory" in options.split(",")):
            path = PurePosixPath(found[1])
            for each in (path, *path.parents):
                if each.is_relative_to(top) and ".." not in path.parts and (kind, each) not in seen:
                    seen.add((kind, each))
                    yield root / mount / each.relative_to(top)


def _limit(path: Path) -> int:
    text = _read(path)
    return int(text) if text.isdigit() else 2**63


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:  # not every system has each file
        return ""

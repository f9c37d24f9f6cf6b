"""The memory that ranks really have: their host's, their cgroups' and their GPU's.

The limits are totals and not what is free just now, so that a plan is the same from run to run.
"""

import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import torch

from recplug.utils import distributed


class MemoryLimit(NamedTuple):
    """The memory of one host, cgroup or GPU. Ranks that report the same one share it."""

    name: str
    size_bytes: int
    identity: str
    on_gpu: bool = False


RanksByLimit = dict[MemoryLimit, list[int]]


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

"""What tables keep in memory, and whether the ranks have that much."""

from collections.abc import Sequence

import numpy as np
from torchrec.distributed.planner.types import Storage
from torchrec.distributed.types import ParameterSharding, ShardingPlan

from recplug.errors import ConfigError, quote
from recplug.planning.costs import Load, gigabytes, storage_for
from recplug.planning.memory_limits import RanksByLimit
from recplug.planning.search import Search
from recplug.utils.arrays import Ints

_FIX = "add hosts, or give the tables fewer rows, fewer columns or an optimizer with less state"


class TooLarge(ConfigError):
    """Tables that the ranks' real memory cannot hold."""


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

"""A handful of candidate plans. TorchRec's proposers change one table at a time, and take too long for many tables."""

from collections import defaultdict
from typing import Any

from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.types import Proposer, ShardingOption

from recplug.planning.costs import device_bytes

# The most that one shard may take of a rank's fair share of the time, and of its memory.
_TIME_SHARES = (float("inf"), 1, 1 / 4)
_MEMORY_SHARES = (1, 1 / 2, 1 / 8, 1 / 64, 0)


class CappedProposer(Proposer):
    """Gives each table its fastest option under a cap on the size of a shard. Tighter caps split more tables."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._proposals: list[tuple[float, list[ShardingOption]]] = []

    def load(self, search_space: list[ShardingOption], enumerator: Any = None) -> None:
        topology = self._topology
        tables = defaultdict(list)
        for option in search_space:
            shard = option.shards[0]
            copies = len(option.shards) if option.sharding_type == "data_parallel" else 1
            tables[option.fqn].append(
                (option.total_perf, shard.perf.total, copies * device_bytes(shard.storage, topology), option)
            )
        fair_ms = sum(min(each[0] for each in options) for options in tables.values()) / topology.world_size
        memory = device_bytes(topology.devices[0].storage, topology)

        distinct: dict[tuple[int, ...], tuple[float, list[ShardingOption]]] = {}
        for memory_share in _MEMORY_SHARES:
            for time_share in _TIME_SHARES:
                caps = time_share * fair_ms, memory_share * memory
                proposal = [
                    min(options, key=lambda each: (max(each[2], caps[1]), max(each[1], caps[0]), each[0]))[3]
                    for options in tables.values()
                ]
                distinct.setdefault(tuple(map(id, proposal)), (memory_share, proposal))
        self._proposals = list(distinct.values())

    def propose(self) -> list[ShardingOption] | None:
        return self._proposals[0][1] if self._proposals else None

    def feedback(self, partitionable: bool, **_: Any) -> None:
        memory_share = self._proposals.pop(0)[0]
        if partitionable:  # a tighter cap on memory would only cost time
            self._proposals = [each for each in self._proposals if each[0] == memory_share]

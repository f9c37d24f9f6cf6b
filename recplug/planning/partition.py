"""Puts shards on the ranks that the config names, and lets TorchRec balance the others around them."""

import copy

from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner
from torchrec.distributed.planner.types import PlannerError, PlannerErrorType, ShardingOption

from recplug.config import ShardingConfig
from recplug.planning.costs import device_bytes, gigabytes


class Partitioner(GreedyPerfPartitioner):
    def __init__(self, config: ShardingConfig) -> None:
        super().__init__()
        self._config = config
        self.last_problem = ""

    def partition(self, proposal: list[ShardingOption], storage_constraint: Topology) -> list[ShardingOption]:
        topology = copy.deepcopy(storage_constraint)
        free = []
        for option in proposal:
            ranks = self._config.table(option.name).placed_ranks
            if ranks is None:
                free.append(option)
                continue
            for shard, rank in zip(option.shards, ranks, strict=True):
                device = topology.devices[rank]
                if not shard.storage.fits_in(device.storage):
                    self.last_problem = f"table {option.name!r} does not fit in the memory left on rank {rank}"
                    raise PlannerError(error_type=PlannerErrorType.PARTITION, message=self.last_problem)
                shard.rank = rank
                device.storage -= shard.storage
                device.perf += shard.perf
        try:
            super().partition(free, topology)
        except PlannerError:
            sizes = {option.name: device_bytes(option.total_storage, topology) for option in proposal}
            left = [option.name for option in free if any(shard.rank is None for shard in option.shards)] or sizes
            self.last_problem = (
                f"the tables need {gigabytes(sum(sizes.values()))} in all, "
                f"and table {max(left, key=sizes.__getitem__)!r} finds no memory"
            )
            raise
        return proposal

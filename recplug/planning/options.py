"""The ways of sharding each table that the config leaves to TorchRec's planner, each with its costs."""

from collections.abc import Sequence
from itertools import accumulate

from torch import nn
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import ParameterConstraints, Shard, ShardingOption
from torchrec.distributed.types import ModuleSharder

from recplug.config import OwnOptimizer, ShardingConfig
from recplug.embedding.tables import POOLED_SHARDINGS, SEQUENCE_SHARDINGS
from recplug.errors import ConfigError
from recplug.planning.costs import Costs, device_bytes, gigabytes
from recplug.planning.modules import Shardable
from recplug.planning.shard_sizes import ShardSizes, check_ranks, shard_sizes


class Enumerator(EmbeddingEnumerator):
    def __init__(self, modules: Sequence[Shardable], config: ShardingConfig, costs: Costs) -> None:
        self._shardables = {module.path: module for module in modules}
        self._config = config
        self._costs = costs
        constraints = {}
        for module in sorted(modules, key=lambda module: not module.ours):  # of two with one name, the stricter wins
            for name in module.weights:
                entry = config.table(name)
                check_ranks(name, entry, costs.ranks)
                self._check_entry(name, module)
                shardings = [entry.sharding] if entry.sharding else list(POOLED_SHARDINGS)
                if not self._may_replicate(name, module):
                    shardings = [each for each in shardings if each != "data_parallel"]
                kernels = [entry.compute_kernel] if entry.compute_kernel else None
                constraints[name] = ParameterConstraints(sharding_types=shardings, compute_kernels=kernels)
        super().__init__(costs.topology, config.cluster.batch_size_per_rank, constraints)

    def _may_replicate(self, name: str, module: Shardable) -> bool:
        entry = self._config.table(name)
        # TorchRec's sharders leave a data-parallel table to the dense optimizer.
        is_left = self._config.optimizer is None or entry.optimizer.name == "external"
        return not (entry.comm.lossy or entry.compute_kernel) and (module.ours or is_left)

    def _check_entry(self, name: str, module: Shardable) -> None:
        entry, kind = self._config.table(name), module.kind
        problem = None
        if not module.ours and entry.comm.lossy:
            problem = f"cannot have a `comm` of its own: recplug does not shard a {kind}"
        elif not module.ours and entry.optimizer not in (OwnOptimizer(), OwnOptimizer(name="external")):
            problem = f"cannot have an `optimizer` of its own: recplug does not shard a {kind}"
        elif not module.ours and (self._config.is_manual(name) or self._config.max_gradient_of(name)):
            problem = f"cannot have `step: manual` or a `max_gradient`: recplug does not shard a {kind}"
        elif not module.ours and self._costs.topology.compute_device == "cpu" and _needs_own_kernel(self._config):
            problem = f"cannot have Adam or a weight_decay on CPU: recplug does not shard a {kind}"
        elif not module.ours and module.is_frozen(name):
            problem = f"is frozen, but TorchRec's sharder would train it: recplug does not shard a {kind}"
        elif not module.ours and module.weights[name].size(1) % 4:
            problem = f"needs a dim that is a multiple of 4: recplug does not shard a {kind}"
        elif entry.sharding == "data_parallel" and not self._may_replicate(name, module):
            problem = f"cannot have the config's optimizer while it is data_parallel: recplug does not shard a {kind}"
        elif module.managed and entry.sharding not in (None, "row_wise"):
            problem = f"has managed collisions, so it is row_wise, and cannot be {entry.sharding}"
        elif entry.sharding and not module.pooled and entry.sharding not in SEQUENCE_SHARDINGS:
            problem = f"is in a {kind}, so it cannot be {entry.sharding}; choose from {', '.join(SEQUENCE_SHARDINGS)}"
        elif entry.compute_kernel not in (None, "fused") and self._costs.topology.compute_device == "cpu":
            problem = f"has the {entry.compute_kernel} kernel, which needs a GPU"
        if problem:
            raise ConfigError(f"table {name!r} {problem}")

    def _get_num_buckets(self, parameter: str, module: nn.Module) -> int | None:
        """TorchRec refuses a managed-collision table with the default of one bucket, which it can split evenly."""
        try:
            return super()._get_num_buckets(parameter, module)
        except ValueError as error:
            if "(1 buckets" in str(error):
                return None
            raise ConfigError(f"table {parameter!r} needs a number of buckets that the world size divides") from None

    def populate_estimates(self, sharding_options: list[ShardingOption]) -> None:
        """Drops the shards, which TorchRec would take minutes to copy for many ranks. `enumerate` makes them anew."""
        for option in sharding_options:
            if (module := self._shardables[option.path]).ours and not module.managed:
                option.shards = []

    def enumerate(self, module: nn.Module, sharders: list[ModuleSharder]) -> list[ShardingOption]:
        try:
            offered = super().enumerate(module, sharders)
        except RuntimeError as error:  # one of TorchRec's own sharders lacks what the config asks for
            raise ConfigError(str(error).partition(" To debug")[0]) from None
        by_table: dict[str, list[ShardingOption]] = {}
        for option in offered:
            if self._give_shards(option):
                by_table.setdefault(option.fqn, []).append(option)
        # TorchRec offers them in the order of a set, which would break ties differently in each run.
        return [option for options in by_table.values() for option in self._fitting(sorted(options, key=_simplest))]

    def _give_shards(self, option: ShardingOption) -> bool:
        """Gives the option its shards and their costs. False if it only repeats another under a different name."""
        module, entry, sharding = self._shardables[option.path], self._config.table(option.name), option.sharding_type
        ranks, (rows, dim) = self._costs.ranks, option.tensor.shape
        if (module.ours or entry.ranks) and not module.managed:  # TorchRec cuts a managed table at its buckets
            shape = shard_sizes(option.name, rows, dim, sharding, entry, ranks)
            if not entry.sharding and self._is_redundant(sharding, shape):
                return False
            starts = [0, *accumulate(shape.rows)]
            option.shards = [
                Shard(size=[height, shape.width], offset=[start, block * shape.width])
                for _ in range(ranks.total if sharding == "data_parallel" else 1)
                for block in range(shape.blocks)
                for start, height in zip(starts, shape.rows, strict=False)
            ]
        else:
            heights = {shard.offset[0]: shard.size[0] for shard in option.shards}
            shape = ShardSizes(list(heights.values()), dim // option.shards[0].size[1], option.shards[0].size[1])
            if sharding == "grid_shard" and not entry.sharding:
                return False
        load = module.load(option.name, self._config)
        costs = {
            height: self._costs.of_shard(load, sharding, option.compute_kernel, shape, height)
            for height in {shard.size[0] for shard in option.shards}
        }
        for shard in option.shards:
            shard.storage, shard.perf = costs[shard.size[0]]
        return True

    def _is_redundant(self, sharding: str, shape: ShardSizes) -> bool:
        ranks = self._costs.ranks
        if ranks.total == 1:  # table-wise, so that one rank shows what a lossy format does to every table
            return sharding != "table_wise"
        if sharding in ("table_row_wise", "table_column_wise", "grid_shard") and 1 in (ranks.hosts, ranks.per_host):
            return True
        return 0 in shape.rows or (shape.blocks == 1 and sharding in ("column_wise", "table_column_wise", "grid_shard"))

    def _fitting(self, options: list[ShardingOption]) -> list[ShardingOption]:
        topology = self._costs.topology
        memory = topology.devices[0].storage
        if fitting := [each for each in options if each.shards[0].storage.fits_in(memory)]:
            return fitting
        smallest = min(options, key=lambda each: each.shards[0].storage.hbm + each.shards[0].storage.ddr)
        storage = smallest.shards[0].storage
        needed, limit = device_bytes(storage, topology), device_bytes(memory, topology)
        fix = "split it further, add ranks, or raise cluster.memory_per_rank_gb"
        if needed <= limit:
            needed, limit = storage.ddr, memory.ddr
            fix = "that is TorchRec's limit on the host memory beside a GPU, so split it further, or add ranks"
        raise ConfigError(
            f"table {smallest.name!r} needs {gigabytes(needed)} on a rank as {smallest.sharding_type}, the least "
            f"that the config allows, and a rank has {gigabytes(limit)} for tables; {fix}"
        )


def _needs_own_kernel(config: ShardingConfig) -> bool:
    return config.optimizer is not None and ("adam" in config.optimizer.name or bool(config.optimizer.weight_decay))


def _simplest(option: ShardingOption) -> tuple[int, str]:
    return POOLED_SHARDINGS.index(option.sharding_type), option.compute_kernel

"""TorchRec's planner, fitted with the enumerator, costs, proposer and partitioner that follow the config."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner, SortBy
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import (
    ParameterConstraints,
    Partitioner,
    PerfModel,
    PlannerError,
    PlannerErrorType,
    Proposer,
    Shard,
    ShardingOption,
    Storage,
)
from torchrec.distributed.types import ModuleSharder, ShardingPlan
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from recplug.config import OwnOptimizer, ShardingConfig
from recplug.embedding.optim.arguments import optimizer_params
from recplug.embedding.resolve import table_configs
from recplug.embedding.tables import EVEN_ENOUGH, POOLED_SHARDINGS, SEQUENCE_SHARDINGS
from recplug.errors import ConfigError, did_you_mean, quote
from recplug.planning.costs import Costs, ShardSizes, device_bytes, gigabytes, shard_sizes
from recplug.planning.modules import Shardable, shardable_modules
from recplug.planning.traffic import Measured
from recplug.planning.world import check_ranks, ranks_for
from recplug.utils.log_filters import quiet_torchrec

# The most that one shard may take of a rank's fair share of the time, and of its memory.
_TIME_SHARES = (float("inf"), 1, 1 / 4)
_MEMORY_SHARES = (1, 1 / 2, 1 / 8, 1 / 64, 0)
# With measured ids, a plan whose busiest rank has 10% more lookups than the mean counts as 5% slower.
_UNEVEN_LOOKUPS = 0.5
_WORTH_A_CUT = 1.05  # the busiest of equal shards, over the busiest of shards that are cut by their ids


class Search:
    """A model's tables and the config, checked against each other. `within` plans them under a cap on memory."""

    def __init__(
        self,
        model: nn.Module,
        config: ShardingConfig,
        world_size: int,
        device_type: str,
        sharders: Sequence[ModuleSharder],
        measured: Measured,
    ) -> None:
        if measured and "batch_size_per_rank" not in config.cluster.model_fields_set:
            size = {"batch_size_per_rank": max(1, *(round(each.samples) for each in measured.values()))}
            config = config.model_copy(update={"cluster": config.cluster.model_copy(update=size)})
        self.config, self.device_type, self.measured = config, device_type, measured
        self.ranks = ranks_for(config.cluster, world_size)
        self._model, self._sharders = model, list(sharders)
        self.modules = list(shardable_modules(model, self._sharders))
        if not self.modules:
            raise ConfigError(
                "the model has no EmbeddingBagCollection or other TorchRec module that is yet to be sharded"
            )
        optimizer_params(config.optimizer, device_type)  # refuses one that the device lacks
        config.check_patterns(dict.fromkeys(name for module in self.modules for name in module.weights))
        pooled = [table_configs(each.module) for each in self.modules if each.ours and each.pooled]
        keys = [key for tables in pooled for names in get_embedding_names_by_table(tables) for key in names]
        if unknown := [key for key in config.output_order if key not in keys]:
            hint = did_you_mean(unknown[0], keys) if keys else "recplug shards no pooled collection here, so remove it"
            raise ConfigError(f"output_order: no pooled output has {quote(unknown[0])}; {hint}")

    def within(self, cap_bytes: float) -> ShardingPlan:
        """The fastest plan in which no rank's tables and lookups take more than this of its device's memory."""
        config, ranks = self.config, self.ranks
        topology = Topology(
            world_size=ranks.total,
            local_world_size=ranks.per_host,
            compute_device=self.device_type,
            **{"hbm_cap" if self.device_type == "cuda" else "ddr_cap": max(int(cap_bytes), 1)},  # 0 means its default
            created_by_factory=True,  # or it logs that the job will fail
        )
        partitioner, costs = _Partitioner(config), Costs(topology, config.cluster, ranks, config.transport == "auto")
        planner = EmbeddingShardingPlanner(
            topology=topology,
            batch_size=config.cluster.batch_size_per_rank,
            enumerator=_Enumerator(self.modules, config, costs, self.measured),
            storage_reservation=FixedPercentageStorageReservation(0),
            proposer=_CappedProposer(topology),
            partitioner=partitioner,
            performance_model=_Rating(costs, _UNEVEN_LOOKUPS if self.measured else 0),
            stats=[],
        )
        try:
            with quiet_torchrec():
                return planner.plan(self._model, self._sharders)
        except PlannerError:
            raise ConfigError(
                f"no plan fits {ranks.total} ranks with {gigabytes(cap_bytes)} each for tables: "
                f"{partitioner.last_problem}; add ranks, "
                "place fewer tables by hand, or raise cluster.memory_per_rank_gb"
            ) from None


class _Enumerator(EmbeddingEnumerator):
    """The ways of sharding each table that the config leaves open, each with its costs."""

    def __init__(self, modules: Sequence[Shardable], config: ShardingConfig, costs: Costs, measured: Measured) -> None:
        self._measured = measured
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
        elif entry.shard_rows and (module.managed or not module.ours):
            problem = f"is in a {kind}, which splits its rows evenly; remove `shard_rows`"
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
                by_table.setdefault(option.fqn, []).extend([option, *self._cut_by_ids(option)])
        # TorchRec offers them in the order of a set, which would break ties differently in each run.
        return [option for options in by_table.values() for option in self._fitting(sorted(options, key=_simplest))]

    def _cut_by_ids(self, option: ShardingOption) -> list[ShardingOption]:
        """The same option with shards of equal load, if shards of equal height would get unequal ones."""
        module = self._shardables[option.path]
        traffic = self._measured.get(module.wanted(option.name))
        is_free = module.ours and not self._config.table(option.name).sharding
        if not (traffic and is_free and option.sharding_type == "row_wise"):
            return []
        even = [shard.size[0] for shard in option.shards]
        heights = traffic.balanced_heights(sum(even), len(even))
        if not heights or traffic.shares(even).max() < _WORTH_A_CUT * traffic.shares(heights).max():
            return []
        self._give_shards(other := copy.copy(option), heights)
        return [other]

    def _give_shards(self, option: ShardingOption, cut: list[int] | None = None) -> bool:
        """Gives the option its shards and their costs. False if it only repeats another under a different name."""
        module, entry, sharding = self._shardables[option.path], self._config.table(option.name), option.sharding_type
        ranks, (rows, dim) = self._costs.ranks, option.tensor.shape
        if (module.ours or entry.ranks) and not module.managed:  # TorchRec cuts a managed table at its buckets
            shape = shard_sizes(option.name, rows, dim, sharding, entry, ranks)
            shape = shape._replace(rows=cut or shape.rows)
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
        load = module.load(option.name, self._config, self._measured)
        parts = list(zip(shape.rows, load.shares(shape.rows), strict=True))
        costs = {part: self._costs.of_shard(load, sharding, option.compute_kernel, shape, *part) for part in set(parts)}
        by_start = dict(zip(accumulate([0, *shape.rows]), parts, strict=False))
        for shard in option.shards:
            shard.storage, shard.perf = costs[by_start.get(shard.offset[0], parts[-1])]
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
        if fitting := [each for each in options if _largest(each).fits_in(memory)]:
            return fitting
        smallest = min(options, key=lambda each: _largest(each).hbm + _largest(each).ddr)
        storage = _largest(smallest)
        needed, limit = device_bytes(storage, topology), device_bytes(memory, topology)
        fix = "split it further, add ranks, or raise cluster.memory_per_rank_gb"
        if needed <= limit:
            needed, limit = storage.ddr, memory.ddr
            fix = "that is TorchRec's limit on the host memory beside a GPU, so split it further, or add ranks"
        raise ConfigError(
            f"table {smallest.name!r} needs {gigabytes(needed)} on a rank as {smallest.sharding_type}, the least "
            f"that the config allows, and a rank has {gigabytes(limit)} for tables; {fix}"
        )


def _largest(option: ShardingOption) -> Storage:
    return max((shard.storage for shard in option.shards), key=lambda storage: storage.hbm + storage.ddr)


def _needs_own_kernel(config: ShardingConfig) -> bool:
    return config.optimizer is not None and ("adam" in config.optimizer.name or bool(config.optimizer.weight_decay))


def _simplest(option: ShardingOption) -> tuple[int, str]:
    return POOLED_SHARDINGS.index(option.sharding_type), option.compute_kernel


class _CappedProposer(Proposer):
    """Gives each table its fastest option under a cap on the size of a shard. Tighter caps split more tables.

    That makes a handful of plans. TorchRec's proposers change one table at a time, and take too long for many tables.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._proposals: list[tuple[float, list[ShardingOption]]] = []

    def load(self, search_space: list[ShardingOption], enumerator: Any = None) -> None:
        topology = self._topology
        tables = defaultdict(list)
        for option in search_space:
            slowest_ms = max(shard.perf.total for shard in option.shards)
            copies = len(option.shards) if option.sharding_type == "data_parallel" else 1
            tables[option.fqn].append(
                (option.total_perf, slowest_ms, copies * device_bytes(_largest(option), topology), option)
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


class _Rating(PerfModel):
    """The time of the slowest rank. Prices are rough, so of two close plans the one with even lookups wins."""

    def __init__(self, costs: Costs, penalty: float) -> None:
        self._costs, self._penalty = costs, penalty

    def rate(self, plan: list[ShardingOption]) -> float:
        total_ms, lookup_ms = np.zeros((2, self._costs.ranks.total))
        for shard in (shard for option in plan for shard in option.shards):
            total_ms[shard.rank] += shard.perf.total
            lookup_ms[shard.rank] += shard.perf.fwd_compute
        total_ms += self._costs.fixed_ms({option.sharding_type for option in plan})
        excess = max(lookup_ms.max() / lookup_ms.mean() - EVEN_ENOUGH, 0) if lookup_ms.any() else 0
        return float(total_ms.max() * (1 + self._penalty * excess))


class _Partitioner(Partitioner):
    """Puts shards on the ranks that the config names, and lets TorchRec balance the others around them."""

    def __init__(self, config: ShardingConfig) -> None:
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
            _balance(free, topology)
        except PlannerError:
            sizes = {option.name: device_bytes(option.total_storage, topology) for option in proposal}
            left = [option.name for option in free if any(shard.rank is None for shard in option.shards)] or sizes
            self.last_problem = (
                f"the tables need {gigabytes(sum(sizes.values()))} in all, "
                f"and table {max(left, key=sizes.__getitem__)!r} finds no memory"
            )
            raise
        return proposal


def _balance(options: list[ShardingOption], topology: Topology) -> None:
    """Placing the slowest tables first evens the ranks' times best, and placing the largest first fits most."""
    try:
        GreedyPerfPartitioner(SortBy.PERF).partition(options, topology)
    except PlannerError:
        for shard in (shard for option in options for shard in option.shards):
            shard.rank = None
        GreedyPerfPartitioner(SortBy.STORAGE).partition(options, topology)

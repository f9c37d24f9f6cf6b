"""A sharded collection as a torch module: how its tables are built, initialised, frozen, saved and printed."""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.embedding_types import ShardedEmbeddingModule
from torchrec.distributed.types import EnumerableShardingSpec, ParameterSharding, ShardingEnv
from torchrec.optim.fused import EmptyFusedOptimizer

from recplug.embedding import frameworks
from recplug.embedding.layout import Layout
from recplug.embedding.lookup import initial_weights
from recplug.embedding.lookup.padding import Padding, resized, with_dense_shards
from recplug.embedding.lookup.parameters import PartParameter, TableHolder, TableParameter
from recplug.embedding.lookup.tbe import FbgemmTbe, NumbaTbe, Tbe
from recplug.embedding.lookup.tracking import TrackerFeed, refuse_state_trackers
from recplug.embedding.optim import updaters
from recplug.embedding.optim.fused_optimizer import CollectionOptimizer
from recplug.embedding.optim.table_optimizer import TableOptimizer
from recplug.embedding.resolve import Module, Resolved, holder_name, table_configs
from recplug.embedding.tables import TableSpec
from recplug.errors import ConfigError
from recplug.utils import compat, distributed
from recplug.utils.compat import ShardMetadata
from recplug.utils.log_filters import quiet_torchrec

_META = torch.device("meta")


class ShardedTables(ShardedEmbeddingModule):
    """Mixin that has TorchRec's class build the TBEs and the state dict, and then takes over their parameters."""

    resolved: Resolved
    layout: Layout
    group: dist.ProcessGroup
    device: torch.device
    tracker_feed: TrackerFeed | None = None

    def _build(
        self, module: Module, plan: dict[str, ParameterSharding], env: ShardingEnv, options: dict[str, Any]
    ) -> None:
        tables, group, device, prefix = self.resolved.tables, self.group, self.device, holder_name(module)
        ranks = zip(dist.get_process_group_ranks(group), distributed.gather(str(device), group), strict=True)
        devices = [f"rank:{rank}/{name}" for rank, name in ranks]
        placements = {name: _real_placement(plan[name], table, devices) for name, table in tables.items()}
        per_host = next((table.ranks_per_host for table in tables.values() if table.two_level), None)
        self._init_fns: dict[str, Any] = {}
        refuse_state_trackers()

        def build() -> None:
            super(ShardedTables, self).__init__(_stand_in(module, tables), placements, env, device=device, **options)
            if not hasattr(self, prefix):  # TorchRec leaves this out under the fake backend
                self._initialize_torch_state()
            rank, self.padding = group.rank(), Padding()
            incoming = self.layout.incoming(rank)
            self.tbes: list[Tbe] = []
            for kernel in compat.kernels(self):
                kind = NumbaTbe if tables[kernel.config.embedding_tables[0].name].own_kernel else FbgemmTbe
                self.tbes.append(kind(kernel, self.layout, incoming, rank, self.resolved.index_types, self.padding))
            self.optimizers = _take_over_parameters(self, prefix, self.padding, self._set_trained, group)

        # The TBEs draw weights of their own, as many as the plan gives this rank.
        with (
            quiet_torchrec(),
            compat.ranks_per_host(per_host),
            torch.random.fork_rng([device] * (device.type == "cuda")),
        ):
            distributed.all_or_none(build, group)
        self.module_sharding_plan = {name: plan[name] for name in tables}
        self.frozen = {name for name, table in tables.items() if table.frozen}
        self.frozen_tables = str(sorted(self.frozen))
        self._parameters_by_table = {name: holder.weight for name, holder in self.get_submodule(prefix).items()}
        optimizer = CollectionOptimizer(self.optimizers, self.resolved, self._parameters_by_table, prefix, group)
        compat.set_fused_optimizer(self, optimizer)
        self._spare_anchor = torch.empty(0, device=device, requires_grad=True)
        self.register_state_dict_pre_hook(_before_state_dict)

        self._init_fns = {config.name: config.init_fn for config in table_configs(module)}
        weights = {name: holder.weight for name, holder in module.get_submodule(prefix).items()}
        self._fill(self._init_fns | {name: weight for name, weight in weights.items() if not weight.is_meta})

    def anchor(self) -> torch.Tensor:
        """What stands for the tables in the autograd graph: the parameter of the first that is not frozen.

        So `backward(inputs=model.parameters())` reaches them on every rank, and a backward that leaves them out shows.
        """
        trained = (weight for name, weight in self._parameters_by_table.items() if name not in self.frozen)
        return next(trained, self._spare_anchor)

    def reset_parameters(self) -> None:
        """Fills every table anew by its `init_fn`. Every rank has to call it."""
        if self._init_fns:  # TorchRec also calls this while it builds
            self._fill(self._init_fns)

    def init_fn(self, table: str) -> Any:
        return self._init_fns[table]

    def _fill(self, sources: dict[str, Any]) -> None:
        if self.device.type != "meta":
            self.padding.restore()
            _fill_tables(self.layout.tables, self.tbes, sources, self.group)

    def _set_trained(self, name: str, trained: bool) -> None:
        if trained:
            self.layout.table(name).check_trainable()
            updaters.check_rounding(self.layout.table(name), self.device)
        for optimizer in self.optimizers:
            if any(table.name == name for table in optimizer.tbe.tables):
                optimizer.set_trained(name, trained)
        self.frozen = self.frozen - {name} if trained else self.frozen | {name}
        self.frozen_tables = str(sorted(self.frozen))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`.to()`, `.half()` and the like come through here, and a TBE cannot follow them."""
        for table in self.layout.tables:
            changed = fn(probe := torch.empty(0, dtype=table.dtype, device=self.device))
            if (changed.dtype, changed.device) != (probe.dtype, probe.device):
                raise ConfigError(
                    f"table {table.name!r} is sharded as {table.dtype} on {self.device}, and cannot become "
                    f"{changed.dtype} on {changed.device}; cast only the dense layers, or set the table's data_type"
                )
        return self

    def create_grouped_sharding_infos(self, *args: Any) -> dict[str, list[EmbeddingShardingInfo]]:
        return {
            sharding: [
                replace(info, fused_params=self.resolved.tbe_params(info.embedding_config.name, self.group.rank()))
                for info in infos
            ]
            for sharding, infos in super().create_grouped_sharding_infos(*args).items()
        }

    def init_data_parallel(self) -> None:
        lookups = compat.lookups(self)
        for index, lookup in enumerate(lookups):
            if any(group.compute_kernel.value == "dense" for group in getattr(lookup, "grouped_configs", ())):
                lookups[index] = _ReplicatedLookup(lookup)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for optimizer in self.optimizers:  # TorchRec drops every cache, also those of tables that are not loaded
            if any(prefix + key not in state_dict for key in optimizer.table_keys):
                optimizer.tbe.empty_cache()
        state_dict |= {key: with_dense_shards(each) for key, each in state_dict.items() if key.startswith(prefix)}
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        """Printing the model shows what was chosen for each table, and why."""
        lines = []
        for table in self.layout.tables:
            index_type = self.resolved.index_types[table.name]
            lines.append(
                f"{table.name}: {table.sharding}, {table.forward.name} forward, {table.backward.name} backward, "
                f"{'auto ' * (table.dedup == 'auto')}{'dedup, ' if table.dedup else ''}"
                f"{index_type.name} ({index_type.reason}), {table.kernel.name} kernel ({table.kernel.reason}), "
                f"{'recplug' if table.own_kernel else 'FBGEMM'}'s backward"
            )
        return "\n".join(lines)

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise ConfigError(
            "a sharded model cannot be copied; quantize its dense layers with inplace=True, or load "
            "recplug.full_state_dict(model) into the unsharded model, and copy or quantize that"
        )

    def update_shards(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError("recplug cannot reshard a live model; save it, and load it under the new plan")

    def register_post_lookup_tracker_fn(self, record_fn: Callable[..., None]) -> None:
        self.tracker_feed = TrackerFeed(record_fn, self.layout.tables)
        super().register_post_lookup_tracker_fn(record_fn)


def _before_state_dict(module: ShardedTables, prefix: str, keep_vars: bool) -> None:
    frameworks.check_saving_weights(module.fused_optimizer)
    for tbe in module.tbes:  # TorchRec only flushes a cache, whose rows would then hide what the caller writes
        tbe.empty_cache()
    if not keep_vars:
        module.padding.hide()


def _stand_in(module: Module, tables: Mapping[str, TableSpec]) -> Module:
    """A copy of the collection on the meta device, with the padded dims and the pooling that its TBEs have to have."""
    configs = [copy.copy(config) for config in table_configs(module)]
    for config in configs:
        config.init_fn, config.data_type = None, tables[config.name].data_type
    if isinstance(module, EmbeddingBagCollection):
        built = EmbeddingBagCollection(configs, module.is_weighted(), _META)
    else:
        built = EmbeddingCollection(configs, _META, module.need_indices())
    # Changed afterwards, because an EmbeddingCollection refuses tables of different dims.
    for config in configs:
        table = tables[config.name]
        config.embedding_dim = table.dim // table.width * table.padded_width if table.padded else table.dim
        config.pooling = table.tbe_pooling
        holder = built.get_submodule(holder_name(module))[config.name]
        holder.weight = nn.Parameter(holder.weight.new_empty(table.rows, config.embedding_dim))
    return built


def _real_placement(placement: ParameterSharding, table: TableSpec, devices: Sequence[str]) -> ParameterSharding:
    """The table's placement with padded shards. `devices` has each rank's global rank and device, as `rank:3/cpu`."""
    if table.replicated:
        return placement
    shards = [
        ShardMetadata(shard.shard_offsets, shard.shard_sizes, devices[rank])
        for rank, shard in zip(placement.ranks, placement.sharding_spec.shards, strict=True)
    ]
    if table.padded:
        shards = [resized(shard, table.width, table.padded_width) for shard in shards]
    return replace(placement, sharding_spec=EnumerableShardingSpec(shards))


def _take_over_parameters(
    sharded: Any, prefix: str, padding: Padding, on_requires_grad: Callable[[str, bool], None], group: dist.ProcessGroup
) -> list[TableOptimizer]:
    """Replaces TorchRec's parameters by recplug's, hides their padding, and returns an optimizer for each TBE."""
    holders, weights = sharded.get_submodule(prefix), {}
    for table in sharded.layout.tables:
        memory = holders[table.name].weight.detach()
        if memory.dim() != 2:  # this rank has no shard
            memory = torch.empty(0, dtype=table.dtype, device=sharded.device)
        is_whole = table.replicated or len(table.shards) == group.size() == 1
        weights[table.name] = weight = (TableParameter if is_whole else PartParameter)(memory.data, not table.frozen)
        weight.table, weight.on_requires_grad = table.name, on_requires_grad
        weight.refuse_other_gradients()
        if not table.external:
            compat.mark_stepped_in_backward(weight, EmptyFusedOptimizer())
        if table.padded and memory.dim() == 2:
            weight.aliases = weakref.WeakValueDictionary()
            padding.track(weight, memory, table.width)
        if table.padded and not table.replicated:
            compat.map_state_entry(sharded, table.name, partial(padding.narrowed, table=table, group=group))
        holders[table.name] = TableHolder(weight)
    optimizers = [TableOptimizer(tbe, weights, prefix, group) for tbe in sharded.tbes]
    for optimizer in optimizers:
        for table in optimizer.tbe.tables:
            if not table.external:
                compat.mark_stepped_in_backward(weights[table.name], optimizer)
    return optimizers


@torch.no_grad()
def _fill_tables(
    tables: Sequence[TableSpec], tbes: Sequence[Tbe], sources: Mapping[str, Any], group: dist.ProcessGroup
) -> None:
    """Gives each table its first weights. Its source is its unsharded weights, or else its `init_fn`."""
    shards: dict[str, list[Any]] = {table.name: [] for table in tables}
    for tbe in tbes:
        tbe.empty_cache()
        for table, shard, padded in zip(tbe.tables, tbe.shards, tbe.module.split_embedding_weights(), strict=True):
            padded[:, shard.width :] = 0
            shards[table.name].append((shard, padded[:, : shard.width]))
    seed = 0
    if not all(isinstance(source, torch.Tensor) for source in sources.values()):
        seed = distributed.from_rank_0(int(torch.randint(2**31, (), device="cpu")), group)

    def fill() -> None:
        first_seed = seed
        for table in tables:
            if isinstance(source := sources[table.name], torch.Tensor):
                for shard, weights in shards[table.name]:
                    weights.copy_(source[shard.row : shard.row + shard.rows, shard.column : shard.column + shard.width])
            else:
                initial_weights.fill(table, source, shards[table.name], first_seed)
            first_seed += initial_weights.block_count(table)

    distributed.all_or_none(fill, group)
    for tbe in tbes:
        if tbe.settings.replicated:
            dist.broadcast(compat.tbe_storage(tbe.module).data, group=group, group_src=0)


class _ReplicatedLookup(nn.Module):
    """Replaces the DistributedDataParallel around TorchRec's dense lookup, whose all-reduce would end too late."""

    def __init__(self, lookup: Any) -> None:
        super().__init__()
        self.module = lookup

    def named_parameters_by_table(self) -> Iterator[tuple[str, nn.Parameter]]:
        """TorchRec 1.8 looks inside any wrapper for these, and 1.9 only inside its own."""
        return self.module.named_parameters_by_table()

    def flush(self) -> None:
        """TorchRec calls this before it saves. A replica has no cache to flush."""

    def purge(self) -> None:
        """TorchRec calls this before it loads."""

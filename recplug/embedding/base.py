"""What recplug's two sharded collections have in common.

TorchRec's classes build the TBEs, their optimizers and the state dict. This one replaces what runs in a step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo, KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList, ShardedEmbeddingModule
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionContext
from torchrec.distributed.types import Awaitable, LazyAwaitable, ParameterSharding, ShardingEnv, ShardingEnv2D

from recplug.config import ShardingConfig
from recplug.embedding.input.bags import Batch
from recplug.embedding.input.input_dist import InputDist
from recplug.embedding.input.validate import BatchReader
from recplug.embedding.layout import Layout
from recplug.embedding.lookup import padding, storage
from recplug.embedding.lookup.data_parallel import ReplicatedLookup
from recplug.embedding.lookup.tbe import Lookups, Tbe, arrange
from recplug.embedding.output.output_dist import OutputDist, Request
from recplug.embedding.requests import Requester
from recplug.embedding.resolve import Module, resolve
from recplug.errors import ConfigError, InputError
from recplug.utils import compat, distributed
from recplug.utils.log_filters import quiet_torchrec
from recplug.utils.profiling import phase


@dataclass
class Context(EmbeddingBagCollectionContext):
    request: Request | None = None
    lookups: Lookups | None = None
    # For sequences: the lengths and ids that the result repeats, and each output's number of lengths.
    kept: tuple[torch.Tensor, ...] = ()
    samples: Sequence[int] = ()

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in (*self.kept, *((self.request and self.request.rows.row_map) or ())):
            tensor.record_stream(stream)


class Collection(ShardedEmbeddingModule):
    """It comes before TorchRec's class among a subclass's bases."""

    def __init__(
        self,
        config: ShardingConfig,
        module: Module,
        plan: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device,
        fused_params: dict[str, Any] | None,
        **options: Any,
    ) -> None:
        if env.process_group is None or isinstance(env, ShardingEnv2D):
            raise ConfigError("recplug shards over one process group; it cannot run without one, or in 2D")
        group = env.process_group
        self._own_rank = rank = group.rank()
        self.sharding_config = config
        self.resolved = distributed.all_or_none(lambda: resolve(module, plan, config, fused_params, device.type), group)
        distributed.agree(self.resolved.facts(), group)
        tables = self.resolved.tables
        self.layout = layout = Layout(list(tables.values()), group.size())
        if env.output_dtensor and (odd := [table.name for table in layout.tables if table.padded or table.two_level]):
            raise ConfigError(f"table {odd[0]!r} is padded or two-level, and has no DTensor; leave output_dtensor off")
        padded_plan = {name: padding.padded_placement(plan[name], table) for name, table in tables.items()}
        grids = [
            len({shard.rank for shard in table.shards if shard.column == 0})
            for table in layout.tables
            if table.two_level
        ]
        with quiet_torchrec(), compat.ranks_per_host(grids[0] if grids else None):
            super().__init__(storage.stand_in(module, tables), padded_plan, env, device=device, **options)
        self.module_sharding_plan = {name: plan[name] for name in tables}

        incoming = layout.incoming(rank)
        index_types = {name: choice.dtype for name, choice in self.resolved.index_types.items()}
        self._weighted = layout.pooled and module.is_weighted()
        self.reader = BatchReader(layout.outputs, config, self._weighted, rank, device)
        self._requester = Requester(layout, rank, self._weighted, device)
        self.tbes = [Tbe(kernel, layout, incoming, rank, index_types) for kernel in compat.kernels(self)]
        self.ids = InputDist(layout, index_types, partial(arrange, self.tbes), group, device)
        dtypes = {table.output_dtype for table in layout.tables}
        self.rows = OutputDist(layout, self.tbes, dtypes.pop() if len(dtypes) == 1 else torch.float32, group, device)
        storage.finish(self, module, tables, self.tbes, group)
        compat.mark_input_dist_ready(self)

    def create_grouped_sharding_infos(self, *args: Any) -> dict[str, list[EmbeddingShardingInfo]]:
        return {
            sharding: [
                replace(info, fused_params=self.resolved.tbe_params(info.embedding_config.name, self._own_rank))
                for info in infos
            ]
            for sharding, infos in super().create_grouped_sharding_infos(*args).items()
        }

    def init_data_parallel(self) -> None:
        lookups = compat.lookups(self)
        for index, lookup in enumerate(lookups):
            if any(group.compute_kernel.value == "dense" for group in getattr(lookup, "grouped_configs", ())):
                lookups[index] = ReplicatedLookup(lookup)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict |= {
            key: padding.with_dense_shards(each) for key, each in state_dict.items() if key.startswith(prefix)
        }
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        """Printing the model shows what was chosen for each table, and why."""
        lines = []
        for table in self.layout.tables:
            index_type = self.resolved.index_types[table.name]
            lines.append(
                f"{table.name}: {table.sharding}, {table.forward.name} forward, {table.backward.name} backward, "
                f"{'dedup, ' if table.dedup else ''}"
                f"{index_type.name} ({index_type.reason}), {table.kernel.name} kernel ({table.kernel.reason})"
            )
        return "\n".join(lines)

    def create_context(self) -> Context:
        return Context()

    def input_dist(self, ctx: Context, features: KeyedJaggedTensor) -> KJTListSplitsAwaitable:
        problem = None
        with phase("recplug.check"):
            try:
                batch = self.reader.read(features)
            except InputError as error:  # this rank still takes part, so that the others hear of it
                batch, problem = Batch.empty(len(self.layout.outputs), self._weighted, self.ids.device), error
        with phase("recplug.send_ids"):
            outgoing, ctx.request = self._requester.prepare(self._to_look_up(ctx, batch))
            header = self.ids.start(outgoing, problem)
        return KJTListSplitsAwaitable([header], ctx)

    def prefetch(self, dist_input: KJTList, forward_stream: torch.Stream | None = None, ctx: Any = None) -> None:
        for tbe, given in zip(self.tbes, dist_input[0].inputs, strict=True):
            tbe.prefetch(given, forward_stream)

    def compute(self, ctx: Context, dist_input: KJTList) -> list[torch.Tensor]:
        ctx.lookups = lookups = dist_input[0]
        if not isinstance(lookups, Lookups):
            raise ConfigError("recplug's sharders cannot run inside another sharder; use recplug.sharders(config)")
        with phase("recplug.lookup"):
            return [tbe.look_up(given) for tbe, given in zip(self.tbes, lookups.inputs, strict=True)]

    def output_dist(self, ctx: Context, output: list[torch.Tensor]) -> LazyAwaitable:
        assert ctx.lookups is not None and ctx.request is not None, "input_dist and compute come first"
        return self._result(ctx, self.rows.start(output, ctx.lookups, ctx.request))

    def compute_and_output_dist(self, ctx: Context, input: KJTList) -> LazyAwaitable:
        return self.output_dist(ctx, self.compute(ctx, input))

    def _to_look_up(self, ctx: Context, batch: Batch) -> Batch:
        """The batch as bags that each give one row."""
        return batch

    def _result(self, ctx: Context, rows: Awaitable) -> LazyAwaitable:
        """What the unsharded module returns."""
        raise NotImplementedError

    def update_shards(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError("recplug cannot reshard a live model; save it, and load it under the new plan")

    def register_post_lookup_tracker_fn(self, record_fn: Callable[..., None]) -> NoReturn:
        raise ConfigError("recplug does not feed TorchRec's model trackers; use TorchRec's own sharder with them")

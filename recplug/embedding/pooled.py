"""The sharded EmbeddingBagCollection.

TorchRec's class builds the TBEs, their optimizers and the state dict. This one replaces what runs in a step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import SparseType
from torch.profiler import record_function
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.embeddingbag import (
    EmbeddingBagCollectionAwaitable,
    EmbeddingBagCollectionContext,
    ShardedEmbeddingBagCollection,
)
from torchrec.distributed.types import ParameterSharding, ShardingEnv, ShardingEnv2D
from torchrec.optim.keyed import CombinedOptimizer
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from recplug import upstream
from recplug.arrays import Ints, ints
from recplug.config import ShardingConfig
from recplug.embedding.bags import Bags
from recplug.embedding.checks import BatchReader
from recplug.embedding.input_dist import InputDist
from recplug.embedding.layout import Layout
from recplug.embedding.means import divide_weights
from recplug.embedding.output_dist import OutputDist
from recplug.embedding.replicated import ReplicaOptimizer, ReplicatedLookup
from recplug.embedding.resolve import InfosBySharding, resolve
from recplug.embedding.tbe import Lookups, Tbe, arrange
from recplug.errors import ConfigError, InputError
from recplug.noise import quiet_torchrec


@dataclass
class Context(EmbeddingBagCollectionContext):
    samples: int = 0
    asked_rows: Ints | None = None
    lookups: Lookups | None = None


class RecplugEmbeddingBagCollection(ShardedEmbeddingBagCollection):
    def __init__(
        self,
        config: ShardingConfig,
        module: EmbeddingBagCollection,
        plan: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device,
        **options: Any,
    ) -> None:
        if env.process_group is None or isinstance(env, ShardingEnv2D):
            raise ConfigError("recplug shards over one process group; it cannot run without one, or in 2D")
        self.sharding_config = config
        self._device_type = device.type
        super().__init__(module, plan, env, device=device, **options)
        group = env.process_group
        rank = group.rank()
        self._weighted = module.is_weighted()
        self.layout = layout = Layout(self.resolved.tables, group.size())
        incoming, outgoing = layout.incoming(rank), layout.outgoing(rank)
        index_types = {name: choice.dtype for name, choice in self.resolved.index_types.items()}

        self.tbes = [Tbe(kernel, layout, incoming, rank, index_types) for kernel in upstream.kernels(self)]
        self._reader = BatchReader(layout.outputs, self._weighted, rank, device)
        self._output_of_link = ints(layout.slots[link.slot].output for link in outgoing)
        slot_types = [index_types[slot.table.name] for slot in layout.slots]
        self.ids = InputDist(outgoing, incoming, slot_types, partial(arrange, self.tbes), group, device)
        places = {slot: (index, column) for index, tbe in enumerate(self.tbes) for slot, column in tbe.columns.items()}
        self.rows = OutputDist(layout, places, self._output_dtype(), group, device)
        self._names = [output.name for output in layout.outputs]
        self._is_mean = ints(output.table.mean for output in layout.outputs)
        self._dims = [output.table.dim for output in layout.outputs]

        self._train_replicas(group)
        self._keep_weights(module, group)
        upstream.mark_input_dist_ready(self)

    def create_grouped_sharding_infos(self, module: EmbeddingBagCollection, *args: Any) -> InfosBySharding:
        names = [table.name for table in module.embedding_bag_configs()]
        with quiet_torchrec():
            infos = super().create_grouped_sharding_infos(module, *args)
        self.resolved = resolve(names, infos, self.sharding_config, self._device_type)
        return self.resolved.infos

    def init_data_parallel(self) -> None:
        lookups = upstream.lookups(self)
        for index, lookup in enumerate(lookups):
            if any(group.compute_kernel.value == "dense" for group in getattr(lookup, "grouped_configs", ())):
                lookups[index] = ReplicatedLookup(lookup)

    def _output_dtype(self) -> torch.dtype:
        types = {table.fused_params.get("output_dtype", SparseType.FP32) for table in self.layout.tables}
        return types.pop().as_dtype() if len(types) == 1 else torch.float32

    def _train_replicas(self, group: dist.ProcessGroup) -> None:
        optimizers = list(self.fused_optimizer.optimizers)
        for kernel, tbe in zip(upstream.kernels(self), self.tbes, strict=True):
            if tbe.tables[0].replicated and not tbe.tables[0].frozen:
                parameters = [self.embedding_bags[table.name].weight for table in tbe.tables]
                optimizers.append(("", ReplicaOptimizer(kernel, parameters, "embedding_bags", group)))
        upstream.set_fused_optimizer(self, CombinedOptimizer(optimizers))

    def _keep_weights(self, module: EmbeddingBagCollection, group: dist.ProcessGroup) -> None:
        """TorchRec discards the weights of a module on the CPU."""
        weights = {key: weight for key, weight in module.state_dict().items() if not weight.is_meta}
        if weights and self._device_type != "meta":
            self.load_state_dict(weights, strict=False)
            for table in self.layout.tables:
                if table.replicated:
                    dist.broadcast(self.embedding_bags[table.name].weight.data, group=group, group_src=0)

    def extra_repr(self) -> str:
        """Printing the model shows what was chosen for each table, and why."""
        lines = []
        for table in self.layout.tables:
            index_type = self.resolved.index_types[table.name]
            lines.append(
                f"{table.name}: {table.sharding}, {table.forward.name} forward, {table.backward.name} backward, "
                f"{index_type.name} ({index_type.reason}), {table.kernel.name} kernel ({table.kernel.reason})"
            )
        return "\n".join(lines)

    def create_context(self) -> Context:
        return Context()

    def input_dist(self, ctx: Context, features: KeyedJaggedTensor) -> KJTListSplitsAwaitable:
        features = maybe_td_to_kjt(features, None)
        problem = None
        with record_function("recplug.check"):
            try:
                bags = self._reader.read(features)
                ctx.samples = features.stride()
            except InputError as error:  # this rank still takes part, so that the others hear of it
                bags, problem = Bags.empty(len(self._names), self._weighted, self.ids.device), error
        with record_function("recplug.send_ids"):
            if self._weighted and self._is_mean.any():
                bags = divide_weights(bags, self._is_mean)
            ctx.asked_rows = bags.bag_counts[self._output_of_link]
            header = self.ids.start(bags, self._output_of_link, problem)
        return KJTListSplitsAwaitable([header], ctx)

    def prefetch(self, dist_input: KJTList, forward_stream: torch.Stream | None = None, ctx: Any = None) -> None:
        for tbe, given in zip(self.tbes, dist_input[0].inputs, strict=True):
            tbe.prefetch(given, forward_stream)

    def compute(self, ctx: Context, dist_input: KJTList) -> list[torch.Tensor]:
        ctx.lookups = lookups = dist_input[0]
        with record_function("recplug.lookup"):
            return [tbe.look_up(given) for tbe, given in zip(self.tbes, lookups.inputs, strict=True)]

    def output_dist(self, ctx: Context, output: list[torch.Tensor]) -> EmbeddingBagCollectionAwaitable:
        assert ctx.lookups is not None and ctx.asked_rows is not None, "input_dist and compute come first"
        values = self.rows.start(output, ctx.lookups, ctx.samples, ctx.asked_rows)
        return EmbeddingBagCollectionAwaitable([values], self._dims, self._names)

    def compute_and_output_dist(self, ctx: Context, input: KJTList) -> EmbeddingBagCollectionAwaitable:
        return self.output_dist(ctx, self.compute(ctx, input))

    def update_shards(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError("recplug cannot reshard a live model; save it, and load it under the new plan")

    def register_post_lookup_tracker_fn(self, record_fn: Callable[..., None]) -> NoReturn:
        raise ConfigError("recplug does not feed TorchRec's model trackers; use TorchRec's own sharder with them")

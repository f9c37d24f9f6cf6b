"""A step of a sharded collection, from top to bottom: `input_dist`, `compute` and `output_dist`.

The mixin here replaces what runs in a step, for both collections of collections.py. sharded_tables.py builds the tables
that it runs on. Backward has no method here: autograd sends the gradients back through the output dist's exchange, and
each lookup's node (lookup/tbe.py) hands its own to the tables' optimizer (optim/table_optimizer.py).

layout.py defines the words *slot*, *link*, *block* and *route*.
"""

import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionContext
from torchrec.distributed.types import Awaitable, LazyAwaitable, ParameterSharding, ShardingEnv, ShardingEnv2D

from recplug.config import ShardingConfig
from recplug.embedding import pipelines
from recplug.embedding.byte_counter import DenseCounter, Fp32Bytes
from recplug.embedding.conventions import InputAwaitable, gradient_divisor, outside_checkpoints
from recplug.embedding.input.ids_all_to_all import ReceivedBags, RefusedBags
from recplug.embedding.input.input_dist import InputDist, PartialRows, SharedRows
from recplug.embedding.input.validate import BatchValidator
from recplug.embedding.layout import Layout
from recplug.embedding.lookup.tbe import TbeInput
from recplug.embedding.optim.scaling import follow_scaler, mark_scaled_losses
from recplug.embedding.optim.table_optimizer import TableOptimizer
from recplug.embedding.optim.updaters import check_rounding
from recplug.embedding.output.output_dist import OutputDist
from recplug.embedding.output.partial_sums import Reduction
from recplug.embedding.report.measure import record_lookup
from recplug.embedding.resolve import Module, resolve
from recplug.embedding.sharded_tables import ShardedTables
from recplug.errors import ConfigError, InputError
from recplug.exchange import shared_memory
from recplug.exchange.route import BlockRows
from recplug.kernels.bags import LocalBatch
from recplug.utils import compat, devices, distributed
from recplug.utils.arrays import Ints
from recplug.utils.profiling import phase, recordings

logger = logging.getLogger("recplug")

# A model's collections share its ShardingEnv, and say each thing once between them.
_warned: weakref.WeakKeyDictionary[ShardingEnv, set[str]] = weakref.WeakKeyDictionary()


@dataclass
class StepContext(EmbeddingBagCollectionContext):
    """What one stage of a step leaves for a later one."""

    # From input_dist: the rows that this rank expects back along each outgoing link, and each output's batch size.
    expected: BlockRows | None = None
    partial: PartialRows | SharedRows | None = None
    result_rows: Ints | None = None
    input_stream: torch.Stream | None = None
    fp32_bytes: Fp32Bytes | None = None  # only for wire_stats
    # From compute: the rows of the TBEs' outputs that answer each incoming link, and weights that need a gradient.
    looked_up: BlockRows | None = None
    reduction: Reduction | None = None
    learned_weights: torch.Tensor | None = None
    reply_bytes: int = 0  # of all ranks together
    anchor: Any = None  # see ShardedTables.anchor

    def record_stream(self, stream: torch.Stream) -> None:
        row_map = self.expected and self.expected.row_map
        for tensor in (*(row_map or ()), *(self.partial.tensors() if self.partial else ())):
            tensor.record_stream(stream)


class StepHooks:
    """The places where a module of wrappers/ adds to its collection's step."""

    def read(self, validator: BatchValidator, features: KeyedJaggedTensor) -> LocalBatch:
        """The checked batch that is sent. An InputError is raised on all ranks."""
        return validator.read(features)

    def on_sent(self, ctx: StepContext, batch: LocalBatch, sent_ids: tuple[torch.Tensor, Ints]) -> None:
        """Gets the ids that were sent, with each link's number, if `route_raw_ids` has asked to keep them."""

    def on_arrival(self, ctx: StepContext, received: ReceivedBags) -> ReceivedBags:
        return received

    def before_lookup(
        self, ctx: StepContext, received: ReceivedBags, optimizer: TableOptimizer, bags: TbeInput
    ) -> TbeInput:
        return bags


class ShardedCollection(ShardedTables):
    """Mixin that overrides `input_dist`, `compute` and `output_dist`. List it before TorchRec's class."""

    context_type: type[StepContext] = StepContext  # sequences and managed tables add fields of their own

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
        rank = group.rank()
        self.sharding_config = config
        # Between the GPUs of one host, dedup may cost more than the bytes that it saves. That has not been measured.
        site = device.type, device.type != "cuda" or distributed.spans_hosts(group)
        self.resolved = distributed.all_or_none(lambda: resolve(module, plan, config, fused_params, *site), group)
        distributed.agree(self.resolved.facts() | {"the transport": config.transport}, group)
        for table in self.resolved.tables.values():
            if not table.frozen:
                check_rounding(table, device)
        for warning, sentence in self.resolved.warnings().items():
            if rank == 0 and warning not in _warned.setdefault(env, set()):
                _warned[env].add(warning)
                logger.warning("%s", sentence)
        tables = self.resolved.tables
        self.layout = layout = Layout(list(tables.values()), group.size(), self.resolved.output_order)
        if env.output_dtensor and (odd := [table.name for table in layout.tables if table.padded or table.two_level]):
            raise ConfigError(f"table {odd[0]!r} is padded or two-level, and has no DTensor; leave output_dtensor off")
        self.group, self.device = group, device
        self._has_eval_formats = any(table.eval != table.forward for table in layout.tables)
        self._build(compat.wrapped_collection(module), plan, env, options)
        self.hooks = StepHooks()

        index_types = {name: choice.dtype for name, choice in self.resolved.index_types.items()}
        self.validator = BatchValidator(layout.outputs, config, rank, device)
        self.memory = shared_memory.connect(config.transport, group, device)
        self._input_dist = InputDist(layout, index_types, group, device, self.memory)
        self._output_dist = OutputDist(layout, self.tbes, group, device, self.memory)
        self.ids_all_to_all, self.exchanges = self._input_dist.all_to_all, self._output_dist.exchanges
        self.byte_counter = self.ids_all_to_all.byte_counter
        compat.mark_input_dist_ready(self)
        distributed.remember_model_group(group)
        mark_scaled_losses()
        self.train(module.training)

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> LazyAwaitable:
        """TorchRec's forward runs the three stages below. To torch.compile it is one opaque call."""
        return super().forward(*args, **kwargs)

    def route_raw_ids(self, owners: Sequence[Callable[[torch.Tensor], torch.Tensor]], keep_sent: bool) -> None:
        """For managed tables. `owners` has, for each output, the function from its raw ids to their ranks."""
        self._input_dist.route_raw_ids(owners)
        self.ids_all_to_all.keeps_sent_ids = keep_sent

    def create_context(self) -> StepContext:
        return self.context_type()

    def input_dist(self, ctx: StepContext, features: KeyedJaggedTensor) -> KJTListSplitsAwaitable:
        """Checks the batch, and starts to send its bags to the ranks that own their shards."""
        problem = None
        with phase("check"):
            try:
                batch = self.hooks.read(self.validator, features)
            except InputError as error:  # this rank still takes part, with no bags, so that the others hear of it
                batch = LocalBatch.empty(len(self.layout.outputs), self.layout.tables[0].weighted, self._device)
                problem = error
        with phase("send_ids"):
            self.ids_all_to_all.settings = self._live_settings()
            whole, batch = batch, self._one_row_a_bag(ctx, batch)
            header, ctx.expected, ctx.partial = self._input_dist.start(batch, problem)
            ctx.fp32_bytes = header.fp32_bytes
            if header.sent_ids:
                self.hooks.on_sent(ctx, whole, header.sent_ids)
            ctx.result_rows, ctx.input_stream = batch.result_rows, devices.current_stream(self.device)
        return InputAwaitable([header], ctx)

    def prefetch(self, dist_input: KJTList, forward_stream: torch.Stream | None = None, ctx: Any = None) -> None:
        if isinstance(dist_input[0], RefusedBags):
            return
        self.padding.restore()
        for tbe in self.tbes:
            tbe.prefetch(dist_input[0], forward_stream)

    def compute(self, ctx: StepContext, dist_input: KJTList) -> list[torch.Tensor]:
        """Looks up the bags that all ranks have sent to this one, and returns each TBE's [rows, columns] output."""
        received = dist_input[0]
        if isinstance(received, RefusedBags):
            raise InputError(received.reason)
        if not isinstance(received, ReceivedBags):
            raise ConfigError("recplug's sharders cannot run inside another sharder; use recplug.sharders(config)")
        # TrainPipelineSemiSync does not wait for the ids to arrive, nor does a lookup stream of the fused pipeline's.
        devices.take_over([received, ctx], ctx.input_stream, self.device)
        outputs, first_rows, ctx.anchor = [], 0 * received.bag_counts, self.anchor()
        with outside_checkpoints():
            received = self.hooks.on_arrival(ctx, received)
            for tbe, optimizer in zip(self.tbes, self.optimizers, strict=True):
                with phase("lookup", tbe):
                    bags, first_rows[tbe.links] = tbe.arrange(received)
                    bags = self.hooks.before_lookup(ctx, received, optimizer, bags)
                    outputs.append(tbe.look_up(bags, ctx.anchor, optimizer))
                if self.tracker_feed:
                    self.tracker_feed.record(self, tbe, bags, outputs[-1])
                for recording in recordings:
                    record_lookup(recording, tbe, bags)
        for recording in recordings:
            recording.count(self.byte_counter, "forwards", [""], [1])
        ctx.looked_up = BlockRows(received.bag_counts, first_rows)
        if reducer := self._output_dist.reducer:
            ctx.reduction = reducer.plan(received, ctx.looked_up)
        ctx.reply_bytes = received.reply_bytes
        if received.weights is not None and received.weights.requires_grad:
            ctx.learned_weights = received.weights
        return outputs

    def output_dist(self, ctx: StepContext, output: list[torch.Tensor]) -> LazyAwaitable:
        """Encodes the rows, and starts to send them back. Waiting on the result decodes them into their columns."""
        assert ctx.looked_up and ctx.expected and ctx.result_rows is not None, "input_dist and compute come first"
        self.exchanges[0].training, ranks = self.training, self.group.size()
        for exchange in self.exchanges:
            exchange.message_bytes = ctx.reply_bytes / max(ranks * (ranks - 1), 1)
        blocks = ctx.looked_up, ctx.reduction, ctx.expected, ctx.partial
        rows = self._output_dist.start(output, *blocks, ctx.result_rows, ctx.anchor, ctx.learned_weights)
        self.byte_counter.count_rows(ctx.fp32_bytes, rows.on_backward)
        if self.byte_counter.dense is None and (ddp := compat.running_ddp()) is not None:  # not by recplug.shard
            self.byte_counter.dense = DenseCounter(ddp, inside_forward=True)
        self.fused_optimizer.on_forward()
        rows.on_backward(self._on_backward)
        if self.post_odist_tracker_fn:  # the delta tracker compacts its ids while the rows travel
            self.post_odist_tracker_fn()
        return self._result(ctx, rows)

    def _on_backward(self) -> None:
        self.fused_optimizer.on_backward()
        follow_scaler(self)

    def compute_and_output_dist(self, ctx: StepContext, input: KJTList) -> LazyAwaitable:
        return pipelines.compute_and_output_dist(self, ctx, input)

    def _one_row_a_bag(self, ctx: StepContext, batch: LocalBatch) -> LocalBatch:
        """The batch as bags that each give one row, which those of a pooled collection do already."""
        return batch

    def _result(self, ctx: StepContext, rows: Awaitable) -> LazyAwaitable:
        """Wraps the output dist's matrices in the type that the unsharded module returns."""
        raise NotImplementedError

    def _live_settings(self) -> dict[str, str]:
        """What a program can change between steps, and all ranks must have alike."""
        settings = {"the frozen tables": self.frozen_tables, "gradient division": str(gradient_divisor(self.group) > 1)}
        return settings | ({"the mode": "train()" if self.training else "eval()"} if self._has_eval_formats else {})

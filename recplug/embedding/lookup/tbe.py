"""The tables of a rank that share one of FBGEMM's table-batched embeddings (TBEs), and their lookup.

`Tbe.look_up` calls one of two `forward`s, and gives the result an autograd node that takes its gradient to the
optimizer. FBGEMM's module holds the weights in both cases.

- `NumbaTbe.forward` runs on CPU.
- `FbgemmTbe.forward` runs on CUDA. It also runs on CPU under `backward_kernel: fbgemm`, and for the optimizers and
  arguments that recplug's kernel lacks.
"""

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from torch.autograd.function import once_differentiable
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torchrec import PoolingType

from recplug.embedding.input.ids_all_to_all import ReceivedBags
from recplug.embedding.layout import Layout, Link
from recplug.embedding.lookup.int32 import IndexType
from recplug.embedding.lookup.padding import Padding
from recplug.embedding.tables import tbe_width
from recplug.kernels import segments
from recplug.kernels.cpu.bag_sums import IndexedBags, store_sums
from recplug.kernels.cpu.segments import stack_runs
from recplug.kernels.cpu.transpose import transposed
from recplug.utils import compat, devices
from recplug.utils.arrays import INT32_MAX, Ints, bounds_of, ints, on_device, starts_of, sums_between
from recplug.utils.buffers import BufferPool

_IDS_PER_WARP = 8


class TbeInput(NamedTuple):
    """A TBE's indices and offsets, in its index type. A feature's bags from all peers stand one after another."""

    ids: torch.Tensor  # [ids]
    offsets: torch.Tensor  # [bags + 1]; in a sequence for FBGEMM they only share out the work
    weights: torch.Tensor | None  # [ids] float32
    id_counts: Ints  # [features]
    bag_counts: Ints  # [features]: the rows of the output that each has


class Graph(NamedTuple):
    """FBGEMM's autograd node for a lookup. Its backward is the optimizer, at the rate and step that `key` has."""

    edge: GradientEdge
    key: tuple[Any, ...]


class BagGradient(NamedTuple):
    """The gradient of one lookup's output. Where a bag is empty, its values may be anything."""

    bags: TbeInput
    values: torch.Tensor  # fp32, in the shape of the TBE's output
    graph: Graph | None = None

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in (self.bags.ids, self.bags.offsets, self.bags.weights, self.values):
            if tensor is not None:
                tensor.record_stream(stream)


class _Optimizer(Protocol):
    """What a lookup needs of optim/table_optimizer.py."""

    @property
    def lr(self) -> float: ...
    @property
    def steps(self) -> int: ...
    def on_lookup(self) -> None: ...
    def take_gradient(self, node: Any, gradient: BagGradient, of_weights: bool) -> torch.Tensor | None: ...


class Tbe:
    """A rank's shards that have equal settings. It arranges the received bags as indices and offsets, and looks up.

    Attributes:
        settings: What its tables have in common.
        module: FBGEMM's fused TBE. Its output is always fp32.
        tables: For each of the TBE's tables, the collection's table of which it is a shard.
        columns: For each slot that the TBE serves, in the TBE's order, its first column in the TBE's output.
        links: The incoming links that the TBE answers, in the order in which their bags stand in its input.
        side_by_side: Whether its output has columns for each feature, as FBGEMM's pooled one does, or else rows.
        trained: For each of its tables, whether it is not frozen now. `trained_features` says that of each feature.
        untrained_rows: Rows of its tables, laid end to end, that get no gradient from the next lookup.
        lookups: The autograd nodes that may still get a gradient.
    """

    stacked = False  # whether its output has a row for each bag, one feature's below another's

    def __init__(
        self,
        kernel: Any,
        layout: Layout,
        incoming: Sequence[Link],
        rank: int,
        index_types: Mapping[str, IndexType],
        padding: Padding,
    ) -> None:
        self.kernel, self.module, self.padding = kernel, kernel.emb_module, padding
        self.tables = [layout.table(shard.name) for shard in kernel.config.embedding_tables]
        first = self.tables[0]
        self.settings, self.pooled = first.settings, layout.pooled
        self.mean = self.settings.tbe_pooling == PoolingType.MEAN
        self.side_by_side = self.pooled and not self.stacked
        self.device = self.module.D_offsets.device  # on CUDA, a dense TBE's `current_device` is a bare index
        self.index_type = index_types[first.name].dtype
        self._id_type = torch.int64 if first.managed else self.index_type  # on arrival

        # The TBE has this rank's shards of a table in the plan's order, and each shard's features in the table's.
        self.shards, self.columns = [], dict[int, int]()
        seen: Counter[str] = Counter()
        column = 0
        for table in self.tables:
            self.shards.append(shard := table.shards_on(rank)[seen[table.name]])
            seen[table.name] += 1
            for slot in layout.slots_of(table, shard):
                self.columns[slot] = column
                column += tbe_width(shard.width) * self.side_by_side
        self.width = tbe_width(self.shards[0].width)  # of all its tables, wherever rows are handled one by one
        self._output_width = column or self.width
        self.table_of_feature = np.repeat(np.arange(len(self.tables)), [len(table.features) for table in self.tables])
        self.row_bounds = bounds_of(ints(shard.rows for shard in self.shards))  # of its tables, laid end to end

        feature_of = {slot: feature for feature, slot in enumerate(self.columns)}
        mine = sorted(
            (feature_of[link.slot], index)
            for index, link in enumerate(incoming)
            if link.slot in feature_of and not link.to_reducer
        )
        self.links = ints(index for _, index in mine)
        self._features = ints(feature for feature, _ in mine)
        self._feature_bounds = np.searchsorted(self._features, np.arange(len(self.columns) + 1))
        self._no_feature = torch.zeros(len(self.columns), dtype=torch.int32, device=self.device)

        self.trained = np.full(len(self.tables), not self.settings.frozen)
        self.trained_features = self.trained[self.table_of_feature]
        self.untrained_rows: list[torch.Tensor] = []
        self.lookups: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_rounded_here = self.settings.is_rounded_here(self.device)
        self._stream: torch.Stream | None = None  # on which the tables were last read or written
        if self.settings.padded:
            padding.before_hiding.append(self.empty_cache)
        if self.settings.replicated:  # TorchRec gives those a dense TBE, which has no optimizer
            self.rebuild(kernel.config.fused_params)

    def arrange(self, received: ReceivedBags) -> tuple[TbeInput, Ints]:
        """The TBE's input, and for each of `links` the row of the TBE's output at which its answer will start."""
        bag_counts, id_counts = received.bag_counts[self.links], received.id_counts[self.links]
        starts = received.starts[self.links]
        first_rows, targets, rows = self._bag_places(bag_counts)
        id_runs = segments.Runs(starts + bag_counts * self.pooled, id_counts * self._id_type.itemsize // 4)
        length_runs = segments.Runs(starts, bag_counts, targets)
        weight_runs = segments.Runs(starts_of(received.id_counts)[self.links], id_counts)
        segments.upload(self.device, [id_runs, length_runs, *[weight_runs] * (received.weights is not None)])

        ids, id_counts = id_runs.of(received.words), sums_between(id_counts, self._feature_bounds)
        ids = ids.view(self._id_type) if ids.numel() else ids.to(self._id_type)
        if not self.pooled:
            return self.as_sequence(ids, id_counts), first_rows
        weights = None if received.weights is None else weight_runs.of(received.weights)
        offsets = self.offsets_of(length_runs.of(received.words, int(rows.sum()), self.index_type))
        return TbeInput(ids, offsets, weights, id_counts, rows), first_rows

    def look_up(self, bags: TbeInput, anchor: torch.Tensor, optimizer: _Optimizer) -> torch.Tensor:
        """The output of `forward`, whose gradient goes to `optimizer`. `anchor` stands for the tables in autograd."""
        self.take_over()
        optimizer.on_lookup()
        learned = bags.weights is not None and bags.weights.requires_grad
        if torch.is_grad_enabled() and (learned or True in self.trained_features):
            return _Lookup.apply(self, optimizer, bags, anchor, bags.weights)
        # FBGEMM registers its lookup as an autograd operator only, which inference mode cannot reach.
        with torch.inference_mode(False), torch.no_grad():
            return self.forward(bags)

    def forward(self, bags: TbeInput) -> torch.Tensor:
        raise NotImplementedError

    def forward_to_train(self, bags: TbeInput, lr: float, steps: int) -> tuple[torch.Tensor, Graph | None]:
        """The output, and the graph by which FBGEMM can step at this rate after this many steps, if there is one."""
        return self.forward(bags), None

    def as_sequence(self, ids: torch.Tensor, id_counts: Ints) -> TbeInput:
        """The input that gives a row for each id."""
        raise NotImplementedError

    def _bag_places(self, bag_counts: Ints) -> tuple[Ints, Ints | None, Ints]:
        """Each link's first row in the output; its first bag in the input, if there are gaps; each feature's bags."""
        bounds = bounds_of(bag_counts)
        if not self.side_by_side:
            return bounds[:-1], None, np.diff(bounds[self._feature_bounds])
        # Empty bags bring every feature to one count, because FBGEMM's variable-batch TBE is slow on CPU, and corrupts
        # the heap with int32.
        first_rows = bounds[:-1] - bounds[self._feature_bounds][self._features]
        rows = max(int((first_rows + bag_counts).max()), 1)
        return first_rows, self._features * rows + first_rows, np.full(len(self.columns), rows)

    def offsets_of(self, lengths: torch.Tensor) -> torch.Tensor:
        return torch.ops.fbgemm.asynchronous_complete_cumsum(lengths.to(self.index_type))

    @cached_property
    def feature_of_column(self) -> torch.Tensor:
        """For each column of a pooled output."""
        widths = np.diff([*self.columns.values(), self._output_width])
        return on_device(np.repeat(np.arange(len(widths)), widths), self.device)

    def set_trained(self, name: str, trained: bool) -> None:
        self.trained[[table.name == name for table in self.tables]] = trained
        self.trained_features = self.trained[self.table_of_feature]

    def take_over(self) -> None:
        """Makes the tables' memory ready for a lookup or a step on the current stream.

        A pipeline that has a stream for lookups expects them to step in backward, and waits for no other step.
        """
        devices.take_over((), self._stream, self.device)
        self._stream = devices.current_stream(self.device)
        self.padding.restore()

    @contextmanager
    def edited_weights(self) -> Iterator[dict[str, torch.Tensor]]:
        """The shard of each table, with any padding, to read and write. Each table has to have only one here."""
        self.padding.restore()
        self.kernel.flush()
        weights = self.module.split_embedding_weights()
        yield {table.name: each.data for table, each in zip(self.tables, weights, strict=True)}
        self.kernel.purge()

    def rebuild(self, fused_params: Mapping[str, Any]) -> None:
        """Replaces the TBE by a fused one with these parameters, over the same weights."""
        old, replicated = self.module, self.settings.replicated
        if replicated:  # FBGEMM would round by each rank's own random numbers, so RoundingUpdater does it
            fused_params = {**fused_params, "stochastic_rounding": False}
        self.kernel.flush()
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            self.module = fused_tbe(
                [spec[:2] for spec in old.embedding_specs],
                self.device,
                None if replicated else old.embedding_specs[0][2],
                feature_table_map=self.table_of_feature.tolist(),
                pooling_mode=PoolingMode[self.settings.tbe_pooling.name],
                **compat.without_group_key(fused_params) | {"weights_precision": old.weights_precision},
            )
        compat.tbe_storage(self.module).data = compat.tbe_storage(old).data
        if not replicated:
            compat.set_tbe(self.kernel, self.module)

    @property
    def cached(self) -> bool:
        """Whether its tables lie in host memory, with the newest values of some rows only in a cache on the GPU."""
        return self.module.lxu_cache_weights.numel() > 0

    @property
    def prefetches(self) -> bool:
        return self.module.prefetch_pipeline and self.cached

    def empty_cache(self) -> None:
        """Until the next lookup, the tables' own memory may then be read and written."""
        self.module.flush()
        self.module.reset_cache_states()

    def prefetch(self, received: ReceivedBags, forward_stream: torch.Stream | None) -> None:
        """Fills the GPU cache of tables that live in host memory."""
        if self.prefetches and not self._is_idle(bags := self.arrange(received)[0]):
            self.module.prefetch(bags.ids, bags.offsets, forward_stream)

    def _is_idle(self, bags: TbeInput) -> bool:
        """FBGEMM takes neither a TBE without rows nor a sequence without ids."""
        return self.row_bounds[-1] == 0 or not (self.pooled or bags.ids.numel())


class _Lookup(torch.autograd.Function):
    """A lookup's autograd node.

    The optimizer reads its `features` (those that trained in the forward), `evicted` (rows that have since been given
    to other ids) and `backward_id` (of the last backward that reached it).
    """

    @staticmethod
    def forward(
        ctx: Any, tbe: Tbe, optimizer: _Optimizer, bags: TbeInput, anchor: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        bags = bags if weights is None else bags._replace(weights=weights.detach())
        ctx.optimizer, ctx.counts = optimizer, (bags.id_counts, bags.bag_counts)
        ctx.features, ctx.evicted, ctx.backward_id = tbe.trained_features, list(tbe.untrained_rows), None
        ctx.save_for_backward(bags.ids, bags.offsets, bags.weights)
        tbe.lookups.add(ctx)
        output, graph = tbe.forward_to_train(bags, optimizer.lr, optimizer.steps)
        ctx.graph = None if tbe.is_rounded_here else graph  # it would step the FP16 weights, and not their FP32 copy
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, values: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ids, offsets, weights = ctx.saved_tensors
        gradient, ctx.graph = BagGradient(TbeInput(ids, offsets, weights, *ctx.counts), values, ctx.graph), None
        return None, None, None, None, ctx.optimizer.take_gradient(ctx, gradient, ctx.needs_input_grad[4])


class NumbaTbe(Tbe):
    """The lookup on CPU, by recplug's kernel. All its tables have one width, and its output has a row for each bag.

    FBGEMM's output has the features side by side, with empty bags that bring all to one count. After dedup most of that
    matrix is padding, and a table's gradient is strided across it.
    """

    stacked = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._pool = BufferPool(capacity=8)
        self._table_bounds = np.searchsorted(self.table_of_feature, np.arange(len(self.tables) + 1))  # in features
        self._runs = np.outer(self.row_bounds[self.table_of_feature], [0, 0, 1])  # IndexedBags', without the bags

    @property
    def weights(self) -> torch.Tensor:
        """Its tables laid end to end, [rows, padded width]."""
        return self.module.weights_host.detach().view(-1, self.width)

    def arrange(self, received: ReceivedBags) -> tuple[TbeInput, Ints]:
        """In one loop, since on a small batch the many short steps of `Tbe.arrange` take longer than the lookup."""
        counts = received.starts, received.bag_counts, received.id_counts
        ids, offsets, first_rows, (id_counts, bag_counts) = stack_runs(
            received.words, *counts, self.links, self._features, self.pooled, self._id_type, self.index_type
        )
        weights = received.weights
        if weights is not None:
            weights = segments.gather(weights, starts_of(received.id_counts)[self.links], counts[2][self.links])
        return TbeInput(ids, offsets, weights, id_counts, bag_counts), first_rows

    def as_sequence(self, ids: torch.Tensor, id_counts: Ints) -> TbeInput:
        return TbeInput(ids, torch.arange(len(ids) + 1, dtype=self.index_type), None, id_counts, id_counts)

    def forward(self, bags: TbeInput) -> torch.Tensor:
        """[bags, padded width]."""
        runs = self._runs.copy()
        runs[:, 0], runs[:, 1] = starts_of(bags.bag_counts), bags.bag_counts
        sums = self._pool.empty((bags.offsets.numel() - 1, self.width), torch.float32, self.device)
        return store_sums(IndexedBags(bags.ids, bags.offsets, bags.weights, runs), self.weights, sums, self.mean)

    def readers(self, bags: TbeInput) -> tuple[torch.Tensor, IndexedBags]:
        """The distinct rows that a lookup read, and for each the rows of the lookup's gradient that it gets."""
        bag_bounds = bounds_of(bags.bag_counts)[self._table_bounds]
        return transposed(bags.ids, bags.offsets, bags.weights, self.mean, bag_bounds, self.row_bounds, self._pool)

    def sum_by_row(self, bags: TbeInput, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows, readers = self.readers(bags)
        return rows, store_sums(readers, gradient, gradient.new_empty(len(rows), self.width))


class FbgemmTbe(Tbe):
    """The lookup by FBGEMM's kernels, which is the only one on CUDA."""

    def forward(self, bags: TbeInput) -> torch.Tensor:
        """A pooled TBE gives [rows, sum of the padded widths], and a sequence TBE [ids, padded width].

        With gradients enabled, the result's backward is FBGEMM's optimizer.
        """
        if self._is_idle(bags):
            height = (bags.offsets.numel() - 1) // len(self.columns) if self.pooled else 0
            return bags.ids.new_zeros((height, self._output_width), dtype=torch.float32)
        # Unless told not to, FBGEMM computes the gradient of any per-sample weights, which doubles a step on CPU.
        weights, features = (None, None) if bags.weights is None else (bags.weights.detach(), self._no_feature)
        ids = bags.ids
        if self.module.pooling_mode == PoolingMode.NONE and len(ids) * len(self.columns) > INT32_MAX:
            ids = ids.long()  # the CUDA backward numbers each id by its position times the features, in the ids' type
        if self.module.training != self.kernel.training:  # a replica's TBE is no submodule of the model
            self.module.train(self.kernel.training)
        return self.module(ids, bags.offsets, weights, features)

    def forward_to_train(self, bags: TbeInput, lr: float, steps: int) -> tuple[torch.Tensor, Graph | None]:
        self.module.set_learning_rate(lr / self.settings.gradient_scale)
        compat.set_step_count(self.module, steps)  # FBGEMM counts forwards, even those of an evaluation
        with torch.enable_grad():
            output = self.forward(bags)
        graph = Graph(get_gradient_edge(output), self.graph_key(lr, steps)) if output.requires_grad else None
        return output.detach(), graph

    def graph_key(self, lr: float, steps: int) -> tuple[Any, ...]:
        """What FBGEMM fixes in a graph. Once this has changed, the graph cannot take the step."""
        # A graph has its rows' places in the GPU's cache, which they may lose in a later lookup (`step`) or when the
        # cache is emptied (`timestep`). Under a prefetch pipeline, backward finds those of the last lookup anew.
        cache = self.cached and (self.module.step, self.prefetches or self.module.timestep)
        return self.module.uuid, lr, steps, cache

    def as_sequence(self, ids: torch.Tensor, id_counts: Ints) -> TbeInput:
        """On CUDA, one warp walks all the ids between two offsets."""
        bounds = on_device(np.append(bounds_of(id_counts), len(ids)), self.device)
        longest = max(int(id_counts.max()), 1)
        # Every feature has as many offsets as the longest, so where one has most of the ids they are further apart.
        apart = max(_IDS_PER_WARP, longest * len(id_counts) // max(len(ids), 1))
        steps = torch.arange(0, longest, apart, device=self.device)
        cuts = torch.minimum(bounds[:-1, None] + steps, bounds[1:, None]).flatten()[: len(id_counts) * len(steps) + 1]
        return TbeInput(ids, cuts.to(self.index_type), None, id_counts, id_counts)


def fused_tbe(shapes: Sequence[tuple[int, int]], device: torch.device, location: Any = None, **params: Any) -> Any:
    """A TBE with tables of these shapes, by default in the device's own memory."""
    if device.type == "cuda":
        place = location or EmbeddingLocation.DEVICE, ComputeDevice.CUDA
    else:
        place = EmbeddingLocation.HOST, ComputeDevice.CPU
    return SplitTableBatchedEmbeddingBagsCodegen([(*shape, *place) for shape in shapes], device=device, **params)

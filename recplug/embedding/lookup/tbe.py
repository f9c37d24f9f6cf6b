"""The wrapper around one of FBGEMM's table-batched embeddings (TBEs)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from torchrec.streamable import Multistreamable

from recplug.embedding.input.input_dist import Arrival
from recplug.embedding.layout import Layout, Link
from recplug.embedding.lookup.optimizers import scale_learning_rate
from recplug.embedding.tables import tbe_width
from recplug.exchange.route import Rows
from recplug.utils import segments
from recplug.utils.arrays import Ints, bounds_of, ints, on_device, starts_of

_IDS_PER_WARP = 8


def fused_tbe(shapes: Sequence[tuple[int, int]], device: torch.device, **params: Any) -> Any:
    """A TBE with tables of these shapes in the device's own memory."""
    if device.type == "cuda":
        place = EmbeddingLocation.DEVICE, ComputeDevice.CUDA
    else:
        place = EmbeddingLocation.HOST, ComputeDevice.CPU
    return SplitTableBatchedEmbeddingBagsCodegen([(*shape, *place) for shape in shapes], device=device, **params)


class TbeInput(NamedTuple):
    ids: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None


@dataclass(frozen=True)
class Lookups(Multistreamable):
    """The input of each of a rank's TBEs, and the rows of their outputs that answer each incoming link."""

    inputs: list[TbeInput]
    rows: Rows
    learned_weights: torch.Tensor | None  # all the per-sample weights that arrived, if any rank wants their gradient

    def record_stream(self, stream: torch.Stream) -> None:
        for tensors in (*self.inputs, [self.learned_weights]):
            for tensor in tensors:
                if tensor is not None:
                    tensor.record_stream(stream)


class Tbe:
    """Knows which slots a TBE serves, arranges their bags for it, and calls it."""

    def __init__(
        self, kernel: Any, layout: Layout, incoming: Sequence[Link], rank: int, index_types: Mapping[str, torch.dtype]
    ) -> None:
        self.module = kernel.emb_module
        self.fused_params = kernel.config.fused_params
        self.tables = [layout.table(shard.name) for shard in kernel.config.embedding_tables]
        self._table = table = self.tables[0]  # stands for all, in what the TBE's tables share
        self.index_type = index_types[table.name]
        self._has_rows = table.rows_on(rank) > 0
        # A sequence TBE returns a row for each id. FBGEMM's dense one pools on CPU whatever it is told, so there
        # each id gets a bag.
        self._stacked = not table.pooled and not table.replicated
        if not table.pooled and table.replicated:
            self.module.pooling_mode = PoolingMode.SUM

        # The TBE has this rank's shards of a table in the plan's order, and each shard's features in the table's.
        self.columns: dict[int, int] = {}  # by slot, in the TBE's order
        seen: Counter[str] = Counter()
        column = 0
        for each in self.tables:
            shard = each.shards_on(rank)[seen[each.name]]
            seen[each.name] += 1
            for slot in layout.slots_of(each, shard):
                self.columns[slot] = column
                column += 0 if self._stacked else tbe_width(shard.width)

        feature_of = {slot: feature for feature, slot in enumerate(self.columns)}
        mine = sorted((feature_of[link.slot], index) for index, link in enumerate(incoming) if link.slot in feature_of)
        self.links = ints(index for _, index in mine)
        self._features = ints(feature for feature, _ in mine)
        self._feature_bounds = np.searchsorted(self._features, np.arange(len(self.columns) + 1))

        self._device = device = self.module.current_device
        self._no_feature = torch.zeros(len(self.columns), dtype=torch.int32, device=device)
        self._is_padding = torch.arange(column or table.padded_width, device=device) % table.padded_width >= table.width
        if not table.replicated:
            scale_learning_rate(self.module, 0 if table.frozen else 1 / table.gradient_scale)
        elif table.frozen:
            self.module.requires_grad_(False)

    def arrange(self, arrival: Arrival) -> tuple[TbeInput, Ints]:
        """The TBE's input, and the first output row of each of its links. A feature's bags from all peers adjoin."""
        bag_counts, id_counts = arrival.bag_counts[self.links], arrival.id_counts[self.links]
        starts = arrival.starts[self.links]
        id_starts = starts + bag_counts if self._table.pooled else starts
        ids = segments.gather(arrival.words, id_starts, id_counts * (self.index_type.itemsize // 4))
        ids = ids.view(self.index_type) if ids.numel() else ids.to(self.index_type)
        bag_bounds = bounds_of(bag_counts)
        feature_bounds = bag_bounds[self._feature_bounds]
        if self._stacked:
            # Offsets only share out the work here: on CUDA, one warp walks all the ids between two of them.
            steps = np.arange(0, max(int(np.diff(feature_bounds).max()), 1), _IDS_PER_WARP)
            cuts = np.append(
                np.minimum(feature_bounds[:-1, None] + steps, feature_bounds[1:, None]), feature_bounds[-1]
            )
            return TbeInput(ids, on_device(cuts, self._device).to(self.index_type), None), bag_bounds[:-1]

        # Empty bags bring every feature to one count, because FBGEMM's variable-batch TBE is slow on CPU, and corrupts
        # the heap with int32.
        first_rows = bag_bounds[:-1] - feature_bounds[self._features]
        rows = max(int((first_rows + bag_counts).max()), 1)
        source = arrival.words
        if not self._table.pooled:
            source, starts = source.new_ones(int(bag_counts.max())), np.zeros_like(starts)
        lengths = segments.place(
            source, starts, bag_counts, self._features * rows + first_rows, len(self.columns) * rows
        )
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths.to(self.index_type))
        weights = None
        if arrival.weights is not None:
            weights = segments.gather(arrival.weights, starts_of(arrival.id_counts)[self.links], id_counts)
        return TbeInput(ids, offsets, weights), first_rows

    def prefetch(self, given: TbeInput, forward_stream: torch.Stream | None) -> None:
        """Fills the GPU cache of tables that live in host memory."""
        if getattr(self.module, "prefetch_pipeline", False):
            self.module.prefetch(given.ids, given.offsets, forward_stream)

    def look_up(self, given: TbeInput) -> torch.Tensor:
        learned = given.weights is not None and given.weights.requires_grad
        # Unless told, FBGEMM computes the gradient of any per-sample weights, which doubles a step on CPU.
        features_with_gradient = None if learned or given.weights is None else self._no_feature
        table = self._table
        if not self._has_rows or (self._stacked and given.ids.numel() == 0):  # FBGEMM takes neither
            height = 0 if self._stacked else (given.offsets.numel() - 1) // len(self.columns)
            return given.ids.new_zeros((height, len(self._is_padding)), dtype=table.output_dtype)
        with_gradient = torch.is_grad_enabled() and (learned or not table.frozen)
        # FBGEMM registers its lookup as an autograd operator only, which inference mode cannot reach.
        with torch.inference_mode(False), torch.set_grad_enabled(with_gradient):
            rows = self.module(given.ids, given.offsets, given.weights, features_with_gradient)
        if table.padded and rows.requires_grad:
            # The exchange leaves the padding's gradient unwritten.
            is_padding, scale = self._is_padding, table.gradient_scale
            rows.register_hook(lambda gradient: gradient.mul(scale).masked_fill_(is_padding, 0))
            if learned and given.weights is not None:
                given.weights.register_hook(lambda gradient: gradient / scale)
        return rows


def arrange(tbes: Sequence[Tbe], arrival: Arrival) -> Lookups:
    inputs, first_rows = [], np.empty_like(arrival.bag_counts)
    for tbe in tbes:
        given, first_rows[tbe.links] = tbe.arrange(arrival)
        inputs.append(given)
    learned = arrival.weights is not None and arrival.weights.requires_grad
    return Lookups(
        inputs, Rows(arrival.bag_counts, first_rows, arrival.plain_bag_counts), arrival.weights if learned else None
    )

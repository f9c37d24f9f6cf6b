"""The wrapper around one of FBGEMM's table-batched embeddings (TBEs), which looks up a rank's shards."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen

from recplug.embedding.input.ids_all_to_all import ReceivedBags
from recplug.embedding.layout import Layout, Link
from recplug.embedding.lookup.optimizers import scale_learning_rate
from recplug.embedding.tables import tbe_width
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


class Tbe:
    """Arranges the received bags as FBGEMM's indices and offsets, and calls the TBE.

    Attributes:
        columns: For each slot that the TBE serves, in the TBE's order, its first column in the TBE's output.
        links: The incoming links that the TBE answers, in the order in which their bags stand in its input.
    """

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
        self.columns: dict[int, int] = {}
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

    def _arrange(self, received: ReceivedBags) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, Ints]:
        """The TBE's [ids], [features * rows + 1] offsets and [ids] weights, and each link's first row in its output.

        Ids and offsets have the TBE's index type. A feature's bags from all peers stand one after another.
        """
        bag_counts, id_counts = received.bag_counts[self.links], received.id_counts[self.links]
        starts = received.starts[self.links]
        id_starts = starts + bag_counts if self._table.pooled else starts
        ids = segments.gather(received.words, id_starts, id_counts * (self.index_type.itemsize // 4))
        ids = ids.view(self.index_type) if ids.numel() else ids.to(self.index_type)
        bag_bounds = bounds_of(bag_counts)
        feature_bounds = bag_bounds[self._feature_bounds]
        if self._stacked:
            # Offsets only share out the work here: on CUDA, one warp walks all the ids between two of them.
            steps = np.arange(0, max(int(np.diff(feature_bounds).max()), 1), _IDS_PER_WARP)
            cuts = np.append(
                np.minimum(feature_bounds[:-1, None] + steps, feature_bounds[1:, None]), feature_bounds[-1]
            )
            return ids, on_device(cuts, self._device).to(self.index_type), None, bag_bounds[:-1]

        # Empty bags bring every feature to one count, because FBGEMM's variable-batch TBE is slow on CPU, and corrupts
        # the heap with int32.
        first_rows = bag_bounds[:-1] - feature_bounds[self._features]
        rows = max(int((first_rows + bag_counts).max()), 1)
        source = received.words
        if not self._table.pooled:
            source, starts = source.new_ones(int(bag_counts.max())), np.zeros_like(starts)
        lengths = segments.place(
            source, starts, bag_counts, self._features * rows + first_rows, len(self.columns) * rows
        )
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths.to(self.index_type))
        weights = None
        if received.weights is not None:
            weights = segments.gather(received.weights, starts_of(received.id_counts)[self.links], id_counts)
        return ids, offsets, weights, first_rows

    def prefetch(self, received: ReceivedBags, forward_stream: torch.Stream | None) -> None:
        """Fills the GPU cache of tables that live in host memory."""
        if getattr(self.module, "prefetch_pipeline", False):
            self.module.prefetch(*self._arrange(received)[:2], forward_stream)

    def look_up(self, received: ReceivedBags) -> tuple[torch.Tensor, Ints]:
        """The TBE's output, and for each of `links` the row at which its answer starts.

        A pooled output is [rows, sum of the padded widths], and that of a sequence TBE is [ids, padded width].
        """
        ids, offsets, weights, first_rows = self._arrange(received)
        learned = weights is not None and weights.requires_grad
        # Unless told, FBGEMM computes the gradient of any per-sample weights, which doubles a step on CPU.
        features_with_gradient = None if learned or weights is None else self._no_feature
        table = self._table
        if not self._has_rows or (self._stacked and ids.numel() == 0):  # FBGEMM takes neither
            height = 0 if self._stacked else (offsets.numel() - 1) // len(self.columns)
            return ids.new_zeros((height, len(self._is_padding)), dtype=table.output_dtype), first_rows
        with_gradient = torch.is_grad_enabled() and (learned or not table.frozen)
        # FBGEMM registers its lookup as an autograd operator only, which inference mode cannot reach.
        with torch.inference_mode(False), torch.set_grad_enabled(with_gradient):
            rows = self.module(ids, offsets, weights, features_with_gradient)
        if table.padded and rows.requires_grad:
            # The exchange leaves the padding's gradient unwritten.
            is_padding, scale = self._is_padding, table.gradient_scale
            rows.register_hook(lambda gradient: gradient.mul(scale).masked_fill_(is_padding, 0))
            if learned and weights is not None:
                weights.register_hook(lambda gradient: gradient / scale)
        return rows, first_rows

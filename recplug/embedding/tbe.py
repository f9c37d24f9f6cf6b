"""The wrapper around one of FBGEMM's table-batched embeddings (TBEs)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from torchrec.streamable import Multistreamable

from recplug.arrays import Ints, bounds_of, ints, starts_of
from recplug.embedding import segments
from recplug.embedding.input_dist import Arrival
from recplug.embedding.layout import Layout, Link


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
    first_rows: Ints
    row_counts: Ints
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
        shards = kernel.config.embedding_tables
        self.index_type = index_types[shards[0].name]
        self.tables = [layout.table(shard.name) for shard in shards]

        # The TBE has this rank's shards of a table in the plan's order, and each shard's features in the table's.
        self.columns: dict[int, int] = {}  # by slot, in the TBE's order
        seen: Counter[str] = Counter()
        column = 0
        for table, shard in zip(self.tables, shards, strict=True):
            local = [each for each in table.shards if each.rank in (rank, None)][seen[table.name]]
            seen[table.name] += 1
            for slot in layout.slots_of(table, local):
                self.columns[slot] = column
                column += shard.local_cols

        feature_of = {slot: feature for feature, slot in enumerate(self.columns)}
        mine = sorted((feature_of[link.slot], index) for index, link in enumerate(incoming) if link.slot in feature_of)
        self.links = ints(index for _, index in mine)
        self._features = ints(feature for feature, _ in mine)
        self._first_links = np.searchsorted(self._features, self._features)
        self._no_feature = torch.zeros(len(self.columns), dtype=torch.int32, device=self.module.current_device)
        self._frozen = self.tables[0].frozen
        if self._frozen and self.tables[0].replicated:
            self.module.requires_grad_(False)

    def arrange(self, arrival: Arrival) -> tuple[TbeInput, Ints]:
        """The TBE's input, and the first output row of each of its links.

        A feature's bags from all peers follow each other. Empty bags bring every feature to one count, because
        FBGEMM's variable-batch TBE is slow on CPU, and corrupts the heap with int32.
        """
        bag_counts, id_counts = arrival.bag_counts[self.links], arrival.id_counts[self.links]
        starts = arrival.starts[self.links]
        bag_bounds = bounds_of(bag_counts)
        first_rows = bag_bounds[:-1] - bag_bounds[self._first_links]
        rows = max(int((first_rows + bag_counts).max()), 1)
        targets = self._features * rows + first_rows
        lengths = segments.place(arrival.words, starts, bag_counts, targets, len(self.columns) * rows)
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths.to(self.index_type))

        ids = segments.gather(arrival.words, starts + bag_counts, id_counts * (self.index_type.itemsize // 4))
        ids = ids.view(self.index_type) if ids.numel() else ids.to(self.index_type)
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
        if self._frozen and not self.tables[0].replicated:
            self.module.set_learning_rate(0.0)  # a scheduler may have set it
        with_gradient = torch.is_grad_enabled() and (learned or not self._frozen)
        # FBGEMM registers its lookup as an autograd operator only, which inference mode cannot reach.
        with torch.inference_mode(False), torch.set_grad_enabled(with_gradient):
            return self.module(given.ids, given.offsets, given.weights, features_with_gradient)


def arrange(tbes: Sequence[Tbe], arrival: Arrival) -> Lookups:
    inputs, first_rows = [], np.empty_like(arrival.bag_counts)
    for tbe in tbes:
        given, first_rows[tbe.links] = tbe.arrange(arrival)
        inputs.append(given)
    learned = arrival.weights is not None and arrival.weights.requires_grad
    return Lookups(inputs, first_rows, arrival.bag_counts, arrival.weights if learned else None)

"""Brings the rows that owners have given to raw ids back to the rank that sent those ids."""

from functools import cached_property

import numpy as np
import torch
from torchrec import JaggedTensor, KeyedJaggedTensor

from recplug.embedding.base import ShardedCollection, StepContext
from recplug.embedding.conventions import LazyResult
from recplug.exchange.message import Message
from recplug.utils import segments
from recplug.utils.arrays import ints, starts_of


class RemappedIds(LazyResult):
    """Its all-to-all starts at once. Waiting gives the batch as the unsharded module returns it, with rows for ids."""

    def __init__(self, collection: ShardedCollection, ctx: StepContext) -> None:
        super().__init__()
        assert ctx.remapped and ctx.sent_ids and ctx.batch
        (rows, counts), (self._sent, self._sent_counts), self._batch = ctx.remapped, ctx.sent_ids, ctx.batch
        links, self._layout = collection.ids_all_to_all, collection.layout
        self._message = Message(
            rows, links.incoming.splits(counts), links.outgoing.splits(self._sent_counts), links.group
        )
        self._output_of_link = ints(self._layout.slots[slot].output for slot in links.outgoing.slots)
        size = rows.element_size() * int(counts @ links.incoming.remote)
        links.id_bytes, links.int64_id_bytes = links.id_bytes + size, links.int64_id_bytes + size

    @cached_property
    def _answers(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each output, the raw ids that were sent, in ascending order, and their rows."""
        order = np.argsort(self._output_of_link, kind="stable")
        runs = segments.Runs(starts_of(self._sent_counts)[order], self._sent_counts[order])
        sizes = np.bincount(self._output_of_link, self._sent_counts).astype(np.int64).tolist()
        sent, rows = (runs.of(each).split(sizes) for each in (self._sent, self._message.wait()))
        return [(ids, own[places]) for (ids, places), own in zip(map(torch.sort, sent), rows, strict=True)]

    def _rows_of(self, output: int, ids: torch.Tensor) -> torch.Tensor:
        known, rows = self._answers[output]
        return rows[torch.searchsorted(known, ids)]

    def in_sequences(self, result: dict[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        """With `need_indices`, a sequence's weights are its rows' numbers."""
        return {
            name: JaggedTensor(each.values(), self._rows_of(output, each.weights()), each.lengths())
            for output, (name, each) in enumerate(result.items())
        }

    def _wait_impl(self) -> KeyedJaggedTensor:
        bags, inverse, keys = self._batch.bags, self._batch.inverse, [each.feature for each in self._layout.outputs]
        rows = torch.cat([self._rows_of(*each) for each in enumerate(bags.ids.split(bags.id_counts.tolist()))])
        if inverse is not None:
            inverse = segments.shifted(inverse, -starts_of(bags.bag_counts), self._batch.result_rows)
        variable = inverse is not None or (bags.bag_counts != bags.bag_counts[0]).any()
        return KeyedJaggedTensor(
            keys,
            rows,
            bags.weights,
            bags.lengths,
            stride=None if variable else int(bags.bag_counts[0]),
            stride_per_key_per_rank=bags.bag_counts[:, None].tolist() if variable else None,
            length_per_key=bags.id_counts.tolist(),
            inverse_indices=None if inverse is None else (keys, inverse.view(len(keys), -1)),
        )

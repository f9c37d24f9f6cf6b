"""Counts ids and dense gradients in bytes, and what the steps would have sent in fp32 and int64, for `wire_stats`.

Nothing in a step depends on these counts. The latter stand for a step without dedup, in which every row-wise shard
answers every bag. Only the requesting rank knows how many bags it had before dedup, so it works out what each peer
would have sent for it, and tells the peer in the header of the ids.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from recplug.embedding.layout import Layout
from recplug.exchange.dense_gradients import DenseGradients, ring_bytes
from recplug.kernels.bags import Bags
from recplug.utils import compat
from recplug.utils.arrays import Ints, ints, sums_between
from recplug.utils.profiling import phase, recordings


@dataclass
class Fp32Bytes:
    """What one step's rows would take in fp32.

    The arrays have a row for each peer. Column 0 has the bytes of embeddings. With two-level tables, column 1 has those
    of the gradients that an intra-host reducer passes on, which are apart because a step may have no backward.
    """

    own_gradients: int  # of this rank's batch
    asked_of_peers: Ints
    asked_by_peers: Ints | None = None  # once the header has arrived


class ByteCounter:
    """The totals count what leaves this rank. The bytes of rows that did leave are in `Exchange.wire_bytes`."""

    def __init__(self, layout: Layout, rank: int) -> None:
        self.id_bytes = self.int64_id_bytes = self.fp32_wire_bytes = self.weight_bytes = 0
        self.dense: DenseCounter | None = None  # which the collections under one DDP share
        self._pooled, links = layout.pooled, layout.outgoing(rank)
        slots, peers = [layout.slots[link.slot] for link in links], ints(link.peer for link in links)
        self._outputs = ints(slot.output for slot in slots)
        self._peer_bounds = np.searchsorted(peers, np.arange(layout.world_size + 1))
        to_reducer = np.array([link.to_reducer for link in links])
        self._sends_ids = (peers != rank) * ~to_reducer

        # For each outgoing link, the bytes of a row on its way here, and on its way from a shard to its reducer.
        row_bytes = ints(4 * slot.shard.width for slot in slots)
        self._to_requester = row_bytes * (peers != rank) * ints(layout.returns_rows(link, rank) for link in links)
        in_host = row_bytes * ints(
            slot.table.two_level and slot.shard.owner(rank) != layout.owner(layout.reducer(link.slot, rank), rank)
            for link, slot in zip(links, slots, strict=True)
        )
        self._sent_by_peer = [self._to_requester + in_host * ~to_reducer]
        if to_reducer.any():
            self._sent_by_peer.append(in_host * to_reducer)
        self.header_fields = len(self._sent_by_peer)

    def count_batch(self, whole: Bags, distinct: Bags, ids_per_link: Ints) -> Fp32Bytes:
        """Counts a batch's ids as int64, given its bags before and after dedup. The result is for `count_rows`."""
        outputs, ids = self._outputs, ids_per_link
        if distinct is not whole:  # exact, except that the copies of ids count as spread evenly over row-wise shards
            ids = ids * whole.id_counts[outputs] // np.maximum(distinct.id_counts[outputs], 1)
        rows = whole.bag_counts[outputs] if self._pooled else ids
        self.int64_id_bytes += int((8 * ids + 4 * self._pooled * rows) @ self._sends_ids)
        by_peer = [sums_between(rows * row_bytes, self._peer_bounds) for row_bytes in self._sent_by_peer]
        return Fp32Bytes(int(rows @ self._to_requester), np.array(by_peer).T)

    def count_rows(self, step: Fp32Bytes | None, on_backward: Callable[[Callable[[], None]], None]) -> None:
        """Counts a step's embeddings as fp32 now, and its gradients whenever `on_backward` calls back."""
        assert step is not None and step.asked_by_peers is not None, "input_dist comes first"
        embeddings, *passed_on = map(sum, step.asked_by_peers.T.tolist())
        self.fp32_wire_bytes += embeddings

        def count_gradients() -> None:
            self.fp32_wire_bytes += step.own_gradients + sum(passed_on)

        on_backward(count_gradients)

    def count_returned_ids(self, tables: Sequence[str], sizes_in_bytes: Ints) -> None:
        """The remapped ids of managed tables go back as they are, so they add the same to both counts."""
        self.id_bytes += (total := int(sizes_in_bytes.sum()))
        self.int64_id_bytes += total
        for recording in recordings:
            recording.count(self, "id_bytes", tables, sizes_in_bytes)


class DenseCounter:
    """Counts and times DDP's all-reduces from outside, so that its comm hook stays free.

    DDP all-reduces in the first backward after a forward that ran with gradients and outside `no_sync`. A counter is
    made before DDP's first forward, or inside it.
    """

    def __init__(self, ddp: DistributedDataParallel, inside_forward: bool = False) -> None:
        named = ddp.module.named_parameters()
        dense = [each for name, each in named if each.requires_grad and name not in ddp.parameters_to_ignore]
        self._bytes, self._fp32_bytes = (
            ring_bytes(size, ddp.process_group.size())
            for size in (sum(each.nbytes for each in dense), sum(4 * each.numel() for each in dense))
        )
        self._all_reduces, self._is_due = 0, False
        self._hook = next((each for each in compat.comm_hook_owners(ddp) if isinstance(each, DenseGradients)), None)
        ddp.register_forward_pre_hook(self._on_forward)
        for parameter in dense:
            parameter.register_post_accumulate_grad_hook(self._on_gradient)
        for module in ddp.modules():
            if isinstance(counter := getattr(module, "byte_counter", None), ByteCounter):
                counter.dense = self
        if inside_forward:
            self._on_forward(ddp, ())

    @property
    def sent_bytes(self) -> int:
        return self._hook.sent_bytes if self._hook else self._all_reduces * self._bytes

    @property
    def fp32_bytes(self) -> int:
        return self._all_reduces * self._fp32_bytes

    def _on_forward(self, ddp: DistributedDataParallel, _: object) -> None:
        if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
            self._is_due = True

    def _on_gradient(self, _: torch.Tensor) -> None:
        if self._is_due:
            self._is_due = False
            self._all_reduces += 1
            if not self._hook:  # which times its own waits
                compat.at_end_of_backward(_time_all_reduce)


def _time_all_reduce() -> None:
    """DDP waits in a callback at the end of backward. This one comes before it, and queues another that comes after."""
    wait = ExitStack()
    wait.enter_context(phase("wait_dense"))

    def end() -> None:
        wait.close()

    weakref.finalize(end, wait.close)  # if a callback between the two raises, autograd drops `end` without calling it
    compat.at_end_of_backward(end)

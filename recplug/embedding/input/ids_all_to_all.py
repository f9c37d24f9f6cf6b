"""Sends each bag to the rank that owns its shard, as TorchRec's KJTAllToAll does.

A header of splits goes first, with each link's counts and the sender's status. Lengths and ids follow as one message of
int32 words, whatever shardings the collection mixes, and per-sample weights as another.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torchrec.distributed.types import Awaitable
from torchrec.streamable import Multistreamable

from recplug.embedding.byte_counter import ByteCounter, Fp32Bytes
from recplug.embedding.conventions import BareAwaitable, gradient_divisor
from recplug.embedding.layout import Layout, Link
from recplug.errors import InputError
from recplug.exchange.message import Message
from recplug.exchange.shared_memory import SharedMemory
from recplug.formats.blocks import aligned
from recplug.kernels import segments
from recplug.kernels.bags import Bags
from recplug.utils import distributed
from recplug.utils.arrays import INT32_MAX, Ints, ints, starts_of, sums_between
from recplug.utils.profiling import phase


class _Status(NamedTuple):
    """Status flags that travel in the header. Every rank sums them over the senders, so that all raise together."""

    refused: int
    weights_need_gradient: int
    int32_ids: int  # the most that the sender sends to one rank
    reply_bytes: int  # about what the sender will get back
    settings: int  # a checksum of those that can change between steps, and have to be alike on all ranks


class _Links:
    """A rank's outgoing or incoming links, and where their counts stand in the header."""

    def __init__(
        self, links: Sequence[Link], layout: Layout, index_words: Ints, rank: int, counter: ByteCounter
    ) -> None:
        peers, world_size = ints(link.peer for link in links), layout.world_size
        self.slots = ints(link.slot for link in links)
        to_owner = ints(not link.to_reducer for link in links)
        self.length_words = to_owner * layout.pooled  # in a sequence every bag has one id
        managed = layout.tables[0].managed
        self.id_words = np.where(to_owner, 2 if managed else index_words[self.slots], 1)
        self.has_int32_offsets = index_words[self.slots] == 1
        self.copy_words = int(managed and any(table.dedup for table in layout.tables))
        self.remote = (peers != rank).astype(np.int64)
        self.peer_bounds = np.searchsorted(peers, np.arange(world_size + 1))
        # Each peer's header: the sender's status, the byte counter's note, then each link's numbers of bags and ids.
        fields = len(_Status._fields) + counter.header_fields
        header_sizes = aligned(fields + 2 * np.diff(self.peer_bounds), 8)
        self.header_splits, starts = header_sizes.tolist(), starts_of(header_sizes)
        self.status_at, self.note_at = np.hsplit(starts[:, None] + np.arange(fields), [len(_Status._fields)])
        self.counts_at = starts[peers] + fields + 2 * (np.arange(len(links)) - self.peer_bounds[peers])
        self._linked_peers = np.unique(peers)
        self._last_links = self.peer_bounds[self._linked_peers + 1] - 1

    def pad(self, words: Ints, sizes: Ints) -> None:
        """Adds to `words`, for each peer's last link, what brings the peer's `sizes` to a multiple of 16 bytes."""
        totals = sums_between(sizes, self.peer_bounds)[self._linked_peers]
        words[self._last_links] += aligned(totals, 4) - totals

    def splits(self, sizes: Ints) -> list[int]:
        return sums_between(sizes, self.peer_bounds).tolist()


@dataclass(frozen=True)
class ReceivedBags(Multistreamable):
    """The bags that a rank has to look up. The arrays have an entry for each incoming link."""

    words: torch.Tensor  # int32: for each link its lengths if the collection is pooled, its ids, and any `Bags.copies`
    weights: torch.Tensor | None  # [ids] float32
    reply_bytes: int  # about what all ranks will get back together
    bag_counts: Ints
    id_counts: Ints
    starts: Ints  # where the link starts in `words`
    has_copies: bool

    def copies_of_ids(self, links: Ints, pooled: bool) -> torch.Tensor | None:
        """For each raw id of these links, the number of those in the senders' batches that it stands for."""
        if not self.has_copies:
            return None
        starts, bags, ids = self.starts[links], self.bag_counts[links], self.id_counts[links]
        copies = segments.gather(self.words, starts + bags * pooled + 2 * ids, bags)
        return (
            segments.repeated(copies, segments.gather(self.words, starts, bags), int(ids.sum())) if pooled else copies
        )

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in (self.words, self.weights):
            if tensor is not None:
                tensor.record_stream(stream)


@dataclass(frozen=True)
class RefusedBags(Multistreamable):
    """Arrives in place of a bad batch. A pipeline may wait for it while it still trains on the batch before."""

    reason: str

    def record_stream(self, stream: torch.Stream) -> None:
        """It holds no tensor."""


class IdsAllToAll:
    """Sends each link's bags to the rank that owns its shard."""

    def __init__(
        self,
        layout: Layout,
        index_types: Mapping[str, torch.dtype],
        group: dist.ProcessGroup,
        device: torch.device,
        memory: SharedMemory | None,
    ) -> None:
        rank, id_words = group.rank(), ints(index_types[slot.table.name].itemsize // 4 for slot in layout.slots)
        self.byte_counter = counter = ByteCounter(layout, rank)
        self.outgoing = _Links(outgoing := layout.outgoing(rank), layout, id_words, rank, counter)
        self.incoming = _Links(layout.incoming(rank), layout, id_words, rank, counter)
        row_bytes = ints(slot.table.forward.row_bytes(slot.shard.width) for slot in layout.slots)
        returns_rows = ints(layout.returns_rows(link, rank) for link in outgoing)
        self._reply_row_bytes = row_bytes[self.outgoing.slots] * self.outgoing.remote * returns_rows
        self.group, self.memory = group, memory
        self.device = device
        self.settings: Mapping[str, str] = {}
        self.sends_copies, self.keeps_sent_ids = bool(self.outgoing.copy_words), False
        self._has_wide_ids = bool((self.outgoing.id_words == 2).any())
        self._spare_words = torch.zeros(3, dtype=torch.int32, device=device)

    def start(
        self, bags: Bags, run_of_link: Ints, bag_counts: Ints, fp32_bytes: Fp32Bytes, problem: InputError | None
    ) -> "HeaderAwaitable":
        """Sends one run of the bags along each outgoing link. `bag_counts` are the rows that each link asks for."""
        links, id_counts = self.outgoing, bags.id_counts[run_of_link]
        first_ids = starts_of(bags.id_counts)[run_of_link]

        # Ids are narrowed to int32 here. That wraps the ids of int64 tables, but their links read the second copy.
        sources = [bags.lengths, bags.ids.int()]
        starts = np.empty((len(run_of_link), 2 + links.copy_words), np.int64)
        starts[:, 0] = starts_of(bags.bag_counts)[run_of_link]
        starts[:, 1] = bags.lengths.numel() + first_ids
        if self._has_wide_ids and bags.ids.numel() > 0:
            sources.append(bags.ids.long().view(torch.int32))
            starts[:, 1] += (links.id_words - 1) * (bags.ids.numel() + first_ids)
        counts = np.empty_like(starts)
        counts[:, 0] = bag_counts * links.length_words
        counts[:, 1] = id_counts * links.id_words
        if self.sends_copies:
            starts[:, 2], counts[:, 2] = sum(map(len, sources)) + starts[:, 0], bag_counts
            sources.append(torch.ones_like(bags.lengths) if bags.copies is None else bags.copies)
        sizes = counts.sum(axis=1)
        links.pad(counts[:, -1], sizes)  # the padding is whatever follows in the sources
        sources.append(self._spare_words)
        word_runs, weight_runs = segments.Runs(starts.ravel(), counts.ravel()), segments.Runs(first_ids, id_counts)
        weights = bags.weights

        header = np.zeros(sum(links.header_splits), np.int64)
        header[links.status_at] = _Status(
            refused=problem is not None,
            weights_need_gradient=weights is not None and weights.requires_grad and torch.is_grad_enabled(),
            int32_ids=max(links.splits(id_counts * links.has_int32_offsets)),
            reply_bytes=int(bag_counts @ self._reply_row_bytes),
            settings=zlib.crc32(repr(self.settings).encode()),
        )
        header[links.counts_at] = bag_counts
        header[links.counts_at + 1] = id_counts
        header[links.note_at] = fp32_bytes.asked_of_peers
        self.byte_counter.id_bytes += 4 * int(sizes @ links.remote)
        (on_its_device,) = segments.upload(self.device, [word_runs, *[weight_runs] * (weights is not None)], header)
        messages = [(word_runs.of(torch.cat(sources)), links.splits(counts.sum(axis=1)))]
        if weights is not None:
            messages.append((weight_runs.of(weights), links.splits(id_counts)))
        sent_ids = (weight_runs.of(bags.ids.long()), id_counts) if self.keeps_sent_ids else None
        return HeaderAwaitable(self, on_its_device, messages, problem, sent_ids, fp32_bytes)


class HeaderAwaitable(BareAwaitable):
    """The first stage of TorchRec's input dist protocol: waiting on it starts the second."""

    def __init__(
        self,
        owner: IdsAllToAll,
        header: torch.Tensor,
        messages: list[tuple[torch.Tensor, list[int]]],
        problem: InputError | None,
        sent_ids: tuple[torch.Tensor, Ints] | None,
        fp32_bytes: Fp32Bytes,
    ) -> None:
        super().__init__()
        self.fp32_bytes = fp32_bytes
        self.sent_ids = sent_ids  # link by link, with each one's number
        self._owner = owner
        self._messages = messages
        self._problem = problem
        self._settings = owner.settings
        splits = owner.outgoing.header_splits, owner.incoming.header_splits
        self._header = Message(header, *splits, owner.group, owner.memory)

    def _wait_impl(self) -> Awaitable:
        links, group = self._owner.incoming, self._owner.group
        with phase("recplug.wait_ids"):
            header = self._header.wait().cpu().numpy()
        status = _Status(*header[links.status_at].sum(axis=0).tolist())
        if np.ptp(header[links.status_at[:, -1]]):
            return _ErrorAwaitable(None, group, self._settings)
        if status.refused:
            return _ErrorAwaitable(self._problem, group)
        if status.int32_ids > INT32_MAX:
            problem = InputError(
                f"this step may bring {status.int32_ids:,} ids to one rank, more than int32 offsets hold; "
                "use smaller batches, or set indices: int64"
            )
            return _ErrorAwaitable(problem if group.rank() == 0 else None, group)
        self.fp32_bytes.asked_by_peers = header[links.note_at]
        bag_counts, id_counts = header[links.counts_at], header[links.counts_at + 1]
        sizes = bag_counts * (links.length_words + links.copy_words) + id_counts * links.id_words
        links.pad(sizes, sizes)
        messages = [
            Message(sent, splits, links.splits(received), group, self._owner.memory)
            for (sent, splits), received in zip(self._messages, (sizes, id_counts), strict=False)
        ]
        return _BagsAwaitable(self._owner, status, messages, bag_counts, id_counts, starts_of(sizes))


class _BagsAwaitable(BareAwaitable):
    """The second stage, which waits for the ids and weights."""

    def __init__(self, owner: IdsAllToAll, status: _Status, messages: list[Message], *counts_and_starts: Ints) -> None:
        super().__init__()
        self._owner = owner
        self._status = status
        self._messages = messages
        self._counts_and_starts = counts_and_starts

    def _wait_impl(self) -> ReceivedBags:
        with phase("recplug.wait_ids"):
            words, *weights = (message.wait() for message in self._messages)
        if self._status.weights_need_gradient:
            # Like any activation, a weight gets the gradient of its own rank's loss, undivided.
            weights = [self._messages[1].wait_with_gradient(gradient_divisor(self._owner.group))]
        sizes = self._status.reply_bytes, *self._counts_and_starts
        return ReceivedBags(words, weights[0] if weights else None, *sizes, has_copies=self._owner.sends_copies)


class _ErrorAwaitable(BareAwaitable):
    """The second stage of a step that some rank has refused."""

    def __init__(
        self, problem: InputError | None, group: dist.ProcessGroup, settings: Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        self._settings = settings
        self._problem = problem
        self._group = group

    def _wait_impl(self) -> RefusedBags:
        if self._settings is not None:
            distributed.agree(self._settings, self._group)
        gathered = distributed.gather(None if self._problem is None else str(self._problem), self._group)
        problems = [problem for problem in gathered if problem is not None]
        others = [f"and {len(problems) - 3} more ranks"] if len(problems) > 3 else []
        return RefusedBags("\n".join(problems[:3] + others))

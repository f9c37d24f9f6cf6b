"""Sends each bag to the rank that owns its shard, as TorchRec's KJTAllToAll does.

A header of splits goes first, with each link's counts and the sender's status. Lengths and ids follow as one message of
int32 words, whatever shardings the collection mixes, and per-sample weights as another.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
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
from recplug.formats.blocks import ALIGNMENT, aligned
from recplug.kernels import segments
from recplug.kernels.bags import Bags
from recplug.kernels.cpu.native import native
from recplug.utils import distributed
from recplug.utils.arrays import INT32_MAX, Ints, ints, starts_of, sums_between
from recplug.utils.profiling import phase, recordings


class _Status(NamedTuple):
    """Status flags that travel in the header. Every rank sums them over the senders, so that all raise together."""

    refused: int
    weights_need_gradient: int
    int32_ids: int  # the most that the sender sends to one rank
    reply_bytes: int  # about what the sender will get back
    settings: int  # a checksum of those that can change between steps, and have to be alike on all ranks


# The columns of `_Links.table`: the words of a bag's length, of an id and of a bag's number of copies; whether the
# owner's offsets are int32; the peer; and where the link's numbers of bags and ids stand in the header.
_LENGTH_WORDS, _ID_WORDS, _COPY_WORDS, _INT32_OFFSETS, _PEER, _COUNTS_AT = range(6)
_ALIGNED_WORDS = ALIGNMENT // 4


class _Links:
    """A rank's outgoing or incoming links, and where their counts stand in the header."""

    def __init__(
        self, links: Sequence[Link], layout: Layout, index_words: Ints, rank: int, counter: ByteCounter
    ) -> None:
        peers, self._world_size = ints(link.peer for link in links), layout.world_size
        self.slots = ints(link.slot for link in links)
        self.tables = [layout.slots[link.slot].table.name for link in links]
        self.remote = (peers != rank).astype(np.int64)
        self._peer_bounds = bounds = np.searchsorted(peers, np.arange(layout.world_size + 1))
        # Each peer's header: the sender's status, the byte counter's note, then each link's numbers of bags and ids.
        fields = len(_Status._fields) + counter.header_fields
        header_sizes = aligned(fields + 2 * np.diff(bounds), 8)
        self.header_splits, starts = header_sizes.tolist(), starts_of(header_sizes)
        self.status_at, self.note_at = np.hsplit(starts[:, None] + np.arange(fields), [len(_Status._fields)])

        to_owner, managed = ints(not link.to_reducer for link in links), layout.tables[0].managed
        self.has_copies = bool(managed and any(table.dedup for table in layout.tables))
        self.table = np.zeros((len(links), 6), np.int64)
        self.table[:, _LENGTH_WORDS] = to_owner * layout.pooled  # in a sequence every bag has one id
        self.table[:, _ID_WORDS] = np.where(to_owner, 2 if managed else index_words[self.slots], 1)
        self.table[:, _COPY_WORDS], self.table[:, _INT32_OFFSETS] = self.has_copies, index_words[self.slots] == 1
        self.table[:, _PEER] = peers
        self.table[:, _COUNTS_AT] = starts[peers] + fields + 2 * (np.arange(len(links)) - bounds[peers])

    def read(self, header: Ints) -> tuple[Ints, list[list[int]]]:
        """What a header says of the message that follows it.

        Returns:
            [4, links]: each link's bags, ids and first word, and the padding after it. And for each peer its words,
            which are padded to 16 bytes, its ids, and those of them that get int32 offsets.
        """
        by_link, by_peer = np.zeros((4, len(self.table)), np.int64), np.zeros((3, self._world_size), np.int64)
        _read_counts(self.table, header, by_link, by_peer)
        return by_link, by_peer.tolist()

    def splits(self, sizes: Ints) -> list[int]:
        return sums_between(sizes, self._peer_bounds).tolist()


# These loops are compiled because they run in every step, over as many links as there are ranks times tables.
@native
def _write_counts(links: Ints, run_of_link: Ints, bag_counts: Ints, ids_of_run: Ints, header: Ints) -> None:
    for link in range(len(links)):
        place = links[link, _COUNTS_AT]
        header[place], header[place + 1] = bag_counts[link], ids_of_run[run_of_link[link]]


@native
def _read_counts(links: Ints, header: Ints, by_link: Ints, by_peer: Ints) -> None:
    start = 0
    for link in range(len(links)):
        bags, ids, peer = header[links[link, _COUNTS_AT]], header[links[link, _COUNTS_AT] + 1], links[link, _PEER]
        words = bags * (links[link, _LENGTH_WORDS] + links[link, _COPY_WORDS]) + ids * links[link, _ID_WORDS]
        if link + 1 == len(links) or links[link + 1, _PEER] != peer:
            by_link[3, link] = -(start + words) % _ALIGNED_WORDS
            words += by_link[3, link]
        by_link[0, link], by_link[1, link], by_link[2, link] = bags, ids, start
        by_peer[0, peer] += words
        by_peer[1, peer] += ids
        by_peer[2, peer] += ids * links[link, _INT32_OFFSETS]
        start += words


@native
def _find_words(links: Ints, by_link: Ints, run_of_link: Ints, ends: Ints, first_copy: int, runs: Ints) -> None:
    """Fills [2, links, 3] with the start and the number of each link's lengths, ids and copies in the sources.

    Those are all lengths, all ids as int32, all as int64, and all copies. `ends` has where each run's bags and ids end.
    """
    lengths, narrow_ids = ends[0, -1], ends[1, -1]
    for link in range(len(links)):
        run, bags, id_words = run_of_link[link], by_link[0, link], links[link, _ID_WORDS]
        first_bag, first_id = (ends[0, run - 1], ends[1, run - 1]) if run else (0, 0)
        runs[0, link, 0], runs[1, link, 0] = first_bag, bags * links[link, _LENGTH_WORDS]
        runs[0, link, 1] = lengths + (id_words - 1) * narrow_ids + id_words * first_id
        runs[0, link, 2], runs[1, link, 1] = first_copy + first_bag, by_link[1, link] * id_words
        # The padding is whatever follows in the sources.
        runs[1, link, 2] = bags * links[link, _COPY_WORDS]
        runs[1, link, 1 + links[link, _COPY_WORDS]] += by_link[3, link]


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
        self.sends_copies, self.keeps_sent_ids = self.outgoing.has_copies, False
        table, self._header_size = self.outgoing.table, sum(self.outgoing.header_splits)
        self._has_wide_ids = bool((table[:, _ID_WORDS] == 2).any())
        words = table[:, _LENGTH_WORDS] + table[:, _COPY_WORDS], table[:, _ID_WORDS]
        self._remote_words = (np.array(words) * self.outgoing.remote).ravel()  # of each link's bags, then of its ids
        self._spare_words = torch.zeros(_ALIGNED_WORDS - 1, dtype=torch.int32, device=device)

    def start(
        self, bags: Bags, run_of_link: Ints, bag_counts: Ints, fp32_bytes: Fp32Bytes, problem: InputError | None
    ) -> "HeaderAwaitable":
        """Sends one run of the bags along each outgoing link. `bag_counts` are the rows that each link asks for."""
        links, weights, header = self.outgoing, bags.weights, np.zeros(self._header_size, np.int64)
        _write_counts(links.table, run_of_link, bag_counts, bags.id_counts, header)
        by_link, (splits, id_splits, int32_ids) = links.read(header)
        header[links.note_at] = fp32_bytes.asked_of_peers
        header[links.status_at] = _Status(
            refused=problem is not None,
            weights_need_gradient=weights is not None and weights.requires_grad and torch.is_grad_enabled(),
            int32_ids=max(int32_ids),
            reply_bytes=bag_counts.dot(self._reply_row_bytes),
            settings=zlib.crc32(repr(self.settings).encode()),
        )
        self.byte_counter.id_bytes += 4 * int(by_link[:2].ravel().dot(self._remote_words))
        if weights is not None:
            self.byte_counter.weight_bytes += 4 * int(by_link[1] @ links.remote)
        for recording in recordings:
            words = (by_link[:2] * self._remote_words.reshape(2, -1)).sum(axis=0)
            words += by_link[1] * links.remote * (weights is not None)
            recording.count(self.byte_counter, "id_bytes", links.tables, 4 * words)
            recording.count(self.byte_counter, "asked", links.tables, by_link[0] + by_link[1])

        # Ids are narrowed to int32 here. That wraps the ids of int64 tables, but their links read the second copy.
        sources = [bags.lengths, bags.ids.int()]
        if self._has_wide_ids and bags.ids.numel() > 0:
            sources.append(bags.ids.long().view(torch.int32))
        first_copy = sum(map(len, sources)) if self.sends_copies else 0
        if self.sends_copies:
            sources.append(torch.ones_like(bags.lengths) if bags.copies is None else bags.copies)
        ends = np.add.accumulate([bags.bag_counts, bags.id_counts], axis=1)
        places = np.empty((2, len(run_of_link), 3), np.int64)
        _find_words(links.table, by_link, run_of_link, ends, first_copy, places)
        runs = [segments.Runs(places[0].ravel(), places[1].ravel())]
        if weights is not None or self.keeps_sent_ids:
            runs.append(segments.Runs(starts_of(bags.id_counts)[run_of_link], by_link[1]))
        (on_its_device,) = segments.upload(self.device, runs, header)
        messages = [(runs[0].of(torch.cat([*sources, self._spare_words])), splits)]
        if weights is not None:
            messages.append((runs[1].of(weights), id_splits))
        sent_ids = (runs[1].of(bags.ids.long()), by_link[1]) if self.keeps_sent_ids else None
        return HeaderAwaitable(self, on_its_device, messages, problem, sent_ids, fp32_bytes)

    def count_weight_gradients(self, id_counts: Ints, _: torch.Tensor) -> None:
        self.byte_counter.weight_bytes += int((sizes := 4 * id_counts * self.incoming.remote).sum())
        for recording in recordings:
            recording.count(self.byte_counter, "id_bytes", self.incoming.tables, sizes)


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
        with phase("wait_ids"):  # on CUDA, it is the copy that waits
            header = self._header.wait().cpu().numpy()
        fields = header[links.status_at].T.tolist()
        status = _Status(*map(sum, fields))
        if len(set(fields[-1])) > 1:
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
        by_link, by_peer = links.read(header)
        with phase("send_ids"):
            messages = [
                Message(sent, splits, received, group, self._owner.memory)
                for (sent, splits), received in zip(self._messages, by_peer, strict=False)
            ]
        return _BagsAwaitable(self._owner, status, messages, by_link[0], by_link[1], by_link[2])


class _BagsAwaitable(BareAwaitable):
    """The second stage, which waits for the ids and weights."""

    def __init__(self, owner: IdsAllToAll, status: _Status, messages: list[Message], *counts_and_starts: Ints) -> None:
        super().__init__()
        self._owner = owner
        self._status = status
        self._messages = messages
        self._counts_and_starts = counts_and_starts

    def _wait_impl(self) -> ReceivedBags:
        words, *weights = (message.wait() for message in self._messages)
        if self._status.weights_need_gradient:
            # Like any activation, a weight gets the gradient of its own rank's loss, undivided.
            weights = [self._messages[1].wait_with_gradient(gradient_divisor(self._owner.group))]
            if weights[0].requires_grad:
                weights[0].register_hook(partial(self._owner.count_weight_gradients, self._counts_and_starts[1]))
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

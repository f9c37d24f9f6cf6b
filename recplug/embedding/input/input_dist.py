"""Sends each bag to the rank that owns its slot.

A header goes first, with each link's counts and the sender's status. Lengths and ids follow as one message of int32
words, whatever shardings the collection mixes, and weights as another.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torchrec.distributed.types import Awaitable

from recplug.embedding.division import gradient_divisor
from recplug.embedding.input.bags import Bags
from recplug.embedding.layout import Layout, Link
from recplug.embedding.lookup.int32 import INT32_MAX
from recplug.embedding.stage import Stage
from recplug.errors import InputError
from recplug.exchange.message import Message
from recplug.utils import distributed, segments
from recplug.utils.arrays import Ints, ints, on_device, starts_of, sums_between
from recplug.utils.profiling import phase


class _Status(NamedTuple):
    """What a rank tells all ranks alike. Each sums these over the senders, and so decides as the others do."""

    refused: int
    weights_need_gradient: int
    int32_ids: int  # the most that it sends to one rank


class _Links:
    """The links at one end, and the shape of their messages."""

    def __init__(self, links: Sequence[Link], id_words: Ints, rank: int, world_size: int) -> None:
        peers = ints(link.peer for link in links)
        self.slots = ints(link.slot for link in links)
        self.id_words = id_words[self.slots]
        self.remote = (peers != rank).astype(np.int64)
        self.peer_bounds = np.searchsorted(peers, np.arange(world_size + 1))
        # Each peer's header: the sender's status, then three counts for each link.
        fields = len(_Status._fields)
        self.header_splits = (fields + 3 * np.diff(self.peer_bounds)).tolist()
        self.status_at = (3 * self.peer_bounds[:-1] + fields * np.arange(world_size))[:, None] + np.arange(fields)
        self.counts_at = 3 * np.arange(len(links)) + fields * (peers + 1)

    def splits(self, sizes: Ints) -> list[int]:
        return sums_between(sizes, self.peer_bounds).tolist()


class Outgoing(NamedTuple):
    """The bags that a rank sends. The arrays have an entry for each outgoing link."""

    bags: Bags
    runs: Ints
    # What the link would carry without dedup.
    plain_bag_counts: Ints
    plain_id_counts: Ints


@dataclass(frozen=True)
class Arrival:
    """The bags that a rank has to look up. The arrays have an entry for each incoming link."""

    words: torch.Tensor  # for each link its lengths, if it is pooled, then its ids
    weights: torch.Tensor | None
    bag_counts: Ints
    id_counts: Ints
    starts: Ints  # in words
    plain_bag_counts: Ints


class InputDist:
    def __init__(
        self,
        layout: Layout,
        index_types: Mapping[str, torch.dtype],
        on_arrival: Callable[[Arrival], Any],
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        """The result of a step is that of `on_arrival`."""
        self.on_arrival = on_arrival
        self.length_words = int(layout.pooled)  # in a sequence every bag has one id
        rank, id_words = group.rank(), ints(index_types[slot.table.name].itemsize // 4 for slot in layout.slots)
        self.outgoing = _Links(layout.outgoing(rank), id_words, rank, group.size())
        self.incoming = _Links(layout.incoming(rank), id_words, rank, group.size())
        self.group = group
        self.device = device
        self.id_bytes = 0
        self.int64_id_bytes = 0
        self._has_wide_ids = bool((id_words == 2).any())

    def start(self, outgoing: Outgoing, problem: InputError | None) -> "_Header":
        """Sends one run of bags along each outgoing link. If any rank has a problem, all ranks raise it."""
        links, (bags, run_of_link, plain_bag_counts, plain_id_counts) = self.outgoing, outgoing
        bag_counts, id_counts = bags.bag_counts[run_of_link], bags.id_counts[run_of_link]
        first_ids = starts_of(bags.id_counts)[run_of_link]

        # Narrowing wraps the ids of tables that take int64, but those links read the second copy.
        sources = [bags.lengths, bags.ids.int()]
        starts = np.empty((len(run_of_link), 2), np.int64)
        starts[:, 0] = starts_of(bags.bag_counts)[run_of_link]
        starts[:, 1] = bags.lengths.numel() + first_ids
        if self._has_wide_ids and bags.ids.numel() > 0:
            sources.append(bags.ids.long().view(torch.int32))
            starts[:, 1] += (links.id_words - 1) * (bags.ids.numel() + first_ids)
        counts = np.empty_like(starts)
        counts[:, 0] = bag_counts * self.length_words
        counts[:, 1] = id_counts * links.id_words
        words = segments.gather(torch.cat(sources), starts.ravel(), counts.ravel())
        weights = None if bags.weights is None else segments.gather(bags.weights, first_ids, id_counts)

        header = np.empty(sum(links.header_splits), np.int64)
        header[links.status_at] = _Status(
            refused=problem is not None,
            weights_need_gradient=weights is not None and weights.requires_grad,
            int32_ids=max(links.splits(id_counts * (2 - links.id_words))),
        )
        header[links.counts_at] = bag_counts
        header[links.counts_at + 1] = id_counts
        header[links.counts_at + 2] = plain_bag_counts
        sizes = counts[:, 0] + counts[:, 1]
        self.id_bytes += 4 * int(sizes @ links.remote)
        self.int64_id_bytes += int((4 * self.length_words * plain_bag_counts + 8 * plain_id_counts) @ links.remote)
        messages = [(words, links.splits(sizes))]
        if weights is not None:
            messages.append((weights, links.splits(id_counts)))
        return _Header(self, on_device(header, self.device), messages, problem)


class _Header(Stage):
    """The first stage of TorchRec's input dist protocol: waiting on it starts the second."""

    def __init__(
        self,
        owner: InputDist,
        header: torch.Tensor,
        messages: list[tuple[torch.Tensor, list[int]]],
        problem: InputError | None,
    ) -> None:
        super().__init__()
        self._owner = owner
        self._messages = messages
        self._problem = problem
        self._header = Message(header, owner.outgoing.header_splits, owner.incoming.header_splits, owner.group)

    def _wait_impl(self) -> Awaitable:
        links, group = self._owner.incoming, self._owner.group
        with phase("recplug.wait_ids"):
            header = self._header.wait().cpu().numpy()
        status = _Status(*header[links.status_at].sum(axis=0).tolist())
        if status.refused:
            return _Refusal(self._problem, group)
        if status.int32_ids > INT32_MAX:
            problem = InputError(
                f"this step may bring {status.int32_ids:,} ids to one rank, more than int32 offsets hold; "
                "use smaller batches, or set indices: int64"
            )
            return _Refusal(problem if group.rank() == 0 else None, group)
        bag_counts, id_counts = header[links.counts_at], header[links.counts_at + 1]
        sizes = bag_counts * self._owner.length_words + id_counts * links.id_words
        messages = [
            Message(sent, splits, links.splits(received), group)
            for (sent, splits), received in zip(self._messages, (sizes, id_counts), strict=False)
        ]
        return _Payload(
            self._owner, status, messages, bag_counts, id_counts, starts_of(sizes), header[links.counts_at + 2]
        )


class _Payload(Stage):
    def __init__(self, owner: InputDist, status: _Status, messages: list[Message], *counts_and_starts: Ints) -> None:
        super().__init__()
        self._owner = owner
        self._status = status
        self._messages = messages
        self._counts_and_starts = counts_and_starts

    def _wait_impl(self) -> Any:
        with phase("recplug.wait_ids"):
            words, *weights = (message.wait() for message in self._messages)
        if self._status.weights_need_gradient:
            # Like any activation, a weight gets the gradient of its own rank's loss, undivided.
            weights = [self._messages[1].wait_with_gradient(gradient_divisor(self._owner.group))]
        return self._owner.on_arrival(Arrival(words, weights[0] if weights else None, *self._counts_and_starts))


class _Refusal(Stage):
    """Raises in the second stage, which a pipeline reaches only when the steps before this batch are complete."""

    def __init__(self, problem: InputError | None, group: dist.ProcessGroup) -> None:
        super().__init__()
        self._problem = problem
        self._group = group

    def _wait_impl(self) -> NoReturn:
        gathered = distributed.gather(None if self._problem is None else str(self._problem), self._group)
        problems = [problem for problem in gathered if problem is not None]
        others = [f"and {len(problems) - 3} more ranks"] if len(problems) > 3 else []
        raise InputError("\n".join(problems[:3] + others))

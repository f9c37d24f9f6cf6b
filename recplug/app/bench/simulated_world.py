"""A simulated world: one process plays rank 0 of many, on CPU, and its process group makes up what the others send.

It shows a rank's host time and bytes, for stock TorchRec and recplug alike. It says nothing of a network, and a model
that trains in it learns nothing, since the embeddings and gradients from other ranks are made up.
"""

import inspect
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from recplug.errors import ConfigError
from recplug.utils.distributed import SIMULATED_BACKEND

KINDS = ("ids", "embeddings", "replicas", "dense", "other")
MOST_RANKS = 4096

_SUM_REPLICAS = "recplug.embedding.optim.gradients.sum_over_ranks"
# A collective's kind is that of its innermost caller whose module and function start with one of these.
_KIND_OF_CALLER = {
    "recplug.embedding.input.": "ids",
    "recplug.exchange.message.backward": "ids",  # the gradients of per-sample weights
    "torchrec.distributed.dist_data.": "ids",
    "recplug.exchange.all_to_all.": "embeddings",
    "torchrec.distributed.comm_ops.": "embeddings",
    _SUM_REPLICAS: "replicas",
    f"{__name__}.all_reduce_replicas": "replicas",
    "recplug.exchange.dense_gradients.": "dense",
    "torch.nn.parallel.": "dense",
    "torch.autograd.graph.": "dense",  # DDP's reducer, which autograd calls in C++
}


@dataclass
class Tally:
    """What rank 0 has done in a simulated world so far."""

    sent_bytes: Counter[str] = field(default_factory=Counter)  # to other ranks, by one of `KINDS`
    collectives: Counter[str] = field(default_factory=Counter)  # by kind
    answering_seconds: float = 0.0  # spent in place of the network, under the profiler label "simulated_world"

    def host_seconds(self) -> float:
        """A clock that stands still while the world answers."""
        return time.perf_counter() - self.answering_seconds


@contextmanager
def simulated_world(ranks: int) -> Iterator[Tally]:
    """Makes this process rank 0 of a default process group of that many ranks.

    Example:
        with simulated_world(128) as tally:
            model = recplug.shard(model, config)
            tally.sent_bytes.clear()
            model(batch).sum().backward()
        print(tally.sent_bytes["embeddings"])
    """
    if not 2 <= ranks <= MOST_RANKS:
        raise ConfigError(f"a simulated world has 2 to {MOST_RANKS:,} ranks, not {ranks:,}")
    if dist.is_initialized():
        raise ConfigError("a simulated world needs a process of its own, and this one has a process group already")
    tally = Tally()
    dist.Backend.register_backend(
        SIMULATED_BACKEND, lambda options, _: _SimulatedGroup(options, tally), extended_api=True, devices=["cpu"]
    )
    dist.init_process_group(SIMULATED_BACKEND, store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        yield tally
    finally:
        dist.destroy_process_group()


def all_reduce_replicas(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP's own all-reduce as a comm hook, by which the DDP of stock's data-parallel tables counts as replicas."""
    work = dist.all_reduce(bucket.buffer().div_(group.size()), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


class _Done(dist.Work):
    def __init__(self, result: Any) -> None:
        super().__init__()
        self._future: torch.futures.Future[Any] = torch.futures.Future()
        self._future.set_result(result)

    def wait(self, timeout: Any = None) -> bool:
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        return self._future


class _SimulatedGroup(dist.ProcessGroup):
    """Reductions and gathers count what a ring sends, and are answered as if every rank had given the same."""

    def __init__(self, options: Any, tally: Tally) -> None:
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-arg]
        self._tally, self._peers, self._name = tally, options.group_size - 1, options.group_id

    def getBackendName(self) -> str:
        return SIMULATED_BACKEND

    @property
    def group_name(self) -> Any:
        return self._name

    @contextmanager
    def _answering(self, sent_bytes: int) -> Iterator[Any]:
        """Counts a collective. It gives the TBE whose replicas the collective sums, if it is one of those."""
        start = time.perf_counter()
        kind, tbe = _caller(inspect.currentframe())
        self._tally.sent_bytes[kind] += sent_bytes
        self._tally.collectives[kind] += 1
        with torch.no_grad(), torch.profiler.record_function("simulated_world"):
            yield tbe
        self._tally.answering_seconds += time.perf_counter() - start

    def all_to_all_single(
        self, output: torch.Tensor, sent: torch.Tensor, output_splits: list[int], splits: list[int], opts: Any = None
    ) -> dist.Work:
        parts, received = (
            each.detach().split(sizes) if sizes else each.detach().tensor_split(self.size())
            for each, sizes in ((sent, splits), (output, output_splits))
        )
        with self._answering(sent.nbytes - parts[0].nbytes) as tbe:
            if tbe is None:
                _mirror(parts[0], received)
            else:
                output.copy_(sent)
                if sent.dtype == torch.int32:  # rows, and not their counts
                    _renumber_replica_rows(received, tbe)
        return _Done([output])

    def allreduce(self, tensors: list[torch.Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        with self._answering(2 * self._peers * sum(each.nbytes for each in tensors) // self.size()):
            for tensor in tensors:
                self._reduce(tensor, opts)
        return _Done(tensors)

    def reduce_scatter(self, outputs: Any, parts: Any, opts: Any = None) -> dist.Work:  # type: ignore[override]
        with self._answering(sum(part.nbytes for part in parts[0][1:])):
            self._reduce(outputs[0].copy_(parts[0][0]), opts)
        return _Done(outputs)

    def reduce_scatter_single(self, output: torch.Tensor, sent: torch.Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter([output], [sent.detach().reshape(self.size(), *output.shape).unbind()], opts)

    def allgather(self, outputs: Any, sent: Any, opts: Any = None) -> dist.Work:
        with self._answering(self._peers * sent[0].nbytes):
            _mirror(sent[0], outputs[0])
        return _Done(outputs)

    def all_gather_single(self, output: torch.Tensor, sent: torch.Tensor, opts: Any = None) -> dist.Work:
        return self.allgather([output.detach().view(self.size(), *sent.shape).unbind()], [sent])

    def broadcast(self, tensors: list[torch.Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        with self._answering(sum(each.nbytes for each in tensors)):
            return _Done(tensors)

    def barrier(self, opts: Any = None) -> dist.Work:
        return _Done([])

    def _reduce(self, tensor: torch.Tensor, opts: Any) -> None:
        if opts is None or opts.reduceOp == dist.ReduceOp.SUM:
            tensor.mul_(self.size())


def _caller(frame: FrameType | None) -> tuple[str, Any]:
    while frame is not None:
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        for start, kind in _KIND_OF_CALLER.items():
            if name.startswith(start):
                return kind, frame.f_locals["tbe"] if name == _SUM_REPLICAS else None
        frame = frame.f_back
    return "other", None


def _mirror(own: torch.Tensor, received: Sequence[torch.Tensor]) -> None:
    """Every rank sends what this one sends itself, so ids are valid for the shards here.

    A shorter message is its start: the ids for a rank's own replicas stand last. Rows that a rank keeps for itself do
    not pass through recplug's collective, so the others' are zeros.
    """
    values = own.detach().flatten()
    for part in received:
        if part.numel() <= len(values):
            part.copy_(values[: part.numel()].view_as(part))
        else:
            part.zero_()


def _renumber_replica_rows(received: Sequence[torch.Tensor], tbe: Any) -> None:
    """Gives each rank rows of its own in the sum of replicas, where rank `row % ranks` adds a row up.

    The rows that this rank sends to rank p stand for those that p sends here, moved down to the nearest that rank 0
    adds up. The sums then come back from p moved up by p. With uniform ids, that gives as many distinct rows as real
    ranks read. With skewed ids it gives more, since real ranks share their popular rows.
    """
    ranks, last_row, width = len(received), int(tbe.row_bounds[-1]) - 1, max(table.width for table in tbe.tables)
    for peer, part in enumerate(received):
        row_words = width + tbe.index_type.itemsize // 4
        words = part[: len(part) // row_words * row_words].view(-1, row_words)[:, width:]  # without the padding
        rows = words.clone(memory_format=torch.contiguous_format).view(tbe.index_type)
        words.copy_((rows - rows % ranks + (peer - rows) % ranks).clamp(max=last_row).view(torch.int32))

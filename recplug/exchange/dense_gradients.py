"""The DDP comm hook of `dense_comm`: an all-reduce of encoded gradients, which sums in fp32.

An all-to-all brings each rank all parts of its chunk. It averages them and encodes the mean, and an all-gather hands
that to everyone. All ranks decode the same bytes, so their gradients are bit-equal.

Each parameter is cut into groups of `_GROUP_SIZE` values, and its last group is padded with zeros. A group is one row
of the wire, so none spans two parameters. Each rank sums an equal share of those rows, its chunk, which is padded to a
multiple of 16 bytes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from recplug.errors import ConfigError
from recplug.formats import blocks as b
from recplug.formats.spec import WireFormat
from recplug.kernels.pack import pack, unpack
from recplug.utils import compat
from recplug.utils.buffers import BufferPool
from recplug.utils.log_filters import allow_all_gather_into_tensor
from recplug.utils.profiling import phase

_GROUP_SIZE = 32


def ring_bytes(size_in_bytes: int, ranks: int) -> int:
    """What a rank sends in a ring all-reduce: all chunks but its own, twice."""
    return 2 * (ranks - 1) * size_in_bytes // ranks


class DenseGradients:
    """Register `hook` with DDP.

    The embeddings' backward uses the same group, so every collective starts inside the hook, on autograd's thread,
    where DDP would start its own all-reduce. None starts in a future's callback, whose turn would differ by rank.
    A bucket's all-to-all runs until the next bucket is ready, and its all-gather until backward ends.
    """

    def __init__(self, format_name: str, group: dist.ProcessGroup) -> None:
        self._format_name, self._group = format_name, group
        self.sent_bytes = 0
        self._buckets: dict[int, _Bucket] = {}  # by DDP's index, which is the order of the hook's calls
        self._scratch = BufferPool(capacity=3)  # DDP's first and last buckets are smaller than the rest
        allow_all_gather_into_tensor()

    def hook(self, _: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """Returns the future of the bucket's flat fp32, fp16 or bf16 buffer, with the mean over the ranks in it."""
        index, values = bucket.index(), bucket.buffer()
        if values.is_sparse:
            raise ConfigError(f"dense_comm: {self._format_name} cannot encode a sparse gradient; remove `dense_comm`")
        # When DDP rebuilds a bucket, it gets another address, since the old buffer is still held here.
        if index not in self._buckets or self._buckets[index].values.data_ptr() != values.data_ptr():
            sizes = [parameter.numel() for parameter in bucket.parameters()]
            self._buckets[index] = _Bucket(values, sizes, self._format_name, self._group)
        current = self._buckets[index]
        self.sent_bytes += current.sent_bytes
        if not compat.is_accumulating_gradient():
            # In a static graph's first step DDP waits as soon as the hooks return, and gives every bucket index 0.
            future = current.scatter()
            current.reduce_and_gather(self._scratch)
            current.finish()
            return future
        if index:
            self._buckets[index - 1].reduce_and_gather(self._scratch)
        future = current.scatter()
        if bucket.is_last():
            current.reduce_and_gather(self._scratch)
            self._buckets = {each: self._buckets[each] for each in range(index + 1)}
            compat.at_end_of_backward(self._finish)  # ahead of DDP's own callback, which waits for the futures
        return future

    def _finish(self) -> None:
        for bucket in self._buckets.values():
            bucket.finish()


class _Bucket:
    """One bucket's work lists and buffers, which serve every step. A step calls its three methods in order."""

    def __init__(self, values: torch.Tensor, sizes: list[int], format_name: str, group: dist.ProcessGroup) -> None:
        self.values, self._group = values, group
        self._chunks = chunks = plan_chunks(sizes, format_name, group.size())
        self.sent_bytes = ring_bytes(group.size() * chunks.chunk_bytes, group.size())
        self._matrices = [
            values[None],
            *(values[shift:].unfold(0, _GROUP_SIZE, _GROUP_SIZE) for shift in chunks.shifts),
        ]
        # No block writes the padding, which has to decode to zeros.
        self._wire = values.new_zeros(group.size() * chunks.chunk_bytes, dtype=torch.uint8)
        alone = group.size() == 1
        self._parts = self._wire if alone else torch.zeros_like(self._wire)
        self._chunk = self._wire if alone else self._wire.new_zeros(chunks.chunk_bytes)
        self._mean = values.new_empty(chunks.groups, _GROUP_SIZE, dtype=torch.float32)
        self._work: Any = None

    def scatter(self) -> torch.futures.Future[torch.Tensor]:
        self._wait()  # a backward that raised may have left a collective running
        with phase("dense_pack"):
            pack(self._matrices, self._chunks.bucket_blocks, self._wire)
        if self._group.size() > 1:
            self._work = dist.all_to_all_single(self._parts, self._wire, group=self._group, async_op=True)
        devices: Any = None if self.values.is_cpu else [self.values.device]
        self._future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=devices)
        return self._future

    def reduce_and_gather(self, scratch: BufferPool) -> None:
        self._wait()
        with phase("dense_sum"):
            size = self._group.size()
            decoded = scratch.empty((size, *self._mean.shape), torch.float32, self.values.device)
            # Divided first, as DDP does, so that the sum overflows no sooner.
            unpack(self._parts, self._chunks.part_blocks, [decoded.flatten(0, 1)], divisor=size)
            torch.sum(decoded, dim=0, out=self._mean)
            pack([self._mean], self._chunks.chunk_blocks, self._chunk)
        if self._group.size() > 1:
            self._work = dist.all_gather_into_tensor(self._wire, self._chunk, group=self._group, async_op=True)

    def finish(self) -> None:
        self._wait()
        with phase("dense_unpack"):
            unpack(self._wire, self._chunks.bucket_blocks, self._matrices)
        self._future.set_result(self.values)

    def _wait(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            with phase("wait_dense"):
                work.wait()


class _Chunks(NamedTuple):
    """A bucket's work lists, which are the same on every rank.

    In `bucket_blocks`, matrix 0 is the bucket as one row. Matrix `1 + i` is the bucket from value `shifts[i]` on, as
    rows of `_GROUP_SIZE`. The other two lists have one fp32 matrix of that width.
    """

    groups: int  # in a chunk
    chunk_bytes: int
    shifts: list[int]
    bucket_blocks: b.Blocks  # between the bucket and all chunks
    part_blocks: b.Blocks  # decodes every rank's part of one chunk, one below another
    chunk_blocks: b.Blocks  # encodes their sum


def plan_chunks(sizes: Sequence[int], format_name: str, world_size: int) -> _Chunks:
    """`sizes` has the number of values in each parameter, in the bucket's order. It needs no process group."""
    wire_format = WireFormat(format_name, _GROUP_SIZE)
    group_bytes = wire_format.row_bytes(_GROUP_SIZE)
    per_rank = max(-(-sum(-(-size // _GROUP_SIZE) for size in sizes) // world_size), 1)
    chunk_bytes = b.aligned(per_rank * group_bytes)

    def offset_of(group: int) -> int:
        return group // per_rank * chunk_bytes + group % per_rank * group_bytes

    matrix_of_shift: dict[int, int] = {}
    blocks, start, group = [], 0, 0
    for size in sizes:
        end = start + size
        while whole := min((end - start) // _GROUP_SIZE, per_rank - group % per_rank):  # up to the end of a chunk
            row, shift = divmod(start, _GROUP_SIZE)
            matrix = matrix_of_shift.setdefault(shift, 1 + len(matrix_of_shift))
            blocks.append(b.block(wire_format, whole, _GROUP_SIZE, matrix=matrix, row=row, offset=offset_of(group)))
            start, group = start + whole * _GROUP_SIZE, group + whole
        if start < end:
            blocks.append(b.block(wire_format, 1, end - start, column=start, offset=offset_of(group), padded=True))
            start, group = end, group + 1
    parts = b.work_list(
        b.block(wire_format, per_rank, _GROUP_SIZE, row=rank * per_rank, offset=rank * chunk_bytes)
        for rank in range(world_size)
    )
    return _Chunks(per_rank, chunk_bytes, list(matrix_of_shift), b.work_list(blocks), parts, parts[:1])

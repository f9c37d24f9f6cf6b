"""Tables of any dim. FBGEMM takes only multiples of 4, so a TBE holds padded rows, and users see them without."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from recplug.embedding.tables import TableSpec
from recplug.utils import compat, devices
from recplug.utils.compat import Shard, ShardedTensor, ShardMetadata


class Padding:
    """Keeps the tensors that show a collection's padded rows without their padding.

    During training they are strided views of a TBE's memory. Tools that take a state dict want contiguous tensors, and
    many write into them. So `hide` moves the same tensor objects to contiguous copies, which then are the tables until
    `restore` copies them back, before the next lookup or update.
    """

    def __init__(self) -> None:
        self.before_hiding: list[Callable[[], None]] = []  # each padded TBE's `empty_cache`
        # Each run of padded rows, as a view, and the tensors that show a range of its rows.
        self._regions: list[tuple[torch.Tensor, list[tuple[torch.Tensor, slice]]]] = []
        self._copies: list[torch.Tensor] = []
        self._stream: torch.Stream | None = None  # on which rows were last copied, either way

    def track(self, tensor: torch.Tensor, padded: torch.Tensor, width: int) -> Any:
        """Makes `tensor` show `padded`, [rows, padded width], without its padding. Track a whole before its parts."""
        self.restore()
        view = padded.detach()[:, :width]
        region = next((each for each in reversed(self._regions) if _contains(each[0], view)), None)
        if region is None:
            self._regions.append((view, []))
            region = self._regions[-1]
        first = (view.storage_offset() - region[0].storage_offset()) // view.stride(0)
        region[1].append((tensor, slice(first, first + len(view))))
        _point(tensor, view)
        return tensor

    def narrowed(self, entry: Any, table: TableSpec, group: dist.ProcessGroup) -> Any:
        """A tensor or ShardedTensor of a table's weights or optimizer state, without the padding."""
        if len(compat.shape_of(entry)) != 2:  # state for each row
            return entry
        if not isinstance(entry, ShardedTensor):
            return self.track(entry.new_empty(0), entry, table.width)
        metadata = copy.copy(entry.metadata())
        metadata.size = torch.Size([table.rows, table.dim])
        metadata.shards_metadata = [resized(each, table.padded_width, table.width) for each in metadata.shards_metadata]
        # ShardedTensor refuses a strided view at first, so it is built on contiguous stand-ins in the same memory.
        shards = []
        for shard in entry.local_shards():
            rows = shard.tensor.size(0)
            stand_in = shard.tensor.flatten()[: rows * table.width].view(rows, table.width).data
            shards.append(Shard(stand_in, resized(shard.metadata, table.padded_width, table.width)))
        narrowed = compat.sharded_tensor(shards, metadata, group)
        for shard, whole in zip(shards, entry.local_shards(), strict=True):
            self.track(shard.tensor, whole.tensor, table.width)
        return narrowed

    def hide(self) -> None:
        if self._regions and not self._copies:
            self._take_over()
            with torch.inference_mode(False):
                for empty_cache in self.before_hiding:
                    empty_cache()
                self._copies = [_contiguous_copy(view) for view, _ in self._regions]
                self._show(self._copies)

    def restore(self) -> None:
        if self._copies:
            self._take_over()
            with torch.inference_mode(False):
                self._show([view.copy_(each) for (view, _), each in zip(self._regions, self._copies, strict=True)])
            self._copies = []

    def _take_over(self) -> None:
        """A pipeline may look rows up on another stream than the one on which the program takes a state dict."""
        device = self._regions[0][0].device
        devices.take_over(self._copies, self._stream, device)
        self._stream = devices.current_stream(device)

    def _show(self, sources: list[torch.Tensor]) -> None:
        for (_, tensors), source in zip(self._regions, sources, strict=True):
            for tensor, rows in tensors:
                _point(tensor, source[rows])


def _contiguous_copy(view: torch.Tensor) -> torch.Tensor:
    """A UVM table is a CUDA tensor in the host's memory, and may be larger than the GPU's. Its copy stays there too."""
    if view.numel() and torch.ops.fbgemm.is_uvm_tensor(view):
        return torch.ops.fbgemm.new_unified_tensor(view.new_empty(0), list(view.shape), False).copy_(view)
    return view.clone(memory_format=torch.contiguous_format)


def _point(tensor: torch.Tensor, memory: torch.Tensor) -> None:
    memory = memory.flatten().view(memory.shape) if len(memory) == 1 else memory  # with the usual strides
    for each in (tensor, *(getattr(tensor, "aliases", None) or {}).values()):
        torch.Tensor.data.__set__(each, memory)  # type: ignore[attr-defined]


def _contains(whole: torch.Tensor, part: torch.Tensor) -> bool:
    start, size = part.storage_offset() - whole.storage_offset(), len(whole) * whole.stride(0)
    return whole.untyped_storage() is part.untyped_storage() and 0 <= start < size


def resized(shard: ShardMetadata, width: int, new_width: int) -> ShardMetadata:
    (row, column), (rows, _) = shard.shard_offsets, shard.shard_sizes
    return ShardMetadata([row, column // width * new_width], [rows, new_width], shard.placement)


def with_dense_shards(entry: Any) -> Any:
    """TorchRec flattens each shard that it loads, which a view of padded rows does not allow."""
    if not isinstance(entry, ShardedTensor) or all(shard.tensor.is_contiguous() for shard in entry.local_shards()):
        return entry
    shards = [Shard(shard.tensor.contiguous(), shard.metadata) for shard in entry.local_shards()]
    return compat.sharded_tensor(shards, entry.metadata(), compat.group_of(entry))

"""Tensors as a rank's pieces of a whole, and torch.distributed.checkpoint's planners for them.

A ShardedTensor would not do: when a plan changes, several ranks may need the same piece.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor

from recplug.errors import ConfigError


# A ShardedTensor's own `size` and `dtype` warn that the class is deprecated, though it is what TorchRec uses.
def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.metadata().size if isinstance(tensor, ShardedTensor) else tensor.shape)


def dtype_of(tensor: Any) -> torch.dtype:
    return tensor.metadata().tensor_properties.dtype if isinstance(tensor, ShardedTensor) else tensor.dtype


@dataclass(frozen=True)
class Pieces:
    shape: tuple[int, ...]
    dtype: torch.dtype
    local: dict[tuple[int, ...], torch.Tensor]  # by offsets

    @classmethod
    def of(cls, name: str, tensor: Any) -> "Pieces":
        """The pieces alias the tensor."""
        if isinstance(tensor, ShardedTensor):
            local = {tuple(shard.metadata.shard_offsets): shard.tensor for shard in tensor.local_shards()}
        elif isinstance(tensor, torch.Tensor) and not isinstance(tensor, DTensor) and not tensor.is_meta:
            local = {(0,) * tensor.dim(): tensor}
        else:
            found = "on the meta device" if getattr(tensor, "is_meta", False) else f"a {type(tensor).__name__}"
            raise ConfigError(f"{name} is {found}; a checkpoint holds allocated tensors and ShardedTensors only")
        shape = shape_of(tensor)
        filled = {offsets: piece.detach() for offsets, piece in local.items() if piece.numel() or 0 in shape}
        return cls(shape, dtype_of(tensor), filled)

    def chunks(self) -> list[dcp.ChunkStorageMetadata]:
        return [dcp.ChunkStorageMetadata(torch.Size(offsets), piece.size()) for offsets, piece in self.local.items()]


def _piece(entries: Mapping[str, Pieces], index: MetadataIndex) -> torch.Tensor:
    return entries[index.fqn].local[tuple(index.offset or ())]


class Writer(dcp.DefaultSavePlanner):
    def __init__(self, entries: Mapping[str, Pieces]) -> None:
        super().__init__(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
        self._entries = entries

    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            dcp.WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(dtype=pieces.dtype), torch.Size(pieces.shape)),
            )
            for name, pieces in self._entries.items()
            for chunk in pieces.chunks()
        ]
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        return _piece(self._entries, index)


class Reader(dcp.DefaultLoadPlanner):
    def __init__(self, entries: Mapping[str, Pieces]) -> None:
        super().__init__(flatten_state_dict=False)
        self._entries = entries

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        saved: Any = self.metadata.state_dict_metadata
        return dcp.LoadPlan(
            [
                item
                for name, pieces in self._entries.items()
                for item in create_read_items_for_chunk_list(name, saved[name], pieces.chunks())
            ]
        )

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return _piece(self._entries, index)


# A load reads each saved piece that it touches as a whole, so no piece is larger than this.
PIECE_BYTES = 1 << 26


def in_small_pieces(pieces: Pieces) -> Pieces:
    local = {}
    for offsets, piece in pieces.local.items():
        if piece.nbytes <= PIECE_BYTES or not offsets:
            local[offsets] = piece
            continue
        rows = max(PIECE_BYTES // piece[0].nbytes, 1)
        local |= {(offsets[0] + index * rows, *offsets[1:]): part for index, part in enumerate(piece.split(rows))}
    return Pieces(pieces.shape, pieces.dtype, local)

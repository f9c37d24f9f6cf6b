"""Tensors as a rank's pieces of a whole.

A ShardedTensor would not do: when a plan changes, several ranks may need the same piece.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor

from recplug.errors import ConfigError
from recplug.utils.compat import dtype_of, shape_of

# A load reads each saved piece that it touches as a whole, so no piece is larger than this.
CHUNK_BYTES = 1 << 26

ShardsByOffset = dict[tuple[int, ...], torch.Tensor]  # a rank's pieces, by offsets


@dataclass(frozen=True)
class LocalShards:
    shape: tuple[int, ...]
    dtype: torch.dtype
    local: ShardsByOffset

    @classmethod
    def of(cls, name: str, tensor: Any) -> "LocalShards":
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


def in_small_chunks(pieces: LocalShards) -> LocalShards:
    local = {}
    for offsets, piece in pieces.local.items():
        if piece.nbytes <= CHUNK_BYTES or not offsets:
            local[offsets] = piece
            continue
        rows = max(CHUNK_BYTES // piece[0].nbytes, 1)
        local |= {(offsets[0] + index * rows, *offsets[1:]): part for index, part in enumerate(piece.split(rows))}
    return LocalShards(pieces.shape, pieces.dtype, local)

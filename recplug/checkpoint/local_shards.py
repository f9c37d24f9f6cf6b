"""A rank's local shards of a tensor, as a checkpoint writes and reads them.

A ShardedTensor would not do: when a plan changes, several ranks may need the same shard.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from recplug.errors import ConfigError
from recplug.utils.compat import ShardedTensor, dtype_of, shape_of

# A load reads each saved shard that it touches as a whole, so no shard is larger than this.
CHUNK_BYTES = 1 << 26

ShardsByOffset = dict[tuple[int, ...], torch.Tensor]  # a rank's shards, by offsets


@dataclass(frozen=True)
class LocalShards:
    shape: tuple[int, ...]
    dtype: torch.dtype
    local: ShardsByOffset

    @classmethod
    def of(cls, name: str, tensor: Any) -> "LocalShards":
        """The shards alias the tensor."""
        if isinstance(tensor, ShardedTensor):
            local = {tuple(shard.metadata.shard_offsets): shard.tensor for shard in tensor.local_shards()}
        elif _is_plain_dtensor(tensor):
            local = {tuple(chunk.offsets): tensor.to_local() for chunk in tensor.__create_chunk_list__()}
        elif isinstance(tensor, torch.Tensor) and not isinstance(tensor, DTensor) and not tensor.is_meta:
            local = {(0,) * tensor.dim(): tensor}
        else:
            found = "on the meta device" if getattr(tensor, "is_meta", False) else f"a {type(tensor).__name__}"
            raise ConfigError(
                f"{name} is {found}; a checkpoint holds only allocated tensors, ShardedTensors, and DTensors with one "
                "finished shard on each rank, as FSDP2's are"
            )
        shape = shape_of(tensor)
        filled = {offsets: shard.detach() for offsets, shard in local.items() if shard.numel() or 0 in shape}
        return cls(shape, dtype_of(tensor), filled)


def _is_plain_dtensor(tensor: Any) -> bool:
    """Not one that awaits a reduction, nor a table under TorchRec's `output_dtensor`, which wraps a list of shards."""
    if not isinstance(tensor, DTensor) or tensor.is_meta or any(each.is_partial() for each in tensor.placements):
        return False
    return not hasattr(tensor.to_local(), "local_shards")


def in_small_chunks(shards: LocalShards) -> LocalShards:
    local = {}
    for offsets, shard in shards.local.items():
        if shard.nbytes <= CHUNK_BYTES or not offsets:
            local[offsets] = shard
            continue
        rows = max(CHUNK_BYTES // shard[0].nbytes, 1)
        local |= {(offsets[0] + index * rows, *offsets[1:]): part for index, part in enumerate(shard.split(rows))}
    return LocalShards(shards.shape, shards.dtype, local)

"""A sharded model's state as whole tensors."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torchrec.distributed.model_parallel import get_unwrapped_module

from recplug.checkpoint.local_shards import LocalShards, in_small_chunks
from recplug.checkpoint.managed import merge_gathered_ids
from recplug.checkpoint.ranks import Participants
from recplug.utils.compat import ShardedTensor, uncompiled


def full_state_dict(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's state dict as plain, whole tensors on the CPU of rank 0. Every rank has to call it.

    The tensors are copies, and the unsharded model loads them. Rank 0 needs the memory for all of them; every other
    rank needs little.

    Args:
        model: A model sharded by recplug or by TorchRec, or an unsharded one.

    Returns:
        The state dict on rank 0 of the model's group, and an empty dict on the other ranks.

    Raises:
        ConfigError: If a table is on the meta device.

    Example:
        if state := recplug.full_state_dict(model):
            torch.save(state, "model.pt")
    """
    ranks, module, state = Participants(model), get_unwrapped_module(uncompiled(model)), {}
    sharded = module.state_dict(keep_vars=True)
    for key, entry in sharded.items():
        if isinstance(entry, ShardedTensor | DTensor):
            entry = _gathered(ranks.each(lambda: LocalShards.of(key, entry)), ranks)  # noqa: B023
        elif isinstance(entry, torch.Tensor) and ranks.rank == 0:
            entry = entry.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        state[key] = entry
    ranks.first(lambda: merge_gathered_ids(module, sharded, state))
    return state if ranks.rank == 0 else {}


def _gathered(shards: LocalShards, ranks: Participants) -> torch.Tensor:
    """The ranks send one chunk at a time, so that rank 0's device needs room for one."""
    chunks = in_small_chunks(shards).local
    whole = ranks.each(lambda: torch.empty(shards.shape if ranks.rank == 0 else 0, dtype=shards.dtype, device="cpu"))
    places = ranks.merge({offsets: (ranks.rank, chunk.shape) for offsets, chunk in chunks.items()})
    for offsets, (owner, shape) in places.items():
        if ranks.rank == 0:
            chunk = chunks[offsets] if owner == 0 else torch.empty(shape, dtype=shards.dtype, device=ranks.device)
            if owner != 0:
                dist.recv(chunk, group=ranks.group, group_src=owner)
            whole[tuple(slice(start, start + size) for start, size in zip(offsets, shape, strict=True))] = chunk
        elif ranks.rank == owner:
            dist.send(chunks[offsets].to(ranks.device).contiguous(), group=ranks.group, group_dst=0)
    return whole

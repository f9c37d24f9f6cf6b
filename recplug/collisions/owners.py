"""The rank that gives a raw id its row: by recplug's rule, `spread`, or by stock TorchRec's, `owners`."""

import torch

# Checkpoints depend on it. It was chosen to share out even a few ids well if they are consecutive, or a power of 2 or
# of 10 apart. The golden ratio, the usual choice, gives long runs of some such ids to one rank.
_MULTIPLIER = 0x5C6326A63151B311


def spread(ids: torch.Tensor, ranks: int) -> torch.Tensor:
    """The owner of each of `ids`, [ids] int64: a multiplicative hash of 32 bits, cut into a range for each rank."""
    return (ids * _MULTIPLIER >> 32 & 0xFFFFFFFF) * ranks >> 32


def owners(ids: torch.Tensor, input_size: int, buckets: int, ranks: int) -> torch.Tensor:
    """The owner of each of `ids`, [ids] int64.

    The ids below `input_size` fall into equal, consecutive ranges, one for each bucket. All others, read as unsigned,
    go by their remainder. Each rank has as many consecutive buckets as any other.
    """
    if ranks == 1:
        return torch.zeros_like(ids)
    per_rank, block = buckets // ranks, -(-input_size // buckets)
    end = block * buckets  # of the ranges, which may pass int64
    by_remainder = (ids % buckets + (ids < 0) * (2**64 % buckets)) % buckets // per_rank
    if block == 0:
        return by_remainder
    by_range = torch.where(ids < 0, ranks - 1, ids // (block * per_rank))
    in_range = (ids >= 0) & (ids < end) if end < 2**63 else (ids >= 0) | (ids < end - 2**64)
    return torch.where(in_range, by_range, by_remainder)

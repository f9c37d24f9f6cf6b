"""Finds the rows of a shard that have changed since it was last published, by a 64-bit fingerprint of each row.

A record that the optimizer kept would miss a write through `.data` or a state dict, and would cost time in each step.
Fingerprints see every change, whoever made it, for one pass over the shard at each publish.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_BLOCK_VALUES = 1 << 23  # that a GPU widens to int64 at once


class ShardRecord(NamedTuple):
    """What a served copy has of a shard, on the host."""

    fingerprints: Tensor  # [rows of the shard] int64, or under DynamicIds one for each of `ids`
    ids: Tensor | None = None  # ascending


def fingerprints(shard: Tensor) -> Tensor:
    """[rows] int64 on the host: the sum of a row's words, each times a random odd factor, modulo 2**64.

    A change of one value always changes it. One of several goes unseen with a chance of at most 2**-32, if nothing but
    signs has changed, and of about 2**-64 if the lowest bits have.
    """
    words = shard.view(torch.int16 if shard.element_size() == 2 else torch.int32)
    generator, limits = torch.Generator().manual_seed(0), torch.iinfo(torch.int64)
    factors = torch.randint(limits.min, limits.max, [words.size(1)], generator=generator, device="cpu") | 1
    if shard.is_cpu:  # einsum widens a little at a time, which is about twice as fast
        return torch.from_numpy(np.einsum("ij,j->i", words.numpy(), factors.numpy()))
    factors, sums = factors.to(shard.device), torch.empty(len(shard), dtype=torch.int64, device=shard.device)
    rows = max(_BLOCK_VALUES // words.size(1), 1)
    for block, out in zip(words.split(rows), sums.split(rows), strict=True):
        torch.sum(block.long().mul_(factors), dim=1, out=out)
    return sums.cpu()


def changed(now: ShardRecord, before: ShardRecord | None) -> Tensor:
    """The places in `now` of the rows that are new or differ."""
    if before is None or not len(before.fingerprints):
        return torch.arange(len(now.fingerprints), device="cpu")
    if now.ids is None or before.ids is None:
        return (now.fingerprints != before.fingerprints).nonzero().flatten()
    places = torch.searchsorted(before.ids, now.ids).clamp_(max=len(before.ids) - 1)
    return ((before.ids[places] != now.ids) | (before.fingerprints[places] != now.fingerprints)).nonzero().flatten()


def gone(now: ShardRecord, before: ShardRecord | None) -> Tensor | None:
    """The ids that have lost their rows, if any have."""
    if before is None or before.ids is None or now.ids is None:
        return None
    ids = before.ids[~torch.isin(before.ids, now.ids, assume_unique=True)]
    return ids if len(ids) else None

"""Each query's best k scores. Of equal scores the lowest id is best, and a NaN beats all, so that it is seen."""

import math

import torch
from torch import Tensor

from recplug.kernels.cpu import top_k as cpu
from recplug.utils import devices

Best = tuple[Tensor, Tensor]  # float32 scores and int64 ids, both [queries, k]


def none_yet(queries: int, k: int, device: torch.device) -> Best:
    scores = torch.full((queries, k), -math.inf, dtype=torch.float32, device=device)
    return scores, torch.full_like(scores, torch.iinfo(torch.int64).max, dtype=torch.int64)


def keep_best(best: Best, scores: Tensor, ids: Tensor) -> None:
    """Adds a block to `best`, which began as `none_yet`. Its order is the kernel's own, and a NaN may become infinity.

    Args:
        scores: [queries, at least rows] float32, of which the first `rows` columns count.
        ids: [rows] int64.
    """
    if devices.kernels_for(scores.device) == "numba":
        cpu.keep_best(best[0].numpy(), best[1].numpy(), scores.numpy(), ids.numpy())
        return
    k = best[0].size(1)
    new = select(scores[:, : len(ids)], ids.expand(len(scores), -1), k)
    best[0][:], best[1][:] = select(torch.cat([best[0], new[0]], dim=1), torch.cat([best[1], new[1]], dim=1), k)


def select(scores: Tensor, ids: Tensor, k: int) -> Best:
    """The best `k` in each row, in order. torch.topk breaks ties as it likes, so a row with one is fully sorted."""
    top, places = scores.topk(min(k + 1, scores.size(1)))
    top_ids = ids.gather(1, places)
    if len(tied := ((top[:, 1:] == top[:, :-1]) & (top[:, 1:] > -math.inf)).any(1).nonzero()[:, 0]):
        ids, order = ids[tied].sort()
        order = scores[tied].gather(1, order).argsort(descending=True, stable=True)
        top_ids[tied] = ids.gather(1, order[:, : top.size(1)])
    return top[:, :k], top_ids[:, :k]

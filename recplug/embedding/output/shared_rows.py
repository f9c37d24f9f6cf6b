"""Hands the rows of a sequence table's distinct ids to its features, and adds up their gradients in fp32.

Each feature gets a matrix of its own, which the model may change in place, or leave out of its loss. Backward reads
the features' gradients where they lie, and never concatenates them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from recplug.embedding.input.input_dist import SharedRows
from recplug.exchange.all_to_all import with_dense_rows
from recplug.formats.blocks import NONE
from recplug.kernels.dedup import copy_rows, sum_copies
from recplug.utils.arrays import Ints
from recplug.utils.buffers import BufferPool
from recplug.utils.profiling import phase


def hand_out(
    matrices: Sequence[torch.Tensor], rows: SharedRows, result_rows: Ints, pool: BufferPool
) -> list[torch.Tensor]:
    """Each output's result, [ids, dim], from the fp32 matrices that have arrived."""
    results, places = list(matrices), rows.places.split(result_rows.tolist())
    for carrier in set(rows.carriers.tolist()) - {NONE}:
        outputs = slice(carrier, carrier + np.count_nonzero(rows.carriers == carrier))
        results[outputs] = _Copy.apply(matrices[carrier], places[outputs], pool)
    return results


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, distinct: torch.Tensor, places: Sequence[torch.Tensor], pool: BufferPool
    ) -> tuple[torch.Tensor, ...]:
        ctx.places, ctx.pool, ctx.like = places, pool, (distinct.shape, distinct.dtype, distinct.device)
        ctx.set_materialize_grads(False)
        with phase("unpack"):
            width = distinct.size(1)
            return tuple(copy_rows(distinct, own, pool.empty((len(own), width), *ctx.like[1:])) for own in places)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor, None, None]:
        pairs = zip(gradients, ctx.places, strict=True)
        with phase("pack"):
            copies = [(with_dense_rows(gradient), own) for gradient, own in pairs if gradient is not None]
            return sum_copies(copies, ctx.pool.empty(*ctx.like)), None, None

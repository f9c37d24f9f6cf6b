"""DLRM's dot interaction, with the results of TorchRec's InteractionArch.

TorchRec's copies the embeddings twice on the way in, and its backward takes two batched products and adds them. This
one reads the embeddings where they are, and takes one.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recplug.exchange.buffers import BufferPool

_gradients = BufferPool(capacity=1)


def interact(dense: Tensor, pooled: Tensor) -> Tensor:
    """[B, D] and [B, F * D] give the dense features, then the dot product of each pair of the F + 1 vectors."""
    sparse = pooled.unflatten(1, (pooled.size(1) // dense.size(1), dense.size(1)))
    return torch.cat([dense, *_Dots.apply(dense, sparse)], dim=1)


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, sparse: Tensor) -> tuple[Tensor, Tensor]:
        features = sparse.size(1)
        first, second = torch.triu_indices(features, features, offset=1, device=sparse.device)
        above, below = first * features + second, second * features + first
        ctx.save_for_backward(dense, sparse, above, below)
        return torch.bmm(dense[:, None], sparse.mT)[:, 0], torch.bmm(sparse, sparse.mT).flatten(1).index_select(
            1, above
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, with_dense: Tensor, among_sparse: Tensor) -> tuple[Tensor, Tensor]:
        dense, sparse, above, below = ctx.saved_tensors
        samples, features, _ = sparse.shape
        pairs = sparse.new_zeros(samples, features * features)
        pairs.index_copy_(1, above, among_sparse).index_copy_(1, below, among_sparse)
        gradient = _gradients.empty(sparse.shape, sparse.dtype, sparse.device)
        torch.bmm(pairs.view(samples, features, features), sparse, out=gradient)
        gradient.addcmul_(with_dense[:, :, None], dense[:, None])
        return torch.bmm(with_dense[:, None], sparse)[:, 0], gradient

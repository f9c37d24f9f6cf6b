"""DLRM's dot interaction on one CPU thread, with the results of TorchRec's InteractionArch.

There, batched products of such small matrices take most of a step. These loops read the embeddings where they are, and
take each product once.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from recplug.kernels.cpu.lanes import F32, Lanes, Variable, callable_from_numba
from recplug.kernels.cpu.lanes import vectors as lanes_of
from recplug.kernels.cpu.native import native
from recplug.utils.buffers import BufferPool

_AT_ONCE = 4  # vectors that share the loads of another one
_SUMS_AT_ONCE = 4  # of 16 columns each, which with their factors fill AVX2's registers
_results = BufferPool(capacity=2)
# Sums may be reordered, so that they vectorise. NaN and Inf keep their meaning.
_compiled = native(allocates=True, fastmath={"reassoc", "contract"})


def interact(dense: Tensor, pooled: Tensor) -> Tensor:
    """[B, D] and [B, F * D] give the dense features, then the dot product of each pair of the F + 1 vectors."""
    return _Interact.apply(dense.contiguous(), pooled.contiguous())


class _Interact(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, pooled: Tensor) -> Tensor:
        ctx.save_for_backward(dense, pooled)
        samples, dim = dense.shape
        features = pooled.size(1) // dim
        result = _results.empty((samples, dim + features * (features + 1) // 2), dense.dtype, dense.device)
        _forward(dense.detach().numpy(), pooled.detach().numpy(), result.numpy())
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        dense, pooled = ctx.saved_tensors
        results = torch.empty_like(dense), _results.empty(pooled.shape, pooled.dtype, pooled.device)
        _backward(*(each.detach().numpy() for each in (dense, pooled, gradient.contiguous(), *results)))
        return results


@_compiled
def _copy(source: NDArray, target: NDArray) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@_compiled
def _forward(dense: NDArray, pooled: NDArray, result: NDArray) -> None:
    dim = dense.shape[1]
    count = pooled.shape[1] // dim + 1
    flat = np.zeros((count + _AT_ONCE) * dim, dense.dtype)  # the spare vectors stay 0
    vectors, dots = flat.reshape(-1, dim), np.empty(count + _AT_ONCE, dense.dtype)
    for sample in range(len(dense)):
        _copy(dense[sample], flat)
        _copy(pooled[sample], flat[dim:])
        _copy(dense[sample], result[sample])
        place = dim
        for i in range(count - 1):
            for j in range(i + 1, count, _AT_ONCE):
                own, first, second, third, fourth = (
                    vectors[i],
                    vectors[j],
                    vectors[j + 1],
                    vectors[j + 2],
                    vectors[j + 3],
                )
                a = b = c = d = np.float32(0)
                for k in range(dim):
                    a += own[k] * first[k]
                    b += own[k] * second[k]
                    c += own[k] * third[k]
                    d += own[k] * fourth[k]
                dots[j], dots[j + 1], dots[j + 2], dots[j + 3] = a, b, c, d
            _copy(dots[i + 1 : count], result[sample, place:])
            place += count - 1 - i


@callable_from_numba
def _weighted_sums(weights: Lanes, vectors: Lanes, count: Lanes, dim: Lanes, sums: Lanes) -> None:
    """[_SUMS_AT_ONCE, count] times [count, dim], in vector registers. The arguments are addresses of fp32."""
    for column, lanes in lanes_of(dim, 16):
        totals = [Variable(count.zeros(F32, lanes)) for _ in range(_SUMS_AT_ONCE)]
        with count.times() as index:
            values = (vectors + (index * dim + column) * 4).load(F32, lanes)
            for row, total in enumerate(totals):
                total.set(total.get() + values * (weights + (count * row + index) * 4).load(F32))
        for row, total in enumerate(totals):
            (sums + (dim * row + column) * 4).store(total.get())


@_compiled
def _backward(dense: NDArray, pooled: NDArray, gradient: NDArray, of_dense: NDArray, of_pooled: NDArray) -> None:
    dim = dense.shape[1]
    count = pooled.shape[1] // dim + 1
    vectors, sums = np.empty(count * dim, np.float32), np.empty((count + _SUMS_AT_ONCE) * dim, np.float32)
    pairs = np.zeros((count + _SUMS_AT_ONCE, count), np.float32)
    for sample in range(len(dense)):
        _copy(dense[sample], vectors)
        _copy(pooled[sample], vectors[dim:])
        place = dim
        for i in range(count):
            for j in range(i + 1, count):
                pairs[i, j] = pairs[j, i] = gradient[sample, place]
                place += 1
        for i in range(0, count, _SUMS_AT_ONCE):
            _weighted_sums(pairs[i].ctypes.data, vectors.ctypes.data, count, dim, sums[i * dim :].ctypes.data)
        for k in range(dim):
            of_dense[sample, k] = gradient[sample, k] + sums[k]
        _copy(sums[dim : count * dim], of_pooled[sample])

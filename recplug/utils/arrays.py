"""Index arithmetic that runs on the host."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from recplug.utils import devices

Ints = NDArray[np.int64]
# Odd, and near 2**64 over the golden ratio: the high bits of a product with it depend on all bits of the other factor.
HASH_FACTOR = -0x61C8864680B583EB
INT32_MAX = 2**31 - 1


def ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


def bounds_of(counts: Ints) -> Ints:
    """Where each of consecutive runs starts, then where the last one ends."""
    bounds = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, out=bounds[1:])
    return bounds


def starts_of(counts: Ints) -> Ints:
    return np.add.accumulate(counts) - counts


def sums_between(values: Ints, bounds: Ints) -> Ints:
    totals = bounds_of(values)[bounds]
    return totals[1:] - totals[:-1]


def on_device(array: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    """The array as a tensor. The copy to a GPU goes through pinned memory, so that the host does not wait for it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def on_device_together(arrays: Sequence[Ints], device: torch.device) -> list[torch.Tensor]:
    """The arrays as tensors, in one copy."""
    if not arrays or devices.kernels_for(device) == "numba":
        return [torch.from_numpy(array) for array in arrays]
    whole = on_device(np.concatenate(arrays, axis=None), device)
    return [part.view(each.shape) for part, each in zip(whole.split([a.size for a in arrays]), arrays, strict=True)]

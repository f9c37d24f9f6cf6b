"""Large CPU tensors that reuse their memory from step to step.

torch has no caching allocator on CPU, and the system takes large blocks back when they are freed. Faulting their
pages in again costs more than filling them.
"""

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

_SMALLEST_POOLED_BYTES = 1 << 21  # malloc reuses smaller blocks well enough
_CACHE_LINE = 64


class BufferPool:
    """Keeps the memory of the last few tensors that it made, once nothing refers to them, not even a view."""

    def __init__(self, capacity: int) -> None:
        self._free: deque[NDArray[np.uint8]] = deque(maxlen=capacity)

    def hold(self, capacity: int) -> None:
        """Raises the number of blocks that it keeps."""
        if capacity > (self._free.maxlen or 0):
            self._free = deque(self._free, maxlen=capacity)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_POOLED_BYTES or device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=device)
        storage = torch.from_numpy(self.array(size, np.uint8)).untyped_storage()
        # set_ gives a tensor that is no view: autograd forbids changing in place a view that a Function returned.
        return torch.empty(0, dtype=dtype).set_(storage).resize_(shape)

    def array(self, count: int, dtype: DTypeLike) -> NDArray:
        size = count * np.dtype(dtype).itemsize
        if size < _SMALLEST_POOLED_BYTES:
            return np.empty(count, dtype)
        memory = self._take(size + _CACHE_LINE)
        # Through a memoryview, so that a slice of the lease refers to the lease, and not to the memory behind it.
        lease = np.frombuffer(memory.data, dtype, count, -memory.ctypes.data % _CACHE_LINE)
        weakref.finalize(lease, self._free.append, memory).atexit = False
        return lease

    def _take(self, size: int) -> NDArray[np.uint8]:
        for _ in range(len(self._free)):
            try:
                memory = self._free.pop()
            except IndexError:  # another thread has taken it
                break
            if size <= memory.size <= 2 * size:
                return memory
            self._free.appendleft(memory)
        # The spare part serves a later, larger batch, and takes no memory until then.
        return np.empty(size + size // 8, np.uint8)

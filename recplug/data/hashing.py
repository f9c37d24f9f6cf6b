"""Text ids to table rows, alike on every rank, run and machine."""

import numba
import numpy as np
import pyarrow as pa


def hash_ids(ids: pa.Array, rows: int) -> np.ndarray:
    """64-bit FNV-1a of each id's bytes, with its high half folded in, modulo `rows`. Null is the empty id."""
    # All read-only, or Numba would compile the kernel for each mix.
    filled, offsets, data = (
        np.frombuffer(memoryview(buffer or b"").toreadonly(), np.uint8) for buffer in ids.buffers()
    )
    return _fnv1a(filled, offsets[: len(offsets) // 4 * 4].view(np.uint32), data, ids.offset, len(ids), np.uint64(rows))


@numba.njit(nogil=True, cache=True)
def _fnv1a(
    filled: np.ndarray, offsets: np.ndarray, data: np.ndarray, first: int, count: int, rows: np.uint64
) -> np.ndarray:
    result = np.empty(count, np.int32)
    for index in range(first, first + count):
        state = np.uint64(0xCBF29CE484222325)
        if not len(filled) or filled[index >> 3] >> (index & 7) & 1:
            for position in range(np.uint64(offsets[index]), np.uint64(offsets[index + 1])):
                state = (state ^ np.uint64(data[position])) * np.uint64(0x100000001B3)
        # FNV's low bits mix poorly, and a power-of-two table would see nothing else.
        result[index - first] = (state ^ (state >> np.uint64(32))) % rows
    return result

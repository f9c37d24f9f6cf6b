"""Text ids to table rows, alike on every rank, run and machine."""

import numba
import numpy as np
import pyarrow as pa


def hash_ids(ids: pa.BinaryArray, rows: int) -> np.ndarray:
    """64-bit FNV-1a of each id's bytes, with its high half folded in, modulo `rows`."""
    _, offsets, data = ids.buffers()
    bounds = np.frombuffer(offsets, np.int32)[ids.offset : ids.offset + len(ids) + 1]
    return _fnv1a(np.frombuffer(data or b"", np.uint8), bounds, np.uint64(rows))


@numba.njit(nogil=True, cache=True)
def _fnv1a(data: np.ndarray, bounds: np.ndarray, rows: np.uint64) -> np.ndarray:
    result = np.empty(len(bounds) - 1, np.int32)
    for index in range(len(result)):
        state = np.uint64(0xCBF29CE484222325)
        for position in range(bounds[index], bounds[index + 1]):
            state = (state ^ np.uint64(data[position])) * np.uint64(0x100000001B3)
        # FNV's low bits mix poorly, and a power-of-two table would see nothing else.
        result[index] = (state ^ (state >> np.uint64(32))) % rows
    return result

"""Keeps each query's best scores in a heap, whose root is the worst of them."""

import numpy as np
from numpy.typing import NDArray

from recplug.kernels.cpu.native import native
from recplug.utils.arrays import Ints

_RUN = 64  # scores that are compared with the root at once, in vectors. Most runs have none that is better


@native
def keep_best(best_scores: NDArray, best_ids: Ints, scores: NDArray, ids: Ints) -> None:
    for query in range(len(scores)):
        heap, heap_ids, own = best_scores[query], best_ids[query], scores[query]
        for start in range(0, len(ids), _RUN):
            if start + _RUN <= len(ids):
                root, all_worse = heap[0], True
                for index in range(_RUN):
                    all_worse &= own[np.uint64(start + index)] < root
                if all_worse:
                    continue
            for row in range(start, min(start + _RUN, len(ids))):
                score = np.float32(np.inf) if np.isnan(own[row]) else own[row]
                if _is_worse(heap[0], heap_ids[0], score, ids[row]):
                    _replace_root(heap, heap_ids, score, ids[row])


@native
def _is_worse(score: float, own_id: int, other: float, other_id: int) -> bool:
    return score < other or (score == other and own_id > other_id)


@native
def _replace_root(heap: NDArray, ids: Ints, score: float, new_id: int) -> None:
    place = 0
    while 2 * place + 1 < len(heap):
        child = 2 * place + 1
        if child + 1 < len(heap) and _is_worse(heap[child + 1], ids[child + 1], heap[child], ids[child]):
            child += 1
        if not _is_worse(heap[child], ids[child], score, new_id):
            break
        heap[place], ids[place], place = heap[child], ids[child], child
    heap[place], ids[place] = score, new_id

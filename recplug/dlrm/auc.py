"""The area under the ROC curve, in bounded memory. TorchRec's AUC keeps every prediction, on every rank."""

import numpy as np

_MAX_BINS = 1 << 18


class Auc:
    """The weight of each label at each distinct score.

    Past `_MAX_BINS` distinct scores, it drops as few of their last bits as bring them back under it. Samples that
    share a score count as half in order.
    """

    def __init__(self) -> None:
        self._keys, self._weights, self._dropped_bits = np.empty(0, np.int32), np.empty((2, 0)), 0
        self._pending: list[tuple[np.ndarray, np.ndarray]] = []
        self._pending_count = 0

    def update(self, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        bits = (scores.astype(np.float32) + np.float32(0)).view(np.int32)  # adding 0 turns -0.0 into 0.0
        keys = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits)  # integers in the order of the floats
        self._add(keys >> self._dropped_bits, np.stack([weights * (1 - labels), weights * labels]))

    def merge(self, other: "Auc") -> None:
        keys, weights, dropped_bits = other.bins()
        self._settle(at_least=dropped_bits)
        self._add(keys >> (self._dropped_bits - dropped_bits), weights)

    def bins(self) -> tuple[np.ndarray, np.ndarray, int]:
        """The distinct scores' keys in order, each label's weight at them, and how many bits the keys have lost."""
        self._settle()
        return self._keys, self._weights, self._dropped_bits

    def compute(self) -> float:
        _, (negative, positive), _ = self.bins()
        return float(positive @ (np.cumsum(negative) - negative / 2) / (positive.sum() * negative.sum()))

    def _add(self, keys: np.ndarray, weights: np.ndarray) -> None:
        self._pending.append((keys, weights))
        self._pending_count += len(keys)
        if self._pending_count >= _MAX_BINS // 4:
            self._settle()

    def _settle(self, at_least: int = 0) -> None:
        keys = np.concatenate([self._keys, *(keys for keys, _ in self._pending)])
        weights = np.concatenate([self._weights, *(weights for _, weights in self._pending)], axis=1)
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        while self._dropped_bits < at_least or np.count_nonzero(keys[1:] != keys[:-1]) >= _MAX_BINS:
            keys >>= 1
            self._dropped_bits += 1
        self._keys, firsts = np.unique(keys, return_index=True)
        self._weights = np.add.reduceat(weights[:, order], firsts, axis=1) if len(keys) else weights
        self._pending, self._pending_count = [], 0

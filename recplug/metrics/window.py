"""A sum over the latest batches that never subtracts, so a NaN or a huge value leaves no trace once it has passed."""

from collections import deque

import torch


class Window:
    """A queue of two stacks. New batches are added up as they come, and old ones hold the sums of their suffixes."""

    def __init__(self, max_samples: int, zero: torch.Tensor) -> None:
        self.samples = 0
        self._max_samples = max_samples
        self._sizes: deque[int] = deque()
        self._zero = zero
        self._old = zero.new_empty(0, *zero.shape)  # row i: the sum of the i + 1 youngest old batches
        self._old_count = 0
        self._new = zero.new_empty(4, *zero.shape)
        self._new_sum = zero

    def add(self, totals: torch.Tensor, samples: int) -> torch.Tensor:
        """Takes a batch, drops whole batches until the rest fit, and returns the sum of those."""
        count = len(self._sizes) - self._old_count
        if self._new.is_inference():  # made under inference mode, and read-only outside it
            self._new = self._new.clone()
        if count == len(self._new):
            self._new = torch.cat([self._new, torch.empty_like(self._new)])
        self._new[count] = totals
        self._new_sum = self._new_sum + totals
        self._sizes.append(samples)
        self.samples += samples
        while self.samples > self._max_samples:
            if self._old_count == 0:
                self._old_count = len(self._sizes)
                self._old = self._new[: self._old_count].flip(0).cumsum(0)
                self._new_sum = self._zero
            self._old_count -= 1
            self.samples -= self._sizes.popleft()
        return self._new_sum + (self._old[self._old_count - 1] if self._old_count else self._zero)

    def move(self, device: torch.device) -> None:
        self._zero, self._old, self._new, self._new_sum = (
            tensor.to(device) for tensor in (self._zero, self._old, self._new, self._new_sum)
        )

"""Where a step's time goes: names for its phases in torch.profiler, and the wait for other ranks."""

import time
from contextlib import AbstractContextManager, nullcontext

import torch

from recplug.utils.compat import is_profiling

_UNNAMED = nullcontext()


def phase(name: str) -> AbstractContextManager[object]:
    """A `record_function` while a profiler runs, and otherwise nothing, since an unused one takes time too."""
    return torch.profiler.record_function(name) if is_profiling() else _UNNAMED


class Stopwatch:
    """Adds up the host's time from each `start` to its `stop`, or inside `with`. The spans must not overlap."""

    def __init__(self) -> None:
        self.seconds = self._started = 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._started

    __enter__, __exit__ = start, stop


# The time that this process has spent blocked until other ranks' messages arrived.
# On CUDA, waiting for a collective holds up a stream and not the host, so this says nothing there.
waiting_for_ranks = Stopwatch()

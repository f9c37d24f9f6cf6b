"""The time that this process has spent blocked until other ranks' messages arrived."""

import time


class Stopwatch:
    """Adds up the host's time from each `start` to its `stop`, or inside `with`. The spans must not overlap."""

    def __init__(self) -> None:
        self.seconds = self._started = 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._started

    __enter__, __exit__ = start, stop


# On CUDA, waiting for a collective holds up a stream and not the host, so this says nothing there.
waiting_for_ranks = Stopwatch()

"""Where a step's time goes. `phase` marks a part of it for torch.profiler, `recplug.profile` and a job's waits alike.

Phases nest, and time belongs to the innermost. docs/performance.md names them.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch

from recplug.utils.compat import is_profiling

WAITS_FOR_RANKS = ("wait_ids", "wait", "wait_replicas", "wait_dense", "wait_ranks")
# The seconds that this process has spent in the phases that wait, which are always timed.
# On CUDA, waiting for a collective holds up a stream and not the host, so only `wait_data` says anything there.
waited = dict.fromkeys((*WAITS_FOR_RANKS, "wait_data"), 0.0)

_Key = tuple[str, Hashable]  # a phase's name and owner
_UNTIMED = nullcontext()


class Recording:
    """The phases and counts of one `recplug.profile` block. On CUDA it times by events, and never waits in a step."""

    def __init__(self, device: torch.device) -> None:
        self.counts: defaultdict[tuple[Hashable, str, str], float] = defaultdict(float)  # by owner, kind and table
        self.lookups: defaultdict[Hashable, list[Any]] = defaultdict(list)  # the input of each TBE's first lookups
        self._device = device
        self._marks: defaultdict[int, list[tuple[_Key | None, Any]]] = defaultdict(list)  # each thread's

    def mark(self, ended: _Key | None) -> None:
        now: Any = time.perf_counter()
        if self._device.type == "cuda":
            now = torch.cuda.Event(enable_timing=True)
            now.record(torch.cuda.current_stream(self._device))
        self._marks[threading.get_ident()].append((ended, now))

    def count(self, owner: Hashable, kind: str, tables: Iterable[str], values: Iterable[float]) -> None:
        for table, value in zip(tables, values, strict=True):
            self.counts[owner, kind, table] += float(value)

    def clock(self) -> float:
        """The host's time, once the device has caught up with it."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def seconds(self) -> dict[_Key, float]:
        """The time in each phase. Call `clock` first."""
        sums: defaultdict[_Key, float] = defaultdict(float)
        for marks in self._marks.values():
            for (_, start), (key, end) in pairwise(marks):
                if key:
                    sums[key] += start.elapsed_time(end) / 1e3 if self._device.type == "cuda" else end - start
        return sums


recordings: list[Recording] = []  # of the blocks that are open


def phase(name: str, owner: Hashable = None) -> AbstractContextManager[object]:
    """Does nothing unless the phase waits or something records. `owner` is the TBE that the work is for, if any."""
    return _Phase(name, owner) if recordings or name in waited or is_profiling() else _UNTIMED


class _Phase:
    def __init__(self, name: str, owner: Hashable) -> None:
        self._key = name, owner
        self._label: Any = torch.profiler.record_function(f"recplug.{name}") if is_profiling() else _UNTIMED

    def __enter__(self) -> None:
        self._label.__enter__()
        self._outer = _current.switch(self._key)

    def __exit__(self, *error: object) -> None:
        _current.switch(self._outer)
        self._label.__exit__(*error)


class _Current(threading.local):
    key: _Key | None = None
    since = 0.0

    def switch(self, key: _Key | None) -> _Key | None:
        """Returns the phase that this thread leaves."""
        ended, now = self.key, time.perf_counter()
        if ended and ended[0] in waited:
            waited[ended[0]] += now - self.since
        self.key, self.since = key, now
        for recording in recordings:
            recording.mark(ended)
        return ended


_current = _Current()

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

    def mark(self, thread: int, ended: _Key | None) -> None:
        now: Any = time.perf_counter()
        if self._device.type == "cuda":
            now = torch.cuda.Event(enable_timing=True)
            now.record(torch.cuda.current_stream(self._device))
        self._marks[thread].append((ended, now))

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
        self.key = name, owner
        self._label: Any = torch.profiler.record_function(f"recplug.{name}") if is_profiling() else _UNTIMED

    def __enter__(self) -> None:
        self._label.__enter__()
        self._timeline = _this_thread.timeline
        self._timeline.advance()
        self._timeline.open.append(self)

    def __exit__(self, *error: object) -> None:
        self._timeline.advance()
        self._timeline.open.remove(self)  # not always the last: two models' waits for dense gradients overlap
        self._label.__exit__(*error)


class _Timeline:
    """One thread's open phases, with the innermost last."""

    def __init__(self) -> None:
        self.open: list[_Phase] = []
        self._thread, self._since = threading.get_ident(), 0.0

    def advance(self) -> None:
        """Gives the time since the last call to the innermost phase."""
        ended, now = self.open[-1].key if self.open else None, time.perf_counter()
        if ended and ended[0] in waited:
            waited[ended[0]] += now - self._since
        self._since = now
        for recording in recordings:
            recording.mark(self._thread, ended)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.timeline = _Timeline()


_this_thread = _ThisThread()

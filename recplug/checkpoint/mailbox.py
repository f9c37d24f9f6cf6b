"""Where the ranks of a background save meet: small files in a folder, since training goes on using the process group.

Rank R rewrites `alive-R` while it works, leaves its outcome in `outcome-R`, and removes `alive-R` once it has read rank
0's, which is that of the whole save. A rank that cannot write, as on a full disk, can still remove that file.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from recplug.checkpoint.store import Location, remove_tree

HEARTBEAT_SECONDS = 5.0
SILENCE_SECONDS = 120.0  # more than the minute for which NFS caches a folder


class RankOutcome(NamedTuple):
    result: Any = None  # as JSON can hold it
    failure: str | None = None

    @classmethod
    def of(cls, work: Callable[[], Any], rank: int) -> "RankOutcome":
        try:
            return cls(work())
        except Exception as error:
            return cls(failure=f"{error if isinstance(error, OSError) else repr(error)} (on rank {rank})")


class Mailbox:
    def __init__(self, data: Location, rank: int, count: int) -> None:
        """Every rank has to have made its own before any calls `conclude`. `data` is the save's data folder."""
        self._checkpoint, self._folder, self._rank, self._count = data.parent, data / "ranks", rank, count
        self._silent: set[int] = set()
        self._folder.mkdir(exist_ok=True)
        self._beat()

    def conclude(self, work: Callable[[], Any], finish: Callable[[list[Any]], None]) -> None:
        """As `Participants.conclude`, with no collective. A failure is an `OSError`."""
        try:
            outcome = self._follow(work) if self._rank else self._lead(work, finish)
        finally:
            with suppress(OSError):
                self._alive(self._rank).unlink()
        if not self._rank:
            with suppress(OSError):  # what stays goes with the data folder
                remove_tree(self._folder)
        if outcome.failure:
            raise OSError(outcome.failure)

    def _follow(self, work: Callable[[], Any]) -> RankOutcome:
        with self._heartbeat():
            own = RankOutcome.of(work, self._rank)
        try:
            self._post(own)
        except OSError as error:
            return RankOutcome(failure=own.failure or f"cannot write to {self._folder}: {error}")
        return self._receive(0)

    def _lead(self, work: Callable[[], Any], finish: Callable[[list[Any]], None]) -> RankOutcome:
        with self._heartbeat():
            outcomes = [RankOutcome.of(work, 0)]
            # Also after a failure, so that nobody still writes when the data is removed.
            outcomes += (self._receive(rank) for rank in range(1, self._count) if not self._silent)
            failed = next((each for each in outcomes if each.failure), None)
            verdict = failed or RankOutcome.of(lambda: finish([each.result for each in outcomes]), 0)
        with suppress(OSError):
            self._post(verdict)
            deadline = time.monotonic() + SILENCE_SECONDS
            for rank in set(range(1, self._count)) - self._silent:
                for _ in _polls():
                    if not self._alive(rank).exists() or time.monotonic() > deadline:
                        break
        return verdict

    def _receive(self, rank: int) -> RankOutcome:
        """Watches for a change, so that no two clocks have to agree, and a slow rank may take as long as it needs."""
        last_beat, heard_at, has_left, polls = b"", time.monotonic(), False, _polls()
        while True:
            try:
                return RankOutcome(**json.loads((self._folder / f"outcome-{rank}").read_bytes()))
            except TimeoutError as error:
                self._silent.add(rank)
                return self._lost(rank, f"cannot be reached: {error.strerror}")
            except (OSError, ValueError, TypeError):  # not there yet, or not whole
                pass
            if has_left:
                return self._lost(rank, "could not leave its outcome there; its log has the cause")
            try:
                if (beat := self._alive(rank).read_bytes()) != last_beat:
                    last_beat, heard_at = beat, time.monotonic()
            except OSError as error:
                has_left = isinstance(error, FileNotFoundError)
            if time.monotonic() - heard_at > SILENCE_SECONDS:
                self._silent.add(rank)
                return self._lost(rank, f"has given no sign of life there for {SILENCE_SECONDS:g} s")
            next(polls)

    def _lost(self, rank: int, cause: str) -> RankOutcome:
        state = "stays as it was" if rank else "holds the old checkpoint or the new"
        return RankOutcome(failure=f"a save has failed in {self._checkpoint}, which {state}: rank {rank} {cause}")

    def _post(self, outcome: RankOutcome) -> None:
        (self._folder / f"outcome-{self._rank}").write_bytes(json.dumps(outcome._asdict()).encode())

    def _alive(self, rank: int) -> Location:
        return self._folder / f"alive-{rank}"

    def _beat(self) -> None:
        self._alive(self._rank).write_bytes(b"%d" % time.monotonic_ns())

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            while not done.wait(HEARTBEAT_SECONDS):
                with suppress(OSError):  # the next may get through
                    self._beat()

        heart = threading.Thread(target=beat, name="recplug-heartbeat", daemon=True)
        heart.start()
        try:
            yield
        finally:
            done.set()
            heart.join()


def _polls() -> Iterator[None]:
    """Often at first, and in the end once a second."""
    seconds = 0.002
    while True:
        yield
        time.sleep(seconds := min(1.25 * seconds, 1))

"""A save that is written in the background: this process's thread, and the files through which the ranks' threads meet.

A process has at most one such save, and its failure is never lost. `dcp.async_save` would not do: it gathers the
ranks' results over a process group, so a `destroy_process_group` during the write loses the checkpoint, and a process
whose failed save nobody has read exits with status 0.
"""

import concurrent.futures
import ctypes
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

from recplug.checkpoint.ranks import Participants
from recplug.checkpoint.store import Location, remove_tree
from recplug.utils import compat

logger = logging.getLogger("recplug")

HEARTBEAT_SECONDS = 5.0
SILENCE_SECONDS = 120.0  # more than the minute for which NFS caches a folder


class _SaveFuture(concurrent.futures.Future[None]):
    """Knows whether anybody has asked for its outcome."""

    seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error

    def unseen_failure(self) -> BaseException | None:
        return None if self.seen else self.exception()


_latest: list[tuple[threading.Thread, _SaveFuture]] = []


def start(write: Callable[[], None]) -> _SaveFuture:
    """Runs `write` on a thread, so it must not use a collective. Call `wait` first."""
    future = _SaveFuture()
    future.set_running_or_notify_cancel()  # one rank cannot cancel what all have begun

    def run() -> None:
        try:
            write()
        except BaseException as error:
            logger.error("An asynchronous save has failed: %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    thread = threading.Thread(target=run, name="recplug-checkpoint")
    thread.start()
    _latest[:] = [(thread, future)]
    if threading.main_thread().is_alive():
        _hook_exit()
    else:  # the process is exiting already
        _wait_at_exit()
    return future


def wait(ranks: Participants) -> None:
    """Waits for every rank's background save, and raises on all of them a failure that any has yet to see."""
    ranks.wait_for(_is_done_after)
    ranks.each(_raise_unseen_failure)


def _is_done_after(seconds: float) -> bool:
    for thread, _ in _latest:
        if thread is not threading.current_thread():  # a callback of the future runs on that thread
            thread.join(seconds)
            return not thread.is_alive()
    return True


def _raise_unseen_failure() -> None:
    if _latest and (error := _latest.pop()[1].unseen_failure()):
        raise OSError(f"this call has done nothing, since an earlier asynchronous save failed: {error}") from error


def _wait_at_exit() -> None:
    for thread, future in _latest:
        thread.join()
        if error := future.unseen_failure():
            logger.error("Exiting with status 1, since an asynchronous save failed: %s", error)
            # Python ignores what an exit handler raises. C's handlers run after it has flushed and closed everything.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


@cache
def _hook_exit() -> None:
    compat.before_thread_pools_close(_wait_at_exit)  # fsspec's drivers need those, so `atexit` is too late


os.register_at_fork(after_in_child=_latest.clear)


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
    """Where the ranks of a background save meet: small files, since training goes on using the process group.

    Rank R rewrites `alive-R` while it works, leaves its outcome in `outcome-R`, and removes `alive-R` once it has read
    rank 0's, which is that of the whole save. A rank that cannot write, as on a full disk, can still remove that file.
    """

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

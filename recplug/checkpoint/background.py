"""The save that this process is writing in the background. There is at most one, and its failure is never lost."""

import concurrent.futures
import ctypes
import logging
import os
import threading
from collections.abc import Callable
from functools import cache

from recplug.checkpoint.ranks import Participants
from recplug.utils import compat

logger = logging.getLogger("recplug")


class SaveFuture(concurrent.futures.Future[None]):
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


_latest: list[tuple[threading.Thread, SaveFuture]] = []


def start(write: Callable[[], None]) -> SaveFuture:
    """Runs `write` on a thread, so it must not use a collective. Call `wait` first."""
    future = SaveFuture()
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

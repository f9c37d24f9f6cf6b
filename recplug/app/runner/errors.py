"""How a job fails or is stopped.

Training answers Ctrl-C and SIGTERM at its next check, and the other commands remove their drafts. It imports no torch.
"""

import errno
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from recplug.errors import ConfigError, InputError

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class JobError(RuntimeError):
    """A job that started well and cannot go on."""


class Stopped(JobError):
    """A job that was asked to stop."""


class RankDied(JobError):
    """Another rank has closed its connections."""


class RankFroze(JobError):
    """Another rank has not answered in time."""


class RankCrash(JobError):
    """A rank that failed in an unforeseen way. After an exception, the message holds its traceback."""


# Errors whose message says all that a user needs, so that a traceback would only hide it.
EXPLAINED_ERRORS = (ConfigError, InputError, JobError)


@contextmanager
def explaining_shortages() -> Iterator[None]:
    """Turns a lack of memory or disk space into a JobError."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise JobError(f"{error}; make room on the disks of the output and of TMPDIR") from None
    except (MemoryError, RuntimeError) as error:
        found = re.search("(can't allocate memory|CUDA out of memory).*", str(error))
        if isinstance(error, JobError) or not (found or isinstance(error, MemoryError)):
            raise
        cause = found[0] if found else str(error) or "an allocation failed"
        raise JobError(f"out of memory ({cause}); lower train.batch_size, or use a smaller model") from None


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Gives the list of the signals that have come."""
    received: list[int] = []
    handlers = {each: signal.signal(each, lambda number, _: received.append(number)) for each in _SIGNALS}
    try:
        yield received
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)


@contextmanager
def cleaning_up(clean: Callable[[], None]) -> Iterator[None]:
    """Calls `clean` when the block ends, or before a signal ends the process.

    The handler raises nothing, since an exception inside one of torch's callbacks would abort the process.
    """

    def end(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # a launcher passes on the signal that its ranks have had already
        try:
            clean()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    fatal = [each for each in (*_SIGNALS, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for each in fatal:
        signal.signal(each, end)
    try:
        yield
    finally:
        try:
            clean()
        finally:
            for each in fatal:
                signal.signal(each, signal.SIG_DFL)

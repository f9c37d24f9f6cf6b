"""What Ctrl-C and SIGTERM do: training answers them at its next check, and other commands remove their drafts."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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

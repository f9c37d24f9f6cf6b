"""Turns Ctrl-C and SIGTERM into a request that the training loop answers at its next check."""

import signal
from collections.abc import Iterator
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

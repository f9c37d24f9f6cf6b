"""Atomic replacement of a local file. It imports no torch."""

import uuid
from contextlib import suppress
from pathlib import Path


class Draft:
    """A file to write beside `target`, whose readers then find the old content or all of the new, even after a kill.

    A `with` block gets its path, and commits it unless the block fails.
    """

    def __init__(self, target: Path) -> None:
        self._target = target
        self.path = target.with_name(f".recplug-{uuid.uuid4().hex}")  # hidden, so that a reader of the folder skips it

    def commit(self) -> None:
        self.path.replace(self._target)

    def discard(self) -> None:
        """Never fails, and does nothing after `commit`."""
        with suppress(OSError):
            self.path.unlink()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self.commit()
        finally:
            self.discard()

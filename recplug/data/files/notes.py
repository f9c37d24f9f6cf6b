"""Tells the user what the readers skipped or filled in."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path


class Notes:
    """One line for each kind of event, however many files have it."""

    def __init__(self) -> None:
        self._counts: defaultdict[str, Counter[Path]] = defaultdict(Counter)

    def add(self, path: Path, counts: Mapping[str, int]) -> None:
        for what, count in counts.items():
            if count:
                self._counts[what][path] += count

    def lines(self) -> tuple[str, ...]:
        return tuple(
            f"{next(iter(files))}{f' and {len(files) - 1:,} more' if len(files) > 1 else ''}: {what}: {files.total():,}"
            for what, files in self._counts.items()
        )

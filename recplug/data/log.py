"""A log in any number of files, which may be far larger than memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from recplug.data.config import Data
from recplug.data.dataset import InMemory
from recplug.data.files.paths import find_files
from recplug.data.files.reader import Reader
from recplug.data.mapping import Mapping
from recplug.data.samples import Samples, concatenate
from recplug.errors import InputError


class Log:
    """It holds no open file, so it can be sent to the ranks."""

    def __init__(self, path: Path, config: Data) -> None:
        self.path, self.config, self.mapping = path, config, Mapping(config)
        self.paths, self.skipped = find_files(path)
        self.table_rows = self.mapping.table_rows
        # Most mistakes show in the first rows, long before the whole log is checked.
        self.no_samples = self.head(1).no_samples

    def reader(self) -> Reader:
        return Reader(self.paths, self.mapping.wanted)

    def describe(self, count: int) -> str:
        kind = "Criteo rows" if self.config.source == "criteo" else "rows"
        files = f"{len(self.paths):,} files at " if len(self.paths) > 1 else ""
        return f"{count:,} {kind} from {files}{self.path}"

    def head(self, count: int) -> InMemory:
        """The first samples, or all if there are fewer."""
        parts, found = [], 0
        for samples in self._blocks():
            parts.append(samples)
            if (found := found + len(samples)) >= count:
                break
        if not found:
            raise InputError(f"{self.path} has no rows")
        count = min(count, found)
        return InMemory(concatenate(parts).take(np.arange(count)), self.table_rows, self.describe(count))

    def _blocks(self) -> Iterator[Samples]:
        with self.reader() as reader:
            for file in range(len(self.paths)):
                yield from map(self.mapping.samples, reader.blocks(file))

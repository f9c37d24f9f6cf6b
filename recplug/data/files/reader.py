"""Reads a list of text, JSON Lines and Parquet files, and gathers the notes on them."""

import os
import stat
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa

from recplug.data.files.jsonlines import JsonLinesFile, is_json
from recplug.data.files.parquet import ParquetFile
from recplug.data.files.table import END, ReadOptions, RowBlock, TableFile
from recplug.data.files.text import Text, TextFile
from recplug.errors import InputError


class Reader(ExitStack):
    """Opens each file on demand, and closes the one before."""

    def __init__(self, paths: Sequence[Path], options: ReadOptions) -> None:
        super().__init__()
        self._paths, self._options = paths, options
        self._open: dict[int, TableFile] = {}

    def file(self, index: int) -> TableFile:
        if index not in self._open:
            self.close()
            self._open[index] = self._opened(self._paths[index])
            self.callback(self._open.clear)
        return self._open[index]

    def blocks(self, index: int, start: int | None = None, stop: int = END, line: int = 0) -> Iterator[RowBlock]:
        """The rows of a file that start in a range, or else all of them."""
        file = self.file(index)
        if start is None:
            start, line = file.start, file.first_line
        while start < stop and (rows := file.read(start, stop, line)).end > start:
            yield rows
            start, line = rows.end, rows.next_line

    def _opened(self, path: Path) -> TableFile:
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"{path} is a pipe or a device, and data is read more than once; save it as a file")
            # Logs often have the wrong extension, so the content decides. xopen would trust a name, so it gets none.
            file = self.enter_context(open(os.open(path, os.O_RDONLY), "rb"))  # noqa: SIM115
            if file.read(4) == b"PAR1":
                return ParquetFile(path, file, self._options)
            text = Text(path, file, self._options.encoding)
            return (JsonLinesFile if is_json(text.head) else TextFile)(text, self._options)
        except (OSError, UnicodeError, pa.ArrowException) as error:
            cause = getattr(error, "strerror", None) or f"the file is damaged or cut short: {error}"
            raise InputError(f"cannot read {path}: {cause}") from None


class Notes:
    """Counts what was skipped or guessed, and gives one line for each kind of event, however many files have it."""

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

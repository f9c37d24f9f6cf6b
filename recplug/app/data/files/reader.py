"""Finds the files that a path, glob or folder names, opens each as its content says, and gathers notes on them."""

import glob
import os
import re
import stat
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path

import pyarrow as pa

from recplug.app.data.files.jsonlines import JsonLinesFile, is_json
from recplug.app.data.files.parquet import ParquetFile
from recplug.app.data.files.table import END, ReadOptions, RowBlock, TableFile
from recplug.app.data.files.text import Text, TextFile
from recplug.errors import InputError

_HIDDEN = "hidden files or folders skipped"
_LINKED = "links to what is read under another name skipped"
_HIDING = (".", "_")  # as Spark and Hadoop have it, which leave _SUCCESS and .crc files beside their output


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


def find_files(path: Path) -> tuple[list[Path], dict[Path, str]]:
    """The files in natural order, so that day_2 comes before day_10, and a note for each entry that was passed over."""
    skipped: dict[Path, str] = {}
    is_glob = not os.path.lexists(path) and re.search(r"[*?[]", str(path))
    names: defaultdict[str, set[Path]] = defaultdict(set)  # of each real file
    for root in _matches(path, skipped) if is_glob else [path]:
        for file in _files_in(root, skipped):
            names[os.path.realpath(file)].add(file)
    files = set()
    for same in names.values():
        kept, *links = sorted(same, key=_fewest_links) if len(same) > 1 else same
        files.add(kept)
        skipped |= dict.fromkeys(links, _LINKED)
    if not files:
        why = "; [ and ] in a glob are written [[] and []]" if is_glob and "[" in str(path) else ""
        why = "; names that start with . or _ are skipped" if _HIDDEN in skipped.values() else why
        raise InputError(f"found no data file at {path}{why}")
    return sorted(files, key=_natural), dict(sorted(skipped.items()))


def _matches(pattern: Path, skipped: dict[Path, str]) -> Iterator[Path]:
    """The glob's matches. A name that starts with . or _ matches only a part of the pattern that starts so too."""
    asked = [part for part in pattern.parts if part.startswith(_HIDING)]
    for match in map(Path, glob.iglob(str(pattern), recursive=True)):
        for count, name in enumerate(match.parts, 1):
            if name.startswith(_HIDING) and not any(fnmatchcase(name, part) for part in asked):
                skipped[Path(*match.parts[:count])] = _HIDDEN
                break
        else:
            yield match


def _files_in(root: Path, skipped: dict[Path, str], above: tuple[str, ...] = ()) -> Iterator[Path]:
    if not os.path.isdir(root):
        yield root
    elif (real := os.path.realpath(root)) in above:
        skipped[root] = _LINKED
    else:
        try:
            entries = list(root.iterdir())
        except OSError as error:
            raise InputError(f"cannot read {root}: {error.strerror}") from None
        for entry in entries:
            if entry.name.startswith(_HIDING):
                skipped[entry] = _HIDDEN
            else:
                yield from _files_in(entry, skipped, (*above, real))


def _fewest_links(path: Path) -> tuple[int, Path]:
    return sum(map(os.path.islink, (path, *path.parents))), path


def _natural(path: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)

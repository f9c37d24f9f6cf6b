"""From a file, glob or folder to the files that it names."""

import glob
import os
import re
from pathlib import Path

from recplug.errors import InputError


def find_files(path: Path) -> tuple[list[Path], list[Path]]:
    """The files in natural order, so that day_2 comes before day_10, and the hidden entries that were passed over."""
    if not os.path.lexists(path) and re.search(r"[*?[]", str(path)):
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]
        hidden = [match for match in matches if _is_hidden(match) and not _is_hidden(path)]
        roots = [match for match in matches if match not in hidden]
    else:
        roots, hidden = [path], []
    files: set[Path] = set()  # `**` matches a folder as well as what it holds
    while roots:
        root = roots.pop()
        if not root.is_dir():
            files.add(root)
            continue
        try:
            for entry in root.iterdir():
                (hidden if _is_hidden(entry) else roots).append(entry)
        except OSError as error:
            raise InputError(f"cannot read {root}: {error.strerror}") from None
    hidden = sorted(set(hidden))
    files = {file for file in files if not any(file.is_relative_to(entry) for entry in hidden if entry.is_dir())}
    if not files:
        raise InputError(f"found no data file at {path}")
    return sorted(files, key=_natural), hidden


def _is_hidden(path: Path) -> bool:
    """As Spark and Hadoop have it, which leave _SUCCESS and .crc files beside their output."""
    return path.name.startswith((".", "_"))


def _natural(path: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)

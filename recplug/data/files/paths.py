"""From a file, glob or folder to the files that it names."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from recplug.errors import InputError

_HIDDEN = "hidden files or folders skipped"
_LINKED = "links to what is read under another name skipped"
_HIDING = (".", "_")  # as Spark and Hadoop have it, which leave _SUCCESS and .crc files beside their output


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

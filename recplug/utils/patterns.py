"""Finds the first of a config's names and globs that matches a table."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


class Patterns:
    """A written plan names each of its thousands of tables, so only the globs are tried one by one."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._order = {pattern: index for index, pattern in enumerate(patterns)}
        self._globs = [pattern for pattern in self._order if re.search(r"[*?\[]", pattern)]

    @staticmethod
    def of(patterns: Iterable[str]) -> "Patterns":
        return _cached(tuple(patterns))

    def first_match(self, name: str) -> str | None:
        glob = next((pattern for pattern in self._globs if matches(name, pattern)), None)
        found = [pattern for pattern in (name, glob) if pattern is not None and pattern in self._order]
        return min(found, key=self._order.__getitem__, default=None)


_cached = lru_cache(maxsize=8)(Patterns)

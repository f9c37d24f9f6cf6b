"""How large a config may be. docs/config.md states these limits."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from recplug.errors import ConfigError

MAX_BYTES = 16_000_000
MAX_VALUES = 500_000
MAX_DEPTH = 32
MAX_TEXT = 10_000


def passed_limit(values: int = 0, depth: int = 0, text: str = "") -> str | None:
    if values > MAX_VALUES:
        return f"a config may hold {MAX_VALUES:,} keys and values, counted at each use, and this one holds more"
    if depth > MAX_DEPTH:
        return f"a config may nest {MAX_DEPTH} deep, and this one goes deeper, or contains itself"
    if len(text) > MAX_TEXT:
        return f"a key or value may have {MAX_TEXT:,} characters, and one has {len(text):,}"
    return None


def check_size(block: Any, origin: str) -> None:
    """Raises a ConfigError for a block past a limit. It stops there, so a block may even contain itself."""
    values = 0

    def walk(value: Any, depth: int) -> None:
        nonlocal values
        values += 1
        if problem := passed_limit(values, depth, value if isinstance(value, str) else ""):
            raise ConfigError(f"{origin}: {problem}")
        if isinstance(value, Mapping | list | tuple | range):
            for each in chain(value, value.values()) if isinstance(value, Mapping) else value:
                walk(each, depth + 1)

    walk(block, 0)

"""From a config's name or path to its content."""

import json
import os
from typing import Any

from recplug.errors import ConfigError, clip
from recplug.schema.limits import MAX_BYTES
from recplug.schema.syntax import parse_yaml
from recplug.shipped import advice_on_missing, find_config


def read_yaml(source: str | os.PathLike[str]) -> Any:
    """The content of a YAML or JSON file, or of a shipped config; an empty file is an empty block."""
    path = find_config(source)
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:  # the second for a name that no file can have
        problem = getattr(error, "strerror", error)
        if isinstance(error, FileNotFoundError | IsADirectoryError):
            problem = f"{problem}; {advice_on_missing(path)}"
        raise ConfigError(f"cannot read config {clip(os.fspath(source))}: {problem}") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{source} passes the {MAX_BYTES // 10**6} MB that a config may have; is it a data file?")
    content = parse_yaml(_decode(raw), lambda line: f"{source}, line {line}")
    return {} if content is None else content


def _decode(raw: bytes) -> str:
    try:
        # YAML tells UTF-8, UTF-16 and UTF-32 apart as JSON does, with or without a byte-order mark.
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")  # Latin-1, as Windows writes it

"""From a config's name or path to its content."""

import logging
import os
import re
from typing import Any

from recplug.errors import ConfigError, clip
from recplug.schema.limits import MAX_BYTES
from recplug.schema.syntax import parse_yaml
from recplug.shipped import advice_on_missing, find_config
from recplug.utils.text import count_undecodable, decode, detect_encoding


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
    encoding = detect_encoding(raw)
    text = decode(raw, encoding)
    if count_undecodable(raw, encoding):
        logging.getLogger("recplug").warning("%s is not UTF-8, so it is read as Latin-1 (cp1252)", source)
        text = re.sub("[\x80-\x9f]", "\ufffd", text)  # YAML would refuse the gaps of cp1252, even in a comment
    content = parse_yaml(text, lambda line: f"{source}, line {line}")
    return {} if content is None else content

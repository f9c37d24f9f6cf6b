"""From a job's file and the command line's changes to a job."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from recplug import shipped
from recplug.config import ShardingConfig, load_config
from recplug.errors import ConfigError
from recplug.jobs.config import Job
from recplug.schema import read_yaml

DEFAULT_JOB = shipped.FOLDER / "synthetic.yaml"


def load_job(
    path: str | os.PathLike[str] = DEFAULT_JOB,
    overrides: Iterable[str] = (),
    data: Path | None = None,
    sharding: str | os.PathLike[str] | None = None,
) -> Job:
    """The job in a file, changed by the keys of a `sharding` file, then by `key=value` overrides, then by `data`."""
    block = read_yaml(path)
    if not isinstance(block, Mapping):
        raise ConfigError(f"{path} is not a job config: expected the blocks {', '.join(Job.model_fields)}")
    for key in block:
        if key in ShardingConfig.model_fields:
            raise ConfigError(f"{path}: unknown key {key!r} in a job config; move it under `sharding:`")
    origin = "the default job" if path == DEFAULT_JOB else str(path)
    if sharding:
        for key, value in load_config(sharding).model_dump(mode="json", exclude_unset=True).items():
            block = _with_value(block, ["sharding", key], value)
    changes = [*overrides, *([] if data is None else [f"data.path={data}"])]
    for override in changes:
        block = _with_value(block, *_parse_override(override))
    return Job.parse(block, f"{origin} with its overrides" if changes or sharding else origin)


def _parse_override(override: str) -> tuple[list[str], Any]:
    key, equals, text = override.partition("=")
    keys = key.strip().split(".")
    if not equals or not all(keys):
        raise ConfigError(f"override {override!r} is not key=value, as in train.epochs=2")
    if keys == ["data", "path"]:  # YAML would read `2024` as a number, and cut `a #b` short
        return keys, text or None
    try:
        return keys, yaml.safe_load(text)
    except (yaml.YAMLError, ValueError):
        raise ConfigError(f"override {override!r}: the value is not valid YAML") from None


def _with_value(block: Any, keys: list[str], value: Any, depth: int = 0) -> Any:
    """A changed copy, because a YAML alias may share the block with another key."""
    if depth == len(keys):
        return value
    block = {} if block is None else block
    if not isinstance(block, Mapping):
        raise ConfigError(f"cannot set {'.'.join(keys)}: {'.'.join(keys[:depth])} is {block!r}, not a block of keys")
    return {**block, keys[depth]: _with_value(block.get(keys[depth]), keys, value, depth + 1)}

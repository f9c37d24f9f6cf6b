"""From a job's file and the command line's changes to a job."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from recplug import shipped
from recplug.config import STEPPING_KEYS, check_job_keys, load_config
from recplug.dlrm.config import Job
from recplug.errors import ConfigError, clip, quote
from recplug.schema import read_yaml
from recplug.schema.blocks import LocatedDict
from recplug.schema.limits import passed_limit
from recplug.schema.syntax import parse_yaml, unquoted_value
from recplug.schema.yaml_hints import NO_SPACE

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
        raise ConfigError(f"{path} is not a job config: expected the blocks {', '.join(Job.model_fields)}; {NO_SPACE}")
    origin = "the default job" if path == DEFAULT_JOB else str(path)
    check_job_keys(block, origin)
    changes = []
    if sharding:
        keys = load_config(sharding).model_dump(mode="json", exclude_unset=True)
        changes += [(["sharding", key], value) for key, value in keys.items()]
    changes += map(parse_override, [*overrides, *([] if data is None else [f"data.path={data}"])])
    origin += " with its overrides" if changes else ""
    for path_of_keys, value in changes:
        # A block that only says how to step keeps the optimizer that the job has.
        is_stepping = path_of_keys == ["sharding", "optimizer"] and isinstance(value, Mapping)
        if is_stepping and value and value.keys() <= STEPPING_KEYS:
            for key, each in value.items():
                block = with_value(block, [*path_of_keys, key], each, origin)
        else:
            block = with_value(block, path_of_keys, value, origin)
    return Job.parse(block, origin)


def parse_override(override: str) -> tuple[list[str], Any]:
    key, equals, text = override.partition("=")
    keys, place = key.strip().split("."), f"override {quote(override)}"
    if not equals or not all(keys):
        raise ConfigError(f"{place} is not key=value, as in train.epochs=2")
    if problem := passed_limit(depth=len(keys)):
        raise ConfigError(f"{place}: {problem}")
    if keys in (["data", "path"], ["data", "eval_path"]):  # YAML would cut `a #b` short, and take `*.csv` for an alias
        return keys, text or None
    if len(text) == 1 or text.startswith("#"):  # a separator or a name, where YAML would see only its own syntax
        return keys, unquoted_value(text)
    return keys, parse_yaml(text, lambda _: place)


def with_value(block: Any, keys: list[str], value: Any, place: str, depth: int = 0) -> Any:
    """A changed copy, because a YAML alias may share the block with another key."""
    if depth == len(keys):
        return value
    if not isinstance(block, Mapping | None):
        whole, part = clip(".".join(keys)), clip(".".join(keys[:depth]))
        raise ConfigError(f"cannot set {whole}: {part} is {quote(block)}, not a block of keys")
    changed = LocatedDict(block)
    changed.put(keys[depth], with_value(changed.get(keys[depth]), keys, value, place, depth + 1), place)
    return changed

"""Reading a YAML config into a typed model, with errors that name the key and the fix."""

import os
from collections.abc import Hashable, Mapping
from typing import Any, Self

import pydantic
import yaml

from recplug.errors import ConfigError, did_you_mean
from recplug.shipped import advice_on_missing, find_config


class Section(pydantic.BaseModel):
    """A block of a config: immutable, and closed to unknown keys."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, block: Any) -> Any:
        if block is None:  # a key with nothing under it
            return {}
        if isinstance(block, Mapping):
            for key, value in block.items():
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}; {did_you_mean(str(key), cls.model_fields)}")
                # YAML reads `yes` and `on` as true, which pydantic would then take for the number 1.
                if isinstance(value, bool) and "bool" not in str(cls.model_fields[key].annotation):
                    raise ValueError(f"{key} cannot be {str(value).lower()}")
        return block

    @classmethod
    def parse(cls, block: Any, origin: str) -> Self:
        """Validates `block`. `origin` starts the message of the ConfigError that lists what is wrong."""
        try:
            return cls.model_validate(block)
        except pydantic.ValidationError as error:
            raise ConfigError(f"{origin}: " + "; ".join(map(_describe, error.errors()))) from None


def _describe(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "value_error":
        what = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        what = "this key is required"
    elif problem["type"] == "model_type":
        what = f"expected a block of keys, not {problem['input']!r}"
    else:
        what = f"{problem['msg'].replace('Input should', 'should')}, not {problem['input']!r}"
    where = ".".join(map(str, problem["loc"]))
    return f"{where}: {what}" if where else what


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would keep the last one."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"key {key.value!r} is repeated", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: str | os.PathLike[str]) -> Any:
    """The file's content; an empty file is an empty block."""
    path = find_config(path)
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except (FileNotFoundError, IsADirectoryError) as error:
        raise ConfigError(f"cannot read config {path}: {error.strerror}; {advice_on_missing(path)}") from None
    except OSError as error:
        raise ConfigError(f"cannot read config {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not YAML text: {error}") from None
    return {} if content is None else content

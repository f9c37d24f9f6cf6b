"""The base of every config's model, and the message that says what is wrong with one."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, Self

import pydantic

from recplug.errors import ConfigError, clip, did_you_mean, quote
from recplug.schema.blocks import locate
from recplug.schema.limits import check_size
from recplug.schema.values import conform
from recplug.schema.yaml_hints import NO_COMMA, NO_SPACE

_PROBLEMS_SHOWN = 3


class _UnknownKey(ValueError):
    def __init__(self, key: Any, known: Mapping[str, Any]) -> None:
        name = key if isinstance(key, str) else quote(key)
        fix = did_you_mean(name, known)
        if re.search("[:=]", name):
            fix = NO_SPACE
        elif name.isdigit():  # what `{lr: 0,05}` leaves
            fix = f"{NO_COMMA}, or {fix}"
        super().__init__(f"unknown key {quote(key)}; {fix}")
        self.key = key


class Section(pydantic.BaseModel):
    """A block of a config: immutable, closed to unknown keys, and easy on how its values are spelled."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, block: Any) -> Any:
        if block is None:  # a key with nothing under it
            return {}
        if isinstance(block, Mapping):
            for key in block:
                if key not in cls.model_fields:
                    raise _UnknownKey(key, cls.model_fields)
        return block

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _as_its_type_asks(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        """Runs after a subclass's own `before` validators."""
        return conform(value, cls.model_fields[str(info.field_name)].annotation)

    @classmethod
    def parse(cls, block: Any, origin: str) -> Self:
        """Validates `block`. The ConfigError names each problem's file and line, or else `origin`."""
        check_size(block, origin)
        try:
            return cls.model_validate(block)
        except pydantic.ValidationError as error:
            problems = error.errors(include_url=False)
        # pydantic also calls a list too short once it has refused its items.
        problems = [each for each in problems if each["type"] != "too_short" or not each["input"]] or problems
        parts, last_place = [], None
        for problem in problems[:_PROBLEMS_SHOWN]:
            place, what = _describe(problem, block, origin)
            parts.append(what if place == last_place else f"{place}: {what}")
            last_place = place
        if len(problems) > _PROBLEMS_SHOWN:
            parts.append(f"and {len(problems) - _PROBLEMS_SHOWN:,} more")
        raise ConfigError("; ".join(parts))


def _describe(problem: Mapping[str, Any], block: Any, origin: str) -> tuple[str, str]:
    place, keys = locate(block, problem["loc"], origin)
    if problem["type"] == "missing":
        keys.append(str(problem["loc"][-1]))
    elif isinstance(error := problem.get("ctx", {}).get("error"), _UnknownKey):
        place, _ = locate(block, (*problem["loc"], error.key), origin)
    what = clip(_what_is_wrong(problem), 400)
    return place, f"{clip('.'.join(keys))}: {what}" if keys else what


def _what_is_wrong(problem: Mapping[str, Any]) -> str:
    kind, value = problem["type"], problem["input"]
    if kind == "value_error":
        return str(problem["ctx"]["error"])
    if kind == "missing":
        return "this key is required"
    if kind in ("model_type", "dict_type"):
        fix = f"; {NO_SPACE}" if isinstance(value, str) and re.search("[:=]", value) else ""
        return f"expected a block of keys, not {quote(value)}{fix}"
    if kind in ("tuple_type", "list_type"):
        return f"expected a list in square brackets, not {quote(value)}"
    if kind == "path_type" and value is not None:
        return f"expected one path, not {quote(value)}; a folder or a glob names several files"
    if kind == "string_too_short":
        return "is empty; put a value such as | or > in quotes"
    if value is None:
        return "has no value; give one, or remove the key"
    should = problem["msg"].replace("Input should", "should").partition(", unable to")[0]
    choices = re.findall(r"'(\w+)'", should) if kind == "literal_error" and isinstance(value, str) else []
    close = difflib.get_close_matches(value.lower(), choices, n=1, cutoff=0.75) if choices else []
    return f"{should}, not {quote(value)}" + (f"; did you mean {close[0]!r}?" if close else "")

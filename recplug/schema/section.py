"""The base of every config's model, and the message that says what is wrong with one.

It reads a value as its key's type asks: `1e6` as an integer, `Table-Wise` as a choice, `2024` as a name.
"""

import difflib
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

import pydantic

from recplug.errors import ConfigError, clip, did_you_mean, quote
from recplug.schema.syntax import NO_COMMA, NO_SPACE, check_size, locate

_NUMBER = re.compile(r"[-+]?(\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)([eE][-+]?\d{1,4})?", re.ASCII)
_INT64 = 2**63
_PROBLEMS_SHOWN = 3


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
        return _conform(value, cls.model_fields[str(info.field_name)].annotation)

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


def _conform(value: Any, annotation: Any) -> Any:
    """Converts the spellings that pydantic would refuse, and raises a ValueError for those that it would misread.

    Anything else is returned as it is, for pydantic to validate.
    """
    options = _options(annotation)
    arguments = {get_origin(each) or each: get_args(each) for each in options}
    if value is None:  # also a key with nothing under it
        return {} if dict in arguments and NoneType not in arguments else None
    if isinstance(value, Mapping):
        return _mapping(value, *arguments[dict]) if arguments.get(dict) else value
    items = arguments.get(list) or arguments.get(tuple)
    if isinstance(value, list | tuple):
        if not items:
            return value
        kinds = items if len(items) == len(value) and ... not in items else items[:1] * len(value)
        return list(map(_conform, value, kinds))
    if not isinstance(value, str | int | float):
        return value
    if items and not {str, Path, int, float, bool, Literal} & arguments.keys():
        return _conform(value, items[0])  # for a validator that takes one value for a list
    choices = [choice for each in options if get_origin(each) is Literal for choice in get_args(each)]
    return _scalar(value, {*arguments, *(type(choice) for choice in choices if not isinstance(choice, str))}, choices)


def _options(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [option for each in get_args(annotation) for option in _options(each)]
    return [annotation]


def _mapping(block: Mapping[Any, Any], key_type: Any, value_type: Any) -> dict[Any, Any]:
    found = {}
    for key, value in block.items():
        if (name := _conform(key, key_type)) in found:
            raise ValueError(f"key {quote(name)} is repeated")
        found[name] = _conform(value, value_type)
    return found


def _scalar(value: str | int | float, types: set[Any], choices: list[Any]) -> Any:
    if isinstance(value, bool):
        if bool in types or not types & {str, Path, int, float}:
            return value
        if not types & {str, Path}:  # pydantic would take it for 0 or 1
            raise ValueError(f"cannot be {str(value).lower()}")
        return str(value).lower()
    if types & {str, Path}:  # the user's own text, which stays as written
        return value if isinstance(value, str) or types & {type(value), float} else str(value)
    if isinstance(value, str):
        if value in choices:
            return value
        for choice in choices:
            if isinstance(choice, str) and _folded(choice) == _folded(value) != "":
                return choice
        if NoneType in types and _folded(value) == "none":
            return None
    return _number(value, whole=float not in types) if types & {int, float} else value


def _folded(word: str) -> str:
    return re.sub(r"[\s_\-\u2010-\u2015]", "", word).lower()


def _number(value: str | int | float, whole: bool) -> Any:
    number = _spelled_number(value.strip(), whole) if isinstance(value, str) else value
    if isinstance(number, str):
        return value
    if not whole:
        return float(number) if isinstance(number, Decimal) else number
    if not -_INT64 <= number < _INT64:
        raise ValueError(f"should be a whole number that fits 64 bits, not {quote(value)}")
    return int(number) if number == int(number) else value


def _spelled_number(text: str, whole: bool) -> Decimal | int | str:
    if re.fullmatch(r"[-+]?0(x[0-9a-fA-F]+(_[0-9a-fA-F]+)*|o[0-7]+|b[01]+)", text):
        return int(text, 0)
    if re.fullmatch(r"[-+]?0+[1-9]\d+", text):  # also what `[1,024]` leaves
        raise ValueError(f"{quote(text)} may be octal or decimal; remove its leading zeros, and {NO_COMMA}")
    if re.fullmatch(r"[-+]?[\d.]+(,[\d.]+)+", text):
        raise ValueError(f"{quote(text)} is ambiguous; {NO_COMMA}")
    if whole and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise ValueError(f"{quote(text)} is ambiguous; write a whole number with no dot, as in 100_000")
    return Decimal(text.replace("_", "")) if _NUMBER.fullmatch(text) else text

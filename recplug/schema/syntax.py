"""From YAML text to blocks, lists and values, within the limits on a config's size.

It builds them from the parser's events. PyYAML's own loader keeps the last of two equal keys, forgets lines, recurses
without bound, and turns `010`, `1:30`, `no` and `2024-01-01` into 8, 90, False and a date.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import yaml

from recplug.errors import ConfigError, clip, quote
from recplug.shipped import advice_on_missing, find_config

# How large a config may be. docs/config.md states these limits.
_MAX_BYTES = 16_000_000
_MAX_VALUES = 500_000
_MAX_DEPTH = 32
_MAX_TEXT = 10_000

_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {"true": True, "false": False} | dict.fromkeys(("", "~", "null", "Null", "NULL"))
_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
_NUMBER = re.compile(r"-?[0-9]{1,30}(\.[0-9]+)?")

# Hints for the mistakes that people and word processors commonly make in YAML.
NO_SPACE = "write a colon and a space after each key, as in `key: value`"
NO_COMMA = "write numbers with no comma, as in 0.05 or 100_000"

_ODD_SPACE = "[\u00a0\u2000-\u200d\u202f\u205f\u2060\u3000\ufeff]"
_IN_WORD = {
    f"^{_ODD_SPACE}|{_ODD_SPACE}$|:{_ODD_SPACE}": "has a non-breaking or invisible space; retype the line's spaces",
    "^[\u2018-\u201f\u00ab\u00bb]": "has curly quotes; use straight ones",
}
_IN_LINE = {
    r"^ *\t": "this line is indented with a tab; use spaces",
    f"^[^#]*{_ODD_SPACE}": "this line has a non-breaking or invisible space; retype its spaces",
    "^[^#]*[\u2018-\u201f]": "this line has curly quotes; use straight ones",
    r"^\s*\w+(:[^\s]|\s*=)|[{,]\s*\w+:[{\[]": NO_SPACE,
    r"(^\s*|[{,]\s*|:\s+)\*(\W|\w*[*?.\[])": "`*` starts an alias; put a glob in quotes",
    r'"[^"\\]*\\[^tn"\\]': "a backslash starts an escape in double quotes; use single ones",
    r":\s+[,%@`?:-]\s*($|[,}])": "put a value that is a punctuation mark in quotes",
    r"^\s*(;|/[/*])|^[^#]*\s//": "a comment starts with `#`",
    "^```": "remove the lines of backticks around the config",
}


def read_yaml(source: str | os.PathLike[str]) -> Any:
    """The content of a YAML or JSON file, or of a shipped config; an empty file is an empty block."""
    path = find_config(source)
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:  # the second for a name that no file can have
        problem = getattr(error, "strerror", error)
        if isinstance(error, FileNotFoundError | IsADirectoryError):
            problem = f"{problem}; {advice_on_missing(path)}"
        raise ConfigError(f"cannot read config {clip(os.fspath(source))}: {problem}") from None
    if len(raw) > _MAX_BYTES:
        raise ConfigError(f"{source} passes the {_MAX_BYTES // 10**6} MB that a config may have; is it a data file?")
    try:
        text = raw.decode(json.detect_encoding(raw))  # UTF-8, UTF-16 or UTF-32
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise ConfigError(f"{source}, line {line} is not {error.encoding} text; save the config as UTF-8") from None
    content = parse_yaml(text, lambda line: f"{source}, line {line}")
    return {} if content is None else content


def parse_yaml(text: str, place_of: Callable[[int], str]) -> Any:
    """`place_of` names a line, counted from 1. A key is always a string, exactly as written."""
    if control := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = len(text[: control.end()].splitlines())
        raise ConfigError(f"{place_of(line)}: not valid YAML: {control[0]!r} is no text; save the config as UTF-8")
    try:
        return _Builder(text, place_of).only_document()
    except yaml.MarkedYAMLError as error:
        marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
        if "nesting depth" in str(error.problem):  # libyaml reads ahead, and may meet a limit of its own first
            raise ConfigError(f"{place_of(marks[0] + 1)}: {passed_limit(depth=_MAX_DEPTH + 1)}") from None
        # A mistake often derails the parser on the next line only.
        line, hint = _hint_for_lines(text.splitlines(), [marks[0], marks[0] - 1, *marks[1:], 0]) or (marks[0], None)
        context = f", {error.context} from line {marks[-1] + 1}" if marks[-1] != marks[0] else ""
        problem = hint or clip(f"{error.problem}{context}; check the indentation, brackets and quotes")
        raise ConfigError(f"{place_of(line + 1)}: not valid YAML: {problem}") from None


def unquoted_value(text: str) -> Any:
    """Converts to a number only if it prints as the same text, so that a name such as `010` is not lost."""
    if text in _WORDS:
        return _WORDS[text]
    if found := _NUMBER.fullmatch(text):
        number = float(text) if found[1] else int(text)
        return number if str(number) == text else text
    return text


class LocatedDict(dict[str, Any]):
    """A dict that remembers the file and line of each key, for errors."""

    def __init__(self, content: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.places: dict[str, str] = {}
        self.put_all(content or {})

    def put(self, key: str, value: Any, place: str) -> None:
        self[key], self.places[key] = value, place

    def put_all(self, other: Mapping[str, Any]) -> None:
        self.update(other)
        self.places.update(other.places if isinstance(other, LocatedDict) else {})


def locate(block: Any, path: Iterable[Any], origin: str) -> tuple[str, list[str]]:
    """Where the deepest key of `path` was written, and the steps of `path` that the config really has."""
    place, steps = origin, []
    for step in path:
        if isinstance(block, LocatedDict):
            place = block.places.get(step, place)
        if isinstance(block, Mapping):
            # A dict's key may be a number where the model's is a string.
            found = [value for key, value in block.items() if isinstance(key, str | int) and step in (key, str(key))]
        else:
            found = list(block[step : step + 1]) if isinstance(block, list | tuple) and isinstance(step, int) else []
        if found:
            block = found[0]
            steps.append(str(step))
    return place, steps


class _Builder:
    def __init__(self, text: str, place_of: Callable[[int], str]) -> None:
        self._parser = _Parser(text)
        self._place_of = place_of
        self._anchors: dict[str, tuple[Any, int]] = {}  # each with its count of values
        self._values = 0

    def only_document(self) -> Any:
        content = None
        while not isinstance(event := self._parser.get_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent):
                found = self._value(self._parser.get_event(), 0)
                if found is not None and content is not None:
                    raise self._error(event, "a second document starts here; remove the `---`, or split the file")
                content = content if found is None else found
        return content

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        before = self._values
        self._count(event, 1, depth)
        if event.tag not in _TAGS:
            raise self._error(event, f"a config takes no tag such as {quote(event.tag)}; remove it, or quote the value")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._block(depth + 1, bool(event.flow_style))
        else:
            value = []
            while not isinstance(item := self._parser.get_event(), yaml.SequenceEndEvent):
                value.append(self._value(item, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            problem = "is an alias, and no anchor of that name ends before it; if it is a glob, put it in quotes"
            raise self._error(event, f"{quote('*' + event.anchor)} {problem}")
        value, count = self._anchors[event.anchor]
        self._count(event, count, 0)
        return value

    def _scalar(self, event: Any) -> Any:
        if event.style or event.tag == "tag:yaml.org,2002:str":
            return event.value
        if hint := _hint_for_word(event.value):
            raise self._error(event, hint)
        return unquoted_value(event.value)

    def _block(self, depth: int, in_braces: bool) -> LocatedDict:
        own, whole = LocatedDict(), LocatedDict()
        while not isinstance(event := self._parser.get_event(), yaml.MappingEndEvent):
            key = self._value(event, depth)
            if isinstance(key, dict | list):
                raise self._error(event, "a key cannot be a list or a block; if it is a name, put it in quotes")
            is_scalar = isinstance(event, yaml.ScalarEvent)
            key, unquoted = event.value if is_scalar else str(key), is_scalar and not event.style
            if key in own:
                raise self._error(event, f"key {quote(key)} is repeated; remove this one, or that of {own.places[key]}")
            value = self._value(self._parser.get_event(), depth)
            if unquoted and key == "<<":
                for merged in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(merged, LocatedDict):
                        raise self._error(event, "`<<` merges blocks of keys; give it an alias of one")
                    whole.put_all(merged)
            elif unquoted and in_braces and value is None and ":" in key:
                raise self._error(event, f"{quote(key)} is one word; {NO_SPACE}")
            else:
                own.put(key, value, self._place_of(event.start_mark.line + 1))
        whole.put_all(own)
        return whole

    def _count(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        if problem := passed_limit(self._values, depth, getattr(event, "value", "")):
            raise self._error(event, problem)

    def _error(self, event: Any, problem: str) -> ConfigError:
        return ConfigError(f"{self._place_of(event.start_mark.line + 1)}: {problem}")


def passed_limit(values: int = 0, depth: int = 0, text: str = "") -> str | None:
    if values > _MAX_VALUES:
        return f"a config may hold {_MAX_VALUES:,} keys and values, counted at each use, and this one holds more"
    if depth > _MAX_DEPTH:
        return f"a config may nest {_MAX_DEPTH} deep, and this one goes deeper, or contains itself"
    if len(text) > _MAX_TEXT:
        return f"a key or value may have {_MAX_TEXT:,} characters, and one has {len(text):,}"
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


def _hint_for_word(text: str) -> str | None:
    """The hint for an unquoted key or value that YAML would accept with its mistake in it."""
    if text.isascii():
        return None
    return next((f"{quote(text)} {fix}" for pattern, fix in _IN_WORD.items() if re.search(pattern, text)), None)


def _hint_for_lines(lines: Sequence[str], suspects: Iterable[int]) -> tuple[int, str] | None:
    """For text that does not parse: the first of the suspect lines that has a known mistake, and its hint."""
    for number in suspects:
        for pattern, fix in _IN_LINE.items():
            if 0 <= number < len(lines) and re.search(pattern, lines[number][:500]):
                return number, fix
    return None

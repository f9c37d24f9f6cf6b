"""Hints for the mistakes that people and word processors commonly make in YAML."""

import re
from collections.abc import Iterable, Sequence

from recplug.errors import quote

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


def hint_for_word(text: str) -> str | None:
    """The hint for an unquoted key or value that YAML would accept with its mistake in it."""
    if text.isascii():
        return None
    return next((f"{quote(text)} {fix}" for pattern, fix in _IN_WORD.items() if re.search(pattern, text)), None)


def hint_for_lines(lines: Sequence[str], suspects: Iterable[int]) -> tuple[int, str] | None:
    """For text that does not parse: the first of the suspect lines that has a known mistake, and its hint."""
    for number in suspects:
        for pattern, fix in _IN_LINE.items():
            if 0 <= number < len(lines) and re.search(pattern, lines[number][:500]):
                return number, fix
    return None

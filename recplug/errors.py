"""The errors that recplug raises for a user's mistake."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """A config, plan or model that recplug cannot run as asked."""


class InputError(ValueError):
    """A batch or data file that cannot be used."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The closest choice as a question, or else the choices themselves."""
    known = list(choices)
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"did you mean {close[0]!r}?"
    return "choose from " + ", ".join(known[:20]) + (f" and {len(known) - 20} more" if len(known) > 20 else "")

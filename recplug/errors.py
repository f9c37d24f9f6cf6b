"""The errors that recplug raises for a user's mistake, and the parts of their messages."""

import difflib
import reprlib
from collections.abc import Iterable
from typing import Any


class ConfigError(ValueError):
    """A config, plan or model that recplug cannot run as asked. It is a `ValueError`, raised on every rank.

    Example:
        try:
            recplug.sharders({"comm": {"foward": "mx4"}})
        except recplug.ConfigError as error:
            assert "did you mean 'forward'?" in str(error)
    """


class InputError(ValueError):
    """A batch, data file or checkpoint that cannot be used. It is a `ValueError`, raised on every rank.

    Example:
        try:
            train_step(batch)
        except recplug.InputError as error:
            print(f"Skipped a batch: {error}")
    """


class _ShortRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring = 2, 80

    def repr_instance(self, value: Any, level: int) -> str:
        # A subclass's own repr would spell out all of its content first.
        return self.repr_dict(value, level) if isinstance(value, dict) else super().repr_instance(value, level)

    def repr_int(self, value: int, level: int) -> str:
        return super().repr_int(value, level) if value.bit_length() < 1000 else "a number of over 300 digits"


def quote(value: Any) -> str:
    """A user's value as Python prints it, cut short."""
    return clip(_ShortRepr().repr(value))


def clip(text: str, length: int = 200) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}...{text[-length // 2 :]}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The closest choice as a question, or else the choices themselves."""
    known = list(choices)
    if close := difflib.get_close_matches(clip(word).lower(), known, n=1):
        return f"did you mean {quote(close[0])}?"
    listed = clip(", ".join(known[:20]), 400)
    return f"choose from {listed}" + (f" and {len(known) - 20} more" if len(known) > 20 else "")

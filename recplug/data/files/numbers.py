"""Numbers as people and spreadsheets write them."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import numpy as np
import pyarrow as pa

from recplug.data.files.cells import all_bytes, normalized_word

# A file that has not shown its mark is "plain" if 1.234 can be read as a fraction, and "open" if that is ambiguous.
DecimalMark = Literal[".", ",", "plain", "open"]

NOT_A_NUMBER, AMBIGUOUS = math.inf, -math.inf
_WORDS = {"true": 1.0, "false": 0.0, "t": 1.0, "f": 0.0, "yes": 1.0, "no": 0.0}
_WORDS |= dict.fromkeys(("", "na", "n/a", "nan", "-nan", "+nan", "null", "none", "\\n", "<na>"), math.nan)
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
_THOUSANDS = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other} ']\d{{3}})+([{mark}]\d*)?", re.ASCII)
    for mark, other in (".,", ",.")
}


def parse_column(cells: pa.Array, decimal: DecimalMark) -> np.ndarray:
    """Text cells as float64: NaN for a missing value, and NOT_A_NUMBER or AMBIGUOUS for a bad one."""
    if decimal in (".", "plain") or b"." not in all_bytes(cells):
        with suppress(pa.ArrowInvalid):
            return np.abs(values := to_floats(cells), out=values, where=values == AMBIGUOUS)
    distinct = cells.fill_null("").dictionary_encode()
    return np.array([parse(cell, decimal) for cell in distinct.dictionary.to_pylist()])[distinct.indices.to_numpy()]


def to_floats(cells: pa.Array) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False, writable=True)


def parse(cell: str, decimal: DecimalMark) -> float:
    text = _plain(cell)
    if text in _WORDS:
        return _WORDS[text]
    if decimal in _THOUSANDS:
        return _read(text, decimal)
    if decimal == "plain" and "," not in text:
        return _read(text, ".")
    by_point, by_comma = _read(text, "."), _read(text, ",")
    if by_comma in (by_point, NOT_A_NUMBER):
        return by_point
    # In a plain file, a decimal comma puts in doubt each 1.234 that was read as a fraction.
    return by_comma if by_point == NOT_A_NUMBER and decimal == "open" else AMBIGUOUS


def is_number(cell: str) -> bool:
    return any(_read(_plain(cell), mark) != NOT_A_NUMBER for mark in ".,")


def is_flag(cell: str) -> bool:
    """0 or 1, in any spelling."""
    return parse(cell, "open") in (0, 1)


def decimal_mark(cells: Iterable[str], separator: str) -> DecimalMark:
    """The decimal mark under which more of these cells are numbers."""
    texts = [_plain(cell) for cell in cells if "." in cell or "," in cell]
    lead = sum((_read(text, ".") != NOT_A_NUMBER) - (_read(text, ",") != NOT_A_NUMBER) for text in texts)
    if lead:
        return "." if lead > 0 else ","
    # Spreadsheets use semicolons where the comma is the decimal mark. And real fractions seldom all look like 1.234.
    return "open" if separator == ";" or (texts and separator != ",") else "plain"


def _plain(cell: str) -> str:
    return normalized_word(cell, "NFKC").replace("\N{MINUS SIGN}", "-").strip().lower()


def _read(text: str, mark: str) -> float:
    other = "," if mark == "." else "."
    if _THOUSANDS[mark].fullmatch(text):
        text = re.sub(f"[{other} ']", "", text)
    if other in text or not _PLAIN.fullmatch(text := text.replace(mark, ".")):
        return NOT_A_NUMBER
    return value if math.isfinite(value := float(text)) else NOT_A_NUMBER

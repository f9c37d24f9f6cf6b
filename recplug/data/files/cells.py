"""Helpers for Arrow columns of text cells."""

import codecs
import unicodedata
from contextlib import suppress
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Each is a topic, and what one block suggests is wrong with its file. A block that has "" settles the topic for all.
Doubts = set[tuple[str, str]]

_SPACE_AND_CONTROLS = bytes(range(0x21)).decode()
_LONGEST_WORD = 400


def _as_latin_1(error: UnicodeError) -> tuple[str | bytes, int]:
    assert isinstance(error, UnicodeDecodeError | UnicodeEncodeError)
    gap = error.object[error.start : error.end]
    return gap.encode("latin-1") if isinstance(gap, str) else gap.decode("latin-1"), error.end


# Python's cp1252 refuses five bytes, which Windows takes for the control codes of the same numbers, as Latin-1 does.
codecs.register_error("recplug.cp1252", _as_latin_1)


def codec_errors(encoding: str, otherwise: str) -> str:
    """The `errors` argument for a codec."""
    return "recplug.cp1252" if encoding == "cp1252" else otherwise


def encoding_doubts(raw: bytes, encoding: str) -> Doubts:
    """Text in another encoding is hardly ever valid UTF-8, while cp1252 and its like take UTF-8 for other letters."""
    if raw.isascii():
        return set()
    with suppress(UnicodeDecodeError):
        raw.decode()
        fix = "set that to utf-8, and save all the job's files so"
        return {("encoding", f"its text is valid UTF-8, but data.encoding is {encoding}; {fix}")}
    return {("encoding", "")}


def normalized_word(text: str, form: Literal["NFC", "NFKC"]) -> str:
    """A name or a number, normalized. Text too long for either is cut, since the time can grow with its square."""
    return unicodedata.normalize(form, text) if len(text) <= _LONGEST_WORD else f"{text[:_LONGEST_WORD]}..."


def trimmed(cells: pa.Array) -> pa.Array:
    """Strings as delimited text gives them: without spaces or control codes around, and null if they are empty."""
    return null_if_empty(pc.ascii_trim(cells, _SPACE_AND_CONTROLS))


def null_if_empty(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(cells, ""), None, cells)


def all_bytes(cells: pa.Array) -> bytes:
    """The cells' bytes, concatenated. One search in these is much faster than a search in each cell."""
    _, offsets, data = cells.buffers()
    if not len(cells) or data is None:
        return b""
    bounds = memoryview(offsets).cast("i")
    return data[bounds[cells.offset] : bounds[cells.offset + len(cells)]].to_pybytes()


def to_mask(flags: pa.Array) -> np.ndarray:
    """A boolean column as a NumPy array, with False for null."""
    return flags.fill_null(False).to_numpy(zero_copy_only=False)

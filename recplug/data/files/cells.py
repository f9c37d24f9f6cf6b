"""Helpers for Arrow columns of text cells."""

import unicodedata
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recplug.utils.text import decode

TAKEN_FOR_LATIN_1 = "bytes that are not UTF-8, taken for Latin-1 (cp1252) since data.encoding is not set"


def decode_cell(cell: bytes) -> str:
    """The text in Unicode NFC, which joins each accent to its letter."""
    return unicodedata.normalize("NFC", decode(cell))


def decode_column(cells: pa.Array) -> pa.Array:
    """`decode_cell` for each of a binary or string column's cells."""
    if (data := all_bytes(cells)).isascii():
        return cells.view(pa.string())
    with suppress(pa.ArrowInvalid):
        text = cells.cast(pa.string())
        if unicodedata.is_normalized("NFC", data.decode(errors="replace")):
            return text
    return pa.array([cell and decode_cell(cell) for cell in cells.cast(pa.binary()).to_pylist()], pa.string())


def trimmed(cells: pa.Array) -> pa.Array:
    """Strings as delimited text gives them: without spaces around, and null if they are empty."""
    text = pc.ascii_trim_whitespace(cells)
    return pc.if_else(pc.equal(text, ""), None, text)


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

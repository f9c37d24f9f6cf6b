"""A cell's bytes as text, alike however its file was encoded."""

import unicodedata
from contextlib import suppress

import numpy as np
import pyarrow as pa

# Windows' Latin-1 has quotes, dashes and the euro sign where the standard's has unused control codes.
_WINDOWS = {code: bytes([code]).decode("cp1252", "ignore") or chr(code) for code in range(0x80, 0xA0)}


def decode(cell: bytes) -> str:
    """UTF-8 if it is that, and else Latin-1, with each accent joined to its letter."""
    try:
        return unicodedata.normalize("NFC", cell.decode())
    except UnicodeDecodeError:
        return cell.decode("latin-1").translate(_WINDOWS)


def decode_column(cells: pa.Array) -> pa.Array:
    """`decode` for each of a binary or string column's cells."""
    with suppress(pa.ArrowInvalid):
        text = cells.cast(pa.string())
        if unicodedata.is_normalized("NFC", all_bytes(text).decode(errors="replace")):
            return text
    return pa.array(
        [cell if cell is None else decode(cell) for cell in cells.cast(pa.binary()).to_pylist()], pa.string()
    )


def all_bytes(cells: pa.Array) -> bytes:
    """The cells end to end: one search in this spares most columns a search in each cell."""
    _, offsets, data = cells.buffers()
    if not len(cells) or data is None:
        return b""
    bounds = memoryview(offsets).cast("i")
    return data[bounds[cells.offset] : bounds[cells.offset + len(cells)]].to_pybytes()


def to_mask(flags: pa.Array) -> np.ndarray:
    """False for an empty cell."""
    return flags.fill_null(False).to_numpy(zero_copy_only=False)

"""The bytes of a text file by position, unpacked, and turned into UTF-8 if they are UTF-16 or UTF-32."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from typing import BinaryIO

from xopen import xopen

_BLOCK_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 22
# xopen takes any file that starts with "BZh" for bzip2, but so may the first id of a text file.
_NOT_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))")
# By a byte-order mark, or else by the zeros in the first two characters.
_ENCODINGS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"[^\0]\0[^\0]\0": "utf-16-le",
    rb"\0[^\0]\0[^\0]": "utf-16-be",
}
READ_ERRORS = (OSError, UnicodeError)


class Contents:
    """A file that has to be unpacked or decoded is cheap to read only forward from the start of the last read."""

    def __init__(self, file: BufferedReader) -> None:
        self._file = file
        self._file_bytes = file.seek(0, 2)
        source = self._unpacked()
        self._unpack = source is not file
        magic = _read(source, 4)
        self._encoding = next((name for pattern, name in _ENCODINGS.items() if re.match(pattern, magic)), None)
        self._rewind()

    def read(self, start: int, size: int) -> bytes:
        """Fewer than `size` bytes only at the end."""
        if not self._unpack and not self._encoding:
            self._file.seek(start)
            return self._file.read(size)
        if start < self._held_from:
            self._rewind()
        while True:
            passed = min(start - self._held_from, len(self._held))
            del self._held[:passed]
            self._held_from += passed
            if len(self._held) >= size or (block := next(self._blocks, None)) is None:
                return bytes(memoryview(self._held)[:size])
            self._held += block

    def estimated_size(self) -> int:
        """From how much the first bytes grow. It errs high: one rank alone would check all that lies past it."""
        if not self._unpack and not self._encoding:
            return self._file_bytes
        self._rewind()
        grown = 0
        with suppress(StopIteration, *READ_ERRORS):  # whoever reads up to a fault reports it, with its line
            while self._file.tell() <= _SAMPLE_BYTES and grown < 16 * _SAMPLE_BYTES:
                grown += len(next(self._blocks))
        size = int(1.25 * self._file_bytes * grown / max(self._file.tell(), 1))
        self._rewind()
        return size

    def _unpacked(self) -> BinaryIO:
        self._file.seek(0)
        return self._file if _NOT_BZIP2.match(self._file.peek()) else xopen(self._file, "rb", threads=0)

    def _rewind(self) -> None:
        source = self._unpacked()
        blocks: Iterator[bytes] = iter(lambda: _read(source, _BLOCK_BYTES), b"")
        self._blocks = map(str.encode, codecs.iterdecode(blocks, self._encoding)) if self._encoding else blocks
        self._held, self._held_from = bytearray(), 0


def _read(source: BinaryIO, size: int) -> bytes:
    try:
        return source.read(size)
    except Exception as error:  # each of xopen's decompressors has an error type of its own
        raise OSError(error) from None

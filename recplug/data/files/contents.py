"""The bytes of a text file by position, unpacked, and turned into UTF-8 if they are UTF-16 or UTF-32."""

import bz2
import codecs
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, cast

from isal import igzip, isal_zlib

_BLOCK_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 22
_UNPACKERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": igzip.open,  # over twice as fast as the gzip module
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
# By a byte-order mark, or else by the zeros in the first two characters.
_ENCODINGS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"[^\0]\0[^\0]\0": "utf-16-le",
    rb"\0[^\0]\0[^\0]": "utf-16-be",
}
_GzipError = cast(type[Exception], isal_zlib.error)  # its stub has it for an instance
READ_ERRORS = (OSError, EOFError, _GzipError, lzma.LZMAError, UnicodeError)


class Contents:
    """A file that has to be unpacked or decoded is cheap to read only forward from the start of the last read."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._file_bytes = file.seek(0, 2)
        file.seek(0)
        magic = file.read(16)
        self._unpack = next((unpack for pattern, unpack in _UNPACKERS.items() if re.match(pattern, magic)), None)
        magic = self._from_the_start().read(4)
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

    def _from_the_start(self) -> BinaryIO:
        self._file.seek(0)
        return self._unpack(self._file) if self._unpack else self._file

    def _rewind(self) -> None:
        source = self._from_the_start()
        blocks: Iterator[bytes] = iter(lambda: source.read(_BLOCK_BYTES), b"")
        self._blocks = map(str.encode, codecs.iterdecode(blocks, self._encoding)) if self._encoding else blocks
        self._held, self._held_from = bytearray(), 0

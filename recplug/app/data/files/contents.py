"""Reads a text file's bytes by position, after decompressing them and converting them to UTF-8."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from typing import BinaryIO

from xopen import xopen

from recplug.app.data.files.table import codec_errors

_BLOCK_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 22
# xopen takes any file that starts with "BZh" for bzip2, but the first id of a text file may start so too.
_NOT_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))")


class Contents:
    """Plain UTF-8 is read in place. Any other file is a stream: a read before the last one's start rewinds it.

    Bytes that are not valid in the user's `encoding` come out as invalid UTF-8, so that the caller can name their line.
    """

    def __init__(self, file: BufferedReader, encoding: str | None) -> None:
        self._file, self._file_bytes = file, file.seek(0, 2)
        source = self._decompressed()
        self.sample = _read(source, 1 << 16)  # the first bytes, in the file's own encoding
        self.detected = json.detect_encoding(self.sample)  # UTF-8, UTF-16 or UTF-32
        # Where the user gives only "utf-16", the file tells the byte order.
        self._encoding = encoding if encoding and not self.detected.startswith(encoding) else self.detected
        self._errors = codec_errors(encoding, "surrogateescape") if encoding else "strict"
        self._in_place = source is file and self._encoding.startswith("utf-8")
        self._rewind()

    def read(self, start: int, size: int) -> bytes:
        """Returns fewer than `size` bytes only at the end of the file."""
        if self._in_place:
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
        """Extrapolates from the first megabytes. It errs high, since one rank alone checks all that lies past it."""
        if self._in_place:
            return self._file_bytes
        self._rewind()
        grown = 0
        with suppress(StopIteration, OSError, UnicodeError):  # whoever reads up to a fault reports it, with its line
            while self._file.tell() <= _SAMPLE_BYTES and grown < 16 * _SAMPLE_BYTES:
                grown += len(next(self._blocks))
        size = int(1.25 * self._file_bytes * grown / max(self._file.tell(), 1))
        self._rewind()
        return size

    def _decompressed(self) -> BinaryIO:
        self._file.seek(0)
        return self._file if _NOT_BZIP2.match(self._file.peek()) else xopen(self._file, "rb", threads=0)

    def _rewind(self) -> None:
        source = self._decompressed()
        self._blocks: Iterator[bytes] = iter(lambda: _read(source, _BLOCK_BYTES), b"")
        if not self._encoding.startswith("utf-8"):
            texts = codecs.iterdecode(self._blocks, self._encoding, self._errors)
            self._blocks = (text.encode(errors="surrogatepass") for text in texts)
        self._held, self._held_from = bytearray(), 0


def _read(source: BinaryIO, size: int) -> bytes:
    try:
        return source.read(size)
    except Exception as error:  # each of xopen's decompressors has an error type of its own
        raise OSError(error) from None

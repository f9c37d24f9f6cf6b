"""What a job has to know of all its samples before it trains, in a form that adds up over parts of them."""

import zlib
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest

import numpy as np
from isal import isal_zlib

from recplug.data.samples import Samples


@dataclass(frozen=True)
class Tally:
    count: int = 0
    columns: tuple[tuple[int, int], ...] = ()  # the CRC-32 and the bytes of each
    labels: tuple[tuple[int, ...], ...] = ((), ())  # the first and last sample with weight of label 0, and of label 1

    def with_samples(self, samples: Samples, every_column: bool = False) -> "Tally":
        """The presets' checksums, which runs' folders hold, cover only the labels and ids."""
        arrays = samples.arrays() if every_column else samples.labels_and_ids()
        before = self.columns or [(0, 0)] * len(arrays)
        columns = tuple(
            (zlib.crc32(np.ascontiguousarray(array).data, crc), size + array.nbytes)
            for array, (crc, size) in zip(arrays, before, strict=True)
        )
        counted = True if samples.weights is None else samples.weights > 0
        rows = tuple(_ends(np.flatnonzero((samples.labels == label) & counted)) for label in (0, 1))
        return self._followed_by(len(samples), columns, rows)

    def __add__(self, later: "Tally") -> "Tally":
        pairs = zip_longest(self.columns, later.columns, fillvalue=(0, 0))
        return self._followed_by(later.count, tuple(_joined(*pair) for pair in pairs), later.labels)

    def _followed_by(
        self, count: int, columns: tuple[tuple[int, int], ...], labels: tuple[tuple[int, ...], ...]
    ) -> "Tally":
        pairs = zip(self.labels, labels, strict=True)
        rows = tuple(_ends([*own, *(self.count + row for row in later)]) for own, later in pairs)
        return Tally(self.count + count, columns, rows)

    @property
    def checksum(self) -> str:
        """Tells these samples from others, wherever and however their files are stored. A run's folder keeps it."""
        return f"{self.count}, with checksum {reduce(_joined, self.columns, (0, 0))[0]:08x}"

    def labels_in(self, rows: range) -> list[int]:
        """`rows` has to start or end where the samples do."""
        return [label for label, ends in enumerate(self.labels) if any(row in rows for row in ends)]


def _ends(rows: list[int] | np.ndarray) -> tuple[int, ...]:
    return (int(rows[0]), int(rows[-1])) if len(rows) else ()


def _joined(first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int]:
    """The CRC-32 and size of two runs of bytes end to end."""
    return isal_zlib.crc32_combine(first[0], *second), first[1] + second[1]

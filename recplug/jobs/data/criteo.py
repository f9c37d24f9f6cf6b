"""Criteo's click logs: a label, 13 counts and 26 ids a row, oldest first."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np

from recplug.jobs.data.delimited import DelimitedFile
from recplug.jobs.data.hashing import hash_ids
from recplug.jobs.data.samples import Bags, Dataset, Samples

_COUNTS = [f"I{number}" for number in range(1, 14)]
_IDS = [f"C{number}" for number in range(1, 27)]


def criteo_tables(hash_rows: Sequence[int]) -> dict[str, int]:
    """`hash_rows` has one size for all tables, or one for each."""
    return dict(zip(_IDS, cycle(hash_rows)))


def read_criteo(path: Path, hash_rows: Sequence[int]) -> Dataset:
    tables = criteo_tables(hash_rows)
    file = DelimitedFile(path, separators=("\t", ","))
    labels, dense = [], []
    ids: dict[str, list[np.ndarray]] = {name: [] for name in _IDS}
    for rows in file.read(["label", *_COUNTS, *_IDS]):
        clicks = rows.numbers("label")
        rows.require((clicks == 0) | (clicks == 1), "label", "0 or 1")
        labels.append(clicks.astype(np.float32))
        counts = np.column_stack([rows.numbers(name, empty=b"0") for name in _COUNTS])
        dense.append((np.sign(counts) * np.log1p(np.abs(counts))).astype(np.float32))
        for name in _IDS:
            # An empty cell hashes to a row like any other id: that a value is missing is itself a signal.
            ids[name].append(hash_ids(rows.cells[name], tables[name]))

    sparse = {name: Bags(np.concatenate(ids.pop(name))) for name in _IDS}
    samples = Samples(np.concatenate(labels), np.concatenate(dense), sparse)
    description = f"{len(samples):,} Criteo rows from {path}"
    return Dataset(samples, tables, description, file.notes)

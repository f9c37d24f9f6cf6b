"""Data for tests: small made-up files in the published formats, and the real files where they are at hand."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from recplug.app.data.config import Data
from recplug.app.data.files import parquet, text
from recplug.app.data.sources import load_dataset

CHECKOUT = Path(__file__).parents[3]
CONFIGS = CHECKOUT / "configs"
CRITEO_HEADER = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


def real_data(name):
    path = Path(folder := os.environ.get("RECPLUG_DATA", ""), name)
    if not (folder and path.exists()):
        pytest.skip(f"needs real data: set RECPLUG_DATA to a folder that holds {name}")
    return path


def criteo_rows(count):
    """Rows of text cells, some of them empty."""
    rng = np.random.default_rng(0)
    return [
        [
            str(row % 2),
            *(str(value) if value % 5 else "" for value in rng.integers(-2, 300, 13)),
            *(f"{value * 7919:08x}" if value else "" for value in rng.integers(0, 9, 26)),
        ]
        for row in range(count)
    ]


def write_rows(path, rows, separator="\t", newline="\n", encoding="utf-8"):
    path.write_bytes("".join(separator.join(map(str, row)) + newline for row in rows).encode(encoding))
    return path


def write_ratings_folder(folder, count=200):
    """MovieTweetings' format. Even movies are liked."""
    folder.mkdir(exist_ok=True)
    ratings = [(row % 13, row % 10, 3 if row % 2 else 9, 1000 + row) for row in range(count)]
    movies = [(movie, f"Film {movie} ({1990 + movie})", ["Drama", "Drama|War", ""][movie % 3]) for movie in range(10)]
    write_rows(folder / "ratings.dat", ratings, "::")
    write_rows(folder / "movies.dat", movies, "::")
    return folder


def load(source, path=None, **keys):
    return load_dataset(Data(source=source, path=path, **keys))


def as_lists(bags):
    lengths = np.ones(len(bags.ids), int) if bags.lengths is None else bags.lengths
    return [bag.tolist() for bag in np.split(bags.ids, np.cumsum(lengths))[:-1]]


def features(dataset):
    samples = dataset.in_memory().samples
    return samples.dense.tolist(), {name: as_lists(bags) for name, bags in samples.sparse.items()}


def content(dataset):
    return dataset.in_memory().samples.labels[:, 0].tolist(), features(dataset)


def row_of(text, rows=100_000):
    """The table row of an id, from FNV-1a's definition."""
    state = 0xCBF29CE484222325
    for byte in str(text).encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return (state ^ state >> 32) % rows


@contextmanager
def small_blocks():
    """So that a file of a few kilobytes has many parts of several blocks."""
    with patch.multiple(text, _BLOCK_BYTES=256, _PART_BYTES=700), patch.multiple(parquet, _BLOCK_ROWS=7, _PART_ROWS=20):
        yield

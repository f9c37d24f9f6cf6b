"""A made-up click log with skewed ids, multi-hot features and a signal to learn."""

import os

import numpy as np

from recplug.data.dataset import InMemory
from recplug.data.samples import Samples, SparseColumn
from recplug.errors import ConfigError

# name: (rows of the table, longest bag or None for one id a sample)
_FEATURES = {
    "user": (50_000, None),
    "item": (20_000, None),
    "site": (2_000, None),
    "category": (200, None),
    "region": (50, None),
    "tags": (5_000, 6),
    "history": (20_000, 16),
}
_DENSE_FEATURES = 4
ZIPF_EXPONENT = 1.1
_TASTE_DIM = 4
_LEAST_SAMPLE_BYTES = 150  # while they are drawn


def draw_zipf(rng: np.random.Generator, popular_first: np.ndarray, count: int) -> np.ndarray:
    odds = np.arange(1, len(popular_first) + 1) ** -ZIPF_EXPONENT
    return rng.choice(popular_first, count, p=odds / odds.sum())


def make_clicks(count: int) -> InMemory:
    """The same log on every rank and run: `train.seed` varies the training, not the data."""
    if count * _LEAST_SAMPLE_BYTES > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ConfigError(f"data.samples is {count:,}, and this machine's memory cannot hold so many; use fewer")
    rng = np.random.default_rng(0)
    # Drawn before the samples, so that logs of any length follow one hidden model.
    popular_first = {name: rng.permutation(rows).astype(np.int32) for name, (rows, _) in _FEATURES.items()}
    appeal = {name: rng.normal(0, 0.5, rows) for name, (rows, _) in _FEATURES.items()}
    taste = {name: rng.normal(0, 0.6, (_FEATURES[name][0], _TASTE_DIM)) for name in ("user", "category")}
    dense_weights = rng.normal(0, 0.3, _DENSE_FEATURES)

    dense = rng.standard_normal((count, _DENSE_FEATURES), dtype=np.float32)
    logits = (dense * dense_weights).sum(axis=1)
    sparse = {}
    for name, (_, longest_bag) in _FEATURES.items():
        lengths = np.ones(count, np.int32) if longest_bag is None else rng.integers(0, longest_bag + 1, count, np.int32)
        ids = draw_zipf(rng, popular_first[name], lengths.sum())
        sparse[name] = SparseColumn(ids, None if longest_bag is None else lengths)
        bag_sums = np.bincount(np.repeat(np.arange(count), lengths), appeal[name][ids], minlength=count)
        logits += bag_sums / np.sqrt(np.maximum(lengths, 1))
    logits += (taste["user"][sparse["user"].ids] * taste["category"][sparse["category"].ids]).sum(axis=1)
    logits -= logits.mean() + 1.5  # about one click in four
    labels = (rng.logistic(size=count) < logits).astype(np.float32)

    table_rows = {name: rows for name, (rows, _) in _FEATURES.items()}
    description = f"{count:,} synthetic samples, made up by recplug; scores on them say nothing about real data"
    return InMemory(Samples(labels, dense, sparse), table_rows, description)

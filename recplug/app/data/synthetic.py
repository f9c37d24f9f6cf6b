"""A made-up click log with skewed ids, multi-hot features and a signal to learn."""

import os
from dataclasses import replace

import numpy as np

from recplug.app.data.config import Data
from recplug.app.data.dataset import InMemory, Samples, SparseColumn
from recplug.errors import ConfigError, quote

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
_CRITEO_DENSE_FEATURES = 13
_ROW_BYTES = 40  # while one table's ids are drawn


def make_clicks(config: Data, group_by: str | None = None) -> InMemory:
    """The same log on every rank and run: `train.seed` varies the training, not the data."""
    clicks = _bag_clicks(config) if config.bag_sizes else _mixed_clicks(config.samples)
    if group_by is None:
        return clicks
    single = {name: bags.ids for name, bags in clicks.samples.sparse.items() if bags.lengths is None}
    if group_by not in single:
        raise ConfigError(f"metrics.group_by: {quote(group_by)} is not among the features of one id, {list(single)}")
    return replace(clicks, samples=replace(clicks.samples, groups=single[group_by].astype(np.int64)))


def draw_zipf(rng: np.random.Generator, popular_first: np.ndarray, count: int) -> np.ndarray:
    odds = np.arange(1, len(popular_first) + 1) ** -ZIPF_EXPONENT
    return rng.choice(popular_first, count, p=odds / odds.sum())


def _mixed_clicks(count: int) -> InMemory:
    if count * _LEAST_SAMPLE_BYTES > _memory_bytes():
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
    labels = (rng.logistic(size=count) < logits).astype(np.float32)[:, None]

    table_rows = {name: rows for name, (rows, _) in _FEATURES.items()}
    return InMemory(Samples(labels, dense, sparse), table_rows, _description(count))


def _bag_clicks(config: Data) -> InMemory:
    """A log of Criteo's shape, in which all of a table's bags have one size."""
    count, sizes, table_rows = config.samples, config.bag_sizes or (), config.bag_tables
    drawing = _ROW_BYTES * max(table_rows.values()) + 24 * count * max(sizes)
    if drawing + count * (4 * sum(sizes) + _LEAST_SAMPLE_BYTES) > _memory_bytes():
        raise ConfigError(
            f"this machine's memory cannot hold {count:,} samples of {sum(sizes):,} ids, drawn from up to "
            f"{max(table_rows.values()):,} rows; lower data.samples or data.hash_rows"
        )
    rng = np.random.default_rng(0)
    dense_weights = rng.normal(0, 0.2, _CRITEO_DENSE_FEATURES)
    dense = rng.standard_normal((count, _CRITEO_DENSE_FEATURES), dtype=np.float32)
    logits, sparse = (dense * dense_weights).sum(axis=1), {}
    for number, ((name, rows), size) in enumerate(zip(table_rows.items(), sizes, strict=True)):
        own = np.random.default_rng((1, number))  # so that logs of any length follow one hidden model
        popular_first, appeal = own.permutation(rows).astype(np.int32), own.normal(0, 1.3 / len(sizes) ** 0.5, rows)
        ids = draw_zipf(own, popular_first, count * size)
        sparse[name] = SparseColumn(ids, None if size == 1 else np.full(count, size, np.int32))
        logits += appeal[ids].reshape(count, size).sum(axis=1) / size**0.5
    labels = (rng.logistic(size=count) < logits - logits.mean() - 1.5).astype(np.float32)[:, None]
    return InMemory(Samples(labels, dense, sparse), table_rows, _description(count))


def _description(count: int) -> str:
    return f"{count:,} synthetic samples, made up by recplug; scores on them say nothing about real data"


def _memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

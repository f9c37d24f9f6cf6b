"""Turns a file's columns into labels, weights, dense features and hashed ids, as the `data:` block says."""

from itertools import cycle

import numpy as np

from recplug.app.data.config import CRITEO_TABLES, BagColumn, Data, DenseColumn, IdColumn
from recplug.app.data.dataset import Samples, SparseColumn
from recplug.app.data.files.table import ReadOptions, RowBlock
from recplug.app.data.ids import bags_of_ids, hash_ids, single_ids

_FLOAT32_MAX = np.finfo(np.float32).max


class ColumnMapping:
    def __init__(self, config: Data, labelled: bool = True) -> None:
        """Unless `labelled`, it reads only the model's inputs, and every label is 0."""
        config = with_preset_columns(config)
        self._config = config = config if labelled else config.model_copy(update={"weight": None, "twa": {}})
        assert config.label is not None
        self._label, self.labelled = config.label, labelled
        self._twa = {name: entry.column or name for name, entry in config.twa.items()}
        sizes = zip(config.tables.items(), cycle(config.hash_rows))
        self.table_rows = {name: entry.rows or size for (name, entry), size in sizes}
        targets = filter(None, (self._label, config.weight) if labelled else ())
        numeric = (*targets, *config.dense, *self._twa.values())
        names = dict.fromkeys((*numeric, *(entry.column or name for name, entry in config.tables.items())))
        self.options = ReadOptions(
            tuple(names), numeric, config.columns, config.separator, config.decimal, config.encoding, self._label
        )

    def samples(self, rows: RowBlock) -> Samples:
        """Raises an InputError for a bad cell, and counts what it fills in under `rows.notes`."""
        sparse = {name: self._bags(rows, name, entry) for name, entry in self._config.tables.items()}
        twa = {name: rows.numbers(column, missing=True) for name, column in self._twa.items()}
        return Samples(self._labels(rows), self._dense(rows), sparse, self._weights(rows), twa)

    def _labels(self, rows: RowBlock) -> np.ndarray:
        if not self.labelled:
            return np.zeros(len(rows), np.float32)
        values = rows.numbers(self._label)
        if self._config.label_threshold is not None:
            return (values >= self._config.label_threshold).astype(np.float32)
        fix = "; set data.label_threshold for another scale" if self._config.source == "files" else ""
        rows.require((values == 0) | (values == 1), self._label, f"0 or 1{fix}")
        return np.abs(values, dtype=np.float32)  # -0.0 is 0

    def _weights(self, rows: RowBlock) -> np.ndarray | None:
        if self._config.weight is None:
            return None
        values = rows.numbers(self._config.weight)
        rows.require((values >= 0) & (values <= _FLOAT32_MAX), self._config.weight, "a weight of 0 or more")
        return values.astype(np.float32)

    def _dense(self, rows: RowBlock) -> np.ndarray:
        """DLRM needs a dense feature, so a table that has none gets a column of zeros."""
        dense = np.zeros((max(len(self._config.dense), 1), len(rows)), np.float32)
        for index, (column, entry) in enumerate(self._config.dense.items()):
            values = rows.numbers(column, missing=True)
            np.copyto(values, 0, where=np.isnan(values))
            if entry.transform == "log1p":
                values = np.copysign(np.log1p(np.abs(values)), values)
            else:
                rows.require(np.abs(values) <= _FLOAT32_MAX, column, "a number that fits float32")
            dense[index] = values
        return np.ascontiguousarray(dense.T)

    def _bags(self, rows: RowBlock, name: str, entry: IdColumn) -> SparseColumn:
        column, modulus = entry.column or name, None if entry.managed else self.table_rows[name]
        if not isinstance(entry, BagColumn):
            # An empty cell hashes to a row like any other id: that a value is missing is itself a signal.
            return SparseColumn(hash_ids(single_ids(rows, column, self._config.verbatim), modulus))
        ids, lengths = bags_of_ids(rows, column, entry.separator, self._config.verbatim)
        return SparseColumn(hash_ids(ids, modulus), lengths)


def with_preset_columns(config: Data) -> Data:
    """Criteo's click logs have a label, 13 counts and 26 ids a row."""
    if config.source != "criteo":
        return config
    dense = {f"I{number}": DenseColumn() for number in range(1, 14)}
    ids = {name: config.ids.get(name, IdColumn()) for name in CRITEO_TABLES}
    columns = config.columns or ("label", *dense, *ids)
    return config.model_copy(update={"label": "label", "dense": dense, "ids": ids, "columns": columns})

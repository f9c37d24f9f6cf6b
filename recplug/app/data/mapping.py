"""Turns a file's columns into labels, weights, dense features and hashed ids, as the `data:` block says."""

from itertools import cycle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recplug.app.data.config import CRITEO_TABLES, BagColumn, Data, DenseColumn, IdColumn, LabelColumn
from recplug.app.data.dataset import Samples, SparseColumn
from recplug.app.data.files.table import ReadOptions, RowBlock, to_mask
from recplug.app.data.ids import as_ids, bags_of_ids, group_hashes, hash_ids, single_ids

_FLOAT32_MAX = np.finfo(np.float32).max
_EMPTY = ("", "NA", "NaN", "nan", "null", "NULL", "\\N", "<NA>")  # as programs write it. `none` may well be an event


class ColumnMapping:
    def __init__(self, config: Data, labelled: bool = True, group_by: str | None = None) -> None:
        """Unless `labelled`, it reads only the model's inputs, and every label is 0. `group_by` is `metrics`' key."""
        config = with_preset_columns(config)
        self._config = config = config if labelled else config.model_copy(update={"weight": None, "twa": {}})
        self.labelled = labelled
        self._group = group_by and (config.ids.get(group_by, IdColumn()).column or group_by)
        self._twa = {name: entry.column or name for name, entry in config.twa.items()}
        sizes = zip(config.tables.items(), cycle(config.hash_rows))
        self.table_rows = {name: entry.rows or size for (name, entry), size in sizes}
        self._moduli: dict[str, int | None] = {**self.table_rows, **dict.fromkeys(config.managed)}
        labels = [entry.column or name for name, entry in config.label.items()]
        flags = [entry.column or name for name, entry in config.label.items() if not entry.positive]
        targets = filter(None, (*flags, config.weight) if labelled else ())
        numeric = (*targets, *config.dense, *self._twa.values())
        ids = (entry.column or name for name, entry in config.features.items())
        names = dict.fromkeys(filter(None, (*numeric, *(labels if labelled else ()), *ids, self._group)))
        # The reader can tell whether rows without a header lack their label only if that is one column of numbers.
        label = labels[0] if len(labels) == len(flags) == 1 else None
        self.options = ReadOptions(
            tuple(names), numeric, config.columns, config.separator, config.decimal, config.encoding, label
        )

    def samples(self, rows: RowBlock) -> Samples:
        """Raises an InputError for a bad cell, and counts what it fills in under `rows.notes`."""
        sparse = {name: self._bags(rows, name, entry) for name, entry in self._config.features.items()}
        twa = {name: rows.numbers(column, missing=True) for name, column in self._twa.items()}
        groups = group_hashes(single_ids(rows, self._group, self._config.verbatim)) if self._group else None
        return Samples(self._labels(rows), self._dense(rows), sparse, self._weights(rows), twa, groups)

    def _labels(self, rows: RowBlock) -> np.ndarray:
        """With one label an empty cell is refused, since it would leave its sample no task at all."""
        labels = np.zeros((len(rows), len(self._config.label)), np.float32)
        for index, (name, entry) in enumerate(self._config.label.items() if self.labelled else ()):
            column, may_be_empty = entry.column or name, labels.shape[1] > 1
            if entry.positive:
                is_one, is_empty = self._events(rows, column, entry.positive, may_be_empty)
            else:
                is_one, is_empty = self._flags(rows, column, may_be_empty)
            labels[:, index] = np.where(is_empty, np.nan, is_one)
            rows.notes[f"rows with no value for {name}, left out of that task"] += int(is_empty.sum())
        return labels

    def _events(
        self, rows: RowBlock, column: str, positive: tuple[str, ...], may_be_empty: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which cells are among the `positive` values, and which are empty. Both are spelled as ids, so 2.0 is 2."""
        verbatim = self._config.verbatim
        cells, empty = single_ids(rows, column, verbatim), [each for each in _EMPTY if each not in positive]
        is_empty = to_mask(cells.is_null()) | to_mask(pc.is_in(cells, pa.array(empty)))
        rows.require(~is_empty | may_be_empty, column, "a value")
        in_config = RowBlock(Path("data.label"), {}, np.arange(len(positive)) + 1, 0, 0, "row")
        wanted = as_ids(in_config, "positive", pa.array(positive), verbatim)
        is_one = to_mask(pc.is_in(cells, wanted))
        if not verbatim:
            is_alike = to_mask(pc.is_in(pc.utf8_lower(cells), pc.utf8_lower(wanted)))
            fix = "add this spelling if it counts as 1, or else set data.verbatim"
            rows.require(is_one | ~is_alike, column, f"the case of `positive: {list(positive)}`; {fix}")
        return is_one, is_empty

    def _flags(self, rows: RowBlock, column: str, may_be_empty: bool) -> tuple[np.ndarray, np.ndarray]:
        """Which cells of a column of numbers count as 1, and which are empty."""
        by_values = by_threshold = ""
        if self._config.source == "files":
            by_values = f"; to name the values that count as 1, write `label: {{{column}: {{positive: [VALUE]}}}}`"
            by_threshold = "; set data.label_threshold for another scale"
        values = rows.numbers(column, may_be_empty, by_values)
        if self._config.label_threshold is not None:
            return values >= self._config.label_threshold, np.isnan(values)
        rows.require((values == 0) | (values == 1) | np.isnan(values), column, f"0 or 1{by_threshold}{by_values}")
        return values == 1, np.isnan(values)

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
        column, modulus = entry.column or name, self._moduli[entry.table or name]
        if not isinstance(entry, BagColumn):
            # An empty cell hashes to a row like any other id: that a value is missing is itself a signal.
            return SparseColumn(hash_ids(single_ids(rows, column, self._config.verbatim), modulus))
        ids, lengths = bags_of_ids(rows, column, entry.separator, self._config.verbatim, entry.last)
        return SparseColumn(hash_ids(ids, modulus), lengths)


def with_preset_columns(config: Data) -> Data:
    """Criteo's click logs have a label, 13 counts and 26 ids a row."""
    if config.source != "criteo":
        return config
    dense = {f"I{number}": DenseColumn() for number in range(1, 14)}
    ids = {name: config.ids.get(name, IdColumn()) for name in CRITEO_TABLES}
    columns = config.columns or ("label", *dense, *ids)
    return config.model_copy(update={"label": {"label": LabelColumn()}, "dense": dense, "ids": ids, "columns": columns})

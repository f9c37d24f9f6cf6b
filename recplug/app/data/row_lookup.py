"""From ids to the rows of an export's table, by the reader's own rules. It imports no torch."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from safetensors import SafetensorError, safe_open

from recplug.app.data.features import MANAGED_FILE, VOCABULARY_FILE, Features, read_export_json, read_features
from recplug.app.data.files.table import RowBlock, to_mask, trimmed
from recplug.app.data.ids import as_ids, hash_ids
from recplug.errors import ConfigError, InputError, did_you_mean, quote

_NO_ROW = -1
_Finder = Callable[[pa.Array], np.ndarray]  # from ids as text to their rows


def row_lookup(export: str | os.PathLike[str], table: str) -> Callable[[Iterable[Any]], np.ndarray]:
    """The function from ids to their rows in an exported model's table. It needs neither torch nor TorchRec.

    The rows are those that training gave the ids, whether the table hashes them, manages them or has a vocabulary.
    So `260`, `"260"` and `260.0` are one id, unless `data.verbatim` keeps the text `"260.0"` apart.

    Args:
        export: The folder that `recplug export` wrote. It is read once, here.
        table: A table's name, as under `tables` in the export's features.json.

    Returns:
        A function that takes a list or an array of ids, and gives an int64 array with the row of each. An id that has
        no row gets -1, which the exported program takes for absent. For a multi-hot table, pass the bags' items.

    Raises:
        ConfigError: If the export has no such table, or is of synthetic samples, which have no ids.
        InputError: If the folder is not an export. The function raises it for a value that the reader would refuse,
            such as a float that has lost digits.

    Example:
        def movie_inputs(export):
            rows_of = recplug.row_lookup(export, "movie")
            assert len(set(rows_of([260, "260", 260.0]))) == 1
            return torch.from_numpy(rows_of(["0111161", "0068646"]))
    """
    features = read_features(folder := Path(export))
    if table not in features.tables:
        raise ConfigError(f"{folder} has no table {quote(table)}; {did_you_mean(str(table), features.tables)}")
    find = _finder(folder, table, features)
    empty_is_an_id = features.source != "ratings" and not features.tables[table].multi_hot

    def rows_of(ids: Iterable[Any]) -> np.ndarray:
        parts = _by_type(ids, table)
        rows = np.empty(sum(len(places) for places, _ in parts), np.int64)
        for places, cells in parts:
            block = RowBlock(Path("the ids"), {}, places + 1, 0, 0, "row", features.decimal or "plain")
            text = as_ids(block, table, cells, features.verbatim)
            rows[places] = np.where(to_mask(pc.not_equal(text, "")) | empty_is_an_id, find(text), _NO_ROW)
        return rows

    return rows_of


def _by_type(ids: Iterable[Any], table: str) -> list[tuple[np.ndarray, pa.Array]]:
    """The places and values of each type, as the reader's cells. In one array, a float would round the integers."""
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise InputError(f"expected a list of ids for table {table!r}, not {quote(ids)}; for one id, pass [id]")
    if isinstance(ids, pa.Array | pa.ChunkedArray):
        is_number = pa.types.is_floating(ids.type)  # whose width says how many digits it can have lost
        ids = ids.to_numpy(zero_copy_only=False) if is_number else ids.to_pylist()
    values = list(np.asarray(ids) if hasattr(ids, "__array__") else ids)
    places, parts = defaultdict(list), []
    for place, value in enumerate(values):
        places[type(value)].append(place)
    for kind, own in places.items():
        try:
            cells = pa.array([str(values[place]) if kind is int else values[place] for place in own])
        except (pa.ArrowException, ValueError, TypeError):
            cells = None
        if cells is None or pa.types.is_nested(cells.type):
            raise InputError(f"table {table!r} takes a flat list of text or numbers, not {quote(values[own[0]])}")
        if cells.type == pa.string():
            cells = trimmed(cells).fill_null("")
        elif cells.type == pa.binary():
            try:
                cells = pc.ascii_trim_whitespace(cells.cast(pa.string()))
            except pa.ArrowInvalid:
                raise InputError(f"an id for table {table!r} is bytes that are not UTF-8; decode them first") from None
        parts.append((np.array(own), cells))
    return parts


def _finder(folder: Path, table: str, features: Features) -> _Finder:
    feature = features.tables[table]
    if feature.lookup == "row":
        raise ConfigError(f"{folder} is a model of synthetic samples, which have rows and no ids")
    if feature.lookup == "hash":
        return lambda ids: hash_ids(ids, feature.rows)
    if feature.lookup == "managed":
        return _managed_finder(folder / MANAGED_FILE, feature.table or table)
    known = {name: row for row, name in enumerate(read_export_json(folder / VOCABULARY_FILE)["ids"][table])}
    return lambda ids: np.array([known.get(name, _NO_ROW) for name in ids.to_pylist()], np.int64)


def _managed_finder(path: Path, table: str) -> _Finder:
    try:
        with safe_open(path, "numpy") as file:
            # With one more entry, for the hashes that sort after all others.
            hashes = np.append(file.get_tensor(f"{table}.hashes"), np.iinfo(np.int64).max)
            rows = np.append(file.get_tensor(f"{table}.rows"), _NO_ROW)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from None

    def find(ids: pa.Array) -> np.ndarray:
        places = np.searchsorted(hashes, wanted := hash_ids(ids, None))
        return np.where(hashes[places] == wanted, rows[places], _NO_ROW)

    return find

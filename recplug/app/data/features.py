"""An export's features.json: how a sample's values become the program's inputs. docs/jobs.md describes every key."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from recplug.app.data.config import BagColumn, Data
from recplug.app.data.dataset import Vocabulary
from recplug.app.data.mapping import ColumnMapping, with_preset_columns
from recplug.app.data.ratings import ratings_table_rows
from recplug.app.data.synthetic import make_clicks
from recplug.errors import InputError

FEATURES_FILE = "features.json"
VOCABULARY_FILE = "vocabulary.json"
MANAGED_FILE = "managed.safetensors"

_VERSION = 2  # version 1 also had weights.safetensors and all rows of a managed table, and lacks the keys with defaults
_FORMAT = {"format": "recplug export", "format_version": _VERSION}
_HASH_RULE = {
    "name": "fnv1a64-folded",
    "rule": "h = 0xcbf29ce484222325; for each byte of the id's UTF-8 text: h = (h ^ byte) * 0x100000001b3 mod 2**64; "
    "then h ^= h >> 32. A hashed table's row is h mod rows. A managed table lists h as a signed 64-bit integer.",
}
_RATINGS_COLUMNS = {"user": "userId", "movie": "movieId", "genres": "genres"}


@dataclass(frozen=True)
class DenseFeature:
    column: str
    transform: Literal["log1p", "raw", "year"]


@dataclass(frozen=True)
class SparseFeature:
    column: str
    rows: int
    lookup: Literal["hash", "managed", "vocabulary", "row"]
    multi_hot: bool
    separator: str | None = None
    pooling: Literal["sum", "mean"] = "sum"
    last: int | None = None
    table: str | None = None  # the feature whose table it reads, if it has none of its own


@dataclass(frozen=True)
class Features:
    source: str
    verbatim: bool
    decimal: Literal[".", ","] | None
    dense: list[DenseFeature]
    tables: dict[str, SparseFeature]

    @property
    def own_tables(self) -> list[str]:
        return [name for name, feature in self.tables.items() if not feature.table]


def features_of(config: Data, vocabulary: Vocabulary | None) -> Features:
    """It reads no data. `ratings` need their vocabulary."""
    config = with_preset_columns(config)
    kinds: dict[str, Any] = {name: "managed" if entry.managed else "hash" for name, entry in config.tables.items()}
    if config.source == "synthetic":
        dense, tables = _synthetic(config)
    elif vocabulary:
        dense = [DenseFeature("year", "year")]
        tables = {
            name: SparseFeature(_RATINGS_COLUMNS[name], rows, kinds.get(name, "vocabulary"), name == "genres")
            for name, rows in ratings_table_rows(config, vocabulary).items()
        }
    else:
        dense, tables = [DenseFeature(name, entry.transform) for name, entry in config.dense.items()], {}
        table_rows = ColumnMapping(config).table_rows
        for name, entry in config.features.items():
            table, is_bag = entry.table or name, isinstance(entry, BagColumn)
            settings = entry.model_dump(include={"separator", "pooling", "last", "table"})
            tables[name] = SparseFeature(entry.column or name, table_rows[table], kinds[table], is_bag, **settings)
    return Features(config.source, config.verbatim, config.decimal, dense, tables)


def _synthetic(config: Data) -> tuple[list[DenseFeature], dict[str, SparseFeature]]:
    """One sample shows the columns."""
    dataset = make_clicks(config.model_copy(update={"samples": 1, "hash_rows": (1,)}))
    dense = [DenseFeature(f"I{index + 1}", "raw") for index in range(dataset.samples.dense.shape[1])]
    return dense, {
        name: SparseFeature(name, rows, "row", dataset.samples.sparse[name].lengths is not None)
        for name, rows in (config.bag_tables or dataset.table_rows).items()
    }


def write_features(folder: Path, features: Features, more: dict[str, Any]) -> None:
    """It comes last, and lists the folder's other files."""
    files = sorted(path.name for path in folder.iterdir())
    content = {**_FORMAT, **more, "files": files, **asdict(features), "hash": _HASH_RULE}
    (folder / FEATURES_FILE).write_text(json.dumps(content, indent=2) + "\n")


def write_vocabulary(folder: Path, vocabulary: Vocabulary) -> None:
    movies = {name: movie._asdict() for name, movie in vocabulary.movies.items()}
    (folder / VOCABULARY_FILE).write_text(json.dumps({**_FORMAT, "ids": vocabulary.ids, "movies": movies}) + "\n")


def read_export_json(path: Path) -> dict[str, Any]:
    try:
        content = dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise InputError(f"{path.parent} is not an export: cannot read {path.name}: {error.strerror}") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if content.get("format") != _FORMAT["format"]:
        raise InputError(f"{path.parent} is not an export: `recplug export` did not write its {path.name}")
    if (version := content.get("format_version")) not in range(1, _VERSION + 1):
        raise InputError(f"{path} has format version {version}, and this recplug reads 1 to {_VERSION}")
    return content


def read_features(folder: Path) -> Features:
    content = read_export_json(folder / FEATURES_FILE)
    try:
        dense = [DenseFeature(**entry) for entry in content["dense"]]
        tables = {name: SparseFeature(**entry) for name, entry in content["tables"].items()}
        return Features(content["source"], content["verbatim"], content["decimal"], dense, tables)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / FEATURES_FILE} is damaged: {error!r}") from None

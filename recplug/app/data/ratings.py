"""Ratings and movies, as MovieTweetings and MovieLens publish them."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recplug.app.data.config import Data
from recplug.app.data.dataset import InMemory, Movie, Samples, SampleStats, SparseColumn, Vocabulary, file_key
from recplug.app.data.files.reader import Notes, Reader
from recplug.app.data.files.table import Doubts, ReadOptions, RowBlock, check_doubts, to_mask
from recplug.app.data.ids import group_hashes, hash_ids, single_ids
from recplug.errors import InputError

_RATINGS = ("userId", "movieId", "rating", "timestamp")
_MOVIES = ("movieId", "title", "genres")
_TABLES = ("user", "movie", "genres")
_YEAR_IN_TITLE = re.compile(r"\(([0-9]{4})\)")
_NO_GENRE = ("", "(no genres listed)")
_UNLISTED = "rated movies not listed, and kept with no genre or year"


class RatingsMapping:
    """Turns ratings into samples, as a `ColumnMapping` does a log's rows. An id that has no row is an empty bag.

    The label is whether a user likes a movie. No feature is derived from a rating, so none can leak a held-out label.
    """

    def __init__(
        self, config: Data, vocabulary: Vocabulary, labelled: bool = True, group_by: str | None = None
    ) -> None:
        self._group_by = group_by
        self._config, self._vocabulary, self.labelled = config, vocabulary, labelled
        self.table_rows = ratings_table_rows(config, vocabulary)
        self.options = _options(config, _RATINGS[:3] if labelled else _RATINGS[:2])
        self._known = {name: pa.array(ids, pa.string()) for name, ids in vocabulary.ids.items()}
        self._listed = pa.array(vocabulary.movies, pa.string())
        movies = [*vocabulary.movies.values(), Movie()]  # the last stands for any that is not listed
        # Scaled by constants, so that no statistic of the held-out ratings reaches training.
        self._years = np.array([(0, 1) if m.year is None else ((m.year - 2000) / 20, 0) for m in movies], np.float32)
        names = self._bags("genres", pa.array([name for each in movies for name in each.genres], pa.string()))
        owners = np.repeat(np.arange(len(movies)), [len(each.genres) for each in movies])
        self._genres = SparseColumn(names.ids, np.bincount(owners, names.lengths, len(movies)).astype(np.int32))

    def samples(self, rows: RowBlock) -> Samples:
        users, movies = (_ids(rows, column, self._config.verbatim) for column in _RATINGS[:2])
        stars = _stars(rows, self._config) if self.labelled else None
        return self.encode(users, movies, stars, rows.notes)

    def encode(self, users: pa.Array, movies: pa.Array, stars: np.ndarray | None, notes: Counter[str]) -> Samples:
        places = pc.index_in(movies, self._listed)
        notes["rows whose movie is not listed, and has no genre or year"] += places.null_count
        places = places.fill_null(len(self._listed)).to_numpy()
        sparse = {"user": self._bags("user", users), "movie": self._bags("movie", movies)}
        for name, bags in sparse.items():
            notes[f"rows whose {name} the run has never seen, and leaves out"] += len(places) - len(bags.ids)
        labels = np.zeros(len(places)) if stars is None else stars >= self._vocabulary.positive_rating
        groups = group_hashes({"user": users, "movie": movies}[self._group_by]) if self._group_by else None
        sparse["genres"] = self._genres.take(places)
        return Samples(labels.astype(np.float32)[:, None], self._years[places], sparse, groups=groups)

    def _bags(self, table: str, ids: pa.Array) -> SparseColumn:
        if entry := self._config.tables.get(table):
            return SparseColumn(hash_ids(ids, None if entry.managed else entry.rows), np.ones(len(ids), np.int32))
        rows = pc.index_in(ids, self._known[table])
        return SparseColumn(np.array(rows.drop_null()), to_mask(rows.is_valid()).astype(np.int32))


def ratings_table_rows(config: Data, vocabulary: Vocabulary) -> dict[str, int]:
    rows = vocabulary.table_rows | {name: entry.rows for name, entry in config.tables.items() if entry.rows}
    return {name: rows[name] for name in _TABLES}


def read_ratings(
    folder: Path, config: Data, earlier: Vocabulary | None = None, group_by: str | None = None
) -> InMemory:
    """All of a folder's ratings, in order of time. Their ids are appended to an `earlier` run's vocabulary."""
    ratings_file, movies_file = _find(folder, "ratings"), _find(folder, "movies")
    earlier, notes = earlier or Vocabulary(), Notes()
    blocks = [
        (*(_ids(rows, name, config.verbatim) for name in _RATINGS[:2]), _stars(rows, config), rows.numbers("timestamp"))
        for rows in _read(ratings_file, _options(config, _RATINGS), notes)
    ]
    columns = list(zip(*blocks, strict=True))
    (users, movies), (stars, seconds) = map(pa.concat_arrays, columns[:2]), map(np.concatenate, columns[2:])

    catalogue = earlier.movies | _catalogue(movies_file, config, notes)
    rated = movies.unique().to_pylist()  # in order of first appearance
    notes.add(movies_file, {_UNLISTED: sum(movie not in catalogue for movie in rated)})
    genres = sorted({name for movie in rated for name in catalogue.get(movie, Movie()).genres})
    found = dict(zip(_TABLES, (users.unique().to_pylist(), rated, genres), strict=True))
    ids = {
        name: list(dict.fromkeys([*earlier.ids.get(name, ()), *found[name]]))
        for name in _TABLES
        if name not in config.tables
    }
    choices = config.positive_rating, earlier.positive_rating, 8 if stars.max() > 5 else 4
    vocabulary = Vocabulary(ids, catalogue, next(each for each in choices if each is not None))

    mapping = RatingsMapping(config, vocabulary, group_by=group_by)
    samples = mapping.encode(users, movies, stars, Counter())
    one_hot = {name: SparseColumn(samples.sparse[name].ids) for name in _TABLES[:2]}
    return InMemory(
        replace(samples, sparse=samples.sparse | one_hot).take(np.argsort(seconds, kind="stable")),
        mapping.table_rows,
        f"{len(samples):,} ratings from {folder}, labelled 1 at {vocabulary.positive_rating:g} or more",
        notes.lines(),
        config.managed,
        vocabulary,
        {file_key(ratings_file, SampleStats.of(samples)): ratings_file},
    )


def ratings_to_score(path: Path, config: Data, vocabulary: Vocabulary) -> tuple[Path, Vocabulary]:
    """A published folder's ratings file, and the vocabulary with the movies beside it. Other paths stay as given."""
    if not (path.is_dir() and _named(path, "ratings")):
        return path, vocabulary
    listed = _catalogue(_find(path, "movies"), config, Notes()) if _named(path, "movies") else {}
    return _find(path, "ratings"), replace(vocabulary, movies=vocabulary.movies | listed)


def _options(config: Data, names: tuple[str, ...]) -> ReadOptions:
    return ReadOptions(names, names[2:], _RATINGS, config.separator, config.decimal, config.encoding, label="rating")


def _stars(rows: RowBlock, config: Data) -> np.ndarray:
    stars = rows.numbers("rating")
    if config.positive_rating is None:
        rows.require((stars >= 0) & (stars <= 10), "rating", "0 to 10; set data.positive_rating for another scale")
    return stars


def _named(folder: Path, stem: str) -> list[Path]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot read the folder of ratings and movies {folder}: {error.strerror}") from None
    # As they are published, or else as someone has saved them again.
    found = [path for path in paths if path.name in (f"{stem}.dat", f"{stem}.csv")]
    pattern = rf"{stem}\.(dat|csv|tsv|txt|jsonl|parquet)(\.(gz|bz2|xz|zst))?"
    return found or [path for path in paths if re.fullmatch(pattern, path.name.lower())]


def _find(folder: Path, stem: str) -> Path:
    if not (found := _named(folder, stem)):
        raise InputError(f"{folder} has no {stem}.dat or {stem}.csv")
    if len(found) > 1:
        raise InputError(f"{folder} has both {found[0].name} and {found[1].name}; keep one")
    return found[0]


def _read(path: Path, options: ReadOptions, notes: Notes) -> Iterator[RowBlock]:
    with Reader([path], options) as reader:
        notes.add(path, reader.file(0).notes)
        count = 0
        doubts: Doubts = set()
        for rows in reader.blocks(0):
            notes.add(path, rows.notes)
            count += len(rows)
            doubts |= rows.doubts
            yield rows
    check_doubts(path, doubts)
    if not count:
        raise InputError(f"{path} has no rows")


def _ids(rows: RowBlock, column: str, verbatim: bool) -> pa.Array:
    ids = single_ids(rows, column, verbatim)
    rows.require(to_mask(ids.is_valid()), column, "an id")
    return ids


def _catalogue(path: Path, config: Data, notes: Notes) -> dict[str, Movie]:
    catalogue: dict[str, Movie] = {}
    options = ReadOptions(_MOVIES, (), _MOVIES, config.separator, encoding=config.encoding, titles=("title",))
    for rows in _read(path, options, notes):
        texts = (single_ids(rows, name, verbatim=True).fill_null("") for name in _MOVIES[1:])
        columns = _ids(rows, "movieId", config.verbatim), *texts
        for movie_id, title, genres in zip(*(column.to_pylist() for column in columns), strict=True):
            years = _YEAR_IN_TITLE.findall(title)
            # A movie that is listed twice gets the genres of both rows.
            earlier = catalogue.get(movie_id, Movie())
            names = (*earlier.genres, *(name for name in map(str.strip, genres.split("|")) if name not in _NO_GENRE))
            catalogue[movie_id] = Movie(int(years[-1]) if years else earlier.year, tuple(dict.fromkeys(names)))
    return catalogue

"""A folder of ratings and movies, as MovieTweetings and MovieLens publish them."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recplug.data.config import Data
from recplug.data.dataset import InMemory
from recplug.data.files.cells import to_mask
from recplug.data.files.reader import Notes, Reader
from recplug.data.files.table import ReadOptions, RowBlock
from recplug.data.ids import hash_ids, single_ids
from recplug.data.samples import Samples, SparseColumn
from recplug.errors import InputError

_RATINGS = ("userId", "movieId", "rating", "timestamp")
_MOVIES = ("movieId", "title", "genres")
_YEAR_IN_TITLE = re.compile(r"\(([0-9]{4})\)")
_NO_GENRE = ("", "(no genres listed)")


class _Movie(NamedTuple):
    year: int | None = None
    genres: tuple[str, ...] = ()


def read_ratings(folder: Path, config: Data) -> InMemory:
    """Whether a user likes a movie. No feature is derived from a rating, so none can leak a held-out label."""
    ratings_file, movies_file = _find(folder, "ratings"), _find(folder, "movies")
    positive_rating, notes = config.positive_rating, Notes()
    users, movies, stars, seconds = [], [], [], []
    options = ReadOptions(_RATINGS, _RATINGS[2:], _RATINGS, config.separator, config.decimal, config.encoding)
    for rows in _read(ratings_file, options, notes):
        users.append(_ids(rows, "userId", config.verbatim))
        movies.append(_ids(rows, "movieId", config.verbatim))
        stars.append(rows.numbers("rating"))
        seconds.append(rows.numbers("timestamp"))
        if positive_rating is None:
            expected = "0 to 10; set data.positive_rating for another scale"
            rows.require((stars[-1] >= 0) & (stars[-1] <= 10), "rating", expected)
    user_rows, user_ids = _number(users)
    movie_rows, movie_ids = _number(movies)
    ratings = np.concatenate(stars)
    if positive_rating is None:
        positive_rating = 8 if ratings.max() > 5 else 4

    options = ReadOptions(_MOVIES, (), _MOVIES, config.separator, encoding=config.encoding)
    catalogue = _catalogue(_read(movies_file, options, notes), config.verbatim)
    unlisted = sum(movie not in catalogue for movie in movie_ids)
    notes.add(movies_file, {"rated movies not listed, and kept with no genre or year": unlisted})
    rated = [catalogue.get(movie, _Movie()) for movie in movie_ids]
    genres, genre_ids = _genre_bags(rated)
    # Scaled by constants, so that no statistic of the held-out ratings reaches training.
    years = np.array([(0, 1) if m.year is None else ((m.year - 2000) / 20, 0) for m in rated], np.float32)

    sparse = {"user": SparseColumn(user_rows), "movie": SparseColumn(movie_rows), "genres": genres.take(movie_rows)}
    ids_of_rows = {"user": user_ids, "movie": movie_ids, "genres": genre_ids}
    table_rows = {name: max(len(ids), 1) for name, ids in ids_of_rows.items()}
    for name, entry in config.tables.items():
        assert entry.rows is not None
        hashes = hash_ids(pa.array(ids_of_rows[name], pa.string()), None if entry.managed else entry.rows)
        sparse[name], table_rows[name] = SparseColumn(hashes[sparse[name].ids], sparse[name].lengths), entry.rows
    samples = Samples((ratings >= positive_rating).astype(np.float32), years[movie_rows], sparse)
    return InMemory(
        samples.take(np.argsort(np.concatenate(seconds), kind="stable")),
        table_rows,
        f"{len(samples):,} ratings from {folder}, labelled 1 at {positive_rating:g} or more",
        notes.lines(),
        config.managed,
    )


def _find(folder: Path, stem: str) -> Path:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot read the folder of ratings and movies {folder}: {error.strerror}") from None
    # As they are published, or else as someone has saved them again.
    found = [path for path in paths if path.name in (f"{stem}.dat", f"{stem}.csv")]
    pattern = rf"{stem}\.(dat|csv|tsv|txt|parquet)(\.(gz|bz2|xz|zst))?"
    found = found or [path for path in paths if re.fullmatch(pattern, path.name.lower())]
    if not found:
        raise InputError(f"{folder} has no {stem}.dat or {stem}.csv")
    if len(found) > 1:
        raise InputError(f"{folder} has both {found[0].name} and {found[1].name}; keep one")
    return found[0]


def _read(path: Path, options: ReadOptions, notes: Notes) -> Iterator[RowBlock]:
    with Reader([path], options) as reader:
        notes.add(path, reader.file(0).notes)
        count = 0
        for rows in reader.blocks(0):
            notes.add(path, rows.notes)
            count += len(rows)
            yield rows
    if not count:
        raise InputError(f"{path} has no rows")


def _ids(rows: RowBlock, column: str, verbatim: bool) -> pa.Array:
    ids = single_ids(rows, column, verbatim)
    rows.require(to_mask(ids.is_valid()), column, "an id")
    return ids


def _number(blocks: list[pa.Array]) -> tuple[np.ndarray, list[str]]:
    """A table row for each id, in order of first appearance, and the id of each table row."""
    encoded = pa.concat_arrays(blocks).dictionary_encode()
    return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()


def _catalogue(blocks: Iterable[RowBlock], verbatim: bool) -> dict[str, _Movie]:
    catalogue: dict[str, _Movie] = {}
    for rows in blocks:
        texts = (single_ids(rows, name, verbatim=True).fill_null("") for name in _MOVIES[1:])
        columns = _ids(rows, "movieId", verbatim), *texts
        for movie_id, title, genres in zip(*(column.to_pylist() for column in columns), strict=True):
            years = _YEAR_IN_TITLE.findall(title)
            # A movie that is listed twice gets the genres of both rows.
            earlier = catalogue.get(movie_id, _Movie())
            names = (*earlier.genres, *(name for name in map(str.strip, genres.split("|")) if name not in _NO_GENRE))
            catalogue[movie_id] = _Movie(int(years[-1]) if years else earlier.year, tuple(dict.fromkeys(names)))
    return catalogue


def _genre_bags(movies: list[_Movie]) -> tuple[SparseColumn, list[str]]:
    row_of = {name: row for row, name in enumerate(sorted({name for movie in movies for name in movie.genres}))}
    ids = np.array([row_of[name] for movie in movies for name in movie.genres], np.int32)
    return SparseColumn(ids, np.array([len(movie.genres) for movie in movies], np.int32)), list(row_of)

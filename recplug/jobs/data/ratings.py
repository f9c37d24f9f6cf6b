"""A folder of ratings and movies, as MovieTweetings and MovieLens publish them."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recplug.errors import InputError
from recplug.jobs.data.delimited import DelimitedFile
from recplug.jobs.data.samples import Bags, Dataset, Samples

_SEPARATORS = {".dat": ("::",), ".csv": (",",)}
_YEAR_IN_TITLE = re.compile(rb"\((\d{4})\)")
_NO_GENRE = (b"", b"(no genres listed)")


class _Movie(NamedTuple):
    year: int | None = None
    genres: tuple[bytes, ...] = ()


def read_ratings(folder: Path, positive_rating: float | None) -> Dataset:
    """Whether a user likes a movie. No feature is derived from a rating, so none can leak a held-out label."""
    ratings_file, movies_file = _find(folder, "ratings"), _find(folder, "movies")
    users, movies, stars, seconds = [], [], [], []
    for rows in ratings_file.read(["userId", "movieId", "rating", "timestamp"]):
        users.append(rows.ids("userId"))
        movies.append(rows.ids("movieId"))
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

    catalogue = _read_movies(movies_file)
    notes = [*ratings_file.notes, *movies_file.notes]
    if unlisted := sum(movie not in catalogue for movie in movie_ids):
        notes.append(f"{movies_file.path}: rated movies not listed, and kept with no genre or year: {unlisted:,}")
    rated = [catalogue.get(movie, _Movie()) for movie in movie_ids]
    genres, genre_count = _genre_bags(rated)
    # Scaled by constants, so that no statistic of the held-out ratings reaches training.
    years = np.array([(0, 1) if m.year is None else ((m.year - 2000) / 20, 0) for m in rated], np.float32)

    sparse = {"user": Bags(user_rows), "movie": Bags(movie_rows), "genres": genres.take(movie_rows)}
    samples = Samples((ratings >= positive_rating).astype(np.float32), years[movie_rows], sparse)
    return Dataset(
        samples.take(np.argsort(np.concatenate(seconds), kind="stable")),
        {"user": len(user_ids), "movie": len(movie_ids), "genres": max(genre_count, 1)},
        f"{len(samples):,} ratings from {folder}, labelled 1 at {positive_rating:g} or more",
        tuple(notes),
    )


def _find(folder: Path, stem: str) -> DelimitedFile:
    try:
        names = {path.name for path in folder.iterdir()}
    except OSError as error:
        raise InputError(f"cannot read the folder of ratings and movies {folder}: {error.strerror}") from None
    found = [suffix for suffix in _SEPARATORS if stem + suffix in names]
    if not found:
        raise InputError(f"{folder} has no {stem}.dat or {stem}.csv")
    if len(found) > 1:
        raise InputError(f"{folder} has both {stem}.dat and {stem}.csv; keep one")
    return DelimitedFile(folder / (stem + found[0]), _SEPARATORS[found[0]])


def _number(blocks: list[pa.Array]) -> tuple[np.ndarray, list[bytes]]:
    """A table row for each id, in order of first appearance, and the id of each table row."""
    encoded = pa.concat_arrays(blocks).dictionary_encode()
    return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()


def _read_movies(file: DelimitedFile) -> dict[bytes, _Movie]:
    catalogue: dict[bytes, _Movie] = {}
    for rows in file.read(["movieId", "title", "genres"]):
        columns = rows.ids("movieId"), rows.cells["title"], rows.cells["genres"]
        for movie_id, title, genres in zip(*(column.to_pylist() for column in columns), strict=True):
            years = _YEAR_IN_TITLE.findall(title)
            # A movie that is listed twice gets the genres of both rows.
            earlier = catalogue.get(movie_id, _Movie())
            names = (*earlier.genres, *(name for name in map(bytes.strip, genres.split(b"|")) if name not in _NO_GENRE))
            catalogue[movie_id] = _Movie(int(years[-1]) if years else earlier.year, tuple(dict.fromkeys(names)))
    return catalogue


def _genre_bags(movies: list[_Movie]) -> tuple[Bags, int]:
    row_of = {name: row for row, name in enumerate(sorted({name for movie in movies for name in movie.genres}))}
    ids = np.array([row_of[name] for movie in movies for name in movie.genres], np.int32)
    return Bags(ids, np.array([len(movie.genres) for movie in movies], np.int32)), len(row_of)

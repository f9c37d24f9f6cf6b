"""What a `ratings` run has taken from its data, and needs again to turn other ratings into samples."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self


class Movie(NamedTuple):
    year: int | None = None
    genres: tuple[str, ...] = ()


@dataclass(frozen=True)
class Vocabulary:
    ids: dict[str, list[str]] = field(default_factory=dict)  # the id of each row, for tables that do not hash
    movies: dict[str, Movie] = field(default_factory=dict)  # by id, rated or not
    positive_rating: float | None = None

    @property
    def table_rows(self) -> dict[str, int]:
        return {name: max(len(ids), 1) for name, ids in self.ids.items()}

    def content(self) -> dict[str, Any]:
        """For JSON."""
        return {"ids": self.ids, "movies": self.movies, "positive_rating": self.positive_rating}

    @classmethod
    def from_content(cls, content: dict[str, Any]) -> Self:
        movies = {name: Movie(year, tuple(genres)) for name, (year, genres) in content["movies"].items()}
        return cls(dict(content["ids"]), movies, content["positive_rating"])

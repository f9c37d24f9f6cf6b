"""A dict that remembers the file and line of each key, for errors."""

from collections.abc import Iterable, Mapping
from typing import Any


class LocatedDict(dict[str, Any]):
    def __init__(self, content: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.places: dict[str, str] = {}
        self.put_all(content or {})

    def put(self, key: str, value: Any, place: str) -> None:
        self[key], self.places[key] = value, place

    def put_all(self, other: Mapping[str, Any]) -> None:
        self.update(other)
        self.places.update(other.places if isinstance(other, LocatedDict) else {})


def locate(block: Any, path: Iterable[Any], origin: str) -> tuple[str, list[str]]:
    """Where the deepest key of `path` was written, and the steps of `path` that the config really has."""
    place, steps = origin, []
    for step in path:
        if isinstance(block, LocatedDict):
            place = block.places.get(step, place)
        if isinstance(block, Mapping):
            # A dict's key may be a number where the model's is a string.
            found = [value for key, value in block.items() if isinstance(key, str | int) and step in (key, str(key))]
        else:
            found = list(block[step : step + 1]) if isinstance(block, list | tuple) and isinstance(step, int) else []
        if found:
            block = found[0]
            steps.append(str(step))
    return place, steps

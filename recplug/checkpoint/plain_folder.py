"""The entries of a folder that plain `torch.distributed.checkpoint.save` wrote."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from recplug.checkpoint.reader import DataReader
from recplug.checkpoint.store import Location
from recplug.errors import InputError

NestedKey = tuple[str | int, ...]  # the keys and list indices that lead to an entry in the dict that was saved


class PlainFolder(DataReader):
    """An entry's name is its nested key, joined with dots."""

    def __init__(self, folder: Location) -> None:
        super().__init__(folder)
        self.writers = {name: chunk.place.writer for name, entry in self.entries.items() for chunk in entry.chunks}

    def shape(self, name: str) -> list[int] | None:
        """None if the entry is no tensor."""
        return self.entries[name].shape

    def is_sharded(self, name: str) -> bool:
        return len(self.entries[name].chunks) > 1

    def column_bounds(self, name: str) -> list[int]:
        shape, _, chunks = self.entries[name]
        return sorted({0, *(shape or [])[1:], *(chunk.offsets[1] for chunk in chunks)})

    def find_model(self, own_keys: Collection[str]) -> dict[str, str]:
        """The names of the state dict that has most of `own_keys`, by key."""
        found = Counter(name.removesuffix(key) for name in self.keys for key in suffixes(name) if key in own_keys)
        if not found:
            raise InputError(
                f"checkpoint {self.folder} does not fit this model: it has none of its keys, such as "
                f"{listed(own_keys)}, but {listed(self.keys)}"
            )
        best = [prefix for prefix, count in found.items() if count == max(found.values())]
        chosen = best if len(best) == 1 else [prefix for prefix in best if prefix.split(".")[-2:] == ["model", ""]]
        if len(chosen) != 1:
            raise InputError(
                f"checkpoint {self.folder} has this model's keys under each of {sorted(best)}; save it with only one "
                "of them, or with the one to load under 'model'"
            )
        prefix = chosen[0]
        holder = next(self.keys[prefix + key][:-1] for key in own_keys if prefix + key in self.keys)
        inside = {name.removeprefix(prefix): name for name in self.keys if name.startswith(prefix)}
        # A state dict may share its dict with a step or an optimizer. A tensor with a dotted key there is a module's.
        return {
            key: name
            for key, name in inside.items()
            if self.shape(name) is not None
            and (key in own_keys or (self.keys[name][:-1] == holder and "." in str(self.keys[name][-1])))
        }


def suffixes(name: str) -> list[str]:
    """The longest first: `a.b.c` gives `a.b.c`, `b.c` and `c`."""
    parts = name.split(".")
    return [".".join(parts[index:]) for index in range(len(parts))]


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:8]) + f" and {len(ordered) - 8} more" * (len(ordered) > 8)


def nested(values: Mapping[NestedKey, Any]) -> Any:
    """Undoes the flattening of a save, which leaves every dict's keys as strings and drops empty dicts."""
    if () in values:
        return values[()]
    children: dict[Any, dict[NestedKey, Any]] = {}
    for key, value in values.items():
        children.setdefault(key[0], {})[key[1:]] = value
    built = {key: nested(child) for key, child in children.items()}
    if built and all(isinstance(key, int) for key in built):
        return [built.get(index, {}) for index in range(max(built) + 1)]
    return built

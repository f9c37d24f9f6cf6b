"""The entries of a folder that plain `torch.distributed.checkpoint.save` wrote."""

import os
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from recplug.checkpoint.store import Location, dcp_reader
from recplug.errors import InputError, clip

METADATA = ".metadata"

NestedKey = tuple[str | int, ...]  # the keys and list indices that lead to an entry in the dict that was saved


class PlainFolder:
    """An entry's name is its nested key, joined with dots."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        try:
            metadata: Any = dcp_reader(folder).read_metadata()
            self._entries, stored = metadata.state_dict_metadata, metadata.storage_data.items()
        except Exception as error:  # a damaged pickle can raise anything
            raise InputError(f"checkpoint file {folder / METADATA} cannot be read: {clip(repr(error), 200)}") from error
        self.keys: dict[str, NestedKey] = {
            name: tuple((metadata.planner_data or {}).get(name, [name])) for name in self._entries
        }
        self.writers = {index.fqn: place.relative_path.rpartition("_")[0] for index, place in stored}
        self._file_sizes: dict[str, int] = {}
        for _, place in stored:
            end = place.offset + place.length
            self._file_sizes[place.relative_path] = max(end, self._file_sizes.get(place.relative_path, 0))

    def check_files(self, rank: int, world_size: int) -> None:
        """Checks the sizes of this rank's share of the files. The format has no checksums."""
        for name, expected in sorted(self._file_sizes.items())[rank::world_size]:
            path = self.folder / name
            try:
                with path.open("rb") as file:
                    found = file.seek(0, os.SEEK_END)
            except OSError as error:
                raise InputError(f"checkpoint file {path} cannot be read: {error.strerror}") from None
            if found < expected:
                raise InputError(f"checkpoint file {path} is truncated: {found:,} bytes, not {expected:,}")

    def shape(self, name: str) -> list[int] | None:
        """None if the entry is no tensor."""
        entry = self._entries[name]
        return list(entry.size) if isinstance(entry, dcp.TensorStorageMetadata) else None

    def is_sharded(self, name: str) -> bool:
        return len(self._entries[name].chunks) > 1

    def column_bounds(self, name: str) -> list[int]:
        entry = self._entries[name]
        return sorted({0, entry.size[1], *(chunk.offsets[1] for chunk in entry.chunks)})

    def read(self, names: Iterable[str]) -> dict[str, Any]:
        """Whole entries, on the CPU. It takes no collective."""
        values: dict[str, Any] = dict.fromkeys(names)
        for name in values:
            if (shape := self.shape(name)) is not None:
                values[name] = torch.empty(shape, dtype=self._entries[name].properties.dtype, device="cpu")
        if not values:
            return values
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(values, storage_reader=dcp_reader(self.folder), planner=planner, no_dist=True)
        except dcp.CheckpointException as error:
            [(cause, _)] = error.failures.values()
            raise InputError(f"checkpoint {self.folder} cannot be read: {clip(repr(cause), 200)}") from error
        return dict(planner.state_dict)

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

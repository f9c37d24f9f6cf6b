"""TWA's entries in a state dict, which the metric and checkpoints both read."""

import logging
import re
from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

import torch
from torch import Tensor

from recplug.errors import ConfigError, InputError

logger = logging.getLogger("recplug")

VERSION = 2
ALL_RANKS = -1
TASK_PREFIX = "task:"
# An entry has the lifetime's sum and weight, the window's sum and weight, the window's samples, and whose they are.
_LIFETIME, _WINDOW, _SAMPLES, _RANK, _FIELDS = slice(0, 2), slice(2, 5), 4, 5, 6
_TASK_KEY = re.compile(rf"(?:^|\.){TASK_PREFIX}[^.]*$")
_SAVE_FOR_ALL = "call sync() before state_dict(), or put it in `extra` of recplug.save_checkpoint on every rank"

KeyPath = tuple[Any, ...]  # the keys and indices that lead to an entry in nested dicts and lists


def key(task: str) -> str:
    """torch reads a dot in a key as a step into a submodule."""
    return TASK_PREFIX + task.replace("%", "%25").replace(".", "%2E")


def _is_entry(value: Any) -> bool:
    return isinstance(value, Tensor) and value.shape == (_FIELDS,) and value.dtype == torch.float64


def problem_in(saved: Mapping[str, Tensor]) -> str | None:
    if "version" in saved and int(saved["version"]) not in range(1, VERSION + 1):
        return f"has format version {int(saved['version'])}, and this recplug reads 1 to {VERSION}; upgrade recplug"
    for name, entry in saved.items():
        if name.startswith(TASK_PREFIX) and not _is_entry(entry):
            return f"has {entry.dtype} of shape {list(entry.shape)} under {name!r}, not {_FIELDS} float64 values"
    return None


def own_share(saved: Mapping[str, Tensor], rank: int, count: int) -> dict[str, Tensor]:
    """What one of `count` ranks takes of each entry, such that every sample counts once."""
    entries = {name: entry.to("cpu", copy=True) for name, entry in saved.items() if name.startswith(TASK_PREFIX)}
    if int(saved["version"]) == 1:
        _upgrade_version_1(entries, rank, count)
    for entry in entries.values():
        if entry[_RANK] == ALL_RANKS:
            entry[_WINDOW] /= count  # since each rank keeps an equal share of the window
            if rank:
                entry[_LIFETIME] = 0
        elif entry[_RANK] != rank:
            raise InputError(
                f"rank {rank} was given a TWA state with the sums of rank {int(entry[_RANK])} alone; load it only on "
                f"that rank. To save one state for all ranks, {_SAVE_FOR_ALL}"
            )
    return entries


def _upgrade_version_1(entries: Mapping[str, Tensor], rank: int, count: int) -> None:
    """A synced state counted the samples in one rank's window. An unsynced one may be all that a checkpoint has."""
    others = {int(entry[_RANK]) for entry in entries.values()} - {rank, ALL_RANKS}
    for entry in entries.values():
        if entry[_RANK] == ALL_RANKS:
            entry[_SAMPLES] *= count
        elif entry[_RANK] != rank:
            entry[:_RANK], entry[_RANK] = 0, rank
    if others:
        logger.warning("An old TWA state has only the sums of rank %d, so rank %d starts empty.", min(others), rank)


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif type(value) in (list, tuple):
        yield from enumerate(value)


def unsynced_entries(value: Any, path: KeyPath = ()) -> dict[KeyPath, Tensor]:
    """Those in nested dicts and lists that have one rank's sums."""
    found: dict[Any, Any] = {}
    for name, child in _children(value):
        if not (isinstance(name, str) and _TASK_KEY.search(name) and _is_entry(child)):
            found |= unsynced_entries(child, (*path, name))
        elif child[_RANK] != ALL_RANKS:
            found[*path, name] = child.cpu()
    return found


def over_all_ranks(by_rank: Mapping[int, Mapping[KeyPath, Tensor]]) -> dict[KeyPath, Tensor]:
    """Adds up each of rank 0's `unsynced_entries` with those that the other ranks have in the same place."""
    merged, apart = {}, {}
    for path, entry in by_rank[0].items():
        parts = [entries[path] for rank, entries in by_rank.items() if path in entries and entries[path][_RANK] == rank]
        if len(parts) == len(by_rank):
            merged[path] = torch.stack(parts).sum(0)
            merged[path][_RANK] = ALL_RANKS
        else:
            apart[int(entry[_RANK])] = path
    if len(apart) == 1:  # with more, the program has gathered the ranks' states itself
        [(rank, path)] = apart.items()
        raise ConfigError(
            f"the TWA state at {list(path)} would be saved with the sums of rank {rank} alone; {_SAVE_FOR_ALL}"
        )
    return merged


def with_entries(value: Any, entries: Mapping[KeyPath, Tensor], path: KeyPath = ()) -> Any:
    """A copy of nested dicts and lists with these entries replaced. It shares all that holds none of them."""
    if path in entries or not any(each[: len(path)] == path for each in entries):
        return entries.get(path, value)
    children = {name: with_entries(child, entries, (*path, name)) for name, child in _children(value)}
    if not isinstance(value, dict):
        return type(value)(children.values())
    replaced = copy(value)
    for name, child in children.items():
        replaced[name] = child
    return replaced

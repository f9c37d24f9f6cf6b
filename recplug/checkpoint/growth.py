"""Loads tables into the first rows of larger ones. A read leaves alone the rows that the checkpoint lacks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from recplug.checkpoint.contents import ModelState, table_name
from recplug.checkpoint.store import Location
from recplug.collisions.slots import mch_tables
from recplug.errors import InputError
from recplug.utils import compat


def grown_tables(
    contents: ModelState, saved: Mapping[str, list[int]], allowed: bool, folder: Location
) -> dict[str, int]:
    """The saved number of rows of each table that has more in the model, by the keys of its weight and its slots."""
    managed = [
        (f"{path}." if path else "", table)
        for path, owner in contents.module.named_modules()
        for table in compat.collision_modules(owner)
    ]
    slots = {table.weight_key: table.prefix for table in mch_tables(contents.module, contents.state_dict)}
    grown: dict[str, int] = {}
    shapes = contents.describe_weights()
    for key, own in shapes.items():
        shape = saved.get(key, own)
        if shape == own or not table_name(key) or not len(shape) == len(own) == 2:
            continue
        if key not in slots and any(key.startswith(path) and table == table_name(key) for path, table in managed):
            reason = "only an MCH module's managed-collision table can grow, since others place their ids by its size"
        elif shape[1] != own[1]:
            reason = "a table's dim cannot change"
        elif shape[0] > own[0]:
            reason = "a table cannot lose rows"
        elif not allowed:
            reason = "pass grow_tables=True to load it into the first rows"
        else:
            own_slots = [name for name in shapes if key in slots and name.startswith(slots[key])]
            grown |= dict.fromkeys([key, *(name for name in own_slots if saved.get(name) != shapes[name])], shape[0])
            continue
        raise InputError(
            f"checkpoint {folder} does not fit this model: {key} has shape {shape} in it, and {own} in the model; "
            f"{reason}"
        )
    return grown


def clear_new_rows(contents: ModelState, grown: Mapping[str, int]) -> None:
    """Zeroes the fused optimizers' state in the rows that the checkpoint lacks."""
    for key in grown.keys() & contents.tables.keys():
        for shards in contents.tables[key].state.values():
            for (row, _), shard in shards.local.items():
                shard[max(grown[key] - row, 0) :].zero_()


def add_new_rows(dense: Sequence[Mapping[str, Any]], contents: ModelState, grown: Mapping[str, int]) -> None:
    """Pads a dense optimizer's saved state for the grown tables with rows of zeros, in place."""
    for part in dense:
        for key in grown.keys() & part["state"].keys():
            part["state"][key] = _extended(part["state"][key], grown[key], contents.weights[key].shape[0])


def _extended(state: Mapping[str, Any], saved_rows: int, rows: int) -> dict[str, Any]:
    return {
        name: torch.cat([each, each.new_zeros(rows - saved_rows, *each.shape[1:])])
        if isinstance(each, torch.Tensor) and each.shape[:1] == (saved_rows,)
        else each
        for name, each in state.items()
    }

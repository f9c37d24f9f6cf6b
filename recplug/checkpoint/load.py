"""Reads a checkpoint into a model."""

import io
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import Optimizer
from torchrec.distributed.model_parallel import get_unwrapped_module

from recplug.checkpoint import background
from recplug.checkpoint import folder as disk
from recplug.checkpoint.column_order import warn_of_another_order, warn_of_unknown_order
from recplug.checkpoint.contents import ModelState
from recplug.checkpoint.dense import to_own_device
from recplug.checkpoint.fused import hand_over_learning_rates, make_room_for_state, regroupings, restore_schedules
from recplug.checkpoint.growth import add_new_rows, clear_new_rows, grown_tables
from recplug.checkpoint.hooks import run_load_hooks
from recplug.checkpoint.local_shards import LocalShards
from recplug.checkpoint.managed import rehome_loaded_ids
from recplug.checkpoint.plain import PlainCheckpoint
from recplug.checkpoint.plain_folder import METADATA, PlainFolder
from recplug.checkpoint.planners import LoadPlanner
from recplug.checkpoint.ranks import Participants
from recplug.checkpoint.store import Location, dcp_reader
from recplug.utils import compat

logger = logging.getLogger("recplug")


class _OwnCheckpoint:
    """One that `save_checkpoint` wrote. A `PlainCheckpoint` has the same methods."""

    def __init__(self, folder: Location, manifest: dict[str, Any]) -> None:
        self.manifest, self.data = manifest, folder / manifest["data"]

    def tables_with_state(self) -> dict[str, Any]:
        return self.manifest["tables"]

    def check_files(self, rank: int, world_size: int) -> None:
        for name, expected in sorted(self.manifest["files"].items())[rank::world_size]:
            disk.verify(self.data / name, expected)

    def read_state(self, contents: ModelState) -> dict[str, Any]:
        return torch.load(io.BytesIO((self.data / disk.STATE_FILE).read_bytes()), to_own_device, weights_only=True)

    def as_saved(self, tensors: Mapping[str, LocalShards]) -> Mapping[str, LocalShards]:
        return tensors


def load(
    folder: Location,
    model: nn.Module,
    optimizer: Optimizer | None,
    weights_only: bool = False,
    keep_rates: bool = False,
    grow_tables: bool = False,
) -> dict[str, Any]:
    ranks = Participants(model)
    background.wait(ranks)
    found = ranks.first(lambda: _read_index(folder))
    saved: _OwnCheckpoint | PlainCheckpoint
    if isinstance(found, PlainFolder):
        model = compat.uncompiled(model)
        saved = ranks.each(lambda: PlainCheckpoint(found, get_unwrapped_module(model), optimizer))
    else:
        saved = _OwnCheckpoint(folder, found)
        if not all(key.startswith(compat.COMPILED_PREFIX) for key in found["weights"]):  # as 0.1.0 saved a compiled one
            model = compat.uncompiled(model)
    ranks.each(lambda: saved.check_files(ranks.rank, ranks.count))
    if not weights_only:
        ranks.each(lambda: make_room_for_state(get_unwrapped_module(model), saved.tables_with_state()))
    contents = ranks.each(
        lambda: ModelState.of(model, None if weights_only else optimizer, with_fused=not weights_only)
    )
    manifest = saved.manifest
    grown = ranks.each(lambda: grown_tables(contents, manifest["weights"], grow_tables, folder))
    shapes = manifest["weights"] | {key: list(contents.weights[key].shape) for key in grown}
    if isinstance(saved, PlainCheckpoint) and not weights_only and shapes == contents.describe_weights():
        tables = ranks.merge(contents.describe_tables())
        ranks.each(lambda: saved.match_optimizers(contents, tables))
    every_table, contents = contents.tables, contents.without_untrained(manifest)
    ranks.each(lambda: contents.check_fits(manifest | {"weights": shapes}, folder))
    state = ranks.each(lambda: saved.read_state(contents))

    saved_tables = {key: manifest["tables"][key] for key in contents.tables if key in manifest["tables"]}
    regrouped = {
        name: regrouping
        for key, table in saved_tables.items()
        for name, regrouping in regroupings(contents.tables[key], table["columns"]).items()
    }
    tensors = contents.model_tensors() | {name: regrouping.saved for name, regrouping in regrouped.items()}
    tensors |= ranks.each(lambda: contents.dense.make_room(state["dense"]) if contents.dense else {})
    ranks.transfer(dcp.load, storage_reader=dcp_reader(saved.data), planner=LoadPlanner(saved.as_saved(tensors)))
    rehome_loaded_ids(contents)
    ranks.each(lambda: run_load_hooks(contents.module, contents.state_dict, folder))
    for regrouping in regrouped.values():
        regrouping.apply()
    clear_new_rows(contents, grown)
    restore_schedules(contents.tables, saved_tables, keep_rates)
    for key in sorted(every_table.keys() - contents.tables.keys()):
        if every_table[key].state:
            every_table[key].clear()
            logger.warning("Checkpoint %s has no optimizer state for %s, which starts with none.", folder, key)
    if contents.dense:
        add_new_rows(state["dense"], contents, grown)
        contents.dense.load(state["dense"], keep_rates)
    hand_over_learning_rates(contents.module)
    ranks.first(lambda: _warn(saved, contents.module, folder))
    return state["extra"]


def _read_index(folder: Location) -> dict[str, Any] | PlainFolder:
    """The manifest, or else the metadata of plain `torch.distributed.checkpoint`."""
    with suppress(OSError):  # which reading the manifest reports
        if (folder / METADATA).exists() and not (folder / disk.MANIFEST).exists():
            return PlainFolder(folder)
    return disk.read_manifest(folder)


def _warn(saved: _OwnCheckpoint | PlainCheckpoint, module: nn.Module, folder: Location) -> None:
    if isinstance(saved, _OwnCheckpoint):
        if (folder / METADATA).exists():
            logger.warning(
                "%s also holds a plain torch.distributed.checkpoint, which may be newer, and was not loaded. "
                "Move one of the two to a folder of its own.",
                folder,
            )
        return warn_of_another_order(module, saved.manifest, folder)
    for note in saved.notes:
        logger.warning("Checkpoint %s is loaded, but %s.", folder, note)
    warn_of_unknown_order(module, folder)

"""Reads a checkpoint into a model."""

import io
import logging
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torchrec.distributed.model_parallel import get_unwrapped_module

from recplug.checkpoint import background, version_1
from recplug.checkpoint import folder as disk
from recplug.checkpoint.column_order import PooledCollection, SavedOrders, choose_orders, recorded_orders, take_orders
from recplug.checkpoint.contents import ModelState
from recplug.checkpoint.dense import to_own_device
from recplug.checkpoint.fused import (
    hand_over_learning_rates,
    make_room_for_state,
    missing_state,
    regroupings,
    restore_schedules,
    schedule_misfit,
)
from recplug.checkpoint.growth import add_new_rows, clear_new_rows, grown_tables
from recplug.checkpoint.hooks import run_load_hooks
from recplug.checkpoint.local_shards import LocalShards
from recplug.checkpoint.managed import ManagedLoad
from recplug.checkpoint.plain import PlainCheckpoint
from recplug.checkpoint.plain_folder import PlainFolder
from recplug.checkpoint.ranks import Participants
from recplug.checkpoint.reader import METADATA, DataReader, refused_object
from recplug.checkpoint.store import Location
from recplug.errors import InputError
from recplug.utils import compat

logger = logging.getLogger("recplug")


class _OwnCheckpoint:
    """One that `save_checkpoint` wrote. A `PlainCheckpoint` has the same methods."""

    def __init__(self, folder: Location, manifest: dict[str, Any]) -> None:
        self.is_version_1 = manifest["format_version"] == 1
        self.manifest = version_1.upgraded_manifest(manifest) if self.is_version_1 else manifest
        self.reader = DataReader(folder / manifest["data"], manifest["files"])
        self.notes: list[str] = []

    def tables_with_state(self) -> dict[str, Any]:
        return self.manifest["tables"]

    def saved_orders(self, collection: PooledCollection) -> SavedOrders:
        if self.is_version_1:
            return version_1.saved_orders(collection, self.manifest, self.reader)
        return recorded_orders(collection, self.manifest)

    def read_state(self, contents: ModelState) -> dict[str, Any]:
        try:
            return torch.load(io.BytesIO(self.reader.read_file(disk.STATE_FILE)), to_own_device, weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"checkpoint file {self.reader.folder / disk.STATE_FILE} {refused_object(error)}"
            ) from None

    def as_saved(self, tensors: Mapping[str, LocalShards]) -> Mapping[str, LocalShards]:
        return tensors


def load(
    folder: Location,
    model: nn.Module,
    optimizer: Optimizer | None,
    weights_only: bool = False,
    keep_rates: bool = False,
    grow_tables: bool = False,
    output_order: Sequence[str] = (),
) -> dict[str, Any]:
    ranks = Participants(model)
    background.wait(ranks)
    found = ranks.first(lambda: _read_index(folder))
    saved: _OwnCheckpoint | PlainCheckpoint
    if isinstance(found, PlainFolder):
        model = compat.uncompiled(model)
        saved = ranks.each(lambda: PlainCheckpoint(found, get_unwrapped_module(model), optimizer, keep_rates))
    else:
        saved = ranks.each(lambda: _OwnCheckpoint(folder, found))
        model = version_1.module_as_saved(model, found) if found["format_version"] == 1 else compat.uncompiled(model)
    ranks.each(lambda: saved.reader.check_files(ranks.rank, ranks.count))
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
    orders = ranks.each(lambda: choose_orders(contents.module, saved.saved_orders, output_order, folder))
    state = ranks.patiently(lambda: saved.read_state(contents))
    stateless = {key: table for key, table in every_table.items() if key not in contents.tables}

    def check_optimizers() -> None:
        problems = [schedule_misfit(contents.module, contents.tables, manifest["tables"], keep_rates)]
        if not keep_rates:
            problems.append(missing_state(stateless, manifest, isinstance(saved, _OwnCheckpoint)))
            problems.append(contents.dense and contents.dense.warmup_misfit(state["dense"]))
            problems += [f"{each}; pass keep_learning_rates=True" for each in getattr(saved, "lost_rates", ())]
        if problem := next(filter(None, problems), None):
            raise InputError(f"checkpoint {folder} does not fit this model: {problem}")

    if not weights_only:
        ranks.each(check_optimizers)

    saved_tables = {key: manifest["tables"][key] for key in contents.tables if key in manifest["tables"]}
    regrouped = {
        name: regrouping
        for key, table in saved_tables.items()
        for name, regrouping in regroupings(contents.tables[key], table["columns"]).items()
    }
    tensors = contents.model_tensors() | {name: regrouping.saved for name, regrouping in regrouped.items()}
    tensors |= ranks.each(lambda: contents.dense.make_room(state["dense"]) if contents.dense else {})
    saved.reader.fetch(saved.as_saved(tensors), ranks)

    def read(tensors: Mapping[str, LocalShards]) -> None:
        ranks.patiently(lambda: saved.reader.fill(saved.as_saved(tensors)))

    managed = ManagedLoad(contents, manifest, read)
    read(tensors)  # from here on the model changes
    take_orders(contents.module, orders)
    for regrouping in regrouped.values():
        regrouping.apply()
    clear_new_rows(contents, grown)
    managed.move_ids()
    ranks.each(lambda: run_load_hooks(contents.module, contents.state_dict, folder))
    if not weights_only:
        restore_schedules(contents.module, contents.tables, manifest["tables"], keep_rates)
    for table in stateless.values():
        table.clear()
    if contents.dense:
        add_new_rows(state["dense"], contents, grown)
        contents.dense.load(state["dense"], keep_rates)
    hand_over_learning_rates(contents.module)
    for note in () if ranks.rank else saved.notes:
        logger.warning("Checkpoint %s is loaded, but %s.", folder, note)
    return state["extra"]


def _read_index(folder: Location) -> dict[str, Any] | PlainFolder:
    """The manifest, or else the metadata of plain `torch.distributed.checkpoint`."""
    with suppress(OSError):  # which reading the manifest reports
        if (folder / METADATA).exists():
            if (folder / disk.MANIFEST).exists():
                raise InputError(
                    f"{folder} holds both a checkpoint of recplug and a plain torch.distributed.checkpoint, and "
                    f"either may be the newer; remove {METADATA} to load the first, or {disk.MANIFEST} for the second"
                )
            return PlainFolder(folder)
    return disk.read_manifest(folder)

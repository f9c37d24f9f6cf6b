"""Reads a checkpoint into a model."""

import io
import logging
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.model_parallel import get_unwrapped_module

from recplug.checkpoint import background, migrations
from recplug.checkpoint import folder as disk
from recplug.checkpoint.column_order import PooledCollection, SavedOrders, choose_orders, take_orders
from recplug.checkpoint.contents import ManagedLoad, ModelState, table_name
from recplug.checkpoint.optimizers import (
    hand_over_learning_rates,
    make_room_for_state,
    missing_state,
    regroupings,
    restore_schedules,
    schedule_misfit,
    to_own_device,
)
from recplug.checkpoint.plain import PlainCheckpoint, PlainFolder
from recplug.checkpoint.ranks import LocalShards, Participants
from recplug.checkpoint.reader import METADATA, DataReader, refused_object
from recplug.checkpoint.store import Location, inside, locate
from recplug.collisions.slots import mch_tables
from recplug.errors import InputError, clip
from recplug.utils import compat

logger = logging.getLogger("recplug")


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    weights_only: bool = False,
    keep_learning_rates: bool = False,
    grow_tables: bool = False,
    output_order: Sequence[str] = (),
) -> dict[str, Any]:
    """Loads a checkpoint into a model, whatever its plan and world size. Every rank of a sharded model has to call it.

    The model's pooled results take the saved order of keys. A load runs no code from the folder.

    Args:
        folder: The path or URL that `save_checkpoint` wrote, or plain `torch.distributed.checkpoint.save`.
        model: A model sharded by recplug or by TorchRec, or an unsharded one.
        optimizer: The optimizer that you step: the dense layers', or any nesting of TorchRec's wrappers.
        weights_only: Leaves out all optimizer state.
        keep_learning_rates: Loads the optimizers' state, but not their rates.
        grow_tables: Lets a table have more rows than were saved. Those keep their weights, and get no optimizer state.
        output_order: The order of the pooled keys in the saved model, where the checkpoint does not record it.

    Returns:
        The checkpoint's `extra`. For a plain folder, all that is neither the model's nor an optimizer's.

    Raises:
        InputError: If the checkpoint is damaged or does not fit. Nothing has changed then, unless it was a module's
            own load hook that refused.

    Example:
        recplug.save_checkpoint("ckpt", model, optimizer, extra={"step": 7})
        assert recplug.load_checkpoint("ckpt", model, optimizer) == {"step": 7}
    """
    return load(locate(folder), model, optimizer, weights_only, keep_learning_rates, grow_tables, output_order)


class _OwnCheckpoint:
    """One that `save_checkpoint` wrote. A `PlainCheckpoint` has the same methods."""

    def __init__(self, folder: Location, manifest: dict[str, Any]) -> None:
        self.manifest = migrations.upgraded_manifest(manifest)
        self.reader = DataReader(inside(folder, manifest["data"]), manifest["files"])
        self.notes: list[str] = []

    def tables_with_state(self) -> dict[str, Any]:
        return self.manifest["tables"]

    def saved_orders(self, collection: PooledCollection) -> SavedOrders:
        return migrations.saved_orders(collection, self.manifest, self.reader)

    def read_state(self, contents: ModelState) -> dict[str, Any]:
        try:
            state = torch.load(io.BytesIO(self.reader.read_file(disk.STATE_FILE)), to_own_device, weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"checkpoint file {self.reader.folder / disk.STATE_FILE} {refused_object(error)}"
            ) from None
        return migrations.upgraded_state(state, self.manifest)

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
        model = migrations.module_as_saved(model, found)
    ranks.each(lambda: saved.reader.check_files(ranks.rank, ranks.count))
    if not weights_only:
        ranks.each(lambda: make_room_for_state(get_unwrapped_module(model), saved.tables_with_state()))
    contents = ranks.each(
        lambda: ModelState.of(model, None if weights_only else optimizer, with_fused=not weights_only)
    )
    manifest = saved.manifest
    grown = ranks.each(lambda: _grown_tables(contents, manifest["weights"], grow_tables, folder))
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
    _clear_new_rows(contents, grown)
    managed.move_ids()
    ranks.each(lambda: _run_load_hooks(contents.module, contents.state_dict, folder))
    if not weights_only:
        restore_schedules(contents.module, contents.tables, manifest["tables"], keep_rates)
    for table in stateless.values():
        table.clear()
    if contents.dense:
        _add_new_rows(state["dense"], contents, grown)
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


def _grown_tables(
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


def _clear_new_rows(contents: ModelState, grown: Mapping[str, int]) -> None:
    """Zeroes the fused optimizers' state in the rows that the checkpoint lacks."""
    for key in grown.keys() & contents.tables.keys():
        for shards in contents.tables[key].state.values():
            for (row, _), shard in shards.local.items():
                shard[max(grown[key] - row, 0) :].zero_()


def _add_new_rows(dense: Sequence[Mapping[str, Any]], contents: ModelState, grown: Mapping[str, int]) -> None:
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


def _run_load_hooks(module: nn.Module, state: Mapping[str, Any], folder: Location) -> None:
    """Empties the tables' caches, and lets the other modules take back copied entries."""
    collections = dict(_collections(module))
    for collection in collections.values():
        for kernel in compat.kernels(collection):
            kernel.purge()
    if "" in collections:
        return
    # A collection's own load would hold a second copy of its padded and column-wise tables, so they stand aside.
    try:
        for path in collections:
            module.set_submodule(path, nn.Module())
        module.load_state_dict(state, strict=False)
    except (RuntimeError, AssertionError, InputError) as error:  # TorchRec's hooks assert
        raise InputError(
            f"checkpoint {folder} does not fit this model, which is now partly loaded: {clip(str(error), 400)}"
        ) from error
    finally:
        for path, collection in collections.items():
            module.set_submodule(path, collection)


def _collections(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, ShardedEmbeddingBagCollection | ShardedEmbeddingCollection):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _collections(child, f"{path}.{name}" if path else name)

"""Reads a checkpoint into a model. `load` lists the steps: first all the checks, and only then the changes."""

import io
import logging
import os
import pickle
from collections.abc import Collection, Iterator, Mapping, Sequence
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
from recplug.checkpoint.contents import ManagedLoad, ModelState, table_name, with_ids_aside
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
from recplug.collisions.slots import managed_tables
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


def load(
    folder: Location,
    model: nn.Module,
    optimizer: Optimizer | None,
    weights_only: bool = False,
    keep_rates: bool = False,
    grow_tables: bool = False,
    output_order: Sequence[str] = (),
    new_tables: Collection[str] = (),
) -> dict[str, Any]:
    """`load_checkpoint`, for a folder that is located already. It lacks the `new_tables`, which stay as they are."""
    ranks = Participants(model)
    background.wait(ranks)
    saved, model = _open_checkpoint(folder, model, optimizer, keep_rates, ranks)
    loading = _PendingLoad(folder, saved, ranks, weights_only, keep_rates)
    loading.match_model(model, optimizer, grow_tables, new_tables)
    loading.choose_column_orders(output_order)
    loading.read_dense_state_and_extra()
    loading.check_optimizers()
    loading.fetch_and_check_tensors()
    loading.check_managed_ids()
    # The model changes from here on, and only a module's own load hook can still refuse.
    loading.fill_model()
    loading.run_load_hooks()
    loading.restore_optimizers()
    for note in () if ranks.rank else saved.notes:
        logger.warning("Checkpoint %s is loaded, but %s.", folder, note)
    return loading.extra


class _OwnCheckpoint:
    """One that `save_checkpoint` wrote. A `PlainCheckpoint` has the same methods."""

    def __init__(self, folder: Location, manifest: dict[str, Any]) -> None:
        self.manifest = migrations.upgraded_manifest(manifest)
        self.reader = DataReader(inside(folder, manifest["data"]), manifest["files"])
        self.notes: list[str] = []
        self.lost_rates: list[str] = []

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


class _PendingLoad:
    """The steps of a load, in their order. Every rank takes each, and a refusal is raised on all of them."""

    def __init__(
        self,
        folder: Location,
        saved: _OwnCheckpoint | PlainCheckpoint,
        ranks: Participants,
        weights_only: bool,
        keep_rates: bool,
    ) -> None:
        self._folder, self._saved, self._ranks = folder, saved, ranks
        self._weights_only, self._keep_rates = weights_only, keep_rates

    def match_model(
        self, model: nn.Module, optimizer: Optimizer | None, grow_tables: bool, new_tables: Collection[str]
    ) -> None:
        """Finds the model's tensors, and checks their keys, shapes and kinds of optimizer against the manifest."""
        saved, ranks, with_optimizers = self._saved, self._ranks, not self._weights_only
        if with_optimizers:
            ranks.each(lambda: make_room_for_state(get_unwrapped_module(model), saved.tables_with_state()))
        whole = ranks.each(lambda: ModelState.of(model, optimizer if with_optimizers else None, with_optimizers))
        whole = ranks.each(lambda: with_ids_aside(whole.without_tables(new_tables), saved.manifest["weights"]))
        self._grown = ranks.each(lambda: _grown_tables(whole, saved.manifest["weights"], grow_tables, self._folder))
        shapes = saved.manifest["weights"] | {key: list(whole.weights[key].shape) for key in self._grown}
        if isinstance(saved, PlainCheckpoint) and with_optimizers and shapes == whole.describe_weights():
            tables = ranks.merge(whole.describe_tables())
            ranks.each(lambda: saved.match_optimizers(whole, tables))
        self._contents: ModelState = whole.without_untrained(saved.manifest)
        self._stateless = {key: table for key, table in whole.tables.items() if key not in self._contents.tables}
        ranks.each(lambda: self._contents.check_fits(saved.manifest | {"weights": shapes}, self._folder))

    def choose_column_orders(self, given: Sequence[str]) -> None:
        module = self._contents.module
        self._orders = self._ranks.each(lambda: choose_orders(module, self._saved.saved_orders, given, self._folder))

    def read_dense_state_and_extra(self) -> None:
        state = self._ranks.patiently(lambda: self._saved.read_state(self._contents))
        self._dense_state, self.extra = state["dense"], state["extra"]

    def check_optimizers(self) -> None:
        """Refuses rates, counts of steps and warm-ups that this model cannot take, and state that is missing."""
        contents, saved = self._contents, self._saved

        def check() -> None:
            problems = [schedule_misfit(contents.module, contents.tables, saved.manifest["tables"], self._keep_rates)]
            if not self._keep_rates:
                problems.append(missing_state(self._stateless, saved.manifest, isinstance(saved, _OwnCheckpoint)))
                problems.append(contents.dense.warmup_misfit(self._dense_state) if contents.dense else None)
                problems += [f"{each}; pass keep_learning_rates=True" for each in saved.lost_rates]
            if problem := next(filter(None, problems), None):
                raise InputError(f"checkpoint {self._folder} does not fit this model: {problem}")

        if not self._weights_only:
            self._ranks.each(check)

    def fetch_and_check_tensors(self) -> None:
        """Decides where each saved tensor will go, and verifies the checksums of the data."""
        contents, saved_tables = self._contents, self._saved.manifest["tables"]
        self._regroupings = {
            name: regrouping
            for key, table in contents.tables.items()
            if key in saved_tables
            for name, regrouping in regroupings(table, saved_tables[key]["columns"]).items()
        }
        self._tensors = contents.model_tensors() | {name: each.saved for name, each in self._regroupings.items()}
        self._tensors |= self._ranks.each(lambda: contents.dense.make_room(self._dense_state) if contents.dense else {})
        self._saved.reader.fetch(self._saved.as_saved(self._tensors), self._ranks)

    def check_managed_ids(self) -> None:
        self._managed = ManagedLoad(self._contents, self._saved.manifest, self._read)

    def fill_model(self) -> None:
        """Copies the weights and the tables' state in place, and adapts them to this model's plan and sizes."""
        self._read(self._tensors)
        take_orders(self._contents.module, self._orders)
        for regrouping in self._regroupings.values():
            regrouping.apply()
        _clear_new_rows(self._contents, self._grown)
        self._managed.move_ids()

    def run_load_hooks(self) -> None:
        """The model has yet to hear of the load, which has written straight into the tensors of its state dict."""
        self._ranks.each(lambda: _run_load_hooks(self._contents.module, self._contents.state_dict, self._folder))

    def restore_optimizers(self) -> None:
        contents = self._contents
        if not self._weights_only:
            restore_schedules(contents.module, contents.tables, self._saved.manifest["tables"], self._keep_rates)
        for table in self._stateless.values():
            table.clear()
        if contents.dense:
            _add_new_rows(self._dense_state, contents, self._grown)
            contents.dense.load(self._dense_state, self._keep_rates)
        hand_over_learning_rates(contents.module)

    def _read(self, tensors: Mapping[str, LocalShards]) -> None:
        self._ranks.patiently(lambda: self._saved.reader.fill(self._saved.as_saved(tensors)))


def _open_checkpoint(
    folder: Location, model: nn.Module, optimizer: Optimizer | None, keep_rates: bool, ranks: Participants
) -> tuple[_OwnCheckpoint | PlainCheckpoint, nn.Module]:
    """The checkpoint, with its files' sizes checked, and the part of a compiled model that has its keys."""
    found = ranks.first(lambda: _read_index(folder))
    if isinstance(found, PlainFolder):
        model = compat.uncompiled(model)
        saved = ranks.each(lambda: PlainCheckpoint(found, get_unwrapped_module(model), optimizer, keep_rates))
    else:
        saved = ranks.each(lambda: _OwnCheckpoint(folder, found))
        model = migrations.module_as_saved(model, found)
    ranks.each(lambda: saved.reader.check_files(ranks.rank, ranks.count))
    return saved, model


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
    """The saved number of rows of each table that has more in the model, by the keys of its weight and its slots.

    Such a table is loaded into its first rows, since a read leaves alone what the checkpoint lacks.
    """
    managed = [
        (f"{path}." if path else "", table)
        for path, owner in contents.module.named_modules()
        for table in compat.collision_modules(owner)
    ]
    slots = {table.weight_key: table.prefix for table in managed_tables(contents.module, contents.state_dict)}
    grown: dict[str, int] = {}
    shapes = contents.describe_weights()
    for key, own in shapes.items():
        shape = saved.get(key, own)
        if shape == own or not table_name(key) or not len(shape) == len(own) == 2:
            continue
        if key not in slots and any(key.startswith(path) and table == table_name(key) for path, table in managed):
            reason = "only a table of DynamicIds or an MCH module can grow, since others place their ids by its size"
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

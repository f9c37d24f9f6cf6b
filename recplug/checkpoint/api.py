"""save_checkpoint and load_checkpoint."""

import io
import logging
import os
import pickle
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import Optimizer
from torchrec.distributed.model_parallel import get_unwrapped_module

from recplug.checkpoint import folder as disk
from recplug.checkpoint.column_order import output_orders, warn_of_another_order
from recplug.checkpoint.contents import ModelState
from recplug.checkpoint.dense import to_own_device
from recplug.checkpoint.fused import hand_over_learning_rates, make_room_for_state, regroupings, restore_schedules
from recplug.checkpoint.hooks import run_load_hooks
from recplug.checkpoint.local_shards import in_small_chunks
from recplug.checkpoint.managed import rehome_loaded_ids
from recplug.checkpoint.planners import LoadPlanner, SavePlanner
from recplug.checkpoint.ranks import Participants
from recplug.errors import ConfigError
from recplug.utils import compat

logger = logging.getLogger("recplug")

_STATE_FILE = "state.pt"


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Saves the weights, the tables' optimizer state, the dense optimizer and `extra`, atomically.

    Every rank of a sharded model has to call it. A checkpoint that is in the folder stays whole until the new one is.

    Args:
        folder: A folder that all ranks can reach.
        model: A model sharded by recplug or by TorchRec, or an unsharded one.
        optimizer: The optimizer of the dense layers.
        extra: Tensors, numbers, strings, lists and dicts to keep beside the model. Rank 0's are saved.

    Raises:
        OSError: On every rank, if any cannot write.
        ConfigError: If the model, the optimizer or `extra` holds something that a checkpoint cannot.

    Example:
        recplug.save_checkpoint("ckpt", model, optimizer, extra={"step": step})
    """
    folder, ranks = Path(folder), Participants(model)
    contents = ranks.each(lambda: ModelState.of(compat.uncompiled(model), optimizer))
    state = ranks.each(lambda: _serialized(contents, extra) if ranks.rank == 0 else b"")
    data = folder / ranks.first(lambda: disk.new_data_folder(folder))
    try:
        ranks.each(lambda: _check_shared(data))
        tensors = {name: in_small_chunks(shards) for name, shards in contents.tensors().items()}
        ranks.transfer(dcp.save, storage_writer=dcp.FileSystemWriter(data), planner=SavePlanner(tensors))
        names = ranks.first(lambda: _finish_files(data, state))[ranks.rank :: ranks.count]
        files = ranks.merge(ranks.each(lambda: {name: disk.seal(data / name) for name in names}))
    except OSError as error:
        if ranks.rank == 0:
            shutil.rmtree(data, ignore_errors=True)
        raise OSError(f"cannot save a checkpoint in {folder}, which stays as it was: {error}") from error
    manifest = {
        "data": data.name,
        "files": files,
        "weights": contents.describe_weights(),
        "tables": ranks.merge(contents.describe_tables()),
        "dense": contents.dense and contents.dense.outline(),
        "output_orders": ranks.merge(output_orders(contents.module)),
    }
    ranks.first(lambda: disk.commit(folder, manifest))


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, *, weights_only: bool = False
) -> dict[str, Any]:
    """Loads a checkpoint into a model, whatever its plan and world size. Every rank of a sharded model has to call it.

    Args:
        folder: The folder that `save_checkpoint` wrote.
        model: A model sharded by recplug or by TorchRec, or an unsharded one.
        optimizer: The optimizer of the dense layers.
        weights_only: Leaves out all optimizer state.

    Returns:
        The checkpoint's `extra`.

    Raises:
        InputError: If the checkpoint is damaged or does not fit. Nothing has changed then, unless it was a module's
            own load hook that refused.

    Example:
        recplug.save_checkpoint("ckpt", model, optimizer, extra={"step": 7})
        assert recplug.load_checkpoint("ckpt", model, optimizer) == {"step": 7}
    """
    folder, ranks = Path(folder), Participants(model)
    manifest = ranks.first(lambda: disk.read_manifest(folder))
    if not all(key.startswith(compat.COMPILED_PREFIX) for key in manifest["weights"]):  # as 0.1.0 saved a compiled one
        model = compat.uncompiled(model)
    if not weights_only:
        ranks.each(lambda: make_room_for_state(get_unwrapped_module(model), manifest["tables"]))
    contents = ranks.each(
        lambda: ModelState.of(model, None if weights_only else optimizer, with_fused=not weights_only)
    )
    every_table, contents = contents.tables, contents.without_untrained(manifest["tables"])
    data, files = folder / manifest["data"], sorted(manifest["files"].items())

    def check() -> None:
        contents.check_fits(manifest, folder)
        for name, expected in files[ranks.rank :: ranks.count]:
            disk.verify(data / name, expected)

    ranks.each(check)
    state = ranks.each(lambda: torch.load(data / _STATE_FILE, to_own_device, weights_only=True))

    saved_tables = {key: manifest["tables"][key] for key in contents.tables if key in manifest["tables"]}
    regrouped = {
        name: regrouping
        for key, saved in saved_tables.items()
        for name, regrouping in regroupings(contents.tables[key], saved["columns"]).items()
    }
    tensors = contents.tensors() | {name: regrouping.saved for name, regrouping in regrouped.items()}
    ranks.transfer(dcp.load, storage_reader=dcp.FileSystemReader(data), planner=LoadPlanner(tensors))
    rehome_loaded_ids(contents)
    ranks.each(lambda: run_load_hooks(contents.module, contents.state_dict, folder))
    for regrouping in regrouped.values():
        regrouping.apply()
    restore_schedules(contents.tables, saved_tables)
    for key in sorted(every_table.keys() - contents.tables.keys()):
        if every_table[key].state:
            every_table[key].clear()
            logger.warning("Checkpoint %s has no optimizer state for %s, which starts with none.", folder, key)
    hand_over_learning_rates(contents.module)
    if contents.dense:
        contents.dense.load(state["dense"])
    ranks.first(lambda: warn_of_another_order(contents.module, manifest, folder))
    return state["extra"]


def _serialized(contents: ModelState, extra: Mapping[str, Any] | None) -> bytes:
    buffer = io.BytesIO()
    try:
        torch.save({"dense": contents.dense and contents.dense.save(), "extra": dict(extra or {})}, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), "meta", weights_only=True)  # now, and not when it is needed
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise ConfigError(
            "`extra` and the optimizer may hold only tensors, numbers, strings, lists and dicts, not NumPy values or "
            "other objects"
        ) from error
    return buffer.getvalue()


def _check_shared(data: Path) -> None:
    if not data.is_dir():
        raise OSError(f"this rank does not see {data}, which rank 0 made; all ranks need the same file system")


def _finish_files(data: Path, state: bytes) -> list[str]:
    (data / _STATE_FILE).write_bytes(state)
    return sorted(path.name for path in data.iterdir())

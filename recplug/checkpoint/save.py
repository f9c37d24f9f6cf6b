"""Writes a checkpoint."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import Optimizer

from recplug.checkpoint import folder as disk
from recplug.checkpoint.column_order import output_orders
from recplug.checkpoint.contents import ModelState
from recplug.checkpoint.local_shards import in_small_chunks
from recplug.checkpoint.lock import WriterLock
from recplug.checkpoint.planners import SavePlanner
from recplug.checkpoint.ranks import Participants
from recplug.checkpoint.store import Location, dcp_writer
from recplug.errors import ConfigError
from recplug.utils import compat


def save(folder: Location, model: nn.Module, optimizer: Optimizer | None, extra: Mapping[str, Any] | None) -> None:
    ranks = Participants(model)
    contents = ranks.each(lambda: ModelState.of(compat.uncompiled(model), optimizer))
    state = ranks.each(lambda: _serialized(contents, extra) if ranks.rank == 0 else b"")
    lock = WriterLock(folder)
    try:
        ranks.first(lock.acquire)
        _write(folder, ranks, contents, state)
    finally:
        lock.release()


def _write(folder: Location, ranks: Participants, contents: ModelState, state: bytes) -> None:
    data = folder / ranks.first(lambda: disk.new_data_folder(folder))
    try:
        ranks.each(lambda: disk.check_shared(data))
        tensors = {name: in_small_chunks(shards) for name, shards in contents.tensors().items()}
        ranks.transfer(dcp.save, storage_writer=dcp_writer(data), planner=SavePlanner(tensors))
        names = ranks.first(lambda: _finish_files(data, state))[ranks.rank :: ranks.count]
        files = ranks.merge(ranks.each(lambda: {name: disk.seal(data / name) for name in names}))
    except OSError as error:
        if ranks.rank == 0:
            disk.abandon(data)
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


def _finish_files(data: Location, state: bytes) -> list[str]:
    (data / disk.STATE_FILE).write_bytes(state)
    return sorted(path.name for path in data.iterdir())

"""Writes a checkpoint. `save` lists the steps. The last can go on in the background, where it uses no collective."""

import io
import os
import pickle
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from recplug.checkpoint import background
from recplug.checkpoint import folder as disk
from recplug.checkpoint.background import Mailbox
from recplug.checkpoint.column_order import output_orders
from recplug.checkpoint.contents import ModelState, waiting_ids
from recplug.checkpoint.lock import WriterLock
from recplug.checkpoint.ranks import LocalShards, Participants
from recplug.checkpoint.store import Location, locate
from recplug.checkpoint.writer import DataWriter, release_snapshot
from recplug.errors import ConfigError
from recplug.utils import compat, twa_state


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    asynchronous: bool = False,
) -> Future[None] | None:
    """Saves the weights, the tables' optimizer state, the dense optimizer and `extra`, atomically.

    Every rank of a sharded model has to call it. A checkpoint that is in the folder stays whole until the new one is.

    Args:
        folder: A folder that all ranks share: a path, or an fsspec URL as a string, such as `"s3://bucket/ckpt"`.
        model: A model sharded by recplug or by TorchRec, or an unsharded one.
        optimizer: The optimizer that you step: the dense layers', or any nesting of TorchRec's wrappers.
        extra: Tensors, numbers, strings, lists and dicts to keep beside the model. Rank 0's are saved, but the
            state of a `TWAMetric` is added up over the ranks.
        asynchronous: Copies the state to host memory, and writes it while training goes on. The next save or load
            waits for it, and so does the process at exit.

    Returns:
        With `asynchronous`, a future that is done once the checkpoint is complete, or has an `OSError` on every rank.

    Raises:
        OSError: On every rank, if any cannot write, if another save is writing to the folder, or if an asynchronous
            save has failed and nobody has read that.
        ConfigError: If the model, the optimizer or `extra` holds something that a checkpoint cannot.

    Example:
        recplug.save_checkpoint("ckpt", model, optimizer, extra={"step": step})
        saved = recplug.save_checkpoint("ckpt", model, optimizer, asynchronous=True)
        saved.result()
    """
    return save(locate(folder), model, optimizer, extra, asynchronous)


def save(
    folder: Location, model: nn.Module, optimizer: Optimizer | None, extra: Mapping[str, Any] | None, asynchronous: bool
) -> Future[None] | None:
    """`save_checkpoint`, for a folder that is located already."""
    if asynchronous and isinstance(folder, Path):
        folder = folder.absolute()  # the script may change its working folder during the write
    ranks = Participants(model)
    background.wait(ranks)
    if len(set(ranks.merge({ranks.rank: bool(asynchronous)}).values())) > 1:
        raise ConfigError("`asynchronous` differs between the ranks; give all of them the same")
    saving = _PendingSave(folder, ranks)
    try:
        saving.collect_state(model, optimizer, extra or {})
        saving.lock_folder()
        saving.make_data_folder()
        saving.plan_writes()
        if asynchronous:
            saving.take_snapshot()
    except BaseException:
        saving.close()
        raise
    if asynchronous:
        return background.start(saving.write_and_commit)
    saving.write_and_commit()
    return None


def snapshot_bytes(model: nn.Module, optimizer: Optimizer | None) -> int:
    """The most that this rank's snapshot takes."""
    tensors = ModelState.of(compat.uncompiled(model), optimizer).tensors()
    return sum(shard.nbytes for shards in tensors.values() for shard in shards.local.values())


class _PendingSave:
    """The steps of a save, in their order. Every rank takes each, and a failure is raised on all of them."""

    def __init__(self, folder: Location, ranks: Participants) -> None:
        self._folder, self._ranks, self._lock = folder, ranks, WriterLock(folder)
        self._mailbox: Mailbox | None = None
        self._is_draft = False  # whether rank 0 has a data folder that the manifest cannot name

    def collect_state(self, model: nn.Module, optimizer: Optimizer | None, extra: Mapping[str, Any]) -> None:
        """Finds this rank's shards, describes the model for the manifest, and serializes the rest on rank 0."""
        ranks = self._ranks
        contents = ranks.each(lambda: ModelState.of(compat.uncompiled(model), optimizer))
        extra = _with_twa_of_all_ranks(contents, extra, ranks)
        self._state = ranks.each(lambda: _serialized(contents, extra) if ranks.rank == 0 else b"")
        waiting, waiting_tensors = waiting_ids(contents, ranks)
        self._manifest = {
            "weights": contents.describe_weights(),
            "tables": ranks.merge(contents.describe_tables()),
            "frozen": contents.frozen(),
            "waiting": waiting,
            "dense": contents.dense and contents.dense.outline(),
            "output_orders": ranks.merge(output_orders(contents.module)),
        }
        self._tensors: dict[str, LocalShards] = ranks.each(contents.tensors) | waiting_tensors

    def lock_folder(self) -> None:
        """Rank 0 may have to wait until a dead writer's lease has run out."""
        self._ranks.patiently(lambda: None if self._ranks.rank else self._lock.acquire())

    def make_data_folder(self) -> None:
        with self._explained():
            self._data = self._folder / self._ranks.first(lambda: disk.new_data_folder(self._folder))
            self._is_draft = self._ranks.rank == 0
            self._ranks.each(lambda: disk.check_shared(self._data))

    def plan_writes(self) -> None:
        with self._explained():
            self._writer = self._ranks.each(lambda: DataWriter(self._data, self._tensors))
            self._tensors = {}  # some are copies, which a background save must not keep beside its snapshot
            self._writer.plan(self._ranks)

    def take_snapshot(self) -> None:
        """After this, the save needs neither the model nor its process group."""
        ranks = self._ranks
        with self._explained():
            ranks.each(self._writer.take_snapshot)
            self._mailbox = ranks.each(lambda: Mailbox(self._data, ranks.rank, ranks.count))

    def write_and_commit(self) -> None:
        """Every rank writes its shards, and then rank 0 replaces the manifest."""
        with closing(self):
            (self._mailbox or self._ranks).conclude(self._write_shards, self._commit)

    def close(self) -> None:
        if self._mailbox:
            release_snapshot()
        if self._is_draft:
            disk.abandon(self._data)
        self._lock.release()

    def _write_shards(self) -> Any:
        with self._explained():
            return self._writer.write_shards()

    def _commit(self, written: list[Any]) -> None:
        with self._explained():
            files = self._writer.finish(written, self._state)
            self._lock.check()
        self._is_draft = False
        with self._explained("holds the old one or the new"):
            disk.commit(self._folder, {"data": self._data.name, "files": files, **self._manifest})
        self._lock.release()  # before any rank hears that the save is over

    @contextmanager
    def _explained(self, state: str = "stays as it was") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(f"cannot save a checkpoint in {self._folder}, which {state}: {error}") from error


def _with_twa_of_all_ranks(contents: ModelState, extra: Mapping[str, Any], ranks: Participants) -> dict[str, Any]:
    """Only rank 0's `extra` and unsharded tensors are written, and an unsynced TWA state has one rank's sums."""
    own = {"model": contents.state_dict, "extra": dict(extra)}
    if ranks.count == 1:
        return own["extra"]
    merged = twa_state.over_all_ranks(ranks.merge({ranks.rank: twa_state.unsynced_entries(own)}))
    for (part, key, *_), entry in merged.items():
        if part == "model":
            contents.state_dict[key].copy_(entry)  # which is a copy of the metric's sums
    return twa_state.with_entries(own["extra"], merged, ("extra",))


def _serialized(contents: ModelState, extra: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    try:
        torch.save({"dense": contents.dense and contents.dense.save(), "extra": dict(extra)}, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), "meta", weights_only=True)  # now, and not when it is needed
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise ConfigError(
            "`extra` and the optimizer may hold only tensors, numbers, strings, lists and dicts, not NumPy values or "
            "other objects"
        ) from error
    return buffer.getvalue()

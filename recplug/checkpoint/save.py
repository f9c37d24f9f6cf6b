"""Writes a checkpoint. The call plans it with collectives, and the rest can go on in the background without any."""

import io
import os
import pickle
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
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
    if asynchronous and isinstance(folder, Path):
        folder = folder.absolute()  # the script may change its working folder during the write
    ranks = Participants(model)
    background.wait(ranks)
    if len(set(ranks.merge({ranks.rank: bool(asynchronous)}).values())) > 1:
        raise ConfigError("`asynchronous` differs between the ranks; give all of them the same")
    contents = ranks.each(lambda: ModelState.of(compat.uncompiled(model), optimizer))
    extra = _with_twa_of_all_ranks(contents, extra or {}, ranks)
    state = ranks.each(lambda: _serialized(contents, extra) if ranks.rank == 0 else b"")
    waiting, waiting_tensors = waiting_ids(contents, ranks)
    manifest = {
        "weights": contents.describe_weights(),
        "tables": ranks.merge(contents.describe_tables()),
        "frozen": contents.frozen(),
        "waiting": waiting,
        "dense": contents.dense and contents.dense.outline(),
        "output_orders": ranks.merge(output_orders(contents.module)),
    }
    with ExitStack() as cleanup:
        pending = _PendingSave(folder, ranks, state, manifest)
        cleanup.callback(pending.close)
        pending.begin(ranks.each(contents.tensors) | waiting_tensors, asynchronous)
        if not asynchronous:
            pending.write()
            return None
        later = cleanup.pop_all()

    def write() -> None:
        with later:
            later.callback(release_snapshot)
            pending.write()

    return background.start(write)


def snapshot_bytes(model: nn.Module, optimizer: Optimizer | None) -> int:
    """The most that this rank's snapshot takes."""
    tensors = ModelState.of(compat.uncompiled(model), optimizer).tensors()
    return sum(shard.nbytes for shards in tensors.values() for shard in shards.local.values())


class _PendingSave:
    def __init__(self, folder: Location, ranks: Participants, state: bytes, manifest: dict[str, Any]) -> None:
        self._folder, self._ranks, self._state, self._manifest = folder, ranks, state, manifest
        self._lock = WriterLock(folder)
        self._peers: Participants | Mailbox = ranks
        self._is_draft = False  # whether rank 0 has a data folder that the manifest cannot name

    def begin(self, tensors: Mapping[str, LocalShards], asynchronous: bool) -> None:
        """A collective. After it, an asynchronous save needs neither the model nor its process group."""
        ranks = self._ranks
        ranks.patiently(lambda: None if ranks.rank else self._lock.acquire())  # a dead writer's lease has to run out
        with self._explained():
            self._data = data = self._folder / ranks.first(lambda: disk.new_data_folder(self._folder))
            self._is_draft = ranks.rank == 0
            ranks.each(lambda: disk.check_shared(data))
            self._writer = ranks.each(lambda: DataWriter(data, tensors))
            self._writer.plan(ranks)
            if asynchronous:
                ranks.each(self._writer.take_snapshot)
                self._peers = ranks.each(lambda: Mailbox(data, ranks.rank, ranks.count))

    def write(self) -> None:
        self._peers.conclude(self._write_shards, self._commit)

    def close(self) -> None:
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

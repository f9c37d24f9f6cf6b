"""Writes an update. Each rank writes the changed rows of its own shards, and then rank 0 commits the manifest."""

import logging
import os
import uuid
import weakref
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from recplug.checkpoint import folder as disk
from recplug.checkpoint.column_order import output_orders
from recplug.checkpoint.lock import WriterLock
from recplug.checkpoint.ranks import CHUNK_BYTES, Participants
from recplug.checkpoint.store import Location, locate, sync
from recplug.collisions.dynamic import BaseDynamicIds
from recplug.errors import ConfigError, InputError
from recplug.serving.changes import ShardRecord, changed, fingerprints, gone
from recplug.serving.quantize import check_dtype, quantized
from recplug.serving.updates import UPDATE, ServedState, numbers_in, unwrapped, update_folder

logger = logging.getLogger("recplug")

_REMEMBERED_FOLDERS = 8  # each costs 8 bytes a row. One that has been forgotten gets a full update

Files = list[dict[str, Any]]  # their entries in the manifest
Place = tuple[str, tuple[int, ...]]  # a shard's key in the state dict, and its offsets


class _Published(NamedTuple):
    """The last update that a model has written to a folder."""

    id: str
    layout: Any  # what has to stay the same for the next update to build on it
    shards: dict[Place, ShardRecord]


_published: weakref.WeakKeyDictionary[nn.Module, dict[str, _Published]] = weakref.WeakKeyDictionary()


def publish(folder: str | os.PathLike[str], model: nn.Module, dtype: str = "fp32", *, full: bool = False) -> int:
    """Writes an update for the model's served copies, which take it by `recplug.apply_updates`.

    The first update has the whole model. A later one has the rows that have changed, the ids that came and went, and
    the dense layers. It has everything again if the folder's last update is not this model's, as after a resume.
    Every rank of a sharded model has to call it, between two steps. An update appears whole or not at all.

    Args:
        folder: A folder that all ranks share: a path, or an fsspec URL as a string.
        model: A model sharded by recplug or by TorchRec, or an unsharded one.
        dtype: The type of the tables' rows: `"fp32"`, `"fp16"`, or `"int8"` with a scale for each row. The dense
            layers keep their own.
        full: Whether to write the whole model in any case, after which the earlier updates can be deleted.

    Returns:
        The update's number. A folder's updates count from 1.

    Raises:
        OSError: On every rank, if any cannot write, or if another process is publishing to the folder.
        InputError: On every rank, if a weight is NaN or infinite, or too large for `dtype`.
        ConfigError: If `dtype` is unknown, or a managed table has another module than `DynamicIds`.

    Example:
        number = recplug.publish("updates", model, dtype="int8")
    """
    module, ranks = unwrapped(model), Participants(model)
    ranks.each(lambda: check_dtype(dtype))
    if len(set(ranks.merge({ranks.rank: dtype}).values())) > 1:
        raise ConfigError("`dtype` differs between the ranks; give all of them the same")
    root, state = ranks.each(lambda: (locate(folder), ServedState.of(module)))
    name, lock = str(root.resolve() if isinstance(root, Path) else root), WriterLock(root)
    by_folder = _published.setdefault(module, {})
    try:
        ranks.patiently(lambda: None if ranks.rank else lock.acquire())
        number, published = _write_update(root, module, state, dtype, ranks, lock, by_folder.get(name), full)
    except OSError as error:
        raise OSError(f"cannot publish to {root}: {error}") from error
    finally:
        lock.release()
    # Only now, so that the update after a failed one has its changes too.
    by_folder.pop(name, None)
    by_folder[name] = published
    for oldest in list(by_folder)[:-_REMEMBERED_FOLDERS]:
        del by_folder[oldest]
    return number


def _write_update(
    root: Location,
    module: nn.Module,
    state: ServedState,
    dtype: str,
    ranks: Participants,
    lock: WriterLock,
    before: _Published | None,
    full: bool,
) -> tuple[int, _Published]:
    places, tensors = _places_to_write(state, ranks), state.describe()
    layout = dtype, tensors, {place: (shard.shape, shard.dtype) for place, shard in places.items()}
    number, last, update_id = ranks.first(lambda: (*_next_update(root), uuid.uuid4().hex))
    follows = before is not None and last is not None and (before.id, before.layout) == (last["id"], layout)
    follows = all(ranks.merge({ranks.rank: follows and not full}).values())
    if before and last and before.id != last["id"] and ranks.rank == 0:
        logger.warning(
            "the last update in %s is not the one that this model wrote, so it writes a full one. If two trainers "
            "share the folder, served copies switch between their models; give each its own",
            root,
        )
    manifest = {
        "number": number,
        "id": update_id,
        "parent": last["id"] if follows else None,
        "last_full": last["last_full"] if follows else number,
        "dtype": dtype,
        "tensors": tensors,
        "output_orders": ranks.merge(output_orders(module)),
    }
    folder = update_folder(root, number)
    data = folder / ranks.first(lambda: disk.new_data_folder(folder, UPDATE))
    writer = _ShardWriter(data, ranks.rank, dtype, before.shards if before and follows else {})
    parameters = {key for key, _ in module.named_parameters(remove_duplicate=False)}
    is_draft = ranks.rank == 0

    def write() -> tuple[Files, Files]:
        disk.check_shared(data)
        for place, shard in places.items():
            if place[0] in state.tables:
                writer.add_table(place, shard, state.id_maps.get(place[0]))
            else:
                writer.add_dense(place, shard, is_parameter=place[0] in parameters)
        return writer.finish()

    def commit(by_rank: list[tuple[Files, Files]]) -> None:
        nonlocal is_draft
        lock.check()
        sync(root)
        # Ids go before any come, since one may have moved to another rank, or have left its row to another.
        is_draft, files = False, [file for kind in (0, 1) for own in by_rank for file in own[kind]]
        disk.commit(folder, {"data": data.name, **manifest, "files": files}, UPDATE)
        lock.release()  # before any rank hears that the update is there

    try:
        ranks.conclude(write, commit)
    finally:
        if is_draft:
            disk.abandon(data)
    return number, _Published(update_id, layout, writer.records)


def _places_to_write(state: ServedState, ranks: Participants) -> dict[Place, Tensor]:
    """This rank's shards, less those that a lower rank has too, such as replicas and dense layers."""
    own = {
        (key, offsets): shard
        for key, shards in (state.tables | state.dense).items()
        for offsets, shard in shards.local.items()
    }
    by_rank = ranks.merge({ranks.rank: list(own)})
    taken = {place for rank in range(ranks.rank) for place in by_rank[rank]}
    return {place: shard for place, shard in own.items() if place not in taken}


def _next_update(root: Location) -> tuple[int, dict[str, Any] | None]:
    """The next number, and the last update, unless a served copy that starts now could not get as far as that."""
    if not (numbers := numbers_in(root)):
        return 1, None
    with suppress(InputError):
        last = disk.read_manifest(update_folder(root, numbers[-1]), UPDATE)
        if last["number"] == numbers[-1] and set(range(last["last_full"], numbers[-1])) <= set(numbers):
            return numbers[-1] + 1, {"id": last["id"], "last_full": last["last_full"]}
    return numbers[-1] + 1, None


class _ShardWriter:
    """Writes a rank's parts into files of about `CHUNK_BYTES`, so that it never holds a copy of a whole shard."""

    def __init__(self, data: Location, rank: int, dtype: str, before: dict[Place, ShardRecord]) -> None:
        self._data, self._rank, self._dtype, self._before = data, rank, dtype, before
        self.records: dict[Place, ShardRecord] = {}
        self._files: Files = []
        self._parts: list[dict[str, Any]] = []  # of the file that is being filled
        self._tensors: dict[str, Tensor] = {}
        self._bytes = 0
        self._gone: dict[str, Tensor] = {}

    def add_table(self, place: Place, shard: Tensor, id_map: BaseDynamicIds | None) -> None:
        (key, (first_row, column)), before, rows = place, self._before.get(place), None
        if id_map is None:
            now = ShardRecord(fingerprints(shard))
        else:
            ids, rows = id_map.held()
            ids, order = ids.sort()
            rows = rows[order] - first_row
            now = ShardRecord(fingerprints(shard)[rows], ids)
        self.records[place] = now
        if (went := gone(now, before)) is not None:
            self._gone[key] = went
        for chunk in changed(now, before).split(max(CHUNK_BYTES // (4 * shard.size(1)), 1)):
            if not len(chunk):
                continue
            values = shard[(chunk if rows is None else rows[chunk]).to(shard.device)]
            try:
                _check_finite(values)
                values, scales = quantized(values, self._dtype)
            except InputError as error:
                raise InputError(f"cannot publish {key}: {error}") from None
            names = {"rows": chunk + first_row} if now.ids is None else {"ids": now.ids[chunk]}
            self._add({"key": key, "column": column}, values=values, scales=scales, **names)

    def add_dense(self, place: Place, shard: Tensor, is_parameter: bool) -> None:
        try:
            if is_parameter:  # a buffer may well hold infinities, as a mask does
                _check_finite(shard)
        except InputError as error:
            raise InputError(f"cannot publish {place[0]}: {error}") from None
        # A copy, because safetensors refuses tensors that share memory, as tied ones do.
        self._add({"key": place[0], "offsets": list(place[1])}, values=shard.to("cpu", copy=True))

    def finish(self) -> tuple[Files, Files]:
        """The manifest's entries for this rank's files: those with the ids that have gone, and the others."""
        self._write_file()
        others = len(self._files)
        for key, ids in self._gone.items():
            self._add({"key": key}, gone=ids)
        self._write_file()
        return self._files[others:], self._files[:others]

    def _add(self, part: dict[str, Any], **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            if tensor is not None:
                self._tensors[f"{len(self._parts)}.{name}"] = tensor.cpu().contiguous()
                self._bytes += tensor.nbytes
        self._parts.append(part)
        if self._bytes >= CHUNK_BYTES:
            self._write_file()

    def _write_file(self) -> None:
        if self._parts:
            name, content = f"{self._rank}-{len(self._files)}.safetensors", safetensors.torch.save(self._tensors)
            (self._data / name).write_bytes(content)
            sync(self._data / name)
            self._files.append({"name": name, "crc32": zlib.crc32(content), "parts": self._parts})
            self._parts, self._tensors, self._bytes = [], {}, 0


def _check_finite(weights: Tensor) -> None:
    if not torch.isfinite(weights).all():
        raise InputError("it has a NaN or an infinity, so training has diverged; resume from an earlier checkpoint")

"""torch's storage writer, step by step, so that all collectives come before the first byte is written."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import PurePath
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from recplug.checkpoint import snapshot
from recplug.checkpoint.folder import STATE_FILE
from recplug.checkpoint.local_shards import LocalShards, in_small_chunks
from recplug.checkpoint.ranks import Participants
from recplug.checkpoint.store import Location, dcp_writer, sync
from recplug.utils import compat

Fingerprints = dict[str, list[int]]  # each file's size and CRC-32


class DataWriter:
    """Fills a data folder."""

    def __init__(self, data: Location, tensors: Mapping[str, LocalShards]) -> None:
        self._data = data
        self._tensors = {name: in_small_chunks(shards) for name, shards in tensors.items()}
        self._files: Fingerprints = {}
        self._storage = dcp_writer(data)
        self._storage.sync_files = False  # torch 2.13 syncs its files before it flushes them
        self._storage.fs.create_stream = lambda path, mode: self._create(PurePath(path).name)

    def plan(self, ranks: Participants) -> None:
        """A collective. Of the ranks that have the same shard, the lowest writes it."""
        planner = _SavePlanner(self._tensors)
        self._storage.set_up_storage_writer(ranks.rank == 0)
        local_plans = ranks.collect(planner.create_local_plan())

        def plan_all() -> Any:
            plans, self._metadata = planner.create_global_plan(local_plans)
            return self._storage.prepare_global_plan(plans)

        self._plan = ranks.scatter(ranks.each(lambda: None if ranks.rank else plan_all()))

    def take_snapshot(self) -> None:
        """Copies the shards that this rank writes, and lets go of the model's."""
        own = {(item.index.fqn, tuple(item.index.offset)) for item in self._plan.items}
        self._tensors = snapshot.take(
            {
                name: replace(shards, local={at: shard for at, shard in shards.local.items() if (name, at) in own})
                for name, shards in self._tensors.items()
            }
        )
        self._storage.per_thread_copy_ahead = 0  # or the writing thread would open a context on GPU 0

    def write_shards(self) -> tuple[list[Any], Fingerprints]:
        """Says where each chunk lies, in values that JSON can hold."""
        try:
            results = self._storage.write_data(self._plan, _SavePlanner(self._tensors)).wait()
        finally:
            self._tensors = {}
        chunks = [
            (index.fqn, list(index.offset), index.index, place.relative_path, place.offset, place.length)
            for index, place in ((each.index, each.storage_data) for each in results)
        ]
        return chunks, self._files

    def finish(self, written: list[tuple[list[Any], Fingerprints]], state: bytes) -> Fingerprints:
        """On rank 0, with what `write_shards` gave on every rank."""
        results = [
            WriteResult(MetadataIndex(name, offsets, hint), size, compat.storage_info(file, start, size))
            for chunks, _ in written
            for name, offsets, hint, file, start, size in chunks
        ]
        self._storage.finish(self._metadata, [results])
        with self._create(STATE_FILE) as file:
            file.write(state)
        files = self._files | {name: each for _, own in written for name, each in own.items()}
        return {name.removesuffix(".tmp"): each for name, each in files.items()}  # torch has renamed its metadata

    @contextmanager
    def _create(self, name: str) -> Iterator["_ChecksummedFile"]:
        path = self._data / name
        try:
            with path.open("wb") as raw:
                file = _ChecksummedFile(raw)
                try:
                    yield file
                finally:
                    if file.failure:  # torch.save hides it behind an error of its own
                        raise file.failure
            sync(path)
        except OSError:
            with suppress(OSError):  # which leaves a full disk room for telling the other ranks
                path.unlink()
            raise
        self._files[name] = [file.size, file.checksum]


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, entries: Mapping[str, LocalShards]) -> None:
        super().__init__(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
        self._entries = entries

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, shards in self._entries.items():
            for offsets, shard in shards.local.items():
                chunk = dcp.ChunkStorageMetadata(torch.Size(offsets), shard.size())
                data = TensorWriteData(chunk, TensorProperties(dtype=shards.dtype), torch.Size(shards.shape))
                items.append(dcp.WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        return self._entries[index.fqn].local[tuple(index.offset or ())]


class _ChecksummedFile:
    def __init__(self, raw: IO[bytes]) -> None:
        self._raw = raw
        self.size = self.checksum = 0
        self.failure: Exception | None = None

    def write(self, block: Any) -> int:
        try:
            self._raw.write(block)
        except Exception as error:
            self.failure = self.failure or error
            raise
        size = memoryview(block).nbytes
        self.size, self.checksum = self.size + size, zlib.crc32(block, self.checksum)
        return size

    def tell(self) -> int:
        return self.size

    def flush(self) -> None:
        """Left to the end of the file, like `close`."""

    def close(self) -> None:
        pass

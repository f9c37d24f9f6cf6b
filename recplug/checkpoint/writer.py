"""Fills a save's data folder through torch's storage writer, with all collectives before the first byte is written."""

import itertools
import mmap
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from recplug.checkpoint.folder import STATE_FILE
from recplug.checkpoint.ranks import LocalShards, Participants, in_small_chunks
from recplug.checkpoint.store import Location, Url, sync
from recplug.utils import compat

_Fingerprints = dict[str, list[int]]  # each file's size and CRC-32

_CACHE_LINE = 64

_snapshot_memory: list[mmap.mmap] = []


class DataWriter:
    """Fills a data folder."""

    def __init__(self, data: Location, tensors: Mapping[str, LocalShards]) -> None:
        self._data = data
        self._tensors = {name: in_small_chunks(shards) for name, shards in tensors.items()}
        self._files: _Fingerprints = {}
        self._storage = _storage_writer(data)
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
        self._tensors = _snapshot(
            {
                name: replace(shards, local={at: shard for at, shard in shards.local.items() if (name, at) in own})
                for name, shards in self._tensors.items()
            }
        )
        self._storage.per_thread_copy_ahead = 0  # or the writing thread would open a context on GPU 0

    def write_shards(self) -> tuple[list[Any], _Fingerprints]:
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

    def finish(self, written: list[tuple[list[Any], _Fingerprints]], state: bytes) -> _Fingerprints:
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


def _storage_writer(data: Location) -> Any:
    """torch's own `StorageWriter` for the folder."""
    if isinstance(data, Path):
        return dcp.FileSystemWriter(data)
    writer: Any = dcp.FileSystemWriter("", sync_files=False)  # or it syncs every local disk
    writer.fs, writer.path = _Files(data), str(data)
    return writer


class _Files:
    """What torch's writer asks of a file system, for the files of one folder.

    torch's fsspec adapter takes paths for patterns, so its rename fails under `run[1]` and misplaces the metadata under
    `a*b`. It also makes a bucket of a misspelt name.
    """

    def __init__(self, data: Url) -> None:
        self._data = data

    def concat_path(self, path: str, suffix: str) -> str:
        return suffix

    def mkdir(self, path: str) -> None:
        self._data.mkdir()

    def exists(self, name: str) -> bool:
        return (self._data / name).exists()

    def rm_file(self, name: str) -> None:
        (self._data / name).unlink()

    def rename(self, name: str, new_name: str) -> None:
        (self._data / new_name).write_bytes((self._data / name).read_bytes())  # only the metadata, before the commit
        self.rm_file(name)


def _snapshot(tensors: Mapping[str, LocalShards]) -> dict[str, LocalShards]:
    """Copies the shards to host memory, over the last snapshot.

    Faulting fresh pages in costs several times as much as filling them. So the memory stays mapped between saves, and
    is marked as free: the system takes it back only when it runs short.
    """
    shards = [shard for entry in tensors.values() for shard in entry.local.values()]
    starts = [0, *itertools.accumulate(shard.nbytes + -shard.nbytes % _CACHE_LINE for shard in shards)]
    memory = _reserve(starts.pop())
    copies = (_like(shard, memory, start).copy_(shard) for shard, start in zip(shards, starts, strict=True))
    return {name: replace(entry, local={at: next(copies) for at in entry.local}) for name, entry in tensors.items()}


def release_snapshot() -> None:
    """The snapshot's values are undefined from here on."""
    for memory in _snapshot_memory:
        _advise(memory, mmap.MADV_FREE)


def _reserve(size_bytes: int) -> mmap.mmap:
    if not _snapshot_memory or len(_snapshot_memory[0]) < size_bytes:
        _snapshot_memory.clear()
        try:
            memory = mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise OSError(f"no memory for a snapshot of {size_bytes:,} bytes; leave out asynchronous=True") from error
        _advise(memory, mmap.MADV_HUGEPAGE)
        _snapshot_memory.append(memory)
    return _snapshot_memory[0]


def _advise(memory: mmap.mmap, advice: int) -> None:
    with suppress(OSError):  # a kernel may refuse advice
        memory.madvise(advice)


def _like(shard: torch.Tensor, memory: mmap.mmap, start: int) -> torch.Tensor:
    """Has a storage of exactly its size, or torch's writer would copy it again."""
    if not shard.numel():
        return torch.empty_like(shard, device="cpu")
    return torch.frombuffer(memory, dtype=shard.dtype, count=shard.numel(), offset=start).view(shard.shape)

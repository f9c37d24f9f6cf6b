"""Reads a `torch.distributed.checkpoint` folder, and runs no code from it.

torch's own reader unpickles the metadata and every entry that is no tensor, and seeks in a way that makes an object
store send most bytes twice. Here a rank fetches its chunks once and checks them, and only then are they copied.
"""

import io
import os
import pickle
import re
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from recplug.checkpoint.ranks import LocalShards, Participants
from recplug.checkpoint.store import Location, inside, read_range, size_of
from recplug.errors import InputError, clip

METADATA = ".metadata"
_REQUEST_BYTES = 1 << 25
_METADATA_MODULES = ("torch.distributed.", "torch.serialization.", "pathlib.")


class FileRange(NamedTuple):
    file: str
    start: int
    stop: int

    @property
    def writer(self) -> int:
        """The rank, by torch's name for the file."""
        found = re.match(r"__(\d+)_", self.file)
        return int(found[1]) if found else 0


class SavedChunk(NamedTuple):
    offsets: tuple[int, ...]
    shape: tuple[int, ...] | None  # None for an entry that is no tensor
    place: FileRange  # of what `torch.save` wrote


class SavedEntry(NamedTuple):
    shape: list[int] | None
    dtype: Any
    chunks: list[SavedChunk]


class DataReader:
    """`files` has each file's size and CRC-32, where the manifest records them."""

    def __init__(self, folder: Location, files: Mapping[str, list[int]] | None = None) -> None:
        self.folder, self._files = folder, files or {}
        self._spool: IO[bytes] | None = None  # a temporary file for what comes from a URL
        self._spooled: dict[FileRange, int] = {}  # where each chunk starts in it
        content = self.read_file(METADATA)
        try:
            metadata = _MetadataUnpickler(io.BytesIO(content)).load()
            self.entries = _entries(metadata)
            self.keys = {name: tuple((metadata.planner_data or {}).get(name, [name])) for name in self.entries}
        except Exception as error:  # a damaged pickle can raise anything
            raise self._damaged(METADATA, f"cannot be read: {clip(repr(error))}") from error
        for name in {*self._files, *(place.file for place in self._places())}:
            inside(folder, name)

    @property
    def world_size(self) -> int:
        """Of the save. Without a manifest, the last ranks are missed if they had nothing to write."""
        return 1 + max(place.writer for place in (*self._places(), *(FileRange(name, 0, 0) for name in self._files)))

    def read_file(self, name: str) -> bytes:
        with self._reading(name):
            content = (self.folder / name).read_bytes()
        if self._files and [len(content), zlib.crc32(content)] != self._files.get(name):
            raise self._damaged(name, "is damaged: its checksum differs")
        return content

    def check_files(self, rank: int, world_size: int) -> None:
        """Checks the sizes of this rank's share of the files."""
        ends = {place.file: place.stop for place in sorted(self._places())}
        sizes = {name: size for name, (size, _) in self._files.items()} or ends
        for name, expected in sorted(sizes.items())[rank::world_size]:
            with self._reading(name):
                found = size_of(self.folder / name)
            if found < expected or (self._files and found > expected):
                raise self._damaged(name, f"is truncated or extended: {found:,} bytes, not {expected:,}")

    def fetch(self, tensors: Mapping[str, LocalShards], ranks: Participants) -> None:
        """A collective, which raises on every rank if the data is damaged. The tensors only say what a rank needs."""
        chunks = ranks.each(lambda: self._targets(tensors))
        own = {chunk.place for chunk in chunks}
        # A checksum covers a whole file, so the ranks also share out what none of them needs.
        spare = sorted(self._places() - ranks.merge(dict.fromkeys(own)).keys()) if self._files else []
        first, end = (len(spare) * rank // ranks.count for rank in (ranks.rank, ranks.rank + 1))
        checksums = ranks.patiently(lambda: self._download(own, spare[first:end]))
        checksums = ranks.merge(checksums) | checksums
        ranks.each(lambda: self._check_sums(checksums))
        ranks.patiently(lambda: self._check_contents(chunks))

    def fill(self, tensors: Mapping[str, LocalShards]) -> None:
        """Copies the saved values into the shards. What lies outside the saved tensor stays as it is."""
        for chunk, targets in self._targets(tensors).items():
            saved = self._decode(chunk)
            for target, region in targets:
                target.copy_(saved[region])

    def read(self, names: Iterable[str]) -> dict[str, Any]:
        """Whole entries, on the CPU. It takes no collective."""
        entries = {name: self.entries[name] for name in names}
        chunks = [chunk for entry in entries.values() for chunk in entry.chunks]
        self._download({chunk.place for chunk in chunks})
        self._check_contents(chunks)
        values = {
            name: self._decode(entry.chunks[0])
            if entry.shape is None
            else torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
            for name, entry in entries.items()
        }
        self.fill({name: LocalShards.of(name, values[name]) for name in entries if entries[name].shape is not None})
        return values

    def _places(self) -> set[FileRange]:
        return {chunk.place for entry in self.entries.values() for chunk in entry.chunks}

    def _targets(self, tensors: Mapping[str, LocalShards]) -> dict[SavedChunk, list[tuple[torch.Tensor, Any]]]:
        """For each chunk that is needed, the views that it fills, each with the region of the chunk that it gets."""
        targets: dict[SavedChunk, list[tuple[torch.Tensor, Any]]] = {}
        for name, shards in tensors.items():
            for chunk in self.entries[name].chunks:
                for offsets, shard in shards.local.items():
                    dims = zip(offsets, shard.shape, chunk.offsets, chunk.shape or (), strict=True)
                    shared = [(max(at, start), min(at + size, start + saved)) for at, size, start, saved in dims]
                    if all(low < high for low, high in shared):
                        target = shard[_region(shared, offsets)], _region(shared, chunk.offsets)
                        targets.setdefault(chunk, []).append(target)
        return targets

    def _download(self, needed: set[FileRange], spare: Sequence[FileRange] = ()) -> dict[FileRange, int]:
        """Returns each range's term in the CRC-32 of its file."""
        if not isinstance(self.folder, Path):
            self._make_room(needed - self._spooled.keys())
        wanted = {*needed, *spare} if self._files else needed & self._spooled.keys()
        checksums = dict.fromkeys(wanted, 0)
        for request in _requests(wanted):
            file, start, stop = request[0][0].file, request[0][1], request[-1][2]
            with self._reading(file):
                content = memoryview(read_range(self.folder / file, start, stop))
            for place, low, high in request:
                block = content[low - start : high - start]
                checksums[place] = zlib.crc32(block, checksums[place])
                if self._spool and place in self._spooled:
                    self._spool.seek(self._spooled[place] + low - place.start)
                    self._spool.write(block)
                    self._spool.flush()
        sizes = {name: size for name, (size, _) in self._files.items()}
        return {place: _crc_term(crc, sizes.get(place.file, 0) - place.stop) for place, crc in checksums.items()}

    def _make_room(self, places: set[FileRange]) -> None:
        """A host's ranks take at most half of its temporary space. What does not fit is downloaded again later."""
        if self._spool is None:
            self._spool = tempfile.TemporaryFile(prefix="recplug-")  # noqa: SIM115
            weakref.finalize(self, self._spool.close)
        end = self._spool.seek(0, os.SEEK_END)
        limit = end + shutil.disk_usage(tempfile.gettempdir()).free // (2 * int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        for place in sorted(places):
            if end + place.stop - place.start <= limit:
                self._spooled[place], end = end, end + place.stop - place.start

    def _check_sums(self, terms: Mapping[FileRange, int]) -> None:
        found: dict[str, int] = {}
        for place, term in terms.items() if self._files else ():
            found[place.file] = found.get(place.file, 0) ^ term
        for name, crc in found.items():
            if [crc] != self._files.get(name, [])[1:]:
                raise self._damaged(name, "is damaged: its checksum differs")

    def _check_contents(self, chunks: Iterable[SavedChunk]) -> None:
        """Without a manifest, the checksums are those of the zip archive that holds each chunk."""
        for chunk in chunks:
            if self._files and not isinstance(self.folder, Path) and chunk.place not in self._spooled:
                continue  # its checksum is right, so it is not worth a third download
            with self._opened(chunk.place) as file:
                # All are 0 under `torch.serialization.set_crc32_options(False)`.
                archive = None if self._files else zipfile.ZipFile(file)
                if archive and any(each.CRC for each in archive.infolist()) and archive.testzip():
                    raise zipfile.BadZipFile("its checksum differs")
                if chunk.shape is not None:
                    file.seek(0)
                    shape = torch.load(file, "meta", weights_only=True).shape
                    if shape != chunk.shape:
                        raise ValueError(f"a chunk has shape {list(shape)}, not {list(chunk.shape)}")

    def _decode(self, chunk: SavedChunk) -> Any:
        with self._opened(chunk.place) as file:
            return torch.load(file, "cpu", weights_only=True)

    @contextmanager
    def _opened(self, place: FileRange) -> Iterator[IO[bytes]]:
        path, size = self.folder / place.file, place.stop - place.start
        with self._reading(place.file):
            if self._spool and place in self._spooled:
                yield io.BufferedReader(_FileView(self._spool, self._spooled[place], size))
            elif isinstance(path, Path):
                with path.open("rb") as file:
                    yield io.BufferedReader(_FileView(file, place.start, size))
            else:
                yield io.BytesIO(read_range(path, place.start, place.stop))

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._damaged(name, f"cannot be read: {error.strerror}") from None
        except pickle.UnpicklingError as error:
            raise self._damaged(name, refused_object(error)) from None
        except Exception as error:
            raise self._damaged(name, f"is damaged: {clip(str(error))}") from error

    def _damaged(self, name: str, problem: str) -> InputError:
        return InputError(f"checkpoint file {self.folder / name} {problem}")


def refused_object(error: pickle.UnpicklingError) -> str:
    """Rewords the refusal of `torch.load`, whose advice is an option that recplug does not have."""
    name = str(error).partition("GLOBAL ")[2].partition(" ")[0] or "an object"
    return (
        f"holds {clip(name)}, and loading that could run code; if you trust it, allow it with "
        "torch.serialization.add_safe_globals"
    )


class _Record:
    """Stands in for every class and function that the metadata names, so that nothing is imported or called."""

    offset = planner_data = transform_descriptors = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"dtype": state[0]})  # of `TensorProperties`


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        if f"{module}.".startswith(_METADATA_MODULES):
            return type("Record", (_Record,), {})  # a new class each time, since a pickle can set a class's attributes
        raise pickle.UnpicklingError(f"it names {module}.{name}, and loading that could run code")


def _entries(metadata: Any) -> dict[str, SavedEntry]:
    places = {}
    for index, stored in metadata.storage_data.items():
        if stored.transform_descriptors:
            raise ValueError("its data is compressed or encrypted; save it without extensions")
        start, size = int(stored.offset), int(stored.length)
        places[index.fqn, tuple(index.offset or ())] = FileRange(str(stored.relative_path), start, start + size)
    entries = {}
    for name, entry in metadata.state_dict_metadata.items():
        if hasattr(entry, "chunks"):
            boxes = ((tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks)
            chunks = [SavedChunk(offsets, shape, places[name, offsets]) for offsets, shape in boxes]
            entries[name] = SavedEntry(list(entry.size), entry.properties.dtype, chunks)
        else:
            entries[name] = SavedEntry(None, None, [SavedChunk((), None, places[name, ()])])
    return entries


class _FileView(io.RawIOBase):
    """A part of a local file, as a file."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = min(max(offset + (0, self._position, self._size)[whence], 0), self._size)
        return self._position

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer).cast("B")[: self._size - self._position]
        count = os.preadv(self._file.fileno(), [room], self._start + self._position)
        self._position += count
        return count


def _region(bounds: Sequence[tuple[int, int]], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(low - at, high - at) for (low, high), at in zip(bounds, origin, strict=True))


def _requests(places: Iterable[FileRange]) -> list[list[tuple[FileRange, int, int]]]:
    """Cuts long ranges and joins short neighbours. Each request lists its parts, with the range that each is from."""
    requests: list[list[tuple[FileRange, int, int]]] = []
    end = None
    for place in sorted(places):
        for low in range(place.start, place.stop, _REQUEST_BYTES):
            high = min(low + _REQUEST_BYTES, place.stop)
            if end != (place.file, low) or high - requests[-1][0][1] > _REQUEST_BYTES:
                requests.append([])
            requests[-1].append((place, low, high))
            end = place.file, high
    return requests


def _crc_term(crc: int, bytes_after: int) -> int:
    """The CRC-32 of a file is the XOR of these over its parts: each part's own, times x ** (8 * bytes_after)."""
    power = 1 << 23  # x ** 8, since the highest bit is x ** 0
    while bytes_after > 0:
        crc = _crc_product(crc, power) if bytes_after & 1 else crc
        power, bytes_after = _crc_product(power, power), bytes_after >> 1
    return crc


def _crc_product(left: int, right: int) -> int:
    """Of two polynomials over GF(2), modulo that of CRC-32."""
    product = 0
    for bit in reversed(range(32)):
        product ^= right * (left >> bit & 1)
        right = right >> 1 ^ 0xEDB88320 * (right & 1)
    return product

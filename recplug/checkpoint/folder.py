"""A checkpoint's folder. A save writes a new data folder, and takes effect when the manifest names it.

The manifest never names deleted data, even if two writers race with no lock. That needs only a store that replaces a
file whole and shows each write at once. Each data folder D has a name of its own, and two marks beside it:

    its writer                              any writer that prunes, having seen D or a mark
    1. makes D.writing, and then D          a. removes D.writing
    2. makes D.committing                   b. spares D if D.committing is there
    3. gives up if D.writing is gone        c. reads the manifest, and spares D if it names D
    4. replaces the manifest                d. deletes D
    5. removes both marks

Nothing makes D.writing twice. So if (a) comes before (3), the manifest never names D. Otherwise (2) came before (b),
and to get past (b) the pruner must come after (4). Then (c) finds D named, or named for the last time already.

A kill between (2) and (5) leaves D.committing. On a local disk that mark is the draft that (4) renames, so (b) removes
it instead: the rename has then happened, or never will. Elsewhere (b) removes it only if its writer has surely died.
"""

import json
import re
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from recplug.checkpoint.lock import has_died, this_process
from recplug.checkpoint.store import Location, children, remove_tree, sync, write_whole
from recplug.errors import InputError

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
STATE_FILE = "state.pt"
_DATA_OR_MARK = re.compile(r"(recplug-[0-9a-f]{32})(\.writing|\.committing)?")


class FolderFormat(NamedTuple):
    """What a folder holds. An update for serving is committed in the same way as a checkpoint."""

    noun: str
    manifest: str
    version: int


CHECKPOINT = FolderFormat("checkpoint", MANIFEST, FORMAT_VERSION)


def new_data_folder(folder: Location, kind: FolderFormat = CHECKPOINT) -> str:
    """Also clears away what killed saves left, which may be what fills the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    prune(folder, kind=kind)
    name = f"recplug-{uuid.uuid4().hex}"
    (folder / f"{name}.writing").write_bytes(b"")
    (folder / name).mkdir()
    return name


def check_shared(data: Location) -> None:
    if not (data.parent / f"{data.name}.writing").exists():
        raise OSError(
            f"this rank does not see {data}, which rank 0 made; all ranks need the same file system or store, "
            "with no other writer in the folder"
        )


def abandon(data: Location) -> None:
    """Removes the data folder of a save that will not call `commit`. What it cannot remove, the next save does."""
    with suppress(OSError):
        remove_tree(data)
        (data.parent / f"{data.name}.writing").unlink(missing_ok=True)


def prune(folder: Location, keep: str | None = None, kind: FolderFormat = CHECKPOINT) -> None:
    names = {match[1] for path in children(folder) if (match := _DATA_OR_MARK.fullmatch(path.name))}
    for name in sorted(names - {keep}):
        with suppress(OSError, InputError):  # with a damaged manifest, all stays until a save is complete
            (folder / f"{name}.writing").unlink(missing_ok=True)
            if not _may_yet_commit(folder / f"{name}.committing") and name != _named_data(folder, kind):
                remove_tree(folder / name)


def _may_yet_commit(mark: Location) -> bool:
    with suppress(FileNotFoundError):
        if not isinstance(mark, Path) and not has_died(mark.read_bytes()):
            return True
        mark.unlink()
    return False


def _named_data(folder: Location, kind: FolderFormat) -> str | None:
    return read_manifest(folder, kind)["data"] if (folder / kind.manifest).exists() else None


def commit(folder: Location, content: dict[str, Any], kind: FolderFormat = CHECKPOINT) -> None:
    name, manifest = content["data"], manifest_bytes({"format_version": kind.version} | content)
    writing, committing = folder / f"{name}.writing", folder / f"{name}.committing"
    committing.write_bytes(manifest if isinstance(folder, Path) else this_process())
    try:
        for path in (committing, folder / name, folder):
            sync(path)
        if not writing.exists():
            raise FileNotFoundError(writing)
        if isinstance(folder, Path):
            (folder / committing.name).replace(folder / kind.manifest)
        else:
            write_whole(folder / kind.manifest, manifest)
    except FileNotFoundError:
        committing.unlink(missing_ok=True)
        raise OSError(f"another writer has taken over {folder}, so this save is dropped") from None
    sync(folder)
    with suppress(OSError):  # the save has taken effect
        committing.unlink(missing_ok=True)
        writing.unlink(missing_ok=True)
        prune(folder, name, kind)


def manifest_bytes(content: dict[str, Any]) -> bytes:
    manifest = {"format_version": FORMAT_VERSION, **content}
    return json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1).encode()


def read_manifest(folder: Location, kind: FolderFormat = CHECKPOINT) -> dict[str, Any]:
    path = folder / kind.manifest
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format_version"]
    except OSError as error:
        raise InputError(f"{folder} holds no {kind.noun}: cannot read {kind.manifest}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{kind.noun} file {path} is damaged: it is not a manifest") from None
    if version not in range(1, kind.version + 1):
        raise InputError(
            f"{path} has format version {version}, and this recplug reads 1 to {kind.version}; upgrade recplug"
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise InputError(f"{kind.noun} file {path} is damaged: its checksum differs")
    return manifest


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())

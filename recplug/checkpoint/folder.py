"""A checkpoint's folder. A save writes a new data folder, and takes effect when the manifest is renamed to name it."""

import json
import os
import re
import shutil
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from recplug.errors import InputError

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
STATE_FILE = "state.pt"
_DATA_FOLDER = re.compile(r"recplug-[0-9a-f]{32}")


def new_data_folder(folder: Path) -> str:
    """Also clears away what killed saves left, which may be what fills the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(InputError):  # with a damaged manifest, all stays until this save is complete
        prune(folder, read_manifest(folder)["data"] if (folder / MANIFEST).exists() else None)
    name = f"recplug-{uuid.uuid4().hex}"
    (folder / name).mkdir()
    return name


def prune(folder: Path, keep: str | None) -> None:
    for path in folder.iterdir():
        if _DATA_FOLDER.fullmatch(path.name) and path.name != keep:
            shutil.rmtree(path, ignore_errors=True)


def fingerprint(path: Path) -> list[int]:
    """The size and the CRC-32."""
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return [size, checksum]


def seal(path: Path) -> list[int]:
    """Puts a written file on disk, and returns its fingerprint. torch 2.13 syncs its files before it flushes them."""
    _sync(path)
    return fingerprint(path)


def verify(path: Path, expected: list[int]) -> None:
    try:
        found = fingerprint(path)
    except OSError as error:
        raise InputError(f"checkpoint file {path} cannot be read: {error.strerror}") from None
    if found[0] != expected[0]:
        raise InputError(f"checkpoint file {path} is truncated or extended: {found[0]:,} bytes, not {expected[0]:,}")
    if found != expected:
        raise InputError(f"checkpoint file {path} is damaged: its checksum differs")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(folder: Path, content: dict[str, Any]) -> None:
    manifest = {"format_version": FORMAT_VERSION, **content}
    draft = folder / content["data"] / MANIFEST
    draft.write_text(json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1))
    for path in (draft, draft.parent, folder):
        _sync(path)
    draft.replace(folder / MANIFEST)
    _sync(folder)
    prune(folder, content["data"])


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format_version"]
    except OSError as error:
        raise InputError(f"{folder} holds no checkpoint: cannot read {MANIFEST}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"checkpoint file {path} is damaged: it is not a manifest") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}, and this recplug reads 1 to {FORMAT_VERSION}; upgrade recplug"
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise InputError(f"checkpoint file {path} is damaged: its checksum differs")
    return manifest


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())

"""A job's folder: which job it belongs to, and its checkpoints. It imports no torch."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from recplug.checkpoint.folder import MANIFEST
from recplug.config import STEPPING_KEYS
from recplug.data.dataset import Dataset
from recplug.dlrm.config import Job
from recplug.dlrm.outputs import SUMMARY_FILE, write_json
from recplug.errors import ConfigError

_JOB_FILE = "job.json"
_CHECKPOINTS = "checkpoints"
_STEP = re.compile(r"step-(\d+)")
_OUTPUTS = (_CHECKPOINTS, "tensorboard", SUMMARY_FILE, _JOB_FILE)


def identity(job: Job, dataset: Dataset, command: str) -> dict[str, Any]:
    """What makes a run the same run, by dotted key. Its placement, its ranks and its precautions may change."""
    free = {
        "data": {"path", "columns", "separator", "decimal", "encoding", "verbatim"},
        "train": {"checkpoint_every", "keep_checkpoints", "timeout_seconds", "micro_batches"},
    }
    block = job.model_dump(mode="json", exclude={**free, "sharding": True}, exclude_defaults=True)
    # The order of the columns is that of the model's inputs.
    columns = {f"data.{key}": list(names) for key in ("dense", "ids", "multi_hot") if (names := getattr(job.data, key))}
    comms = {name: job.sharding.comm_of(name).model_dump(exclude_defaults=True) for name in dataset.table_rows}
    given = job.sharding.optimizer
    optimizer = given.model_dump(exclude_defaults=True, exclude=STEPPING_KEYS) if given and given.chooses else None
    own = {
        name: job.sharding.table(name).optimizer.model_dump(exclude_none=True, exclude=STEPPING_KEYS)
        | ({"max_gradient": bound} if (bound := job.sharding.max_gradient_of(name)) else {})
        for name in dataset.table_rows
    }
    block["sharding"] = {"optimizer": optimizer, "comm": comms, "tables": own}
    block["sharding"] |= job.sharding.model_dump(include={"dense_comm"}, exclude_defaults=True)
    return {"command": command, **columns, "samples": dataset.stats.checksum, **_flat(block)}


def _flat(block: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in block.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def make(folder: Path) -> None:
    """Makes the folder if need be, and proves that it can be written before any time goes into training."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise ConfigError(f"cannot write to the folder {folder}: {cause}; choose another with --out") from None


def claim(folder: Path, run: dict[str, Any], overwrite: bool = False) -> None:
    """Marks the folder as this run's, unless it holds the outputs of anything else."""
    if any((folder / name).exists() for name in _OUTPUTS):
        try:
            found = dict(json.loads((folder / _JOB_FILE).read_bytes())["run"])
        except (OSError, ValueError, KeyError, TypeError):
            raise ConfigError(f"{folder} holds outputs that no recplug job has claimed; choose another --out") from None
        if overwrite:
            _clear(folder)
        elif found != run:
            key = next(key for key in {**found, **run} if found.get(key, ...) != run.get(key, ...))
            raise ConfigError(
                f"{folder} holds another job, whose {key} is {found.get(key, 'the default')}, not "
                f"{run.get(key, 'the default')}; choose another --out, or pass --overwrite"
            )
    write_json({"run": run}, folder / _JOB_FILE)


def _clear(folder: Path) -> None:
    """Removes what a job wrote, and nothing else."""
    for path in _step_folders(folder):
        _remove(path)
    for path in (*folder.glob("tensorboard/events.out.tfevents.*"), folder / SUMMARY_FILE):
        path.unlink(missing_ok=True)


def _remove(checkpoint: Path) -> None:
    if checkpoint.is_symlink():  # what it points to is the user's
        checkpoint.unlink()
    else:
        (checkpoint / MANIFEST).unlink(missing_ok=True)  # first, so that a half-removed one is no checkpoint
        shutil.rmtree(checkpoint)


def checkpoint_at(folder: Path, step: int) -> Path:
    return folder / _CHECKPOINTS / f"step-{step:09}"


def checkpoints(folder: Path) -> list[Path]:
    """The complete ones, oldest first."""
    return [path for path in _step_folders(folder) if (path / MANIFEST).exists()]


def drop_old_checkpoints(folder: Path, keep: int) -> None:
    kept = checkpoints(folder)[-keep:]
    for path in _step_folders(folder):
        if path not in kept:
            _remove(path)


def _step_folders(folder: Path) -> list[Path]:
    return sorted(path for path in (folder / _CHECKPOINTS).glob("step-*") if _STEP.fullmatch(path.name))
